"""How well a model did on labelled rows, as production saw it."""

import numpy as np

from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.losses import cost_matrix, row_losses
from airflow_labelshift.stats.predictions import Measurement

_CALIBRATION_BINS = 10


def measure_performance(rows: Labels, measurement: Measurement, policy: Policy) -> dict[str, float]:
    """Loss, accuracy, precision, recall, AUC and calibration error; NaN where one cannot be computed.

    With two classes they are the positive class's. With more, precision, recall and AUC are means over the
    classes, and calibration is that of the likeliest class.
    """
    labels, weights = rows.labels, rows.weights / rows.weights.sum()
    predicted, scores, k = rows.predictions.predicted, rows.predictions.scores, rows.predictions.n_classes
    reported = [measurement.positive] if k == 2 else list(range(k))
    hits = np.bincount(labels, weights * (predicted == labels), k)
    figures = dict.fromkeys(("loss", "auc", "calibration_error"), np.nan) | {"accuracy": float(hits.sum())}
    for name, side in (("precision", predicted), ("recall", labels)):
        totals = np.bincount(side, weights, k)
        figures[name] = _mean([hits[at] / totals[at] for at in reported if totals[at]])
    if policy.judges_decisions:
        figures["loss"] = float(weights @ cost_matrix(policy.costs, k)[labels, predicted])
    elif scores is not None:
        figures["loss"] = float(weights @ row_losses(scores, labels, measurement, policy))
    if scores is not None:
        present = [at for at in reported if 0 < (labels == at).sum() < len(labels)]
        figures["auc"] = _mean([_auc(scores[:, at], labels == at, weights) for at in present])
        claimed = np.full(len(labels), reported[0]) if k == 2 else scores.argmax(axis=1)
        figures["calibration_error"] = _calibration_error(scores, claimed, labels, weights)
    return figures


def _mean(values: list[float]) -> float:
    return float(np.mean(values)) if values else np.nan


def _auc(
    scores: Floats, is_positive: np.ndarray[tuple[int, ...], np.dtype[np.bool_]], weights: Floats
) -> float:
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = (np.bincount(ranks, weights * side) for side in (is_positive, ~is_positive))
    return float(positives @ (negatives.cumsum() - negatives / 2) / positives.sum() / negatives.sum())


def _calibration_error(scores: Floats, claimed: Indices, labels: Indices, weights: Floats) -> float:
    """The mean gap between probability and frequency, over bins of equal width."""
    chance = scores[np.arange(len(labels)), claimed]
    bins = np.minimum((chance * _CALIBRATION_BINS).astype(np.intp), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights * (chance - (labels == claimed)))).sum())
