"""Keep a gate's snapshot up to date, and send notifiers what is new in it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from heapq import nlargest
from itertools import pairwise
from typing import Any

from msgspec import structs

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import WAITING, State
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.lifecycle import Standing, Status
from airflow_labelshift.gate.snapshot import (
    Call,
    Challenger,
    Contradiction,
    LatestBatch,
    Measured,
    News,
    Snapshot,
)
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import batch_name, is_reliable, plain
from airflow_labelshift.report.headline import lasting_reason
from airflow_labelshift.report.messages import Notice
from airflow_labelshift.report.needs import Commands, standing_needs
from airflow_labelshift.report.tables import arriving_sentence, class_rows, followed_rows, moved_names
from airflow_labelshift.report.todo import call_of, cause_in
from airflow_labelshift.tracking.batch_run import BatchRun, digest
from airflow_labelshift.tracking.registry import owner_in, registered_model, version_in
from airflow_labelshift.tracking.runs import links_to
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import change_snapshot

log = logging.getLogger(__name__)

_TREND_BATCHES, _KEPT_CLASSES, _KEPT_SEGMENTS, _REASON_LENGTH = 14, 10, 5, 900
# A challenger that makes way for another is no news, nor is one that a person removed.
_WITHDRAWALS = ("lapsed", "refuted", "compared")
Listeners = Callable[[Notice], Mapping[str, Callable[[], None]]]
"""Those who want a notice, each by a name that is the same on every run."""

_OUTCOMES = {
    "not_owner": "its gate only reports",
    "investigate": "a batch needs to be looked into",
    "challenger": "version {episode} waits for a person",
    "contradicted": "labels contradict the gate",
}
# The events and the outcome of each kind of news.
_NEWS = {
    "promoted": (("promoted",), "version {} was promoted"),
    "returned": (("withdrawn", "promoted"), "the base, version {}, serves again"),
    "withdrawn": (("withdrawn",), "the challenger, version {}, was withdrawn"),
}


def change(session: Session, run: BatchRun, how: Callable[[Snapshot], Snapshot]) -> Snapshot:
    """Apply `how` to the gate's snapshot, store the result and return it."""
    return change_snapshot(session, run.experiment_id, run.gate_key, how)


def note_batch(
    session: Session, run: BatchRun, gate: Gate, assessment: Assessment, documents: Documents
) -> None:
    """Record the batch as the gate's latest, unless it is a backfill that needs no investigation."""
    memory = assessment.memory
    if memory.later and not isinstance(memory.history.barrier, causes.Misdated):
        return
    latest, call, standing = _latest(run, documents), call_of(documents), gate.standing
    findings = {cause_in(documents.verdict), "decayed" if assessment.record.decay_told else None}
    findings.add(assessment.record.labels_told)

    def noted(known: Snapshot) -> Snapshot:
        if known.latest and known.latest.base not in ("", latest.base):
            known = structs.replace(known, call=None, contradiction=None)
        seen = {
            kind: each for kind, each in known.acknowledged.items() if memory.owner or kind != "not_owner"
        }
        return structs.replace(
            _with_candidates(known, standing, is_owner=not memory.owner),
            latest=latest,
            call=_lasting(call, known.call, findings),
            acknowledged=seen,
            owned_since=(known.owned_since or run.time) if memory.owner else None,
        )

    change(session, run, noted)


def note_challenger(session: Session, run: BatchRun, gate: Gate, *, reason: str | None = None) -> None:
    """Record the waiting challenger. `reason` says why it waits, if not just because it won."""
    standing, is_owner = gate.standing, not gate.other_owner
    change(session, run, lambda known: _with_candidates(known, standing, is_owner=is_owner, reason=reason))


def note_audit(session: Session, run: BatchRun, audit: Audit) -> None:
    """Record an audit's outcome and figures. `run` is that of the audited batch."""
    reason = _shortened(f"Batch {batch_name(run.batch_id)}: {audit.reason}")
    found = Contradiction(batch_id=run.batch_id, since=run.time, run_id=run.run_id, reason=reason)
    measured = Measured(
        batch_id=run.batch_id, batch_time=run.time, version=audit.serving_version, figures=audit.measured
    )

    def noted(known: Snapshot) -> Snapshot:
        known = known.with_measured(measured) if audit.true_prevalence and audit.measured else known
        is_of_this_base = known.latest is None or known.latest.base in ("", run.memory_key)
        return known.with_audit(audit.outcome, found) if is_of_this_base else known

    change(session, run, noted)


def _lasting(call: Call | None, earlier: Call | None, findings: set[str | None]) -> Call | None:
    """Return the open call for a person: the new one, or the earlier while its cause is still found."""
    if call:
        return structs.replace(call, reason=_shortened(call.reason)).after(earlier)
    return earlier if earlier and findings & set(earlier.causes) else None


