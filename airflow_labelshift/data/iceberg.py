"""An Iceberg table, read through pyiceberg one data file at a time."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import pyarrow as pa

from airflow_labelshift.data.source import Shard
from airflow_labelshift.data.tables import TableSource, library
from airflow_labelshift.sources import IcebergTable, hide_credentials

_PASSING = ("ServerError", "ServiceUnavailableError", "OperationalError")


class IcebergSource(TableSource):
    def __init__(self, table: IcebergTable, properties: Mapping[str, Any], snapshot_id: int | None) -> None:
        self.description = f"Iceberg table {hide_credentials(table.table)}"
        self.filters = table.filters or {}
        self._given, self._properties, self._snapshot_id = table, properties, snapshot_id

    def _load(self) -> Any:
        catalog = library("pyiceberg.catalog", "iceberg").load_catalog(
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
        return files, self.wanted_values(), self._given.where

    def _scan(self) -> Any:
        scan = self.table.scan(self._given.where or "true", snapshot_id=self._snapshot_id)
        is_in = library("pyiceberg.expressions", "iceberg").In
        return reduce(lambda kept, wanted: kept.filter(is_in(*wanted)), self.wanted_values().items(), scan)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, FileNotFoundError | PermissionError):
            return False
        return isinstance(error, OSError) or type(error).__name__ in _PASSING


def _tasks(scan: Any) -> list[Any]:
    return sorted(scan.plan_files(), key=lambda task: task.file.file_path)
