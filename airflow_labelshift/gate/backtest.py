"""A labelled history replayed through the gate, beside never acting and other strategies.

A correction transforms the base's scores. It must win the promotion check, and serves from the
period after the one that asked for it. The gate sees a period's labels only once their delay has passed, and
by default never.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision.case import FINAL_SHARE, Basis
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.performance import measure_performance
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.gate.player import Labelling, Period, Player, Retrain
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.costs import within_capacity
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import PENDING, Labels, keep_rows
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.segments.mixes import most_moved_first

STRATEGIES = ("gate", "never", "paper", "oracle", "retuned", "best")
Model = Callable[[Predictions], Predictions]
Figures = Mapping[str, float | None]
# Together they reach a factor of 45 either way, to within a fifth.
_STEPS = (4.0, 4.0, 2.0, 2.0**0.5)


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
        By strategy. `retuned` is fitted to the latest period whose labels had come, and `best` to this one.
    counts
        Under the `gate` and under `never` acting: each class's rows that are right, predicted and true.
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
    counts: Mapping[str, Indices] = field(default_factory=dict)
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

    def pooled(self, strategy: str, positive: int) -> dict[str, float | None]:
        """Return the precision and the recall over all rows: the `positive` class's, or the mean of many."""
        right, *totals = np.sum([period.counts[strategy] for period in self.periods if period.counts], axis=0)
        counted = np.arange(len(right)) == positive if len(right) == 2 else np.ones(len(right), bool)
        rates = (right[counted & (each > 0)] / each[counted & (each > 0)] for each in totals)
        return {
            name: float(each.mean()) if len(each) else None
            for name, each in zip(("precision", "recall"), rates, strict=True)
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
    gate = Player(Monitor.from_holdout(holdout, policy=policy, renew=bool(retrain)), labelling, retrain)
    paper, oracle = Player(Monitor.from_holdout(holdout, policy=Policy.paper())), source
    retuned: list[tuple[float, Model]] = []  # Each with the first period that it can serve.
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
        ready = [model for start, model in retuned if start <= at]
        models["retuned"] = ready[-1](period.predictions) if ready else period.predictions
        models["best"] = period.predictions
        if is_judged:
            fitted = _fitted(holdout, period, np.arange(rows), policy)
            models["best"] = fitted(period.predictions)
            if labelling:
                settles = 0 if period.waits is None else _settling(period.waits)
                if len(drawn := labelling.drawn(at, rows)) < rows:
                    fitted = _fitted(holdout, period, drawn, policy)
                retuned.append((at + labelling.delay + settles + 1, fitted))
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
    is_known = period.labels != PENDING
    return bool(len(is_known) and not period.is_open and is_known.mean() >= FINAL_SHARE)


def _settling(waits: Floats) -> float:
    """Return the periods after which nearly all of the labels that ever come have come."""
    known = waits[np.isfinite(waits)]
    return float(np.quantile(known, FINAL_SHARE, method="higher")) if len(known) else 0.0


def _fitted(holdout: Holdout, period: Period, rows: Indices, policy: Policy) -> Model:
    """Return the base with the cut-off, or else the class weights, that best suit those rows."""
    rows, positive = rows[period.labels[rows] != PENDING], holdout.measurement.positive
    labels, base = period.labels[rows], period.predictions.take(rows)
    if not len(rows):
        return lambda same: same
    if not policy.judges_decisions or base.n_classes > 2:
        bias = keep_rows(holdout, Labels(labels, base, np.ones(len(rows)), len(rows)), size=len(rows)).bias
        weights = (
            _least_loss(holdout, base, labels, bias, policy) if policy.judges_decisions else np.exp(bias)
        )
        return partial(served, holdout, ClassWeights.of(weights))
    scores = holdout.scores_of(base)[:, positive]
    saved = Loss.of(policy, 2).saved_by_flagging(base, labels, positive)
    flagged = replace(base, predicted=np.full(len(rows), positive), scores=holdout.scores_of(base))
    queue = within_capacity(flagged, np.ones(len(rows)), policy.capacity_of(len(period.labels)), positive)
    values, ranks = np.unique(scores, return_inverse=True)
    from_each = np.cumsum(np.bincount(ranks, saved * (queue.predicted == positive))[::-1])[::-1]
    cut = np.append(values, np.inf)[np.append(from_each, 0).argmax()]
    return lambda each: replace(
        each, predicted=np.where(holdout.scores_of(each)[:, positive] >= cut, positive, 1 - positive)
    )


def _least_loss(holdout: Holdout, base: Predictions, labels: Indices, bias: Floats, policy: Policy) -> Floats:
    """Return class weights for a loss of decisions, by coordinate descent from 1 or from `exp(bias)`."""
    loss, k = Loss.of(policy, base.n_classes), base.n_classes
    queue = np.ones(len(labels)), policy.capacity_of(len(labels)), holdout.measurement.positive

    def loss_of(weights: Floats) -> float:
        return loss.mean(within_capacity(served(holdout, ClassWeights.of(weights), base), *queue), labels)

    best = min(np.ones(k), np.exp(bias), key=loss_of)
    for factor, one in product(_STEPS, np.eye(k)):
        best = min(best, best * factor**one, best / factor**one, key=loss_of)
    return np.asarray(best)


def _figures(
    holdout: Holdout, period: Period, models: Mapping[str, Predictions], policy: Policy
) -> dict[str, Any]:
    """Return how each strategy's model did on a period, as fields of its result."""
    k, labels, rows = len(holdout.classes), period.labels, len(period.labels)
    models = {name: replace(each, scores=holdout.scores_of(each)) for name, each in models.items()}
    queue = np.ones(rows), policy.capacity_of(rows), holdout.measurement.positive
    models = {name: within_capacity(each, *queue) for name, each in models.items()}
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
        "counts": {
            name: np.array(
                [np.bincount(each, minlength=k) for each in (labels[said == labels], said, labels)]
            )
            for name, said in ((name, models[name].predicted) for name in whole)
        },
        "measured": measured,
        "base_measured": base,
        "with_best_weights": BestLoss(float(best.mean()), float(best.std() / np.sqrt(rows)), expected),
        "segment_loss": by_segment,
    }
