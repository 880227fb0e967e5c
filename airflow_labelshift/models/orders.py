"""What a model is told, to save a correction of itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction.training import Rows
from airflow_labelshift.models.outputs import Layout


@dataclass(frozen=True)
class Adjustment:
    """All in the order of the model's score columns.

    ``labels`` spells each column's class as the model does. ``scores`` and ``chosen``, the column of each
    row's label, are the model's on ``sample``, whose rows may be made up. ``settings`` are the wrapper's:
    the ``transform`` as a dict, and the ``segment``'s column and position among the inputs.
    """

    settings: dict[str, Any]
    labels: list[Any]
    sample: pd.DataFrame
    is_made_up: bool
    scores: NDArray[np.float64]
    chosen: NDArray[np.intp] | None
    layout: Layout | None


@dataclass(frozen=True)
class Refitting:
    """``rows`` have features as they were read, and the labels as the model spells them.

    ``held_out`` are the holdout's features. With ``held_out_labels``, the refit must reproduce its base.
    """

    rows: Rows
    label: str
    held_out: pd.DataFrame
    held_out_labels: NDArray[Any] | None
    scored: bool | None
    train_fn: Callable[[Any, Any, Any], Any] | None
    allow_version_mismatch: bool
