"""A classifier whose probabilities pass through a `Transform`.

A copy of this file ships inside each adjusted model, beside one of `transforms.py`. It imports nothing else
from the package that wrote it.
"""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction.transforms import transform_from_dict

BASE_FOLDER = "base"
SETTINGS_FILE = "adjustment.json"
UNNAMED = ""


def corrector(data: Any, settings: dict[str, Any]) -> Callable[[Any], Any]:
    """Return the function that corrects the n x k probabilities of these rows, keeping their precision.

    Call it before the base, which may change its input.
    """
    transform = transform_from_dict(settings["transform"])
    segments = _segments_in(data, **settings["segment"]) if transform.by_segment else None

    def correct(scores: Any) -> Any:
        scores = np.asarray(scores)
        corrected = transform.apply(scores.astype(np.float64), segments)
        return corrected.astype(scores.dtype) if scores.dtype.kind == "f" else corrected

    return correct


def _segments_in(data: Any, column: str, position: int) -> Any:
    if isinstance(data, (dict, pd.DataFrame)) and column in data:
        values = data[column]
    else:
        values = pd.DataFrame(data).iloc[:, position]
    codes, distinct = pd.factorize(values if isinstance(values, pd.Series) else pd.Series(np.ravel(values)))
    keys = [segment_key(each) for each in [*distinct, ""]]
    return SimpleNamespace(keys=keys, codes=codes % len(keys))  # A gap has the code -1.


def segment_key(value: Any) -> str:
    """As the gate spells a segment."""
    value = value.item() if isinstance(value, np.generic) else value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    text = re.sub(" 00:00:00$", "", text)
    return (
        re.sub(r"(?i)^(-?\d+(?=\.0+$)|true|false)(\.0+)?$", lambda found: found[1].title(), text)
        or "(missing)"
    )


def choose(scores: Any, cut: float | None) -> Any:
    """The column to predict: the likeliest, or of two the second wherever it reaches ``cut``."""
    return scores.argmax(axis=1) if cut is None else (scores[:, 1] >= cut).astype(np.intp)


def raw_model(pyfunc: Any) -> Any:
    """The estimator, booster or pipeline inside a loaded model, or None."""
    if hasattr(pyfunc, "get_raw_model"):
        try:
            return pyfunc.get_raw_model()
        except NotImplementedError:
            return None
    # MLflow's releases from before that method can no longer change their private names.
    inner = pyfunc._model_impl
    if hasattr(inner, "get_raw_model"):
        return inner.get_raw_model()
    names = ("sklearn_model", "lgb_model", "xgb_model", "cb_model", "pipeline")
    return next((vars(inner)[name] for name in names if name in getattr(inner, "__dict__", {})), inner)


def default_params(pyfunc: Any) -> dict[str, Any]:
    """The params in a loaded model's signature, which MLflow before 2.6 does not have."""
    schema = getattr(pyfunc.metadata.signature, "params", None)
    return {spec.name: spec.default for spec in schema.params} if schema else {}


def class_scores(pipeline: Any, data: Any, config: dict[str, Any]) -> Any:
    """A transformers text classifier's probability of every class. MLflow asks only for the likeliest."""
    if isinstance(data, pd.DataFrame) and data.shape[1] > 1:
        texts = data.to_dict("records")
    else:
        texts = np.asarray(data, dtype=object).ravel().tolist()
    return in_class_order(pipeline(texts, **{**config, "top_k": None}), pipeline.model.config.id2label)


def in_class_order(ranked: Any, names: dict[int, str]) -> Any:
    """The n x k probabilities in a text classifier's lists of labels with their scores."""
    found = [{each["label"]: each["score"] for each in row} for row in ranked]
    return np.array([[row[names[index]] for index in range(len(names))] for row in found])


def _named(output: Any) -> dict[str, Any]:
    if isinstance(output, list) and output and isinstance(output[0], dict):
        output = pd.DataFrame(output)
    named = output.items() if isinstance(output, (dict, pd.DataFrame)) else [(UNNAMED, output)]
    return {str(name): np.asarray(values) for name, values in named}


def _keys(array: Any) -> list[Any] | None:
    """The classes of a column of ``{class: probability}``."""
    first = array.flat[0] if array.dtype == object and array.size else None
    is_mapping = isinstance(first, dict) and all(isinstance(p, (float, np.floating)) for p in first.values())
    return sorted(first) if first is not None and is_mapping else None


