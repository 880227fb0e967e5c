"""The one view of a gate. `view.py` builds it; reports, `status`, pages and messages only render it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec import Struct, field, structs

from airflow_labelshift.decision.cutoffs import ServingCorrection
from airflow_labelshift.gate.snapshot import Measured
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report.charts import BatchShare
from airflow_labelshift.report.formats import (
    batch_name,
    capitalised,
    counted,
    in_words,
    is_reliable,
    percent,
    performance,
    plain,
)
from airflow_labelshift.report.mix import UNKNOWN
from airflow_labelshift.report.needs import TITLES, Need
from airflow_labelshift.report.templating import Banner

BARS = "".join(map(chr, range(0x2581, 0x2589)))
LINK_NAMES = {
    "approval": "Approval",
    "overview": "All gates",
    "history": "History",
    "report": "Report",
    "dag_run": "DAG run",
    "run": "MLflow run",
    "model_version": "Model version",
}


@dataclass(frozen=True)
class Top:
    """What every page starts with: what happened, and what is asked of a person.

    `needs` include the acknowledged ones. A page that no longer speaks for its gate has none, and gives the
    command to run `instead`.
    """

    NOT_LATEST = "This is not the gate's latest report. To see what to do now:"
    STORED = (
        "This copy cannot tell if the alias has since been moved by hand, or the gate has stopped. To check:"
    )

    headline: str
    needs: list[Need]
    verdict: str | None = None
    action: str | None = None
    instead: str | None = None

    @property
    def open_needs(self) -> list[Need]:
        return [need for need in self.needs if not need.acknowledged]

    @property
    def banner(self) -> Banner:
        """Only an open need has a warning's colour. Each tone has a sign of its own."""
        for need in self.open_needs[:1]:
            is_own = need.kind == self.action == "investigate" or not need.episode
            title = self.headline if is_own and self.headline else capitalised(need.outcome)
            sign, tone = ("?", "inconclusive") if need.kind == "challenger" else ("!", "other_shift")
            return Banner(sign, title, tone)
        if self.action == "retrain":
            return Banner("\N{LEFT RIGHT ARROW}", self.headline, "label_shift")
        if self.action == "keep" and is_reliable(self.verdict) and not (self.needs or self.instead):
            return Banner("=", self.headline, "stable")
        return Banner("~", self.headline, "neutral")

    @property
    def todo(self) -> str:
        """The needs and their commands, as one line of text."""
        if self.instead:
            return f"{self.NOT_LATEST} `{self.instead}`."
        return " ".join(need.sentence for need in self.open_needs) or "Nothing to do."


class LastRun(Struct, frozen=True):
    run_id: str
    at: datetime
    status: str
    dag_run_id: str | None = None


class PastRun(BatchShare, frozen=True, kw_only=True):
    """A run, with the shares of the gate's `followed` class. `problem` is why it failed or is damaged."""

    run_id: str
    status: str
    dag_run_id: str | None = None
    version: str | None = None
    outcome: str | None = None
    new_version: str | None = None
    audit: str | None = None
    problem: str | None = None
    best_share: float | None = None
    basis: str | None = None
    links: dict[str, str] = field(default_factory=dict)

    @property
    def cells(self) -> tuple[str, ...]:
        said = map(in_words, (self.version, self.verdict, self.action))
        share = (
            (UNKNOWN * bool(self.verdict), "")
            if self.best_share is None
            else (percent(self.best_share), plain(self.basis))
        )
        outcome = " ".join(
            filter(None, (in_words(self.outcome), self.new_version and f"(version {self.new_version})"))
        )
        result = self.problem or ", ".join(
            filter(None, (outcome, self.audit and f"audit: {in_words(self.audit)}"))
        )
        return batch_name(self.batch_id), *said, *share, plain(result, 200)


