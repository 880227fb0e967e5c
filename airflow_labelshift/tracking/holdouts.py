"""The base's scores on the holdout, stored once and shared by the runs that measured the same thing."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import asdict, dataclass

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.tracking.documents import FOLDER, read_file, read_object, write_documents, write_files
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.names import Tag, tag_filter
from airflow_labelshift.tracking.runs import log_values, search_runs
from airflow_labelshift.tracking.session import Session, if_exists

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class HoldoutFile:
    """`holdout.json`: where a run's scored holdout is, and how it was read."""

    run_id: str
    sha256: str
    key: str | None
    source: str
    fingerprint: str | None
    label: str
    entity: str | None
    changed: bool

    @property
    def name(self) -> str:
        # Named by content, so that a rerun on new data cannot replace what other runs refer to.
        return f"holdouts/{self.sha256[:16]}.npz"


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def last_holdout_file(session: Session, gate: GateRun) -> HoldoutFile | None:
    """Return what the gate last measured this base on."""
    clause = tag_filter(Tag.HOLDOUT_KEY, gate.history_key)
    run = next(search_runs(session, gate.experiment_id, clause, page_size=1), None)
    if run is None:
        return None
    try:
        return read_holdout_file(session, run.info.run_id)
    except TrackingError as error:
        log.warning("The holdout will be scored again. %s", error)
        return None


def read_holdout_file(session: Session, run_id: str) -> HoldoutFile:
    names = HoldoutFile.__dataclass_fields__
    return read_object(
        session, run_id, "holdout", lambda found: HoldoutFile(**{key: found[key] for key in names})
    )


def reusable_content(session: Session, file: HoldoutFile) -> bytes | None:
    """Return stored scores if they are whole, and their run is not waiting to be purged."""
    run = if_exists(session.client.get_run, file.run_id)
    return _content(session, file) if run is not None and run.info.lifecycle_stage == "active" else None


def store_holdout(session: Session, gate: GateRun, file: HoldoutFile, *, content: bytes | None) -> None:
    """Record the run's holdout. `content` is None where `file` refers to scores that are stored already."""
    if content is not None:
        write_files(session, gate.run_id, {file.name: content})
    write_documents(session, gate.run_id, {"holdout": asdict(file)})
    tags = {Tag.HOLDOUT_KEY: gate.history_key, Tag.HOLDOUT_CHANGED: str(file.changed).lower()}
    log_values(session, gate.run_id, tags=tags)


def load_holdout(session: Session, run_id: str) -> tuple[Holdout, HoldoutFile]:
    file = read_holdout_file(session, run_id)
    content = if_exists(_content, session, file)
    if content is None:
        raise TrackingError(
            f"The scored holdout, {FOLDER}/{file.name} of MLflow run {file.run_id}, is missing or damaged. "
            "Clear this batch's confusion_matrix task and those after it, which scores the holdout again."
        )
    return Holdout.from_bytes(content), file


def _content(session: Session, file: HoldoutFile) -> bytes | None:
    content = read_file(session, file.run_id, file.name)
    return content if content is not None and checksum(content) == file.sha256 else None
