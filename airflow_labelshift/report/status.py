"""A gate's status and history as they are shown: in JSON, on a page and in a terminal."""

from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from airflow_labelshift.gate.snapshot import Measured
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report.charts import BatchShare
from airflow_labelshift.report.formats import MISSING, batch_name, counted, percent, performance, plain
from airflow_labelshift.report.needs import Need

TITLES = {
    "damaged": "Cannot be read",
    "failed": "Run failed",
    "not_owner": "Only reports",
    "investigate": "Investigate",
    "challenger": "Challenger waits",
    "contradicted": "Labels contradict it",
    "silent": "Gone silent",
}


class LastRun(Struct, frozen=True):
    run_id: str
    at: datetime
    status: str


class PastRun(BatchShare, frozen=True, kw_only=True):
    """A run, with the shares of the gate's `followed` class. `problem` is why it failed or is damaged."""

    run_id: str
    status: str
    version: str | None = None
    outcome: str | None = None
    new_version: str | None = None
    audit: str | None = None
    problem: str | None = None

    @property
    def cells(self) -> tuple[str, ...]:
        said = (plain(text or "") for text in (self.version, self.verdict, self.action))
        shares = ("" if share is None else percent(share) for share in (self.share, self.true_share))
        outcome = " ".join(filter(None, (self.outcome, self.new_version and f"(version {self.new_version})")))
        result = self.problem or ", ".join(filter(None, (outcome, self.audit and f"audit: {self.audit}")))
        return batch_name(self.batch_id), *said, *shares, plain(result, 200)


class Change(Struct, frozen=True, kw_only=True):
    """A move of the alias from version `old` to `new`, or a person's answer, which has neither."""

    at: datetime | None
    what: str
    by: str
    why: str
    old: str | None = None
    new: str | None = None


class GateStatus(Struct, frozen=True, kw_only=True):
    """Where one gate stands, as `labelshift status --json` prints it.

    `history`, `moves` and `answers` are oldest first, and None unless this gate was asked for.
    `report_run_id` is the run whose report matters now: one that failed, or else that of the newest batch.
    """

    gate_id: str
    model_name: str
    model_uri: str
    experiment: str
    experiment_id: str
    key: str
    dry_run: bool
    last_run: LastRun
    report_run_id: str
    needs_attention: bool
    attention: list[Need]
    dag_id: str | None = None
    serving_version: str | None = None
    challenger_version: str | None = None
    batch_id: str | None = None
    batch_time: datetime | None = None
    batch_run_id: str | None = None
    verdict: str | None = None
    action: str | None = None
    reason: str | None = None
    mix: dict[str, float] = {}
    serving_mix: dict[str, float] = {}
    followed: str | None = None
    trend: tuple[float | None, ...] = ()
    metric: str = "log_loss"
    moved_segments: tuple[str, ...] = ()
    measured: Measured | None = None
    arriving: str | None = None
    links: dict[str, str] = {}
    history: list[PastRun] | None = None
    moves: list[Change] | None = None
    answers: list[Change] | None = None

    @property
    def open_needs(self) -> list[Need]:
        return [need for need in self.attention if not need.acknowledged]

    @property
    def changes(self) -> list[Change]:
        """The moves and answers together, newest first."""
        return sorted([*(self.moves or ()), *(self.answers or ())], key=lambda each: _or_never(each.at))[::-1]

    @property
    def state(self) -> str:
        if self.attention:
            return TITLES[self.open_needs[0].kind] if self.open_needs else "Acknowledged"
        return "Challenger waits for labels" if self.challenger_version else "Nothing to do"

    @property
    def serving_text(self) -> str:
        waiting = f", challenger {self.challenger_version}" if self.challenger_version else ""
        return f"version {self.serving_version}{waiting}" if self.serving_version else MISSING

    @property
    def mix_text(self) -> str:
        moved = f" (moved most: {plain(', '.join(self.moved_segments))})" if self.moved_segments else ""
        if self.followed is None or self.followed not in self.mix:
            return MISSING + moved
        tuned = f", tuned to {percent(self.serving_mix[self.followed])}" if self.serving_mix else ""
        return f"class {plain(self.followed, 24)} {percent(self.mix[self.followed])}{tuned}{moved}"

    @property
    def trend_text(self) -> str:
        known = [share for share in self.trend if share is not None]
        return f"{percent(known[0])} to {percent(known[-1])}" if known[1:] else MISSING

    @property
    def trend_heights(self) -> list[float | None]:
        """The trend's shares over the largest of them. Empty unless two or more are known."""
        top = max(filter(None, self.trend), default=0)
        return [
            None if share is None else share / top
            for share in self.trend
            if top and self.trend_text != MISSING
        ]

    @property
    def run_table(self) -> list[tuple[str, ...]]:
        """The heading, and then the newest run first."""
        heading = ("Batch", "Version", "Verdict", "Action", "Estimate", "Labelled", "Outcome")
        return [heading, *(run.cells for run in reversed(self.history or []))]

    @property
    def measured_text(self) -> str:
        if self.measured is None:
            return "labels are still coming" if self.arriving else "no labels"
        figures, names = self.measured.figures, {"loss": METRIC_NAMES.get(self.metric, "loss")}
        shown = (
            f"{names.get(name, name)} {performance(name, figures[name])}"
            for name in ("loss", "precision", "recall")
            if figures.get(name) is not None
        )
        return f"{', '.join(shown)} (version {self.measured.version}, {batch_name(self.measured.batch_id)})"


def most_urgent_first(gates: Iterable[GateStatus]) -> list[GateStatus]:
    """Sort the gates: those that need a person, the longest waiting first; then the others by name."""

    def place(gate: GateStatus) -> tuple[bool, datetime, str, str]:
        waits = (need.since or gate.last_run.at for need in gate.open_needs if gate.needs_attention)
        return not gate.needs_attention, _or_never(min(waits, default=None)), gate.gate_id, gate.model_uri

    return sorted(gates, key=place)


def summary(gates: list[GateStatus]) -> str:
    needy, total = sum(gate.needs_attention for gate in gates), counted(len(gates), "gate")
    if needy:
        return f"{needy} of {total} need{'s' * (needy == 1)} a person"
    return f"Nothing to do for {total}" if gates else "No gate has run here"


def _or_never(time: datetime | None) -> datetime:
    return time or datetime.min.replace(tzinfo=UTC)
