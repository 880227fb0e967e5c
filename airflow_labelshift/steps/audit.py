"""Check a past batch's estimate against labels that have arrived since."""

from __future__ import annotations

import logging

from airflow_labelshift.data import Readable
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.audit import audit_labels
from airflow_labelshift.steps.loading import scorer_for
from airflow_labelshift.steps.publish import publish_report
from airflow_labelshift.steps.scoring import score_labelled
from airflow_labelshift.tracking import runs
from airflow_labelshift.tracking.documents import Document, read_document, read_object, write_documents
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.names import Tag, class_keys, digest, tag_filter
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def find_batch(session: Session, *, experiment: str, batch_id: str, gate_id: str | None) -> GateRun:
    """Return the run that assessed a batch. `gate_id` is needed only where several gates did."""
    experiment_id = runs.find_experiment(session, experiment)
    if experiment_id is None:
        raise TrackingError(f"MLflow has no experiment {experiment!r}. Name the one that the gate logs to.")
    found = [
        run
        for run in runs.search_runs(session, experiment_id, tag_filter(Tag.BATCH_KEY, digest(batch_id)))
        if Tag.VERDICT in run.data.tags and gate_id in (None, run.data.tags[Tag.GATE_ID])
    ]
    if len(found) > 1:
        gates = ", ".join(sorted(repr(run.data.tags[Tag.GATE_ID]) for run in found))
        raise TrackingError(f"Several gates assessed batch {batch_id!r}: {gates}. Pick one with gate_id.")
    if not found:
        newest = next(
            runs.search_runs(session, experiment_id, f"tags.`{Tag.VERDICT}` != ''", page_size=1), None
        )
        hint = (
            newest and f"batch {newest.data.tags[Tag.BATCH_ID]!r} of gate {newest.data.tags[Tag.GATE_ID]!r}"
        )
        raise TrackingError(
            f"No gate{f' {gate_id!r}' if gate_id else ''} has assessed batch {batch_id!r} in the experiment "
            f"{experiment!r}. Spell batch_id and gate_id as the gate does. "
            f"The newest there is {hint or 'none'}."
        )
    return read_object(session, found[0].info.run_id, "provenance", GateRun.from_dict)


def audit_batch(
    session: Session, gate: GateRun, *, labelled: Readable, label: str | None, alpha: float
) -> Document:
    """Record on the batch's run how the estimate fared, and whether it was label shift."""
    holdout, file = load_holdout(session, gate.run_id)
    with scorer_for(session, gate, labelled) as base:
        labels, predictions = score_labelled(
            labelled, base, label=label or file.label, holdout=holdout, entity=file.entity
        )
    batch = read_document(session, gate.run_id, "verdict")["figures"]
    audit = audit_labels(
        holdout,
        labels,
        predictions,
        weights=read_document(session, gate.run_id, "weights"),
        batch_rows=int(batch["rows"]),
        design_effect=batch["rows"] / batch["effective_rows"] if batch["rows"] else 1.0,
        alpha=alpha,
    )
    document = {**audit.to_dict(), "source": labelled.description}
    metrics = {f"audit/{name}": value for name, value in document["figures"].items()}
    for key, share in zip(class_keys(holdout.classes), document["true_prevalence"] or (), strict=False):
        metrics[f"audit/prevalence/{key}"] = share
    write_documents(session, gate.run_id, {"audit": document})
    publish_report(session, gate.run_id, {"audit": document})
    runs.log_values(session, gate.run_id, metrics=metrics, tags={Tag.AUDIT: audit.outcome})
    log.info("%s: %s", audit.outcome, audit.reason)
    return {"audit": str(audit.outcome), "holds": bool(audit.holds), "reason": audit.reason}
