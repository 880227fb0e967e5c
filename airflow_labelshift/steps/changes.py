"""What a gate serves and how it came to: the numbers to export, and the record of a change."""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.cutoffs import ServingCorrection
from airflow_labelshift.errors import ConfigurationError, TrackingError
from airflow_labelshift.gate.events import UNDOING, AliasMoved, CandidateMoved
from airflow_labelshift.report.record import Change
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.record import read_documents
from airflow_labelshift.steps.serving import numbers_of, serving_in, serving_now
from airflow_labelshift.steps.status import alias_events, commands_for
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.corrections import with_base
from airflow_labelshift.tracking.runs import get_run
from airflow_labelshift.tracking.session import Session


def export(session: Session, gate: GateStatus) -> ServingCorrection:
    """Return the correction that serves now, also if the alias has moved since the gate last ran."""
    if gate.serving_correction:
        return gate.serving_correction
    run = _latest(session, gate)
    return serving_now(OpenRun.of(session, run), serving_in(session, run))


def read_change(session: Session, gate: GateStatus, version: str | None, *options: str) -> Change:
    """Return the alias's latest move, or its latest to `version`. `options` name the gate in a command."""
    events = alias_events(session, gate)
    moves = [each for each in events if isinstance(each, AliasMoved) and each.old not in (None, each.new)]
    if not (wanted := [each for each in moves if version in (None, each.new)]):
        listed = ", ".join(dict.fromkeys(each.new for each in moves))
        raise ConfigurationError(
            f"The gate {gate.gate_id!r} has recorded no change{f' to version {version}' * bool(version)}."
            + f" It has records of the versions {listed}." * bool(listed)
        )
    move = wanted[-1]
    # The candidate's own event is written with the move. A rollback or a move by hand has no such candidate.
    together = takewhile(lambda each: isinstance(each, CandidateMoved), events[events.index(move) + 1 :])
    made = (
        each.candidate
        for each in together
        if isinstance(each, CandidateMoved) and each.state == State.PROMOTED
    )
    run_id, documents, labelled = next(made, None), None, list[str]()
    run = _latest(session, gate)
    is_rollback = move.why.code in UNDOING
    if run_id and not is_rollback:
        with suppress(TrackingError):  # The run was deleted, and the events alone are left.
            run = BatchRun.from_tags(get_run(session, run_id))
            documents = read_documents(session, run_id)
            labelled = list(OpenRun.of(session, run).plan().candidate.trial.batches)
    known, commands = serving_in(session, run), commands_for(session, gate.gate_id, *options)
    before, after = (
        numbers_of(
            OpenRun.of(session, with_base(session, replace(run, model_version=each))).gate, known, each
        )
        for each in (str(move.old), move.new)
    )
    return Change(
        gate_id=move.gate_id,
        model_uri=gate.model_uri,
        move=move,
        before=before,
        after=after,
        documents=documents,
        labelled=labelled,
        undo=None if is_rollback else commands.to("roll-back", "--version", move.new),
    )


def _latest(session: Session, gate: GateStatus) -> BatchRun:
    if gate.batch_run_id is None or gate.serving_version is None:
        raise ConfigurationError(
            f"The gate {gate.gate_id!r} has assessed no batch, or its model is gone. Run it once."
        )
    return BatchRun.from_tags(get_run(session, gate.batch_run_id))
