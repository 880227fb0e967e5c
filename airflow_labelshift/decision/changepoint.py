"""Evidence, over the whole schedule, that the scores have moved since the reference.

Every remembered batch is a possible change point. Each gives a Bayes factor for "the mean score changed
there", and their weighted mean over the horizon passes 1 / alpha in about alpha of quiet schedules, or fewer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.policy import Policy, Verdict
from airflow_labelshift.stats.arrays import Floats, whitener
from airflow_labelshift.stats.summary import Moments, pool_covariance
from airflow_labelshift.stats.tables import tail_discount

# Keeps the figure finite, in JSON and in single precision.
MAX_EVIDENCE = 1e30
# Prior variances of a move, in units of the noise between the rows before it and its first batch.
_PRIOR_SCALES = np.array([1.0, 10.0])
# The weight of "every batch has differed from the reference". That is likelier than any later change,
# and no number of batches can add to the reference's rows.
_FROM_THE_START = 0.2


def schedule_evidence(
    reference: Moments, history: Sequence[BatchRecord], batch: Moments, *, jumps: Floats, policy: Policy
) -> float:
    """The evidence that the present batches differ from `reference`.

    `jumps` is each score's third central moment over its variance, which says how far from normal
    the mean of a few rows is.

    For a change with a rows before it and c from it on, let `s = 1 / (1 / a + 1 / c)`, and Q be s times the
    squared, whitened gap of the mean scores. In d dimensions, and averaged over u = 1 and 10:

        log B = Q v / (2 (1 + v)) - (d / 2) log(1 + v),  v = u s (1 / a + 1 / rows of the next batch)

    Each B has the weight `0.8 / horizon`, and a change from the start has the other 0.2.
    """
    usable = [past for past in history if past.effective_rows and past.has_scores == batch.has_scores]
    usable = usable[max(len(usable) - policy.horizon + 1, 0) :]
    rows = np.array([reference.effective_rows, *(p.effective_rows for p in usable), batch.effective_rows])
    means = np.array([reference.mean, *(p.mean for p in usable), batch.mean])
    variances = np.array(
        [np.diag(reference.covariance), *(p.variance for p in usable), np.diag(batch.covariance)]
    )
    noise = _measure_noise(reference, batch, rows, means, variances, jumps)

    start = _start_of_present(rows, means, noise, policy)
    like_reference = np.array([True, *(past.verdict == Verdict.STABLE for past in usable), True])
    kept = like_reference | (np.arange(len(rows)) >= start)
    factors = _log_bayes_factors(rows[kept], means[kept], noise)[start - len(rows) :]
    weights = np.full(len(factors), (1 - _FROM_THE_START) / policy.horizon)
    if start == 1 and len(history) < policy.horizon:
        weights[0] += _FROM_THE_START
    return float(np.exp(min(np.logaddexp.reduce(factors + np.log(weights)), np.log(MAX_EVIDENCE))))


@dataclass(frozen=True, eq=False)
class _Noise:
    """Of one row's scores: a matrix that whitens them, and each one's variance and jump."""

    whiten: Floats
    variance: Floats
    jumps: Floats


def _start_of_present(rows: Floats, means: Floats, noise: _Noise, policy: Policy) -> int:
    """The first batch after the last change, since a move that has ended must not count."""
    start, bound = 1, np.log(policy.horizon / policy.alpha)
    while len(rows) - start > 1:
        factors = _log_bayes_factors(rows[start:], means[start:], noise)
        if np.logaddexp.reduce(factors) < bound:
            break
        start += 1 + int(factors.argmax())
    return start


def _measure_noise(
    reference: Moments, batch: Moments, rows: Floats, means: Floats, variances: Floats, jumps: Floats
) -> _Noise:
    covariance = pool_covariance(reference, batch, rows[0] / (rows[0] + rows[-1]))
    covariance = covariance + _missed_spread(covariance, rows, means, variances)
    return _Noise(whitener(covariance), np.maximum(np.diag(covariance), 1e-20), jumps)


def _missed_spread(covariance: Floats, rows: Floats, means: Floats, variances: Floats) -> Floats:
    """Two samples may by chance hold few rows of a rare class; the history has seen its true spread."""
    shares = rows / rows.sum()
    overall = shares @ (variances + (means - shares @ means) ** 2)
    missed = np.maximum(overall - np.diag(covariance), 0)
    # The scores sum to one, so what one class gains the most variable one loses.
    moves = np.eye(len(missed))
    moves[:, overall.argmax()] -= 1
    return np.asarray(moves.T @ (moves * missed[:, None]))


def _log_bayes_factors(rows: Floats, means: Floats, noise: _Noise) -> Floats:
    """For a change before the second group of rows, before the third, and so on."""
    sums, before = np.cumsum(means * rows[:, None], axis=0), np.cumsum(rows)[:-1]
    after = rows.sum() - before
    gaps = (sums[-1] - sums[:-1]) / after[:, None] - sums[:-1] / before[:, None]
    size = 1 / (1 / before + 1 / after)
    statistic = size * ((gaps @ noise.whiten) ** 2).sum(axis=1)
    statistic *= _discount(gaps, (before - after) / rows.sum(), noise)
    prior = _PRIOR_SCALES[:, None] * size * (1 / before + 1 / rows[1:])
    factors = statistic * prior / (2 * (1 + prior)) - noise.whiten.shape[1] / 2 * np.log1p(prior)
    return np.asarray(np.logaddexp.reduce(factors, axis=0) - np.log(len(_PRIOR_SCALES)))


def _discount(gaps: Floats, imbalance: Floats, noise: _Noise) -> Floats:
    """Each score's allowance for skew, weighted by its part in the gap."""
    discounts = tail_discount(gaps * imbalance[:, None] * noise.jumps / noise.variance)
    weights = gaps**2 / noise.variance + 1e-300
    return np.asarray((discounts * weights).sum(axis=1) / weights.sum(axis=1))
