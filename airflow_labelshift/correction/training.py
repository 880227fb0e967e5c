"""Training rows with their weights, resampling them, and whether a refit on them reproduces its base."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.errors import LabelShiftError

_FEWEST_RESAMPLED = 10
# Two fits on wholly different rows lie about 1.4 times the noise apart.
_MOST_NOISES = 2
# One half gives a rough figure for a model with few parameters, so a refit gets this many to be excused by.
_HALVES = 3
# Gaps that change no decision worth the name: as shares of the scores' spread, and of the base's loss.
_SLIGHT_GAP, _SLIGHT_LOSS = 0.1, 0.02
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Rows:
    """Training rows. ``own`` is the user's weight of each, if any, and ``importance`` the correction's."""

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


def lost_settings(
    base: NDArray[np.float64],
    labels: NDArray[np.intp],
    rows: Rows,
    refit_and_score: Callable[[Rows], NDArray[np.float64]],
) -> str | None:
    """Say how a plain refit departs from the base, whose n x k scores on rows of ``labels`` are ``base``.

    Whatever the first fit was told and the model does not record is lost without any error, and shows in a
    refit with weights of 1. That departs if its scores are over twice its noise away, or if it is surely
    worse, and by more than the loss of half its rows would make it. The noise is its distance from a fit on
    a random half of the rows: where variance falls as 1 / n, the full fit lies that far from the truth.
    """
    rows = rows.uncorrected()
    plain, truth = refit_and_score(rows), np.eye(base.shape[1])[labels]
    base_loss, plain_loss = (((scores - truth) ** 2).sum(axis=1) for scores in (base, plain))
    gap, excess = _distance(base, plain), plain_loss - base_loss
    is_far = gap > _SLIGHT_GAP * _distance(base, base.mean(axis=0)) + 1e-6
    error = excess.std() / np.sqrt(len(excess))
    is_worse = excess.mean() > max(_STANDARD_ERRORS * error, _SLIGHT_LOSS * base_loss.mean())
    noises, costs = [], []
    for seed in range(_HALVES):
        if not (is_far or is_worse):
            return None
        try:
            half = refit_and_score(rows.take(_half(rows.y, seed)))
        except (ValueError, LabelShiftError):
            # Half the rows may lack a category. Without a yardstick, the comparison alone decides.
            return None
        noises.append(_distance(plain, half))
        costs.append(((half - truth) ** 2).sum(axis=1).mean() - plain_loss.mean())
        is_far = is_far and gap > _MOST_NOISES * max(noises)
        is_worse = is_worse and excess.mean() > max(costs)
    if not (is_far or is_worse):
        return None
    return (
        f"Settings were lost in the refit. With weights of 1 it should behave like its base, but on the "
        f"holdout their predictions differ by {gap:.2g} where its own noise is {max(noises):.2g}, and its "
        f"squared error is {plain_loss.mean():.3g} against {base_loss.mean():.3g}. Check that train and "
        "sample_weight are what the base was fitted on. If they are, pass train_fn, or use "
        "correction='adjust'."
    )


def _distance(first: Any, second: Any) -> float:
    return float(np.sqrt(np.mean((first - second) ** 2)))


def _half(y: NDArray[Any], seed: int) -> NDArray[np.intp]:
    """Half of each class, but never so few that cross-validation within the fit would fail."""
    random = np.random.default_rng(seed)
    members = [random.permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
    return np.sort(np.concatenate([each[: max(len(each) // 2, 10)] for each in members]))
