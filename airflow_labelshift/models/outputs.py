"""Reading labels and probabilities out of whatever a model returns."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.wrapper import UNNAMED, columns_of, keys_of

_LABEL_NAME = re.compile(r"(y[_ ]?)?(pred(iction|icted|ict)?s?|hat)?[_ ]?(label|class)?s?", re.IGNORECASE)
_SCORE_NAME = re.compile(r"prob|score|^p(_|\d|$)", re.IGNORECASE)
# Single precision sends the odd row down another branch of a tree.
_TOLERANCE, _MOST_DIFFERENT = 0.01, 0.02


@dataclass(frozen=True)
class Layout:
    """Which columns of a model's output hold the label and the probabilities.

    With ``confidence``, the one score is that of each row's own label.
    """

    label: str | None
    scores: tuple[str, ...]
    confidence: bool = False


@dataclass(frozen=True)
class Answer:
    """One chunk's predictions. ``scores`` is n x k, or 1-D for one class of two.

    ``classes`` are those of the score columns, where the model names them.
    """

    labels: NDArray[Any] | None
    scores: NDArray[np.float64] | None
    classes: tuple[Any, ...] | None = None
    score_names: tuple[str, ...] = ()
    layout: Layout | None = None


def find_layout(columns: dict[str, NDArray[Any]], *, scored: bool | None) -> Layout:
    """Tell labels from scores. ``scored`` settles a column of only 0.0 and 1.0, which could be either."""
    for name, values in columns.items():
        if values.ndim not in (1, 2) or (_is_wide(values) and values.dtype.kind != "f"):
            _check_one_hot(name, values)
    if len(columns) == 1:
        ((name, values),) = columns.items()
        is_score = _is_wide(values) or _is_score(name, values, scored)
        return Layout(None, (name,)) if is_score else Layout(name, ())
    label = _find_label(columns)
    scores = _find_scores({name: values for name, values in columns.items() if name != label})
    if label is not None and len(scores) == 1 and not _is_wide(columns[scores[0]]):
        return _lone_score(label, scores[0], columns, scored)
    if label is None and not scores:
        raise ModelError(
            f"The model returns the columns {list(columns)}, and none can be read as the label or as "
            "probabilities. Name the label 'prediction', or start the probabilities' names with 'prob'."
        )
    return Layout(label, scores)


def read_output(output: Any, *, scored: bool | None) -> Answer:
    """The labels and scores in whatever a model returned."""
    columns = columns_of(output)
    layout = find_layout(columns, scored=scored)
    labels = None if layout.label is None else columns[layout.label].ravel()
    if not layout.scores:
        return Answer(labels, None, layout=layout)
    scores = np.column_stack([columns[name] for name in layout.scores]).astype(np.float64)
    names = layout.scores if scores.shape[1] == len(layout.scores) and UNNAMED not in columns else ()
    keys = keys_of(output, layout.scores[0]) if len(layout.scores) == 1 and scores.shape[1] > 1 else None
    return Answer(
        labels, scores[:, 0] if scores.shape[1] == 1 else scores, tuple(keys) if keys else None, names, layout
    )


def differences(ours: Answer, other: Answer) -> Any:
    """Whether each row differs, or None if the two have nothing to compare."""
    if ours.scores is not None and other.scores is not None and len(ours.scores) == len(other.scores):
        mine, theirs = (each.reshape(len(each), -1) for each in (ours.scores, other.scores))
        return (np.abs(mine[:, -theirs.shape[1] :] - theirs) > _TOLERANCE).any(axis=1)
    if ours.labels is not None and other.labels is not None and len(ours.labels) == len(other.labels):
        return np.array([mine != theirs for mine, theirs in zip(ours.labels.tolist(), other.labels.tolist())])
    return None


def are_many(differs: Any) -> bool:
    """Whether more rows differ than rounding explains."""
    return differs is not None and bool(differs.sum() > max(1, _MOST_DIFFERENT * len(differs)))


def _is_wide(values: NDArray[Any]) -> bool:
    return values.ndim == 2 and values.shape[1] > 1


def _check_one_hot(name: str, values: NDArray[Any]) -> None:
    if values.ndim != 2 or values.dtype.kind not in "biu" or (values.sum(axis=1) != 1).any():
        raise ModelError(
            f"The model returns {name or 'an array'} of {values.dtype} with the shape {values.shape}, as a "
            "multi-label model does. Label shift needs one label, or one row of probabilities, per row."
        )


def _is_score(name: str, values: NDArray[Any], scored: bool | None) -> bool:
    if values.dtype.kind != "f":
        return False
    if (values == np.round(values)).all():
        return bool(_SCORE_NAME.search(name)) if scored is None else scored
    if np.nanmin(values, initial=0) < -0.01 or np.nanmax(values, initial=1) > 1.01:
        raise ModelError(
            f"The model returns numbers from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}, which are "
            "neither labels nor probabilities. It is a regressor, or its logits need a sigmoid."
        )
    return True


def _find_label(columns: dict[str, NDArray[Any]]) -> str | None:
    discrete = [
        name
        for name, values in columns.items()
        if not _is_wide(values) and (values.dtype.kind != "f" or (values == np.round(values)).all())
    ]
    named = [name for name in discrete if _LABEL_NAME.fullmatch(name)]
    others = [name for name in discrete if columns[name].dtype.kind != "f"]
    if named:
        return named[0]
    return others[0] if len(others) == 1 and not re.search(r"(\b|_)id$", others[0], re.I) else None


def _find_scores(columns: dict[str, NDArray[Any]]) -> tuple[str, ...]:
    floats = [name for name, values in columns.items() if values.dtype.kind == "f"]
    wide = [name for name in floats if _is_wide(columns[name])]
    for group in (wide, floats):
        named = [name for name in group if _SCORE_NAME.search(name)]
        if group:
            return tuple(named or group)
    return ()


def _lone_score(label: str, name: str, columns: dict[str, NDArray[Any]], scored: bool | None) -> Layout:
    """A score beside a label is that of one fixed class, or of each row's own label.

    The latter is never below a half for two classes, and then tells both probabilities. For more classes it
    does not, and only the labels count.
    """
    scores, labels = columns[name].ravel(), columns[label].ravel()
    groups = [scores[labels == each] for each in set(labels.tolist())]
    if scored is False or (scored is None and len(groups) > 2):
        return Layout(label, ())
    if len(groups) != 2:
        is_own = "confidence" in name.lower() or scores.min(initial=1) >= 0.5
    else:  # A fixed class's score separates the labels.
        overlap = groups[0].max() >= groups[1].min() and groups[1].max() >= groups[0].min()
        is_own = scores.min() >= 0.5 and (overlap or "confidence" in name.lower())
    return Layout(label, (name,), bool(is_own))
