"""Models from MLflow, loaded for as long as a step needs them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_labelshift.data import Readable
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.model_files import download_model, version_uri
from airflow_labelshift.tracking.models import LoadedModel, load_model
from airflow_labelshift.tracking.session import Session


@contextmanager
def loaded(session: Session, uri: str) -> Iterator[LoadedModel]:
    with TemporaryDirectory() as folder:
        yield load_model(download_model(session, uri, Path(folder, "model")))


@contextmanager
def scorer_for(session: Session, gate: GateRun, source: Readable) -> Iterator[LoadedModel | None]:
    """Yield the base, or None for a source that holds the base's predictions already."""
    if source.logged is None:
        with loaded(session, version_uri(gate, gate.base_version)) as base:
            yield base
    else:
        _require_base_scores(gate, source.logged.model_version)
        yield None


def _require_base_scores(gate: GateRun, declared: object) -> None:
    why = (
        f"The gate measures with the base, version {gate.base_version} of {gate.watch.name!r}: it would take "
        "any other version's scores for a shift, and a correction's own effect would compound on every run."
    )
    if declared is None and gate.model_version != gate.base_version:
        raise ConfigurationError(
            f"The correction in version {gate.model_version} serves, and the logged predictions do not say "
            f"which version made them. {why} Log the base's scores and declare them with "
            f"LoggedPredictions(..., model_version={gate.base_version}), or pass the features instead."
        )
    if declared is not None and str(declared).strip() != gate.base_version:
        raise ConfigurationError(
            f"The logged predictions are from version {declared}. {why} Log the base's scores, or pass the "
            "features instead."
        )
