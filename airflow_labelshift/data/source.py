"""What every reader is asked for, and what it gives back."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_labelshift.errors import DataError
from airflow_labelshift.sources import LoggedPredictions

Shard = tuple[int, int]
"""This reader's index, and the number of readers."""

_MAX_ROWS = 131_072
_MAX_CELLS = 4_000_000
_NAMES_SHOWN = 20


def chunk_rows(n_columns: int) -> int:
    """Rows in a chunk: enough to hide the cost of a call, and fewer where rows are wide."""
    return max(1, min(_MAX_ROWS, _MAX_CELLS // max(1, n_columns)))


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The columns to read."""

    columns: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """Those of the columns that the source may lack."""
    others: bool = False
    """Also read every column that is not named, in the source's order."""
    without: tuple[str, ...] = ()
    """Left out of the others."""
    types: Mapping[str, str] = field(default_factory=dict)
    """``text``, ``integer``, ``float``, ``boolean``, ``datetime``, ``clock``, or ``label`` to keep it."""
    complete: tuple[str, ...] = ()
    """Columns in which a gap is an error."""

    def match(self, found: Sequence[str], place: str) -> dict[str, int]:
        """Map each column to read to its position among those found, ignoring case and stray spaces."""
        positions = {name: _position(name, found, place) for name in self.columns}
        positions = {
            name: at for name, at in positions.items() if at is not None or name not in self.optional
        }
        if missing := [name for name, position in positions.items() if position is None]:
            raise DataError(
                f"{place} has no column {show_names(missing)}. Its columns are {show_names(found)}. "
                "Add or rename the column there, or correct the name that is asked for."
            )
        named = {position: name for name, position in positions.items() if position is not None}
        if len(named) < len(positions):
            raise DataError(
                f"{place} has one column for several of {show_names(self.columns)}. Add the rest."
            )
        if not self.others:
            return {name: position for position, name in named.items()}
        unwanted = {fold(name) for name in self.without} | {""}
        for position, name in enumerate(found):
            if position not in named and fold(name) not in unwanted:
                _position(name, found, place)
                named[position] = name.strip()
        return {named[position]: position for position in sorted(named)}


@dataclass
class Notation:
    """How one file writes numbers and dates. What is not given is learned from its values."""

    decimal_separator: str | None = None
    thousands: str | None = None
    dateformat: str | None = None
    delimiter: str = ","
    """Writers that put commas between values write fractions with a point."""
    learned_separators: dict[str, str] = field(default_factory=dict)
    """The decimal separator, by column."""
    learned_dateformats: dict[str, str | None] = field(default_factory=dict)
    """By column, as its first dates show. None stands for ISO 8601."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of the selected columns, as the source stores them."""

    table: pa.Table
    place: str
    locate: Callable[[int], str]
    """Names a row of this table within the place, such as ``line 12``."""
    untyped: frozenset[str] = frozenset()
    """Columns that are text only because the format has no types."""
    notation: Notation = field(default_factory=Notation)
    types: Mapping[str, str] = field(default_factory=dict)
    """Types that the user gave for this source. They win over the model's."""

    def where(self, row: int) -> str:
        return f"{self.place}, {self.locate(row)}"


class Readable(ABC):
    """An opened source. It can be read any number of times."""

    description: str
    """Safe to log: it holds no secret."""
    logged: LoggedPredictions | None = None

    @abstractmethod
    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        """Yield the rows, or one shard's share of them."""

    def fingerprint(self) -> str | None:
        """A cheap token that changes when the content does, or None if only reading would tell."""
        return None

    def parts(self) -> list[Readable]:
        """Sources that together hold these rows, and whose fingerprints change one by one."""
        return [self]

    def started(self) -> Readable:
        """The source to read now. It differs only for a callable, whose result decides what it is."""
        return self

    def with_logged(self, logged: LoggedPredictions) -> Readable:
        """The same rows, taken as predictions that were already made."""
        duplicate = copy.copy(self)
        duplicate.logged = logged
        return duplicate


def to_column(values: Sequence[Any] | pd.Series) -> tuple[pa.ChunkedArray, bool]:
    """The values as Arrow, and whether they were of mixed types and so had to become text."""
    try:
        column, is_mixed = pa.array(values, from_pandas=True), False
    except (pa.ArrowException, OverflowError, TypeError):
        objects = pd.Series(list(values), dtype=object)
        texts = [None if gap else str(value) for value, gap in zip(objects, objects.isna(), strict=True)]
        column, is_mixed = pa.array(texts, pa.string()), True
    return (column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])), is_mixed


def chunk_of(columns: dict[str, Any], place: str, rows_before: int) -> Chunk:
    converted = {name: to_column(values) for name, values in columns.items()}
    table = pa.table({name: column for name, (column, _) in converted.items()})
    untyped = frozenset(name for name, (_, is_mixed) in converted.items() if is_mixed)
    return Chunk(table, place, counting_from(rows_before), untyped)


def counting_from(rows_before: int) -> Callable[[int], str]:
    return lambda row: f"row {rows_before + row + 1:,}"


def fold(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def show_names(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN]) or "none"
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")


def _position(name: str, found: Sequence[str], place: str) -> int | None:
    matches = [position for position, other in enumerate(found) if other == name]
    if not matches:
        folded = fold(name)
        matches = [position for position, other in enumerate(found) if fold(other) == folded]
    if len(matches) > 1:
        numbers = " and ".join(str(position + 1) for position in matches)
        raise DataError(f"{place} has the column {name!r} more than once (columns {numbers}). Keep one.")
    return matches[0] if matches else None
