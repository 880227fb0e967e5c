"""A labelled history replayed through the gate, beside never acting, the published recipe and an oracle.

A correction multiplies the base's odds by its weights, must win the promotion check, and serves from the
period after the one that asked for it. The gate sees a period's labels only once their delay has passed, and
by default never.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from airflow_labelshift.correction.comparison import BySegment, compare
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.events import Basis
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.arrays import Floats, Indices, finite
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, keep_rows
from airflow_labelshift.stats.losses import cost_matrix, floored_weights, reweight_scores, row_losses
from airflow_labelshift.stats.performance import measure_performance
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.segments.mixes import most_moved_first
from airflow_labelshift.stats.segments.rows import weights_by_row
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
        The correction that the period asked for serves from the next, and does not wait for labels.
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
    on_period: Callable[[PeriodResult], object] | None = None,
) -> Backtest:
    """Replay `periods`, oldest first, holding one and any whose labels are due. `on_period` follows each."""
    k, source = len(holdout.classes), holdout.source_prevalence
    monitors = {
        "gate": Monitor.from_holdout(holdout, policy=policy),
        "paper": Monitor.from_holdout(holdout, policy=Policy.paper()),
    }
    oracle, results = source, []
    on_their_way: deque[tuple[str, Labels]] = deque()
    for number, period in enumerate(periods, 1):
        rows, counts = len(period.labels), np.bincount(period.labels, minlength=k)
        if rows != len(period.predictions):
            raise DataError(
                f"Period {period.name!r} has {rows:,} labels but {len(period.predictions):,} predictions. "
                "Give both for the same rows."
            )
        served = {name: monitor.as_served(period.predictions) for name, monitor in monitors.items()}
        served |= {
            "never": period.predictions,
            "oracle": holdout.adjusted(period.predictions, oracle / source),
        }
        scored = {name: _score(holdout, period, served[name], policy) for name in STRATEGIES if rows}
        summary = summarize(period.predictions, entity=period.entity)
        batch_id = f"{period.name} (#{number})"  # Two periods may have one name.
        if labelling:
            if len(on_their_way) >= labelling.delay:
                _teach(monitors["gate"], *on_their_way.popleft())
            on_their_way.append((batch_id, _labelled(period, labelling.per_period, seed=number)))
        answers = {name: each.check_summary(summary, batch_id=batch_id) for name, each in monitors.items()}
        promoted = _act(monitors["gate"], answers["gate"], confirms=bool(labelling and labelling.confirms))
        paper_promoted = _act(monitors["paper"], answers["paper"], confirms=False)
        if rows:
            oracle = (counts + source) / (rows + 1)  # One imagined row keeps an absent class possible.
        answer, estimate = answers["gate"], answers["gate"].estimate
        best, expected = answer.best_estimate, vars(answer.serving) if answer.serving else {}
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
            paper_action=answers["paper"].action,
            loss={name: loss for name, (loss, _) in scored.items()},
            accuracy={name: accuracy for name, (_, accuracy) in scored.items()},
            best_prevalence=None if best is None else best.prevalence,
            best_low=None if best is None else best.prevalence_low,
            best_high=None if best is None else best.prevalence_high,
            basis=answer.basis,
            promoted=promoted,
            paper_promoted=paper_promoted,
            measured=_measure(holdout, period, served["gate"], policy) if rows else {},
            base_measured=_measure(holdout, period, period.predictions, policy) if rows else {},
            estimated={name: finite(value) for name, value in expected.items()},
            moved_segments=tuple(each.name for each in most_moved_first(answer.segments) if each.moved),
            segment_loss=_by_segment(holdout, period, served, policy) if rows else {},
            with_best_weights=_best_loss(holdout, period, counts / rows) if rows else None,
        )
        results.append(result)
        if on_period:
            on_period(result)
    if not any(result.rows for result in results):
        raise DataError("The history has no rows to replay. Give at least one period after the holdout.")
    return Backtest(
        holdout.classes, source, policy.metric, tuple(results), labelling, policy.confidence_level
    )


def _act(monitor: Monitor, answer: Assessment, *, confirms: bool) -> bool:
    """Do what the DAG would with a correction, and tell whether one was promoted."""
    if answer.action != Action.RETRAIN:
        return False
    if not wins(monitor, answer):
        monitor.hold(answer, because="lost")
        return False
    if confirms and answer.basis == "scores" and not answer.returns_to_base:
        monitor.hold(answer, because="unconfirmed")
        return False
    monitor.adopt(answer)
    return True


def wins(monitor: Monitor, answer: Assessment) -> bool:
    """The promotion check, on the base adjusted by the weights. Labels have judged what rests on them."""
    holdout, anchor, estimate = monitor.holdout, answer.anchor, answer.estimate
    cap = answer.policy.max_alert_rate
    if answer.correction_weights is None or (answer.trial and cap is None):
        return True
    source, base = holdout.source_prevalence, holdout.predictions
    mix = (
        anchor.prevalence if anchor else estimate.prevalence if estimate and answer.tells_the_mix else source
    )
    own = anchor.own_weights if anchor else None
    weights = weights_by_row(base.segments, floored_weights(answer.correction_weights), own or {})
    serving, candidate = monitor.as_served(base), holdout.adjusted(base, weights)
    covariance = anchor.covariance if anchor else None
    comparison = compare(
        holdout,
        holdout.labels,
        serving,
        candidate,
        policy=answer.policy,
        prevalence=mix,
        covariance=covariance,
        by_segment=BySegment(list(answer.segments.values()), own),
    )
    return (comparison.wins or bool(answer.trial)) and not comparison.exceeds(cap)


def _labelled(period: Period, limit: int | None = None, *, seed: int = 0) -> Labels:
    """The period's rows, or a random `limit` of them."""
    labels, predictions = period.labels, period.predictions
    if limit is not None and limit < len(labels):
        rows = np.random.default_rng([_SAMPLE_SEED, seed]).choice(len(labels), limit, replace=False)
        labels, predictions = labels[rows], predictions.take(rows)
    return Labels(labels, predictions, np.ones(len(labels)), len(labels))


