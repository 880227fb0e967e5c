"""Segments' means, each drawn towards the others' as far as they prove alike (empirical Bayes)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from airflow_labelshift.stats.arrays import Floats

# The variance between segments over that within one. A few segments cannot pin it down, so all of these are
# weighed by their likelihood.
_RATIOS = np.geomspace(1e-5, 3, 12)[:, None, None]
# However alike the others are, any one segment may be a case of its own.
_ODD_SHARE, _ODD_RATIO = 0.03, 0.5
# Both variances are estimates, and their difference must not vanish by chance.
_LEAST_UNSHARED = 0.5


@dataclass(frozen=True, eq=False)
class Borrowed:
    """By segment and column: the posterior mean, and the variance of its error."""

    mean: Floats
    error: Floats


def borrow(means: Floats, rows: Floats, variances: Floats, *, hint: Borrowed | None = None) -> Borrowed:
    """All are segments x columns. `variances` are those of one row, and a mean of no rows is ignored.

    The means may differ from each other just as those of `hint` do, which is weighed by its likelihood too.
    It is a steadier figure from the same rows, so its error is a part of theirs.
    """
    scale = (rows * variances).sum(axis=0) / np.maximum(rows.sum(axis=0), 1e-300) + 1e-12
    noise = np.where(rows > 0, (variances + 1e-12) / np.maximum(rows, 1e-300), 1e30)
    # The first axis runs through the hypotheses.
    between, is_hinted = _RATIOS * scale, np.zeros_like(_RATIOS)
    if hint:
        between, is_hinted = np.concatenate([between, between]), np.concatenate([is_hinted, is_hinted + 1])
    shifts, shared = (is_hinted * hint.mean, is_hinted * hint.error) if hint else (is_hinted, is_hinted)
    noise = np.maximum(noise - shared, _LEAST_UNSHARED * noise)
    precision = 1 / (between + noise)
    total = precision.sum(axis=1, keepdims=True)
    centre = shifts + (precision * (means - shifts)).sum(axis=1, keepdims=True) / total

    spreads = np.stack([between, between + _ODD_RATIO * scale])
    shares = np.log([1 - _ODD_SHARE, _ODD_SHARE])[:, None, None, None]
    fits = shares - (np.log(spreads + noise) + (means - centre) ** 2 / (spreads + noise)) / 2
    evidence = np.logaddexp(*fits).sum(axis=1, keepdims=True) - np.log(total) / 2
    chances = softmax(fits, axis=0) * softmax(evidence, axis=0)

    own = spreads / (spreads + noise)
    drawn = centre + own * (means - centre)
    mean = (chances * drawn).sum(axis=(0, 1))
    errors = shared + own * noise + (1 - own) ** 2 / total + (drawn - mean) ** 2
    return Borrowed(mean, (chances * errors).sum(axis=(0, 1)))
