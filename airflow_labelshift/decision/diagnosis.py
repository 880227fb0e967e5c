"""What a batch's scores show before anything is proposed: what moved, and whether a class mix explains it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.changepoint import MAX_EVIDENCE, schedule_evidence
from airflow_labelshift.decision.columns import ColumnChange, changed_columns
from airflow_labelshift.decision.judge import Margin, Trial, forecast, on_holdout, tuned_mix
from airflow_labelshift.decision.labels import LabelHistory
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.errors import InseparableClassesError
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.covariate import Downside, measure_downside
from airflow_labelshift.stats.detect import ShiftTest, compare_moments
from airflow_labelshift.stats.estimate import (
    Pools,
    ShiftEstimate,
    estimate_from_summary,
    estimate_in_pools,
    find_pools,
)
from airflow_labelshift.stats.fit import MixtureFit, fit_mixture, lack_of_fit
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import weight_interval
from airflow_labelshift.stats.summary import BatchSummary, Moments

# A lack of fit that is this unlikely bars a correction, and delays one true shift in a hundred.
_POOR_FIT = 0.01
# The share of `alpha` that the fit may spend on alarms where the mean score has not moved.
_FIT_SHARE_OF_ALPHA = 0.1
# Probabilities that are off by this share of the log-loss matter to whoever acts on them.
_LARGE_LACK_OF_FIT = 0.05
# More rows than this in a class that the model never predicted on the holdout are news, and not strays.
_MOST_UNHEARD = 0.01
# Where pools hide moves of this share of the rows, a quiet batch is not called stable.
_MOST_HIDDEN = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagnosis:
    """What the scores of a case show. A figure that cannot be computed is None.

    Attributes
    ----------
    finding
        Why the scores call for no correction, or None if the class mix has moved.
    holdout, summary
        The case's, with their scores rounded alike.
    test, is_against_reference
        This batch alone against the holdout, or against the reference batch of the serving correction.
    evidence
        That the scores have moved, over the whole schedule. None if this batch cannot count towards it.
    lack_of_fit
        Where no class mix fits: the probabilities' distance from the best mix's, as a share of the log-loss.
    widening
        The factor by which a poor fit has widened the intervals of `estimate`.
    """

    case: Case
    finding: causes.Cause | None
    holdout: Holdout
    summary: BatchSummary
    estimate: ShiftEstimate | None = None
    test: ShiftTest | None = None
    is_against_reference: bool = False
    evidence: float | None = None
    fit: MixtureFit | None = None
    lack_of_fit: float | None = None
    widening: float = 1.0
    columns: tuple[ColumnChange, ...] | None = None

    @property
    def tells_the_mix(self) -> bool:
        return self.evidence is not None and not isinstance(self.finding, causes.OtherShift)

    @cached_property
    def labels(self) -> LabelHistory:
        is_used = self.summary.rows and not self.case.policy.is_paper
        return LabelHistory.of(self.case) if is_used else LabelHistory(self.case, ())

    @cached_property
    def downside(self) -> Downside:
        """What a correction for the estimate would cost under covariate shift."""
        assert self.estimate is not None
        return measure_downside(
            self.holdout,
            self.summary,
            estimate=self.estimate.prevalence,
            serving=serving_mix(self.case),
            candidate=_tuned_to(self.estimate),
            alpha=1 - self.case.policy.confidence_level,
        )


def diagnose(case: Case) -> Diagnosis:
    # Scores that were logged with few decimals are comparable only with others that were.
    summary, policy = case.summary.rounded(case.holdout.decimals), case.policy
    holdout = case.holdout.rounded(summary.decimals if Rule.ROUNDED_ALIKE.is_on else None)
    estimate, batch = try_estimate(holdout, summary, policy), summary.moments
    is_large = batch.effective_rows >= policy.min_rows
    can_tell = is_large and estimate is not None and estimate.separation >= policy.min_separation
    reference = _reference(case, holdout, estimate if can_tell else None)
    test = compare_moments(reference, batch) if batch.rows else None
    evidence = _evidence(case, holdout, reference, batch, test) if can_tell and test else None
    has_moved = evidence is not None and evidence >= 1 / policy.alpha
    # A model that cannot measure the mix can still show a fault.
    has_scores = holdout.predictions.scores is not None and batch.has_scores
    fit = fit_mixture(holdout, summary) if can_tell or (is_large and has_scores) else None
    is_poor = fit is not None and (fit.pvalue < _POOR_FIT or not Rule.SURE_LACK_OF_FIT.is_on)
    size = lack_of_fit(holdout, summary, fit) if fit and is_poor and fit.is_material else None
    widening = np.sqrt(max(fit.dispersion, 1)) if fit and is_poor and can_tell and Rule.WIDENING.is_on else 1

    finding: causes.Cause | None
    if not is_large:
        finding = causes.TooFewRows()
    elif fit and size is not None and _is_broken(fit, size, policy, has_moved=has_moved):
        finding = causes.OtherShift()
    elif estimate is None or not can_tell:
        finding = _weakness(holdout, batch, policy)
    else:
        finding = (
            None if has_moved else causes.HiddenInPools() if _pools_hide_a_move(estimate) else causes.Stable()
        )
    return Diagnosis(
        case=case,
        finding=finding,
        holdout=holdout,
        summary=summary,
        estimate=estimate and _widened(estimate, holdout, widening),
        test=test,
        is_against_reference=case.history.serving is not None
        and reference is case.history.serving.reference.moments,
        evidence=evidence,
        fit=fit,
        lack_of_fit=size,
        widening=float(widening),
        columns=changed_columns(holdout, summary, estimate.prevalence if estimate else None)
        if is_large
        else None,
    )


def serving_mix(case: Case) -> Floats:
    """Return the class mix that the serving model is tuned to."""
    holdout, serving = case.holdout, case.history.serving
    return holdout.mix_of(np.array(serving.transform.weights)) if serving else holdout.source_prevalence


def correction_for(estimate: ShiftEstimate, case: Case) -> tuple[ClassWeights, Trial]:
    """Return the class weights that an estimate calls for, and the trial that they must win."""
    mix = _tuned_to(estimate)
    trial = Trial(
        margin=Margin(case.policy.min_gain),
        prevalence=estimate.prevalence,
        covariance=estimate.covariance,
        tuned_to=mix,
    )
    return ClassWeights.of(mix / estimate.source_prevalence), case.sized(trial)


def try_estimate(holdout: Holdout, summary: BatchSummary, policy: Policy) -> ShiftEstimate | None:
    """Return the batch's mix if it is label shift, or None if it has no rows or the model cannot tell."""
    if not summary.rows:
        return None
    options: dict[str, Any] = {"method": policy.estimator, "confidence_level": policy.confidence_level}
    try:
        if not policy.is_paper and (pools := _pools(holdout, summary.moments, policy)):
            return estimate_in_pools(holdout, pools, summary, **options)
        return estimate_from_summary(holdout, summary, **options)
    except InseparableClassesError:
        return None


