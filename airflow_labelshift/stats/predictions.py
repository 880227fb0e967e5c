"""The settings that say how to read a model's output, and that output, checked and in class order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.stats.arrays import Floats, Indices, blocks, group_sums, row_argmax, row_sums
from airflow_labelshift.stats.classes import (
    Label,
    as_array,
    encode_labels,
    positive_index,
    resolve_classes,
    show,
)
from airflow_labelshift.stats.segments.rows import Segments, as_segments, join_segments

_RANGE_TOLERANCE = 1e-3
# Single precision blurs any finer rounding.
_MOST_DECIMALS = 6


@dataclass(frozen=True)
class Measurement:
    """The user's settings. Measuring a holdout fills in `classes` and `scored`.

    `label`, `entity` and `segment` name columns. `source_prevalence` is {label: share}, shares in the order
    of `classes`, or the positive class's share. `scored` says whether the model gives probabilities, which
    a chunk of only 0.0 and 1.0 cannot show. `check_columns` is True for all the model's inputs, or names.
    `weights_by_segment` says that the model is given the segment, so that a correction can differ by it.
    `costs` are the policy's, and `cost_columns` hold each row's own.
    """

    classes: Sequence[Label] = ()
    _: KW_ONLY
    threshold: float | None = None
    positive_class: Label | None = None
    source_prevalence: Any = None
    label: str = "label"
    entity: str | None = None
    scored: bool | None = None
    check_columns: bool | Sequence[str] = True
    segment: str | None = None
    weights_by_segment: bool = False
    costs: Sequence[Sequence[float | str]] | None = None
    cost_columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.segment == self.label:
            raise ConfigurationError(
                f"segment and label are both {self.label!r}, but a batch has no labels. Name another column."
            )

    def with_classes(self, labels: Any, found: Sequence[Label] | None = None) -> "Measurement":
        """Fill in the classes: those stated, or else those `found` in the model, or else the sorted labels.

        Unless they were stated, refuse costs that seem written for a positive class that sorts last.
        """
        classes, costs = resolve_classes(labels, self.classes or found), self.costs or ()
        if not self.classes and self.positive_class is not None and len(classes) == len(costs) == 2:
            miss, alarm = costs[0][1], costs[1][0]
            is_first = positive_index(classes, self.positive_class) == 0
            if is_first and not isinstance(miss, str) and (isinstance(alarm, str) or alarm > miss):
                raise ConfigurationError(
                    f"costs follows the order of the classes, {show(classes)}. So it says that a missed "
                    f"{classes[0]!r} costs {miss!r}, and a false alarm {alarm!r}. Swap the two, or if that "
                    "is what you mean, say so by giving classes in this order."
                )
        return replace(self, classes=classes)

    @property
    def positive(self) -> int:
        """The position of the positive class."""
        return positive_index(self.classes, self.positive_class)

    def decide(self, scores: Floats) -> Indices:
        """Each row's predicted class: the positive one from `threshold` up, or else the likeliest."""
        if self.threshold is not None:
            return np.where(scores[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)
        return row_argmax(scores)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The predicted class of each row, as a position, and the n x k probabilities if there are any.

    `columns` are the rows' own costs, by the name that the policy gives them.
    """

    predicted: Indices
    scores: Floats | None
    n_classes: int
    segments: Segments | None = None
    columns: Mapping[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.predicted)

    def take(self, rows: Any) -> "Predictions":
        scores = None if self.scores is None else self.scores[rows]
        segments, columns = self.segments and self.segments.take(rows), take_columns(self.columns, rows)
        return Predictions(self.predicted[rows], scores, self.n_classes, segments, columns)

    def on_rows_of(self, other: "Predictions") -> "Predictions":
        """Return these predictions with the segments and costs that `other` has for the same rows."""
        return replace(self, segments=other.segments, columns=other.columns)

    def scores_or_one_hot(self) -> Floats:
        return np.eye(self.n_classes)[self.predicted] if self.scores is None else self.scores

    def sums_by(self, groups: Indices, n_groups: int, weights: Floats | None = None) -> Floats:
        """Return the weighted sum of `scores_or_one_hot` in each group, as groups x classes."""
        k, scores = self.n_classes, self.scores
        if scores is None:
            counts = np.bincount(groups * k + self.predicted, weights, n_groups * k)
            return counts.reshape(-1, k).astype(np.float64)
        return group_sums(scores if weights is None else scores * weights[:, None], groups, n_groups)

    def by(self, segment: Any) -> "Predictions":
        """Return these predictions with `segment`, one value per row, or unchanged if it is None."""
        return self if segment is None else replace(self, segments=as_segments(segment, len(self)))


def take_columns(columns: Mapping[str, Floats], rows: Any) -> dict[str, Floats]:
    return {name: values[rows] for name, values in columns.items()}


def as_predictions(measurement: Measurement, *, labels: Any = None, scores: Any = None) -> Predictions:
    """Check predicted labels, probabilities (n x k, or the positive class's alone), or both.

    A threshold decides each row's class; without one its label does, and without that its probabilities.
    """
    classes = measurement.classes
    checked = None if scores is None else _probabilities(scores, classes, measurement.positive)
    _check_threshold(measurement, checked)
    if labels is not None and measurement.threshold is None:
        predicted = encode_labels(labels, classes, what="The predictions")
    elif checked is None:
        raise DataError("There are no predictions. Give predicted labels or probabilities.")
    else:
        predicted = measurement.decide(checked)
    if checked is not None and len(checked) != len(predicted):
        raise DataError(
            f"There are {len(predicted):,} predicted labels but {len(checked):,} rows of probabilities. "
            "Give both for the same rows."
        )
    return Predictions(predicted, checked, len(classes))


def parse_predictions(raw: Any, measurement: Measurement) -> Predictions:
    """Read n labels, n probabilities of the positive class of two, or n x k that follow `classes`."""
    classes, names = measurement.classes, list(getattr(raw, "columns", ()))
    array = as_array(raw)
    if array.shape == (0,):
        array = np.empty((0, len(classes)))
    if len(classes) == 2 and is_lone_score(array, classes, is_expected=measurement.threshold is not None):
        return as_predictions(measurement, scores=array)
    if not holds_scores(array):
        return as_predictions(measurement, labels=array)
    if all(isinstance(name, str) for name in names) and sorted(names) == sorted(map(str, classes)):
        # A frame that names its columns after the classes means what it says.
        array = array[:, [names.index(str(label)) for label in classes]]
    return as_predictions(measurement, scores=array)


def holds_scores(array: np.ndarray[Any, Any]) -> bool:
    return array.ndim > 2 or (array.ndim == 2 and array.shape[1] != 1)


def is_lone_score(
    array: np.ndarray[Any, Any], classes: Sequence[Label] = (), *, is_expected: bool = False
) -> bool:
    """Whether one column holds fractions that are no class. If scores are expected, 0.0 and 1.0 will do."""
    if array.dtype == object and all(isinstance(value, float | Decimal) for value in array.flat):
        array = array.astype(np.float64)  # as a database's driver gives its numbers
    if array.dtype.kind != "f" or array.ndim == 0 or holds_scores(array):
        return False
    fractions = array[np.abs(array - array.round()) > 0]
    named = [label for label in classes if isinstance(label, float)]
    return is_expected or not np.isin(fractions, named).all()


def concatenate(parts: Iterable[Predictions]) -> Predictions:
    listed = list(parts)
    if not listed:
        raise DataError("There are no rows to predict on. Check the source.")
    filled = [part for part in listed if len(part)] or listed[:1]
    if len({(part.n_classes, part.scores is None) for part in filled}) > 1:
        raise DataError(
            "The parts differ in their classes or in having probabilities. Use one model for all."
        )
    scores = [part.scores for part in filled if part.scores is not None]
    predicted = np.concatenate([part.predicted for part in filled])
    segments = [part.segments for part in listed if part.segments]
    joined = join_segments(segments) if all(part.segments for part in filled) else None
    names = [name for name in filled[0].columns if all(name in part.columns for part in filled)]
    columns = {name: np.concatenate([part.columns[name] for part in filled]) for name in names}
    return Predictions(
        predicted, np.concatenate(scores) if scores else None, filled[0].n_classes, joined, columns
    )


def _check_threshold(measurement: Measurement, scores: Floats | None) -> None:
    classes, threshold = measurement.classes, measurement.threshold
    if threshold is None:
        return
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= threshold <= 1:
        raise ConfigurationError(f"threshold is {threshold!r}; it must be a number from 0 to 1.")
    if len(classes) != 2:
        raise ConfigurationError(f"threshold needs two classes, but they are {show(classes)}. Leave it out.")
    if scores is None:
        raise ConfigurationError(
            "threshold needs probabilities, but the predictions are labels. "
            "Give probabilities, or leave it out."
        )


def _probabilities(raw: Any, classes: Sequence[Label], positive: int) -> Floats:
    try:
        scores = np.ascontiguousarray(raw, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"The probabilities must be numbers, one per class and row: {error}") from error
    if len(classes) == 2 and scores.shape[1:] in ((), (1,)):
        alone = _in_range(scores.reshape(-1))
        return np.column_stack((1 - alone, alone) if positive else (alone, 1 - alone))
    if scores.shape[1:] != (len(classes),):
        raise DataError(_shape_message(scores.shape, classes))
    scores = _in_range(scores)
    if len(scores):
        _check_sums(scores)
    return scores


def _shape_message(shape: tuple[int, ...], classes: Sequence[Label]) -> str:
    found = f"The probabilities have shape {shape}, but {len(classes)} classes {show(classes)} need "
    found += f"({shape[0]}, {len(classes)}). "
    if len(shape) > 2:
        return found + "Multi-label and multi-output models are not supported."
    if len(shape) == 2 and shape[1] > len(classes):
        absent = [column for column in range(shape[1]) if column not in classes]
        guess = f" (by position, {show(absent)})" if len(absent) == shape[1] - len(classes) else ""
        return found + f"If a class is missing from the holdout{guess}, add labelled rows of it."
    return found + "Give one column per class, in that order."


def _in_range(scores: Floats) -> Floats:
    # One pass instead of two: as bits, negative numbers and NaN lie above 1.
    if scores.view(np.uint64).max(initial=0) <= np.float64(1).view(np.uint64):
        return scores
    low, high = scores.min(initial=0), scores.max(initial=1)
    if np.isnan(low):
        rows = np.flatnonzero(np.isnan(scores).reshape(len(scores), -1).any(axis=1))
        raise DataError(
            f"The probabilities are NaN in {len(rows):,} of {len(scores):,} rows, "
            f"first in row {rows[0]}. Check the model's inputs in those rows."
        )
    if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
        raise DataError(
            f"The probabilities hold {low if low < -_RANGE_TOLERANCE else high:.6g}, outside 0 to 1. "
            "Apply softmax to logits, and divide percentages by 100; a regressor cannot be measured."
        )
    return np.clip(scores, 0, 1) if low < 0 or high > 1 else scores


def count_decimals(scores: Floats) -> int | None:
    """The decimals to which all the probabilities were rounded, or None if they were not."""

    def are_rounded_to(decimals: int) -> bool:
        # A few rows settle it for scores that were never rounded.
        for block in (slice(16), *blocks(len(scores), scores[:1].size or 1)):
            units = scores[block] * 10**decimals
            whole = np.rint(units)
            units -= whole
            # A score that would round to 0 must be 0.
            if (np.abs(units, out=units) > np.minimum(whole, 1e-7 * 10**decimals, out=whole)).any():
                return False
        return True

    return next((each for each in range(1, _MOST_DECIMALS + 1) if are_rounded_to(each)), None)


def round_scores(predictions: Predictions, measurement: Measurement, decimals: int) -> Predictions:
    """Round the probabilities to `decimals`. A label that followed from the scores is decided again."""
    scores, predicted, decide = predictions.scores, predictions.predicted, measurement.decide
    assert scores is not None
    rounded = scores.round(decimals)
    decided = np.where(predicted == decide(scores), decide(rounded), predicted)
    return replace(predictions, predicted=decided, scores=rounded)


def _check_sums(scores: Floats) -> None:
    sums, k = row_sums(scores), scores.shape[1]
    # Wide enough for half precision, and for a few probabilities that were logged with two decimals.
    tolerance = min(0.0051 * k, 0.05)
    if max(sums.max() - 1, 1 - sums.min()) <= tolerance:
        return
    # Rounding takes at most half a unit from any probability, and adds to none that it leaves at 0.
    half = 0.51 * 0.1 ** max(decimals, 2) if (decimals := count_decimals(scores)) else 0.0
    least = max(1 - max(tolerance, half * k), half)
    is_off = (sums < least) | (sums > 1 + np.maximum(tolerance, half * (scores > 0).sum(axis=1)))
    if is_off.any():
        row = is_off.argmax()
        raise DataError(
            f"The probabilities in row {row} sum to {sums[row]:.6g}, not 1. Give the column of every class; "
            "multi-label models are not supported."
        )