def keys_of(output: Any, name: str) -> list[Any] | None:
    """The classes that a column names itself, in the order in which `columns_of` gives them."""
    return _keys(_named(output)[name])


def columns_of(output: Any) -> dict[str, Any]:
    """Whatever a model returned, as named arrays with one entry or one vector per row."""
    columns = {}
    for name, array in _named(output).items():
        if keys := _keys(array):
            array = np.array([[row[key] for key in keys] for row in array.flat])
        elif array.dtype == object and array.size and isinstance(array.flat[0], (list, tuple, np.ndarray)):
            array = np.stack(list(array))
        columns[name] = array
    return columns


def _like(original: Any, values: Any) -> Any:
    """``values`` in the container and shape of ``original``."""
    if keys := _keys(np.asarray(original)):
        rows = [dict(zip(keys, row)) for row in values.tolist()]
        if not isinstance(original, (pd.Series, np.ndarray)):
            return rows
        values = np.array(rows, dtype=object)
    if isinstance(original, pd.Series):
        if original.dtype == object and len(original) and np.ndim(original.iloc[0]):
            return pd.Series(values.tolist(), index=original.index, name=original.name)
        return pd.Series(values.ravel(), index=original.index, name=original.name)
    shaped = values.reshape(np.shape(original))
    return shaped.tolist() if isinstance(original, list) else shaped


def _with_columns(output: Any, changed: dict[str, Any]) -> Any:
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return _with_columns(pd.DataFrame(output), changed).to_dict("records")
    if not isinstance(output, (dict, pd.DataFrame)):
        return _like(output, changed[UNNAMED])
    result = output.copy()
    for name in list(output):
        if str(name) in changed:
            result[name] = _like(output[name], changed[str(name)])
    return result


