"""Whether a refit can reproduce its base.

A refit sees only what the fitted model records. Whatever else the first fit was told (a column of row
weights, constraints that a file format drops, other rows) is lost without any error. It shows when a refit
with weights of 1 is put beside the base. The yardstick is the refit's own noise: for an estimator whose
variance falls as 1 / n, a fit on a random half of the rows lies as far from the full fit as that does from
the truth.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import LabelShiftError

# Two fits on wholly different rows lie about 1.4 times the noise apart.
_MOST_NOISES = 2
# One half gives a rough figure for a model with few parameters, so a refit gets this many to be excused by.
_HALVES = 3
# Gaps that change no decision worth the name: as shares of the scores' spread, and of the base's loss.
_SLIGHT_GAP, _SLIGHT_LOSS = 0.1, 0.02
_STANDARD_ERRORS = 3


def lost_settings(
    base: NDArray[np.float64],
    labels: NDArray[np.intp],
    rows: Rows,
    refit_and_score: Callable[[Rows], NDArray[np.float64]],
) -> str | None:
    """Say how a plain refit departs from the base, whose n x k scores on rows of ``labels`` are ``base``.

    It departs if its scores are over twice the noise away, or if it is surely worse, and by more than the
    loss of half its rows would make it.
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
