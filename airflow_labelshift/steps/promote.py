"""Move the watched alias to a challenger, or record why not."""

from __future__ import annotations

import logging
from dataclasses import replace

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.steps.challenge import alias_moved
from airflow_labelshift.steps.publish import amend_provenance, publish_report
from airflow_labelshift.tracking import corrections, registry
from airflow_labelshift.tracking.corrections import Return, State
from airflow_labelshift.tracking.documents import Document
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.names import Outcome, Tag
from airflow_labelshift.tracking.outcomes import Progress, read_progress, write_progress
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def promote_model(session: Session, gate: GateRun, *, promote: bool | str) -> Progress:
    """Finish the run. `promote` is True, False or "approval", which follows the recorded decision."""
    progress = read_progress(session, gate)
    if progress.outcome == Outcome.CHALLENGER and promote and gate.watch.kind != "version":
        settle = _follow_decision if promote == "approval" else _serve
        progress = write_progress(session, gate, settle(session, gate, progress))
    publish_report(session, gate.run_id)
    log.info("%s", progress.reason)
    return progress


def awaits_decision(gate: GateRun, progress: Progress) -> bool:
    """Tell whether there is a challenger that could be served, and on which nobody has decided."""
    undecided = progress.approval is None or progress.approval["decision"] == "expired"
    return progress.outcome == Outcome.CHALLENGER and gate.watch.kind != "version" and undecided


def record_decision(session: Session, gate: GateRun, decision: Document) -> Progress:
    """Store who approved or rejected the challenger, and when."""
    amend_provenance(session, gate.run_id, approval=decision)
    return write_progress(session, gate, replace(read_progress(session, gate), approval=decision))


def _follow_decision(session: Session, gate: GateRun, progress: Progress) -> Progress:
    if progress.approval is None:
        raise ConfigurationError(
            "promote='approval', but nobody has been asked. Put an ApproveModelOperator before this task."
        )
    version, decision = str(progress.version), progress.approval["decision"]
    if decision == "approved":
        return _serve(session, gate, progress)
    if decision == "expired":
        reason = (
            f"Nobody answered in time, so version {version} stays the challenger. To serve it, move the "
            f"{gate.watch.kind} {gate.watch.value!r} to it."
        )
        return replace(progress, reason=reason)
    if version == gate.base_version:
        corrections.mark(session, gate, gate.model_version, Return.DECLINED)
    corrections.mark(session, gate, version, State.DECLINED)
    registry.drop_challenger(session, gate.watch, version)
    reason = f"{progress.approval['by']} turned version {version} down. This mix will not be proposed again."
    return replace(progress, outcome=Outcome.DECLINED, reason=reason)


def _serve(session: Session, gate: GateRun, progress: Progress) -> Progress:
    """Each write can be repeated, and their order leaves the alias on a whole model wherever a task dies."""
    watch, old, new = gate.watch, gate.model_version, str(progress.version)
    if registry.serving_version(session, watch) != new:
        if obstacle := alias_moved(session, gate) or _no_longer_waits(session, gate, new):
            return replace(progress, outcome=Outcome.SUPERSEDED, reason=obstacle)
        registry.set_previous(session, watch, old)
        # Before the move: a correction that stops serving without this mark counts as rolled back.
        corrections.mark(session, gate, old, State.REPLACED)
        # MLflow has no compare-and-set, so look again as late as possible.
        if obstacle := alias_moved(session, gate):
            corrections.mark(session, gate, old, State.PROMOTED)
            return replace(progress, outcome=Outcome.SUPERSEDED, reason=obstacle)
        registry.serve(session, watch, new)
    corrections.mark(session, gate, new, State.PROMOTED)
    if new == gate.base_version:
        corrections.mark(session, gate, old, Return.DONE)
    registry.drop_challenger(session, watch, new)
    why = (progress.comparison or {})["reason"]
    reason = (
        f"{why} {gate.model_uri} is now version {new}; version {old} has the alias {watch.previous_alias!r}."
    )
    return replace(progress, outcome=Outcome.PROMOTED, reason=reason)


def _no_longer_waits(session: Session, gate: GateRun, version: str) -> str | None:
    if registry.challenger_version(session, gate.watch) == version:
        state = registry.get_version(session, gate.watch.name, version).tags.get(Tag.STATE)
        if version == gate.base_version or state == State.CHALLENGER:
            return None
    return (
        f"Version {version} is no longer the challenger: its mix has passed, a newer correction took its "
        "place, or a person moved it. Nothing was promoted."
    )
