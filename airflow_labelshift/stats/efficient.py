"""Moment matching on calibrated posteriors, tilted to the mix at which they have the least variance.

The idea is that of ELSA (Tian, Zhang and Zhao, 2023). A poor calibration costs variance but no lasting bias.
"""

import numpy as np

from airflow_labelshift.stats.arrays import FEW_CLASSES, Floats, invert, normalise_rows
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import Uncertainty
from airflow_labelshift.stats.mixture import (
    Controls,
    Feature,
    Observed,
    Solution,
    mixture_noise,
    solve_on_simplex,
)
from airflow_labelshift.stats.summary import BatchSummary

# The best tilt depends on the answer. For a rare class the first pass is too rough to give it.
_PASSES = 3
# With many classes a pass takes seconds. These steps of Saerens' EM then stand in for all but the last.
_EM_STEPS = 10
# Standard errors by which a tilt lies above the estimate: at zero, a class would vanish from the feature.
# The interval's lies near its upper limit, where a lower one would make a rare class's variance vast.
_PILOT_MARGIN, _INTERVAL_MARGIN = 1, 2
# The calibration gets half the weight when it moves the estimate by half of the holdout's standard error.
_TRUST = 0.5**2
_TINY_VARIANCE = 1e-16


def efficient(holdout: Holdout, summary: BatchSummary) -> Solution:
    """Estimate the mix from probabilities, which both the holdout and the batch must have.

    With g the calibrated posterior and r a pilot mix, the feature is `h = norm(g (r / m + r^2 / n) / p)`. The
    first pilot is uniform, and each later one is the last estimate plus its standard error. After three
    passes the mix is solved once more with `_blended_means`, and then `pool_weights` is applied.
    """
    assert holdout.calibration is not None
    assert summary.sample is not None
    batch = holdout.calibration.posteriors(summary.sample.scores)
    k, m = len(holdout.classes), summary.moments.effective_rows
    shares, controls = summary.sample.weights / summary.rows, Controls.of(summary)

    def tilted_mean(tilt: Floats) -> Floats:
        return np.asarray((shares / (batch @ tilt)) @ batch * tilt)

    def tilted(mix: Floats, *, rough: bool = False) -> tuple[Feature, Observed]:
        # Each class counts by the noise that it brings, from the batch and from the holdout.
        tilt = (mix / m + mix**2 / holdout.effective_class_rows) / holdout.shares
        tilt /= tilt.max()
        feature = Feature(holdout, lambda rows: normalise_rows(holdout.posteriors[rows] * tilt))
        mean = tilted_mean(tilt)
        if rough or controls is None:
            return feature, Observed.exactly(mean)
        return feature, controls.improve(mean, normalise_rows(batch[controls.rows] * tilt))

    pilot, passes = np.full(k, 1 / k), _PASSES
    if k > FEW_CLASSES:
        for _ in range(_EM_STEPS):
            pilot = tilted_mean(pilot / holdout.shares)
        pilot, passes = _raised(pilot, _PILOT_MARGIN * np.sqrt((pilot + 1 / m) / m)), 1
    for remaining in reversed(range(passes)):
        feature, observed = tilted(pilot, rough=remaining > 0)
        means = (feature.means[0] + feature.means[1]) / 2
        noise = mixture_noise(feature, means, observed, pilot, m)
        mix = solve_on_simplex(means, observed.mean, noise)
        uncertainty = Uncertainty(Solution(mix, feature, observed), summary)
        errors = np.sqrt(np.maximum(uncertainty.variances, _TINY_VARIANCE))
        pilot = _raised(mix, _PILOT_MARGIN * errors)

    mix = solve_on_simplex(_blended_means(uncertainty), observed.mean, noise)
    mix = pool_weights(mix, errors, holdout.source_prevalence)
    return Solution(mix, *tilted(_raised(mix, _INTERVAL_MARGIN * errors)))


def _blended_means(uncertainty: Uncertainty) -> Floats:
    """Return class means between the empirical and the implied: nearer the implied, the more they agree.

    The implied means are steadier but biased where the calibration is wrong. The holdout's noise shrinks with
    its size and such a bias does not, so a wrong calibration ends up with no weight.
    """
    empirical, implied = uncertainty.solution.feature.means
    moved = invert((empirical + implied) / 2) @ (implied - empirical) @ uncertainty.solution.prevalence
    disagreement = np.mean(moved**2 / np.maximum(uncertainty.holdout_terms.sum(axis=1), _TINY_VARIANCE))
    return np.asarray(empirical + (implied - empirical) / (1 + disagreement / _TRUST))


def _raised(mix: Floats, margins: Floats) -> Floats:
    raised = mix + np.minimum(margins, 1)
    return np.asarray(raised / raised.sum())


def pool_weights(mix: Floats, errors: Floats, source: Floats) -> Floats:
    """Pull together the weights that lie within their standard errors of the median weight.

    In real streams most classes keep their odds to each other, and their common weight is known far better
    than any one of them. The pull fades with distance, so a class that has clearly moved is left alone.
    """
    # Two classes have no majority: this would pull towards "no change", and understate every real shift.
    if len(mix) < 3:
        return mix
    pulls = np.exp(-(((mix - np.median(mix / source) * source) / errors) ** 2) / 2)
    # Where few classes are near the median, they are so by chance.
    pulls *= pulls.mean()
    # The pulled classes keep their joint share. Any of it lost would land on a class that surged.
    common = pulls @ mix / max(float(pulls @ source), 1e-300)
    return np.asarray(mix + pulls * (common * source - mix))
