"""Where a gate stands, in one small record. It is an index for people: no decision ever reads it."""

from datetime import datetime

from msgspec import Struct, structs

from airflow_labelshift.policy import AuditOutcome

# A lack of fit must grow by this factor to be a worse problem, and not the same one's jitter.
_WORSE = 2
# Bounds the record, at more causes than a person reads.
_MOST_CAUSES = 12


class LatestBatch(Struct, frozen=True, kw_only=True):
    """The newest assessed batch.

    Attributes
    ----------
    mix, serving_mix
        The best estimate, and what `version` is tuned to, by class. Of many, the largest classes.
    followed, trend
        The class that matters most, and its share in the latest batches. None where that was unreliable.
    longest_gap
        In seconds, between those batches.
    arriving
        What the labels that are still coming show so far.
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


class Challenger(Struct, frozen=True, kw_only=True):
    version: str
    since: datetime | None
    run_id: str
    reason: str
    awaits_labels: bool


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
        The first batch at which another gate was found to own the alias.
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

    def acknowledgement_of(self, kind: str, episode: str) -> Acknowledgement | None:
        seen = self.acknowledged.get(kind)
        return seen if seen and seen.episode == episode else None

    def with_measured(self, measured: Measured) -> "Snapshot":
        is_newest = self.measured is None or self.measured.batch_time <= measured.batch_time
        return structs.replace(self, measured=measured) if is_newest else self

    def with_audit(self, outcome: AuditOutcome, found: Contradiction) -> "Snapshot":
        """`found` describes the audit, whatever its outcome. Only a confirmation ends a contradiction."""
        is_decisive = outcome.contradicts or outcome == AuditOutcome.CONFIRMED
        if not is_decisive or (self.audited_until and found.since < self.audited_until):
            return self
        first = self.contradiction or found
        lasting = structs.replace(found, batch_id=first.batch_id, since=first.since)
        return structs.replace(
            self, audited_until=found.since, contradiction=lasting if outcome.contradicts else None
        )
