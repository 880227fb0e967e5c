"""A Delta table, streamed through deltalake's query engine, which applies deletion vectors."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

import pyarrow as pa

from airflow_labelshift.data.source import Shard
from airflow_labelshift.data.tables import TableSource, library
from airflow_labelshift.sources import DeltaTable, hide_credentials

_HASH_DIGITS = 4
_TOKEN = re.compile(r"(?i)(aws_)?(session_)?token")


class DeltaSource(TableSource):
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
            return library("deltalake", "delta").DeltaTable(self._url, self._version, self._options or None)
        finally:
            os.environ.update(hidden)

    def _schema(self) -> pa.Schema:
        return pa.schema(self.table.schema().to_arrow())

    def _batches(self, columns: list[str], shard: Shard) -> Iterator[pa.RecordBatch]:
        conditions = [*self._conditions(), *([self._share(columns, shard)] if shard[1] > 1 else [])]
        engine = library("deltalake", "delta").QueryBuilder()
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
            for name, values in self.wanted_values().items()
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
