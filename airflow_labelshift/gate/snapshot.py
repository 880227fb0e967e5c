"""Where a gate stands, in one small record. It is an index for people: no decision ever reads it."""

from datetime import datetime

from msgspec import Struct, structs

from airflow_labelshift.decision.case import WAITING, State
from airflow_labelshift.gate.events import UNDOING
from airflow_labelshift.gate.lifecycle import Standing, Status
from airflow_labelshift.policy import AuditOutcome

# A lack of fit must grow by this factor to be a worse problem, and not the same one's jitter.
_WORSE = 2
# Bounds the record, at more causes than a person reads.
_MOST_CAUSES = 12
# Every run carries the record in its tags.
REASON_LENGTH = 900
# A challenger that makes way for another is no news, nor is one that a person removed.
_WITHDRAWALS = ("lapsed", "refuted", "compared")


class Estimate(Struct, frozen=True):
    """What a batch's best estimate rests on, and the shares that are known: of many classes, the largest."""

    basis: str | None
    mix: dict[str, float]


class LatestBatch(Struct, frozen=True, kw_only=True):
    """The newest assessed batch.

    Attributes
    ----------
    headline, estimate
        What happened, and the best estimate of the `followed` class, which is the one that matters most.
    basis, mix, serving_mix
        As in `Estimate`; and the mix that `version` is tuned to.
    trend, trend_batches
        The followed class's best estimate in the latest batches, or None where there is none; and their ids.
    cautions
        By version, a sentence that it did worse than a constant answer in this batch's comparison.
    longest_gap
        In seconds, between those batches.
    arriving, expected
        What the labels that are still coming show so far, and by batch the share that they should end at.
    left_serving
        The version that served when the run ended.
    """

    batch_id: str
    batch_time: datetime
    run_id: str
    verdict: str
    action: str
    reason: str
    base: str = ""
    version: str | None = None
    metric: str = "log_loss"
    mix: dict[str, float] = {}
    serving_mix: dict[str, float] = {}
    followed: str | None = None
    trend: tuple[float | None, ...] = ()
    longest_gap: float | None = None
    moved_segments: tuple[str, ...] = ()
    arriving: str | None = None
    headline: str = ""
    estimate: str = ""
    basis: str | None = None
    trend_batches: tuple[str, ...] = ()
    cautions: dict[str, str] = {}
    data: str | None = None
    expected: dict[str, float] = {}
    left_serving: str | None = None


class Call(Struct, frozen=True, kw_only=True):
    """An unbroken run of batches that call for a person, from `batch_id` on.

    `causes` are the findings and changed columns so far. `level` rises each time that the problem worsens.
    """

    batch_id: str
    since: datetime
    task: str
    reason: str
    causes: tuple[str, ...] = ()
    lack_of_fit: float | None = None
    level: int = 1

    def after(self, earlier: "Call | None") -> "Call":
        """This batch's call, as the continuation of the last batch's."""
        if earlier is None:
            return structs.replace(self, causes=self.causes[:_MOST_CAUSES])
        causes = tuple(dict.fromkeys((*earlier.causes, *self.causes)))[:_MOST_CAUSES]
        has_grown = bool(
            self.lack_of_fit and earlier.lack_of_fit and self.lack_of_fit >= _WORSE * earlier.lack_of_fit
        )
        return structs.replace(
            self,
            batch_id=earlier.batch_id,
            since=earlier.since,
            causes=causes,
            lack_of_fit=self.lack_of_fit if has_grown else earlier.lack_of_fit or self.lack_of_fit,
            level=earlier.level + (has_grown or (bool(earlier.causes) and causes != earlier.causes)),
        )


class Contradiction(Struct, frozen=True, kw_only=True):
    """Labels have contradicted the gate from `batch_id` on. `reason` is that of the latest audit."""

    batch_id: str
    since: datetime
    run_id: str
    reason: str


class Measured(Struct, frozen=True, kw_only=True):
    """What the newest fairly labelled batch showed of the version that served it."""

    batch_id: str
    batch_time: datetime
    version: str | None
    figures: dict[str, float | None]
    caution: str | None = None


class Challenger(Struct, frozen=True, kw_only=True):
    """`approval` is the address of Airflow's request for an answer, while that is open."""

    version: str
    since: datetime | None
    run_id: str
    reason: str
    awaits_labels: bool
    approval: str | None = None


class News(Struct, frozen=True, kw_only=True):
    """What became of the candidate of the run `run_id`."""

    version: str
    run_id: str
    at: datetime
    reason: str