class Change(Struct, frozen=True, kw_only=True):
    """A move of the alias from version `old` to `new`, or a person's answer, which has neither.

    `at` is None for a move that no gate has seen yet.
    """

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
    `is_running` says that a task is at work, or that the last run has yet to assess its batch.

    `mix` is the best estimate and `serving_mix` what the serving model is tuned to, for up to ten classes.
    `trend` has the recent shares of the `followed` class, `expected` those of batches with labels still to
    come, and `attention` each `Need`.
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
    serving_correction: ServingCorrection | None = None
    followed: str | None = None
    trend: tuple[float | None, ...] = ()
    metric: str = "log_loss"
    moved_segments: tuple[str, ...] = ()
    measured: Measured | None = None
    arriving: str | None = None
    expected: dict[str, float] = {}
    headline: str = ""
    estimate: str = ""
    basis: str | None = None
    caution: str | None = None
    data: str | None = None
    is_running: bool = False
    status_command: str = ""
    links: dict[str, str] = {}
    history: list[PastRun] | None = None
    moves: list[Change] | None = None
    answers: list[Change] | None = None

    @property
    def top(self) -> Top:
        return Top(self.headline, [] if self.dry_run else self.attention, self.verdict, self.action)

    @property
    def open_needs(self) -> list[Need]:
        return self.top.open_needs

    @property
    def reports(self) -> set[str]:
        """The runs whose reports speak for the gate: the newest batch's, a failed one, a challenger's."""
        waiting = (need.run_id for need in self.attention if need.kind in ("challenger", "failed"))
        return set(filter(None, (self.batch_run_id, *waiting)))

    def with_projection(self, run: PastRun) -> PastRun:
        """Return the run with the newest projection of its labels. Its audit has the one of its own time."""
        if run.batch_id not in self.expected:
            return run
        return structs.replace(run, best_share=self.expected[run.batch_id], basis="labels so far")

    @property
    def changes(self) -> list[Change]:
        """The moves and answers together, newest first."""
        found = [*(self.moves or ()), *(self.answers or ())]
        return sorted(found, key=lambda each: each.at or datetime.max.replace(tzinfo=UTC))[::-1]

    @property
    def state(self) -> str:
        states = {
            **{TITLES[need.kind][0]: True for need in self.open_needs},
            "Running": self.is_running,
            "Dry run": self.dry_run,
            "Acknowledged": self.attention,
            "Challenger waits for labels": self.challenger_version,
        }
        return next((state for state, holds in states.items() if holds), "Nothing to do")

    @property
    def serving_text(self) -> str:
        if self.serving_version is None:
            return f"{self.model_uri} is not found"
        share = self.serving_mix.get(self.followed or "")
        tuned = "" if share is None else f", tuned to {percent(share)} of class {self.followed}"
        waiting = f". The challenger is version {self.challenger_version}" if self.challenger_version else ""
        return f"{self.model_uri} is version {self.serving_version}{tuned}{waiting}"

    @property
    def facts(self) -> dict[str, str]:
        """What is known of the gate, by the names that every page uses."""
        batch = (
            self.batch_id
            and f"{batch_name(self.batch_id)}: {in_words(self.verdict)}, {in_words(self.action)}"
        )
        facts = {
            "Serving": self.serving_text,
            "Last batch": batch,
            "Best estimate": self.estimate,
            "Moved most": ", ".join(self.moved_segments),
            "Measured": self.measured_text,
            "Caution": self.caution,
            "Still coming": self.arriving,
            "Recent batches": self.trend_text,
        }
        return {name: plain(text) for name, text in facts.items() if text}

    @property
    def trend_text(self) -> str | None:
        """A bar for each recent batch's best estimate, and the first and the last in words."""
        known = [share for share in self.trend if share is not None]
        if len(known) < 2 or not max(known):
            return None
        steps = (len(BARS) - 1) / max(known)
        bars = "".join("?" if share is None else BARS[round(share * steps)] for share in self.trend)
        first, last = (
            UNKNOWN if share is None else percent(share) for share in (self.trend[0], self.trend[-1])
        )
        return f"{bars} class {self.followed} went from {first} to {last} over {len(bars)} batches"

    @property
    def run_table(self) -> list[tuple[str, ...]]:
        """The heading, and then the newest run first."""
        heading = ("Batch", "Version", "Verdict", "Action", "Best estimate", "From", "Outcome")
        return [heading, *(run.cells for run in reversed(self.history or []))]

    @property
    def measured_text(self) -> str | None:
        if self.measured is None:
            return None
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
        longest = min(waits, default=datetime.min.replace(tzinfo=UTC))
        return not gate.needs_attention, longest, gate.gate_id, gate.model_uri

    return sorted(gates, key=place)


def summary(gates: list[GateStatus]) -> str:
    needy, total = sum(gate.needs_attention for gate in gates), counted(len(gates), "gate")
    if needy:
        return f"{needy} of {total} need{'s' * (needy == 1)} a person"
    if running := sum(gate.is_running for gate in gates):
        return (
            f"{running} of {total} {'is' if running == 1 else 'are'} running, and none needs a person so far"
        )
    return f"Nothing to do for {total}" if gates else "No gate has run here"
