"""Rows whose labels came late: as they arrive, and as the bounded sample that is kept of them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.calibration import fit_offset
from airflow_labelshift.stats.classes import as_column, encode_labels, has_label
from airflow_labelshift.stats.costs import size_classes, with_costs
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, log_losses, reweight_scores
from airflow_labelshift.stats.predictions import Measurement, Predictions, parse_predictions, take_columns
from airflow_labelshift.stats.sample import ScoreSample, spaced_rows
from airflow_labelshift.stats.segments.rows import Segments

# Evenly spaced within each class, this many rows give a loss to about 1%, and a gain more closely.
_KEPT_ROWS = 1000
# A segment's weights may be learnt from its rows alone, so each adds some, up to what a run may store.
_ROWS_PER_SEGMENT, _MOST_KEPT = 200, 6000
PENDING = -1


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
        """How many equally weighted rows would tell as much.

        That is Kish's figure, or less where the heavy rows are the uncertain ones, as in a holdback.
        """
        if not self.count:
            return 0.0
        weights, scores = self.weights, self.predictions.scores
        squares = weights @ weights / weights.sum()
        if scores is not None and np.ptp(weights):
            mass = weights * (1 + 1e-9 - np.einsum("ij,ij->i", scores, scores))
            squares = max(squares, mass @ weights / mass.sum())
        return float(weights.sum() / squares)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Rows of one batch with a model's predictions, and what is known of their labels by now.

    Attributes
    ----------
    labels
        Positions in the classes, or `PENDING`.
    chances
        Each row's chance of ever being labelled. With 0, its label is not believed.
    weights
        If the rows were thinned, how many each stands for.
    known_after
        The time from the batch to each label's arrival, on the gate's clock.
    default
        The class that a row turns out to have if no label comes.
    is_settled
        Whether no more labels are expected.
    """

    labels: Indices
    predictions: Predictions
    chances: Floats | None = None
    weights: Floats | None = None
    known_after: Floats | None = None
    default: int | None = None
    is_settled: bool = False

    def __post_init__(self) -> None:
        if self.chances is not None:
            own = self.chances[self.labels != PENDING]
            weights_from_chances(own[own != 0] if own.any() else own, what="sampling_probability")

    @cached_property
    def counts(self) -> Floats:
        return np.ones(len(self.labels)) if self.weights is None else self.weights

    @cached_property
    def _inverse_chances(self) -> Floats:
        chances = np.ones(len(self.labels)) if self.chances is None else self.chances
        return np.asarray(1 / np.where((chances > 0) & (chances <= 1), chances, np.inf))

    @cached_property
    def is_known(self) -> Mask:
        return np.asarray((self.labels != PENDING) & (self._inverse_chances > 0))

    @cached_property
    def known(self) -> Labels:
        """The rows that have a label."""
        rows, weights = self.is_known, self.counts * self._inverse_chances
        count = round(self.counts[rows].sum())
        return Labels(self.labels[rows], self.predictions.take(rows), weights[rows], count)

    def with_default(self) -> "Outcomes":
        """Return them with the default, if there is one, in place of each pending label."""
        if self.default is None:
            return self
        return replace(self, labels=np.where(self.labels == PENDING, self.default, self.labels))

    def stands_for(self, batch_rows: float) -> Floats:
        """Return how many of the batch's rows each stands for, pending ones too.

        If rows that were not drawn are given their chance as well, far too many seem to be. The pending ones
        then stand for what the known ones leave.
        """
        inverse = self._inverse_chances
        weights, is_unsure = self.counts * inverse, (self.labels == PENDING) & (inverse > 1)
        if not is_unsure.any() or weights.sum() <= batch_rows + 4 * np.sqrt(weights @ np.abs(inverse - 1)):
            return weights
        left = max(batch_rows - weights[~is_unsure].sum(), 1e-6)
        return np.where(is_unsure, self.counts * left / self.counts[is_unsure].sum(), weights)


