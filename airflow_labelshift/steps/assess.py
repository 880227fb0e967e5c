"""Test the unlabelled batch and record the result."""

from __future__ import annotations

import logging
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from airflow_labelshift.data import Readable
from airflow_labelshift.gate.documents import describe
from airflow_labelshift.gate.monitor import assess
from airflow_labelshift.policy import Policy
from airflow_labelshift.report.text import summary_lines
from airflow_labelshift.steps.loading import scorer_for
from airflow_labelshift.steps.publish import publish_report
from airflow_labelshift.steps.scoring import summarize_batch
from airflow_labelshift.steps.shards import merge_shards
from airflow_labelshift.tracking import registry, runs
from airflow_labelshift.tracking.documents import Document, read_document, write_documents
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.history import recall, record_document
from airflow_labelshift.tracking.holdouts import HoldoutFile, load_holdout
from airflow_labelshift.tracking.names import BATCH_TIMESTAMP, Tag, class_keys, digest
from airflow_labelshift.tracking.outcomes import Progress, is_sealed
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

_PACKAGES = (
    "airflow-labelshift",
    "apache-airflow",
    "mlflow-skinny",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
)


def assess_batch(
    session: Session,
    gate: GateRun,
    *,
    target: Readable,
    policy: Policy,
    shards: Iterable[Mapping[str, Any]] | None = None,
) -> Document:
    """Return the verdict and the figures that later tasks need."""
    if is_sealed(session, gate):
        names = ("confusion", "weights", "test", "verdict")
        documents = {name: read_document(session, gate.run_id, name) for name in names}
    else:
        documents = _assess(session, gate, target, policy, shards)
    for line in summary_lines(documents):
        log.info("%s", line)
    return {
        **{key: documents["verdict"][key] for key in ("verdict", "action", "reason")},
        "sigma_min": documents["confusion"]["sigma_min"],
        "pvalue": documents["test"]["pvalue"],
        "classes": documents["weights"]["classes"],
        "weights": documents["weights"]["correction_weights"],
    }


def _assess(
    session: Session,
    gate: GateRun,
    target: Readable,
    policy: Policy,
    shards: Iterable[Mapping[str, Any]] | None,
) -> dict[str, Document]:
    holdout, file = load_holdout(session, gate.run_id)
    if shards is not None:
        summary = merge_shards(session, gate, shards, target=target, file=file)
    else:
        with scorer_for(session, gate, target) as base:
            summary = summarize_batch(target, base, holdout=holdout, label=file.label, entity=file.entity)
    has_scores = holdout.predictions.scores is not None
    measurement = digest(holdout.classes, has_scores, holdout.threshold)
    past = recall(session, gate, batches=policy.remembered, measurement=measurement)
    notes = [*past.notes, *(["The holdout has changed since the gate's last run."] if file.changed else [])]
    for note in notes:
        log.warning("%s", note)
    result = assess(
        holdout, summary, policy=policy, memory=past.memory, batch_id=gate.batch_id, batch_time=gate.time
    )
    if past.memory.owner is None:
        for hold in result.lapsed:
            log.info("The mix that %s was made for has passed, so it no longer counts.", hold.name)
            past.releases[hold.name]()
    documents = describe(result, holdout, past.memory) | {
        "record": record_document(
            result.record, serving_version=past.serving_version, measurement=measurement
        ),
        "summary": summary.moments.to_dict(),
        "anchor": {
            "anchor": result.anchor and result.anchor.to_dict(),
            "returns_to_base": result.returns_to_base,
        },
        "outcome": asdict(Progress(challenger_before=registry.challenger_version(session, gate.watch))),
        "provenance": _provenance(gate, policy, file, target, notes),
    }
    _record(session, gate, documents)
    return documents


def _provenance(
    gate: GateRun, policy: Policy, file: HoldoutFile, target: Readable, notes: list[str]
) -> Document:
    return {
        **gate.to_dict(),
        "policy": policy.to_dict(),
        "packages": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        "data": {
            "holdout": {"source": file.source, "fingerprint": file.fingerprint or file.sha256},
            "target": {"source": target.description, "fingerprint": target.fingerprint()},
            "train": None,
        },
        "approval": None,
        "notes": notes,
    }


def _record(session: Session, gate: GateRun, documents: dict[str, Document]) -> None:
    verdict = documents["verdict"]
    metrics = {**_metrics(documents), BATCH_TIMESTAMP: gate.time.timestamp()}
    runs.forget_attempt(session, gate.run_id, keep=metrics)
    write_documents(session, gate.run_id, documents)
    publish_report(session, gate.run_id, documents)
    # Written last: the history key is what makes later runs count this batch.
    tags = {
        Tag.VERDICT: verdict["verdict"],
        Tag.ACTION: verdict["action"],
        Tag.REASON: verdict["reason"],
        Tag.HISTORY_KEY: gate.history_key,
    }
    runs.log_values(session, gate.run_id, metrics=metrics, tags=tags)


def _metrics(documents: dict[str, Document]) -> dict[str, float | None]:
    weights = documents["weights"]
    metrics = {
        **documents["verdict"]["figures"],
        "sigma_min": documents["confusion"]["sigma_min"],
        "pvalue": documents["test"]["pvalue"],
        "statistic": documents["test"]["statistic"],
    }
    for prefix, values in (("weight", weights["weights"]), ("prevalence", weights["prevalence"])):
        if values is not None:
            keys = (f"{prefix}/{key}" for key in class_keys(weights["classes"]))
            metrics.update(zip(keys, values, strict=True))
    return metrics