def _tuned_to(estimate: ShiftEstimate) -> Floats:
    return tuned_mix(estimate.prevalence, estimate.prevalence_high, estimate.source_prevalence)


def _reference(case: Case, holdout: Holdout, estimate: ShiftEstimate | None) -> Moments:
    """Return what the batch is tested against: the correction's own batch, or the holdout at the serving mix.

    Batches like that one vouch for the correction only by the holdout that it was made with. Where another
    holdout shows the correction to be clearly off, it is that holdout which counts. It cannot show that of
    a correction that labels taught, whose mix never was the one that the scores give.
    """
    if case.history.serving is None:
        return holdout.reference
    batch = case.history.serving.reference
    is_trusted = batch.moments.has_scores == case.summary.moments.has_scores
    if is_trusted and estimate and batch.basis == "scores" and batch.holdout != holdout.checksum:
        weights, trial = correction_for(estimate, case)
        is_trusted = not forecast(weights, case.serving, on_holdout(case.holdout, trial), case.policy).wins
    return batch.moments if is_trusted else replace(holdout, stated_prevalence=serving_mix(case)).reference


def _evidence(case: Case, holdout: Holdout, reference: Moments, batch: Moments, test: ShiftTest) -> float:
    if case.has_moved is not None:
        return MAX_EVIDENCE * case.has_moved
    if case.policy.horizon == 1:
        return 1 / max(test.pvalue, 1 / MAX_EVIDENCE)
    if not (reference.has_scores and batch.has_scores):
        holdout, reference, batch = holdout.hard(), reference.hard(), batch.hard()
    jumps = _jumps(holdout, serving_mix(case))
    return schedule_evidence(reference, case.history.since_move, batch, jumps=jumps, policy=case.policy)