def _with_candidates(
    known: Snapshot, standing: Standing, *, is_owner: bool, reason: str | None = None
) -> Snapshot:
    """Add the waiting challenger, and news of the promotions and withdrawals since the last look."""
    news = {
        kind: News(
            version=each.address,
            run_id=each.id,
            at=last.at,
            reason=_shortened(f"{last.why} This was done by {last.by}."),
        )
        for each in standing.candidates.values()
        if is_owner and (last := each.last) and last.at and (kind := _kind_of_news(each))
        if known.news_until is None or last.at > known.news_until
    }
    challenger = None
    for each in standing.within(*WAITING)[-1:]:
        is_known = known.challenger and known.challenger.run_id == each.id
        challenger = Challenger(
            version=each.address,
            since=each.proposal.batch_time,
            run_id=each.id,
            reason=_shortened(
                reason
                or (known.challenger.reason if known.challenger and is_known else each.last and each.last.why)
            ),
            awaits_labels=each.state == State.UNCONFIRMED,
        )
    until = max((each.at for each in news.values()), default=known.news_until)
    return structs.replace(known, challenger=challenger, news=known.news | news, news_until=until)


def _kind_of_news(candidate: Status) -> str | None:
    code = candidate.last.why.code if candidate.last else None
    if candidate.state == State.PROMOTED and code not in ("recovered", "undone", "rolled_back"):
        return "returned" if candidate.is_return else "promoted"
    is_withdrawn = candidate.state == State.WITHDRAWN and candidate.version and code in _WITHDRAWALS
    return "withdrawn" if is_withdrawn else None


def _shortened(text: object) -> str:
    return plain(text, _REASON_LENGTH)


def _latest(run: BatchRun, documents: Documents) -> LatestBatch:
    decision, rows = documents.verdict, class_rows(documents.weights)
    followed = followed_rows(rows, documents)[0]
    kept = [followed, *nlargest(_KEPT_CLASSES - 1, rows, key=lambda row: row.best or row.now or row.before)]
    kept = rows if len(rows) <= _KEPT_CLASSES else kept
    estimates = {row.name: row.now if row.best is None else row.best for row in kept}
    is_known = is_reliable(decision.verdict) or followed.best is not None
    batches = documents.history.batches[-_TREND_BATCHES:]
    times = [datetime.fromisoformat(batch.batch_time).timestamp() for batch in batches if batch.batch_time]
    trend = (
        batch.true_prevalence or (batch.prevalence if is_reliable(batch.verdict) else None)
        for batch in batches
    )
    return LatestBatch(
        batch_id=run.batch_id,
        batch_time=run.time,
        run_id=run.run_id,
        verdict=str(decision.verdict),
        action=str(decision.action),
        reason=_shortened(lasting_reason(decision)),
        base=run.memory_key,
        version=decision.serving_version,
        metric=decision.metric,
        mix={name: share for name, share in estimates.items() if share is not None and is_known},
        serving_mix={row.name: row.before for row in kept},
        followed=followed.name,
        trend=tuple(round(shares[followed.index], 6) if shares else None for shares in trend),
        longest_gap=max((later - earlier for earlier, later in pairwise(times)), default=None),
        moved_segments=moved_names(documents, _KEPT_SEGMENTS),
        arriving=arriving_sentence(documents, followed),
    )


def tell(session: Session, run: BatchRun, listeners: Listeners, *, with_news: bool = True) -> None:
    """Send each listener what it has not been sent. One that fails is tried again on the next run."""
    if run.is_dry:
        return
    snapshot, told, failed = change(session, run, lambda known: known), {}, set()
    for kind, notice in _notices(session, run, snapshot):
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


def _notices(session: Session, run: BatchRun, snapshot: Snapshot) -> Iterator[tuple[str, Notice]]:
    commands, model = Commands(run.gate_id), registered_model(session, run.watch.name)
    owner, serving = owner_in(model, run.watch), version_in(model, run.watch, "serving")
    names: dict[str, Any] = {"gate_id": run.gate_id, "model_name": run.watch.name, "model_uri": run.model_uri}
    challenger, contradiction = snapshot.challenger, snapshot.contradiction
    # The run and the version that a notice links to, where they are not this run's.
    places = {
        "challenger": challenger and (challenger.run_id, challenger.version),
        "contradicted": contradiction and (contradiction.run_id, serving),
        "investigate": snapshot.latest and (snapshot.latest.run_id, serving),
    }
    for need in standing_needs(
        snapshot,
        commands,
        owner=None if owner == run.gate_id else owner,
        challenger=challenger,
        can_promote=run.watch.kind != "version",
        correction=None if serving == run.base else serving,
    ):
        if snapshot.acknowledgement_of(need.kind, need.episode):
            continue
        run_id, version = places.get(need.kind) or (run.run_id, serving)
        is_worse = need.kind == "investigate" and snapshot.call and snapshot.call.level > 1
        yield (
            need.kind,
            Notice(
                **names,
                events=("investigate" if need.kind == "not_owner" else need.kind,),
                # The base can be the challenger many times.
                episode=f"{need.episode} {need.since}",
                outcome="the problem has worsened"
                if is_worse
                else _OUTCOMES[need.kind].format(**structs.asdict(need)),
                reason=need.reason,
                task=need.task,
                commands=need.commands,
                links=links_to(session, run.experiment_id, run_id, run.watch, version),
            ),
        )
    for kind, news in snapshot.news.items():
        events, outcome = _NEWS[kind]
        if kind == "withdrawn" or news.version == serving:  # Or else it has been undone since.
            yield (
                kind,
                Notice(
                    **names,
                    events=events,
                    episode=str(news.at),
                    outcome=outcome.format(news.version),
                    reason=news.reason,
                    task=None,
                    commands=() if kind == "withdrawn" else commands.any_of("roll-back", version=serving),
                    links=links_to(session, run.experiment_id, news.run_id, run.watch, news.version),
                ),
            )
