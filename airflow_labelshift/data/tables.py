"""Delta and Iceberg tables as sources, read without Spark."""

import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from functools import cached_property, reduce
from importlib import import_module
from typing import Any

import pyarrow as pa

from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, numbered
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import DeltaTable, IcebergTable, hide_credentials

_HASH_DIGITS = 4
_TOKEN = re.compile(r"(?i)(aws_)?(session_)?token")
_PASSING = ("ServerError", "ServiceUnavailableError", "OperationalError")


class _TableSource(Readable):
    """One snapshot for the length of a task, with filters by value."""

    filters: Mapping[str, Any]

    @abstractmethod
    def _load(self) -> Any:
        """The table as it is now, or at the snapshot that was asked for."""

    @abstractmethod
    def _schema(self) -> pa.Schema: ...

    @abstractmethod
    def _batches(self, columns: list[str], shard: Shard) -> Iterable[pa.RecordBatch]:
        """The rows that pass the filters and were not deleted."""

    @abstractmethod
    def _state(self) -> object:
        """What decides those rows. Writes to other partitions leave it alone, so shards can agree on it."""

    @abstractmethod
    def _may_pass(self, error: Exception) -> bool: ...

    @cached_property
    def table(self) -> Any:
        return self._load()

    def fingerprint(self) -> str:
        with self._reported():
            return hashlib.sha256(repr((self._state(), self._schema().to_string())).encode()).hexdigest()

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        with self._reported():
            names = self._schema().names
            own = {name: names[at] for name, at in selection.match(names, self.description).items()}
            yield from numbered(self._batches(list(own.values()), shard or (0, 1)), own, self.description)

    def _wanted_values(self) -> dict[str, list[Any]]:
        """The filters by the table's own names, and in its types, since a template gives only text."""
        schema, wanted = self._schema(), {}
        for name, at in Selection(columns=tuple(self.filters)).match(schema.names, self.description).items():
            given, column = self.filters[name], schema.field(at)
            values = list(given) if isinstance(given, list | tuple) else [given]
            wanted[column.name] = [self._typed(value, column) for value in values]
        return wanted

    def _typed(self, value: Any, column: pa.Field) -> Any:
        # Text without an offset fits no zoned type, but stands for UTC here as everywhere.
        is_time = pa.types.is_timestamp(column.type)
        for kinds in [(column.type,), *[(pa.timestamp("us"), column.type)] * is_time]:
            try:
                typed = pa.array([value])
                for kind in kinds:
                    typed = typed.cast(kind)
            except (pa.ArrowException, TypeError):
                continue
            if value is not None:
                return typed[0].as_py()
        raise ConfigurationError(
            f"The filter on {column.name!r} of {self.description} is {value!r}, but a value of type "
            f"{column.type} is needed, or a list of them. For any other condition, use where."
        )

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except LabelShiftError:
            raise
        except Exception as error:  # neither library has a class for all of its errors
            reason = hide_credentials(" ".join(str(error).split()))[:400]
            message = f"{self.description} cannot be read: {type(error).__name__}: {reason}"
            if self._may_pass(error):
                raise ConnectionError(message) from None
            raise DataError(f"{message}. Check its name, its snapshot and the conditions.") from None


def _library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigurationError(
            f"This source needs {module.partition('.')[0]}. Install this package's extra {extra!r}."
        ) from None


