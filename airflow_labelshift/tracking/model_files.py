"""Model folders, moved between MLflow and the local disk without MLflow's global URIs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import yaml
from mlflow.artifacts import download_artifacts, list_artifacts
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException

from airflow_labelshift.errors import ModelError, TrackingError
from airflow_labelshift.tracking.batch_run import BatchRun, parse_model_uri
from airflow_labelshift.tracking.endpoint import without_credentials
from airflow_labelshift.tracking.registry import get_version, resolve
from airflow_labelshift.tracking.session import Session, error_code, if_exists

# How servers without logged models, such as MLflow 2 and Azure ML, answer.
_NO_SUCH_CALL = ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED", "NOT_FOUND", "FEATURE_DISABLED")
_IN_RUN = "candidate-"


@contextmanager
def downloaded(session: Session, uri: str) -> Iterator[Path]:
    """Yield a copy of the model at any MLflow model URI, or in a local folder."""
    location, tracking_uri = source_of(session, uri), session.client.tracking_uri
    with TemporaryDirectory() as scratch:
        try:
            folder = Path(download_artifacts(location, dst_path=scratch, tracking_uri=tracking_uri))
        except (MlflowException, OSError):
            if list_artifacts(location, tracking_uri=tracking_uri):
                raise
            folder = Path(scratch)
        if not (folder / "MLmodel").is_file():
            raise ModelError(
                f"{without_credentials(uri)} holds no MLflow model: there is no MLmodel file at "
                f"{without_credentials(location)}. Check the URI, and that this worker can read that storage."
            )
        yield folder


def read_model_files(session: Session, uri: str, *paths: str) -> list[bytes | None]:
    """Return some of a model's files: None for one whose name or folder the model does not have."""
    location, tracking_uri = source_of(session, uri).rstrip("/"), session.client.tracking_uri

    def names_in(folder: str) -> set[str]:
        return {Path(entry.path).name for entry in list_artifacts(folder, tracking_uri=tracking_uri)}

    # A failed download does not say whether the file or the server is gone. A listing does.
    top, contents = names_in(location), list[bytes | None]()
    with TemporaryDirectory() as scratch:
        for path in paths:
            first, _, rest = path.partition("/")
            exists = first in top and (not rest or rest in names_in(f"{location}/{first}"))
            file = exists and download_artifacts(
                f"{location}/{path}", dst_path=scratch, tracking_uri=tracking_uri
            )
            contents.append(Path(file).read_bytes() if file else None)
    return contents


def log_model(session: Session, run: BatchRun, folder: Path) -> str:
    """Log a model folder as an output of the run, and return its URI once all of it is stored."""
    client = session.client
    try:
        logged = client.create_logged_model(run.experiment_id, name="candidate", source_run_id=run.run_id)
    except MlflowException as error:
        if error_code(error) not in _NO_SUCH_CALL:
            raise
        return _log_in_run(session, run, folder)
    _describe(folder, run_id=run.run_id, model_id=logged.model_id, artifact_path=logged.artifact_location)
    client.log_model_artifacts(logged.model_id, str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    try:
        client.log_outputs(run.run_id, [LoggedModelOutput(logged.model_id, step=0)])
    except MlflowException:
        # The client repeats a request whose reply was lost, and some servers refuse the repeat.
        outputs = client.get_run(run.run_id).outputs
        if not outputs or logged.model_id not in {output.model_id for output in outputs.model_outputs}:
            raise
    return f"models:/{logged.model_id}"


def _log_in_run(session: Session, run: BatchRun, folder: Path) -> str:
    """Log the model as MLflow 2 does, in a folder of its own so that no two attempts mix their files."""
    path = f"{_IN_RUN}{uuid4().hex[:8]}"
    _describe(folder, run_id=run.run_id, model_id=None, artifact_path=path)
    session.client.log_artifacts(run.run_id, str(folder), path)
    return f"runs:/{run.run_id}/{path}"


def _describe(folder: Path, **fields: str | None) -> None:
    """Set fields of `MLmodel` as YAML: MLflow would write a signature that an older MLflow may not read."""
    description = yaml.safe_load((folder / "MLmodel").read_bytes()) | fields
    known = {name: value for name, value in description.items() if value is not None or name not in fields}
    (folder / "MLmodel").write_text(yaml.safe_dump(known), encoding="utf-8")


def create_version(session: Session, run: BatchRun, uri: str, **options: Any) -> str:
    """Register the model at `uri` as a version of the watched one, made by the run."""
    model_id = logged_model_id(uri)
    source = source_of(session, uri) if model_id else uri
    created = session.client.create_model_version(
        run.watch.name, source, run.run_id, model_id=model_id, **options
    )
    return str(created.version)


def is_logged_by(run: BatchRun, uri: str) -> bool:
    """Whether `log_model` gave this URI, rather than its being a version's."""
    return bool(logged_model_id(uri)) or uri.startswith(f"runs:/{run.run_id}/{_IN_RUN}")


def logged_model_id(uri: str) -> str | None:
    match = re.fullmatch(r"models:/(m-[0-9a-f]+)/?", uri)
    return match[1] if match else None


def source_of(session: Session, uri: str) -> str:
    """Return where a model's files are. MLflow would look a `models:/` URI up on its global server."""
    if model_id := logged_model_id(uri):
        logged = if_exists(session.client.get_logged_model, model_id)
        if logged is None:
            raise TrackingError(
                f"The logged model {uri} does not exist, or was deleted. Log the model again."
            )
        return str(logged.artifact_location)
    if in_run := re.fullmatch(r"runs:/+([^/]+)/(.+?)/?", uri):
        # Left to MLflow, it also asks for a logged model of that name, which not every server can answer.
        folder = f"{session.client.get_run(in_run[1]).info.artifact_uri.rstrip('/')}/{in_run[2]}"
        return folder if list_artifacts(folder, tracking_uri=session.client.tracking_uri) else uri
    if not uri.startswith("models:/"):
        return uri
    watch = parse_model_uri(uri)
    version = get_version(session, watch.name, resolve(session, watch)).version
    if session.is_unity_catalog:
        # Only this URI fetches the storage's temporary credentials. The session has set the global server.
        return f"models:/{watch.name}/{version}"
    return source_of(session, session.client.get_model_version_download_uri(watch.name, str(version)))
