"""Everything that is measured of a batch before anything is decided."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from airflow_labelshift.errors import InseparableClassesError
from airflow_labelshift.gate.evidence import MAX_EVIDENCE, schedule_evidence
from airflow_labelshift.gate.forecast import Forecast, tuned_mix
from airflow_labelshift.gate.memory import Memory
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.detect import ShiftTest, compare_moments
from airflow_labelshift.stats.estimate import (
    Pools,
    ShiftEstimate,
    estimate_from_summary,
    estimate_in_pools,
    find_pools,
)
from airflow_labelshift.stats.fit import MixtureFit, fit_mixture, misfit_size
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import weight_interval
from airflow_labelshift.stats.summary import BatchSummary, Moments

# A misfit that is this unlikely bars a correction, and delays one true shift in a hundred.
_POOR_FIT = 0.01
# The share of `alpha` that the fit may spend on alarms where the mean score has not moved.
_FIT_SHARE_OF_ALPHA = 0.1
# Probabilities that are off by this share of the log-loss matter to whoever acts on them.
LARGE_MISFIT = 0.05
# More rows than this in a class that the model never predicted on the holdout are news, and not strays.
_MOST_UNHEARD = 0.01


@dataclass(frozen=True, eq=False)
class Fitting:
    """How well a class mix explains the scores. `misfit` is the size of a sure and material one."""

    fit: MixtureFit
    misfit: float | None

    @classmethod
    def of(cls, holdout: Holdout, summary: BatchSummary) -> "Fitting":
        fit = fit_mixture(holdout, summary)
        is_poor = fit.is_material and fit.pvalue < _POOR_FIT
        return cls(fit, misfit_size(holdout, summary, fit) if is_poor else None)

    @property
    def widening(self) -> float:
        return float(np.sqrt(max(self.fit.dispersion, 1))) if self.fit.pvalue < _POOR_FIT else 1.0

    def is_broken(self, policy: Policy, *, has_moved: bool) -> bool:
        """As an alarm of its own, the fit must keep to the schedule's budget."""
        is_sure = has_moved or self.fit.pvalue < _FIT_SHARE_OF_ALPHA * policy.alpha / policy.horizon
        return is_sure and self.misfit is not None and self.misfit >= LARGE_MISFIT


@dataclass(frozen=True, eq=False)
class Findings:
    """The figures of a batch that is large enough, under a model that separates the classes."""

    holdout: Holdout
    policy: Policy
    memory: Memory
    reference: Moments
    summary: BatchSummary
    estimate: ShiftEstimate
    test: ShiftTest
    evidence: float
    fitting: Fitting

    @property
    def has_moved(self) -> bool:
        return self.evidence >= 1 / self.policy.alpha

    @property
    def is_broken(self) -> bool:
        return self.fitting.is_broken(self.policy, has_moved=self.has_moved)

    @property
    def is_anchored(self) -> bool:
        return self.memory.serving is not None and self.reference is self.memory.serving.moments

    @property
    def serving_mix(self) -> Floats:
        return serving_mix(self.holdout, self.memory)

    @property
    def tuned_mix(self) -> Floats:
        return tuned_mix(
            self.estimate.prevalence, self.estimate.prevalence_high, self.holdout.source_prevalence
        )

    @property
    def forecast(self) -> Forecast:
        return Forecast(self.holdout, self.policy, self.estimate.prevalence, self.estimate.covariance)


def serving_mix(holdout: Holdout, memory: Memory) -> Floats:
    return holdout.source_prevalence if memory.serving is None else memory.serving.prevalence


def choose_reference(
    holdout: Holdout, memory: Memory, batch: Moments, estimate: ShiftEstimate | None, policy: Policy
) -> Moments:
    """What the batch is tested against: the serving correction's anchor, or the holdout at the serving mix.

    Batches like the anchor vouch for the correction only by the holdout that it was made with. Where another
    holdout shows the correction to be clearly off, it is that holdout which counts. It cannot show that of
    a correction that labels taught, whose mix never was the one that the scores give.
    """
    anchor = memory.serving
    if anchor is None:
        return holdout.reference
    is_trusted = anchor.moments.has_scores == batch.has_scores
    if is_trusted and estimate and anchor.basis == "scores" and anchor.holdout != holdout.checksum:
        forecast = Forecast(holdout, policy, estimate.prevalence, estimate.covariance)
        mix = tuned_mix(estimate.prevalence, estimate.prevalence_high, holdout.source_prevalence)
        is_trusted = not forecast.own_gain(mix, over=anchor.prevalence).is_clear(policy.min_gain)
    return anchor.moments if is_trusted else replace(holdout, stated_prevalence=anchor.prevalence).reference


