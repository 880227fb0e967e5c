"""The one loss, in each of the policy's metrics, and the reweighting of scores."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.predictions import Predictions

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
    """Return the weights that a model is built with."""
    return np.asarray(np.maximum(weights, SMALLEST_WEIGHT * min(1.0, weights.max())))


def log_losses(scores: Floats) -> Floats:
    return -np.log(np.clip(scores, SMALLEST_PROBABILITY, 1))


@dataclass(frozen=True, eq=False)
class Loss:
    """Scores a model's predictions in one metric.

    `costs` is given for a metric of predicted classes: `costs[i, j]` is that of predicting j for class i.
    For each `(i, j, name)` in `by_column`, that cost is instead the row's own, from the predictions' columns.
    With an `offset`, each class's odds are first multiplied by it, and the likeliest class is predicted.
    """

    metric: str
    costs: Floats | None = None
    offset: Floats | None = None
    by_column: tuple[tuple[int, int, str], ...] = ()

    @classmethod
    def of(cls, policy: Policy, n_classes: int, *, offset: Floats | None = None) -> Self:
        """Return the policy's loss, with its costs checked against the number of classes."""
        costs = 1 - np.eye(n_classes) if policy.costs is None else np.array(policy.costs, object)
        if len(costs) != n_classes:
            raise ConfigurationError(
                f"costs has {len(costs)} rows, but the model has {n_classes} classes. "
                "Give one row and one column for each class."
            )
        cells = np.ndenumerate(costs) if policy.cost_columns else ()
        named = tuple((i, j, cost) for (i, j), cost in cells if isinstance(cost, str))
        for i, j, _ in named:
            costs[i, j] = 0
        return cls(
            policy.metric, costs.astype(np.float64) if policy.judges_decisions else None, offset, named
        )

    def by_label(self, predictions: Predictions) -> Floats:
        """Return n x k losses: `[i, y]` is that of row i were its label y.

        They are NaN if the metric needs probabilities and there are none. The Brier score is scikit-learn's:
        summed over the classes, and halved for two.
        """
        scores, predicted = predictions.scores, predictions.predicted
        if scores is not None and self.offset is not None:
            scores = reweight_scores(scores, self.offset)
            predicted = scores.argmax(axis=1)
        if self.costs is not None:
            losses = self.costs.T[predicted]
            for label, decision, name in self.by_column:
                losses[:, label] += predictions.columns[name] * (predicted == decision)
            return losses
        if scores is None:
            return np.full((len(predicted), predictions.n_classes), np.nan)
        if self.metric == "log_loss":
            return log_losses(scores)
        squares = np.einsum("ij,ij->i", scores, scores)[:, None]
        return np.asarray((squares - 2 * scores + 1) / (2 if predictions.n_classes == 2 else 1))

    def by_row(self, predictions: Predictions, labels: Indices) -> Floats:
        """Return the loss of each row, whose true class is at the position in `labels`."""
        return self.by_label(predictions)[np.arange(len(labels)), labels]

    def saved_by_flagging(self, predictions: Predictions, labels: Indices, positive: int) -> Floats:
        """Return what each row saves if it is predicted as the `positive` one of two classes."""
        passed, flagged = (
            self.by_row(replace(predictions, predicted=np.full(len(labels), at)), labels)
            for at in (1 - positive, positive)
        )
        return passed - flagged

    def mean(self, predictions: Predictions, labels: Indices, weights: Floats | None = None) -> float:
        return float(np.average(self.by_row(predictions, labels), weights=weights))