def _jumps(holdout: Holdout, mix: Floats) -> Floats:
    """Return each score's third central moment over its variance, in a batch of the given mix."""
    weights, scores = holdout.row_weights(mix), holdout.predictions.scores
    if scores is None:
        return np.asarray(1 - 2 * np.bincount(holdout.predictions.predicted, weights, len(mix)))
    centred = scores - weights @ scores
    third = np.einsum("i,ij,ij,ij->j", weights, centred, centred, centred)
    return np.asarray(third / np.maximum(np.einsum("i,ij,ij->j", weights, centred, centred), 1e-20))


def _is_broken(fit: MixtureFit, size: float, policy: Policy, *, has_moved: bool) -> bool:
    """As an alarm of its own, the fit must keep to the schedule's budget."""
    is_sure = has_moved or fit.pvalue < _FIT_SHARE_OF_ALPHA * policy.alpha / policy.horizon
    is_large = size >= _LARGE_LACK_OF_FIT or not Rule.LARGE_LACK_OF_FIT.is_on
    return is_large and (is_sure or not Rule.FIT_WITHIN_ALPHA.is_on)


def _as_estimated(holdout: Holdout, batch: Moments, policy: Policy) -> Holdout:
    """Return the holdout as the estimator sees it: with or without its probabilities."""
    return holdout if batch.has_scores and policy.estimator != "bbse" else holdout.hard()


def _predicts_anew(holdout: Holdout, batch: Moments) -> bool:
    return bool(batch.counts[holdout.counts.sum(axis=1) == 0].sum() > _MOST_UNHEARD * batch.rows)


def _pools(holdout: Holdout, batch: Moments, policy: Policy) -> Pools | None:
    used, least = _as_estimated(holdout, batch, policy), policy.min_separation
    if used.separation >= least or not Rule.POOLS.is_on:
        return None
    return used.derived(("pools", least), lambda: find_pools(used, min_separation=least))


def _pools_hide_a_move(estimate: ShiftEstimate) -> bool:
    """Tell whether many of the source's rows are in a pool, and not of its largest class."""
    shares = dict(zip(estimate.classes, estimate.source_prevalence, strict=True))
    hidden = sum(sum(sorted(shares[label] for label in pool)[:-1]) for pool in estimate.pooled)
    return hidden > _MOST_HIDDEN and Rule.POOLS_HIDE_A_MOVE.is_on


def _weakness(holdout: Holdout, batch: Moments, policy: Policy) -> causes.Weakness:
    holdout = _as_estimated(holdout, batch, policy)
    if (unseen := holdout.never_predicted) and (holdout.predictions.scores is None or not holdout.separation):
        in_batch = tuple(label for label in unseen if batch.counts[holdout.classes.index(label)])
        return (causes.NewlyPredicted if _predicts_anew(holdout, batch) else causes.NeverPredicted)(
            unseen, in_batch
        )
    return causes.Inseparable(*holdout.confused_classes, holdout.separation)


def _widened(estimate: ShiftEstimate, holdout: Holdout, factor: float) -> ShiftEstimate:
    if factor == 1:
        return estimate
    # On both sides alike: under a poor fit the estimate often lies at one end of its interval.
    margin = (factor - 1) * (estimate.prevalence_high - estimate.prevalence_low) / 2
    limits = estimate.prevalence_low - margin, estimate.prevalence_high + margin
    return replace(
        with_limits(estimate, holdout, estimate.prevalence, *limits),
        covariance=estimate.covariance * factor**2,
    )


def with_limits(
    estimate: ShiftEstimate, holdout: Holdout, mix: Floats, low: Floats, high: Floats
) -> ShiftEstimate:
    """Return `estimate` with another mix and interval, and the weights that follow from them."""
    low, high = np.maximum(low, 0), np.minimum(high, 1)
    weights_low, weights_high = weight_interval(holdout, mix, low, high, estimate.confidence_level)
    return replace(
        estimate,
        prevalence=mix,
        prevalence_low=low,
        prevalence_high=high,
        weights=mix / holdout.source_prevalence,
        weights_low=weights_low,
        weights_high=weights_high,
    )
