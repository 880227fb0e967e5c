"""One gate's runs, the moves of its alias and people's answers."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from math import isfinite
from typing import Any

from msgspec import structs

from airflow_labelshift.errors import ConfigurationError, TrackingError
from airflow_labelshift.gate.events import (
    OUTSIDER,
    Acknowledged,
    AliasMoved,
    Assessed,
    CandidateMoved,
    Event,
    Reset,
    State,
)
from airflow_labelshift.report.formats import class_name
from airflow_labelshift.report.status import Deed, GateStatus, PastRun
from airflow_labelshift.tracking.batch_run import parse_model_uri
from airflow_labelshift.tracking.documents import encode
from airflow_labelshift.tracking.names import Tag, class_keys
from airflow_labelshift.tracking.runs import Events, failure_in, read_tag
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import last_active, recent_runs, runs_with_deeds


def with_history(session: Session, gate: GateStatus) -> GateStatus:
    """Each run holds the events of its time, so together they hold those that memory has let go of."""
    runs = recent_runs(session, gate.experiment_id, gate.key)[::-1]
    history, found = [_row(run, gate.followed) for run in runs], dict[bytes, Event]()
    for run in (*runs_with_deeds(session, gate.experiment_id, gate.key), *runs[-1:]):
        with suppress(TrackingError):  # Its row says so.
            found |= {encode(event): event for event in read_tag(run, Tag.EVENTS, Events).events}
    alias = None
    with suppress(ConfigurationError):
        alias = parse_model_uri(gate.model_uri).handle
    own = sorted(
        (event for event in found.values() if event.alias == alias),
        key=lambda event: (event.at.timestamp() if event.at else 0, event.sequence),
    )
    return structs.replace(
        gate,
        history=sorted(history, key=lambda row: (row.batch_time or gate.last_run.at).timestamp()),
        moves=_moves(gate, own, runs),
        answers=list(_answers(gate, own)),
    )


def _row(run: Any, followed: str | None) -> PastRun:
    tags, time, failure = run.data.tags, None, failure_in(run)
    with suppress(KeyError, ValueError):
        time = datetime.fromisoformat(tags[Tag.BATCH_TIME])
    row = PastRun(
        run_id=run.info.run_id,
        batch_id=tags.get(Tag.BATCH_ID, ""),
        batch_time=time,
        status=run.info.status,
        verdict=tags.get(Tag.VERDICT),
        action=tags.get(Tag.ACTION),
        version=tags.get(Tag.MODEL_VERSION),
        outcome=tags.get(Tag.OUTCOME),
        new_version=tags.get(Tag.NEW_VERSION),
        audit=tags.get(Tag.AUDIT),
        problem=f"Failed. {failure[1] or ''}".strip() if failure else None,
    )
    try:
        events = read_tag(run, Tag.ASSESSED, Events).events if Tag.ASSESSED in tags else []
    except TrackingError as error:
        return structs.replace(row, problem=str(error))
    return next(
        (_with_shares(row, run, each, followed) for each in events if isinstance(each, Assessed)), row
    )


def _with_shares(row: PastRun, run: Any, event: Assessed, followed: str | None) -> PastRun:
    names, record = [class_name(label) for label in event.classes], event.record
    if followed not in names:
        return row
    at = names.index(followed)
    share, low, high = (each[at] if each else None for each in (record.prevalence, record.low, record.high))
    truth = run.data.metrics.get(f"audit/prevalence/{class_keys(event.classes)[at]}")
    truth = truth if truth is not None and isfinite(truth) else None
    return structs.replace(row, share=share, low=low, high=high, true_share=truth)


def _moves(gate: GateStatus, events: list[Event], runs: list[Any]) -> list[Deed]:
    moves = [
        _move(event.at, event.old, event.new, event.by, str(event.why))
        for event in events
        if isinstance(event, AliasMoved)
    ]
    recorded = {(move.old, move.new) for move in moves}
    # Format 1 had no events, so its promotions are known only from their runs.
    earlier = [
        _move(last_active(run), *step, f"the gate {gate.gate_id}", tags.get(Tag.REASON, ""))
        for run in runs
        if (tags := run.data.tags).get(Tag.OUTCOME) == "promoted" and Tag.BASE_ID not in tags
        if (step := (tags.get(Tag.MODEL_VERSION), tags.get(Tag.NEW_VERSION))) not in recorded
    ]
    known: list[Deed] = []
    for move in (*earlier, *moves):
        # A move to another base is in the events of both.
        if not known or known[-1].new != move.new or move.old not in (None, known[-1].old):
            known.append(move)
    if known and gate.serving_version not in (None, known[-1].new):
        why = "The gate has not run since."
        known.append(_move(gate.last_run.at, known[-1].new, gate.serving_version, OUTSIDER, why))
    return known


def _move(at: datetime | None, old: str | None, new: str | None, by: str, why: str) -> Deed:
    what = f"Moved from version {old} to {new}" if old else f"Version {new} served"
    return Deed(at=at, what=what, by=by, why=why, old=old, new=new)


def _answers(gate: GateStatus, events: list[Event]) -> Iterator[Deed]:
    versions: dict[str, str] = {}
    for event in events:
        if isinstance(event, CandidateMoved) and event.version:
            versions[event.candidate] = event.version
        if event.gate_id != gate.gate_id:
            continue
        if isinstance(event, CandidateMoved) and event.state == State.DECLINED:
            what = f"Declined version {versions.get(event.candidate, 'unknown')}"
            yield Deed(at=event.at, what=what, by=event.by, why=str(event.why))
        elif isinstance(event, Reset | Acknowledged):
            what = "Reset" if isinstance(event, Reset) else f"Acknowledged: {', '.join(event.needs)}"
            yield Deed(at=event.at, what=what, by=event.by, why=str(event.why))
