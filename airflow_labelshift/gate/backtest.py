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
from airflow_labelshift.decision.case import Basis
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.decision.performance import measure_performance
from airflow_labelshift.decision.promotion import PromotionCheck, check_promotion, evidence_for
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, keep_rows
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

    With `confirms`, a correction that rests on the scores alone waits until labels bear it out.
    """

    delay: int = 1
    per_period: int | None = None
    confirms: bool = False


@dataclass(frozen=True, eq=False)
class Period:
    """One batch of the history: its labels, as positions in the classes, and the base's predictions."""

    name: str
    labels: Indices
    predictions: Predictions
    entity: Any = None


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
    """A period with no rows has no figures. All are of the whole period, however few labels the gate got.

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
        scored = [period for period in self.periods if period.rows]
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
        rows, counts = len(period.labels), np.bincount(period.labels, minlength=len(source))
        if rows != len(period.predictions):
            raise DataError(
                f"Period {period.name!r} has {rows:,} labels but {len(period.predictions):,} predictions. "
                "Give both for the same rows."
            )
        as_gate, answer, promoted = gate.play(at, period)
        as_paper, paper_answer, paper_promoted = paper.play(at, period)
        as_oracle = served(holdout, ClassWeights.of(oracle / source), period.predictions)
        models = {"gate": as_gate, "never": period.predictions, "paper": as_paper, "oracle": as_oracle}
        oracle = (
            (counts + source) / (rows + 1) if rows else oracle
        )  # An imagined row keeps each class possible.
        estimate, best = answer.estimate, answer.best_estimate
        result = PeriodResult(
            name=period.name,
            rows=rows,
            true_prevalence=counts / rows if rows else None,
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
            **(_figures(holdout, period, models, policy) if rows else {"loss": {}, "accuracy": {}}),
        )
        results.append(result)
    if not any(result.rows for result in results):
        raise DataError("The history has no rows to replay. Give at least one period after the holdout.")
    return Backtest(
        holdout.classes, source, policy.metric, tuple(results), labelling, policy.confidence_level
    )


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
    """Does with each period what a DAG would. It holds only the periods whose labels may still be needed."""

    monitor: Monitor
    labelling: Labelling | None = None
    retrain: Retrain | None = None
    renewed: Renewed | None = None
    recent: dict[int, Period] = field(default_factory=dict)
    labelled: dict[int, Indices] = field(default_factory=dict)

    def play(self, at: int, period: Period) -> tuple[Predictions, Assessment, bool]:
        """Return what served the period, the gate's answer, and whether its candidate was promoted."""
        base = self.renewed(at) if self.renewed else period.predictions
        as_served, labelling = self.monitor.as_served(base), self.labelling
        if labelling:
            self.recent[at] = replace(period, predictions=base)
            self.recent.pop(at - labelling.delay - KEPT_BATCHES, None)
            self._teach(at - labelling.delay, labelling.per_period)
        answer = self.monitor.check_summary(
            summarize(base, entity=period.entity), batch_id=_name(at), batch_time=at
        )
        if answer.action != Action.RETRAIN or answer.candidate is None:
            return as_served, answer, False
        if answer.candidate.renewal:
            return as_served, answer, self._renew(answer, answer.candidate.training)
        rows = {
            _name(each): self._rows(each)
            for each in self.recent
            if _name(each) in answer.candidate.trial.batches
        }
        if not (check := check_adjustment(self.monitor, answer, rows)).wins:
            self.monitor.hold(answer, because="lost")
            return as_served, answer, False
        waits = bool(labelling and labelling.confirms)
        return (
            as_served,
            answer,
            self.monitor.advance(answer, alert_rates=check.alert_rates, waits_for_labels=waits),
        )

    def _teach(self, at: int, limit: int | None) -> None:
        """Give the monitor all of a period's labels, or a random `limit` of them."""
        if at < 0 or not (size := len(self.recent[at].labels)):
            return
        is_all, random = limit is None or limit >= size, np.random.default_rng([_SAMPLE_SEED, at + 1])
        self.labelled[at] = np.arange(size) if is_all else random.choice(size, limit, replace=False)
        rows, classes = self._rows(at), np.array(self.monitor.classes, dtype=object)
        segments = rows.predictions.segments
        segment = None if segments is None else np.array(segments.names, dtype=object)[segments.codes]
        self.monitor.learn(_name(at), classes[rows.labels], self._raw(rows.predictions), segment=segment)

    def _renew(self, answer: Assessment, training: tuple[str, ...]) -> bool:
        assert self.retrain is not None
        model = self.retrain({at: rows for at, rows in self.labelled.items() if _name(at) in training})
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
        period, rows = self.recent[at], self.labelled[at]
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
