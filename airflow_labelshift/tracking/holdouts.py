"""The base's scores on the holdout. Each run stores its own copy, so that none needs another's files."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from msgspec import Struct

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.stats.columns import ColumnProfile
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.tracking.batch_run import BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.documents import (
    FOLDER,
    read_document,
    read_file,
    write_documents,
    write_files,
)
from airflow_labelshift.tracking.runs import log_values, search_runs
from airflow_labelshift.tracking.session import Session, if_exists

_COLUMNS = "holdouts/columns.npz"


class HoldoutFile(Struct, frozen=True, kw_only=True):
    """`holdout.json`. The scores are in the run `run_id`, which in format 1 may be an earlier one.

    `columns` is the checksum of the profile of the input columns, if there is one. `checked_with` stands for
    this holdout and the training data, once they were found to share no rows, and `unsearched` says why the
    training data could not be read for that. `zones` are those of its columns of times, and `states_order` is
    whether the user said which class each score is for.
    """

    run_id: str
    sha256: str
    key: str | None
    source: str
    fingerprint: str | None
    label: str
    entity: str | None
    changed: bool
    columns: str | None = None
    check_columns: bool | tuple[str, ...] = True
    segment: str | None = None
    weights_by_segment: bool = False
    checked_with: str | None = None
    unsearched: str | None = None
    zones: dict[str, str] = {}
    states_order: bool = False

    @property
    def name(self) -> str:
        return f"holdouts/{self.sha256[:16]}.npz"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def store_holdout(session: Session, run: BatchRun, holdout: Holdout, file: HoldoutFile) -> None:
    profile = {_COLUMNS: holdout.columns.to_bytes()} if holdout.columns else {}
    write_files(session, run.run_id, {file.name: holdout.to_bytes(), **profile})
    write_documents(session, run.run_id, holdout=file)
    tags = {Tag.HOLDOUT_KEY: run.history_key, Tag.HOLDOUT_CHANGED: str(file.changed).lower()}
    log_values(session, run.run_id, tags=tags)


def load_holdout(session: Session, run_id: str, *, with_columns: bool = False) -> tuple[Holdout, HoldoutFile]:
    """Return the run's scored holdout and its record. `with_columns` adds the profile of the inputs."""
    file = read_document(session, run_id, "holdout", HoldoutFile)
    holdout = Holdout.from_bytes(_read_whole(session, file.run_id, file.name, file.sha256))
    holdout = replace(
        holdout,
        measurement=replace(
            holdout.measurement,
            label=file.label,
            entity=file.entity,
            check_columns=file.check_columns,
            segment=file.segment,
            weights_by_segment=file.weights_by_segment,
        ),
    )
    if with_columns and file.columns:
        profile = ColumnProfile.from_bytes(_read_whole(session, file.run_id, _COLUMNS, file.columns))
        holdout = replace(holdout, columns=profile)
    return holdout, file


def _read_whole(session: Session, run_id: str, name: str, sha256: str) -> bytes:
    content = if_exists(read_file, session, run_id, name)
    if content is None or checksum(content) != sha256:
        raise TrackingError(
            f"The scored holdout, {FOLDER}/{name} of MLflow run {run_id}, is missing or damaged. "
            "Clear this batch's confusion_matrix task and those after it, which scores the holdout again."
        )
    return content


def latest_holdout(session: Session, run: BatchRun) -> tuple[Holdout, HoldoutFile] | None:
    """Return the holdout that the gate last measured this base on, unless it is missing or damaged."""
    last = next(
        search_runs(session, run.experiment_id, tag_filter(Tag.HOLDOUT_KEY, run.history_key), page_size=1),
        None,
    )
    if last is not None and last.data.tags.get(Tag.BASE_ID) in (None, run.base_id):
        with suppress(TrackingError):
            return load_holdout(session, last.info.run_id, with_columns=True)
    return None
