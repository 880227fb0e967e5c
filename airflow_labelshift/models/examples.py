"""Rows to try a model on, for a gate that never sees its features."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.models.loading import LoadedModel

_ROWS = 2000
_TEXT_ROWS = 20
_FILLERS = {"text": "text", "boolean": False, "clock": pd.Timestamp("2020-01-01")}


def made_up_rows(model: LoadedModel) -> pd.DataFrame:
    """Rows that the model accepts: variations on its input example, the example, or rows of its signature.

    There may be none for an estimator, which names its classes without being asked.
    """
    example = _example(model)
    rows = _TEXT_ROWS if model.text_classifier is not None else _ROWS
    attempts = [] if example is None else [_varied(example, rows), example]
    for frame in [*attempts, _varied(_from_signature(model), rows)]:
        with suppress(LabelShiftError):
            # Unchecked: how rows that nobody sends would be cast says nothing.
            if frame.shape[1] and np.isfinite(_scores(model.answer(frame, check=False))).all():
                return frame
    if model.classes:
        return _from_signature(model).iloc[:0]
    raise ModelError(
        "Adjusting this model needs some rows to try it on, but the holdout has only logged scores, and the "
        "model no input example that it accepts. Add its input columns to the holdout, or log it with "
        "input_example."
    )


def _scores(answer: Any) -> Any:
    return 0 if answer.scores is None else answer.scores


def _example(model: LoadedModel) -> pd.DataFrame | None:
    with suppress(Exception):
        example = model.pyfunc.metadata.load_input_example(str(model.directory))
        if isinstance(example, np.ndarray):
            example = example.reshape(len(example), -1)
        if len(frame := pd.DataFrame(example)):
            return frame
    return None


def _from_signature(model: LoadedModel) -> pd.DataFrame:
    if model.columns is not None:
        kinds = {name: model.types.get(name, "float") for name in model.columns}
        return pd.DataFrame(
            {name: [_FILLERS.get(kind, 0.0 if kind == "float" else 0)] for name, kind in kinds.items()}
        )
    if model.text_classifier is not None:
        return pd.DataFrame({"text": [_FILLERS["text"]]})
    schema = model.pyfunc.metadata.get_input_schema()
    if schema is not None:
        width = np.prod(schema.inputs[0].shape[1:]) if schema.is_tensor_spec() else len(schema.inputs)
    else:
        width = getattr(model.raw, "n_features_in_", 0)
    return pd.DataFrame(np.zeros((1, max(int(width), 0))))


def _varied(example: pd.DataFrame, rows: int) -> pd.DataFrame:
    """The example's values in new combinations, with noise of many sizes on its fractional numbers."""
    random = np.random.default_rng(0)
    columns = {}
    for name, values in example.items():
        drawn = values.iloc[random.integers(len(values), size=rows)].reset_index(drop=True)
        if drawn.dtype.kind == "f":
            scale = (np.nanmax(np.abs(values), initial=0) or 1) * 10 ** random.uniform(-1, 0.7, rows)
            drawn = (drawn + scale * random.normal(size=rows)).astype(drawn.dtype)
        columns[name] = drawn
    return pd.DataFrame(columns)
