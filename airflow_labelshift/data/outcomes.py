"""Read labels with the times at which they became known, and find the outcome of a row by its id."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.ids import are_uuids, as_numbers, as_uuids, comparable, hash_ids
from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.data.stream import scan
from airflow_labelshift.data.values import GAPS, with_gaps
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.classes import encode_labels, match_labels
from airflow_labelshift.stats.labelled import PENDING
from airflow_labelshift.stats.predictions import Measurement

# With a million outcomes, 6% of the other rows pass a filter of this size.
_FILTER_BITS = 24


def labels_in(table: pa.Table, measurement: Measurement, place: str) -> Indices:
    """Return each row's class, or `PENDING`. Text such as "NULL" is a gap, unless it is a class."""
    codes, found = pd.factorize(table[measurement.label].to_pandas())
    values, words = np.asarray(found), GAPS.to_pylist()
    gaps = [word for word, at in zip(words, match_labels(words, measurement.classes), strict=True) if at < 0]
    given = np.flatnonzero([not (isinstance(value, str) and value.strip() in gaps) for value in values])
    classes = np.full(len(values) + 1, PENDING)  # The last is for the code of a gap.
    if len(given):
        what = f"In {place}, the labels in {measurement.label!r}"
        classes[given] = encode_labels(values[given], measurement.classes, what=what)
    return np.asarray(classes[codes])


def times_in(table: pa.Table, column: str | None, place: str) -> Floats:
    """Return a column of times as seconds since 1970, and NaN where there is none."""
    if column is None or table[column].null_count == len(table):
        return np.full(len(table), np.nan)
    times = table[column]
    if not (pa.types.is_timestamp(times.type) or pa.types.is_date(times.type)):
        raise DataError(
            f"Column {column!r} of {place} is of type {times.type}, but must hold dates or times."
        )
    return np.asarray(times.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy() / 1e6)


@dataclass(frozen=True, eq=False)
class _Keys:
    """The outcomes' side of the join. `may_match` is a Bloom filter of their ids.

    Arrow builds its hash table anew for each join, so it is given few rows to build it from.
    """

    table: pa.Table
    may_match: Mask

    @classmethod
    def of(cls, ids: pa.ChunkedArray) -> "_Keys":
        first = np.unique(_codes(ids), return_index=True)[1]
        may_match = np.zeros(1 << _FILTER_BITS, bool)
        may_match[_slots(ids)] = True
        return cls(pa.table({"key": ids.take(first), "outcome": first}), may_match)

    def find(self, ids: pa.ChunkedArray) -> tuple[Indices, Indices]:
        is_candidate = self.may_match[_slots(ids)]
        rows = pa.table({"key": ids.filter(is_candidate), "row": np.flatnonzero(is_candidate)})
        larger, smaller = sorted((rows, self.table), key=len, reverse=True)
        pairs = larger.join(smaller, "key", join_type="inner")
        order = np.argsort(found := pairs["row"].to_numpy())
        return found[order], pairs["outcome"].to_numpy()[order]


def _slots(ids: pa.ChunkedArray) -> Indices:
    return (hash_ids(ids) >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


@dataclass(frozen=True, eq=False)
class OutcomeTable:
    """The latest outcome of each id, the newest first.

    `superseded` counts the other outcomes of those ids, and `disputed` the ids whose latest outcomes differ
    and have no times to order them. `without_id` counts the outcomes that name no row. `is_revised` marks
    those whose id also has an outcome of another class.
    """

    ids: pa.ChunkedArray
    labels: Indices
    known_at: Floats
    is_revised: Mask
    superseded: int
    disputed: int
    without_id: int
    _keys: dict[bool, _Keys] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def digest(self) -> str:
        """A checksum that ignores their order."""
        columns = {"id": self.ids.to_numpy(), "label": self.labels, "known_at": self.known_at}
        total = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False, categorize=False).sum()
        return hashlib.sha256(str(total).encode()).hexdigest()[:12]

    def match(self, ids: pa.ChunkedArray) -> tuple[Indices, Indices]:
        """Return the positions of the `ids` that have an outcome, in order, and those of their outcomes."""
        ids = comparable(ids)
        by_number = pa.int64() in (ids.type, self.ids.type)
        if by_number not in self._keys:
            self._keys[by_number] = _Keys.of(self._comparable(self.ids, by_number))
        return self._keys[by_number].find(self._comparable(ids, by_number))

    @cached_property
    def _are_uuids(self) -> bool:
        return are_uuids(self.ids)

    def _comparable(self, ids: pa.ChunkedArray, by_number: bool) -> pa.ChunkedArray:
        return as_numbers(ids) if by_number else as_uuids(ids) if self._are_uuids else ids


def read_outcomes(
    source: Readable, measurement: Measurement, *, id: str, known_at: str | None, now: float
) -> OutcomeTable:
    """Read the outcomes that were known by `now`. Of two with the same time, the later row wins."""
    types = {id: "id", measurement.label: "label"} | ({known_at: "datetime"} if known_at else {})

    def columns(tables: Iterable[pa.Table]) -> list[pa.Table]:
        return [
            pa.table(
                {
                    "id": table[id],
                    "label": labels_in(table, measurement, source.description),
                    "time": times_in(table, known_at, source.description),
                }
            )
            for table in tables
        ]

    none = pa.schema({"id": pa.int64(), "label": pa.int64(), "time": pa.float64()}).empty_table()
    found = pa.concat_tables(
        scan(source.started(), Selection(columns=tuple(types), types=types), columns) or [none]
    )
    ids, labels, times = found["id"], found["label"].to_numpy(), found["time"].to_numpy()
    ids = with_gaps(ids, GAPS) if ids.type == pa.string() else ids
    ranks = np.nan_to_num(times, nan=-np.inf)
    order = np.argsort(ranks, kind="stable")[::-1]
    order = order[(ranks[order] <= now) & ids.is_valid().to_numpy()[order]]
    codes = _codes(ids.take(order))
    latest = order[np.unique(codes, return_index=True)[1]]
    differs = labels[order] != labels[latest][codes]
    is_tied = differs & (ranks[order] == ranks[latest][codes])
    kept = latest[labels[latest] != PENDING]
    return OutcomeTable(
        ids.take(kept),
        labels[kept],
        times[kept],
        is_revised=np.isin(kept, latest[codes[differs & (labels[order] != PENDING)]]),
        superseded=len(order) - len(latest),
        disputed=len(np.unique(codes[is_tied])),
        without_id=ids.null_count,
    )


def _codes(ids: pa.ChunkedArray) -> Indices:
    """Number the distinct ids in the order in which they first appear."""
    return np.asarray(pc.dictionary_encode(ids.combine_chunks(), null_encoding="encode").indices)
