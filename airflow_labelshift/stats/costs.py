"""Costs that differ by row, and a limit on how many rows can be acted on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, normalise_rows
from airflow_labelshift.stats.classes import as_column, show
from airflow_labelshift.stats.predictions import Measurement, Predictions

# No amount in any currency is this large, so such a value is an id or stands for "unknown".
_LARGEST_COST = 1e15
# Bins 4% wide, which is finer than a batch can tell its mean amount.
_BINS_PER_DOUBLING = 16
# The largest twentieth of log-normal amounts holds most of their mean's variance.
_UNCAPPED = 0.95


def with_costs(predictions: Predictions, given: Any, measurement: Measurement) -> Predictions:
    """Return the predictions with checked copies of the cost columns, from a mapping or a frame."""
    if not (names := measurement.cost_columns):
        return predictions
    found = list(getattr(given, "keys", tuple)())
    if missing := [name for name in names if name not in found]:
        raise DataError(
            f"The policy's costs name the column {missing[0]!r}, but the columns given are "
            f"{show(found) if found else 'none'}. Pass columns={{{missing[0]!r}: values}}."
        )
    return replace(
        predictions, columns={name: _checked(given[name], name, len(predictions)) for name in names}
    )


def _checked(values: Any, name: str, rows: int) -> Floats:
    try:
        costs = as_column(values, what=f"The costs in {name!r}").astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"The costs in {name!r} must be numbers, with no gaps: {error}") from None
    if len(costs) != rows:
        raise DataError(f"There are {len(costs):,} values of {name!r} for {rows:,} rows. Give one for each.")
    for is_bad, fault, remedy in (
        (np.isnan(costs), "missing", "Fill them in, with 0 where nothing is at stake"),
        (costs < 0, "negative", "Use 0 for a refund, or its size if that is what can be lost"),
        (costs >= _LARGEST_COST, f"{_LARGEST_COST:g} or more", "Replace such stand-ins with real amounts"),
    ):
        if is_bad.any():
            raise DataError(
                f"The cost in {name!r} is {fault} in {is_bad.sum():,} of {rows:,} rows, first in row "
                f"{is_bad.argmax()}. Each row needs a number of at least 0. {remedy}."
            )
    return costs


def size_counts(costs: Floats, weights: Floats | None = None) -> dict[int, float]:
    """Return a histogram of the costs above 0, on a logarithmic scale. Those of two chunks add up."""
    is_counted = costs > 0
    if not is_counted.any():
        return {}
    bins = np.rint(_BINS_PER_DOUBLING * np.log2(costs[is_counted])).astype(np.intp)
    counts = np.bincount(bins - bins.min(), None if weights is None else weights[is_counted])
    filled = np.flatnonzero(counts)
    return dict(zip((filled + bins.min()).tolist(), counts[filled].astype(float).tolist(), strict=True))


def growth(counts: Mapping[int, float], costs: Floats, weights: Floats) -> float:
    """Return how many times as large as the weighted `costs` those in the histogram `counts` are.

    It is a ratio of winsorised means, which neither one huge amount nor many tiny ones move far.
    """
    usual = size_counts(costs, weights)
    return _winsorised_mean(counts) / _winsorised_mean(usual) if counts and usual else 1.0


def _winsorised_mean(counts: Mapping[int, float]) -> float:
    bins, rows = np.array(sorted(counts.items())).T
    cap = bins[np.searchsorted(np.cumsum(rows), _UNCAPPED * rows.sum())]
    return float(np.average(2 ** (np.minimum(bins, cap) / _BINS_PER_DOUBLING), weights=rows))


def size_classes(columns: Mapping[str, Floats]) -> Indices:
    """Group rows so that the large costs within a group differ by about a factor of 2."""
    largest = np.max([costs / max(costs.mean(), 1e-300) for costs in columns.values()], axis=0)
    return np.asarray(np.log2(1 + largest), np.intp)


def given_costs(
    posteriors: Floats, columns: Mapping[str, Floats], labels: Indices, weights: Floats
) -> Floats:
    """Return each row's class probabilities once its costs are known too, as these labelled rows have them.

    Frauds are often larger than other payments with their score, and would otherwise be counted too cheaply.
    """
    if not columns:
        return posteriors
    sizes, k = size_classes(columns), posteriors.shape[1]
    table = np.bincount(sizes * k + labels, weights / weights.mean(), (sizes.max() + 1) * k).reshape(-1, k)
    table += table.sum(axis=1, keepdims=True) / len(labels)  # One imagined row keeps every size possible.
    return normalise_rows(posteriors * (table / table.sum(axis=0))[sizes] + 1e-300)


def within_capacity(
    predictions: Predictions, weights: Floats, share: float | None, positive: int
) -> Predictions:
    """Return the predictions as they are acted on, if only `share` of the weighted rows can be.

    Of the rows predicted as the class `positive`, the highest scores go first. The rest get their next class.
    """
    flagged = np.flatnonzero(predictions.predicted == positive)
    if share is None or weights[flagged].sum() <= share * weights.sum():
        return predictions
    scores = predictions.scores_or_one_hot()
    # Rows often come sorted by label, so ties are broken at random, but alike for every model.
    turns = np.random.default_rng(0).random(len(weights))
    queue = flagged[np.lexsort((turns[flagged], -scores[flagged, positive]))]
    left = queue[np.cumsum(weights[queue]) - weights[queue] / 2 > share * weights.sum()]
    predicted, others = predictions.predicted.copy(), scores[left]
    others[:, positive] = -1
    predicted[left] = others.argmax(axis=1)
    return replace(predictions, predicted=predicted)