class FailedRun(Struct, frozen=True, kw_only=True):
    run_id: str
    batch_time: str
    at: datetime
    task_id: str | None
    error: str | None


class Acknowledgement(Struct, frozen=True, kw_only=True):
    episode: str
    by: str
    why: str
    at: datetime


class Snapshot(Struct, frozen=True, kw_only=True):
    """Attributes
    ----------
    news, news_until
        What has yet to reach every listener, by kind; and the time of the last event that was news.
    failed
        A later batch's failure, which a backfill must not hide.
    audited_until
        The time of the newest batch whose labels bore the gate out or contradicted it.
    owned_since
        When another gate was first found to own the alias.
    learnt
        The serving version, if labels called for it.
    shown
        By run, a checksum of what its stored report says of the gate as a whole.
    acknowledged, told
        The last episode that a person acknowledged, by kind; and that each listener was told of.
    """

    dag_id: str | None = None
    news: dict[str, News] = {}
    news_until: datetime | None = None
    failed: FailedRun | None = None
    latest: LatestBatch | None = None
    call: Call | None = None
    challenger: Challenger | None = None
    measured: Measured | None = None
    contradiction: Contradiction | None = None
    audited_until: datetime | None = None
    owned_since: datetime | None = None
    acknowledged: dict[str, Acknowledgement] = {}
    told: dict[str, str] = {}
    learnt: str | None = None
    shown: dict[str, str] = {}

    def acknowledgement_of(self, kind: str, episode: str) -> Acknowledgement | None:
        seen = self.acknowledged.get(kind)
        return seen if seen and seen.episode == episode else None

    def with_measured(self, measured: Measured) -> "Snapshot":
        is_newest = self.measured is None or self.measured.batch_time <= measured.batch_time
        return structs.replace(self, measured=measured) if is_newest else self

    def with_audit(self, outcome: AuditOutcome, found: Contradiction, batch_time: datetime) -> "Snapshot":
        """`found` describes the audit, whatever its outcome. Only a confirmation ends a contradiction."""
        is_decisive = outcome.contradicts or outcome == AuditOutcome.CONFIRMED
        if not is_decisive or (self.audited_until and batch_time < self.audited_until):
            return self
        first = self.contradiction or found
        lasting = structs.replace(found, batch_id=first.batch_id, since=first.since)
        return structs.replace(
            self, audited_until=batch_time, contradiction=lasting if outcome.contradicts else None
        )

    def with_candidates(self, standing: Standing, *, is_owner: bool, reason: str | None = None) -> "Snapshot":
        """Add the waiting challenger, and news of the promotions and withdrawals since the last look.

        `reason` says why the challenger waits, if not just because it won.
        """
        news = {
            kind: News(
                version=each.address,
                run_id=each.id,
                at=last.at,
                reason=f"{str(last.why)[:REASON_LENGTH]} This was done by {last.by}.",
            )
            for each in standing.candidates.values()
            if is_owner and (last := each.last) and last.at and (kind := _kind_of_news(each))
            if self.news_until is None or last.at > self.news_until
        }
        promoted = (each for each in standing.within(State.PROMOTED) if not each.is_return)
        learnt = (each.address for each in promoted if each.proposal.basis == "labels")
        return structs.replace(
            self,
            challenger=next((self._waiting(each, reason) for each in standing.within(*WAITING)[-1:]), None),
            learnt=next(learnt, None),
            news=self.news | news,
            news_until=max((each.at for each in news.values()), default=self.news_until),
        )

    def _waiting(self, candidate: Status, reason: str | None) -> Challenger:
        last, known = candidate.last, self.challenger
        assert last is not None
        known = known if known and known.run_id == candidate.id else None
        return Challenger(
            version=candidate.address,
            since=known.since if known else last.at,
            run_id=candidate.id,
            reason=(reason or (known.reason if known else str(last.why)))[:REASON_LENGTH],
            awaits_labels=candidate.state == State.UNCONFIRMED,
            approval=known.approval if known else None,
        )


def _kind_of_news(candidate: Status) -> str | None:
    code = candidate.last.why.code if candidate.last else None
    if candidate.state == State.PROMOTED and code not in ("recovered", *UNDOING):
        return "returned" if candidate.is_return else "promoted"
    is_withdrawn = candidate.state == State.WITHDRAWN and candidate.version and code in _WITHDRAWALS
    return "withdrawn" if is_withdrawn else None
