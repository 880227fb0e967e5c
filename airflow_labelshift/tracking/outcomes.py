"""`outcome.json`: a run's candidate, and what became of it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from airflow_labelshift.tracking import corrections
from airflow_labelshift.tracking.documents import Document, read_object, write_documents
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.names import Outcome, Tag
from airflow_labelshift.tracking.runs import get_run, log_values
from airflow_labelshift.tracking.session import Session


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run's correction has come. Each step adds to it, so a retry can pick up from there."""

    challenger_before: str | None = None
    candidate_uri: str | None = None
    build: Document | None = None
    comparison: Document | None = None
    approval: Document | None = None
    version: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None

    @classmethod
    def from_dict(cls, document: Document) -> Progress:
        values: dict[str, Any] = {name: document[name] for name in cls.__dataclass_fields__}
        values["outcome"] = values["outcome"] and Outcome(values["outcome"])
        return cls(**values)


def read_progress(session: Session, gate: GateRun) -> Progress:
    return read_object(session, gate.run_id, "outcome", Progress.from_dict)


def write_progress(session: Session, gate: GateRun, progress: Progress) -> Progress:
    write_documents(session, gate.run_id, {"outcome": asdict(progress)})
    tags = {Tag.OUTCOME: progress.outcome, Tag.NEW_VERSION: progress.version}
    log_values(session, gate.run_id, tags={tag: value for tag, value in tags.items() if value is not None})
    return progress


def is_sealed(session: Session, gate: GateRun) -> bool:
    """Tell whether the run has changed the registry, after which its record may not change."""
    if Tag.NEW_VERSION in get_run(session, gate.run_id).data.tags:
        return True
    # A task may have died between registering and saying so.
    version = corrections.registered_for(session, gate)
    return version is not None and version.run_id == gate.run_id
