"""The alerts, misses and cost to expect of the next batch, if it is as large as this one and has its mix."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from msgspec import Struct
from scipy.special import betaincinv, gammaincinv, ndtri

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.judge import EvalSet, served
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.gain import class_means
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Predictions


class Figure(Struct, frozen=True):
    """An expected value, and a prediction interval at the policy's confidence level."""

    value: float
    low: float
    high: float


class Expected(Struct, frozen=True, kw_only=True):
    """One model's totals for a batch.

    Attributes
    ----------
    alerts
        The rows predicted as the positive class, before any capacity is applied.
    precision, missed
        The share of the alerts acted on that are right; and the positive rows that are not acted on.
    cost
        The sum of the policy's costs, if it has any.
    """

    alerts: Figure
    precision: Figure | None
    missed: Figure
    cost: Figure | None


class Outlook(Struct, frozen=True, kw_only=True):
    """What to expect of a batch of `rows` rows. There is no `candidate` unless one was judged."""

    rows: int
    capacity: int | None
    serving: Expected
    candidate: Expected | None


def outlook(case: Case, rows: EvalSet, limits: tuple[float, float], candidate: Transform | None) -> Outlook:
    """Forecast from `rows`, which stand for the batch. `limits` are those of the positive class's share."""
    return Outlook(
        rows=case.summary.rows,
        capacity=case.policy.capacity,
        serving=_expected(case, case.serving, rows, limits),
        candidate=_expected(case, candidate, rows, limits) if candidate else None,
    )


def _expected(case: Case, transform: Transform, rows: EvalSet, limits: tuple[float, float]) -> Expected:
    positive, loss = case.holdout.measurement.positive, Loss.of(case.policy, len(case.holdout.classes))
    is_positive, model = rows.labels == positive, served(case.holdout, transform, rows.predictions)
    # The queue fills otherwise at each limit of the share.
    at_mixes = [(each, each.as_acted_on(model)) for each in (rows, *(_at_share(rows, end) for end in limits))]

    def across_mixes(figure: Callable[[EvalSet, Predictions], Figure | None]) -> Figure | None:
        centre, *ends = (figure(*each) for each in at_mixes)
        if centre is None:
            return None
        moves = [0.0, *(each.value - centre.value for each in ends if each)]
        below, above = np.hypot(
            [centre.value - centre.low, centre.high - centre.value], [min(moves), max(moves)]
        )
        return Figure(centre.value, max(float(centre.value - below), 0.0), float(centre.value + above))

    def cost(own: EvalSet, acted: Predictions) -> Figure:
        extremes = (replace(acted, predicted=np.full(len(acted), at)) for at in {positive, int(not positive)})
        worst = np.max([loss.by_row(each, own.labels) for each in extremes], axis=0)
        return _total(case, own, loss.by_row(acted, own.labels), worst)

    missed = across_mixes(
        lambda own, acted: _total(
            case, own, 1.0 * is_positive * (acted.predicted != positive), 1.0 * is_positive
        )
    )
    precision = across_mixes(lambda own, acted: _precision(case, own, acted))
    assert missed is not None
    return Expected(
        alerts=_alerts(case, transform),
        precision=precision and Figure(precision.value, precision.low, min(precision.high, 1.0)),
        missed=missed,
        cost=across_mixes(cost) if case.policy.costs else None,
    )


def _at_share(rows: EvalSet, share: float) -> EvalSet:
    """Return the rows reweighted so that the positive class has that share of them."""
    is_positive = rows.labels == rows.holdout.measurement.positive
    now, share = np.clip([rows.weights @ is_positive, share], 1e-9, 1 - 1e-9)
    factors = np.where(is_positive, share / now, (1 - share) / (1 - now)) * rows.weights
    strata = (
        replace(each, share=factors[each.rows].sum() + 1e-300, weights=factors[each.rows] + 1e-300)
        for each in rows.strata
    )
    return replace(rows, strata=list(strata))


