"""A Spark table or DataFrame, reduced on the executors. Rows travel as Arrow, never through pandas UDFs."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import pyarrow as pa

from airflow_labelshift import errors
from airflow_labelshift.data.schema import Schema
from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, numbered
from airflow_labelshift.data.stream import Stream
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import SparkTable, hide_credentials

# However many partitions a table has, the driver receives at most this many results.
_RESULTS = 4
# Half of what Spark Connect allows by default. Not every service takes files, so smaller models stay inline.
_LARGEST_MESSAGE = 64 * 2**20
_OUTCOME = "result binary, error string, message string"
_WITHOUT_NAN = ("tinyint", "smallint", "int", "bigint", "boolean")


class SparkSource(Readable):
    def __init__(self, load: Callable[[], Any], description: str) -> None:
        self.description = description
        self._load = load

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        """Bring the rows to the driver, one partition at a time, as a holdout or a refit needs them."""
        refuse_shards(self, shard)
        frame, names = self._select(selection)
        rows = frame.mapInArrow(_serialize, "batch binary").toLocalIterator()
        batches = (pa.ipc.open_stream(bytes(row.batch)).read_next_batch() for row in rows)
        return numbered(batches, names, self.description)

    def reduce(
        self,
        selection: Selection,
        summarize: Callable[[Stream], bytes],
        merge: Callable[[Iterable[bytes]], bytes],
    ) -> list[bytes]:
        """Summarise each partition and merge the summaries, both on the executors."""
        frame, names = self._select(selection)
        has_gaps = _columns_with_gaps(frame)
        with_gaps = [name for name, column in names.items() if column in has_gaps]
        place = f"a partition of {self.description}"
        summarize = _sent_ahead(summarize, frame.sparkSession)

        def summarize_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            chunks = numbered(batches, names, place)
            if (first := next(chunks, None)) is None:
                return
            schema = Schema(selection.types, with_gaps=with_gaps)
            try:
                yield _outcome(result=summarize(Stream(chain([first], chunks), schema, selection, place)))
            except LabelShiftError as error:
                # Raised here, it would be retried and then reach the user inside a Java stack trace.
                yield _outcome(error=type(error).__name__, message=str(error))

        def merge_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            failures: list[pa.RecordBatch] = []
            results = _results(batches, failures)
            if (first := next(results, None)) is not None:
                yield _outcome(result=merge(chain([first], results)))
            yield from failures[:1]

        summaries = frame.mapInArrow(summarize_partition, _OUTCOME)
        outcomes = summaries.repartition(_RESULTS).mapInArrow(merge_partition, _OUTCOME).collect()
        for outcome in outcomes:
            if outcome.error:
                raise getattr(errors, outcome.error, DataError)(outcome.message)
        return [bytes(outcome.result) for outcome in outcomes]

    def _select(self, selection: Selection) -> tuple[Any, dict[str, str]]:
        """The selected columns and their names in Spark, which are numbers: mapInArrow trips on a dot."""
        with _reported(self.description):
            frame = self._load()
            positions = selection.match(frame.columns, self.description)
            renamed = frame.toDF(*(f"c{at}" for at in range(len(frame.columns))))
            names = {name: f"c{at}" for name, at in positions.items()}
            return renamed.select(list(names.values())), names


def open_spark_table(table: SparkTable) -> SparkSource:
    def load() -> Any:
        from pyspark.sql import SparkSession

        builder = SparkSession.builder
        for key, value in (table.config or {}).items():
            builder = builder.config(key, value)
        frame = builder.getOrCreate().table(table.table)
        for name, value in (table.filters or {}).items():
            column = frame[_quoted(name)]
            frame = frame.where(
                column.isin(list(value)) if isinstance(value, list | tuple) else column == value
            )
        return frame

    return SparkSource(load, f"Spark table {hide_credentials(table.table)}")


def is_spark_frame(value: object) -> bool:
    return type(value).__module__.startswith("pyspark.") and hasattr(type(value), "mapInArrow")


def refuse_shards(source: SparkSource, shard: Shard | None) -> None:
    if shard and shard[1] > 1:
        raise ConfigurationError(
            f"Spark already spreads {source.description} over its executors. Remove shards."
        )


@contextmanager
def _reported(description: str) -> Iterator[None]:
    try:
        from pyspark.errors import AnalysisException
    except ImportError:
        raise ConfigurationError(
            f"{description} needs PySpark. Install this package's extra 'spark'."
        ) from None
    try:
        yield
    except AnalysisException as error:
        reason = hide_credentials(str(error).strip().partition("\n")[0])
        raise DataError(f"{description} cannot be read: {reason}") from None


def _sent_ahead(function: Callable[[Stream], bytes], session: Any) -> Callable[[Stream], bytes]:
    """Spark Connect takes a function in one message, so one that holds a large model goes as a file."""
    from pyspark import cloudpickle

    if ".connect." not in type(session).__module__:
        return function
    if len(pickled := cloudpickle.dumps(function)) < _LARGEST_MESSAGE:
        return function
    name = f"labelshift-{uuid4().hex}.pickle"
    with TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(pickled)
        session.addArtifacts(str(Path(folder, name)), file=True)
    return partial(_call_sent, name)


def _call_sent(name: str, stream: Stream) -> bytes:
    from pyspark import SparkFiles

    summary: bytes = pickle.loads(Path(SparkFiles.get(name)).read_bytes())(stream)
    return summary


def _columns_with_gaps(frame: Any) -> list[str]:
    """Integer and boolean columns that pandas must hold as floats. Every partition has to agree on them."""
    from pyspark.sql import functions

    names = [f.name for f in frame.schema if f.nullable and f.dataType.simpleString() in _WITHOUT_NAN]
    if not names:
        return []
    has_gaps = frame.select([functions.max(frame[name].isNull()) for name in names]).first()
    return [name for name, found in zip(names, has_gaps, strict=True) if found]


def _results(batches: Iterable[pa.RecordBatch], failures: list[pa.RecordBatch]) -> Iterator[bytes]:
    for batch in batches:
        for row in range(batch.num_rows):
            if batch["error"][row].is_valid:
                failures.append(batch.slice(row, 1))
            else:
                yield batch["result"][row].as_py()


def _outcome(*, result: bytes | None = None, error: str | None = None, message: str | None = None) -> Any:
    schema = pa.schema({"result": pa.binary(), "error": pa.string(), "message": pa.string()})
    return pa.RecordBatch.from_pylist([{"result": result, "error": error, "message": message}], schema)


def _serialize(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield pa.record_batch({"batch": [sink.getvalue().to_pybytes()]})


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
