"""Measure the base on the holdout."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from airflow_labelshift.data import Readable
from airflow_labelshift.gate.documents import describe_confusion
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.loading import scorer_for
from airflow_labelshift.steps.scoring import score_holdout
from airflow_labelshift.tracking import holdouts
from airflow_labelshift.tracking.documents import Document, read_document, write_documents
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.names import digest
from airflow_labelshift.tracking.outcomes import is_sealed
from airflow_labelshift.tracking.runs import log_values
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Measuring:
    """How to read the holdout's labels and the model's predictions."""

    label: str
    classes: Sequence[Any] | None = None
    source_prevalence: Mapping[Any, float] | Sequence[float] | float | None = None
    threshold: float | None = None
    positive_class: Any = None
    entity: str | None = None


def measure_model(session: Session, gate: GateRun, *, holdout: Readable, measuring: Measuring) -> Document:
    """Store the base's scores on the holdout and its confusion matrix, and return `sigma_min`."""
    if is_sealed(session, gate):
        confusion = read_document(session, gate.run_id, "confusion")
    else:
        confusion = describe_confusion(_score_or_reuse(session, gate, holdout, measuring))
        write_documents(session, gate.run_id, {"confusion": confusion})
        log_values(session, gate.run_id, metrics={"sigma_min": confusion["sigma_min"]})
    return {"sigma_min": confusion["sigma_min"]}


def _score_or_reuse(session: Session, gate: GateRun, source: Readable, measuring: Measuring) -> Holdout:
    fingerprint = source.fingerprint()
    key = fingerprint and digest(fingerprint, repr(source.logged), repr(measuring))
    last = holdouts.last_holdout_file(session, gate)
    stored = last and holdouts.reusable_content(session, last)
    if last and stored and key and key == last.key:
        log.info("The holdout has not changed, so its scores from MLflow run %s are used.", last.run_id)
        holdouts.store_holdout(session, gate, replace(last, changed=False), content=None)
        return Holdout.from_bytes(stored)
    with scorer_for(session, gate, source) as base:
        measured = score_holdout(source, base, **asdict(measuring))
    content = measured.to_bytes()
    sha256 = holdouts.checksum(content)
    file = holdouts.HoldoutFile(
        run_id=last.run_id if last and content == stored else gate.run_id,
        sha256=sha256,
        key=key,
        source=source.description,
        fingerprint=fingerprint,
        label=measuring.label,
        entity=measuring.entity,
        changed=last is not None and last.sha256 != sha256,
    )
    if file.changed:
        log.warning("The holdout, or how it is read, has changed since the gate's last run.")
    holdouts.store_holdout(session, gate, file, content=None if content == stored else content)
    return measured
