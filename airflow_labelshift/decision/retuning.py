"""The cut-off with the least loss on labelled rows, as class weights. It is for two classes.

Weights that calibrate all the scores may not calibrate those near the cut-off, and only those decide.
"""

import numpy as np
import scipy

from airflow_labelshift.correction.transforms import ClassWeights, Transform
from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.judge import EvalSet, Margin, Trial, decision_rule, forecast, on_holdout
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.losses import Loss

# The logarithms of the factors on the odds that are tried: from a hundredth to a hundred, in steps of 5%.
# That is as far as the weights of a built model go.
_STEP = 0.05
_MOVES = _STEP * np.arange(-92, 93)
# The loss is averaged over cut-offs this far apart in log odds, so that no single row sets the best one.
_SMOOTHING = 0.2


def best_cut_off(case: Case, labelled: EvalSet | None = None, *, of_holdout: float = 1.0) -> Transform:
    """Return the weights that move the base's cut-off to where the loss is least.

    That is on the `labelled` rows together with the holdout, which counts for `of_holdout` times as much.
    """
    holdout, policy = case.holdout, case.policy
    saved = of_holdout * holdout.derived(("savings", policy), lambda: _savings(_at_source(case), policy))
    saved = saved + _savings(labelled, policy) if labelled else saved
    # Of equal cut-offs, the nearest to the user's.
    move = _MOVES[np.argmax(saved - 1e-9 * np.abs(_MOVES) * np.ptp(saved))]
    weights = np.exp(move * (np.arange(2) == holdout.measurement.positive))
    return ClassWeights.of(weights).normalised(holdout.source_prevalence)


def may_retune(case: Case) -> bool:
    """Tell whether the user's cut-off was chosen for the policy's costs: none surely beats it on the holdout.

    Any other is a choice with reasons of its own, and moves only with the class mix.
    """
    holdout, policy = case.holdout, case.policy
    if policy.costs is None or len(holdout.classes) > 2 or holdout.predictions.scores is None:
        return False
    return Rule.RETUNING.is_on and not holdout.derived(
        ("has better cut-off", policy),
        lambda: forecast(best_cut_off(case), case.base, _at_source(case), policy).wins,
    )


def _at_source(case: Case) -> EvalSet:
    trial = Trial(margin=Margin(case.policy.min_gain), prevalence=case.holdout.source_prevalence)
    return on_holdout(case.holdout, trial)


def _savings(rows: EvalSet, policy: Policy) -> Floats:
    """Return the mean loss that each of the moves saves against flagging nothing."""
    rule, model = decision_rule(rows.holdout), rows.as_acted_on(rows.predictions)
    saved = rows.weights * Loss.of(policy, 2).saved_by_flagging(model, rows.labels, rule.positive)
    cut, scores = 0.5 if rule.threshold is None else rule.threshold, rows.holdout.scores_of(model)
    needed = _log_odds(cut) - _log_odds(scores[:, rule.positive])
    steps = np.bincount(np.searchsorted(_MOVES, needed), saved, len(_MOVES) + 1)
    return np.asarray(
        scipy.ndimage.gaussian_filter1d(np.cumsum(steps)[:-1], _SMOOTHING / _STEP, mode="nearest")
    )


def _log_odds(chances: Floats | float) -> Floats:
    return np.asarray(scipy.special.logit(np.clip(chances, 1e-12, 1 - 1e-12)))
