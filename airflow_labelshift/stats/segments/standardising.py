"""A batch as it would be had its segments kept their shares, and without those that are judged apart."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from airflow_labelshift.stats.arrays import Floats, Mask
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Predictions, concatenate
from airflow_labelshift.stats.sample import ScoreSample, compress
from airflow_labelshift.stats.segments.mixes import SegmentMixes
from airflow_labelshift.stats.summary import BatchSummary, measure_moments

# The usual least expected count for a chi-square test. Smaller segments count as one.
_LEAST_EXPECTED = 5
# A segment that would need more weight than this adds mostly noise, and the holdout stands in for it.
_MOST_WEIGHT = 10


def shares_pvalue(holdout: Holdout, mixes: SegmentMixes, weights: Floats) -> float:
    """Of "the segments' shares are those that a label shift by `weights` gives"."""
    rows = holdout.row_weights(holdout.mix_of(weights))
    size, effect = len(mixes.profile.shares), (holdout.class_rows / holdout.effective_class_rows).max()
    n, m = 1 / (rows @ rows) / effect, mixes.effective_rows.sum()
    usual = np.bincount(mixes.profile.segments.codes, rows, size)
    now = np.bincount(mixes.at % size, mixes.effective_rows, size) / m
    is_large = (n * usual + m * now) / (n + m) * min(n, m) >= _LEAST_EXPECTED
    usual, now = (np.append(each[is_large], each[~is_large].sum()) for each in (usual, now))
    pooled = (n * usual + m * now) / (n + m)
    statistic = ((now - usual)[pooled > 0] ** 2 / pooled[pooled > 0]).sum() / (1 / n + 1 / m)
    return float(chdtrc(max(np.count_nonzero(pooled) - 1, 1), statistic))


def standardised(
    holdout: Holdout, summary: BatchSummary, mixes: SegmentMixes, weights: Floats, among: Mask
) -> BatchSummary | None:
    """The segments `among`, whose common label shift is `weights`, at the shares that this shift gives them.

    Label shift itself moves the shares, towards the segments where the growing class is common. The other
    segments are filled in from the holdout. None if no row of the batch is left.
    """
    assert summary.segments is not None
    sample, codes = summary.segments.sample, summary.segments.segments.codes
    known, known_codes = holdout.row_weights(holdout.mix_of(weights)), mixes.profile.segments.codes
    wanted = np.bincount(known_codes, known, len(mixes.profile.shares))[mixes.at]
    sampled = np.bincount(codes, minlength=len(wanted))
    is_used = among & (sampled > 0) & (wanted * mixes.rows.sum() <= _MOST_WEIGHT * mixes.rows)
    if not is_used.any():
        return None
    rows, filled = np.flatnonzero(is_used[codes]), np.flatnonzero(~np.isin(known_codes, mixes.at[is_used]))
    own = (wanted / np.maximum(sampled, 1))[codes[rows]]
    # The gate takes the whole holdout for its reference, but only these segments' part of it is one.
    noise = own @ own / own.sum() ** 2 * summary.moments.design_effect
    noise += (1 / own.sum() - 1) / holdout.reference.effective_rows
    parts = [replace(each, segments=None) for each in (sample.take(rows), holdout.predictions.take(filled))]
    if any(part.scores is None for part in parts):
        parts = [replace(part, scores=None) for part in parts]
    return _summary_of(concatenate(parts), np.concatenate([own, known[filled]]), 1 / noise, like=summary)


def one_segment(summary: BatchSummary, at: int) -> BatchSummary:
    assert summary.segments is not None
    rows = summary.segments.sample.take(np.flatnonzero(summary.segments.segments.codes == at))
    worth = len(rows) / summary.moments.design_effect
    return replace(_summary_of(rows, np.ones(len(rows)), worth, like=summary), columns=None)


def _summary_of(rows: Predictions, weights: Floats, worth: float, *, like: BatchSummary) -> BatchSummary:
    """Weighted rows, as a batch of as many independent ones as they are `worth`."""
    size, found = max(round(worth), 1), measure_moments(rows, weights / weights.mean())
    scale, sums = size / len(rows), found.score_sums
    moments = replace(
        found, rows=size, counts=found.counts * scale, score_sums=None if sums is None else sums * scale
    )
    sample = None
    if rows.scores is not None:
        sample = compress(ScoreSample(rows.scores, rows.predicted, weights * size / weights.sum()))
    return BatchSummary(moments, sample, None, like.decimals, like.columns)