class PriorAdjustedClassifier:
    """A fitted estimator whose probabilities are corrected. The transform follows its ``classes_``."""

    def __init__(self, estimator: Any, settings: dict[str, Any]) -> None:
        self.estimator = estimator
        self.settings = settings
        self.cut = settings.get("cut")

    def __getattr__(self, name: str) -> Any:
        # Fitted attributes such as classes_ are the base's. Its other methods would skip the weights.
        if name.endswith("_") and not name.startswith("_"):
            return getattr(self.estimator, name)
        raise AttributeError(f"A prior-adjusted model has no {name!r}; its base model is in `.estimator`.")

    def __sklearn_tags__(self) -> Any:
        return self.estimator.__sklearn_tags__()

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def fit(self, X: Any, y: Any) -> None:
        raise TypeError("A prior-adjusted model cannot be fitted; its base model is in `.estimator`.")

    def predict_proba(self, X: Any, **options: Any) -> Any:
        return corrector(X, self.settings)(self.estimator.predict_proba(X, **options))

    def predict_log_proba(self, X: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any, **options: Any) -> Any:
        return np.asarray(self.estimator.classes_)[choose(self.predict_proba(X, **options), self.cut)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return float(np.average(self.predict(X) == np.asarray(y), weights=sample_weight))


class _AdjustedEstimator:
    """Serves a base whose flavour holds an estimator with ``predict_proba``."""

    def __init__(self, base: Any, settings: dict[str, Any]) -> None:
        self._model = PriorAdjustedClassifier(raw_model(base), settings)
        self._method = settings["method"]
        self._labels_as_column = settings["labels_as_column"]

    def get_raw_model(self) -> PriorAdjustedClassifier:
        return self._model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        output = getattr(self._model, self._method)(data)
        return output.reshape(-1, 1) if self._labels_as_column else output


class _AdjustedTextClassifier:
    """Serves a transformers text classifier, whose answer names only the likeliest classes."""

    def __init__(self, base: Any, settings: dict[str, Any]) -> None:
        self.pipeline = raw_model(base)
        self._settings = settings
        self.config = dict(base.model_config or {})

    def get_raw_model(self) -> _AdjustedTextClassifier:
        return self

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        config, names = {**self.config, **(params or {})}, self.pipeline.model.config.id2label
        scores = class_scores(self.pipeline, data, config)
        if not np.allclose(scores.sum(axis=1), 1, atol=0.01):
            raise ValueError("Under these params the scores are no probabilities, and cannot be adjusted.")
        ranked = [
            [
                {"label": names[index], "score": row[index]}
                for index in np.argsort(-row, kind="stable").tolist()
            ]
            for row in corrector(data, self._settings)(scores)
        ]
        return pd.DataFrame([row[: config["top_k"]] if "top_k" in config else row[0] for row in ranked])


def scores_in(columns: dict[str, Any], settings: dict[str, Any]) -> Any:
    """The n x k probabilities in a model's usual output."""
    scores = np.column_stack([columns[name] for name in settings["score_columns"]])
    if settings.get("confidence"):
        is_second = columns[settings["label_column"]].reshape(-1, 1) == settings["labels"][1]
        scores = np.where(is_second, scores, 1 - scores)
    return np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores


class _AdjustedOutput:
    """Serves any other base, by rewriting the probabilities and the label in its output.

    Under other params than its defaults, the base is asked twice. Each column must then hold the
    probabilities that the defaults give or their labels, or else be as it is under the defaults.
    """

    def __init__(self, base: Any, settings: dict[str, Any]) -> None:
        self._base = base
        self._settings = settings
        self.unadjusted = raw_model(base)

    def get_raw_model(self) -> _AdjustedOutput:
        return self

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        settings, correct = self._settings, corrector(data, self._settings)
        defaults = default_params(self._base)
        other = {
            name: value
            for name, value in (params or {}).items()
            if name in defaults and not np.array_equal(value, defaults[name])
        }
        output = self._base.predict(copy.copy(data) if other else data)
        usual, cut = columns_of(output), other.get(settings["cut_param"], settings["cut"])
        scores = self._scores_in(usual)
        if not other:
            return _with_columns(output, self._columns_for(correct(scores), cut, usual))
        output, changed = self._base.predict(data, params=params), {}
        before, after = (self._columns_for(each, cut, usual) for each in (scores, correct(scores)))
        for name, values in columns_of(output).items():
            if name in before and _same(values, before[name]):
                changed[name] = after[name]
            elif name not in before and name in usual and _same(values, usual[name]):
                continue
            elif _same(values, self._labels(scores, cut)):
                labels = self._labels(correct(scores), cut)
                changed[name] = labels.astype(values.dtype) if values.dtype.kind in "biuf" else labels
            else:
                raise ValueError(
                    f"Under the params {other}, the output is neither the model's usual probabilities nor "
                    "their labels, so it cannot be corrected for the class mix."
                )
        return _with_columns(output, changed)

    def _scores_in(self, columns: dict[str, Any]) -> Any:
        """The n x k probabilities in the base's usual output."""
        settings = self._settings
        scores = np.column_stack([columns[name] for name in settings["score_columns"]])
        if settings["confidence"]:
            is_second = columns[settings["label_column"]].reshape(-1, 1) == settings["labels"][1]
            scores = np.where(is_second, scores, 1 - scores)
        return np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores

    def _labels(self, scores: Any, cut: float | None) -> Any:
        return np.asarray(self._settings["labels"])[choose(scores, cut)]

    def _columns_for(self, scores: Any, cut: float | None, usual: dict[str, Any]) -> dict[str, Any]:
        """The columns in which the base would report these probabilities and their labels."""
        settings, names = self._settings, self._settings["score_columns"]
        if settings["confidence"]:
            shown = scores[np.arange(len(scores)), choose(scores, cut)][:, None]
        else:
            is_alone = len(names) == 1 and usual[names[0]].size == len(scores)
            shown = scores[:, 1:] if is_alone else scores
        columns = dict(zip(names, np.hsplit(shown, len(names))))
        if settings["label_column"] is not None:
            columns[settings["label_column"]] = self._labels(scores, cut)
        return columns


def _same(first: Any, second: Any) -> bool:
    if first.size == second.size and first.dtype.kind == second.dtype.kind == "f":
        return bool(np.allclose(first.ravel(), second.ravel(), atol=1e-6, equal_nan=True))
    return bool(first.ravel().tolist() == second.ravel().tolist())


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    """MLflow's entry point. ``path`` holds the untouched base model and the transform."""
    import mlflow.pyfunc

    with open(os.path.join(path, SETTINGS_FILE), encoding="utf-8") as file:
        settings = json.load(file)
    options: dict[str, Any] = {"model_config": model_config} if model_config else {}
    base = mlflow.pyfunc.load_model(os.path.join(path, BASE_FOLDER), suppress_warnings=True, **options)
    if base.metadata.signature is not None:
        base.metadata.signature.inputs = None  # This model has the same, and has applied them already.
    if settings.get("text"):
        return _AdjustedTextClassifier(base, settings)
    return (_AdjustedEstimator if "method" in settings else _AdjustedOutput)(base, settings)
