"""Maximum likelihood with bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020)."""

from dataclasses import replace

import numpy as np
import scipy

from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.calibration import fit_calibration, temperature_basis
from airflow_labelshift.stats.efficient import efficient
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.mixture import Solution
from airflow_labelshift.stats.summary import BatchSummary


def mlls(holdout: Holdout, summary: BatchSummary) -> Solution:
    """Estimate the mix from probabilities. The intervals are `efficient`'s, which doubt the calibration."""
    scores, sample = holdout.predictions.scores, summary.sample
    assert scores is not None
    assert sample is not None
    calibration = fit_calibration(scores, holdout.labels, basis=temperature_basis, penalty=1e-2)
    mix = _maximise_likelihood(calibration.posteriors(sample.scores), holdout.shares, sample.weights)
    unbiased = efficient(holdout, summary)
    return replace(unbiased, prevalence=mix, centre=unbiased.prevalence)


def _maximise_likelihood(posteriors: Floats, shares: Floats, weights: Floats) -> Floats:
    """Return the fixed point of Saerens' EM, by L-BFGS-B: EM itself is slow near the boundary."""
    k, weights, ratios = len(shares), weights / weights.sum(), posteriors / shares

    def loss(mix: Floats) -> tuple[float, Floats]:
        density = ratios @ mix
        # Adding the sum makes the minimum over mix >= 0 fall on the simplex.
        return mix.sum() - weights @ np.log(density), 1 - (weights / density) @ ratios

    # Stopping short of the boundary keeps every row's density above zero.
    bounds, options = [(1e-12, None)] * k, {"ftol": 1e-15, "gtol": 1e-9}
    mix = scipy.optimize.minimize(
        loss, np.full(k, 1 / k), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    return np.asarray(mix / mix.sum())
