"""How well a model does on weighted rows, as production sees it."""

from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices, Mask, finite
from airflow_labelshift.stats.costs import within_capacity
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Predictions

_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Performance:
    """A model's figures, each None where it cannot be computed.

    Precision and recall are the positive class's, or the mean over more than two classes. `loss` is in the
    policy's metric.
    """

    accuracy: float
    precision: float | None
    recall: float | None
    loss: float | None


def performance(
    predictions: Predictions, labels: Indices, weights: Floats, *, policy: Policy, positive: int | None
) -> Performance:
    """Return the figures for the class at the position `positive`, or with None the mean over the classes."""
    # Not scikit-learn's, whose checks cost more than all the rest of an audit, of which a run has a hundred.
    k, predicted = predictions.n_classes, predictions.predicted
    right = np.bincount(labels, weights * (predicted == labels), k)

    def rate(classes: Indices) -> float | None:
        totals = np.bincount(classes, weights, k)
        counted = [at for at in np.flatnonzero(totals) if positive in (None, at)]
        return float(np.mean(right[counted] / totals[counted])) if counted else None

    loss = Loss.of(policy, k).mean(predictions, labels, weights)
    return Performance(float(right.sum() / weights.sum()), rate(predicted), rate(labels), finite(loss))


def area_under_curve(scores: Floats, is_member: Mask, weights: Floats) -> float:
    """Return the chance that a member scores above another row, with a tie as a half."""
    _, ranks = np.unique(scores, return_inverse=True)
    own, rest = (np.bincount(ranks, weights * side) for side in (is_member, ~is_member))
    return float(own @ (np.cumsum(rest) - rest / 2) / own.sum() / rest.sum())


def as_acted_on(rows: Labels, policy: Policy, *, batch_rows: int, positive: int) -> Labels:
    """Return a fair sample of a batch of `batch_rows` rows, with its predictions within the capacity."""
    queued = within_capacity(rows.predictions, rows.weights, policy.capacity_of(batch_rows), positive)
    return replace(rows, predictions=queued)


def measure_performance(rows: Labels, *, policy: Policy, positive: int | None) -> dict[str, float | None]:
    """Return the fields of `performance`, with the AUC and the calibration error.

    Over several classes, the AUC is the mean of each against the rest, and calibration is the likeliest's.
    """
    labels, scores, weights = rows.labels, rows.predictions.scores, rows.weights / rows.weights.sum()
    figures = vars(performance(rows.predictions, labels, weights, policy=policy, positive=positive))
    if scores is None:
        return {**figures, "auc": None, "calibration_error": None}
    present = np.unique(labels)
    areas = [
        area_under_curve(scores[:, at], labels == at, weights)
        for at in present
        if len(present) > 1 and positive in (None, at)
    ]
    claimed = scores.argmax(axis=1) if positive is None else np.full(len(labels), positive)
    chance = scores[np.arange(len(labels)), claimed]
    bins = np.minimum((chance * _CALIBRATION_BINS).astype(np.intp), _CALIBRATION_BINS - 1)
    error = np.abs(np.bincount(bins, weights * (chance - (labels == claimed)))).sum()
    return {**figures, "auc": float(np.mean(areas)) if areas else None, "calibration_error": float(error)}
