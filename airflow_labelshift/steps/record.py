"""What the steps share: a run's gate, its documents and its report."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial, reduce
from typing import Any

from msgspec import Struct, structs

from airflow_labelshift.correction.build import Build
from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import as_renewed
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.memory import Viewpoint
from airflow_labelshift.gate.snapshot import Snapshot
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.report.documents import Documents, Failure, Progress, Provenance, Segmented
from airflow_labelshift.report.mix import mix_of
from airflow_labelshift.report.page import describe_run, render_report
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.view import after_change, estimate_of, top_of
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.status import read_gate
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, digest, tag_filter
from airflow_labelshift.tracking.corrections import read_correction, read_renewal, with_base
from airflow_labelshift.tracking.documents import from_values, read_document, write_documents, write_files
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.migration import migrated_plan
from airflow_labelshift.tracking.recovery import earlier_source, recover
from airflow_labelshift.tracking.registry import DryAlias, RegistryAlias
from airflow_labelshift.tracking.runs import (
    DESCRIPTION,
    as_tags,
    failure_in,
    forget_outcome,
    get_run,
    is_ahead_of_schedule,
    log_values,
    search_runs,
)
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import change_snapshot

log = logging.getLogger(__name__)

# A new base starts afresh, but not with a backfill. The next batch comes this soon even once a month,
# while one with a mistyped year is further off.
_SOON = timedelta(days=32)


class Plan(Struct, frozen=True, kw_only=True):
    """`anchor.json`: the candidate that a batch asks for.

    `training` are the batches that a renewal trains on, as the source of labels spells them. `segment` is the
    column of the batch's segments, if it has any.
    """

    candidate: Candidate
    training: tuple[str, ...] = ()
    segment: str | None = None


def read_plan(session: Session, run: BatchRun) -> Plan:
    plan = read_document(session, run.run_id, "anchor", dict)
    if "candidate" not in plan:
        weights, policy = (
            read_document(session, run.run_id, "weights", dict),
            read_provenance(session, run).policy,
        )
        plan = migrated_plan(plan, weights, min_gain=policy.min_gain)
    return from_values(plan, Plan)


def upgraded(session: Session, run: BatchRun) -> BatchRun:
    """A run that format 1 began, with what is pinned nowadays."""
    if run.base_id is not None:
        return run
    found = replace(with_base(session, run), first_name=run.watch.name)
    if found.base != run.base_version:
        raise TrackingError(
            f"This run took version {run.base_version} of {run.watch.name!r} for a base, but it is a "
            f"correction of {found.base_uri}. Clear the gate from its first task."
        )
    return found


def open_gate(session: Session, run: BatchRun) -> Gate:
    run = upgraded(session, run)
    gate = Gate(
        gate_id=run.gate_id,
        base=run.base,
        alias=(DryAlias if run.is_dry else RegistryAlias)(session, run.watch),
        store=MlflowStore(session, run),
        correction_of=cache(partial(read_correction, session, run)),
    )
    is_blank = gate.standing.move is None and not run.is_dry
    if is_blank and not gate.other_owner and (events := recover(session, run)):
        gate.append(*events)
    return gate


def under_source(
    session: Session, run: BatchRun, gate: Gate, holdout: Holdout | None = None, *, fix: bool = False
) -> Holdout:
    """The run's holdout, under the base's own source mix."""
    holdout = holdout or load_holdout(session, run.run_id)[0]
    holdout = as_renewed(holdout, read_renewal(session, run))
    return gate.with_source(holdout, earlier=partial(earlier_source, session, run), fix=fix)


def viewpoint(session: Session, run: BatchRun, policy: Policy) -> Viewpoint:
    start, end = (f"{time.timestamp():.6f}" for time in (run.time, run.time + _SOON))
    clauses = (
        tag_filter(Tag.GATE_KEY, run.gate_key),
        f"metrics.{BATCH_TIMESTAMP} > {start}",
        f"metrics.{BATCH_TIMESTAMP} <= {end}",
    )
    later = search_runs(session, run.experiment_id, *clauses, page_size=1)
    found = (each.data.tags for each in later if not is_ahead_of_schedule(session, each, run.run_id))
    successors = (
        BatchRecord(
            tags[Tag.BATCH_ID],
            datetime.fromisoformat(tags[Tag.BATCH_TIME]),
            Verdict(tags[Tag.VERDICT]),
            Action(tags[Tag.ACTION]),
            0,
        )
        for tags in found
        if Tag.VERDICT in tags and tags[Tag.RUN_KEY] != run.run_key
    )
    return Viewpoint(run.batch_id, run.time, run.model_version, policy.remembered, next(successors, None))


def is_sealed(session: Session, run_id: str) -> bool:
    """Tell whether the run has begun to change the registry, after which its record may not change."""
    return not get_run(session, run_id).data.tags.keys().isdisjoint({Tag.SEALED, Tag.NEW_VERSION})


def read_documents(session: Session, run_id: str) -> Documents:
    kinds = {field.name: field.type for field in structs.fields(Documents) if field.required}
    kinds |= {"outcome": Progress, "provenance": Provenance}
    found = Documents(**{name: read_document(session, run_id, name, kind) for name, kind in kinds.items()})
    if "segments" not in found.verdict.figures:
        return found
    return structs.replace(found, segments=read_document(session, run_id, "segments", Segmented))


def read_record(session: Session, run_id: str, documents: Documents | None = None) -> Documents | Failure:
    """All that is known of a run, from which its report is made. One that failed early has no documents."""
    run = get_run(session, run_id)
    tags, failure = run.data.tags, None
    if failed := failure_in(run):
        failure = Failure(*failed, tags[Tag.GATE_ID], tags[Tag.BATCH_ID], tags[Tag.MODEL_URI], run_id)
    try:
        if failure and Tag.VERDICT not in tags:
            return failure
        documents = documents or read_documents(session, run_id)
        audit = read_document(session, run_id, "audit", Audit) if Tag.AUDIT in tags else None
    except TrackingError:
        if failure is None:
            raise
        return failure
    return structs.replace(documents, audit=audit, failure=failure)


def publish_report(session: Session, run_id: str, documents: Documents | None = None) -> None:
    """Write a run's report and description, and any other of its gate that would now be out of date."""
    run, record = get_run(session, run_id), read_record(session, run_id, documents)
    refresh_reports(session, run.info.experiment_id, run.data.tags[Tag.GATE_KEY], {run_id: record})


