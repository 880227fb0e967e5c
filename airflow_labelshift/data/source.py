"""What every reader is asked for, and what it gives back."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_labelshift.data.options import ReaderOptions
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
    """Each is text, integer, float, boolean, datetime, clock, id, label or category."""
    complete: tuple[str, ...] = ()
    """Columns in which a gap is an error."""
    escaped: bool = False
    """Whether CSV text was escaped for spreadsheets, as that of a label request is."""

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

    options: ReaderOptions = field(default_factory=ReaderOptions)
    learned_separators: dict[str, str] = field(default_factory=dict)
    """The decimal separator, by column."""
    learned_dateformats: dict[str, str | None] = field(default_factory=dict)
    """By column, as its first dates show. None stands for ISO 8601."""
    learned_zones: dict[str, bool] = field(default_factory=dict)
    """Whether a column's times have a zone."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of the selected columns, as the source stores them."""

    table: pa.Table
    place: str
    rows_before: int = 0
    untyped: frozenset[str] = frozenset()
    """Columns that are text only because the format has no types."""
    lines: Sequence[int] = ()
    """Each row's line, in a text file."""
    notation: Notation = field(default_factory=Notation)

    def where(self, row: int) -> str:
        """Name a row of this table for a message."""
        within = f"line {self.lines[row]:,}" if self.lines else f"row {self.rows_before + row + 1:,}"
        return f"{self.place}, {within}"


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

    def narrowed(self, column: str, wanted: Callable[[Any], bool]) -> Readable:
        """A source with at least the rows whose value in `column` is `wanted`. A query fetches no others."""
        return self

    def started(self) -> Readable:
        """The source to read now. It differs only for a callable, whose result decides what it is."""
        return self

    def with_logged(self, logged: LoggedPredictions) -> Readable:
        """The same rows, taken as predictions that were already made."""
        duplicate = copy.copy(self)
        duplicate.logged = logged
        return duplicate


def chunk_of(columns: Mapping[str, Sequence[Any] | pd.Series], place: str, **details: Any) -> Chunk:
    """Make a chunk of Python values. A column of mixed types becomes untyped text."""
    arrays, mixed = {}, set()
    for name, values in columns.items():
        try:
            arrays[name] = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            texts = pd.Series(list(values), dtype=object).map(str, na_action="ignore")
            arrays[name] = pa.array(texts, pa.string(), from_pandas=True)
            mixed.add(name)
    return Chunk(pa.table(arrays), place, untyped=frozenset(mixed), **details)


def numbered(
    batches: Iterable[pa.RecordBatch], columns: Mapping[str, int | str], place: str
) -> Iterator[Chunk]:
    """Yield consecutive batches as chunks. `columns` maps each name to its position or name in a batch."""
    rows_before = 0
    for batch in batches:
        yield Chunk(pa.table({name: batch[at] for name, at in columns.items()}), place, rows_before)
        rows_before += batch.num_rows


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