def _alerts(case: Case, transform: Transform) -> Figure:
    """They are counted in this batch's own scores, so they need no assumption about its labels."""
    summary, holdout, k = case.summary, case.holdout, len(case.holdout.classes)
    if transform.by_segment and summary.segments:
        base, codes = summary.segments.sample, summary.segments.segments.codes
        weights = summary.segments.rows[codes] / np.bincount(codes)[codes]
    elif summary.sample is not None:
        base, weights = (
            Predictions(summary.sample.predicted, summary.sample.scores, k),
            summary.sample.weights,
        )
    else:
        base, weights = Predictions(np.arange(k), None, k), summary.moments.counts
    count = float(weights @ (served(holdout, transform, base).predicted == holdout.measurement.positive))
    # This batch's count and the next one's are both draws.
    variance = 2 * count * max(1 - count / summary.rows, 0) * summary.moments.design_effect
    found = _gamma_interval(count, variance, 2.0, case.policy.confidence_level)
    return Figure(count, found.low, min(found.high, summary.rows))


def _total(case: Case, rows: EvalSet, values: Floats, worst: Floats) -> Figure:
    """Return the batch's sum of `values`. `worst` is the most that each row could add."""
    counts, k = rows.weights * case.summary.rows, len(case.holdout.classes)
    total, within = float(counts @ values), values - class_means(values, rows.labels, k)[rows.labels]
    of_evidence = case.holdout.design_effect * counts**2 @ within**2
    of_batch = case.summary.moments.design_effect * counts @ (values - total / case.summary.rows) ** 2
    largest = max(_largest(worst[own], counts[own]) for own in (rows.labels == at for at in range(k)))
    return _gamma_interval(total, float(of_evidence + of_batch), largest, case.policy.confidence_level)


def _largest(values: Floats, counts: Floats) -> float:
    """Return the most that one row of a class may add to a sum in which each stands for `counts` rows.

    A few dozen rows understate a heavy tail, so the largest value is at least the one that a log-normal fit
    expects a batch and the evidence to pass as often as one time in ten.
    """
    values, counts = values[values > 0], counts[values > 0]
    if len(values) < 2:
        return float((values * np.maximum(counts, 1)).sum())
    logs, draws = np.log(values), len(values) + counts.sum()
    fitted = np.exp(logs.mean() - logs.std(ddof=1) * ndtri(0.1 / draws))
    return float(max((values * np.maximum(counts, 1)).max(), fitted))


def _precision(case: Case, rows: EvalSet, acted: Predictions) -> Figure | None:
    """Clopper and Pearson's interval, on the effective number of alerts in the evidence and the batch."""
    positive, tail = case.holdout.measurement.positive, (1 - case.policy.confidence_level) / 2
    weights = rows.weights * (acted.predicted == positive)
    if not (flagged := weights.sum()):
        return None
    share = float(weights @ (rows.labels == positive) / flagged)
    of_batch = case.summary.moments.design_effect / (flagged * case.summary.rows)
    size = 1 / (case.holdout.design_effect * (weights @ weights) / flagged**2 + of_batch)
    right, wrong = share * size + 1e-9, max(1 - share, 0) * size + 1e-9
    return Figure(
        share, float(betaincinv(right, wrong + 1, tail)), float(betaincinv(right + 1, wrong, 1 - tail))
    )


def _gamma_interval(total: float, variance: float, largest: float, level: float) -> Figure:
    """Fay and Feuer's interval for a weighted sum of rare events.

    Its upper limit allows for one more of the `largest` size, which is what a heavy tail hides.
    """

    def quantile(mean: float, spread: float, chance: float) -> float:
        return float(gammaincinv(mean**2 / spread, chance) * spread / mean) if mean and spread else mean

    tail = (1 - level) / 2
    return Figure(
        total, quantile(total, variance, tail), quantile(total + largest, variance + largest**2, 1 - tail)
    )