def outcomes_from_arrays(
    y_true: Any,
    raw: Any,
    measurement: Measurement,
    chances: Any = None,
    segment: Any = None,
    columns: Any = None,
) -> Outcomes:
    """Return the rows, of which one with a missing label is pending. `raw` is labels or probabilities."""
    column, predictions = (
        as_column(y_true, what="The labels"),
        with_costs(parse_predictions(raw, measurement).by(segment), columns, measurement),
    )
    try:
        chances = None if chances is None else np.broadcast_to(np.asarray(chances, np.float64), len(column))
    except (TypeError, ValueError):
        raise DataError(
            f"sampling_probability must be one number, or one for each of the {len(column):,} rows."
        ) from None
    if len(column) != len(predictions) or not len(column):
        raise DataError(
            f"There are {len(column):,} labels but {len(predictions):,} predictions. Give both for the same "
            "rows, and for one at least."
        )
    labels, rows = np.full(len(column), PENDING), has_label(column)
    if rows.any():
        labels[rows] = encode_labels(column[rows], measurement.classes, what="The labels")
    return Outcomes(labels, predictions, chances)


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
    columns: dict[str, Floats] = field(default_factory=dict)

    def as_in(self, rows: "KeptRows | Predictions", at: Any = slice(None)) -> "KeptRows":
        """Return these rows with the segments and costs of the `rows` at those positions."""
        segments = rows.segments and rows.segments.take(at)
        return replace(self, segments=segments, columns=take_columns(rows.columns, at))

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
        labels = np.append(np.argsort(order), len(order))[self.labels]
        return replace(self, scores=self.scores[:, order], labels=labels, bias=self.bias[order])


def keep_rows(holdout: Holdout, rows: Labels, *, size: float) -> KeptRows:
    """Return a bounded sample of `rows`, worth `size` independent ones, with each class at its share."""
    kept, _ = keep_partial(holdout, rows, size=size)
    return with_bias(holdout, kept.scores, kept.labels, kept.weights).as_in(kept)


def keep_partial(holdout: Holdout, rows: Labels, *, size: float) -> tuple[KeptRows, Indices]:
    """Return such a sample with no bias fitted, and its positions. Pending rows get the label k."""
    scores, segments = holdout.scores_of(rows.predictions), rows.predictions.segments
    most = min(_KEPT_ROWS + _ROWS_PER_SEGMENT * len(segments.names if segments else ()), _MOST_KEPT)
    is_pending, parts, groups = rows.labels == PENDING, [], segments.codes if segments else None
    if rows.predictions.columns:  # A few large amounts are most of the cost, so they are kept apart.
        sizes = size_classes(rows.predictions.columns)
        groups = sizes if groups is None else groups * (sizes.max() + 1) + sizes
    for at, limit in ((np.flatnonzero(~is_pending), most), (np.flatnonzero(is_pending), most // 2)):
        classes = np.where(is_pending[at], rows.predictions.predicted[at], rows.labels[at])
        sample = ScoreSample(scores[at], classes, rows.weights[at])
        chosen, weights = np.arange(len(at)), sample.weights
        if len(at) > limit:
            chosen, weights = spaced_rows(sample, limit, None if groups is None else groups[at])
        parts.append((at[chosen], weights))
    kept, weights = (np.concatenate(each) for each in zip(*parts, strict=True))
    # In the precision in which they are stored, so that both stores give the same answers.
    scores = np.maximum(scores[kept], SMALLEST_PROBABILITY).astype(np.float32).astype(np.float64)
    labels, weights = rows.labels[kept] % (scores.shape[1] + 1), weights * (size / weights.sum())
    return KeptRows(scores, labels, weights, own_bias(holdout)).as_in(rows.predictions, kept), kept


def some_of(rows: KeptRows, kept: Mask, holdout: Holdout) -> KeptRows:
    some = with_bias(holdout, rows.scores[kept], rows.labels[kept], rows.weights[kept])
    return replace(some, columns=take_columns(rows.columns, kept))


def with_bias(holdout: Holdout, scores: Floats, labels: Indices, weights: Floats) -> KeptRows:
    own, size = own_bias(holdout), weights.sum()
    factors = fit_offset(reweight_scores(scores, np.exp(own)), labels, weights / size, rows=size)
    return KeptRows(scores, labels, weights, own + np.log(factors))
