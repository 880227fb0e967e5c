"""Maximum likelihood with bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020)."""

from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from airflow_labelshift.stats.arrays import Floats, central_sums, nonnegative_fit
from airflow_labelshift.stats.calibration import fit_calibration, temperature_basis
from airflow_labelshift.stats.efficient import efficient
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.mixture import Solution
from airflow_labelshift.stats.summary import BatchSummary

_MAX_STEPS = 100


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
    """Return the fixed point of Saerens' EM, by Newton steps: EM itself is slow near the boundary."""
    k, weights = len(shares), weights / weights.sum()

    def loss(mix: Floats) -> float:
        # Adding the sum makes the minimum over mix >= 0 fall on the simplex.
        return float(mix.sum() - weights @ np.log(posteriors @ (mix / shares) + 1e-300))

    mix = np.full(k, 1 / k)
    for _ in range(_MAX_STEPS):
        density = posteriors @ (mix / shares)
        gradient = 1 - (weights / density) @ posteriors / shares
        hessian = central_sums(posteriors, np.zeros(k), weights / density**2)[0] / np.outer(shares, shares)
        hessian += np.diag(1e-9 * np.diag(hessian) + 1e-9)
        root = cholesky(hessian)
        goal = nonnegative_fit(root, solve_triangular(root, hessian @ mix - gradient, trans="T"))
        # Stopping short of the boundary keeps every row's density above zero.
        step, before = 0.99 * (goal - mix), loss(mix)
        if -gradient @ step < 1e-13:
            break
        while loss(mix + step) > before and np.abs(step).max() > 1e-14:
            step /= 2
        mix = mix + step
    return np.asarray(mix / mix.sum())
