"""Which segment each row is in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.segment_keys import MISSING, segment_key
from airflow_labelshift.stats.arrays import Indices
from airflow_labelshift.stats.classes import Label, as_column, factorise, is_missing, show

MAX_SEGMENTS = 1000


@dataclass(frozen=True, eq=False)
class Segments:
    """Each row's segment, as a position in `names`. Names with the same text, their key, are one segment."""

    names: tuple[Label, ...]
    codes: Indices

    @classmethod
    def of(cls, values: Iterable[Any], codes: Indices) -> "Segments":
        """`codes` are positions in `values`, which may spell a segment in several ways."""
        spelled, names = [segment_name(value) for value in values], dict[str, Label]()
        for name in spelled:
            names.setdefault(str(name), name)
        _refuse_too_many(list(names.values()))
        places = {key: at for at, key in enumerate(names)}
        return cls(tuple(names.values()), np.array([places[str(name)] for name in spelled], np.intp)[codes])

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(map(str, self.names))

    def take(self, rows: Any) -> "Segments":
        return Segments(self.names, self.codes[rows])

    def among(self, keys: Sequence[str]) -> Indices:
        """Each row's position in `keys`, or -1."""
        return positions(self.keys, keys)[self.codes]


def segment_name(value: Any) -> Label:
    """Return the segment's key, as a number if the value is a whole number or a flag."""
    value = value.item() if isinstance(value, np.generic) else value
    if is_missing(value):
        return MISSING
    if isinstance(value, float) and value.is_integer():
        if abs(value) > 2**53:
            raise DataError(
                f"The segment {value:.0f} was read as a float, which cannot tell such long ids apart. "
                "Store the column as text, or fill its gaps."
            )
        return int(value)
    return int(value) if isinstance(value, int) else segment_key(value)


def as_segments(values: Any, rows: int) -> Segments:
    column = as_column(values, what="The segments")
    if len(column) != rows:
        raise DataError(f"There are {len(column):,} segment values for {rows:,} rows. Give one for each row.")
    column = column.astype("M8[us]") if column.dtype.kind == "M" else column  # Nanoseconds list as integers.
    return Segments.of(*factorise(column, what="The segments", may_be_missing=True))


def join_segments(parts: Sequence[Segments]) -> Segments:
    starts = np.cumsum([0, *(len(part.names) for part in parts)])
    codes = np.concatenate([part.codes + start for part, start in zip(parts, starts, strict=False)])
    return Segments.of((name for part in parts for name in part.names), codes)


def positions(wanted: Sequence[str], keys: Sequence[str]) -> Indices:
    places = {segment_key(key): at for at, key in enumerate(keys)}  # Earlier releases stored "True" for "1".
    return np.array([places.get(key, -1) for key in wanted], np.intp)


def _refuse_too_many(names: Sequence[Label]) -> None:
    if len(names) > MAX_SEGMENTS:
        raise DataError(
            f"There are at least {len(names):,} segments, such as {show(names[:3])}, and at most "
            f"{MAX_SEGMENTS:,} are supported. Group them, or check that the column is not an id or an amount."
        )
