"""A run's record and its report, and the other reports of its gate that would go out of date."""

import logging
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

from msgspec import structs

from airflow_labelshift.decision.cutoffs import ServingCorrection
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.gate.snapshot import Snapshot
from airflow_labelshift.report.documents import Documents, Failure, Progress, Provenance, Segmented
from airflow_labelshift.report.mix import mix_of
from airflow_labelshift.report.page import describe_run, render_report
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.view import after_change, estimate_of, top_of
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.serving import serving_values
from airflow_labelshift.steps.status import read_gate
from airflow_labelshift.tracking.batch_run import Tag, digest
from airflow_labelshift.tracking.documents import read_document, write_files
from airflow_labelshift.tracking.runs import (
    DESCRIPTION,
    as_tags,
    failure_in,
    get_run,
    log_values,
)
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import change_snapshot

log = logging.getLogger(__name__)

StatusAndSnapshot = tuple[GateStatus, Snapshot]


class Result(NamedTuple):
    """What a task adds to the gate's value, and the status of which notifiers are told."""

    values: dict[str, Any]
    status: StatusAndSnapshot


def finish(
    run: OpenRun, documents: Documents, serving: ServingCorrection, values: Mapping[str, Any]
) -> Result:
    """Publish the report, and add to a task's `values` what serves and what is asked of a person."""
    status = publish_report(run.session, run.run_id, documents)
    todo = top_of(documents, status[0]).todo
    log.info("%s", todo)
    return Result({**values, **serving_values(serving), "todo": todo}, status)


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


def publish_report(session: Session, run_id: str, documents: Documents | None = None) -> StatusAndSnapshot:
    """Write a run's report and description, and any other of its gate that would now be out of date."""
    run, record = get_run(session, run_id), read_record(session, run_id, documents)
    return refresh_reports(session, run.info.experiment_id, run.data.tags[Tag.GATE_KEY], {run_id: record})


def refresh_reports(
    session: Session, experiment_id: str, key: str, changed: Mapping[str, Documents | Failure] | None = None
) -> StatusAndSnapshot:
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
    return gate, noted(stored)


def _write_report(session: Session, run_id: str, record: Documents | Failure, gate: GateStatus) -> None:
    write_files(session, run_id, {"report.html": render_report(record, gate).encode()})
    tags = as_tags(Tag.ESTIMATE, estimate_of(mix_of(record))) if isinstance(record, Documents) else {}
    log_values(session, run_id, tags={**tags, DESCRIPTION: describe_run(record, gate)})
