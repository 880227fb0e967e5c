"""The class mix that explains a batch's mean of some feature of the predictions.

Under label shift the batch mean of any feature h is `means @ prevalence`, where column y of `means` is
the mean of h in class y. Estimators differ in their choice of h, which changes only the variance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_labelshift.stats.arrays import (
    Floats,
    Indices,
    blocks,
    central_sums,
    group_sums,
    nonnegative_fit,
    rough_product,
)
from airflow_labelshift.stats.holdout import Holdout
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
    """Control variates: the batch's exact moments, used to correct a mean that was taken over its sample.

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
        """The sample's rows in those runs. Each class has its own runs, so class order does not matter."""
        positions = np.arange(len(self.sample))
        positions -= np.maximum.accumulate(positions * (np.diff(self.sample.predicted, prepend=0) != 0))
        stride = max(len(positions) // _FITTED_ROWS, 1)
        return np.flatnonzero(positions % (stride * _RUN_ROWS) <= _RUN_ROWS)

    def improve(self, mean: Floats, values: Floats) -> Observed:
        """Correct a feature's `mean` over the sample, given its `values` on `rows`."""
        steps = self._steps(np.ascontiguousarray(values.T))
        shared = self._own_steps @ steps.T
        slopes = np.linalg.solve(self._among, shared).T
        return Observed(mean + slopes @ self._missed, steps @ steps.T - slopes @ shared)

    def _steps(self, terms: Floats) -> Floats:
        """Return scaled differences along terms x rows, whose products are the covariance of the means."""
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
        """`_steps` of the terms whose means over the whole batch are known."""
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


@dataclass(frozen=True, eq=False)
class Feature:
    """A feature with one value per class, on the holdout. `values` gives it for a slice of rows.

    Moments are known two ways: empirically, from the rows labelled y, and as implied by the calibrated
    posteriors, from all rows. The second is steadier, and sees errors that a small class has not yet made.
    """

    holdout: Holdout
    values: Callable[[slice], Floats]

    def _blocks(self) -> Iterator[tuple[slice, Floats]]:
        for block in blocks(self.holdout.rows, len(self.holdout.classes)):
            yield block, self.values(block)

    def _by_class(self, transform: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """The empirical and implied mean of `transform(h)`, one class to a column."""
        holdout, k = self.holdout, len(self.holdout.classes)
        empirical, implied = np.zeros((k, k)), np.zeros((k, k))
        for block, values in self._blocks():
            transformed = transform(values)
            empirical += group_sums(transformed, holdout.labels[block], k).T
            implied += rough_product(transformed.T, holdout.posteriors[block])
        return empirical / holdout.class_rows, implied / self._mass

    @cached_property
    def _mass(self) -> Floats:
        return np.ones(self.holdout.rows) @ self.holdout.posteriors

    @cached_property
    def means(self) -> tuple[Floats, Floats]:
        """The feature's mean in each class (columns): empirical, and implied by the posteriors."""
        return self._by_class(lambda values: values)

    def variances(self, matrix: Floats) -> tuple[Floats, Floats]:
        """The empirical and implied variance of each entry of `matrix @ h` (rows) in each class (columns)."""
        squares = self._by_class(lambda values: rough_product(values, matrix.T) ** 2)
        empirical, implied = (
            np.maximum(square - rough_product(matrix, mean) ** 2, 0)
            for square, mean in zip(squares, self.means, strict=True)
        )
        rows = self.holdout.class_rows
        return empirical * rows / np.maximum(rows - 1, 1), implied

    def within(self, weights: Floats) -> Floats:
        """The sum over classes of `weights[y]` times the covariance of h in y, averaging the two ways."""
        holdout = self.holdout
        total = -sum(rough_product(mean * np.sqrt(weights)) for mean in self.means)
        for block, values in self._blocks():
            row_weights = (weights / holdout.class_rows)[holdout.labels[block]]
            row_weights += holdout.posteriors[block] @ (weights / self._mass)
            total += rough_product(values.T * np.sqrt(row_weights))
        return np.asarray(total / 2)


@dataclass(frozen=True, eq=False)
class HardFeature:
    """The one-hot predicted class. Its implied moments are those of a table with two more rows per class."""

    holdout: Holdout

    @cached_property
    def means(self) -> tuple[Floats, Floats]:
        counts, rows = self.holdout.counts, self.holdout.class_rows
        return counts / rows, (counts + 2 / len(rows)) / (rows + 2)

    def variances(self, matrix: Floats) -> tuple[Floats, Floats]:
        empirical, implied = (np.maximum(matrix**2 @ mean - (matrix @ mean) ** 2, 0) for mean in self.means)
        return empirical, implied

    def within(self, weights: Floats) -> Floats:
        return np.asarray(sum(np.diag(mean @ weights) - (mean * weights) @ mean.T for mean in self.means) / 2)


@dataclass(frozen=True, eq=False)
class Solution:
    """An estimator's mix, and the feature from which its intervals are drawn.

    They lie around the mix, unless an estimator that may be biased gives another `centre`.
    """

    prevalence: Floats
    feature: Feature | HardFeature
    observed: Observed
    centre: Floats | None = None


def mixture_noise(
    feature: Feature | HardFeature, means: Floats, observed: Observed, pilot: Floats, batch_rows: float
) -> Floats:
    """The covariance of `means @ pilot - observed.mean`, if `pilot` is the true mix.

    With A the means, r the pilot and C_y the covariance of h in class y, it is:

        N = sum_y (r_y / m + r_y^2 / n_y) C_y + sum_y r_y (A_y - A r)(A_y - A r)' / m
    """
    centred = means - (means @ pilot)[:, None]
    noise = feature.within(pilot / batch_rows + pilot**2 / feature.holdout.effective_class_rows)
    return np.asarray(noise + (centred * pilot) @ centred.T / batch_rows + observed.sampling_noise)


def solve_on_simplex(means: Floats, observed: Floats, noise: Floats) -> Floats:
    """The mix that minimises the distance from `means @ mix` to `observed`, in the metric of their noise."""
    scale = np.sqrt(np.maximum(np.diag(noise), 1e-12 * np.trace(noise) + 1e-300))
    variances, directions = np.linalg.eigh(noise / np.outer(scale, scale))
    whiten = directions.T / scale / np.sqrt(np.maximum(variances, 0) + 1e-6)[:, None]
    # On the simplex the residual is linear in the mix, so a row of ones fixes the scale and the
    # normalised non-negative solution is exact.
    residuals = whiten @ (means - observed[:, None])
    residuals /= max(np.linalg.norm(residuals, axis=0).min(), 1.0)
    k = len(observed)
    mix = nonnegative_fit(np.vstack([residuals, np.ones(k)]), np.append(np.zeros(k), 1.0))
    return np.asarray(mix / mix.sum())