class DeltaSource(_TableSource):
    """Streamed through deltalake's query engine, which applies deletion vectors."""

    def __init__(self, table: DeltaTable, url: str, options: Mapping[str, Any], version: int | None) -> None:
        self.description = f"Delta table {hide_credentials(url)}"
        self.filters = table.filters or {}
        self._where, self._url, self._version = table.where, url, version
        self._options = {name: str(value) for name, value in options.items()}

    def _load(self) -> Any:
        # deltalake fills each option that is not given from the environment, so it would send the worker's
        # session token with the table's keys. It looks only while it opens the table.
        tokens = filter(_TOKEN.fullmatch, list(os.environ)) if "aws_access_key_id" in self._options else ()
        hidden = {name: os.environ.pop(name) for name in tokens}
        try:
            return _library("deltalake", "delta").DeltaTable(self._url, self._version, self._options or None)
        finally:
            os.environ.update(hidden)

    def _schema(self) -> pa.Schema:
        return pa.schema(self.table.schema().to_arrow())

    def _batches(self, columns: list[str], shard: Shard) -> Iterator[pa.RecordBatch]:
        conditions = [*self._conditions(), *([self._share(columns, shard)] if shard[1] > 1 else [])]
        engine = _library("deltalake", "delta").QueryBuilder()
        # Files that are read side by side arrive in another order each time, and readings are matched by row.
        engine.execute("SET datafusion.execution.target_partitions = 1").read_all()
        query = (
            f"SELECT {', '.join(map(_name, columns))} FROM delta WHERE {' AND '.join(conditions) or 'true'}"
        )
        yield from pa.RecordBatchReader.from_stream(engine.register("delta", self.table).execute(query))

    def _share(self, columns: list[str], shard: Shard) -> str:
        """The engine reads no chosen files, so rows are shared out by their values."""
        schema = self._schema()
        hashed = [f"CAST({_name(name)} AS VARCHAR)" for name in columns if not _is_opaque(schema.field(name))]
        digits = f"substr(md5(concat_ws('|', '', {', '.join(hashed) or 'NULL'})), 1, {_HASH_DIGITS})"
        low, high = (16**_HASH_DIGITS * index // shard[1] for index in (shard[0], shard[0] + 1))
        return f"{digits} BETWEEN '{low:0{_HASH_DIGITS}x}' AND '{high - 1:0{_HASH_DIGITS}x}'"

    def _conditions(self) -> list[str]:
        return [*self._listed(), *([f"({self._where})"] if self._where else [])]

    def _listed(self) -> list[str]:
        return [
            f"{_name(name)} IN ({', '.join(map(_literal, values))})" if values else "false"
            for name, values in self._wanted_values().items()
        ]

    def _state(self) -> object:
        # Not by `where`, since files are pruned by simple comparisons only.
        uris = self.table.file_uris(file_pruning_predicate=" AND ".join(self._listed()) or None)
        files = {uri.rpartition("/")[2] for uri in uris}
        # Deleting by vector changes no file's name.
        actions = pa.table(self.table.get_add_actions())
        described = actions.select(
            [name for name in ("path", "deletion_vector") if name in actions.schema.names]
        )
        kept = [
            repr(action) for action in described.to_pylist() if action["path"].rpartition("/")[2] in files
        ]
        return self.table.metadata().id, sorted(files), sorted(kept), self._conditions()

    def _may_pass(self, error: Exception) -> bool:
        # The store's errors arrive in several classes, with its own words.
        is_refused = re.search(r"(?i)not found|no such file|\b40[0134]\b", str(error))
        is_store = isinstance(error, OSError) or re.search(
            r"(?i)object ?store|performing (GET|HEAD)", str(error)
        )
        return bool(is_store and not is_refused)


def _is_opaque(column: pa.Field) -> bool:
    return bool(pa.types.is_nested(column.type) or "binary" in str(column.type))


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _literal(value: Any) -> str:
    """The engine binds no parameters. It gives quoted text the type of the column."""
    if isinstance(value, bool | int | float):
        return repr(value)
    return "'" + (value.isoformat() if isinstance(value, date) else str(value)).replace("'", "''") + "'"


class IcebergSource(_TableSource):
    """Read through pyiceberg, one data file at a time."""

    def __init__(self, table: IcebergTable, properties: Mapping[str, Any], snapshot_id: int | None) -> None:
        self.description = f"Iceberg table {hide_credentials(table.table)}"
        self.filters = table.filters or {}
        self._given, self._properties, self._snapshot_id = table, properties, snapshot_id

    def _load(self) -> Any:
        catalog = _library("pyiceberg.catalog", "iceberg").load_catalog(
            self._given.catalog, **self._properties
        )
        table = catalog.load_table(self._given.table)
        # pyiceberg looks a filter's names up in the latest schema, where they may mean other columns.
        schema = table.scan(snapshot_id=self._snapshot_id).projection()
        table.metadata = table.metadata.model_copy(update={"current_schema_id": schema.schema_id})
        return table

    def _schema(self) -> pa.Schema:
        return self.table.schema().as_arrow()

    def _batches(self, columns: list[str], shard: Shard) -> Iterator[pa.RecordBatch]:
        from pyiceberg.io.pyarrow import ArrowScan

        scan = self._scan().select(*columns)
        reader = ArrowScan(scan.table_metadata, scan.io, scan.projection(), scan.row_filter)
        # Given several files, it would load them all at once.
        for task in _tasks(scan)[shard[0] :: shard[1]]:
            yield from reader.to_record_batches([task])

    def _state(self) -> object:
        scan = self._scan()
        files = [
            (task.file.file_path, sorted(deletes.file_path for deletes in task.delete_files))
            for task in _tasks(scan)
        ]
        return files, self._wanted_values(), self._given.where

    def _scan(self) -> Any:
        scan = self.table.scan(self._given.where or "true", snapshot_id=self._snapshot_id)
        is_in = _library("pyiceberg.expressions", "iceberg").In
        return reduce(lambda kept, wanted: kept.filter(is_in(*wanted)), self._wanted_values().items(), scan)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, FileNotFoundError | PermissionError):
            return False
        return isinstance(error, OSError) or type(error).__name__ in _PASSING


def _tasks(scan: Any) -> list[Any]:
    return sorted(scan.plan_files(), key=lambda task: task.file.file_path)