def try_estimate(holdout: Holdout, summary: BatchSummary, policy: Policy) -> ShiftEstimate | None:
    if not summary.rows:
        return None
    options: dict[str, Any] = {"method": policy.estimator, "confidence_level": policy.confidence_level}
    try:
        if not policy.is_paper and (pools := _pools(holdout, summary.moments, policy)):
            return estimate_in_pools(holdout, pools, summary, **options)
        return estimate_from_summary(holdout, summary, **options)
    except InseparableClassesError:
        return None


def as_estimated(holdout: Holdout, batch: Moments, policy: Policy) -> Holdout:
    """The holdout as the estimator sees it: with or without its probabilities."""
    return holdout if batch.has_scores and policy.estimator != "bbse" else holdout.hard()


def predicts_anew(holdout: Holdout, batch: Moments) -> bool:
    return bool(batch.counts[holdout.counts.sum(axis=1) == 0].sum() > _MOST_UNHEARD * batch.rows)


def _pools(holdout: Holdout, batch: Moments, policy: Policy) -> Pools | None:
    used, least = as_estimated(holdout, batch, policy), policy.min_separation
    if used.separation >= least:
        return None
    # To pool a class that the model has only now begun to predict would hide that it has.
    if used.predictions.scores is None and predicts_anew(used, batch):
        return None
    return used.derived(("pools", least), lambda: find_pools(used, min_separation=least))


def examine(
    holdout: Holdout,
    summary: BatchSummary,
    estimate: ShiftEstimate,
    *,
    policy: Policy,
    memory: Memory,
    evidence: float | None,
) -> Findings:
    chosen = choose_reference(holdout, memory, summary.moments, estimate, policy)
    reference, batch = chosen, summary.moments
    test = compare_moments(reference, batch)
    if evidence is None and policy.horizon == 1:
        evidence = 1 / max(test.pvalue, 1 / MAX_EVIDENCE)
    elif evidence is None:
        if not (reference.has_scores and batch.has_scores):
            reference, batch = reference.hard(), batch.hard()
        jumps = _jumps(holdout if batch.has_scores else holdout.hard(), serving_mix(holdout, memory))
        evidence = schedule_evidence(reference, memory.history, batch, jumps=jumps, policy=policy)
    fitting = Fitting.of(holdout, summary)
    estimate = _widen(estimate, holdout, fitting.widening)
    return Findings(holdout, policy, memory, chosen, summary, estimate, test, evidence, fitting)


def _jumps(holdout: Holdout, mix: Floats) -> Floats:
    """Each score's third central moment over its variance, in a batch of the given mix."""
    weights, scores = holdout.row_weights(mix), holdout.predictions.scores
    if scores is None:
        return np.asarray(1 - 2 * np.bincount(holdout.predictions.predicted, weights, len(mix)))
    centred = scores - weights @ scores
    third = np.einsum("i,ij,ij,ij->j", weights, centred, centred, centred)
    return np.asarray(third / np.maximum(np.einsum("i,ij,ij->j", weights, centred, centred), 1e-20))


def _widen(estimate: ShiftEstimate, holdout: Holdout, factor: float) -> ShiftEstimate:
    if factor == 1:
        return estimate
    # On both sides alike: under a poor fit the estimate often lies at one end of its interval.
    margin = (factor - 1) * (estimate.prevalence_high - estimate.prevalence_low) / 2
    low, high = (
        np.maximum(estimate.prevalence_low - margin, 0),
        np.minimum(estimate.prevalence_high + margin, 1),
    )
    weights_low, weights_high = weight_interval(
        holdout, estimate.prevalence, low, high, estimate.confidence_level
    )
    return replace(
        estimate,
        prevalence_low=low,
        prevalence_high=high,
        weights_low=weights_low,
        weights_high=weights_high,
        covariance=estimate.covariance * factor**2,
    )
