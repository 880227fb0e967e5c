"""What the steps share: a run's gate, its documents and its report."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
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
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.report.documents import Documents, Failure, Progress, Provenance, Segmented
from airflow_labelshift.report.page import describe_run, render_report
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.corrections import read_correction, read_renewal, with_base
from airflow_labelshift.tracking.documents import from_values, read_document, write_documents, write_files
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.migration import migrated_plan
from airflow_labelshift.tracking.recovery import earlier_source, recover
from airflow_labelshift.tracking.registry import DryAlias, RegistryAlias
from airflow_labelshift.tracking.runs import (
    DESCRIPTION,
    failure_in,
    forget_outcome,
    get_run,
    log_values,
    search_runs,
)
from airflow_labelshift.tracking.session import Session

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
    found = (each.data.tags for each in search_runs(session, run.experiment_id, *clauses, page_size=1))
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
        failure = Failure(*failed, *(tags[tag] for tag in (Tag.GATE_ID, Tag.BATCH_ID, Tag.MODEL_URI)))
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
    """Write `report.html`, and the run's description."""
    record = read_record(session, run_id, documents)
    write_files(session, run_id, {"report.html": render_report(record).encode()})
    log_values(session, run_id, tags={DESCRIPTION: describe_run(record)})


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
