"""The checked weights and rows that a candidate is built from, and the record of how it was made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.classes import Label, encode_labels
from airflow_labelshift.stats.losses import floored_weights


@dataclass(frozen=True, kw_only=True)
class Build:
    """How a candidate was made, and what its user should know.

    One with a ``fault`` must not serve. An adjustment predicts the class in ``cut`` from that score up, or
    without one the likeliest.
    """

    method: str
    form: str | None = None
    source: str | None = None
    weights: tuple[float, ...] | None = None
    training_rows: int | None = None
    effective_sample_size: float | None = None
    warnings: tuple[str, ...] = ()
    fault: str | None = None
    cut: tuple[Label, float] | None = None


def class_weights(weights: Mapping[Any, float], classes: Sequence[Label]) -> NDArray[np.float64]:
    """``weights`` in the order of ``classes``, checked, with none so small that it drops a class."""
    if not isinstance(weights, Mapping):
        raise DataError(f"weights is a {type(weights).__name__}; pass a mapping from each label to a weight.")
    mismatch = (
        f"There are weights for the labels {list(weights)}, but the data has the classes {list(classes)}. "
        "Each class needs one weight, and each weight needs rows of its class."
    )
    try:
        positions = encode_labels(list(weights), tuple(classes), what="the weights' labels")
    except DataError as error:
        raise DataError(mismatch) from error
    if sorted(positions) != list(range(len(classes))):
        raise DataError(mismatch)
    ordered = _non_negative(list(weights.values()), "weights")[np.argsort(positions)]
    return floored_weights(ordered)


def weighted_rows(X: Any, y: Any, weights: Mapping[Any, float], sample_weight: Any = None) -> Rows:
    """Check a training set and give each row the weight of its class."""
    labels = np.asarray(y)
    labels = labels.ravel() if labels.ndim == 2 and labels.shape[1] == 1 else labels
    length = X.shape[0] if hasattr(X, "shape") else len(X)
    if labels.shape != (length,) or not length:
        raise DataError(f"X has {length} rows and y has the shape {labels.shape}; give one label per row.")
    try:
        classes, index = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise DataError("y has missing labels or labels of mixed types; give each row one label.") from error
    if (classes != classes).any():
        raise DataError(f"y has {int((labels != labels).sum())} missing labels; drop or label those rows.")
    own = None if sample_weight is None else _non_negative(sample_weight, "sample_weight")
    if own is not None and own.shape != labels.shape:
        raise DataError(f"sample_weight has the shape {own.shape}, but there are {length} rows.")
    if own is not None and (empty := classes[np.bincount(index, weights=own) == 0].tolist()):
        raise DataError(f"sample_weight is 0 on every row of the classes {empty}, which would drop them.")
    return Rows(X, labels, class_weights(weights, classes.tolist())[index], own)


def _non_negative(values: Any, name: str) -> NDArray[np.float64]:
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be numbers: {error}.") from error
    if (bad := array[~(np.isfinite(array) & (array >= 0))]).size:
        raise DataError(f"{name} holds {bad[0]}; every weight must be a finite number, 0 or more.")
    if not array.any():
        raise DataError(f"{name} is 0 everywhere; at least one weight must be above 0.")
    return array
