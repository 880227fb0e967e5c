"""The batch mean of a feature of the scores, from a summary that may hold only a sample of the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.stats.arrays import Floats, blocks, cube_sums, scatter
from airflow_labelshift.stats.summary import BatchSummary

# Up to these numbers of classes, the controls include products of two scores, and powers of one.
_MOST_FOR_PRODUCTS, _MOST_FOR_POWERS = 16, 64
_FITTED_ROWS, _RUN_ROWS = 30_000, 256


@dataclass(frozen=True, eq=False)
class Observed:
    """A feature's mean on the batch, and the covariance that sampling the batch's rows adds to it."""

    mean: Floats
    sampling_noise: Floats

    @classmethod
    def exactly(cls, mean: Floats) -> "Observed":
        return cls(mean, np.zeros((len(mean),) * 2))


def observe(summary: BatchSummary, values: Callable[[slice], Floats], *, rough: bool = False) -> Observed:
    """The batch mean of a feature, which `values` gives for a slice of the summary's sample.

    Where the sample is a part of the batch, the batch's exact moments serve as control variates, unless a
    `rough` mean will do.
    """
    sample, k = summary.sample, summary.moments.n_classes
    assert sample is not None
    mean = sum(sample.weights[block] @ values(block) for block in blocks(len(sample), k)) / summary.rows
    if rough or not summary.is_sampled:
        return Observed.exactly(np.asarray(mean))
    missed = _missed_controls(summary)
    products, width = _noise_products(summary, values), len(missed)
    # The ridge mutes a control that the sample has hardly seen vary.
    among = products[:width, :width]
    among = among + np.eye(width) * (1e-3 * np.trace(among) / width + 1e-300)
    slopes = np.linalg.solve(among, products[:width, width:]).T
    return Observed(mean + slopes @ missed, products[width:, width:] - slopes @ products[:width, width:])


def _pairs(k: int) -> tuple[np.ndarray[tuple[int, ...], np.dtype[np.intp]], ...]:
    return np.triu_indices(k) if k <= _MOST_FOR_PRODUCTS else np.diag_indices(k)


def _controls(centred: Floats) -> Floats:
    """For each row, the terms whose means over the whole batch are known."""
    if centred.shape[1] > _MOST_FOR_POWERS:
        return centred
    first, second = _pairs(centred.shape[1])
    return np.hstack([centred, centred[:, first] * centred[:, second], centred * centred * centred])


def _missed_controls(summary: BatchSummary) -> Floats:
    """The mean of `_controls` over the batch, less that over the sample."""
    sample, moments = summary.sample, summary.moments
    assert sample is not None
    shares = sample.weights / summary.rows
    means = moments.mean - shares @ sample.scores
    if moments.n_classes > _MOST_FOR_POWERS:
        return means
    second = moments.covariance - scatter(sample.scores, moments.mean, shares)
    third = moments.third - cube_sums(sample.scores, moments.mean, shares)
    return np.concatenate([means, second[_pairs(moments.n_classes)], third])


def _noise_products(summary: BatchSummary, values: Callable[[slice], Floats]) -> Floats:
    """The covariance that sampling gives the means of the controls, and then of the feature.

    The sample is systematic, so its noise shows in the differences between neighbours. Runs of neighbours,
    spread evenly over it, are enough to measure that.
    """
    sample = summary.sample
    assert sample is not None
    stride = max(len(sample) // _FITTED_ROWS, 1)
    total: Floats | float = 0.0
    for start in range(0, len(sample), stride * _RUN_ROWS):
        run = slice(start, start + _RUN_ROWS + 1)
        terms = np.hstack([_controls(sample.scores[run] - summary.moments.mean), values(run)])
        weights = sample.weights[run][1:, None]
        steps = np.diff(terms, axis=0) * np.sqrt(weights * np.maximum(weights - 1, 0) / 2)
        total = total + steps.T @ steps
    return np.asarray(total * stride / summary.rows**2)
