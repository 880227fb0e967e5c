"""Write a small table as one file, whole or not at all."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, time
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from airflow_labelshift.data.delimited import escape
from airflow_labelshift.data.files import FileSource
from airflow_labelshift.data.listing import LocalFiles
from airflow_labelshift.data.source import Readable
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.internals import path_within


@dataclass(frozen=True)
class Destination:
    """A file whose suffix is its format."""

    filesystem: AbstractFileSystem
    path: str

    def __post_init__(self) -> None:
        if self._suffix not in (".csv", ".parquet", ".jsonl"):
            raise ConfigurationError(
                f"The name of {self.path} does not say how to write it. End it in .csv, .parquet or .jsonl."
            )

    @property
    def _suffix(self) -> str:
        return PurePosixPath(self.path).suffix.lower()

    def existing(self) -> Readable | None:
        """What is there now, if anything."""
        self.filesystem.invalidate_cache()
        try:
            details = self.filesystem.info(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if details["type"] == "directory":
            raise ConfigurationError(f"{self.path} is a folder. Name a file.")
        return FileSource(self.filesystem, [self.path]) if details["size"] else None

    def write(self, table: pa.Table, *, exact: Collection[str]) -> None:
        """The columns `exact` must read back as they are. Any other may become text."""
        content = self._encode(table, exact)
        try:
            if isinstance(self.filesystem, LocalFiles):
                _replace(Path(path_within(self.filesystem, self.path)), content)
            else:
                self.filesystem.pipe_file(self.path, content)
        except (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError) as error:
            raise DataError(
                f"{self.path} cannot be written ({type(error).__name__}). Check its folder or bucket, and "
                "the right to write there."
            ) from None

    def _encode(self, table: pa.Table, exact: Collection[str]) -> bytes:
        if self._suffix == ".parquet":
            buffer = io.BytesIO()
            pq.write_table(table, buffer)
            return buffer.getvalue()
        for column in table.schema:
            is_lost = column.type in (pa.binary(), pa.large_binary()) or (
                self._suffix == ".csv" and pa.types.is_nested(column.type)
            )
            if is_lost and column.name in exact:
                raise ConfigurationError(
                    f"Column {column.name!r} is of type {column.type}, which could not be read back from "
                    f"{self.path}. Name a .parquet file."
                )
        return _csv(table) if self._suffix == ".csv" else _json_lines(table)


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers of the folder pass over a hidden file.
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _csv(table: pa.Table) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape, table.column_names))
    writer.writerows(map(_cell, row.values()) for row in table.to_pylist())
    # Without the byte order mark, Excel takes the file for the local code page.
    return text.getvalue().encode("utf-8-sig")


def _cell(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return escape(value) if isinstance(value, str) else value


def _json_lines(table: pa.Table) -> bytes:
    return "".join(json.dumps(_plain(row), ensure_ascii=False) + "\n" for row in table.to_pylist()).encode()


def _plain(value: Any) -> Any:
    """The value in JSON's types."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, str | int | float | None):
        return value if value == value else None
    return value.hex() if isinstance(value, bytes) else str(value)
