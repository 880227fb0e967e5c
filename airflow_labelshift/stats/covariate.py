"""Covariate shift: the population moved, and the model is as right about each row as it was.

No test of the scores can rule that out, since the scores of any mix are also those of some population. What
can be done is to weigh its commonest form against label shift, and to say what is at stake.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.calibration import fit_factors
from airflow_labelshift.stats.fit import MixtureFit
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, reweight_scores
from airflow_labelshift.stats.shares import Forecast
from airflow_labelshift.stats.summary import BatchSummary
from airflow_labelshift.stats.tables import counted_rows


def lead_over_covariate_shift(holdout: Holdout, summary: BatchSummary, fit: MixtureFit) -> float | None:
    """Return how much better the mixture fits the cells than the holdout with one bias on all its log odds.

    The figure is a difference of Pearson's statistics, about twice the log of their likelihood ratio. It is
    None without probabilities, when nothing can tell the two apart.
    """
    if holdout.predictions.scores is None or summary.sample is None:
        return None
    scores = np.maximum(holdout.predictions.scores, SMALLEST_PROBABILITY)
    weights, mean = holdout.row_weights(holdout.source_prevalence), summary.moments.mean
    biased = reweight_scores(scores, fit_factors(scores, weights, mean / mean.sum(), rows=holdout.rows))
    table = np.bincount(fit.cells.locate(biased, biased.argmax(axis=1)), weights, len(fit.cells))
    known = float(holdout.effective_class_rows.sum())
    rows = counted_rows(summary.moments.effective_rows, holdout.effective_class_rows)

    # One yardstick for both. The fit's own would excuse a mixture for leaning on a class of few rows.
    def pearson(expected: Floats) -> float:
        variances = expected / rows + fit.observed / known
        return float(((fit.observed - expected) ** 2 / np.maximum(variances, 1e-300)).sum())

    return pearson(table.astype(float)) - pearson(fit.fitted)


@dataclass(frozen=True, eq=False)
class Downside:
    """What a correction would do if the population moved, and not the mix.

    It would add `share` to the serving model's log-loss, and the batch's mix would be `prevalence`. About
    `labels` labels of the batch would tell that mix from the estimate.
    """

    share: float
    prevalence: Floats
    labels: int


def measure_downside(
    holdout: Holdout,
    summary: BatchSummary,
    *,
    estimate: Floats,
    serving: Floats,
    candidate: Floats,
    alpha: float,
) -> Downside:
    """`serving` and `candidate` are the mixes that the two models are tuned to."""
    if holdout.calibration is None or summary.sample is None:
        posteriors, weights = holdout.posteriors_of_predictions, summary.moments.counts / summary.rows
    else:
        posteriors = holdout.calibration.posteriors(summary.sample.scores)
        weights = summary.sample.weights / summary.rows
    serving = np.maximum(serving, 1e-12)
    right, factors = reweight_scores(posteriors, serving / holdout.shares), candidate / serving
    prevalence = weights @ right
    # The divergence of the corrected probabilities from the right ones, which differ by `factors`.
    added = weights @ np.log(right @ factors) - prevalence @ np.log(factors)
    share = added / (weights @ entr(right).sum(axis=1))
    # The scores are what is in question, so the count does not lean on them.
    forecast = Forecast(holdout, estimate, summary.rows, trusts_scores=False)
    return Downside(float(share), prevalence, forecast.labels_to_tell(prevalence, alpha=alpha)[1])
