"""How well a model does on weighted rows, as production sees it."""

from dataclasses import dataclass

import numpy as np

from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices, finite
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
    from sklearn.metrics import accuracy_score, precision_recall_fscore_support

    k, predicted = predictions.n_classes, predictions.predicted
    precision, recall, *_ = precision_recall_fscore_support(
        labels,
        predicted,
        labels=np.arange(k) if positive is None else [positive],
        average="macro",
        sample_weight=weights,
        zero_division=np.nan,
    )
    loss = Loss.of(policy, k).mean(predictions, labels, weights)
    accuracy = float(accuracy_score(labels, predicted, sample_weight=weights))
    return Performance(accuracy, finite(precision), finite(recall), finite(loss))


def measure_performance(rows: Labels, *, policy: Policy, positive: int | None) -> dict[str, float | None]:
    """Return the fields of `performance`, with the AUC and the calibration error.

    Over several classes, the AUC is the mean of each against the rest, and calibration is the likeliest's.
    """
    from sklearn.metrics import roc_auc_score

    labels, scores, weights = rows.labels, rows.predictions.scores, rows.weights / rows.weights.sum()
    figures = vars(performance(rows.predictions, labels, weights, policy=policy, positive=positive))
    if scores is None:
        return {**figures, "auc": None, "calibration_error": None}
    present = np.unique(labels)
    areas = [
        roc_auc_score(labels == at, scores[:, at], sample_weight=weights)
        for at in present
        if len(present) > 1 and positive in (None, at)
    ]
    claimed = scores.argmax(axis=1) if positive is None else np.full(len(labels), positive)
    chance = scores[np.arange(len(labels)), claimed]
    bins = np.minimum((chance * _CALIBRATION_BINS).astype(np.intp), _CALIBRATION_BINS - 1)
    error = np.abs(np.bincount(bins, weights * (chance - (labels == claimed)))).sum()
    return {**figures, "auc": float(np.mean(areas)) if areas else None, "calibration_error": float(error)}
