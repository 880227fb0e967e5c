"""The recipe of Lipton, Wang and Smola (2018), as published: no memory and no further checks."""

from dataclasses import replace

import numpy as np

from airflow_labelshift.gate import reasons
from airflow_labelshift.gate.findings import try_estimate
from airflow_labelshift.gate.rules import Ruling
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.detect import ShiftTest
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import BatchSummary


def paper_estimate(holdout: Holdout, summary: BatchSummary, policy: Policy) -> ShiftEstimate:
    """Hard BBSE. Clipped weights are not rescaled, so the shares can then sum to more than 1."""
    source = holdout.source_prevalence
    estimate = try_estimate(holdout, summary, policy) if holdout.sigma_min > policy.delta else None
    if estimate is None:
        return _no_change(holdout)
    weights = np.maximum(np.linalg.solve(holdout.joint, summary.moments.counts / summary.rows), 0)
    return replace(
        estimate,
        weights=weights,
        weights_low=np.minimum(estimate.weights_low, weights),
        weights_high=np.maximum(estimate.weights_high, weights),
        prevalence=weights * source,
        prevalence_low=np.minimum(estimate.prevalence_low, weights * source),
        prevalence_high=np.maximum(estimate.prevalence_high, weights * source),
    )


def paper_rule(holdout: Holdout, estimate: ShiftEstimate, test: ShiftTest, policy: Policy) -> Ruling:
    if holdout.sigma_min <= policy.delta:
        first, second = holdout.hard().confused_classes
        reason = (
            f"The confusion matrix's sigma_min is {holdout.sigma_min:.2g}, at most delta ({policy.delta:g}), "
            f"so the weights are 1. Check whether class {first!r} or {second!r} is rare, never predicted or "
            "confused with the other."
        )
        return Ruling(Verdict.INCONCLUSIVE, Action.INVESTIGATE, reason)
    figures = f"Kolmogorov-Smirnov {reasons.pvalue(test.pvalue)}, alpha {policy.alpha:g}"
    if test.pvalue >= policy.alpha:
        reason = f"The predictions do not differ from the holdout's ({figures}). The serving model stays."
        return Ruling(Verdict.STABLE, Action.KEEP, reason)
    moves = np.abs(estimate.prevalence - estimate.source_prevalence)
    index = holdout.positive if len(moves) == 2 else int(moves.argmax())
    before, now = (reasons.percent(mix[index]) for mix in (estimate.source_prevalence, estimate.prevalence))
    reason = (
        f"The predictions differ from the holdout's ({figures}), and class {holdout.classes[index]!r} "
        f"moved from {before} to {now}. The published recipe retrains on every rejection."
    )
    return Ruling(Verdict.LABEL_SHIFT, Action.RETRAIN, reason)


def _no_change(holdout: Holdout) -> ShiftEstimate:
    """Weights of 1, with intervals that claim nothing."""
    source, k = holdout.source_prevalence, len(holdout.classes)
    return ShiftEstimate(
        classes=holdout.classes,
        source_prevalence=source.copy(),
        joint=holdout.joint.copy(),
        sigma_min=holdout.sigma_min,
        prevalence=source.copy(),
        prevalence_low=np.zeros(k),
        prevalence_high=np.ones(k),
        weights=np.ones(k),
        weights_low=np.zeros(k),
        weights_high=1 / source,
        method="bbse",
        covariance=np.diag(source) - np.outer(source, source),
        separation=holdout.hard().separation,
    )
