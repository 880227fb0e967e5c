"""A classifier whose probabilities pass through a `Transform`.

A copy of this file ships inside each adjusted model, beside copies of `transforms.py` and
`segment_keys.py`. It imports nothing else from the package that wrote it.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import ismethod
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction.transforms import transform_from_dict
from airflow_labelshift.segment_keys import segment_key

BASE_FOLDER = "base"
SETTINGS_FILE = "adjustment.json"
UNNAMED = ""
_ANSWERS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "predict_joint_log_proba")
# Too small to pass another row's margin. Multiplied by their probabilities, pushed rows keep their order.
_LEAST_MARGIN = 1e-12
_UNCORRECTABLE = ("save_model", "partial_fit", "staged_score")
# What a booster tells of itself. The rest of it gives or saves the base's answers.
_DESCRIPTIONS = ("feature_", "num_", "best_", "params", "pandas_categorical", "get_score", "get_fscore")


def corrector(data: Any, settings: dict[str, Any]) -> Callable[[Any], Any]:
    """Return the function that corrects the n x k probabilities of these rows, keeping their precision.

    Call it before the base, which may change its input.
    """
    transform = transform_from_dict(settings["transform"])
    if transform.by_segment and settings["segment"] is None:
        raise ValueError(
            "This model is corrected by segment, which its steps cannot see. Ask the whole model."
        )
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
    keys = [segment_key(each.item() if isinstance(each, np.generic) else each) for each in [*distinct, ""]]
    return SimpleNamespace(keys=keys, codes=codes % len(keys))  # A gap has the code -1.


def choose(scores: Any, cut: float | None) -> Any:
    """The column to predict: the likeliest, or of two the second wherever it reaches ``cut``."""
    return scores.argmax(axis=1) if cut is None else (scores[:, 1] >= cut).astype(np.intp)


def margin_signs(classes: int, by_pair: bool) -> Any:
    """A row for each class and a column for each margin: 1 if it speaks for the class, and -1 if against."""
    each, (first, second) = np.eye(classes), np.triu_indices(classes, 1)
    return (each[first] - each[second]).T * (-1 if classes == 2 else 1) if by_pair else each


def default_params(pyfunc: Any) -> dict[str, Any]:
    """The params in a loaded model's signature, which MLflow before 2.6 does not have."""
    schema = getattr(pyfunc.metadata.signature, "params", None)
    return {spec.name: spec.default for spec in schema.params} if schema else {}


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
    """A fitted estimator whose answers are corrected. The transform follows its ``classes_``.

    Every other attribute is the base's, but a part that gives the base's answers, such as a search's
    ``best_estimator_`` or a pipeline's last step, is corrected too.
    """

    def __init__(self, base: Any = None, settings: Any = None) -> None:
        self._base, self._settings = base, settings
        self.cut = settings and settings.get("cut")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value, method = getattr(self._base, name), name.removeprefix("staged_")
        if name in _UNCORRECTABLE:
            raise AttributeError(f"A prior-adjusted model has no {name!r}, which would skip its correction.")
        if name in ("booster_", "get_booster"):
            booster = _AdjustedBooster(self, value if name == "booster_" else value())
            return booster if name == "booster_" else lambda: booster
        if method not in _ANSWERS:
            return partial(self._delegate, value) if ismethod(value) else self._part(value)
        # Scorers tell the methods apart by their names.
        return update_wrapper(
            partial(self._call if method == name else self._stages, method), value, ["__name__"], []
        )

    def __getitem__(self, key: Any) -> Any:
        return self._part(self._base[key])

    def __len__(self) -> int:
        return len(self._base)

    def __bool__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        return self._base.__sklearn_tags__()

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Any:
        return self._base.__sklearn_clone__()

    def fit(self, X: Any, y: Any, **options: Any) -> None:
        raise TypeError("A prior-adjusted model cannot be fitted. Fit sklearn.base.clone(model), its base.")

    def load_model(self, path: str) -> None:
        """MLflow's XGBoost flavour makes an empty model of the class that it records, and calls this."""
        import xgboost

        self._base, self._settings = xgboost.XGBClassifier(), _settings_in(os.path.dirname(path))
        self._base.load_model(path)
        self.cut = self._settings["cut"]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        base = self._base
        if hasattr(base, "best_estimator_") and base.scoring is not None:  # A search has its own measure.
            return float((base.scorer_[base.refit] if base.multimetric_ else base.scorer_)(self, X, y))
        return float(np.average(self.predict(X) == np.asarray(y), weights=sample_weight))

    def _delegate(self, method: Any, *arguments: Any, **options: Any) -> Any:
        return self._part(method(*arguments, **options))

    def _call(self, method: str, X: Any, **options: Any) -> Any:
        if options.get("pred_leaf") or options.get("pred_contrib"):
            raise ValueError("A prior-adjusted model gives no leaves or contributions. Ask its base.")
        correct, own = corrector(X, self._settings), partial(getattr(self._base, method), X, **options)
        # A booster gives its margins in place of any answer.
        if options.pop("raw_score", False) or options.pop("output_margin", False):
            method = "decision_function"
        return self._answer(method, self._base.predict_proba(X, **options), correct, own)

    def _stages(self, method: str, X: Any) -> Any:
        correct, own = corrector(X, self._settings), getattr(self._base, f"staged_{method}")(X)
        return (
            self._answer(method, each, correct, own.__next__) for each in self._base.staged_predict_proba(X)
        )

    def _answer(self, method: str, scores: Any, correct: Any, own: Callable[[], Any]) -> Any:
        """What that method gives once ``scores`` are corrected. ``own`` asks the base for its answer."""
        if method == "predict":
            return np.asarray(self._base.classes_)[choose(correct(scores), self.cut)]
        if method in ("predict_proba", "predict_log_proba"):
            with np.errstate(divide="ignore"):
                return correct(scores) if method == "predict_proba" else np.log(correct(scores))
        settings, margins, chosen = self._settings, own(), choose(correct(scores), self.cut)
        scores = np.clip(np.asarray(scores, dtype=np.float64), 1e-100, 1)
        signs = margin_signs(scores.shape[1], margins.size == len(scores) or settings.get("one_vs_one"))
        moves = settings.get("margin_scale", 1) * np.log(correct(scores) / scores) @ signs
        moved = margins.reshape(moves.shape) + moves
        # Margins that are no multiple of the log odds may need a further push to the predicted class.
        if method == "decision_function" and settings.get("margins_decide"):
            if signs.min() < 0:
                sides, least = signs[chosen], _LEAST_MARGIN * correct(scores)[np.arange(len(chosen)), chosen]
                moved = np.where(sides, sides * np.maximum(sides * moved, least[:, None]), moved)
            else:
                rows = np.flatnonzero(moved.argmax(axis=1) != chosen)
                moved[rows, chosen[rows]] = np.nextafter(moved[rows].max(axis=1), np.inf)
        return moved.reshape(margins.shape)

    def _part(self, value: Any) -> Any:
        """An attribute of the base, with the correction around whatever in it gives the base's answers."""
        base, settings = self._base, self._settings
        if type(value) in (list, tuple):
            return type(value)(map(self._part, value))
        if type(value).__name__ == "Bunch":
            return type(value)(**{name: self._part(each) for name, each in value.items()})
        fields, kind = vars(base), type(base).__name__
        inner = fields.get("best_estimator_", fields["estimator"] if kind == "FrozenEstimator" else self)
        if "steps" in fields or "final_estimator_" in fields:
            inner = base.steps[-1][1] if "steps" in fields else base.final_estimator_
            settings = {**settings, "segment": None}  # A later step is not given the segment's column.
        elif "Threshold" in kind:  # The estimator inside predicts the likeliest class.
            inner = fields.get("estimator_", base.estimator)
            settings = {**settings, "cut": None, "margins_decide": True}
        elif kind in ("RFE", "RFECV", "SelfTrainingClassifier"):
            inner, settings = base.estimator_, {**settings, "segment": None} if "RFE" in kind else settings
        is_inner = value is inner or (bool(getattr(value, "steps", None)) and value.steps[-1][1] is inner)
        return self if value is base else type(self)(value, settings) if is_inner else value


