"""Faults that would mislead a comparison on the holdout: misread columns, and rows that were trained on."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.gain import expected_gain
from airflow_labelshift.stats.holdout import Holdout

_STANDARD_ERRORS = 4
# Shared rows count if chance gives as many this rarely, and if they are this share of some class.
_BY_CHANCE, _LEAST_SHARED = 1e-6, 0.01
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d"


class HashedRows(NamedTuple):
    """A hash of each row's features, and the position of its class."""

    hashes: NDArray[np.uint64]
    labels: Indices


def check_column_order(holdout: Holdout) -> None:
    """Refuse scores that clearly fit the holdout's labels better in another order.

    Unnamed columns are taken in the order of the classes, and a lone score as the positive class's. If that
    is wrong, a correction raises the wrong odds, and still wins a comparison that shares the misreading.
    """
    scores, labels, classes = holdout.predictions.scores, holdout.labels, holdout.classes
    # A renewal has its parent's order, and may rightly have unlearnt what the holdout shows.
    if scores is None or holdout.is_of_renewal:
        return
    means = np.array([scores[labels == index].mean(axis=0) for index in range(len(classes))])
    # Each column on its own scale, or a rare class's would count for nothing.
    scale = np.maximum(holdout.source_prevalence @ means, 1e-12)
    _, column_of = scipy.optimize.linear_sum_assignment(means / scale, maximize=True)
    as_read, reordered = (
        scores[np.arange(len(labels)), at] / scale[at] for at in (labels, column_of[labels])
    )
    gain = expected_gain(reordered, as_read, labels, prevalence=np.full(len(classes), 1 / len(classes)))
    if gain.value > _STANDARD_ERRORS * gain.standard_error:
        found = [classes[index] for index in np.argsort(column_of)]
        lone = f" If it returns one score, pass positive_class={classes[1 - holdout.measurement.positive]!r}."
        raise ModelError(
            f"The model's probabilities were read as those of {show(classes)}, but on the holdout they "
            f"behave as those of {show(found)}, so a correction would move the wrong odds. Pass classes in "
            f"the order of its columns.{lone if len(classes) == 2 else ''}"
        )


def count_shared(holdout: HashedRows, other: HashedRows) -> int:
    """Return how many of the holdout's rows are among the `other` rows, or 0 if chance explains them.

    With few discrete features, equal rows are normal. But if both sets were drawn independently, a row that
    occurs just twice is split between them no more often than two rows of its class that are picked blindly.
    """
    labels = np.concatenate([holdout.labels, other.labels])
    keys = np.concatenate([holdout.hashes, other.hashes]) + labels.astype(np.uint64)
    _, first, distinct = np.unique(keys, return_index=True, return_inverse=True)
    here, there = (np.bincount(at, minlength=len(first)) for at in np.split(distinct, [len(holdout.labels)]))
    classes = labels[first]

    def by_class(counts: NDArray[np.integer | np.bool_]) -> Floats:
        return np.bincount(classes, counts).astype(np.float64)

    held, others, shared = by_class(here), by_class(there), by_class(here * (there > 0))
    is_material = shared > _LEAST_SHARED * np.minimum(held, others)
    # Whatever was repeated or left out on the other side, the holdout's own repeats limit how many of its
    # rows any set of this many distinct rows can match, by the Cauchy-Schwarz inequality.
    pairs = by_class(here * (here - 1) // 2)
    most = np.sqrt(2 * by_class(there > 0)) * (np.sqrt(pairs) + _STANDARD_ERRORS)
    # If only the holdout has repeats, they may have been removed from the other side.
    is_comparable = (there > 1).any() or not pairs.any()
    twice = classes[here + there == 2]
    is_surprising = False
    if is_comparable and len(twice):
        blindly = (2 * held * others)[twice] / ((held + others) * (held + others - 1))[twice]
        split = ((here == 1) & (there == 1)).sum()
        is_surprising = scipy.stats.binom.sf(split - 1, len(twice), blindly.mean()) < _BY_CHANCE
    return int(shared.sum()) if (is_material & (is_surprising | (shared > most))).any() else 0


def check_unseen(holdout: HashedRows, training: HashedRows, place: str) -> None:
    """Refuse a holdout that has rows of the `training` data, which are in `place`."""
    if not (shared := count_shared(holdout, training)):
        return
    raise DataError(
        f"{shared:,} of the holdout's {len(holdout.labels):,} rows also occur in the training data "
        f"({place}), more than chance explains. A model scores the rows that it was trained on too well, so "
        "every estimate and comparison would be wrong. Keep the two apart."
    )


def hash_features(frame: pd.DataFrame, labels: Indices, columns: list[str]) -> HashedRows:
    """Hash the `columns` of labelled rows, so that equal rows match whichever format they were read from."""
    plain = {}
    for name in columns:
        column = frame[name]
        if column.dtype == "category":
            column = pd.Series(np.asarray(column), index=column.index)
        # A text file's times stay text if they have offsets.
        if column.dtype.kind == "M" or column.dropna()[:1].astype(str).str.match(_ISO_TIME).any():
            times = pd.to_datetime(column, utc=True, format="ISO8601", errors="coerce")
            column = times.dt.strftime("%Y%m%d%H%M%S%f").mask(
                times.isna() & column.notna(), column.astype(str)
            )
        plain[name] = column
    return HashedRows(hash_rows(pd.DataFrame(plain, index=frame.index)), labels)


def hash_rows(frame: pd.DataFrame) -> NDArray[np.uint64]:
    hashes = np.zeros(len(frame), dtype=np.uint64)
    for _, column in frame.items():
        if column.dtype.kind in "biuf":
            # One side may have come through CSV or been stored in single precision.
            values = column.to_numpy(dtype=np.float32, na_value=np.nan)
        elif isinstance(column.iloc[0], np.ndarray):
            values = np.array([np.asarray(row).tobytes().hex() for row in column], dtype=object)
        else:
            values = column.astype(str).to_numpy(dtype=object, na_value="")
        hashes = hashes * np.uint64(1_000_003) + pd.util.hash_array(values)
    return hashes
