"""Models from MLflow, loaded for as long as a step needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_labelshift.data import Readable
from airflow_labelshift.models.opening import open_scorer
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.steps.logs import as_declared
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.model_files import download_model
from airflow_labelshift.tracking.session import Session


@contextmanager
def loaded(session: Session, uri: str, environment: str | None) -> Iterator[Scorer]:
    with (
        TemporaryDirectory() as folder,
        open_scorer(download_model(session, uri, Path(folder, "model")), environment) as scorer,
    ):
        yield scorer


@contextmanager
def scorer_for(session: Session, run: BatchRun, source: Readable) -> Iterator[Scorer | None]:
    """Yield the base, or None for a source of logged predictions, which meanwhile reads as the base's."""
    if (logged := source.logged) is None:
        with loaded(session, run.base_uri, run.environment) as base:
            yield base
        return
    source.logged = as_declared(session, run, logged)
    try:
        yield None
    finally:
        source.logged = logged
