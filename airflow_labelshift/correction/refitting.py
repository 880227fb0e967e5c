"""Refitting a classifier with importance weights.

scikit-learn passes weights unevenly through estimators made of others, and differently with metadata
routing on. So each wrapper is opened here and its parts are fitted one by one. What was tuned (a search's
best parameters, a threshold) is kept, since a correction changes the odds and nothing else.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch
from sklearn.utils.validation import has_fit_parameter

from airflow_labelshift.correction.estimators import (
    Trace,
    check_booster,
    check_movable,
    fit_booster,
    fit_single,
    is_booster,
)
from airflow_labelshift.correction.structure import is_a, layers, non_classifier_kind, parts_of
from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import DataError, LabelShiftError, ModelError
from airflow_labelshift.internals import Base

_ANSWERS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


@dataclass(frozen=True)
class Refit:
    """A weighted fit. ``method`` is "sample_weight", "priors" or "resampling", or several joined by "+"."""

    model: Any
    method: str
    warnings: tuple[str, ...]


def refit(estimator: Any, rows: Rows) -> Refit:
    """`fit_weighted` on checked rows, with an account of how it was done."""
    _check_estimator(estimator, rows)
    trace = Trace()
    routing = {"enable_metadata_routing": False} if "enable_metadata_routing" in get_config() else {}
    try:
        with config_context(**routing):
            model = _fit_any(estimator, rows, trace)
    except (LabelShiftError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"Refitting the {type(estimator).__name__} failed with {type(error).__name__}: {error}. If the "
            "training data is as the model expects, pass train_fn or use correction='adjust'."
        ) from error
    return Refit(model, "+".join(sorted(trace.methods)), tuple(dict.fromkeys(trace.warnings)))


def check_refittable(estimator: Any) -> None:
    """Refuse what can be seen to fail before any training row is read."""
    _check_kind(estimator)
    *_, last = layers(estimator)
    check_movable(last)
    if is_booster(last):
        check_booster(last)


def _check_kind(estimator: Any) -> None:
    name = type(estimator).__name__
    if not is_booster(estimator) and not (hasattr(estimator, "fit") and hasattr(estimator, "get_params")):
        raise ModelError(
            f"A {name} cannot be refitted: it is not a scikit-learn, LightGBM, XGBoost or CatBoost "
            "classifier. Pass train_fn, or use correction='adjust'."
        )
    if kind := non_classifier_kind(estimator):
        raise ModelError(f"The {name} is a {kind}. Importance weights by class need a classifier.")


def _check_estimator(estimator: Any, rows: Rows) -> None:
    _check_kind(estimator)
    known, found = getattr(estimator, "classes_", None), np.unique(rows.y).tolist()
    if known is not None and set(np.asarray(known).tolist()) != set(found):
        raise DataError(
            f"The model's classes are {np.asarray(known).tolist()}, but the training rows have {found}. "
            "A refit must keep every class and add none."
        )


def _fit_any(estimator: Any, rows: Rows, trace: Trace) -> Any:
    """A fitted copy of ``estimator``, which is itself left as it was."""
    if is_booster(estimator):
        return fit_booster(estimator, rows, trace)
    for class_name, fit in _WRAPPERS.items():
        if is_a(estimator, class_name):
            return fit(estimator, rows, trace)
    return fit_single(estimator, rows, trace)


def _pipeline(pipeline: Any, rows: Rows, trace: Trace) -> Any:
    steps = []
    for name, step in pipeline.steps[:-1]:
        if step is not None and step != "passthrough":
            step, rows = _transform(step, rows)
        steps.append((name, step))
    name, last = pipeline.steps[-1]
    fitted = copy.copy(pipeline)
    fitted.steps = [*steps, (name, _fit_any(last, rows, trace))]
    return fitted


def _transform(step: Any, rows: Rows) -> tuple[Any, Rows]:
    """Fit a step as the base's was, without the importance weights."""
    fresh = _with_same_columns(step, rows.X)
    if hasattr(fresh, "fit_resample"):
        if rows.own is not None:
            raise ModelError(
                f"{type(step).__name__} resamples the rows, so sample_weight cannot follow them. "
                "Leave sample_weight out, or pass train_fn."
            )
        X, y = fresh.fit_resample(rows.X, rows.y)
        y = np.asarray(y)
        return fresh, Rows(X, y, rows.importance_by_class()[np.searchsorted(np.unique(rows.y), y)])
    if hasattr(fresh, "fit_transform"):
        return fresh, replace(rows, X=fresh.fit_transform(rows.X, rows.y))
    return fresh, replace(rows, X=fresh.fit(rows.X, rows.y).transform(rows.X))


