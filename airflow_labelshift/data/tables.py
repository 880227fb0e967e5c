"""What Delta and Iceberg tables share: one snapshot for the length of a task, and filters by value."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import pyarrow as pa

from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, counting_from
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import hide_credentials


class TableSource(Readable):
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
            rows_before = 0
            for batch in self._batches(list(own.values()), shard or (0, 1)):
                table = pa.table({name: batch[column] for name, column in own.items()})
                yield Chunk(table, self.description, counting_from(rows_before))
                rows_before += batch.num_rows

    def wanted_values(self) -> dict[str, list[Any]]:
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


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigurationError(
            f"This source needs {module.partition('.')[0]}. Install this package's extra {extra!r}."
        ) from None
