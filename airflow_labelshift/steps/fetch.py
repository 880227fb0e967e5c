"""Open the batch's run, pin the model, note what has happened to its alias, and record a failure."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice, takewhile
from typing import Any

from airflow_labelshift.decision.case import WAITING, State
from airflow_labelshift.errors import ConfigurationError, LabelShiftError, TrackingError
from airflow_labelshift.gate.events import CandidateMoved, Event, Proposed
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.lifecycle import Status
from airflow_labelshift.reasons import because
from airflow_labelshift.report.formats import plain
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.record import publish_report
from airflow_labelshift.tracking import registry, runs
from airflow_labelshift.tracking.batch_run import PREFIX, Batch, BatchRun, Tag, digest, tag_filter
from airflow_labelshift.tracking.corrections import registered_by, with_base
from airflow_labelshift.tracking.runs import fail_run
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import hand_over, last_active
from airflow_labelshift.tracking.stand_in import register_stand_in

log = logging.getLogger(__name__)

# How far back to look for this alias's last run among those of the model's other aliases.
_RECENT_RUNS = 20
_ERROR_LENGTH = 1500


@dataclass(frozen=True, kw_only=True)
class Caller:
    """The Airflow task that runs this step."""

    dag_id: str
    dag_run_id: str
    task_id: str
    map_index: int = -1
    is_scheduled: bool = False


def fetch_model(
    session: Session, batch: Batch, *, experiment: str, caller: Caller, has_model: bool = True
) -> BatchRun:
    """Resolve the watched model once, so that every later task uses the same version.

    Unless the gate `has_model`, it watches an entry of its own, which its first run registers.
    """
    experiment_id = runs.open_experiment(session, experiment)
    dag_run, task = digest(caller.dag_id, caller.dag_run_id), digest(caller.task_id, caller.map_index)
    opened = runs.open_run(
        session, experiment_id, batch, opened_by=f"{dag_run} {task}", is_scheduled=caller.is_scheduled
    )
    run_id, opener = opened.info.run_id, opened.data.tags.get(Tag.OPENED_BY, "").split()
    if dag_run in opener and task not in opener:
        raise ConfigurationError(
            f"Another task of this DAG run has the gate_id {batch.gate_id!r} for {batch.model_uri} too, so "
            "each would overwrite the other's result. Give every gate a gate_id of its own; in a mapped "
            f"group, map over it. If that task is gone, delete MLflow run {run_id}."
        )
    with (
        _reporting_failure(session, run_id, task_id=caller.task_id),
        runs.running(session, run_id, task_id=caller.task_id),
    ):
        hand_over(session, opened, dag_id=caller.dag_id)
        runs.close_abandoned_runs(session, experiment_id, batch)
        if runs.is_sealed(opened):
            log.info("MLflow run %s has changed the registry, so its recorded result stands.", run_id)
            return replace(BatchRun.from_tags(opened), environment=batch.environment)
        ids = {"experiment_id": experiment_id, "run_id": run_id}
        unpinned = BatchRun(**asdict(batch), **ids, model_version="", base_version="")
        if not has_model:
            register_stand_in(session, unpinned)
        # Unlike its name, the time at which a registered model was created never changes.
        model_key = digest(
            registry.registered_model(session, batch.watch.name).creation_timestamp, *batch.scope
        )
        found = runs.search_runs(
            session, experiment_id, tag_filter(Tag.MODEL_KEY, model_key), page_size=_RECENT_RUNS
        )
        recent = {BatchRun.from_tags(each): each for each in islice(found, _RECENT_RUNS)}
        version = registry.resolve(session, batch.watch)
        first_name = next((each.first_name for each in recent), batch.watch.name)
        run = with_base(session, replace(unpinned, model_version=version, first_name=first_name))
        gate = OpenRun.of(session, run).gate
        last = next((each for each in recent if each.watch.handle == run.watch.handle), None)
        is_new_base = last is not None and last.memory_key != run.memory_key
        gate.notice(
            version, came_from=_came_from(gate, recent[last], version) if last and is_new_base else None
        )
        for earlier, record in recent.items():
            is_cut_short = record.info.status == "FAILED" and Tag.SEALED in record.data.tags
            if not is_cut_short or earlier.gate_key != run.gate_key or gate.other_owner:
                continue
            if earlier.memory_key == run.memory_key:
                _settle(OpenRun.of(session, earlier), gate, record.data.tags)
            elif version in registered_by(session, earlier):  # A renewal's events are its parent's.
                parent = OpenRun.of(session, earlier)
                parent.gate.notice(version)
                _settle(parent, parent.gate, record.data.tags)
        _drop_challenger_of_another_base(session, gate, run)
        pinned = ("batch_time", "model_version", "base_version", "base_name", "base_id", "first_name")
        tags = {Tag.MODEL_KEY: model_key, Tag.DAG_ID: caller.dag_id, Tag.DAG_RUN_ID: caller.dag_run_id}
        if batch.environment or Tag.ENVIRONMENT in opened.data.tags:
            tags[Tag.ENVIRONMENT] = batch.environment or ""
        runs.log_values(
            session, run_id, tags={**tags, **{PREFIX + name: getattr(run, name) for name in pinned}}
        )
        log.info(
            "%s is version %s. Its base, which does the measuring, is %s.",
            batch.model_uri,
            version,
            run.base_uri,
        )
        return run


def _came_from(gate: Gate, last: Any, version: str) -> str | None:
    """Return the version that the last run left serving, or None if it still does or was rolled back."""
    tags, move = last.data.tags, gate.standing.move
    if move and move.at and move.new == version and move.why.code == "undone" and move.at > last_active(last):
        return None
    left = tags[Tag.NEW_VERSION if tags.get(Tag.OUTCOME) == "promoted" else Tag.MODEL_VERSION]
    return None if left == version else str(left)


def _settle(run: OpenRun, gate: Gate, tags: Mapping[str, str]) -> None:
    """Set straight the record of a run that failed after its candidate had won. Nothing is promoted here."""
    if (candidate := gate.standing.candidates.get(run.run_id)) is None:
        return
    why = because("text", text="Its task was stopped before it had finished, and a later run decides afresh.")
    if candidate.state == State.WON:
        # Without a version there is nothing to take back, and the task may yet be registering one.
        version = next(iter(registered_by(run.session, run)), None)
        if candidate.is_return and gate.alias.version("challenger") == run.base:
            version = run.base
        if version is None:
            return
        candidate = gate.move(run.run_id, State.WITHDRAWN, why, version=version)
    elif candidate.state in WAITING and (undone := _before_confirmation(gate, candidate)):
        gate.append(*undone)
        candidate = gate.move(run.run_id, State.WITHDRAWN, why)
    outcome = tags.get(Tag.OUTCOME)
    # A task of the user's own that failed after the promotion still counts.
    has_promoted = candidate.state == State.PROMOTED and (
        outcome != "promoted" or Tag.FAILED_TASK not in tags
    )
    if has_promoted or outcome is None or (outcome == "challenger" and candidate.state == State.WITHDRAWN):
        from airflow_labelshift.steps.promote import conclude  # It imports what scoring needs.

        try:
            conclude(run, gate, run.progress(), candidate)
            if has_promoted:
                runs.mark_finished(run.session, run.run_id)
            publish_report(run.session, run.run_id)
        except (TrackingError, OSError) as error:
            log.warning("MLflow run %s does not show what became of its candidate. %s", run.run_id, error)


def _before_confirmation(gate: Gate, candidate: Status) -> list[Event]:
    """Return the events that make the challenger which `candidate` confirms wait as it did before."""
    earlier = takewhile(lambda each: each.id != candidate.id, gate.standing.candidates.values())
    confirmed = [each.id for each in earlier if each.address == candidate.address and not each.is_return]
    return [
        event
        for event in gate.store.read()
        if isinstance(event, Proposed)
        or (isinstance(event, CandidateMoved) and event.state != State.WITHDRAWN)
        if event.candidate in confirmed[:1]
    ]


def _drop_challenger_of_another_base(session: Session, gate: Gate, run: BatchRun) -> None:
    challenger = gate.alias.version("challenger")
    if challenger is not None and not gate.other_owner:
        lineage = registry.tag_of(registry.get_version(session, run.watch.name, challenger), Tag.LINEAGE_KEY)
        if lineage not in (None, run.lineage_key):
            registry.tag_version(session, run.watch.name, challenger, Tag.STATE, "withdrawn")
            gate.alias.point("challenger", None)


def report_failure(session: Session, run_id: str, *, task_id: str, error: str | None) -> None:
    """Mark the run FAILED, and put `error` in its report. It is None if the task fails on purpose."""
    said = None if error is None else plain(" ".join(session.endpoint.redact(error).split()), _ERROR_LENGTH)
    fail_run(session, run_id, task_id=task_id, error=said)
    if said:
        # The task's own error matters more than any here.
        with suppress(Exception):
            publish_report(session, run_id)


@contextmanager
def _reporting_failure(session: Session, run_id: str, *, task_id: str) -> Iterator[None]:
    """Report an error of the first task, whose run no failure callback can know."""
    try:
        yield
    except LabelShiftError as error:  # Any other may pass with a retry.
        report_failure(session, run_id, task_id=task_id, error=str(error))
        raise
