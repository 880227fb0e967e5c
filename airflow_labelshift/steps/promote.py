"""Compare the candidate with the serving model, register it if it wins, and move the alias or say why not."""

import logging

from msgspec import structs

from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.decision.case import State
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.lifecycle import Status
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.report.documents import Approval, Outcome, Progress
from airflow_labelshift.report.needs import Commands
from airflow_labelshift.steps.comparing import check_candidate
from airflow_labelshift.steps.record import (
    open_gate,
    publish_report,
    read_plan,
    read_progress,
    read_provenance,
    under_source,
    upgraded,
    viewpoint,
    write_progress,
)
from airflow_labelshift.steps.snapshot import note_challenger
from airflow_labelshift.tracking import corrections
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.documents import write_documents
from airflow_labelshift.tracking.runs import log_values
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

_OUTCOMES: dict[State, Outcome] = {
    State.LOST: "lost",
    State.CHALLENGER: "challenger",
    State.UNCONFIRMED: "challenger",
    State.PROMOTING: "challenger",
    State.DECLINED: "declined",
    State.PROMOTED: "promoted",
}


def challenge(
    session: Session, run: BatchRun, *, holdout: Readable, labels: LateSource | None = None
) -> Progress:
    """Take the run's candidate as far as the challenger's alias. Safe to repeat after any failure."""
    progress = read_progress(session, run)
    if progress.outcome is not None:
        return write_progress(session, run, progress)
    if (uri := progress.candidate_uri) is None:
        raise ConfigurationError(
            "This batch has no candidate to promote. Run this task after a retraining task, and pass "
            "candidate=<its model's URI> if that task is your own."
        )
    run = upgraded(session, run)
    gate, policy = open_gate(session, run), read_provenance(session, run).policy
    measured, plan, view = (
        under_source(session, run, gate),
        read_plan(session, run),
        viewpoint(session, run, policy),
    )
    asked, is_new = plan.candidate, progress.comparison is None
    comparison = progress.comparison or check_candidate(
        session, run, gate, progress, plan, holdout=measured, rows=holdout, labels=labels, policy=policy
    )
    if is_new or run.run_id not in gate.standing.candidates:
        gate.propose(run.run_id, asked, measured.classes, view)
        log_values(
            session,
            run.run_id,
            metrics={f"comparison/{name}": value for name, value in comparison.figures.items()},
        )
        progress = write_progress(session, run, progress, comparison=comparison)

    def register() -> str:
        if asked.confirms or (asked.is_base and run.base == run.base_version):
            return asked.confirms or run.base
        what = (
            "renewed"
            if asked.renewal
            else "unchanged"
            if asked.is_base
            else f"corrected at batch {run.batch_id}"
        )
        description = f"{run.base_uri}, {what}. {comparison.reason}"
        return corrections.register(session, run, uri, description=description, is_base=bool(asked.renewal))

    why = because("compared", comparison=comparison.reason)
    if not comparison.wins:
        candidate = gate.lose(run.run_id, why, confirms=asked.confirms)
    elif run.is_dry:
        candidate = gate.move(run.run_id, State.WITHDRAWN, because("dry_run"))
    elif obstacle := gate.obstacle(run.run_id, measured, view, challenger_before=progress.challenger_before):
        candidate = gate.move(run.run_id, State.WITHDRAWN, obstacle)
    else:
        candidate = gate.enlist(run.run_id, why, register=register)
    return conclude(session, run, gate, progress, candidate)


def promote_model(session: Session, run: BatchRun, *, promote: bool | str) -> Progress:
    """Finish the run. `promote` is True, False, "confirmed", or "approval" for the recorded decision."""
    progress = read_progress(session, run)
    if progress.outcome == "challenger" and promote and run.watch.kind != "version":
        if promote == "approval" and progress.approval is None:
            raise ConfigurationError(
                "promote='approval', but nobody has been asked. Put an ApproveModelOperator before this task."
            )
        gate, approval = open_gate(session, run), progress.approval if promote == "approval" else None
        candidate, held_back = gate.standing.candidates.get(run.run_id), None
        by = (approval.by or "An approver") if approval else None
        why = because("compared", comparison=progress.comparison and progress.comparison.reason)
        if candidate and approval and approval.decision == "rejected":
            candidate = gate.move(run.run_id, State.DECLINED, because("declined", by=by), by=by)
        elif candidate and approval and approval.decision == "approved":
            candidate = gate.promote(run.run_id, why, over=run.model_version, by=by)
        elif candidate and not approval:
            candidate, held_back = gate.advance(
                run.run_id,
                why,
                over=run.model_version,
                policy=read_provenance(session, run).policy,
                alert_rates=progress.comparison.alert_rates if progress.comparison else None,
                waits_for_labels=promote == "confirmed",
            )
        progress = conclude(session, run, gate, progress, candidate, held_back=held_back)
    publish_report(session, run.run_id)
    log.info("%s", progress.reason)
    return progress


def awaits_decision(run: BatchRun, progress: Progress) -> bool:
    """Tell whether there is a challenger that could be served, and on which nobody has decided."""
    undecided = progress.approval is None or progress.approval.decision == "expired"
    return progress.outcome == "challenger" and run.watch.kind != "version" and undecided


def record_decision(session: Session, run: BatchRun, approval: Approval) -> Progress:
    """Store who approved or rejected the challenger, and when."""
    write_documents(
        session, run.run_id, provenance=structs.replace(read_provenance(session, run), approval=approval)
    )
    return write_progress(session, run, read_progress(session, run), approval=approval)


def conclude(
    session: Session,
    run: BatchRun,
    gate: Gate,
    progress: Progress,
    candidate: Status | None,
    *,
    held_back: Reason | None = None,
) -> Progress:
    """Write down where the candidate stands. One that memory has let go of was superseded long ago."""
    watch, version = run.watch, candidate.version if candidate else progress.version
    outcome = _OUTCOMES.get(candidate.state, "superseded") if candidate else "superseded"
    then = candidate.last.why if candidate and candidate.last else because("not_challenger")
    awaits_labels = candidate is not None and candidate.state == State.UNCONFIRMED
    names = {"version": version, "alias": watch.alias_of("challenger")}
    if then.code == "dry_run":
        outcome = "dry_run"
    elif outcome == "promoted":
        names["alias"] = watch.alias_of("previous")
        then = because("promoted", **names, model_uri=run.model_uri, old=run.model_version)
    elif awaits_labels:
        then = because("awaits_labels", **names)
    elif outcome == "challenger":
        promote, decline = Commands(run.gate_id).any_of("promote", "decline", version=version)
        code = "fixed_version" if watch.kind == "version" else "decide"
        why = held_back or because("expired" if progress.approval else "waits")
        how = because(code, **vars(watch), promote=promote, decline=decline)
        then = because(why.code, **why.figures, **names, how=how)
    comparison = progress.comparison.reason if progress.comparison else None
    reason = comparison if outcome == "lost" else str(because("outcome", comparison=comparison, next=then))
    note_challenger(session, run, gate, reason=reason if held_back else None)
    return write_progress(
        session, run, progress, outcome=outcome, version=version, reason=reason, awaits_labels=awaits_labels
    )