def _with_same_columns(step: Any, X: Any) -> Any:
    """Clone a step. A selector by dtype must not lose a column that is now text and was a category."""
    fresh = clone(step)
    if isinstance(step, Pipeline) and is_a(step.steps[0][1], "ColumnTransformer"):
        fresh.steps[0] = (step.steps[0][0], _with_same_columns(step.steps[0][1], X))
    if is_a(step, "ColumnTransformer") and hasattr(step, "transformers_"):
        used = {name: columns for name, _, columns in step.transformers_}
        fresh.transformers = [
            (name, part, used[name] if callable(pick) and list(pick(X)) != list(used[name]) else pick)
            for name, part, pick in fresh.transformers
        ]
    return fresh


def _shell(wrapper: Any, attribute: str, rows: Rows, **options: Any) -> Any:
    """A fitted copy of the wrapper, whose parts the caller replaces."""
    if hasattr(wrapper, attribute):
        return copy.copy(wrapper)
    return clone(wrapper).fit(rows.X, rows.y, **options)


def _search(search: Any, rows: Rows, trace: Trace) -> Any:
    route, inner = "", search.estimator
    while isinstance(inner, Pipeline):
        name, inner = inner.steps[-1]
        route += f"{name}__"
    options = {} if rows.own is None else {f"{route}sample_weight": rows.own}
    if not search.refit:
        raise ModelError(f"{type(search).__name__} has refit=False, so it cannot predict. Set refit=True.")
    fitted = _shell(search, "best_estimator_", rows, **options)
    fitted.best_estimator_ = _fit_any(fitted.best_estimator_, rows, trace)
    return fitted


