"""The files under `labelshift/` in a run or a corrected model."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from mlflow.exceptions import MlflowException

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.tracking.session import Session

T = TypeVar("T")
Document = dict[str, Any]

FOLDER = "labelshift"
SCHEMA_VERSION = 1
_RUN_REMEDY = (
    "Restore the file, or delete that run in MLflow to leave its batch out of the history; clearing its "
    "DAG run then assesses the batch again."
)


def encode(document: Mapping[str, Any]) -> bytes:
    """Return strict JSON with the format's version. MLflow's `log_dict` would let NaN through."""
    return json.dumps({"schema_version": SCHEMA_VERSION, **document}, allow_nan=False).encode()


def decode(content: bytes | None, parse: Callable[[Document], T], *, where: str, remedy: str) -> T:
    """Check a stored file and build an object from it."""
    if content is None:
        raise TrackingError(f"{where} is missing. {remedy}")
    try:
        document = json.loads(content)
        version = document.pop("schema_version")
        if version <= SCHEMA_VERSION:
            return parse(document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TrackingError(f"{where} is damaged ({type(error).__name__}: {error}). {remedy}") from error
    raise TrackingError(
        f"{where} has schema_version {version}, but this release reads up to {SCHEMA_VERSION}. "
        "Upgrade airflow-labelshift on this worker."
    )


def write_documents(session: Session, run_id: str, documents: Mapping[str, Mapping[str, Any]]) -> None:
    write_files(session, run_id, {f"{name}.json": encode(values) for name, values in documents.items()})


def read_document(session: Session, run_id: str, name: str) -> Document:
    return read_object(session, run_id, name, dict)


def read_object(session: Session, run_id: str, name: str, parse: Callable[[Document], T]) -> T:
    content = read_file(session, run_id, f"{name}.json")
    return decode(content, parse, where=f"{FOLDER}/{name}.json of MLflow run {run_id}", remedy=_RUN_REMEDY)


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
            return Path(session.client.download_artifacts(run_id, path, folder)).read_bytes()
        except (MlflowException, OSError):
            # A failed download does not say whether the file or the server is gone. A listing does.
            if any(
                file.path == path for file in session.client.list_artifacts(run_id, posixpath.dirname(path))
            ):
                raise
            return None
