"""Which input columns moved beyond what a new class mix explains.

Under label shift every column that predicts the class drifts. But each is then the same mixture of its
classes' tables in the holdout, so only what that mixture leaves over is held against it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.columns import ColumnCounts, ColumnProfile, Size, Slots
from airflow_labelshift.stats.solving import nonnegative_fit
from airflow_labelshift.stats.tables import Tables, counted_rows

# The chance that any column of a batch is named under label shift.
_ALPHA = 0.01
# With enough rows every real column has moved a little. This is about a tenth of the rows changing between
# common values, or half a percent going to values that the holdout never had.
_LEAST_DIVERGENCE = 0.005
_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class ColumnMove:
    """A column's share of each slot in the batch, and under the mix on which most columns agree.

    `divergence` is the triangular discrimination between the two, less its noise. It runs from 0 to 1, and
    counts a value that vanishes or appears for more than one that grows.
    """

    slots: Slots
    observed: Floats
    expected: Floats
    divergence: float
    pvalue: float
    usual: Size | None
    now: Size | None

    @property
    def distance(self) -> float:
        """The share of the rows that would have to change their value."""
        return float(np.abs(self.observed - self.expected).sum() / 2)


def find_moves(
    profile: ColumnProfile,
    batch: ColumnCounts,
    *,
    starts: Sequence[Floats],
    class_effects: Floats,
    batch_effect: float,
) -> list[ColumnMove]:
    """The columns that moved, the furthest first. `starts` are mixes to begin the search from."""
    class_rows = profile.counts[profile.parts[0]].sum(axis=0)
    known, observed = class_rows / class_effects, batch.counts / batch.weights[0]
    rows = counted_rows(batch.effective_rows / batch_effect, known)
    # A class of few rows may have any value that the others have, and any class one that nobody had.
    smoothed = profile.counts + profile.counts.sum(axis=1, keepdims=True) / class_rows.sum() + 0.01
    used = (observed > 0) | profile.counts.any(axis=1)
    shares = profile.counts / class_rows
    columns = [
        Tables(shares[at], smoothed[at] / smoothed[at].sum(axis=0), observed[at], known, rows)
        for part in profile.parts
        for at in [part.start + np.flatnonzero(used[part])]
    ]
    mix = min((_agreed_mix(columns, start) for start in starts), key=lambda found: found[1])[0]
    moves = []
    for at, (column, part) in enumerate(zip(columns, profile.parts, strict=True)):
        misfit, expected = column.misfit(mix), shares[part] @ mix
        pvalue = float(chdtrc(max(len(column.observed) - 1, 1), misfit.pearson))
        excess = (misfit.residuals**2 - 1) * misfit.errors**2
        divergence = float((excess / np.maximum(column.observed + column.tables @ mix, 1e-12)).sum() / 2)
        if pvalue < _ALPHA / len(columns) and divergence >= _LEAST_DIVERGENCE:
            sizes = Size.of(profile.sums[at]), Size.of(batch.sums[at])
            moves.append(ColumnMove(profile.slots[at], observed[part], expected, divergence, pvalue, *sizes))
    return sorted(moves, key=lambda move: -move.divergence)


def _agreed_mix(columns: Sequence[Tables], mix: Floats) -> tuple[Floats, float]:
    """The mix near `mix` that most columns fit, and its loss. A fault biases the mix that the scores give.

    Each column's loss is the logarithm of its statistic, so the worse it fits, the less say it has.
    """
    tables, smoothed, observed = (
        np.concatenate([getattr(column, name) for column in columns])
        for name in ("tables", "smoothed", "observed")
    )
    owners = np.repeat(np.arange(len(columns)), [len(column.observed) for column in columns])
    cells, known, rows = np.bincount(owners), columns[0].class_rows, columns[0].rows
    for remaining in range(_ROUNDS, -1, -1):
        variances = (smoothed @ mix + observed) / 2 * (1 / rows + (mix**2 / known).sum())
        residuals = observed - tables @ mix
        dispersions = np.bincount(owners, residuals**2 / variances) / cells
        if remaining:
            scale = 1 / np.sqrt(variances * (1 + dispersions)[owners])
            solved = nonnegative_fit(tables * scale[:, None], observed * scale)
            mix = solved / solved.sum() if solved.any() else mix
    return mix, float(cells @ np.log1p(dispersions))