def _tuned_threshold(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    fitted = _shell(wrapper, "best_threshold_", rows)
    fitted.estimator_ = _fit_any(fitted.estimator_, rows, trace)
    return fitted


class _StandIn(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """An estimator that a scikit-learn wrapper may clone and fit, while ``fit_model`` does the real fit.

    Once fitted it answers as the model that ``fit_model(X, y, weights)`` returned, and until then as
    ``like()``. Both are functions, since `clone` passes a function on untouched.
    """

    def __init__(self, like: Callable[[], Any], fit_model: Callable[[Any, Any, Any], Any]) -> None:
        self.like = like
        self.fit_model = fit_model

    def __sklearn_tags__(self) -> Any:
        return self.like().__sklearn_tags__()

    def _more_tags(self) -> dict[str, bool]:
        return {"allow_nan": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> _StandIn:
        self.fitted_ = self.fit_model(X, y, sample_weight)
        return self

    def __getattr__(self, name: str) -> Any:
        if "fitted_" in vars(self) and (name in _ANSWERS or (name[-1] == "_" and name[0] != "_")):
            return getattr(self.fitted_, name)
        if name in _ANSWERS:
            return getattr(self.like(), name)
        raise AttributeError(name)

    @staticmethod
    def unwrap(member: Any) -> Any:
        return member.fitted_ if isinstance(member, _StandIn) else member


def _fixed_threshold(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    inner = _fit_any(getattr(wrapper, "estimator_", wrapper.estimator), rows, trace)
    fitted = (
        clone(wrapper).set_params(estimator=_StandIn(lambda: inner, lambda *_: inner)).fit(rows.X, rows.y)
    )
    fitted.estimator = fitted.estimator_ = inner
    return fitted


def _frozen(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    return type(wrapper)(_fit_any(wrapper.estimator, rows, trace))


def _calibrated(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    is_frozen = is_a(wrapper.estimator, "FrozenEstimator")
    members = [fold.estimator for fold in getattr(wrapper, "calibrated_classifiers_", ())]
    if is_frozen or wrapper.cv == "prefit":
        # Calibrating the frozen model on its own training rows would make it overconfident.
        members = [wrapper.estimator.estimator if is_frozen else wrapper.estimator]
        wrapper = copy.copy(wrapper).set_params(estimator=members[0], cv=5, ensemble=False)
        trace.warnings.append(
            "The base was calibrated on separate rows; the refit is calibrated by 5-fold cross-validation "
            "on the training rows."
        )
    fitted = _fit_around(wrapper, members or [wrapper.estimator], rows, trace)
    for fold in fitted.calibrated_classifiers_:
        fold.estimator = _StandIn.unwrap(fold.estimator)
    return fitted


def _bagging(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    fitted = _fit_around(wrapper, getattr(wrapper, "estimators_", None) or [wrapper.estimator], rows, trace)
    fitted.estimators_ = [_StandIn.unwrap(member) for member in fitted.estimators_]
    return fitted


def _fit_around(wrapper: Any, members: list[Any], rows: Rows, trace: Trace) -> Any:
    """Fit a wrapper that clones its estimator, which would cost a booster all that its `fit` was told."""
    if not any(map(is_booster, parts_of(members[0]))):
        return fit_single(wrapper, rows, trace)
    turns = cycle(members)

    def fit_member(X: Any, y: Any, weights: Any) -> Any:
        member = next(turns)
        # scikit-learn hands weights only to an estimator whose `fit` names them.
        own = weights if has_fit_parameter(member, "sample_weight") else None
        return _fit_any(member, Rows(X, np.asarray(y), np.ones(len(y)), own), trace)

    stand_in = _StandIn(lambda: members[0], fit_member)
    # One process, so that each member has its turn.
    shell = copy.copy(wrapper).set_params(estimator=stand_in, n_jobs=None)
    fitted = fit_single(shell, rows, trace)
    # The prototype that bagging keeps, whose name depends on the version.
    for name in [name for name, value in vars(fitted).items() if isinstance(value, _StandIn)]:
        setattr(fitted, name, wrapper.estimator)
    fitted.n_jobs = wrapper.n_jobs
    return fitted


def _with_members(ensemble: Any, rows: Rows, trace: Trace) -> Any:
    fitted = copy.copy(ensemble)
    fitted.estimators_ = [_fit_any(member, rows, trace) for member in ensemble.estimators_]
    members = iter(fitted.estimators_)
    fitted.named_estimators_ = Bunch(
        **{name: "drop" if member == "drop" else next(members) for name, member in ensemble.estimators}
    )
    return fitted


def _numbered(rows: Rows) -> Rows:
    return replace(rows, y=np.unique(rows.y, return_inverse=True)[1])


def _voting(voting: Any, rows: Rows, trace: Trace) -> Any:
    return _with_members(_shell(voting, "estimators_", rows), _numbered(rows), trace)


def _stacking(stack: Any, rows: Rows, trace: Trace) -> Any:
    """The final estimator has the last word on the odds, so it alone gets the importance weights."""
    fitted = _shell(stack, "final_estimator_", rows)
    rows = _numbered(rows)
    if stack.cv == "prefit":
        stacked = fitted.transform(rows.X)
    else:
        plain, parts, order = rows.uncorrected(), [], []
        for inside, outside in check_cv(stack.cv, rows.y, classifier=True).split(rows.X, rows.y):
            parts.append(_with_members(fitted, plain.take(inside), Trace()).transform(plain.take(outside).X))
            order.append(outside)
        stacked = np.vstack(parts)[np.argsort(np.concatenate(order))]
        fitted = _with_members(fitted, plain, Trace())
    fitted.final_estimator_ = _fit_any(fitted.final_estimator_, replace(rows, X=stacked), trace)
    return fitted


def _one_vs_rest(wrapper: Any, rows: Rows, trace: Trace) -> Any:
    fitted = _shell(wrapper, "estimators_", rows)
    targets = fitted.classes_[-len(fitted.estimators_) :]
    fitted.estimators_ = [
        _fit_any(member, replace(rows, y=(rows.y == target).astype(int)), trace)
        for member, target in zip(fitted.estimators_, targets)
    ]
    return fitted


_WRAPPERS = {
    "Pipeline": _pipeline,
    Base.SEARCH: _search,
    "TunedThresholdClassifierCV": _tuned_threshold,
    "FixedThresholdClassifier": _fixed_threshold,
    "FrozenEstimator": _frozen,
    "CalibratedClassifierCV": _calibrated,
    "BaggingClassifier": _bagging,
    "VotingClassifier": _voting,
    "StackingClassifier": _stacking,
    "OneVsRestClassifier": _one_vs_rest,
}