def refresh_reports(
    session: Session, experiment_id: str, key: str, changed: Mapping[str, Documents | Failure] | None = None
) -> None:
    """Rewrite the reports that say of their gate what no longer holds, and those of the `changed` records."""
    changed = changed or {}

    def noted(known: Snapshot) -> Snapshot:
        return reduce(after_change, changed.values(), known)

    gate, stored = read_gate(session, experiment_id, key, noted)
    shown = dict.fromkeys(gate.reports, digest(repr(gate.top), gate.serving_text, gate.caution)[:12])
    for run_id, record in changed.items():
        _write_report(session, run_id, record, gate)
    for run_id in {*shown, *stored.shown} - set(changed):
        try:
            if shown.get(run_id) != stored.shown.get(run_id):
                _write_report(session, run_id, read_record(session, run_id), gate)
        except (TrackingError, OSError) as error:  # A run that is gone or damaged must not stop this one.
            log.warning("The report of MLflow run %s shows its gate as it was. %s", run_id, error)
    if noted(stored) != stored or shown != stored.shown:
        change_snapshot(session, experiment_id, key, lambda known: structs.replace(noted(known), shown=shown))


def _write_report(session: Session, run_id: str, record: Documents | Failure, gate: GateStatus) -> None:
    write_files(session, run_id, {"report.html": render_report(record, gate).encode()})
    tags = as_tags(Tag.ESTIMATE, estimate_of(mix_of(record))) if isinstance(record, Documents) else {}
    log_values(session, run_id, tags={**tags, DESCRIPTION: describe_run(record, gate)})


def read_todo(session: Session, run: BatchRun, documents: Documents | None = None) -> str:
    """Return what the run's report asks of a person, as one line."""
    gate, _ = read_gate(session, run.experiment_id, run.gate_key)
    return top_of(documents or read_documents(session, run.run_id), gate).todo


def read_progress(session: Session, run: BatchRun) -> Progress:
    return read_document(session, run.run_id, "outcome", Progress)


def write_progress(session: Session, run: BatchRun, progress: Progress, **changes: Any) -> Progress:
    progress = structs.replace(progress, **changes)
    write_documents(session, run.run_id, outcome=progress)
    tags = {Tag.OUTCOME: progress.outcome, Tag.NEW_VERSION: progress.version}
    log_values(session, run.run_id, tags={tag: value for tag, value in tags.items() if value is not None})
    return progress


def restart(session: Session, run: BatchRun, uri: str, build: Build) -> Progress:
    """Make this the run's candidate, and forget what became of any earlier one."""
    forget_outcome(session, run.run_id)
    blank = Progress(challenger_before=read_progress(session, run).challenger_before)
    return write_progress(session, run, blank, candidate_uri=uri, build=build)


def read_provenance(session: Session, run: BatchRun) -> Provenance:
    return read_document(session, run.run_id, "provenance", Provenance)
