"""Whether any mix of the holdout's classes explains a batch's scores, and by how much it fails to.

The scores are cut into more cells than there are classes. Under label shift the batch's table of cells is
a mixture of the classes' tables, and what the best mixture leaves over is chi-square.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import chdtrc, entr, expit

from airflow_labelshift.stats.arrays import Floats, Indices, blocks, group_sums
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.sample import BINS_PER_UNIT, LOGIT_STRETCH, ScoreSample
from airflow_labelshift.stats.summary import BatchSummary
from airflow_labelshift.stats.tables import SMOOTH_ORDER, Tables, counted_rows

# A mix has a degree of freedom for each class, and only the cells beyond those can show a lack of fit.
_BINARY_CELLS, _CELLS_PER_CLASS = 12, 4
# About six rows on each side, the usual least for a chi-square test.
_ROWS_PER_CELL = 12
# Cells are unions of the bins in which a summary counts two-class scores, so no bin is split.
# A logit of 12. Beyond it, single precision would move rows from cell to cell.
_LAST_BIN = 1516
_GROUP_SPACING = 4 * _LAST_BIN
# With enough rows nothing fits exactly, so a lack of fit counts only if it involves this share of the rows,
# or this share of the move: a wrong correction costs most when the move is large.
_MATERIAL_DISTANCE, _MATERIAL_SHARE_OF_MOVE = 0.01, 0.1
# Two samples of the same rows are this many standard errors apart by chance.
_NOISE_ERRORS = 1
# Even in the logit, so that the probabilities of a rare class are resolved as well as any.
_PROBABILITIES = expit(np.linspace(-12, 12, 97))


@dataclass(frozen=True, eq=False)
class Cells:
    """The cells into which scores are cut: ranges of the predicted class, and then of the confidence in it.

    For two classes they are ranges of the second one's probability, and `by_score` is true.
    """

    edges: Floats
    by_score: bool = False

    @classmethod
    def of_predictions(cls, n_classes: int) -> "Cells":
        """One cell for each predicted class."""
        return cls((np.arange(n_classes - 1) + 0.5) * _GROUP_SPACING)

    def __len__(self) -> int:
        return len(self.edges) + 1

    def locate(self, scores: Floats | None, predicted: Indices) -> Indices:
        """The cell of each row."""
        return np.searchsorted(self.edges, _keys(scores, predicted))

    def ranks(self) -> Floats:
        """Where each cell lies among those of its predicted class, from -1 (least confident) to 1."""
        groups = (np.concatenate([[0], self.edges]) / _GROUP_SPACING + 0.5).astype(np.intp)
        sizes, firsts = np.bincount(groups)[groups], np.searchsorted(groups, groups)
        return np.asarray((2 * (np.arange(len(groups)) - firsts) + 1) / sizes - 1)

    def names(self, classes: Sequence[Label]) -> list[str]:
        names = []
        for low, high in pairwise([-_GROUP_SPACING / 2, *self.edges, np.inf]):
            group = int(low / _GROUP_SPACING + 0.5)
            ends = [_probability(end - group * _GROUP_SPACING) for end in (low, high)]
            span = " to ".join(ends)
            if self.by_score:
                names.append(f"P({classes[1]}) {span}")
            else:
                names.append(f"predicted {classes[group]}" + ("" if ends == ["0", "1"] else f" at {span}"))
        return names


def _cut_cells(holdout: Holdout, batch: ScoreSample, batch_rows: float) -> Cells:
    """Cut at quantiles of holdout and batch together, so that no cell is nearly empty on both sides.

    `batch_rows` is the number of independent rows that the batch counts for.
    """
    k, known = len(holdout.classes), holdout.predictions
    keys = np.concatenate([_keys(known.scores, known.predicted), _keys(batch.scores, batch.predicted)])
    keys, positions = np.unique(keys, return_inverse=True)
    batch_shares = batch.weights / batch.weights.sum()
    worth = holdout.effective_class_rows / holdout.class_rows

    def by_key(of_holdout: Floats, of_batch: Floats) -> Floats:
        return np.bincount(positions, np.concatenate([of_holdout[holdout.labels], of_batch])).astype(float)

    rows = by_key(worth, batch_shares * batch_rows)
    if k == 2:
        # Each class gets its own share of the cells, so that they are dense where a rare one lies.
        mass = by_key(1 / holdout.class_rows, batch_shares)
        return Cells(_quantile_edges(keys, mass, rows, _BINARY_CELLS), by_score=True)
    between = Cells.of_predictions(k).edges
    groups = np.split(np.arange(len(keys)), np.searchsorted(keys, between))
    within = [_quantile_edges(keys[group], rows[group], rows[group], _CELLS_PER_CLASS) for group in groups]
    return Cells(np.sort(np.concatenate([between, *within])))


def _keys(scores: Floats | None, predicted: Indices) -> Floats:
    if scores is None:
        return np.asarray(predicted * float(_GROUP_SPACING))
    if scores.shape[1] == 2:
        return _bins(scores[:, 0], scores[:, 1])
    confidence = scores[np.arange(len(scores)), predicted]
    return np.asarray(predicted * _GROUP_SPACING + _bins(1 - confidence, confidence))


def _bins(against: Floats, towards: Floats) -> Floats:
    logits = np.log((towards + 1e-30) / (np.maximum(against, 0) + 1e-30))
    return np.asarray(np.rint(np.arcsinh(LOGIT_STRETCH * logits) * BINS_PER_UNIT).clip(-_LAST_BIN, _LAST_BIN))


def _quantile_edges(keys: Floats, mass: Floats, rows: Floats, count: int) -> Floats:
    """Edges between the distinct, sorted `keys`, for up to `count` cells of about equal `mass`."""
    total = rows.sum()
    count = min(count, int(total // _ROWS_PER_CELL))
    if count < 2 or len(keys) < 2:
        return np.empty(0)
    # A score that many rows share fills one cell, and leaves the other cells to the rest.
    heaviest = np.sort(mass)[::-1][:count]
    rest = mass.sum() - np.cumsum(heaviest) + heaviest
    mass = np.minimum(mass, (rest / (count - np.arange(len(heaviest)))).min())
    reached, rows_below = np.cumsum(mass)[:-1] / mass.sum(), np.cumsum(rows)
    nearest = np.rint(np.interp(np.arange(1, count) / count, reached, np.arange(len(reached))))
    edges, last = [], 0.0
    for index in nearest.astype(np.intp):
        if min(rows_below[index] - last, total - rows_below[index]) >= _ROWS_PER_CELL / 2:
            edges.append((keys[index] + keys[index + 1]) // 2 + 0.5)
            last = rows_below[index]
    return np.array(edges, dtype=np.float64)


def _probability(position: float) -> str:
    if abs(position) > _LAST_BIN:
        return "1" if position > 0 else "0"
    value = 1 / (1 + np.exp(-np.sinh(position / BINS_PER_UNIT) / LOGIT_STRETCH))
    # Two digits of the distance to the nearer end, so that 0.9991 and 0.9997 stay apart.
    return f"{value:.{1 - int(np.floor(np.log10(min(value, 1 - value))))}f}"


@dataclass(frozen=True, eq=False)
class MixtureFit:
    """A batch's share of each cell, beside that of the best mixture of the holdout's classes, `mix`.

    `statistic` is Pearson's, counting the noise of both sides. `unexplained` is its excess over `degrees`,
    as a share of that excess when the mix is held at the source's. `pvalue` also looks at the smooth
    part of the residuals on its own, where most faults lie.
    """

    cells: Cells
    observed: Floats
    fitted: Floats
    statistic: float
    degrees: int
    pvalue: float
    unexplained: float
    mix: Floats

    @property
    def distance(self) -> float:
        """Total variation: the share of rows that would have to change cell."""
        return float(np.abs(self.observed - self.fitted).sum() / 2)

    @property
    def dispersion(self) -> float:
        """The statistic over its degrees of freedom: about 1 under label shift."""
        return self.statistic / self.degrees if self.degrees else 1.0

    @property
    def is_material(self) -> bool:
        """Whether the lack of fit is large enough to matter, in itself or beside the move."""
        return self.distance > _MATERIAL_DISTANCE or self.unexplained > _MATERIAL_SHARE_OF_MOVE


def fit_mixture(holdout: Holdout, summary: BatchSummary) -> MixtureFit:
    """Fit the batch as a mixture of the holdout's classes. The batch must have rows.

    With o the batch's share of each cell and T_y that of class y, `o = T f` is fitted for f >= 0 by weighted
    least squares. A cell's variance is `sum_y T_y (f_y / m + f_y^2 / n_y)`, with T smoothed. The p-value is
    twice the smaller of Pearson's and that of a linear and quadratic trend in confidence.
    """
    class_rows = holdout.effective_class_rows
    rows = counted_rows(summary.moments.effective_rows, class_rows)
    if holdout.predictions.scores is None or summary.sample is None:
        holdout = holdout.hard()
        cells, observed = Cells.of_predictions(len(class_rows)), summary.moments.counts / summary.rows
    else:
        cells = _cut_cells(holdout, summary.sample, rows)
        positions = cells.locate(summary.sample.scores, summary.sample.predicted)
        observed = np.bincount(positions, summary.sample.weights, len(cells)) / summary.rows
    tables, smoothed = _class_tables(holdout, cells)
    used = (observed > 0) | tables.any(axis=1)
    problem = Tables(tables[used], smoothed[used], observed[used], class_rows, rows)

    mix = problem.best_mix()
    residuals = problem.residuals(mix)
    statistic = residuals.pearson
    degrees = max(int(used.sum()) - int((mix > 0).sum()), 0)
    move = problem.residuals(holdout.source_prevalence).pearson - (used.sum() - 1)
    unexplained = max(statistic - degrees, 0.0) / max(move, 1.0)
    pvalue = _tail(statistic, degrees)
    if degrees > SMOOTH_ORDER:
        smooth = _tail(*residuals.smooth_part(mix, cells.ranks()[used]))
        pvalue = min(2 * pvalue, 2 * smooth, 1.0)
    mix = mix / mix.sum()
    return MixtureFit(cells, observed, tables @ mix, statistic, degrees, pvalue, min(unexplained, 1.0), mix)


def lack_of_fit(holdout: Holdout, summary: BatchSummary, fit: MixtureFit) -> float:
    """How far a row's calibrated probabilities lie from the mixture's, as a share of the model's log-loss.

    It is the Wasserstein distance, less a standard error at each probability. Rows that move between
    0.00007 and 0.00009 can change cell by the thousand, and count for nothing here.
    """
    weights, sample = holdout.row_weights(fit.mix), summary.sample
    loss = max(float(weights @ (entropies := entr(holdout.posteriors).sum(axis=1))), float(entropies.mean()))
    if holdout.calibration is None or sample is None:
        return fit.distance / loss
    expected = _shares_below(holdout.posteriors, weights)
    observed = _shares_below(holdout.calibration.posteriors(sample.scores), sample.weights / summary.rows)
    between = np.clip((expected + observed) / 2, 0, 1)
    noise = 1 / summary.moments.effective_rows + (fit.mix**2 / holdout.effective_class_rows).sum()
    gaps = np.maximum(
        np.abs(observed - expected) - _NOISE_ERRORS * np.sqrt(between * (1 - between) * noise), 0
    )
    # What one class gains another loses, so the sum over classes counts every move twice.
    return float((gaps @ np.gradient(_PROBABILITIES)).sum() / 2 / loss)


def _shares_below(posteriors: Floats, weights: Floats) -> Floats:
    """`[c, j]` is the share of the rows whose probability of class c is at most the j-th of the grid."""
    k, steps = posteriors.shape[1], len(_PROBABILITIES) + 1
    shares = np.zeros(k * steps)
    for block in blocks(*posteriors.shape):
        cells = np.searchsorted(_PROBABILITIES, posteriors[block]) + np.arange(k) * steps
        shares += np.bincount(cells.ravel(), np.repeat(weights[block], k), len(shares))
    return shares.reshape(k, steps).cumsum(axis=1)[:, :-1]


def _tail(statistic: float, degrees: int) -> float:
    return float(chdtrc(degrees, statistic)) if degrees else 1.0


def _class_tables(holdout: Holdout, cells: Cells) -> tuple[Floats, Floats]:
    """Each class's share of each cell (cells x classes): as counted, and smoothed by the calibration."""
    k = len(holdout.classes)
    positions: Indices = cells.locate(holdout.predictions.scores, holdout.predictions.predicted)
    counts = np.bincount(positions * k + holdout.labels, minlength=len(cells) * k).reshape(-1, k)
    # A small class can reach cells in which the holdout happens to hold none of its rows.
    smoothed = counts + group_sums(holdout.posteriors, positions, len(cells)) + 1e-3
    return counts / holdout.class_rows, smoothed / smoothed.sum(axis=0)
