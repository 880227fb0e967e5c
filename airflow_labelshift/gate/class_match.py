"""Whether each class still gets the scores that it got on the holdout. This needs labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels

_SCORE_CELLS = 8
_LEAST_EXPECTED = 4


@dataclass(frozen=True, eq=False)
class ClassMatch:
    """Per class, a p-value and the largest gap in shares; both NaN where a class has too few rows."""

    pvalue: float | None
    pvalues: Floats
    distances: Floats


def match_classes(holdout: Holdout, rows: Labels, *, design_effect: float = 1.0) -> ClassMatch:
    """Chi-square tests of each class's predicted labels and, given probabilities, of its own score."""
    k, labels, predictions = len(holdout.classes), rows.labels, rows.predictions
    known, soft = (
        holdout.predictions,
        holdout.predictions.scores is not None and predictions.scores is not None,
    )
    # Statistic, degrees of freedom and distance, for each kind of table and each class.
    results = np.zeros((3, 1 + soft, k))
    for label in range(k):
        before, now = holdout.labels == label, labels == label
        if not now.any():
            continue
        weights = rows.weights[now]
        worth = (
            np.full(before.sum(), holdout.effective_class_rows[label] / before.sum()),
            # A class may lack its few heavy rows by chance, so no row counts for more than if all were heavy.
            weights / rows.weights.max() / design_effect,
        )
        table = _table((known.predicted[before], predictions.predicted[now]), worth, k)
        by_size = np.argsort(-table.sum(axis=0), kind="stable")
        results[:, 0, label] = _compare(table[:, by_size])
        if known.scores is not None and predictions.scores is not None:
            table = _score_table(known.scores[before, label], predictions.scores[now, label], worth)
            results[:, 1, label] = _compare(table)
    statistics, degrees, distances = results
    tested = degrees.any(axis=0)
    pvalues = np.minimum(_tail(statistics, degrees).min(axis=0) * len(degrees), 1)
    # One class that changed much, or many that changed a little.
    summed = _tail(statistics.sum(axis=1), degrees.sum(axis=1)).min() * len(degrees)
    overall = min(2 * summed, 2 * pvalues.min() * tested.sum(), 1.0)
    return ClassMatch(
        float(overall) if tested.any() else None,
        np.where(tested, pvalues, np.nan),
        np.where(tested, distances.max(axis=0), np.nan),
    )


def _table(cells: Sequence[Indices], worth: Sequence[Floats], size: int) -> Floats:
    return np.array([np.bincount(side, weights, size) for side, weights in zip(cells, worth, strict=True)])


def _score_table(before: Floats, now: Floats, worth: Sequence[Floats]) -> Floats:
    # Rounded, so that a tie on one side is a tie on the other, whatever precision each was stored in.
    sides = [np.log((side + 1e-6) / (1 + 1e-6 - side)).round(3) for side in (before, now)]
    edges = np.unique(np.quantile(np.concatenate(sides), np.arange(1, _SCORE_CELLS) / _SCORE_CELLS))
    # An edge is a cell of its own, since many rows may share that very score.
    cells = [np.searchsorted(edges, side) + np.searchsorted(edges, side, side="right") for side in sides]
    return _table(cells, worth, 2 * len(edges) + 1)


def _compare(table: Floats) -> tuple[float, int, float]:
    """Pearson's statistic of a two-row table, its degrees of freedom and its largest cumulative gap."""
    totals = table.sum(axis=1, keepdims=True)
    least = _LEAST_EXPECTED * totals.sum() / totals.min()
    starts, held = [0], 0.0
    for column, count in enumerate(table.sum(axis=0)):
        if held >= least:
            starts.append(column)
            held = 0.0
        held += count
    merged = np.add.reduceat(table, starts if held >= least else starts[:-1] or [0], axis=1)
    expected = totals * merged.sum(axis=0) / totals.sum()
    gaps = np.cumsum(merged[0] / totals[0] - merged[1] / totals[1])
    return float(((merged - expected) ** 2 / expected).sum()), merged.shape[1] - 1, float(np.abs(gaps).max())


def _tail(statistics: Floats, degrees: Floats) -> Floats:
    return np.where(degrees > 0, chdtrc(np.maximum(degrees, 1), statistics), 1.0)
