"""Read any source as tables of a bounded size and one schema."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.schema import Schema
from airflow_labelshift.data.source import (
    Chunk,
    Readable,
    Selection,
    Shard,
    chunk_of,
    chunk_rows,
    fold,
    show_names,
)
from airflow_labelshift.errors import DataError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SECONDS_BETWEEN_REPORTS = 15


class _TypesWidenedError(DataError):
    """Rows were handed on in a type that later rows do not fit."""


class Stream:
    """One pass over chunks: an iterable of Arrow tables."""

    def __init__(
        self, chunks: Iterable[Chunk], schema: Schema, selection: Selection, description: str
    ) -> None:
        self.schema = schema
        self.rows = 0
        self._chunks = chunks
        self._selection = selection
        self.description = description

    def __iter__(self) -> Iterator[pa.Table]:
        report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        for table in _evenly_sized(table for table, _ in self._conformed()):
            yield table
            if time.monotonic() >= report_at:
                log.info("Read %s rows of %s so far", f"{self.rows:,}", self.description)
                report_at = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        log.info("Read all %s rows of %s", f"{self.rows:,}", self.description)

    def whole_rows(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yield each table with the same rows in all their columns, for a `scan` with ``whole=True``.

        The other columns stay as the source stores them: as a float, a long id would lose digits.
        """
        for typed, chunk in self._conformed(is_whole=True):
            own = {fold(name): name for name in typed.column_names}
            columns = {}
            for name in chunk.table.column_names:
                known = name if name in typed.column_names else own.get(fold(name))
                columns[known or name] = typed[known] if known else _decoded(chunk.table[name])
            whole = pa.table(columns)
            size = chunk_rows(whole.num_columns)
            yield from ((typed[at : at + size], whole[at : at + size]) for at in range(0, len(typed), size))

    def _conformed(self, *, is_whole: bool = False) -> Iterator[tuple[pa.Table, Chunk]]:
        gaps: dict[str, int] = {}
        first_gap = ""
        for read in self._chunks:
            names = read.table.column_names
            names = list(self._selection.match(names, read.place)) if is_whole else names
            chunk = replace(read, table=read.table.select(names), untyped=read.untyped.intersection(names))
            if chunk.table.num_rows == 0:
                self.schema.match_columns(chunk)
                continue
            table = self.schema.conform(chunk)
            self.rows += table.num_rows
            for name in self._selection.complete:
                missing = table[name].is_null(nan_is_null=True)
                if count := pc.sum(missing).as_py():
                    gaps[name] = gaps.get(name, 0) + count
                    first_gap = first_gap or chunk.where(pc.index(missing, True).as_py())
            # After either fault, read on without handing rows over: to count every gap, or learn every type.
            if not gaps and not self.schema.widened:
                yield table, read
        if gaps:
            name, count = next(iter(gaps.items()))
            raise DataError(
                f"Column {name!r} is missing in {count:,} of {self.rows:,} rows, first at {first_gap}. "
                "Every row needs a value there: fill those rows in or filter them out."
            )
        if self.schema.widened:
            raise _TypesWidenedError(
                f"The type of {show_names(sorted(self.schema.widened))} changes part-way through "
                f"{self.description}. Give it one type throughout, such as float for whole numbers with gaps."
            )


def scan(
    source: Readable,
    selection: Selection,
    consume: Callable[[Stream], Result],
    *,
    shard: Shard | None = None,
    whole: bool = False,
) -> Result:
    """Return what ``consume`` makes of the source's tables.

    If a column needs a wider type than its first rows showed, ``consume`` starts again, once, with the types
    of the whole source. So the result never depends on where the chunks were cut. With ``whole``,
    every column is read, for `Stream.whole_rows`.
    """
    schema = Schema(selection.types)
    read = replace(selection, others=True, without=()) if whole else selection
    first = Stream(source.chunks(read, shard), schema, selection, source.description)
    try:
        return consume(first)
    except _TypesWidenedError as error:
        widened = error
    names = show_names(sorted(schema.widened))
    log.info("Reading %s again, because later rows need a wider type for %s", source.description, names)
    schema.widened.clear()
    second = Stream(source.chunks(read, shard), schema, selection, source.description)
    result = consume(second)
    if second.rows < first.rows:  # an iterator that the first reading used up
        raise DataError(str(widened))
    return result


def read_selection(source: Readable, selection: Selection) -> pd.DataFrame:
    tables = scan(source.started(), selection, list)
    return to_frame(pa.concat_tables(tables)) if tables else pd.DataFrame(columns=list(selection.columns))


def to_frame(table: pa.Table) -> pd.DataFrame:
    for position, column in enumerate(table.schema):
        if pa.types.is_null(column.type):  # a model can take NaN, but seldom None
            table = table.set_column(position, column.name, table[position].cast(pa.float64()))
    return table.to_pandas()


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables end to end. A column whose types have nothing in common becomes text."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        rows = [row for table in tables for row in table.to_pylist()]
        names = dict.fromkeys(name for table in tables for name in table.column_names)
        return chunk_of({name: [row.get(name) for row in rows] for name in names}, "").table


def _decoded(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """A few rows taken from a dictionary or a view would keep all of its values in memory."""
    if pa.types.is_dictionary(values.type):
        return values.cast(values.type.value_type)
    return values.cast(pa.large_string()) if values.type == pa.string_view() else values


def _evenly_sized(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Cut large tables, which cost memory, and join small ones, which cost a model call each."""
    waiting: list[pa.Table] = []
    rows = 0
    for table in tables:
        size = chunk_rows(table.num_columns)
        for start in range(0, table.num_rows, size):
            waiting.append(table.slice(start, size))
            rows += waiting[-1].num_rows
            if rows >= size // 4:
                yield pa.concat_tables(waiting)
                waiting, rows = [], 0
    if waiting:
        yield pa.concat_tables(waiting)
