"""A batch's mean of a feature, from the sample that its summary keeps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_labelshift.stats.arrays import Floats, Indices, central_sums
from airflow_labelshift.stats.sample import ScoreSample
from airflow_labelshift.stats.summary import BatchSummary, Moments

# Up to these numbers of classes, the controls include products of two scores, and powers of one.
_MOST_FOR_PRODUCTS, _MOST_FOR_POWERS = 16, 64
_FITTED_ROWS, _RUN_ROWS = 20_000, 256


@dataclass(frozen=True, eq=False)
class Observed:
    """A feature's mean on the batch, and the covariance that sampling the batch's rows adds to it."""

    mean: Floats
    sampling_noise: Floats

    @classmethod
    def exactly(cls, mean: Floats) -> "Observed":
        return cls(mean, np.zeros((len(mean),) * 2))


@dataclass(frozen=True, eq=False)
class Controls:
    """Where the sample is a part of the batch, the batch's exact moments serve as control variates.

    The sample is systematic, so its noise shows in the differences between neighbours. Runs of neighbours,
    spread evenly over it, are enough to measure that.
    """

    sample: ScoreSample
    moments: Moments

    @classmethod
    def of(cls, summary: BatchSummary) -> "Controls | None":
        return cls(summary.sample, summary.moments) if summary.sample and summary.is_sampled else None

    @cached_property
    def rows(self) -> Indices:
        """The rows in those runs. Each class has its own, so that their order does not matter."""
        positions = np.arange(len(self.sample))
        positions -= np.maximum.accumulate(positions * (np.diff(self.sample.predicted, prepend=0) != 0))
        stride = max(len(positions) // _FITTED_ROWS, 1)
        return np.flatnonzero(positions % (stride * _RUN_ROWS) <= _RUN_ROWS)

    def improve(self, mean: Floats, values: Floats) -> Observed:
        """`mean` is a feature's over the sample, and `values` are the feature on `rows`."""
        steps = self._steps(np.ascontiguousarray(values.T))
        shared = self._own_steps @ steps.T
        slopes = np.linalg.solve(self._among, shared).T
        return Observed(mean + slopes @ self._missed, steps @ steps.T - slopes @ shared)

    def _steps(self, terms: Floats) -> Floats:
        """Of terms x rows. Their products are the covariance that sampling gives the terms' means."""
        steps = np.diff(terms)
        steps *= self._scales
        return steps

    @cached_property
    def _scales(self) -> Floats:
        are_neighbours = (np.diff(self.rows) == 1) & (np.diff(self.sample.predicted[self.rows]) == 0)
        weights = self.sample.weights[self.rows[1:]]
        variances = are_neighbours * weights * np.maximum(weights - 1, 0) / 2
        return np.asarray(np.sqrt(variances * len(self.sample) / len(self.rows)) / self.moments.rows)

    @cached_property
    def _pairs(self) -> tuple[Indices, ...]:
        k = self.moments.n_classes
        return np.triu_indices(k) if k <= _MOST_FOR_PRODUCTS else np.diag_indices(k)

    @cached_property
    def _own_steps(self) -> Floats:
        """Of the terms whose means over the whole batch are known."""
        centred = np.subtract(self.sample.scores[self.rows].T, self.moments.mean[:, None], order="C")
        if len(centred) > _MOST_FOR_POWERS:
            return self._steps(centred)
        k, pairs = len(centred), list(zip(*self._pairs, strict=True))
        terms = np.empty((2 * k + len(pairs), len(self.rows)))
        terms[:k], terms[-k:] = centred, centred * centred * centred
        for product, (first, second) in zip(terms[k:], pairs, strict=False):
            np.multiply(centred[first], centred[second], out=product)
        return self._steps(terms)

    @cached_property
    def _among(self) -> Floats:
        among = self._own_steps @ self._own_steps.T
        # The ridge mutes a control that the sample has hardly seen vary.
        return np.asarray(among + np.eye(len(among)) * (1e-3 * np.trace(among) / len(among) + 1e-300))

    @cached_property
    def _missed(self) -> Floats:
        """The terms' means over the batch, less those over the sample."""
        scores, moments, shares = self.sample.scores, self.moments, self.sample.weights / self.moments.rows
        means = moments.mean - shares @ scores
        if moments.n_classes > _MOST_FOR_POWERS:
            return means
        second, third = central_sums(scores, moments.mean, shares)
        return np.concatenate([means, (moments.covariance - second)[self._pairs], moments.third - third])
