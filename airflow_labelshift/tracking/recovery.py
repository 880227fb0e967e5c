"""Events for a past that has none: what format 1 stored, or what the registry says once all runs are gone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np
from mlflow.entities import Run
from msgspec import Struct

from airflow_labelshift.correction.transforms import ClassWeights, Transform
from airflow_labelshift.decision.case import BatchRecord, Numbers, State
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.events import OUTSIDER, AliasMoved, Assessed, CandidateMoved, Event, Proposed
from airflow_labelshift.gate.source_mix import Lead
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.losses import floored_weights
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, DRY_RUN, BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.corrections import UNKNOWN_ID, is_copy, read_correction, with_base
from airflow_labelshift.tracking.documents import from_values, read_document
from airflow_labelshift.tracking.migration import format_1_batch
from airflow_labelshift.tracking.runs import search_runs
from airflow_labelshift.tracking.session import Session

_REGISTERED = (State.WON, State.CHALLENGER)
_PATHS = {
    State.LOST: (State.LOST,),
    State.WON: (State.WON,),
    State.CHALLENGER: _REGISTERED,
    State.DECLINED: (*_REGISTERED, State.DECLINED),
    State.PROMOTED: (*_REGISTERED, State.PROMOTED),
    State.ROLLED_BACK: (*_REGISTERED, State.PROMOTED, State.ROLLED_BACK),
}


class RecordFile(Struct):
    """`record.json`."""

    record: BatchRecord
    serving_version: str


class _WeightsFile(Struct):
    classes: tuple[Label, ...]
    source_prevalence: Numbers
    correction_weights: Numbers | None


def assessed_in_files(session: Session, run: Run, alias: str) -> Assessed:
    """Return the event of a run that has its batch only in its files."""
    tags, (record, weights) = (
        run.data.tags,
        (read_document(session, run.info.run_id, name, dict) for name in ("record", "weights")),
    )
    fields = format_1_batch(
        record,
        weights,
        was_promoted=tags.get(Tag.OUTCOME) == "promoted",
        timestamp=run.data.metrics[BATCH_TIMESTAMP],
    )
    return from_values(
        {"event": "Assessed", "alias": alias, "gate_id": tags[Tag.GATE_ID], **fields}, Assessed
    )


def earlier_source(session: Session, run: BatchRun) -> Iterator[Lead]:
    """The source mix that this base had in its corrections, in format 1, or under another name or number."""
    for version in (run.model_version, registry.RegistryAlias(session, run.watch).version("previous")):
        with suppress(TrackingError):
            is_ours = (
                version and with_base(session, replace(run, model_version=version)).base_id == run.base_id
            )
            correction = read_correction(session, run, version) if version and is_ours else None
            if correction and correction.source_prevalence:
                yield Lead(correction.classes, correction.source_prevalence)
    searches: list[tuple[str, ...]] = [(tag_filter(Tag.HISTORY_KEY, run.history_key),)]
    if run.base_id != UNKNOWN_ID:
        # Files that were merely registered under two names may serve two populations, each with its own mix.
        same_model = (
            ()
            if is_copy(session, run.watch.name, run.model_version)
            else (tag_filter(Tag.GATE_KEY, run.gate_key),)
        )
        searches.append((tag_filter(Tag.BASE_ID, str(run.base_id)), *same_model))
    for clauses in searches:
        found = search_runs(
            session,
            run.experiment_id,
            *clauses,
            f"tags.`{Tag.VERDICT}` != ''",
            order_by="attributes.start_time ASC",
            page_size=1,
        )
        real = (each for each in found if run.is_dry or not each.data.tags[Tag.GATE_ID].endswith(DRY_RUN))
        for first in islice(real, 1):
            with suppress(TrackingError):
                file = read_document(session, first.info.run_id, "weights", _WeightsFile)
                if first.data.tags.get(Tag.BASE_ID, run.base_id) == run.base_id:
                    yield Lead(file.classes, file.source_prevalence)


def recover(session: Session, run: BatchRun) -> list[Event]:
    """The alias's candidates that still matter. Nothing, if it has never had one."""
    alias = registry.RegistryAlias(session, run.watch)
    serving, events = alias.version("serving") or run.model_version, list[Event]()
    shared: dict[str, Any] = {"alias": alias.name, "gate_id": run.gate_id, "at": datetime.now(UTC)}
    cause: dict[str, Any] = {"by": OUTSIDER, "why": because("recovered")}
    for candidate, batch_id, state, version, classes, transform in _candidates(
        session, run, serving, alias.version("challenger")
    ):
        events.append(
            Proposed(
                **shared,
                candidate=candidate,
                batch_id=batch_id,
                over=serving,
                classes=classes,
                transform=transform,
            )
        )
        events += [
            CandidateMoved(**shared, **cause, candidate=candidate, state=step, version=version)
            for step in _PATHS[state]
        ]
    events += [AliasMoved(**shared, **cause, old=None, new=serving)] if events else []
    return events


