"""Training rows with their weights, and resampling for estimators that take no weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_RESAMPLED = 10


@dataclass(frozen=True)
class Rows:
    """``own`` is the user's weight of each row, if any, and ``importance`` the correction's."""

    X: Any
    y: NDArray[Any]
    importance: NDArray[np.float64]
    own: NDArray[np.float64] | None = None

    @property
    def weights(self) -> NDArray[np.float64]:
        """Both weights together. The total stays the user's, and so does the pull of any penalty."""
        own = np.ones(len(self.y)) if self.own is None else self.own
        combined = own * self.importance
        return np.asarray(combined * (own.sum() / combined.sum()))

    def take(self, positions: NDArray[np.intp]) -> Rows:
        if hasattr(self.X, "iloc"):
            X = self.X.iloc[positions]
        elif isinstance(self.X, list):
            X = [self.X[position] for position in positions]
        else:
            X = (self.X.tocsr() if hasattr(self.X, "tocsr") else self.X)[positions]
        own = None if self.own is None else self.own[positions]
        return replace(self, X=X, y=self.y[positions], importance=self.importance[positions], own=own)

    def uncorrected(self) -> Rows:
        return replace(self, importance=np.ones(len(self.y)))

    def importance_by_class(self) -> NDArray[np.float64]:
        """The mean importance in each class, in sorted order."""
        _, index, counts = np.unique(self.y, return_inverse=True, return_counts=True)
        return np.asarray(np.bincount(index, weights=self.importance) / counts)


def effective_size(weights: NDArray[np.float64]) -> float:
    """Kish's effective sample size: how many unweighted rows the weighted ones are worth."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def resample(rows: Rows, weights: NDArray[np.float64]) -> Rows:
    """Draw rows in proportion to ``weights``, always the same ones, and some from every class.

    Rows are thinned rather than repeated while that keeps half the effective size: copies crowd a
    nearest-neighbour vote and leak across cross-validation folds.
    """
    expected = weights * max(1 / weights.max(), effective_size(weights) / 2 / weights.sum())
    random = np.random.default_rng(0)
    chosen = []
    for label in np.unique(rows.y):
        members = random.permutation(np.flatnonzero(rows.y == label))
        edges = np.cumsum(expected[members])
        count = max(round(edges[-1]), min(_FEWEST_RESAMPLED, len(members)))
        chosen.append(members[np.searchsorted(edges, (np.arange(count) + 0.5) * edges[-1] / count)])
    return rows.take(np.sort(np.concatenate(chosen)))
