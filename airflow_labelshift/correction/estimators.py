"""Weighted fits of single estimators, each by the means that really moves its odds."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from airflow_labelshift.correction.structure import is_a
from airflow_labelshift.correction.training import Rows, resample
from airflow_labelshift.errors import ModelError
from airflow_labelshift.internals import Base

_SKLEARN = tuple(int(part) for part in sklearn.__version__.split(".")[:2])
_BALANCED = ("balanced", "balanced_subsample")
_PRIOR_ONLY = ("LinearDiscriminantAnalysis", "QuadraticDiscriminantAnalysis", "NearestCentroid")
_IMMOVABLE = {
    "ComplementNB": "takes no account of how common each class is",
    "BalancedBaggingClassifier": "balances the classes anew for each member",
    "BalancedRandomForestClassifier": "balances the classes anew for each tree",
    "EasyEnsembleClassifier": "balances the classes anew for each member",
}


@dataclass
class Trace:
    """How a fit went: the means used, and what the user should know."""

    methods: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def check_movable(model: Any) -> None:
    for name, cause in _IMMOVABLE.items():
        if is_a(model, name):
            raise ModelError(f"{name} {cause}, so weights cannot move its odds. Use correction='adjust'.")


def fit_single(estimator: Any, rows: Rows, trace: Trace) -> Any:
    """Fit a fresh copy of an estimator whose parts, if it has any, we do not look into."""
    model = clone(estimator)
    if np.ptp(rows.importance):
        check_movable(model)
    if is_a(model, "CalibratedClassifierCV") and model.method in ("sigmoid", "isotonic"):
        return _fit_calibrated(model, rows, trace)
    if np.ptp(rows.importance):  # With equal weights the refit must be the base, down to its settings.
        rows = _fix_balance(model, rows)
    takes_weights = has_fit_parameter(model, "sample_weight")
    if (prior := _prior_parameter(model)) and (rows.own is None or takes_weights):
        trace.methods.add("priors")
        return _fit(model.set_params(**{prior: _moved_prior(model, prior, rows)}), rows, rows.own)
    if not takes_weights:
        trace.methods.add("resampling")
        return _fit(model, resample(rows, rows.weights), None)
    if _ignores_weights(model):
        trace.methods.add("resampling")
        drawn = resample(rows, rows.importance)
        return _fit(model, drawn, drawn.own)
    trace.methods.add("sample_weight")
    # Some estimators draw their bootstrap differently once given weights, even equal ones.
    unweighted = rows.own is None and np.ptp(rows.importance) == 0
    return _fit(model, rows, None if unweighted else rows.weights)


def _fit(model: Any, rows: Rows, weights: Any) -> Any:
    model.fit(rows.X, rows.y, **({} if weights is None else {"sample_weight": weights}))
    return model


def _fit_calibrated(model: Any, rows: Rows, trace: Trace) -> Any:
    """The calibrator has the last word on the odds, so it is enough that the weights reach it."""
    trace.methods.add("sample_weight")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not appear to accept sample_weight")
        return _fit(model, rows, rows.weights)


def _ignores_weights(model: Any) -> bool:
    """Whether the probabilities would stay put although `fit` accepts weights."""
    if is_a(model, Base.SUPPORT_VECTORS):
        return model.probability is True
    if is_a(model, "CalibratedClassifierCV"):
        return True
    if is_a(model, Base.BAGGING) or (is_a(model, Base.FOREST) and model.bootstrap):
        return not _draws_by_weight(model)
    if is_a(model, Base.TREE, Base.FOREST):
        # A leaf that holds one class says 0 or 1 under any weights.
        limited = model.max_depth or model.max_leaf_nodes or model.ccp_alpha or model.min_impurity_decrease
        return not limited and model.min_samples_leaf == 1 and not model.min_weight_fraction_leaf
    return False


def _draws_by_weight(ensemble: Any) -> bool:
    """Older versions draw each member's rows evenly and hand the weights to trees, which may be pure."""
    return ((1, 9) if is_a(ensemble, Base.FOREST) else (1, 8)) <= _SKLEARN


def _balances_by_weight(model: Any) -> bool:
    """Whether `class_weight="balanced"` evens out the classes' total weights, and not their row counts."""
    if is_a(model, Base.FOREST):
        return _draws_by_weight(model)
    return is_a(model, "LogisticRegression", "LinearSVC") and _SKLEARN >= (1, 7)


def _fix_balance(model: Any, rows: Rows) -> Rows:
    """Pin `class_weight="balanced"`, which would otherwise balance the importance weights away."""
    settings = model.get_params(deep=True)
    names = [
        name
        for name, value in settings.items()
        if name.rpartition("__")[2] == "class_weight" and isinstance(value, str) and value in _BALANCED
    ]
    if not names or is_a(model, "HistGradientBoostingClassifier"):  # It balances by row counts alone.
        return rows
    classes, index = np.unique(rows.y, return_inverse=True)
    totals = np.bincount(index, weights=rows.own if _balances_by_weight(model) else None)
    balance = totals.sum() / (len(classes) * totals)
    if settings.get("class_weight") == "balanced_subsample" and model.bootstrap:
        # This form weights the rows inside each tree. On the forest, fixed weights would steer the draw.
        tree = model.set_params(class_weight=None).estimator
        tree.set_params(class_weight=dict(enumerate(balance.tolist())))
        return rows
    # scikit-learn looks the label "10" up under the key 10.
    numerals = any(
        isinstance(label, str) and re.fullmatch(r"\s*[-+]?\d[\d_]*\s*", label) for label in classes
    )
    if names == ["class_weight"] and not numerals:
        # skops cannot store boolean keys, and True finds the key 1.
        keys = classes.astype(int) if classes.dtype == bool else classes
        model.set_params(class_weight=dict(zip(keys.tolist(), balance.tolist())))
        return rows
    # No keys are safe, as a wrapper may also renumber the labels: the balance moves to the rows.
    model.set_params(**dict.fromkeys(names))
    return replace(rows, importance=rows.importance * balance[index])


def _prior_parameter(model: Any) -> str | None:
    """The setting that fixes a generative model's class shares, where row weights cannot."""
    if is_a(model, *_PRIOR_ONLY) or (is_a(model, "GaussianNB") and model.priors is not None):
        return "priors"
    if is_a(model, Base.DISCRETE_BAYES) and (model.class_prior is not None or not model.fit_prior):
        return "class_prior"
    return None


def _moved_prior(model: Any, name: str, rows: Rows) -> Any:
    prior = getattr(model, name)
    _, counts = np.unique(rows.y, return_counts=True)
    if isinstance(prior, str):
        prior = np.ones(len(counts)) if prior == "uniform" else counts
    elif prior is None:
        prior = counts if name == "priors" else np.ones(len(counts))
    # NearestCentroid's probabilities hold its priors squared.
    moved = np.asarray(prior) * rows.importance_by_class() ** (0.5 if is_a(model, "NearestCentroid") else 1)
    return (moved / moved.sum()).tolist()
