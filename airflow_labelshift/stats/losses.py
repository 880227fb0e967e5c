"""The loss of each labelled row, in each of the policy's metrics."""

from collections.abc import Sequence

import numpy as np

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.predictions import Measurement

# Trees give exact zeros; unclipped, one such row would make every comparison infinite.
SMALLEST_PROBABILITY = 1e-15
# An estimated share of 0 means "rare", not "impossible"; a weight of 0 would remove the class for good.
SMALLEST_WEIGHT = 0.01


def reweight_scores(scores: Floats, weights: Floats) -> Floats:
    """Multiply each class's odds by its weight. A row left with no mass keeps its scores."""
    weighted = scores * weights
    totals = weighted.sum(axis=1, keepdims=True)
    result: Floats = np.divide(weighted, totals, out=scores.astype(float), where=totals > 0)
    return result


def floored_weights(weights: Floats) -> Floats:
    """The weights that a model is built with."""
    return np.asarray(np.maximum(weights, SMALLEST_WEIGHT * min(1.0, weights.max())))


def cost_matrix(costs: Sequence[Sequence[float]] | None, n_classes: int) -> Floats:
    """The policy's costs, checked against the number of classes; without any, each error costs 1."""
    matrix = 1 - np.eye(n_classes) if costs is None else np.asarray(costs, dtype=np.float64)
    if matrix.shape != (n_classes, n_classes):
        raise ConfigurationError(
            f"costs has {len(matrix)} rows, but the model has {n_classes} classes. "
            "Give one row and one column for each class."
        )
    return matrix


def label_losses(scores: Floats, measurement: Measurement, policy: Policy) -> Floats:
    """``[i, y]`` is the loss of row i of n x k ``scores``, were its label y.

    The Brier score is scikit-learn's: summed over the classes, and halved for two.
    """
    n_classes = scores.shape[1]
    if policy.metric == "log_loss":
        losses = np.clip(scores, SMALLEST_PROBABILITY, 1)
        return np.asarray(np.negative(np.log(losses, out=losses), out=losses))
    if policy.metric == "brier":
        squares = np.einsum("ij,ij->i", scores, scores)[:, None]
        return np.asarray((squares - 2 * scores + 1) / (2 if n_classes == 2 else 1))
    return cost_matrix(policy.costs, n_classes).T[measurement.decide(scores)]


def row_losses(scores: Floats, labels: Indices, measurement: Measurement, policy: Policy) -> Floats:
    """The loss of each row, whose true class indices are ``labels``."""
    return label_losses(scores, measurement, policy)[np.arange(len(labels)), labels]
