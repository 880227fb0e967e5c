"""A labelled history replayed through the gate, beside never acting, the published recipe and an oracle.

A correction transforms the base's scores. It must win the promotion check, and serves from the
period after the one that asked for it. The gate sees a period's labels only once their delay has passed, and
by default never.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision.case import FINAL_SHARE, Basis
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.decision.performance import measure_performance
from airflow_labelshift.decision.promotion import PromotionCheck, check_promotion, evidence_for
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.gate.store import OPEN_BATCHES
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import PENDING, Labels, keep_rows
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.segments.mixes import most_moved_first
from airflow_labelshift.stats.summary import summarize

STRATEGIES = ("gate", "never", "paper", "oracle")
# Fixed, so that two backtests of one history differ only by their settings.
_SAMPLE_SEED = 0

Figures = Mapping[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """How labels reach the gate: `delay` periods late, and all of them or a random `per_period`.

    With `confirms`, a correction waits until labels that it was not fitted to bear it out. `default` is the
    class that the gate is told a row has if no label comes. With `is_dated`, the periods have `waits`.
    """

    delay: int = 1
    per_period: int | None = None
    confirms: bool = False
    default: Label | None = None
    is_dated: bool = False


@dataclass(frozen=True, eq=False)
class Period:
    """One batch of the history, with the base's predictions.

    Attributes
    ----------
    labels
        Positions in the classes, or `PENDING` where none has come to this day.
    waits
        For each row, how many later periods had begun before its label was known.
    """

    name: str
    labels: Indices
    predictions: Predictions
    entity: Any = None
    waits: Floats | None = None


class Renewed(Protocol):
    """A model that was trained afresh."""

    def __call__(self, period: int | None) -> Predictions:
        """Return its predictions on the period at that position, or with None on the holdout."""


Retrain = Callable[[Mapping[int, Indices]], Renewed]
"""Trains a model afresh, given the labelled rows of each period by its position."""


@dataclass(frozen=True)
class BestLoss:
    """The base's log-loss on a period with the best weights, and what the holdout gives at that mix."""

    loss: float
    standard_error: float
    expected: float


@dataclass(frozen=True, eq=False)
class PeriodResult:
    """A period with no rows, or with labels still to come, has no figures.

    All are of the whole period, however few labels the gate got.

    Attributes
    ----------
    loss, accuracy
        By strategy.
    promoted
        The candidate that the period asked for serves from the next, and does not wait.
    renewal
        That candidate was a model trained afresh.
    segment_loss
        By segment: its `rows`, and its loss under the `gate` and under `never` acting.
    measured, base_measured, estimated
        How the version that served did, how the base would have, and what the gate expected of the first.
    """

    name: str
    rows: int
    true_prevalence: Floats | None
    prevalence: Floats | None
    low: Floats | None
    high: Floats | None
    verdict: Verdict
    action: Action
    reason: str
    paper_action: Action
    loss: Mapping[str, float]
    accuracy: Mapping[str, float]
    best_prevalence: Floats | None = None
    best_low: Floats | None = None
    best_high: Floats | None = None
    basis: Basis = "scores"
    promoted: bool = False
    renewal: bool = False
    paper_promoted: bool = False
    measured: Figures = field(default_factory=dict)
    base_measured: Figures = field(default_factory=dict)
    estimated: Figures = field(default_factory=dict)
    with_best_weights: BestLoss | None = None
    moved_segments: tuple[Label, ...] = ()
    segment_loss: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Backtest:
    classes: tuple[Label, ...]
    source_prevalence: Floats
    metric: str
    periods: tuple[PeriodResult, ...]
    labelling: Labelling | None = None
    confidence_level: float = Policy.confidence_level

    @property
    def loss(self) -> dict[str, float]:
        """By strategy, the mean over all rows."""
        return self._over_rows(lambda period: period.loss)

    @property
    def accuracy(self) -> dict[str, float]:
        return self._over_rows(lambda period: period.accuracy)

    @property
    def corrections(self) -> dict[str, int]:
        return {
            "gate": sum(period.promoted for period in self.periods),
            "paper": sum(period.paper_promoted for period in self.periods),
        }

    @property
    def segment_loss(self) -> dict[str, dict[str, float]]:
        """As for one period, over them all."""
        totals: dict[str, Floats] = {}
        for period in self.periods:
            for key, each in period.segment_loss.items():
                totals[key] = totals.get(key, 0) + each["rows"] * np.array([1, each["gate"], each["never"]])
        return {
            key: {"rows": int(rows), "gate": float(gate / rows), "never": float(never / rows)}
            for key, (rows, gate, never) in totals.items()
        }

    def change(self, strategy: str = "gate") -> float:
        """The strategy's loss over that of never acting, minus 1: below 0 it helped."""
        loss = self.loss
        return loss[strategy] / loss["never"] - 1 if loss["never"] else float(loss[strategy] > 0)

    def _over_rows(self, figures: Callable[[PeriodResult], Mapping[str, float]]) -> dict[str, float]:
        scored = [period for period in self.periods if period.loss]
        rows = sum(period.rows for period in scored)
        return {
            name: sum(figures(period)[name] * period.rows for period in scored) / rows for name in STRATEGIES
        }


