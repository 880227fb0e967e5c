"""Rows whose labels came late: as they arrive, and as the bounded sample that is kept of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.calibration import fit_offset
from airflow_labelshift.stats.classes import as_column, encode_labels, has_label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, log_losses, reweight_scores
from airflow_labelshift.stats.predictions import Measurement, Predictions, parse_predictions
from airflow_labelshift.stats.sample import ScoreSample, spaced_rows
from airflow_labelshift.stats.segments.rows import Segments

# Evenly spaced within each class, this many rows give a loss to about 1%, and a gain more closely.
_KEPT_ROWS = 1000
# A segment's weights may be learnt from its rows alone, so each adds some, up to what a run may store.
_ROWS_PER_SEGMENT, _MOST_KEPT = 200, 6000


@dataclass(frozen=True, eq=False)
class Labels:
    """Labelled rows of one batch, with a model's predictions on them.

    `weights` are how many of the batch's rows each stands for, on any scale. `count` is how many rows
    were labelled, of which these may be a part.
    """

    labels: Indices
    predictions: Predictions
    weights: Floats
    count: int

    @property
    def effective_rows(self) -> float:
        """Kish's: how many equally weighted rows would tell as much."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights)) if self.count else 0.0


def labels_from_arrays(
    y_true: Any, raw: Any, measurement: Measurement, chances: Any = None, segment: Any = None
) -> Labels:
    """The rows whose label is not missing. `raw` is predicted labels or probabilities."""
    column, predictions = (
        as_column(y_true, what="The labels"),
        parse_predictions(raw, measurement).by(segment),
    )
    try:
        chances = np.broadcast_to(np.asarray(1 if chances is None else chances, np.float64), len(column))
    except (TypeError, ValueError):
        raise DataError(
            f"sampling_probability must be one number, or one for each of the {len(column):,} rows."
        ) from None
    if len(column) != len(predictions):
        raise DataError(
            f"There are {len(column):,} labels but {len(predictions):,} predictions. Give both for the same "
            "rows."
        )
    if not len(rows := np.flatnonzero(has_label(column))):
        raise DataError(f"None of the {len(column):,} rows has a label. Call again once some have.")
    labels = encode_labels(column[rows], measurement.classes, what="The labels")
    weights = weights_from_chances(chances[rows], what="sampling_probability")
    return Labels(labels, predictions.take(rows), weights, len(rows))


def weights_from_chances(chances: Floats, *, what: str) -> Floats:
    if (bad := ~((chances > 0) & (chances <= 1))).any():
        raise DataError(
            f"{what} is {chances[bad][0]:g} in {bad.sum():,} labelled row(s). Each needs its chance of being "
            "labelled, above 0 and at most 1. For a plain random sample, leave sampling_probability out."
        )
    return 1 / chances


def own_bias(holdout: Holdout) -> Floats:
    """The logarithm of the base's own offset."""
    return np.zeros(len(holdout.classes)) if holdout.offset is None else np.log(holdout.offset)


@dataclass(frozen=True, eq=False)
class KeptRows:
    """Base scores and labels. The weights sum to the independent rows that the batch's labels are worth.

    `bias` is the logarithm of the factors on the base's odds that calibrate it on these rows.
    """

    scores: Floats
    labels: Indices
    weights: Floats
    bias: Floats
    segments: Segments | None = None

    @property
    def size(self) -> float:
        return float(self.weights.sum())

    def at(self, bias: Floats) -> Floats:
        return reweight_scores(self.scores, np.exp(bias))

    def log_loss(self, bias: Floats) -> float:
        right = self.at(bias)[np.arange(len(self.labels)), self.labels]
        return float(self.weights @ log_losses(right) / self.size)

    def information(self, bias: Floats) -> Floats:
        """The curvature of the summed log-loss in the bias."""
        fitted = self.at(bias)
        mass = fitted * self.weights[:, None]
        return np.asarray(np.diag(mass.sum(axis=0)) - mass.T @ fitted)

    @cached_property
    def normal_equations(self) -> tuple[Floats, Floats]:
        """`A` and `c` such that, near `bias`, the log-loss is least where `A b = c`. Batches add."""
        curvature = self.information(self.bias)
        unexplained = np.bincount(self.labels, self.weights, len(self.bias)) - self.weights @ self.at(
            self.bias
        )
        return curvature, curvature @ self.bias + unexplained

    def reordered(self, order: list[int]) -> "KeptRows":
        labels = np.argsort(order)[self.labels]
        return replace(self, scores=self.scores[:, order], labels=labels, bias=self.bias[order])


def keep_rows(holdout: Holdout, rows: Labels, *, size: float) -> KeptRows:
    """A bounded sample of `rows`, worth `size` independent ones, in which each class keeps its share."""
    sample, segments = (
        ScoreSample(holdout.scores_of(rows.predictions), rows.labels, rows.weights),
        rows.predictions.segments,
    )
    most = min(_KEPT_ROWS + _ROWS_PER_SEGMENT * len(segments.names if segments else ()), _MOST_KEPT)
    kept, weights = np.arange(len(sample)), sample.weights
    if len(sample) > most:
        kept, weights = spaced_rows(sample, most, segments.codes if segments else None)
    # In the precision in which they are stored, so that both stores give the same answers.
    scores = np.maximum(sample.scores[kept], SMALLEST_PROBABILITY).astype(np.float32).astype(np.float64)
    found = _with_bias(holdout, scores, rows.labels[kept], weights * (size / weights.sum()))
    return replace(found, segments=segments and segments.take(kept))


def some_of(rows: KeptRows, kept: Mask, holdout: Holdout) -> KeptRows:
    return _with_bias(holdout, rows.scores[kept], rows.labels[kept], rows.weights[kept])


def _with_bias(holdout: Holdout, scores: Floats, labels: Indices, weights: Floats) -> KeptRows:
    own, size = own_bias(holdout), weights.sum()
    factors = fit_offset(reweight_scores(scores, np.exp(own)), labels, weights / size, rows=size)
    return KeptRows(scores, labels, weights, own + np.log(factors))
