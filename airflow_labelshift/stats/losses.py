"""The loss of each labelled row, in each of the policy's metrics."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import METRICS

# Trees give exact zeros; unclipped, one such row would make every comparison infinite.
SMALLEST_PROBABILITY = 1e-15


def reweight_scores(scores: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Multiply each class's odds by its weight. A row left with no mass keeps its scores."""
    weighted = scores * weights
    totals = weighted.sum(axis=1, keepdims=True)
    result: NDArray[np.float64] = np.divide(weighted, totals, out=scores.astype(float), where=totals > 0)
    return result


def decide(
    scores: NDArray[np.float64], *, threshold: float | None = None, positive: int = -1
) -> NDArray[np.intp]:
    """The predicted class of each row: the likeliest, or the cut at ``threshold`` of a binary model."""
    if threshold is None:
        return np.asarray(scores.argmax(axis=1), dtype=np.intp)
    positive %= 2
    return np.where(scores[:, positive] >= threshold, positive, 1 - positive).astype(np.intp)


def cost_matrix(costs: Sequence[Sequence[float]] | None, n_classes: int) -> NDArray[np.float64]:
    """The policy's costs, checked against the number of classes; without any, each error costs 1."""
    matrix = 1 - np.eye(n_classes) if costs is None else np.asarray(costs, dtype=np.float64)
    if matrix.shape != (n_classes, n_classes):
        raise ConfigurationError(
            f"costs has {len(matrix)} rows, but the model has {n_classes} classes. "
            "Give one row and one column for each class."
        )
    return matrix


def label_losses(
    scores: NDArray[np.float64],
    *,
    metric: str,
    costs: Sequence[Sequence[float]] | None = None,
    threshold: float | None = None,
    positive: int = -1,
) -> NDArray[np.float64]:
    """``[i, y]`` is the loss of row i of n x k ``scores``, were its label y.

    ``threshold`` and ``positive`` (a class index) matter only to "error_rate" and "cost". The Brier score
    is scikit-learn's: summed over the classes, and halved for two.
    """
    n_classes = scores.shape[1]
    if metric == "log_loss":
        return np.asarray(-np.log(np.clip(scores, SMALLEST_PROBABILITY, 1)))
    if metric == "brier":
        squares = np.einsum("ij,ij->i", scores, scores)[:, None]
        return np.asarray((squares - 2 * scores + 1) / (2 if n_classes == 2 else 1))
    if metric in ("error_rate", "cost"):
        matrix = cost_matrix(costs if metric == "cost" else None, n_classes)
        return matrix.T[decide(scores, threshold=threshold, positive=positive)]
    raise ConfigurationError(f"metric is {metric!r}; choose one of {METRICS}.")


def row_losses(
    scores: NDArray[np.float64],
    labels: NDArray[np.intp],
    *,
    metric: str,
    costs: Sequence[Sequence[float]] | None = None,
    threshold: float | None = None,
    positive: int = -1,
) -> NDArray[np.float64]:
    """The loss of each row, whose true class indices are ``labels``."""
    losses = label_losses(scores, metric=metric, costs=costs, threshold=threshold, positive=positive)
    return losses[np.arange(len(labels)), labels]
