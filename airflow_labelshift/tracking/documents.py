"""Typed records as strict JSON, and the files under `labelshift/` in a run."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import msgspec
import numpy as np
from mlflow.exceptions import MlflowException

from airflow_labelshift.correction.transforms import Transform, transform_from_dict
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.tracking.migration import migrated
from airflow_labelshift.tracking.session import Session

T = TypeVar("T")

FOLDER = "labelshift"
SCHEMA_VERSION = 3
RUN_REMEDY = (
    "Restore it, or delete that run in MLflow to leave its batch out of the history; clearing its "
    "DAG run then assesses the batch again."
)


class _Header(msgspec.Struct):
    schema_version: int


def encode(record: Any) -> bytes:
    """With the format's version. NaN becomes null, where MLflow's `log_dict` would let it through."""
    fields = msgspec.to_builtins(record, enc_hook=lambda array: array.tolist())
    return msgspec.json.encode({"schema_version": SCHEMA_VERSION, **fields})


def decode(content: bytes | str | None, kind: type[T], *, where: str, remedy: str = RUN_REMEDY) -> T:
    if content is None:
        raise TrackingError(f"{where} is missing. {remedy}")
    try:
        version = msgspec.json.decode(content, type=_Header).schema_version
        if version < SCHEMA_VERSION:
            return from_values(migrated(msgspec.json.decode(content)), kind)
        if version == SCHEMA_VERSION:
            return msgspec.json.decode(content, type=kind, dec_hook=_custom_type)
    except (msgspec.DecodeError, KeyError) as error:
        raise TrackingError(f"{where} is damaged ({error}). {remedy}") from error
    raise TrackingError(
        f"{where} has schema_version {version}, but this release reads up to {SCHEMA_VERSION}. "
        "Upgrade airflow-labelshift on this worker."
    )


def from_values(values: Any, kind: type[T]) -> T:
    """Return the record that JSON values of the present format describe."""
    return msgspec.json.decode(msgspec.json.encode(values), type=kind, dec_hook=_custom_type)


def _custom_type(kind: type, found: Any) -> Any:
    return transform_from_dict(found) if kind is Transform else np.array(found, float)


def write_documents(session: Session, run_id: str, **documents: Any) -> None:
    write_files(session, run_id, {f"{name}.json": encode(record) for name, record in documents.items()})


def read_document(session: Session, run_id: str, name: str, kind: type[T]) -> T:
    return decode(
        read_file(session, run_id, f"{name}.json"), kind, where=f"{FOLDER}/{name}.json of MLflow run {run_id}"
    )


def write_files(session: Session, run_id: str, files: Mapping[str, bytes]) -> None:
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        session.client.log_artifacts(run_id, folder, FOLDER)


def read_file(session: Session, run_id: str, name: str) -> bytes | None:
    """Return a run's file, or None if it has no such file."""
    path = f"{FOLDER}/{name}"
    with TemporaryDirectory() as folder:
        try:
            # MLflow 3.1 answers any failure with None.
            if (downloaded := session.client.download_artifacts(run_id, path, folder)) is None:
                raise ConnectionError(f"{path} of MLflow run {run_id} could not be downloaded.")
            return Path(downloaded).read_bytes()
        except (MlflowException, OSError):
            # A failed download does not say whether the file or the server is gone. A listing does.
            if any(
                file.path == path for file in session.client.list_artifacts(run_id, posixpath.dirname(path))
            ):
                raise
            return None
