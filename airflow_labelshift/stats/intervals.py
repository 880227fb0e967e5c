"""Intervals for a class mix that count the noise of holdout and batch, and which labels would narrow them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri, stdtrit

from airflow_labelshift.stats.arrays import Floats, invert
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.mixture import Solution
from airflow_labelshift.stats.summary import BatchSummary

_WORTHWHILE = 0.01


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The variances and intervals of an estimator's mix, from those of `inverse @ observed mean`."""

    solution: Solution
    summary: BatchSummary

    @cached_property
    def inverse(self) -> Floats:
        return invert(self.solution.feature.means[0])

    @cached_property
    def _within(self) -> Floats:
        """`[c, y]` is the variance that one row of class y brings to the share of class c."""
        return np.maximum(*self.solution.feature.variances(self.inverse))

    @property
    def _class_rows(self) -> Floats:
        return self.solution.feature.holdout.effective_class_rows

    @cached_property
    def _batch_rows(self) -> Floats:
        return self.summary.rows / self.summary.class_effects

    @cached_property
    def _sampling(self) -> Floats:
        noise = self.solution.observed.sampling_noise
        return np.asarray(np.maximum(((self.inverse @ noise) * self.inverse).sum(axis=1), 0))

    @cached_property
    def holdout_terms(self) -> Floats:
        """`[c, y]` is the variance that the holdout's class y brings to the share of class c."""
        return self._within * self.solution.prevalence**2 / self._class_rows

    @cached_property
    def variances(self) -> Floats:
        q = self.solution.prevalence
        batch = (self._within @ q + q * (1 - q)) / self._batch_rows
        return np.asarray(batch + self.holdout_terms.sum(axis=1) + self._sampling)

    @cached_property
    def covariance(self) -> Floats:
        q, m = self.solution.prevalence, self.summary.moments.effective_rows
        noise = self.solution.feature.within(q / m + q**2 / self._class_rows)
        noise += self.solution.observed.sampling_noise
        covariance = self.inverse @ noise @ self.inverse.T + (np.diag(q) - np.outer(q, q)) / m
        return np.asarray((covariance + covariance.T) / 2)

    def interval(self, confidence_level: float) -> tuple[Floats, Floats]:
        """Return each share's limits, by inverting the test whose variance is taken at the tested share.

        A variance taken at the estimate vanishes with a rare class, and so covers far too seldom.

        It keeps every t with `(q_c - t)^2 <= T^2 v_c(q(t))`. T is Student's quantile, and q(t) gives class c
        the share t and the others the rest. With V[c, y] the variance of entry c of `A^-1 h` in class y:

            v_c(q) = (sum_y q_y V[c, y] + q_c (1 - q_c)) / m + sum_y q_y^2 V[c, y] / n_y
        """
        q, n, m = self.solution.prevalence, self._class_rows, self._batch_rows
        others = (q + 1e-9) * (1 - np.eye(len(q)))
        others /= others.sum(axis=1, keepdims=True)
        own = np.diag(self._within)
        # The variance at t is at_zero (1 - t)^2 + between t (1 - t) + at_one t^2.
        batch_zero, batch_one = (self._within * others).sum(axis=1) / m, own / m
        at_zero = batch_zero + (self._within * others**2 / n).sum(axis=1) + self._sampling
        at_one = batch_one + own / n + self._sampling
        between = batch_zero + batch_one + 1 / m + 2 * self._sampling
        squared = stdtrit(self._degrees_of_freedom, (1 + confidence_level) / 2) ** 2
        centre = q if self.solution.centre is None else self.solution.centre
        low, high = share_limits(centre, squared * at_zero, squared * between, squared * at_one)
        return np.minimum(low, q), np.maximum(high, q)

    @property
    def _degrees_of_freedom(self) -> Floats:
        """Satterthwaite's approximation, since each class's variance is itself estimated from its rows."""
        spread = (self.holdout_terms**2 / np.maximum(self._class_rows - 1, 1)).sum(axis=1)
        return np.asarray(np.clip(self.variances**2 / np.maximum(spread, 1e-300), 1, 1e6))


def share_limits(centre: Floats, at_zero: Floats, between: Floats, at_one: Floats) -> tuple[Floats, Floats]:
    """Return the least and the greatest share that meet the inequality of `_lower_limit`."""
    low = _lower_limit(centre, at_zero, between, at_one)
    return low, 1 - _lower_limit(1 - centre, at_one, between, at_zero)


def _lower_limit(centre: Floats, at_zero: Floats, between: Floats, at_one: Floats) -> Floats:
    """The least t >= 0 with (centre - t)^2 <= at_zero (1 - t)^2 + between t (1 - t) + at_one t^2."""
    a = 1 - at_zero + between - at_one
    b = 2 * centre - 2 * at_zero + between
    c = np.maximum(centre**2 - at_zero, 0)
    root = 2 * c / np.maximum(b + np.sqrt(np.maximum(b**2 - 4 * a * c, 0)), 1e-300)
    return np.asarray(np.minimum(root, centre))


def weight_interval(
    holdout: Holdout, prevalence: Floats, low: Floats, high: Floats, confidence_level: float
) -> tuple[Floats, Floats]:
    """Limits for prevalence over source prevalence, combining their two intervals (the MOVER method)."""
    p = holdout.source_prevalence
    if holdout.stated_prevalence is not None:
        return low / p, high / p
    # Wilson's interval for the holdout's shares.
    between, none = ndtri((1 + confidence_level) / 2) ** 2 / holdout.effective_rows, np.zeros(len(p))
    p_low, p_high = share_limits(p, none, between, none)
    product = prevalence * p
    lower, upper = low * (2 * prevalence - low), high * (2 * prevalence - high)
    p_lower, p_upper = p_low * (2 * p - p_low), p_high * (2 * p - p_high)
    least = lower / np.maximum(product + np.sqrt(np.maximum(product**2 - lower * p_upper, 0)), 1e-300)
    most = (product + np.sqrt(np.maximum(product**2 - upper * p_lower, 0))) / p_lower
    return np.minimum(least, prevalence / p), np.maximum(most, prevalence / p)


@dataclass(frozen=True)
class LabelAdvice:
    """`rows` more holdout rows of class `label` would narrow the intervals by the share `narrowing`."""

    label: Label
    rows: int
    narrowing: float

    def __str__(self) -> str:
        return (
            f"{self.rows:,} more labelled rows of class {self.label!r} would narrow the intervals by about "
            f"{self.narrowing:.0%}."
        )


def advise_labels(holdout: Holdout, uncertainty: Uncertainty) -> LabelAdvice | None:
    """The class whose next label is worth most, or None if the holdout is not what limits the estimate."""
    terms, total = uncertainty.holdout_terms.sum(axis=0), uncertainty.variances.sum()
    worth = terms / holdout.class_rows
    best = int(worth.argmax())
    if worth[best] <= 0:
        return None
    # A label's worth falls with the square of its class's size: grow it until another class is as good.
    growth = np.clip(np.sqrt(worth[best] / max(np.sort(worth)[-2], 1e-3 * worth[best])), 2, 4)
    narrowing = 1 - np.sqrt(1 - terms[best] * (1 - 1 / growth) / total)
    if narrowing < _WORTHWHILE:
        return None
    rows = int(np.ceil((growth - 1) * holdout.class_rows[best]))
    return LabelAdvice(holdout.classes[best], rows, float(narrowing))