def _teach(monitor: Monitor, batch_id: str, rows: Labels) -> None:
    if rows.count:
        classes, scores = np.array(monitor.classes, dtype=object), rows.predictions.scores
        raw = classes[rows.predictions.predicted] if scores is None else scores
        segments = rows.predictions.segments
        segment = None if segments is None else np.array(segments.names, dtype=object)[segments.codes]
        monitor.learn(batch_id, classes[rows.labels], raw, segment=segment)


def _measure(holdout: Holdout, period: Period, served: Predictions, policy: Policy) -> Figures:
    rows = replace(_labelled(period), predictions=replace(served, scores=holdout.scores_of(served)))
    figures = measure_performance(rows, holdout.measurement, policy)
    return {name: finite(value) for name, value in figures.items()}


def _best_loss(holdout: Holdout, period: Period, mix: Floats) -> BestLoss:
    rows = len(period.labels)
    weights = np.exp(keep_rows(holdout, _labelled(period), size=rows).bias)
    scores = reweight_scores(holdout.scores_of(period.predictions), weights)
    losses = row_losses(scores, period.labels, holdout.measurement, Policy(metric="log_loss"))
    # As in the gate: at an extreme mix the holdout's loss is near 0, and any loss would be many times that.
    expected = max(holdout.log_loss_at(mix), holdout.log_loss)
    return BestLoss(float(losses.mean()), float(losses.std() / np.sqrt(rows)), expected)


def _score(holdout: Holdout, period: Period, served: Predictions, policy: Policy) -> tuple[float, float]:
    """The loss and the accuracy."""
    return float(_losses(holdout, period, served, policy).mean()), float(
        (served.predicted == period.labels).mean()
    )


def _by_segment(
    holdout: Holdout, period: Period, served: Mapping[str, Predictions], policy: Policy
) -> dict[str, dict[str, float]]:
    if (segments := period.predictions.segments) is None:
        return {}
    rows = np.bincount(segments.codes)
    sums = {
        name: np.bincount(segments.codes, _losses(holdout, period, served[name], policy))
        for name in ("gate", "never")
    }
    return {
        segments.keys[at]: {
            "rows": int(rows[at]),
            **{name: float(each[at] / rows[at]) for name, each in sums.items()},
        }
        for at in np.flatnonzero(rows)
    }


def _losses(holdout: Holdout, period: Period, served: Predictions, policy: Policy) -> Floats:
    if policy.judges_decisions:
        return np.asarray(cost_matrix(policy.costs, served.n_classes)[period.labels, served.predicted])
    return row_losses(holdout.scores_of(served), period.labels, holdout.measurement, policy)
