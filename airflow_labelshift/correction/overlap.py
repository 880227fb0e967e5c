"""Holdout rows that the model was trained on."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def overlap_warning(train: pd.DataFrame, holdout: pd.DataFrame) -> str | None:
    """Say so if more holdout rows occur in the training data than chance explains.

    With a few discrete features, equal rows are normal. A fresh row equals some training row about as
    often as a training row equals another one.
    """
    columns = [name for name in holdout.columns if name in train.columns]
    if not columns:
        return None
    seen, counts = np.unique(_hash_rows(train[columns]), return_counts=True)
    shared = int(np.isin(_hash_rows(holdout[columns]), seen).sum())
    chance = counts[counts > 1].sum() / len(train)
    noise = np.sqrt(chance * (1 - chance) * (1 / len(holdout) + 2 / len(train)))
    if shared / len(holdout) <= chance + 4 * noise + 0.001:
        return None
    return (
        f"{shared:,} of the holdout's {len(holdout):,} rows also occur in the training data. The confusion "
        "matrix and the comparison then flatter the model. Use a holdout that was never trained on."
    )


def _hash_rows(frame: pd.DataFrame) -> NDArray[np.uint64]:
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
