"""The gate's memory, rebuilt from MLflow for each batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import cast

from mlflow.entities import Run

from airflow_labelshift.gate.memory import Anchor, BatchRecord, Hold, HoldKind, Memory
from airflow_labelshift.tracking import corrections, registry
from airflow_labelshift.tracking.corrections import Return, State
from airflow_labelshift.tracking.documents import Document, read_object
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.names import BATCH_TIMESTAMP, Outcome, Tag, tag_filter
from airflow_labelshift.tracking.runs import log_values, search_runs
from airflow_labelshift.tracking.session import Session

_NEWEST_FIRST = f"metrics.{BATCH_TIMESTAMP} DESC"
_HELD_BY_STATE: dict[str, HoldKind] = {State.PROMOTED: "rolled_back", State.DECLINED: "declined"}


@dataclass(frozen=True)
class Recollection:
    """A memory, the version that it takes as serving, and how to lift each hold that may lapse."""

    memory: Memory
    serving_version: str
    releases: dict[str, Callable[[], None]]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _PastBatch:
    run: Run
    record: BatchRecord
    serving_version: str
    measurement: str

    @property
    def outcome(self) -> str | None:
        return self.run.data.tags.get(Tag.OUTCOME)


def record_document(record: BatchRecord, *, serving_version: str, measurement: str) -> Document:
    """Return `record.json`. Batches compare only if they share a `measurement`: classes and threshold."""
    return {"record": record.to_dict(), "serving_version": serving_version, "measurement": measurement}


def read_target(session: Session, run_id: str) -> Anchor | None:
    """Return the mix that a run's candidate is tuned to; None if the candidate is the base."""

    def parse(document: Document) -> Anchor | None:
        return None if document["returns_to_base"] else Anchor.from_dict(document["anchor"])

    return read_object(session, run_id, "anchor", parse)


def latest_later_run(session: Session, gate: GateRun) -> Run | None:
    """Return the gate's newest assessed run, if its batch comes after this one."""
    clauses = (
        tag_filter(Tag.GATE_KEY, gate.gate_key),
        f"metrics.{BATCH_TIMESTAMP} > {gate.time.timestamp():.6f}",
    )
    runs = search_runs(session, gate.experiment_id, *clauses, order_by=_NEWEST_FIRST, page_size=2)
    return next((run for run in runs if run.info.run_id != gate.run_id), None)


def recall(session: Session, gate: GateRun, *, batches: int, measurement: str) -> Recollection:
    """Read at most `batches` earlier batches, and whatever the registry remembers."""
    found, notes = _past_batches(session, gate, limit=batches)
    past = list(takewhile(lambda batch: batch.measurement == measurement, found))
    if len(past) < len(found):
        notes.append("The history restarted when the classes or the threshold changed.")
    versions = corrections.lineage(session, gate)
    version, anchor = gate.model_version, corrections.read_anchor(session, gate, gate.model_version)
    later = latest_later_run(session, gate)
    is_old = later is not None or bool(anchor and anchor.batch_time and anchor.batch_time > gate.time)
    if later is not None:
        notes.append(f"The later batch {later.data.tags[Tag.BATCH_ID]!r} has already been assessed.")
    if is_old:
        version = _served_after(past[0]) if past else gate.base_version
        version = version if version in (*versions, gate.model_version) else gate.base_version
        anchor = corrections.read_anchor(session, gate, version)
    current = list(takewhile(lambda b: b.serving_version == version and b.outcome != Outcome.PROMOTED, past))
    lapsing = [] if is_old else [*_waiting(session, gate, versions), *_lost(session, current)]
    memory = Memory(
        serving=anchor,
        history=tuple(batch.record for batch in reversed(current)),
        earlier=tuple(batch.record for batch in reversed(past[len(current) :])),
        holds=() if is_old else (*_refused(session, gate, versions), *(hold for hold, _ in lapsing)),
        is_old=is_old,
        owner=registry.other_owner(session, gate.watch, gate.gate_id),
    )
    return Recollection(memory, version, {hold.name: release for hold, release in lapsing}, tuple(notes))


def _past_batches(session: Session, gate: GateRun, *, limit: int) -> tuple[list[_PastBatch], list[str]]:
    """Return earlier batches, newest first, and a note if runs were deleted among them."""
    clauses = (
        tag_filter(Tag.HISTORY_KEY, gate.history_key),
        f"metrics.{BATCH_TIMESTAMP} <= {gate.time.timestamp():.6f}",
    )
    runs = search_runs(
        session,
        gate.experiment_id,
        *clauses,
        order_by=_NEWEST_FIRST,
        page_size=min(limit + 1, 500),
        with_deleted=True,
    )
    past: list[_PastBatch] = []
    deleted: dict[str, str] = {}
    for run in runs:
        if run.data.tags[Tag.RUN_KEY] == gate.run_key:
            continue
        if run.info.lifecycle_stage != "active":
            deleted[run.data.tags[Tag.BATCH_ID]] = run.info.run_id
            continue
        past.append(read_object(session, run.info.run_id, "record", partial(_past_batch, run)))
        if len(past) == limit:
            break
    redone = {batch.record.batch_id for batch in past}
    missing = [run_id for batch_id, run_id in deleted.items() if batch_id not in redone]
    note = (
        f"The history leaves out {len(missing)} deleted run(s). To count one again, use "
        f"`mlflow runs restore --run-id {missing[0] if missing else ''}`."
    )
    return past, [note] if missing else []


def _past_batch(run: Run, document: Document) -> _PastBatch:
    record = BatchRecord.from_dict(document["record"])
    return _PastBatch(run, record, document["serving_version"], document["measurement"])


def _served_after(batch: _PastBatch) -> str:
    if batch.outcome == Outcome.PROMOTED:
        return str(batch.run.data.tags[Tag.NEW_VERSION])
    return batch.serving_version


def _refused(session: Session, gate: GateRun, versions: dict[str, dict[str, str]]) -> list[Hold]:
    """Return what a person rolled back or turned down."""
    # Another run may have promoted since this one pinned its version, which is no rollback.
    serving = gate.model_version, registry.serving_version(session, gate.watch)
    holds = [
        Hold(kind, corrections.read_anchor(session, gate, version), f"version {version}")
        for version, tags in versions.items()
        if (kind := _HELD_BY_STATE.get(tags[Tag.STATE])) and version not in serving
    ]
    returned = versions.get(gate.model_version, {}).get(Tag.RETURN)
    if returned in (Return.DECLINED, Return.ROLLED_BACK):
        holds.append(Hold(cast("HoldKind", returned), None, f"version {gate.base_version}"))
    return holds


def _waiting(
    session: Session, gate: GateRun, versions: dict[str, dict[str, str]]
) -> list[tuple[Hold, Callable[[], None]]]:
    version = registry.challenger_version(session, gate.watch)
    if version is None or version == gate.model_version or version not in (*versions, gate.base_version):
        return []
    hold = Hold("waiting", corrections.read_anchor(session, gate, version), f"version {version}")
    return [(hold, partial(corrections.withdraw, session, gate, version))]


def _lost(session: Session, batches: list[_PastBatch]) -> list[tuple[Hold, Callable[[], None]]]:
    return [
        (
            Hold(
                "lost",
                read_target(session, batch.run.info.run_id),
                f"the candidate of batch {batch.record.batch_id}",
            ),
            partial(log_values, session, batch.run.info.run_id, tags={Tag.LAPSED: "true"}),
        )
        for batch in batches
        if batch.outcome == Outcome.LOST and Tag.LAPSED not in batch.run.data.tags
    ]
