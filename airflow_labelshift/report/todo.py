"""What one run asks of a person."""

from datetime import datetime

from airflow_labelshift.gate.snapshot import Call
from airflow_labelshift.policy import Action
from airflow_labelshift.report import needs
from airflow_labelshift.report.documents import Decision, Documents, Failure
from airflow_labelshift.report.needs import Commands, Need


def call_of(documents: Documents) -> Call | None:
    """Return the batch's call for a person, as the snapshot stores it, or None if it makes none."""
    decision, provenance = documents.verdict, documents.provenance
    if decision.action != Action.INVESTIGATE or provenance is None:
        return None
    return Call(
        batch_id=provenance.batch_id,
        since=datetime.fromisoformat(provenance.batch_time),
        task=_task(documents),
        reason=decision.reason,
        causes=(
            cause_in(decision) or str(decision.verdict),
            *(f"column {name}" for name in _columns(documents)),
        ),
        lack_of_fit=decision.figures.get("misfit"),
    )


def needs_of(record: Documents | Failure) -> list[Need]:
    """Return what a run asks of a person, the most pressing first. Outside a DAG there are no commands."""
    if isinstance(record, Failure):
        return [needs.mend_run(record.task_id, record.error, Commands(record.gate_id))]
    found = needs_of(record.failure) if record.failure else []
    decision, progress, provenance = record.verdict, record.outcome, record.provenance
    commands = Commands(provenance.gate_id if provenance else None)
    if decision.action == Action.INVESTIGATE:
        found.append(Need(kind="investigate", task=_task(record), commands=commands.any_of("acknowledge")))
    if progress is None and decision.action == Action.RETRAIN:
        found.append(Need(kind="challenger", task=_correct(decision)))
    if provenance and provenance.owner:
        found.append(needs.free_alias(provenance.owner, commands))
    if version := _waiting(record):
        can_promote = not (provenance and provenance.model_uri.rpartition("/")[2].isdigit())
        found.append(needs.decide_on(version, commands, can_promote=can_promote))
    if record.audit and record.audit.outcome.contradicts:
        found.append(Need(kind="contradicted", task=needs.REVIEW, commands=commands.any_of("status")))
    return found


def todo_line(found: list[Need]) -> str:
    """Return the needs and their commands as one line of text."""
    return " ".join(need.sentence for need in found) or "Nothing to do."


def _waiting(documents: Documents) -> str | None:
    """Return the version that waits for a person. A run's own winner replaces any earlier challenger."""
    progress, provenance = documents.outcome, documents.provenance
    if progress and progress.version:
        return progress.version if progress.outcome == "challenger" and not progress.awaits_labels else None
    return provenance.waiting if provenance else None


def _correct(decision: Decision) -> str:
    if decision.renews:
        return "train the model afresh on the labelled rows"
    return (
        "serve the base model again"
        if decision.returns_to_base
        else "correct the model with the weights below"
    )


def _task(documents: Documents) -> str:
    return needs.task_for(cause_in(documents.verdict), _columns(documents))


def cause_in(decision: Decision) -> str | None:
    return needs.cause_of(decision.grounds).code if decision.grounds else None


def _columns(documents: Documents) -> list[str]:
    return [column.name for column in documents.fit.columns or ()]
