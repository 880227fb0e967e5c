"""A function of the user's as a source, and the tables that it may return."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, chunk_of, fold, numbered
from airflow_labelshift.data.spark import SparkSource, is_spark_frame
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.sources import Deferred

_SHARD_ARGUMENTS = ("shard_index", "shard_count")


class CallableSource(Readable):
    def __init__(self, function: Callable[..., Any], context: Mapping[str, Any] | None = None) -> None:
        self.description = f"the result of {Deferred(function)!r}"
        self._function = function
        self._context = {} if context is None else context
        self._unread: list[Any] = []

    def started(self) -> Readable:
        if self._unread or self._takes_shard():
            return self
        result = self._call((0, 1))
        if is_spark_frame(result):
            on_spark = SparkSource(lambda: result, self.description)
            return on_spark.with_logged(self.logged) if self.logged else on_spark
        started = copy.copy(self)
        started._unread = [result]
        return started

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        if shard and shard[1] > 1 and not self._takes_shard():
            raise ConfigurationError(
                f"Every shard would read all of {self.description}. Give the function the arguments "
                "shard_index and shard_count and return that share of the rows, or do without shards."
            )
        result = self._unread.pop() if self._unread else self._call(shard or (0, 1))
        is_single = _is_table(result) or not isinstance(result, Iterator | list | tuple)
        for number, table in enumerate([result] if is_single else result, 1):
            place = self.description if is_single else f"table {number:,} in {self.description}"
            if not _is_table(table):
                raise DataError(
                    f"Found a {type(table).__name__} as {place}. Return a pandas, Polars or Arrow table, "
                    "or yield several."
                )
            yield from _table_chunks(table, selection, place)

    def _takes_shard(self) -> bool:
        return set(_SHARD_ARGUMENTS) <= inspect.signature(self._function).parameters.keys()

    def _call(self, shard: Shard) -> Any:
        """Pass the context values that the function names, as Airflow does for a Python task."""
        shard_values = dict(zip(_SHARD_ARGUMENTS, shard, strict=True))
        bound = getattr(self._function, "keywords", {})  # what a partial already has
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments = {key: self._context[key] for key in self._context if key not in bound} | arguments
            elif name in bound or parameter.kind is parameter.VAR_POSITIONAL:
                continue
            elif name in shard_values:
                arguments[name] = shard_values[name]
            elif name in self._context:
                arguments[name] = self._context[name]
            elif parameter.default is parameter.empty:
                raise ConfigurationError(
                    f"{Deferred(self._function)!r} needs the argument {name!r}, which this run's context "
                    "lacks. A run without a logical date has no ds or data interval. Give the argument a "
                    "default."
                )
        return self._function(**arguments)


def _is_table(value: object) -> bool:
    # One column also offers an Arrow stream.
    is_column = type(value).__name__ in ("Series", "ChunkedArray")
    is_stream = hasattr(type(value), "__arrow_c_stream__") and not is_column
    return isinstance(value, pd.DataFrame) or is_stream or _is_lazy(value)


def _table_chunks(table: Any, selection: Selection, place: str) -> Iterator[Chunk]:
    """Read a pandas or Polars frame, or anything that offers an Arrow stream."""
    if isinstance(table, pd.DataFrame):
        yield from _pandas_chunks(table, selection, place)
    elif _is_lazy(table):
        names = table.collect_schema().names()
        needed = [names[position] for position in selection.match(names, place).values()]
        yield from _table_chunks(table.select(needed).collect(), selection, place)
    else:
        reader = pa.RecordBatchReader.from_stream(table.to_arrow() if hasattr(table, "to_arrow") else table)
        yield from numbered(reader, selection.match(reader.schema.names, place), place)


def _pandas_chunks(frame: pd.DataFrame, selection: Selection, place: str) -> Iterator[Chunk]:
    if frame.shape == (0, 0):
        return
    absent = {fold(name) for name in selection.columns} - {fold(str(name)) for name in frame.columns}
    if levels := [name for name in frame.index.names if name is not None and fold(str(name)) in absent]:
        frame = frame.reset_index(levels)
    positions = selection.match([str(name) for name in frame.columns], place)
    yield chunk_of({name: frame.iloc[:, position] for name, position in positions.items()}, place)


def _is_lazy(value: object) -> bool:
    return type(value).__module__.startswith("polars.") and type(value).__name__ == "LazyFrame"