def _candidates(
    session: Session, run: BatchRun, serving: str, challenger: str | None
) -> Iterator[tuple[str, str, State, str | None, tuple[Label, ...], Transform | None]]:
    listed = (str(found.version) for found in registry.list_versions(session, run.watch.name))
    newer = (
        registry.get_version(session, run.watch.name, number)
        for number in listed
        if not run.base.isdigit() or int(number) > int(run.base)
    )
    ours = {
        str(found.version): found
        for found in newer
        if registry.tag_of(found, Tag.LINEAGE_KEY) == run.lineage_key
    }
    states = {number: registry.tag_of(found, Tag.STATE) for number, found in ours.items()}
    offered = _runs_that_ended(session, run, "challenger")
    # Format 1 left a version tagged `promoted` when a person accepted the next challenger, as it had advised.
    served = {
        run.base,
        serving,
        *(number for number, state in states.items() if state in ("promoted", "replaced")),
    }
    advised = {tags[Tag.MODEL_VERSION] for tags in offered.values() if tags.get(Tag.NEW_VERSION) in served}
    tagged = {"challenger": State.WON, "declined": State.DECLINED, "rolled_back": State.ROLLED_BACK}
    for number, found in ours.items():
        state = (
            State.ROLLED_BACK
            if states[number] == "promoted" and number not in advised
            else tagged.get(states[number] or "")
        )
        state = (
            State.PROMOTED
            if number == serving
            else State.CHALLENGER
            if number == challenger and state == State.WON
            else state
        )
        if state and (correction := read_correction(session, run, number)):
            batch_id = registry.tag_of(found, Tag.BATCH_ID) or ""
            yield found.run_id or number, batch_id, state, number, correction.classes, correction.transform
    returned = registry.tag_of(ours[serving], Tag.RETURN) if serving in ours else None
    if returned:  # If it is `done` and this version serves again, a person undid the return.
        yield (
            "return",
            "",
            State.DECLINED if returned == "declined" else State.ROLLED_BACK,
            run.base,
            (),
            None,
        )
    if challenger == run.base != serving:
        made_by = (run_id for run_id, tags in offered.items() if tags.get(Tag.NEW_VERSION) == run.base)
        yield next(made_by, "waiting-return"), "", State.CHALLENGER, run.base, (), None
    for run_id, tags in _runs_that_ended(session, run, "lost").items():
        if tags[Tag.MODEL_VERSION] == serving and Tag.LAPSED not in tags:
            with suppress(TrackingError):
                file = read_document(session, run_id, "weights", _WeightsFile)
                weights = (
                    ClassWeights.of(floored_weights(np.array(file.correction_weights)))
                    if file.correction_weights
                    else None
                )
                yield run_id, tags[Tag.BATCH_ID], State.LOST, None, file.classes, weights


def _runs_that_ended(session: Session, run: BatchRun, outcome: str) -> dict[str, dict[str, str]]:
    """The tags of the gate's runs with that outcome, newest first."""
    clauses = tag_filter(Tag.HISTORY_KEY, run.history_key), tag_filter(Tag.OUTCOME, outcome)
    found = search_runs(session, run.experiment_id, *clauses)
    return {
        each.info.run_id: each.data.tags
        for each in found
        if each.data.tags.get(Tag.BASE_ID) in (None, run.base_id)
    }
