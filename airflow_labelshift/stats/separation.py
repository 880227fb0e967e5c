"""Whether a model's output tells the classes apart."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import helmert

from airflow_labelshift.stats.arrays import Floats, Indices, group_sums
from airflow_labelshift.stats.predictions import Predictions

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Separation:
    """The change of mix that moves the output least: its size in standard errors, and its main classes."""

    z: float
    confused: tuple[int, int]


def measure_separation(predictions: Predictions, labels: Indices, effective_rows: Floats) -> Separation:
    """For two classes z is Welch's t. It is infinite where the output is constant within each class."""
    k, scores = predictions.n_classes, predictions.scores
    rows = np.bincount(labels, minlength=k)
    if scores is None:
        sums = np.bincount(labels * k + predictions.predicted, minlength=k * k).reshape(k, k).astype(float)
    else:
        sums = group_sums(scores, labels, k)
    means = sums / rows[:, None]
    contrasts = helmert(k)
    left, values, right = np.linalg.svd(contrasts @ means.T @ contrasts.T)
    output, mix = left[:, -1] @ contrasts, right[-1] @ contrasts
    first, second = sorted((int(mix.argmax()), int(mix.argmin())))
    if values[-1] < _ROUNDING:
        return Separation(0.0, (first, second))
    projected = output[predictions.predicted] if scores is None else scores @ output
    squares = np.bincount(labels, (projected - (means @ output)[labels]) ** 2, k)
    # One row shows no spread of its own, so it borrows the widest that the output allows.
    variances = np.where(rows > 1, squares / np.maximum(rows - 1, 1), np.ptp(projected) ** 2 / 4)
    error = np.sqrt(mix**2 @ (variances / effective_rows))
    return Separation(float(values[-1] / error) if error > _ROUNDING else np.inf, (first, second))
