"""Moment matching on calibrated posteriors, tilted to the mix at which they have the least variance.

The idea is that of ELSA (Tian, Zhang and Zhao, 2023). A poor calibration costs variance but no lasting bias.
"""

import numpy as np

from airflow_labelshift.stats.arrays import Floats, normalise_rows
from airflow_labelshift.stats.estimators.shrinkage import pool_weights, steady_rare_classes
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import Uncertainty
from airflow_labelshift.stats.mixture import (
    Feature,
    Solution,
    invert,
    mixture_noise,
    solve_on_simplex,
)
from airflow_labelshift.stats.observed import Observed, observe
from airflow_labelshift.stats.summary import BatchSummary

_PILOT_PASSES = 2
# The calibration gets half the say when it moves the estimate by this share of the holdout's variance.
_TRUST = 0.25
_TINY_VARIANCE = 1e-16


def efficient(holdout: Holdout, summary: BatchSummary) -> Solution:
    assert holdout.calibration is not None
    assert summary.sample is not None
    batch = holdout.calibration.posteriors(summary.sample.scores)
    k, m = len(holdout.classes), summary.moments.effective_rows

    def tilted(mix: Floats, *, rough: bool = False) -> tuple[Feature, Observed]:
        tilt = (mix / m + mix**2 / holdout.effective_class_rows) / holdout.shares
        tilt /= tilt.max()
        feature = Feature(holdout, lambda rows: normalise_rows(holdout.posteriors[rows] * tilt))
        return feature, observe(summary, lambda rows: normalise_rows(batch[rows] * tilt), rough=rough)

    pilot = np.full(k, 1 / k)
    for remaining in range(_PILOT_PASSES, -1, -1):
        feature, observed = tilted(pilot, rough=remaining > 0)
        means = (feature.means[0] + feature.means[1]) / 2
        noise = mixture_noise(feature, means, observed, pilot, m)
        mix = solve_on_simplex(means, observed.mean, noise)
        uncertainty = Uncertainty(Solution(mix, feature, observed), summary)
        pilot = _raised(mix, 0.3 * np.sqrt(uncertainty.variances))

    means = _blend(feature, mix, uncertainty.holdout_terms.sum(axis=1))
    mix = solve_on_simplex(means, observed.mean, noise)
    # A tilt above the estimate keeps the feature sensitive to classes that were estimated at zero.
    for_intervals = tilted(_raised(mix, 2 * np.sqrt(uncertainty.variances)))
    inverse, source = invert(means), holdout.source_prevalence
    mix = pool_weights(mix, np.maximum(((inverse @ noise) * inverse).sum(axis=1), _TINY_VARIANCE), source)
    mix = steady_rare_classes(mix, np.maximum(uncertainty.variances, _TINY_VARIANCE), source)
    return Solution(mix, *for_intervals)


def _blend(feature: Feature, mix: Floats, holdout_variances: Floats) -> Floats:
    """Class means that lean on the calibration only as far as the labelled rows bear it out.

    The implied means are steadier but biased where the calibration is wrong. The holdout's noise shrinks with
    its size and such a bias does not, so a wrong calibration ends up with no say.
    """
    empirical, implied = feature.means
    moved = invert((empirical + implied) / 2) @ (implied - empirical) @ mix
    disagreement = np.mean(moved**2 / np.maximum(holdout_variances, _TINY_VARIANCE))
    return np.asarray(empirical + (implied - empirical) / (1 + disagreement / _TRUST))


def _raised(mix: Floats, margins: Floats) -> Floats:
    raised = mix + np.clip(margins, 1e-9, 1)
    return np.asarray(raised / raised.sum())
