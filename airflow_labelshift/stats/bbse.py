"""Black box shift estimation (Lipton, Wang and Smola, 2018), held to the simplex."""

import numpy as np

from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.mixture import (
    Feature,
    HardFeature,
    Observed,
    Solution,
    mixture_noise,
    solve_on_simplex,
)
from airflow_labelshift.stats.summary import BatchSummary


def bbse(holdout: Holdout, summary: BatchSummary) -> Solution:
    """Estimate the mix from the shares of the predicted classes. It needs no probabilities."""
    return _solve(HardFeature(holdout), Observed.exactly(summary.moments.counts / summary.rows), summary)


def bbse_soft(holdout: Holdout, summary: BatchSummary) -> Solution:
    """Estimate the mix from the mean probabilities."""
    scores = holdout.predictions.scores
    assert scores is not None
    return _solve(Feature(holdout, scores.__getitem__), Observed.exactly(summary.moments.mean), summary)


def _solve(feature: Feature | HardFeature, observed: Observed, summary: BatchSummary) -> Solution:
    means = feature.means[0]
    plain = np.linalg.lstsq(means, observed.mean, rcond=None)[0]
    if plain.min() >= 0:
        return Solution(plain / plain.sum(), feature, observed)
    pilot = np.maximum(plain, 0) + 0.01 / len(plain)
    noise = mixture_noise(feature, means, observed, pilot / pilot.sum(), summary.moments.effective_rows)
    return Solution(solve_on_simplex(means, observed.mean, noise), feature, observed)