class _AdjustedBooster:
    """An adjusted LightGBM or XGBoost estimator's booster. It describes itself, and predicts on tables."""

    def __init__(self, model: PriorAdjustedClassifier, booster: Any) -> None:
        self._model, self._booster = model, booster

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_DESCRIPTIONS):
            raise AttributeError(
                f"A prior-adjusted booster has no {name!r}, which would skip its correction."
            )
        return getattr(self._booster, name)

    def predict(self, data: Any, **options: Any) -> Any:
        if type(data).__name__.endswith("DMatrix"):
            raise TypeError("A prior-adjusted booster cannot read a DMatrix. Give it the table itself.")
        scores = self._model.predict_proba(data, **options)
        return scores[:, 1] if scores.ndim == 2 and scores.shape[1] == 2 else scores

    inplace_predict = predict


class _AdjustedOutput:
    """Serves a base with only the pyfunc flavour, by rewriting the probabilities and labels that it returns.

    Under other params than its defaults, the base is asked twice. Each column must then hold the
    probabilities that the defaults give or their labels, or else be as it is under the defaults.
    """

    def __init__(self, base: Any, settings: dict[str, Any]) -> None:
        self._base = base
        self._settings = settings
        # What `unwrap_python_model` returns. The base's other methods would skip the correction.
        self.python_model = SimpleNamespace(
            predict=lambda context, model_input, params=None: self.predict(model_input, params)
        )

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


def _settings_in(folder: str) -> Any:
    with open(os.path.join(folder, SETTINGS_FILE), encoding="utf-8") as file:
        return json.load(file)


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Any:
    """MLflow's entry point. ``path`` holds the untouched base model and the transform."""
    import mlflow.pyfunc

    options: dict[str, Any] = {"model_config": model_config} if model_config else {}
    base = mlflow.pyfunc.load_model(os.path.join(path, BASE_FOLDER), suppress_warnings=True, **options)
    if base.metadata.signature is not None:
        base.metadata.signature.inputs = None  # This model has the same, and has applied them already.
    return _AdjustedOutput(base, _settings_in(path))
