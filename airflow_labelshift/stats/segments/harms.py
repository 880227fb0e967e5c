"""Which segments a candidate clearly harms."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.segments.mixes import SegmentResult
from airflow_labelshift.stats.segments.rows import Segments

# The chance of finding harm in any segment where there is none.
_ALPHA = 0.05
# With enough rows any refit harms some segment. Under this share of its loss, that is no harm.
_LEAST_HARM = 0.005
# A few rows that agree are not sure, so each mean's variance starts from this many at the pooled one.
_POOLED_ROWS = 5


def harms_at_mixes(
    results: Sequence[SegmentResult], segments: Segments, labels: Indices, before: Floats, after: Floats
) -> dict[str, float]:
    """Find them from two models' losses on holdout rows, with each segment reweighted to its mix."""
    size, k = len(results), len(results[0].prevalence)
    # Rows of other segments fall in a last group, and still count towards each class's pooled figures.
    cells = segments.among([str(each.name) for each in results]) % (size + 1) * k + labels
    rows = np.bincount(cells, minlength=(size + 1) * k).reshape(-1, k)

    def means(values: Floats, pooled_rows: float) -> Floats:
        sums = np.bincount(cells, values, rows.size).reshape(-1, k)
        pooled = sums.sum(axis=0) / np.maximum(rows.sum(axis=0), 1)
        return np.asarray((sums + pooled_rows * pooled) / (rows + pooled_rows))

    saved = means(before - after, 1e-9)
    # A segment that the holdout lacks has the pooled figures, which rest on all rows.
    behind = np.where(rows.any(axis=1, keepdims=True), rows, rows.sum(axis=0))
    noise = means((before - after - saved.ravel()[cells]) ** 2, _POOLED_ROWS) / np.maximum(behind - 1, 1)
    mix = np.array([each.prevalence for each in results])
    of_mix = [own @ each.covariance @ own for each, own in zip(results, saved, strict=False)]
    value, variance, loss = (
        (mix * each[:size]).sum(axis=1) for each in (saved, mix * noise[:size], means(before, 1e-9))
    )
    return _harms([str(each.name) for each in results], value, variance + of_mix, loss)


def harms_on_labels(
    segments: Segments, weights: Floats, before: Floats, after: Floats, *, worth: float
) -> dict[str, float]:
    """Find them from two models' losses on labelled rows, which are `worth` so many independent ones."""

    def total(values: Floats) -> Floats:
        return np.bincount(segments.codes, values, len(segments.names)).astype(np.float64)

    mass = np.maximum(total(weights), 1e-300)
    value, rows = total(weights * (before - after)) / mass, worth * mass / weights.sum()
    squares = weights * (before - after - value[segments.codes]) ** 2
    spread = (rows * total(squares) / mass + _POOLED_ROWS * squares.sum() / weights.sum()) / (
        rows + _POOLED_ROWS
    )
    return _harms(segments.keys, value, spread / np.maximum(rows, 1e-9), total(weights * before) / mass)


def _harms(keys: Sequence[str], saved: Floats, variance: Floats, loss: Floats) -> dict[str, float]:
    """Return the segments whose loss surely rises, each with the share by which it does, the worst first."""
    limit = saved - ndtri(_ALPHA / max(len(keys), 1)) * np.sqrt(variance)
    shares = np.where(limit < 0, -saved / np.maximum(loss, 1e-12), 0)
    return {keys[at]: float(shares[at]) for at in np.argsort(-shares) if shares[at] > _LEAST_HARM}