def replay(
    holdout: Holdout,
    periods: Iterable[Period],
    *,
    policy: Policy,
    labelling: Labelling | None = None,
    retrain: Retrain | None = None,
) -> Backtest:
    """Replay `periods`, oldest first. With `retrain`, the gate may also ask for a renewal."""
    source, results = holdout.source_prevalence, []
    gate = _Player(Monitor.from_holdout(holdout, policy=policy, renew=bool(retrain)), labelling, retrain)
    paper, oracle = _Player(Monitor.from_holdout(holdout, policy=Policy.paper())), source
    for at, period in enumerate(periods):
        rows, is_judged = len(period.labels), _is_judged(period)
        if rows != len(period.predictions):
            raise DataError(
                f"Period {period.name!r} has {rows:,} labels but {len(period.predictions):,} predictions. "
                "Give both for the same rows."
            )
        as_gate, answer, promoted = gate.play(at, period)
        as_paper, paper_answer, paper_promoted = paper.play(at, period)
        as_oracle = served(holdout, ClassWeights.of(oracle / source), period.predictions)
        models = {"gate": as_gate, "never": period.predictions, "paper": as_paper, "oracle": as_oracle}
        is_known = period.labels != PENDING
        counts = np.bincount(period.labels[is_known], minlength=len(source))
        # An imagined row keeps each class possible.
        oracle = (counts + source) / (counts.sum() + 1) if is_judged else oracle
        judged = replace(
            period, labels=period.labels[is_known], predictions=period.predictions.take(is_known)
        )
        models = {name: each.take(is_known) for name, each in models.items()}
        estimate, best = answer.estimate, answer.best_estimate
        result = PeriodResult(
            name=period.name,
            rows=rows,
            true_prevalence=counts / counts.sum() if is_judged else None,
            prevalence=None if estimate is None else estimate.prevalence,
            low=None if estimate is None else estimate.prevalence_low,
            high=None if estimate is None else estimate.prevalence_high,
            verdict=answer.verdict,
            action=answer.action,
            reason=answer.reason,
            paper_action=paper_answer.action,
            best_prevalence=None if best is None else best.prevalence,
            best_low=None if best is None else best.prevalence_low,
            best_high=None if best is None else best.prevalence_high,
            basis=answer.basis,
            promoted=promoted,
            renewal=bool(answer.candidate and answer.candidate.renewal),
            paper_promoted=paper_promoted,
            estimated=vars(answer.serving) if answer.serving else {},
            moved_segments=tuple(each.name for each in most_moved_first(answer.segments) if each.moved),
            **(_figures(holdout, judged, models, policy) if is_judged else {"loss": {}, "accuracy": {}}),
        )
        results.append(result)
    if not any(result.loss for result in results):
        raise DataError(
            "The history has no rows to replay, or no period with nearly all of its labels. Give one "
            "after the holdout. If no label means a class, name it with --default-label."
        )
    return Backtest(
        holdout.classes, source, policy.metric, tuple(results), labelling, policy.confidence_level
    )


def _is_judged(period: Period) -> bool:
    """The labels that come first are no fair sample, so a period that lacks many would misjudge a model."""
    return bool(len(period.labels) and (period.labels != PENDING).mean() >= FINAL_SHARE)


def check_adjustment(
    monitor: Monitor, answer: Assessment, labelled: dict[str, Labels] | None = None
) -> PromotionCheck:
    """Return the promotion check of an adjusted base, on the `labelled` rows or else the gate's own."""
    holdout, candidate = monitor.holdout, answer.candidate
    assert candidate is not None and candidate.transform is not None  # noqa: PT018
    rows = evidence_for(
        candidate, holdout, labelled or answer.case.history.labelled, list(answer.segments.values())
    )
    built = served(holdout, candidate.transform, rows.predictions)
    return check_promotion(candidate, built, monitor.as_served(rows.predictions), rows, monitor.policy)


