"""Moment matching on calibrated posteriors, tilted to the mix at which they have the least variance.

The idea is that of ELSA (Tian, Zhang and Zhao, 2023). A poor calibration costs variance but no bias.
"""

import numpy as np

from airflow_labelshift.stats.arrays import Floats, normalise_rows
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import Uncertainty
from airflow_labelshift.stats.mixture import Feature, Observed, Solution, fit_mixture, observe
from airflow_labelshift.stats.summary import BatchSummary


def efficient(holdout: Holdout, summary: BatchSummary) -> Solution:
    assert holdout.calibration is not None
    assert summary.sample is not None
    batch = holdout.calibration.posteriors(summary.sample.scores)
    k, m = len(holdout.classes), summary.moments.effective_rows

    def tilted(mix: Floats) -> tuple[Feature, Observed]:
        tilt = (mix / m + mix**2 / holdout.effective_class_rows) / holdout.shares
        tilt /= tilt.max()
        feature = Feature(holdout, lambda rows: normalise_rows(holdout.posteriors[rows] * tilt))
        return feature, observe(summary, lambda rows: normalise_rows(batch[rows] * tilt))

    pilot = np.full(k, 1 / k)
    for _ in range(2):
        feature, observed = tilted(pilot)
        mix = fit_mixture(feature, feature.means[0], observed, pilot, m)
        errors = np.sqrt(Uncertainty(Solution(mix, feature, observed), summary).variances)
        pilot = _raised(mix, 0.3 * errors)
    return Solution(mix, *tilted(_raised(mix, 2 * errors)))


def _raised(mix: Floats, margins: Floats) -> Floats:
    raised = mix + np.clip(margins, 1e-9, 1)
    return np.asarray(raised / raised.sum())
