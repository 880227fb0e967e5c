"""Faults that would mislead a comparison on the holdout: misread columns, and rows that were trained on."""

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from airflow_labelshift.errors import ModelError
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.gain import expected_gain
from airflow_labelshift.stats.holdout import Holdout

_STANDARD_ERRORS = 4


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


def overlap_warning(train: pd.DataFrame, holdout: pd.DataFrame) -> str | None:
    """Say so if more holdout rows occur in the training data than chance explains.

    With a few discrete features, equal rows are normal. A fresh row equals some training row about as
    often as a training row equals another one.
    """
    columns = [name for name in holdout.columns if name in train.columns]
    if not columns:
        return None
    seen, counts = np.unique(hash_rows(train[columns]), return_counts=True)
    shared = int(np.isin(hash_rows(holdout[columns]), seen).sum())
    chance = counts[counts > 1].sum() / len(train)
    noise = np.sqrt(chance * (1 - chance) * (1 / len(holdout) + 2 / len(train)))
    if shared / len(holdout) <= chance + 4 * noise + 0.001:
        return None
    return (
        f"{shared:,} of the holdout's {len(holdout):,} rows also occur in the training data. The confusion "
        "matrix and the comparison then flatter the model. Use a holdout that was never trained on."
    )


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
