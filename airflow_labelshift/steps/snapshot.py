"""Keep a gate's snapshot up to date, and send notifiers what is new in it."""

import logging
from collections.abc import Callable, Mapping

from msgspec import structs

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.snapshot import Snapshot
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.messages import Notice, notices
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.view import after_audit, after_batch
from airflow_labelshift.steps.status import commands_for
from airflow_labelshift.tracking.batch_run import BatchRun, digest
from airflow_labelshift.tracking.runs import links_to
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import change_snapshot

log = logging.getLogger(__name__)

Listeners = Callable[[Notice], Mapping[str, Callable[[], None]]]
"""Those who want a notice, each by a name that is the same on every run."""


def change(session: Session, run: BatchRun, how: Callable[[Snapshot], Snapshot]) -> Snapshot:
    """Apply `how` to the gate's snapshot, store the result and return it."""
    return change_snapshot(session, run.experiment_id, run.gate_key, how)


def note_batch(
    session: Session, run: BatchRun, gate: Gate, assessment: Assessment, documents: Documents
) -> None:
    standing, is_owner = gate.standing, not assessment.memory.owner

    def noted(known: Snapshot) -> Snapshot:
        known = after_batch(known, assessment, documents, base=run.memory_key)
        return known.with_candidates(standing, is_owner=is_owner)

    change(session, run, noted)


def note_challenger(session: Session, run: BatchRun, gate: Gate, *, reason: str | None = None) -> None:
    """Record the waiting challenger. `reason` says why it waits, if not just because it won."""
    standing, is_owner = gate.standing, not gate.other_owner
    change(session, run, lambda known: known.with_candidates(standing, is_owner=is_owner, reason=reason))


def note_approval(session: Session, run: BatchRun, address: str | None) -> None:
    """Record where Airflow asks about this run's challenger, or with None that it no longer does."""

    def noted(known: Snapshot) -> Snapshot:
        if known.challenger is None or known.challenger.run_id != run.run_id:
            return known
        return structs.replace(known, challenger=structs.replace(known.challenger, approval=address))

    change(session, run, noted)


def note_audit(session: Session, run: BatchRun, audit: Audit) -> None:
    """Record an audit's outcome and figures. `run` is that of the audited batch."""
    names = {"batch_id": run.batch_id, "run_id": run.run_id, "base": run.memory_key}
    change(session, run, lambda known: after_audit(known, audit, batch_time=run.time, **names))


def tell(
    session: Session,
    run: BatchRun,
    status: tuple[GateStatus, Snapshot],
    listeners: Listeners,
    *,
    with_news: bool = True,
) -> None:
    """Send each listener what it has not been sent. One that fails is tried again on the next run."""
    if run.is_dry:
        return
    (gate, snapshot), told, failed = status, {}, set()

    def links(run_id: str, version: str | None) -> dict[str, str]:
        return links_to(session, run.experiment_id, run_id, run.watch, version)

    for kind, notice in notices(gate, snapshot, commands_for(session, run.gate_id), links):
        for name, listener in listeners(notice).items():
            key, episode = f"{kind} {name}", digest(notice.episode)[:12]
            if snapshot.told.get(key) != episode:
                try:
                    listener()
                    told[key] = episode
                except Exception:
                    failed.add(kind)
                    log.warning("The notifier %s failed, and the gate carries on.", name, exc_info=True)
    done = [news for kind, news in snapshot.news.items() if with_news and kind not in failed]

    def noted(known: Snapshot) -> Snapshot:
        left = {kind: news for kind, news in known.news.items() if news not in done}
        return structs.replace(known, told=known.told | told, news=left)

    if told or done:
        change(session, run, noted)
