"""The tasks on a batch that has been assessed: ask for its labels, and check the estimate against them."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from datetime import time
from typing import Any

from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.decision.batch_ids import as_instant, batch_key, id_text
from airflow_labelshift.decision.labels import MIN_LABELS
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Weights
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.labels import Auditor, entry_of, row_limit
from airflow_labelshift.steps.loading import scorer_for
from airflow_labelshift.steps.record import open_gate, read_provenance, under_source, upgraded
from airflow_labelshift.steps.request import LabelRequest, Order, request_labels
from airflow_labelshift.tracking import runs
from airflow_labelshift.tracking.batch_run import DRY_RUN, BatchRun
from airflow_labelshift.tracking.documents import read_document
from airflow_labelshift.tracking.holdouts import latest_holdout, load_holdout
from airflow_labelshift.tracking.label_book import write_audited
from airflow_labelshift.tracking.names import Tag, digest, tag_filter
from airflow_labelshift.tracking.recovery import RecordFile
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def find_batch(session: Session, *, experiment: str, batch_id: str, gate_id: str | None) -> BatchRun:
    """Return the run that assessed a batch. `gate_id` is needed only where several gates did."""
    experiment_id = runs.require_experiment(session, experiment)
    found = [
        run
        for spelling in _spellings(batch_id)
        for run in runs.search_runs(session, experiment_id, tag_filter(Tag.BATCH_KEY, digest(spelling)))
        if Tag.VERDICT in run.data.tags and gate_id in (None, run.data.tags[Tag.GATE_ID])
    ]
    found = [run for run in found if not run.data.tags[Tag.GATE_ID].endswith(DRY_RUN)] or found
    # One gate may have assessed the batch under two spellings. The first one wins.
    found = list({run.data.tags[Tag.GATE_KEY]: run for run in reversed(found)}.values())
    if len(found) > 1:
        gates = ", ".join(sorted(repr(run.data.tags[Tag.GATE_ID]) for run in found))
        raise TrackingError(f"Several gates assessed batch {batch_id!r}: {gates}. Pick one with gate_id.")
    if not found:
        newest = next(
            runs.search_runs(session, experiment_id, f"tags.`{Tag.VERDICT}` != ''", page_size=1), None
        )
        hint = (
            newest and f"batch {newest.data.tags[Tag.BATCH_ID]!r} of gate {newest.data.tags[Tag.GATE_ID]!r}"
        )
        raise TrackingError(
            f"No gate{f' {gate_id!r}' if gate_id else ''} has assessed batch {batch_id!r} in the experiment "
            f"{experiment!r}. Spell batch_id and gate_id as the gate does. "
            f"The newest there is {hint or 'none'}."
        )
    return BatchRun.from_tags(found[0])


def _spellings(batch_id: str) -> list[str]:
    """Return the ids under which a gate may have recorded this batch, the given one first."""
    instant = as_instant(batch_id)
    days = [f"{instant:%Y-%m-%d}", f"{instant:%Y%m%d}"] if instant and instant.time() == time() else []
    plain = [batch_id, id_text(batch_id), batch_key(batch_id), *days]
    return list(dict.fromkeys([*plain, *(f"{text}.0" for text in plain if text.isdigit())]))


def audit_batch(
    session: Session,
    run: BatchRun,
    *,
    labelled: Readable,
    label: str | None,
    alpha: float,
    chance: str | None = None,
) -> dict[str, Any]:
    """Check a batch's estimate against its labels, and store them for the gate's next run.

    Return the outcome under `audit`, whether label shift `holds`, and the `reason`.
    """
    run = upgraded(session, run)
    holdout = _holdout_of(session, run, read_document(session, run.run_id, "weights", Weights))
    measurement = replace(holdout.measurement, label=label or holdout.measurement.label)
    holdout = under_source(session, run, open_gate(session, run), replace(holdout, measurement=measurement))
    late, policy = LateSource(labelled, chance=chance), read_provenance(session, run).policy
    with ExitStack() as stack:
        auditor = Auditor(session, run, holdout, late, policy, stack, alpha)
        frames = late.read(auditor.selection, measurement, {"": ""}, limit=row_limit(holdout))
        if not frames:
            reason = str(because("too_few_labels", rows=0, least=MIN_LABELS))
            return {"audit": str(AuditOutcome.INCONCLUSIVE), "holds": False, "reason": reason}
        event, audit = auditor.learn(entry_of(run, is_audited=True), frames[""], is_whole_batch=True)
    write_audited(session, run, event)
    return {"audit": str(audit.outcome), "holds": audit.holds, "reason": audit.reason}


def _holdout_of(session: Session, run: BatchRun, weights: Weights) -> Holdout:
    """Load the run's holdout. Format 1 kept it in an earlier run: if that is gone, use the gate's latest."""
    try:
        return load_holdout(session, run.run_id)[0]
    except TrackingError:
        holdout, _ = latest_holdout(session, run) or (None, None)
        if holdout is None or holdout.classes != weights.classes:
            raise
        return holdout


def request_for_run(
    session: Session,
    run: BatchRun,
    *,
    target: Readable,
    destination: Destination,
    rows: int,
    batch_column: str,
) -> LabelRequest:
    """Write `rows` rows of the batch that `run` assessed to `destination`, for a person to label."""
    holdout, file = load_holdout(session, run.run_id)
    batch = read_document(session, run.run_id, "record", RecordFile).record
    mix = read_document(session, run.run_id, "weights", Weights)
    order = Order(
        destination=destination, rows=rows, batch_id=run.batch_id, batch_column=batch_column, label=file.label
    )
    with scorer_for(session, run, target) as base:
        request = request_labels(target, base, order, holdout=holdout, batch=batch, mix=mix)
    log.info("%s", request.reason)
    return request