@dataclass
class _Player:
    """Does with each period what a DAG would. It holds only the periods whose labels may still be needed.

    `labelled` are each period's rows that get labels, and `known` those whose labels are known or implied.
    """

    monitor: Monitor
    labelling: Labelling | None = None
    retrain: Retrain | None = None
    renewed: Renewed | None = None
    recent: dict[int, Period] = field(default_factory=dict)
    labelled: dict[int, Indices] = field(default_factory=dict)
    known: dict[int, Indices] = field(default_factory=dict)

    def play(self, at: int, period: Period) -> tuple[Predictions, Assessment, bool]:
        """Return what served the period, the gate's answer, and whether its candidate was promoted."""
        base = self.renewed(at) if self.renewed else period.predictions
        as_served, labelling = self.monitor.as_served(base), self.labelling
        if labelling:
            self.recent[at] = replace(period, predictions=base)
            self.recent.pop(
                at - labelling.delay - (KEPT_BATCHES if period.waits is None else OPEN_BATCHES), None
            )
            for each in self.recent:
                self._teach(each, at - each - labelling.delay, labelling)
        answer = self.monitor.check_summary(
            summarize(base, entity=period.entity), batch_id=_name(at), batch_time=at
        )
        if answer.action != Action.RETRAIN or answer.candidate is None:
            return as_served, answer, False
        if answer.candidate.renewal:
            return as_served, answer, self._renew(answer, answer.candidate.training)
        tried = [each for each in self.recent if _name(each) in answer.candidate.trial.batches]
        is_whole = all(
            each.known == 1 for each in answer.case.history.labelled if each.key in map(_name, tried)
        )
        rows = {_name(each): self._rows(each) for each in tried if is_whole}
        if not (check := check_adjustment(self.monitor, answer, rows)).wins:
            self.monitor.hold(answer, because="lost")
            return as_served, answer, False
        waits = bool(labelling and labelling.confirms)
        return (
            as_served,
            answer,
            self.monitor.advance(answer, alert_rates=check.alert_rates, waits_for_labels=waits),
        )

    def _teach(self, at: int, age: int, labelling: Labelling) -> None:
        """Give the monitor what is known of a period `age` periods after its first labels, if it is new."""
        period, limit = self.recent[at], labelling.per_period
        size, waits = (
            len(period.labels),
            np.zeros(len(period.labels)) if period.waits is None else period.waits,
        )
        if age < 0 or not size or (age and not (waits == age).any()):
            return
        is_all, random = limit is None or limit >= size, np.random.default_rng([_SAMPLE_SEED, at + 1])
        rows = self.labelled[at] = np.arange(size) if is_all else random.choice(size, limit, replace=False)
        labels = np.where(waits[rows] <= age, period.labels[rows], PENDING)
        self.known[at] = rows[(labels if labelling.default is None else period.labels[rows]) != PENDING]
        predictions, classes = (
            period.predictions.take(rows),
            np.array([*self.monitor.classes, None], dtype=object),
        )
        segments = predictions.segments
        segment = None if segments is None else np.array(segments.names, dtype=object)[segments.codes]
        self.monitor.learn(
            _name(at),
            classes[labels],
            self._raw(predictions),
            segment=segment,
            default_label=labelling.default,
        )

    def _renew(self, answer: Assessment, training: tuple[str, ...]) -> bool:
        assert self.retrain is not None
        model = self.retrain({at: self.known[at] for at in self.labelled if _name(at) in training})
        later = {at: model(at) for at in self.recent if _name(at) not in training}
        batches = {
            _name(at): self._raw(each.take(self.labelled[at]))
            for at, each in later.items()
            if at in self.labelled
        }
        if not self.monitor.renew(answer, self._raw(model(None)), batches):
            return False
        self.renewed = model
        self.recent = {at: replace(self.recent[at], predictions=each) for at, each in later.items()}
        return True

    def _rows(self, at: int) -> Labels:
        period, rows = self.recent[at], self.known[at]
        return Labels(period.labels[rows], period.predictions.take(rows), np.ones(len(rows)), len(rows))

    def _raw(self, predictions: Predictions) -> Any:
        scores = predictions.scores
        return (
            np.array(self.monitor.classes, dtype=object)[predictions.predicted] if scores is None else scores
        )


def _name(at: int) -> str:
    """A period's own name will not do, since two may share one."""
    return f"period {at + 1}"


def _figures(
    holdout: Holdout, period: Period, models: Mapping[str, Predictions], policy: Policy
) -> dict[str, Any]:
    """Return how each strategy's model did on a period, as fields of its result."""
    k, labels, rows = len(holdout.classes), period.labels, len(period.labels)
    models = {name: replace(each, scores=holdout.scores_of(each)) for name, each in models.items()}
    losses = {name: Loss.of(policy, k).by_row(each, labels) for name, each in models.items()}
    whole = {name: Labels(labels, models[name], np.ones(rows), rows) for name in ("gate", "never")}
    positive = holdout.measurement.positive if k == 2 else None
    measured, base = (measure_performance(each, policy=policy, positive=positive) for each in whole.values())
    best = Loss("log_loss", offset=np.exp(keep_rows(holdout, whole["never"], size=rows).bias)).by_row(
        models["never"], labels
    )
    # As in the gate: at an extreme mix the holdout's loss is near 0, and any loss would be many times that.
    expected = max(holdout.log_loss_at(np.bincount(labels, minlength=k) / rows), holdout.log_loss)
    by_segment = {}
    if segments := period.predictions.segments:
        sizes = np.bincount(segments.codes)
        sums = {name: np.bincount(segments.codes, losses[name]) for name in whole}
        by_segment = {
            segments.keys[at]: {
                "rows": int(sizes[at]),
                **{name: float(each[at] / sizes[at]) for name, each in sums.items()},
            }
            for at in np.flatnonzero(sizes)
        }
    return {
        "loss": {name: float(each.mean()) for name, each in losses.items()},
        "accuracy": {name: float((each.predicted == labels).mean()) for name, each in models.items()},
        "measured": measured,
        "base_measured": base,
        "with_best_weights": BestLoss(float(best.mean()), float(best.std() / np.sqrt(rows)), expected),
        "segment_loss": by_segment,
    }
