"""Files on any file system as one source, and Parquet files read by row groups."""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from airflow_labelshift.data.delimited import read_delimited
from airflow_labelshift.data.listing import File, LocalFiles, list_files
from airflow_labelshift.data.options import parse_options
from airflow_labelshift.data.source import Chunk, Notation, Readable, Selection, Shard, chunk_rows, fold
from airflow_labelshift.data.text import EmptyFileError, read_json_lines
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.sources import hide_credentials

_FORMATS = ("parquet", "csv", "jsonl")
# With this many files each, shards are even enough without opening every file in every shard.
_FILES_PER_SHARD = 8
# Without a buffer, Arrow loads each column of a row group whole, however large the writer made it.
_BUFFER_BYTES = 1 << 20
_REMOTE_BUFFER_BYTES = 8 << 20


class FileSource(Readable):
    def __init__(
        self,
        filesystem: AbstractFileSystem,
        paths: Sequence[str],
        *,
        format: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if format not in (None, *_FORMATS):
            raise ConfigurationError(f"format is {format!r}, but must be one of {', '.join(_FORMATS)}.")
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        self.description = hide_credentials(paths[0]) + more
        self._filesystem = filesystem
        self._paths = paths
        self._format = format
        self._options = parse_options(options)
        self._only: File | None = None

    def parts(self) -> list[Readable]:
        files, parts = self._files(), list[Readable]()
        format = self._format or _common_format(files)
        for file in files:
            part = copy(self)
            part._only, part._format, part.description = file, format, file.place
            parts.append(part)
        return parts

    def _files(self) -> list[File]:
        return [self._only] if self._only else list_files(self._filesystem, self._paths)

    def fingerprint(self) -> str | None:
        files = self._files()
        if any(file.version is None for file in files):
            return None
        state = [(file.path, file.size, file.version) for file in files], self._format, self._options
        return hashlib.sha256(repr(state).encode()).hexdigest()

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        files = self._files()
        format = self._format or _common_format(files)
        index, count = shard or (0, 1)
        if count > 1 and selection.others:
            # The model goes by position, so every shard must follow the columns of the same file.
            start = (chunk for file in files for chunk in self._read(file, format, selection, (0, 1)))
            for chunk in islice(start, 1):
                yield replace(chunk, table=chunk.table.slice(0, 0))
        by_row_group = format == "parquet" and len(files) < _FILES_PER_SHARD * count
        for position, file in enumerate(files):
            # Each file deals its row groups out from another shard, so files of one group spread too.
            share = ((index - position) % count, count) if by_row_group else (0, 1)
            if by_row_group or position % count == index:
                yield from self._read(file, format, selection, share)

    def _read(self, file: File, format: str, selection: Selection, share: Shard) -> Iterator[Chunk]:
        try:
            if file.size == 0:
                raise EmptyFileError
            if format == "parquet":
                notation = Notation(self._options)
                yield from (
                    replace(chunk, notation=notation) for chunk in _read_parquet(file, selection, share)
                )
            else:
                read = read_delimited if format == "csv" else read_json_lines
                yield from read(file, selection, self._options)
        except EmptyFileError:
            # Spark and Hadoop write an empty part for a task without rows, and then mark the folder as whole.
            if not file.filesystem.exists(posixpath.join(posixpath.dirname(file.path), "_SUCCESS")):
                size = "no text" if file.size else "0 bytes"
                raise DataError(
                    f"{file.place} is empty ({size}). It may still be being written; if not, remove it."
                ) from None
        except (FileNotFoundError, PermissionError) as error:
            cause = "is gone" if isinstance(error, FileNotFoundError) else "may not be read with these rights"
            raise DataError(f"{file.place} was listed, but {cause}.") from None


def open_files(
    path: str | os.PathLike[str], *, format: str | None = None, options: Mapping[str, Any] | None = None
) -> Readable:
    """Open a local file, folder or glob."""
    text = os.fspath(path)
    if not text.strip():
        raise ConfigurationError("The path is empty. Name a file, a folder or a glob.")
    if "://" in text and not text.startswith("file://"):
        raise ConfigurationError(f"{hide_credentials(text)} is not a local path. Download the files first.")
    return FileSource(LocalFiles(), [text], format=format, options=options)


def _common_format(files: Sequence[File]) -> str:
    first = files[0]
    for file in files:
        if file.format is None:
            raise DataError(
                f"The name of {file.place} does not say that it is Parquet, CSV or JSON Lines. If it is, "
                "rename it or give its format. If not, export it as one, or leave it out with a glob."
            )
        if file.format != first.format:
            raise DataError(
                f"{file.place} is {file.format}, but {first.place} is {first.format}. Choose one kind with a "
                "glob."
            )
    return str(first.format)


def _read_parquet(file: File, selection: Selection, share: Shard) -> Iterator[Chunk]:
    is_local = isinstance(file.filesystem, LocalFiles)
    size = _BUFFER_BYTES if is_local else _REMOTE_BUFFER_BYTES
    try:
        # Reading ahead in an object store would fetch the columns that are not needed.
        with (
            pa.OSFile(file.path) if is_local else file.filesystem.open(file.path, cache_type="none") as handle
        ):
            reader = pq.ParquetFile(
                handle, buffer_size=size, pre_buffer=False, page_checksum_verification=True
            )
            yield from _row_groups(reader, file, selection, share)
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError too. Any other comes from the store, and a retry may pass.
        if not isinstance(error, pa.ArrowException) and (type(error) is not OSError or error.errno):
            raise
        raise DataError(
            f"{file.place} is truncated, damaged or not Parquet. Write it again. The reader said: {error}"
        ) from None


def _row_groups(reader: pq.ParquetFile, file: File, selection: Selection, share: Shard) -> Iterator[Chunk]:
    schema = reader.schema_arrow
    named = {fold(name) for name in selection.columns}
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in schema.names if name not in index or fold(name) in named]
    from_folders = {
        name: value for name, value in file.partitions.items() if fold(name) in named - set(map(fold, stored))
    }
    found = [*stored, *from_folders]
    own_names = {name: found[position] for name, position in selection.match(found, file.place).items()}
    to_read = [own for own in own_names.values() if own not in from_folders]
    untyped = frozenset(name for name, own in own_names.items() if own in from_folders)

    rows_before = 0
    for group in range(reader.num_row_groups):
        if group % share[1] != share[0]:
            rows_before += reader.metadata.row_group(group).num_rows
            continue
        for batch in reader.iter_batches(chunk_rows(len(to_read)), row_groups=[group], columns=to_read):
            columns = {
                name: pa.repeat(pa.scalar(from_folders[own], pa.string()), batch.num_rows)
                if name in untyped
                else batch[own]
                for name, own in own_names.items()
            }
            yield Chunk(pa.table(columns), file.place, rows_before, untyped)
            rows_before += batch.num_rows
