"""Whether the way in which we feed a model changes what it predicts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.outputs import Answer

CHECKED_ROWS, FEWEST_ROWS = 500, 20
# Single precision sends the odd row down another branch of a tree.
_TOLERANCE, _MOST_DIFFERENT = 0.01, 0.02


def check_agreement(ours: Callable[[], Answer], references: Iterable[Callable[[], Answer]]) -> None:
    """Refuse unless our answer is that of the first reference which has one."""
    found = ours()
    for reference in references:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                differs = _differences(found, reference())
        except Exception:
            continue
        if differs is None:
            continue
        # A model that answers at random agrees with nothing, not even with itself.
        if differs.sum() > max(1, _MOST_DIFFERENT * len(differs)) and not np.any(_differences(found, ours())):
            raise ModelError(
                f"As the gate would feed it, the model predicts otherwise for {differs.sum()} of "
                f"{len(differs)} rows than it does when given those rows directly, so any measurement would "
                "mislead. Check that its signature has the types that it was trained on and no params that "
                "change its output."
            )
        return


def _differences(ours: Answer, other: Answer) -> Any:
    """Whether each row differs, or None if the two have nothing to compare."""
    if ours.scores is not None and other.scores is not None and len(ours.scores) == len(other.scores):
        theirs = other.scores.reshape(len(other.scores), -1)
        return (np.abs(ours.scores[:, -theirs.shape[1] :] - theirs) > _TOLERANCE).any(axis=1)
    if ours.labels is not None and other.labels is not None and len(ours.labels) == len(other.labels):
        return np.array([mine != theirs for mine, theirs in zip(ours.labels.tolist(), other.labels.tolist())])
    return None


def differ(first: Callable[[], Answer], second: Callable[[], Answer]) -> bool:
    """False also where either has no answer."""
    try:
        return bool(np.any(_differences(first(), second())))
    except ModelError:
        return False
