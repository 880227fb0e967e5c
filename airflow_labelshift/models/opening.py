"""A `Scorer` for a model's folder."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from airflow_labelshift.models.scorer import Scorer


@contextmanager
def open_scorer(directory: Path, environment: str | None) -> Iterator[Scorer]:
    """In this process, or else in the interpreter that ``environment`` names or asks to be built."""
    if environment is None:
        from airflow_labelshift.models.local import LocalScorer

        yield LocalScorer(directory)
    else:
        from airflow_labelshift.models.remote import RemoteScorer

        with closing(RemoteScorer(directory, environment)) as scorer:
            yield scorer
