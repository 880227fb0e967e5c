"""A batch's table of cells as a mixture of the classes' tables, with the noise of holdout and batch."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth

from airflow_labelshift.stats.arrays import Floats, nonnegative_fit, normalise_rows

# Beyond this the holdout's noise is all that counts, and its sparse cells would decide the test.
_BATCH_ROWS_PER_HOLDOUT_ROW = 2
# A drift and a spread of confidence.
SMOOTH_ORDER = 2
_ROUNDS, _POOLING_STEPS = 4, 5


def counted_rows(batch_rows: float, class_rows: Floats) -> float:
    """Return the batch's effective rows, capped at twice the holdout's."""
    return min(batch_rows, _BATCH_ROWS_PER_HOLDOUT_ROW * float(class_rows.sum()))


@dataclass(frozen=True, eq=False)
class Residuals:
    """For each cell: the residual in standard errors, that standard error, and the residual's skewness.

    `slopes` are the class tables in the same units, pooled over both sides. The holdout's own tables share
    their noise with the residuals, which would bias the fit towards small shares.
    """

    standardised: Floats
    errors: Floats
    skewness: Floats
    slopes: Floats

    @property
    def pearson(self) -> float:
        return _sum_of_squares(self.standardised, self.skewness)

    def smooth_part(self, mix: Floats, ranks: Floats) -> tuple[float, int]:
        """The part of Pearson's statistic that a drift or spread of confidence explains, and its degrees."""
        mixtures, _ = np.linalg.qr(self.slopes[:, mix > 0])
        trends = ranks[:, None] ** np.arange(1, SMOOTH_ORDER + 1) * self.errors[:, None]
        directions = orth(trends - mixtures @ (mixtures.T @ trends), rcond=1e-6)
        statistic = _sum_of_squares(self.standardised @ directions, self.skewness @ directions**3)
        return statistic, directions.shape[1]


def _sum_of_squares(residuals: Floats, skewness: Floats) -> float:
    return float(residuals**2 @ tail_discount(residuals * skewness))


@dataclass(frozen=True, eq=False)
class Tables:
    """Each class's share of each cell (cells x classes), as counted and smoothed; and the batch's."""

    tables: Floats
    smoothed: Floats
    observed: Floats
    class_rows: Floats
    rows: float

    def best_mix(self) -> Floats:
        """Return the mix that fits best, by Fisher scoring. EM would need thousands of rounds."""
        mix: Floats = self.observed @ normalise_rows(self.smoothed.copy())
        for _ in range(_ROUNDS):
            residuals = self.residuals(mix)
            target = residuals.standardised + residuals.slopes @ mix
            solved = nonnegative_fit(residuals.slopes, target)
            if not solved.any():  # The batch lies wholly in cells that the holdout never reaches.
                break
            mix = solved
        return mix

    def residuals(self, mix: Floats) -> Residuals:
        """Each cell's residual and its noise, with the class tables pooled over holdout and batch.

        Counts are taken as Poisson. The multinomial's covariances lie along the class tables, where
        the fit absorbs them.
        """
        residuals = self.observed - self.tables @ mix
        mix = np.maximum(mix / mix.sum(), 1e-9)
        pooled, known = self.smoothed, self.smoothed * self.class_rows
        for _ in range(_POOLING_STEPS):
            pooled = known + pooled * mix * (self.rows * self.observed / (pooled @ mix))[:, None]
            pooled /= pooled.sum(axis=0)
        errors = np.sqrt(pooled @ (mix / self.rows + mix**2 / self.class_rows))
        cumulants = pooled @ (mix / self.rows**2 - mix**3 / self.class_rows**2)
        return Residuals(residuals / errors, errors, cumulants / errors**3, pooled / errors[:, None])


def tail_discount(skew: Floats) -> Floats:
    """Return the factor that turns a squared residual into its Poisson deviance, where that is smaller.

    Three rows of a rare class in a small batch are many standard errors, and yet likely enough. `skew` is the
    residual times its third cumulant, over its variance squared.
    """
    skew = np.maximum(skew, 1e-4)
    return np.asarray(2 * ((1 + skew) * np.log1p(skew) - skew) / skew**2)
