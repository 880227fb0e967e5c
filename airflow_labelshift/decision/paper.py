"""The recipe of Lipton, Wang and Smola (2018), as published: no memory and no further checks."""

from dataclasses import replace

import numpy as np

from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.changepoint import MAX_EVIDENCE
from airflow_labelshift.decision.choice import Decision, Result, action_for, decide
from airflow_labelshift.decision.diagnosis import Diagnosis, try_estimate
from airflow_labelshift.decision.judge import Margin, Trial
from airflow_labelshift.decision.proposers import candidate_of
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.stats.detect import ShiftTest, compare_moments
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import floored_weights
from airflow_labelshift.stats.summary import BatchSummary


def decide_together(case: Case) -> Result:
    """Decide for all the case's rows as one, by the recipe that its policy names."""
    is_paper = case.policy.is_paper and case.summary.rows >= case.policy.min_rows
    return _by_the_paper(case) if is_paper else decide(case)


def _by_the_paper(case: Case) -> Result:
    holdout, summary, barrier = case.holdout, case.summary, case.history.barrier
    test = compare_moments(holdout.reference, summary.moments, method="ks")
    estimate, evidence = _estimate(holdout, summary, case.policy), 1 / max(test.pvalue, 1 / MAX_EVIDENCE)
    cause = _finding(holdout, estimate, test, case.policy)
    diagnosis = Diagnosis(
        case=case,
        finding=cause,
        holdout=holdout,
        summary=summary,
        estimate=estimate,
        test=test,
        evidence=evidence,
    )
    is_shift = isinstance(cause, causes.PaperShift)
    obstacle = barrier if is_shift and isinstance(barrier, causes.Owned) else None
    mix = estimate.prevalence / estimate.prevalence.sum()
    trial = case.sized(Trial(margin=Margin(), prevalence=mix, covariance=estimate.covariance))
    decision = Decision(
        verdict=cause.verdict,
        action=Action.RETRAIN if is_shift and not obstacle else action_for(cause, case.history),
        cause=cause,
        diagnosis=diagnosis,
        obstacle=obstacle,
        candidate=candidate_of(
            diagnosis, ClassWeights.of(floored_weights(estimate.weights)), trial, "scores"
        ),
    )
    return Result(decision, decision)


def _estimate(holdout: Holdout, summary: BatchSummary, policy: Policy) -> ShiftEstimate:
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


def _finding(holdout: Holdout, estimate: ShiftEstimate, test: ShiftTest, policy: Policy) -> causes.Cause:
    if holdout.sigma_min <= policy.delta:
        return causes.PaperSingular(*holdout.hard().confused_classes, holdout.sigma_min)
    if test.pvalue >= policy.alpha:
        return causes.PaperStable()
    now, before = estimate.prevalence, estimate.source_prevalence
    at = holdout.measurement.positive if len(now) == 2 else int(np.abs(now - before).argmax())
    return causes.PaperShift(holdout.classes[at], float(before[at]), float(now[at]))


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
