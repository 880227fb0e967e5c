"""Find the files that a path, folder or glob names."""

import glob
import posixpath
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from airflow_labelshift.errors import DataError, NoFilesError
from airflow_labelshift.internals import path_within
from airflow_labelshift.sources import hide_credentials

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_SUFFIXES = re.compile(rf"(?i)({'|'.join(map(re.escape, _FORMAT_BY_SUFFIX))})(\.(gz|bz2|xz))?$")
_COPY_MARK = re.compile(r"(?i)(?<=/)copy of (?=[^/]*$)|( ?\(\d+\)|[ _-]+copy( \d+)?| \(copy\))+$")
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "last_modified", "created")


class LocalFiles(LocalFileSystem):  # type: ignore[misc]
    def walk(self, *args: Any, **options: Any) -> Any:
        # By default, a folder that cannot be listed is passed over in silence.
        return super().walk(*args, **options | {"on_error": "raise"})


@dataclass(frozen=True)
class File:
    filesystem: AbstractFileSystem
    path: str
    place: str
    """The path as messages show it."""
    size: int
    version: str | None
    """What the file system changes when the content changes."""

    @property
    def format(self) -> str | None:
        name = PurePosixPath(self.path.lower())
        if name.name.endswith(".parquet.gzip"):  # pandas' name for gzip inside the file
            return "parquet"
        return _FORMAT_BY_SUFFIX.get((name.with_suffix("") if self.compression else name).suffix)

    @property
    def compression(self) -> str | None:
        return _COMPRESSION_BY_SUFFIX.get(PurePosixPath(self.path.lower()).suffix)

    @property
    def partitions(self) -> dict[str, str | None]:
        """Columns that are stored as ``name=value`` folders."""
        pairs = (part.split("=", 1) for part in self.path.split("/")[:-1] if "=" in part)
        return {unquote(name): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for name, v in pairs}


def list_files(filesystem: AbstractFileSystem, paths: Sequence[str]) -> list[File]:
    """Every data file under the paths, once each and in a fixed order."""
    filesystem.invalidate_cache()
    found: dict[str, dict[str, Any]] = {}
    for path in paths:
        place = _place(filesystem, path)
        try:
            matches = _expand(filesystem, path_within(filesystem, path))
        except (FileNotFoundError, NotADirectoryError):
            matches = {}
        except PermissionError:
            raise DataError(
                f"Listing {place} is not permitted. Check the credentials and their rights."
            ) from None
        if not matches:
            raise NoFilesError(f"No file matches {place}. Check the path, and that the data has arrived.")
        if path_within(filesystem, path) not in matches:
            _refuse_unfinished(filesystem, matches)
            _refuse_copies(filesystem, matches)
        found |= dict(sorted(matches.items()))
    return [_describe(filesystem, path, details) for path, details in found.items()]


def _expand(filesystem: AbstractFileSystem, path: str) -> dict[str, dict[str, Any]]:
    if filesystem.isfile(path):
        return {path: filesystem.info(path)}
    if not glob.has_magic(path) or filesystem.isdir(path):
        return _visible(filesystem, path, filesystem.find(path, detail=True))
    root, _, _ = re.split(r"[*?\[]", path)[0].rpartition("/")
    found: dict[str, dict[str, Any]] = {}
    for match, details in filesystem.glob(path, detail=True).items():
        is_folder = details["type"] == "directory"
        found |= filesystem.find(match, detail=True) if is_folder and "**" not in path else {match: details}
    return _visible(filesystem, root, found)


def _visible(
    filesystem: AbstractFileSystem, root: str, found: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Leave out what writers put beside the data, such as ``_SUCCESS``, ``.crc`` and ``_temporary/``."""
    visible, partitioned = {}, {}
    for path, details in found.items():
        parts = path.removeprefix(root).split("/")
        if "_delta_log" in parts or ".hoodie" in parts or path.endswith(".metadata.json"):
            raise DataError(
                f"{_place(filesystem, root)} is a Delta, Hudi or Iceberg table, whose files include deleted "
                "rows. Read it with DeltaTable, IcebergTable, SparkTable or Sql."
            )
        hidden = [part for part in parts if part.startswith((".", "_"))]
        if details["type"] == "directory" or path.endswith(("/", "_$folder$")):
            continue
        if not hidden:
            visible[path] = details
        elif all(part.startswith("_") and "=" in part for part in hidden):
            partitioned[path] = details
    # A partition column's name may start with an underscore, but then all the files lie under it.
    return visible or partitioned


def _refuse_unfinished(filesystem: AbstractFileSystem, paths: Iterable[str]) -> None:
    """Spark and Hadoop keep ``_temporary`` above the partitions until they write ``_SUCCESS`` there."""
    folders = {posixpath.dirname(path) for path in paths}
    for folder in sorted(folders | {re.sub(r"(/[^/]*=[^/]*)+$", "", folder) for folder in folders}):
        with suppress(PermissionError):  # The right to read may end at one partition.
            if filesystem.exists(f"{folder}/_temporary") and not filesystem.exists(f"{folder}/_SUCCESS"):
                raise DataError(
                    f"{_place(filesystem, folder)} has a _temporary folder and no _SUCCESS, so only some of "
                    "its rows may be there. Wait for its writer; if that failed, write the folder again."
                )


def _refuse_copies(filesystem: AbstractFileSystem, found: dict[str, dict[str, Any]]) -> None:
    """A copy has another file's name, with a mark such as ``(1)`` or with any addition and the same size."""
    stems = {path: _SUFFIXES.sub("", path) for path in found}
    by_stem = {stem: path for path, stem in stems.items()}
    sizes = {stem: found[path]["size"] for stem, path in by_stem.items()}
    for path, stem in stems.items():
        name = posixpath.basename(stem)
        shorter = [stem[: mark.start() - len(name)] for mark in re.finditer("[ _.(-]", name)]
        alike = [each for each in shorter if sizes[stem] and sizes.get(each) == sizes[stem]]
        for original in (_COPY_MARK.sub("", stem), *alike):
            if (other := by_stem.get(original, path)) != path:
                raise DataError(
                    f"{_place(filesystem, path)} looks like a copy of {posixpath.basename(other)}, so rows "
                    "would count twice. Remove one. If both are data, rename one or list both paths."
                )


def _describe(filesystem: AbstractFileSystem, path: str, details: dict[str, Any]) -> File:
    version = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
    if details.get("islink") and filesystem.isdir(path):
        raise DataError(f"{path} is a link to a folder, which is not followed. Name it in a list of paths.")
    return File(filesystem, path, _place(filesystem, path), details["size"], version)


def _place(filesystem: AbstractFileSystem, path: str) -> str:
    return hide_credentials(path if isinstance(filesystem, LocalFiles) else filesystem.unstrip_protocol(path))
