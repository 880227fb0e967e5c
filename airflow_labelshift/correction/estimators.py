"""Weighted fits of single estimators and boosters, each by the means that really moves its odds.

A booster that stopped early is refitted with the number of trees it stopped at, on all the rows.
"""

from __future__ import annotations

import inspect
import json
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import has_fit_parameter

from airflow_labelshift.correction.structure import is_a, library_of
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
_LIGHTGBM_STOPPING = ("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change")
_LIGHTGBM_ROUNDS = (
    *("num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees", "num_round", "num_rounds"),
    *("nrounds", "num_boost_round", "n_estimators", "max_iter"),
)
_CATBOOST_STOPPING = ("early_stopping_rounds", "od_wait", "od_type", "od_pval", "use_best_model")
_CATBOOST_ROUNDS = ("iterations", "n_estimators", "num_boost_round", "num_trees")
_ADVICE = "Use correction='adjust', pass train_fn, or log the model with mlflow.sklearn, which keeps them."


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


def is_booster(model: Any) -> bool:
    return is_a(model, "LGBMClassifier", "XGBClassifier", "CatBoostClassifier", "Booster")


def check_booster(model: Any) -> None:
    """Refuse a fitted booster whose settings cannot be known."""
    if library_of(model) == "xgboost":
        if is_a(model, "Booster") or _is_from_own_file(model):
            _recover_settings(model if is_a(model, "Booster") else model.get_booster(), Trace())
    elif is_a(model, "Booster") and model.params.get("objective", "custom") == "custom":
        raise ModelError(
            "This LightGBM Booster does not record its objective, so it cannot be refitted. "
            "Use correction='adjust', or pass train_fn."
        )


def _is_from_own_file(model: Any) -> bool:
    """Only a model read from XGBoost's own file has a fitted intercept among its settings."""
    return model.n_estimators is None and model.base_score is not None


def fit_booster(model: Any, rows: Rows, trace: Trace) -> Any:
    """Fit a fresh booster with the settings of ``model``."""
    trace.methods.add("sample_weight")
    if is_a(model, "Booster"):
        if library_of(model) == "lightgbm":
            return _lightgbm_booster(model, rows)
        import xgboost

        settings = _recover_settings(model, trace)
        return _fit_trees(xgboost.XGBClassifier(**settings), rows).get_booster()
    if is_a(model, "LGBMClassifier"):
        return _lightgbm(model, rows)
    return _xgboost(model, rows, trace) if is_a(model, "XGBClassifier") else _catboost(model, rows)


def _fit_trees(model: Any, rows: Rows, **options: Any) -> Any:
    model.fit(rows.X, rows.y, sample_weight=rows.weights, **options)
    return model


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _stop_early(model: Any, rows: Rows) -> Any:
    """Learn where an unfitted model would stop, on a fifth of the rows set aside."""
    positions = train_test_split(np.arange(len(rows.y)), test_size=0.2, stratify=rows.y, random_state=0)
    inside, outside = (rows.uncorrected().take(part) for part in positions)
    if "eval_X" in inspect.signature(model.fit).parameters:
        return _fit_trees(model, inside, eval_X=outside.X, eval_y=outside.y)
    return _fit_trees(model, inside, eval_set=[(outside.X, outside.y)])


def _lightgbm(model: Any, rows: Rows) -> Any:
    settings = model.get_params(deep=False)
    if not model.__sklearn_is_fitted__():
        if not any(settings.get(name) for name in _LIGHTGBM_STOPPING):
            return _fit_trees(type(model)(**settings), rows)
        model = _stop_early(type(model)(**settings), rows)
    booster = model.booster_
    if model.best_iteration_ or booster.current_iteration() < booster.params.get("num_iterations", 0):
        rounds = model.best_iteration_ or booster.current_iteration()
        settings = _without(settings, *_LIGHTGBM_ROUNDS) | {"n_estimators": rounds}
    categorical = booster.params.get("categorical_column") or "auto"
    return _fit_trees(
        type(model)(**_without(settings, *_LIGHTGBM_STOPPING)), rows, categorical_feature=categorical
    )


def _lightgbm_booster(booster: Any, rows: Rows) -> Any:
    import lightgbm

    check_booster(booster)
    names = ("categorical_feature", "categorical_column")
    categorical = next((booster.params[name] for name in names if booster.params.get(name)), "auto")
    settings = _without(booster.params, *_LIGHTGBM_ROUNDS, *_LIGHTGBM_STOPPING, *names)
    data = lightgbm.Dataset(rows.X, rows.y, weight=rows.weights, categorical_feature=categorical)
    return lightgbm.train(
        settings,
        data,
        num_boost_round=booster.best_iteration if booster.best_iteration > 0 else booster.current_iteration(),
    )


def _xgboost(model: Any, rows: Rows, trace: Trace) -> Any:
    settings = model.get_params(deep=False)
    callbacks = [call for call in settings.get("callbacks") or [] if not is_a(call, "EarlyStopping")]
    stops = settings.get("early_stopping_rounds") or callbacks != list(settings.get("callbacks") or [])
    if not model.__sklearn_is_fitted__():
        if not stops:
            return _fit_trees(type(model)(**settings), rows)
        model = _stop_early(type(model)(**settings), rows)
    elif _is_from_own_file(model):
        settings |= {"base_score": None} | _recover_settings(model.get_booster(), trace)
    if (best := model.get_booster().attr("best_iteration")) is not None:
        settings["n_estimators"] = int(best) + 1
    settings |= {"early_stopping_rounds": None, "callbacks": callbacks or None}
    return _fit_trees(type(model)(**settings), rows)


def _catboost(model: Any, rows: Rows) -> Any:
    # By default CatBoost writes a log folder into the worker's directory, and a line for every tree.
    settings = _without(model.get_params(), "verbose", "silent", "verbose_eval", "logging_level")
    settings |= {"allow_writing_files": False, "verbose": False}
    if not model.is_fitted() and any(settings.get(name) for name in _CATBOOST_STOPPING):
        model = _stop_early(type(model)(**settings), rows)
    if model.is_fitted():
        # Left unset, the rate would be chosen anew from the number of trees.
        settings = _without(settings, *_CATBOOST_STOPPING, *_CATBOOST_ROUNDS, "eta") | {
            "iterations": model.tree_count_,
            "learning_rate": model.get_all_params()["learning_rate"],
            "cat_features": model.get_cat_feature_indices() or None,
            "text_features": model.get_text_feature_indices() or None,
        }
    if (balance := settings.pop("auto_class_weights", "None")) != "None":
        # CatBoost would balance the weighted totals, and so cancel the importance weights.
        classes, index = np.unique(rows.y, return_inverse=True)
        totals = np.bincount(index, weights=rows.own)
        factors = (totals.max() / totals) ** (1 if balance == "Balanced" else 0.5)
        settings = _without(settings, "class_names")
        settings["class_weights"] = dict(zip(classes.tolist(), factors.tolist()))
    fitted = _fit_trees(type(model)(**settings), rows)
    if model.is_fitted() and len(fitted.classes_) == 2 and model.get_probability_threshold() != 0.5:
        fitted.set_probability_threshold(model.get_probability_threshold())
    return fitted


def _recover_settings(booster: Any, trace: Trace) -> dict[str, Any]:
    """Arguments for an ``XGBClassifier`` that grows trees like this booster's, read back from the trees."""
    learner = json.loads(booster.save_raw("json"))["learner"]
    forest = learner["gradient_booster"]
    plain = forest["name"] == "gbtree" and forest["model"]["gbtree_model_param"]["num_parallel_tree"] == "1"
    shrinkage = _shrinkage(forest["model"]["trees"]) if plain else None
    if shrinkage is None:
        raise ModelError(
            "XGBoost's file format does not store the training settings, and this model's trees do not "
            f"reveal them, so a refit would be another model. {_ADVICE}"
        )
    trees = forest["model"]["trees"]
    settings = shrinkage | {
        "n_estimators": booster.num_boosted_rounds(),
        "max_depth": max(_depth(tree) for tree in trees),
        "min_child_weight": min(1.0, *(min(tree["sum_hessian"]) for tree in trees)),
    }
    trace.warnings.append(
        f"XGBoost's file format does not store the training settings. {settings} were read from the trees; "
        f"any others, such as subsample, gamma and constraints, are lost and take their defaults. {_ADVICE}"
    )
    objective = learner["objective"]
    if (balance := float(objective.get("reg_loss_param", {}).get("scale_pos_weight", 1))) != 1:
        settings["scale_pos_weight"] = balance
    return settings | {"objective": objective["name"], "enable_categorical": "c" in learner["feature_types"]}


def _depth(tree: dict[str, Any]) -> int:
    depth, level = 0, [0]
    sides = (tree["left_children"], tree["right_children"])
    while level := [side[node] for node in level for side in sides if side[node] != -1]:
        depth += 1
    return depth


def _shrinkage(trees: list[dict[str, Any]]) -> dict[str, float] | None:
    """The learning rate and both penalties.

    A node with the weight w and the hessian H has the gradient sum -(w (H + lambda) + alpha sign(w)), and a
    leaf stores rate * w. Two leaves' sums add up to their parent's, which is linear in the unknowns
    (rate, rate * lambda, rate * alpha, lambda).
    """
    equations = []
    for tree in trees:
        children = list(zip(tree["left_children"], tree["right_children"]))
        hessian, leaves = tree["sum_hessian"], tree["split_conditions"]
        for node, (left, right) in enumerate(children):
            if left == -1 or children[left][0] != -1 or children[right][0] != -1:
                continue
            w, a, b = tree["base_weights"][node], leaves[left], leaves[right]
            if w and a and b:
                signs = np.sign(w) - np.sign(a) - np.sign(b)
                total = a * hessian[left] + b * hessian[right]
                equations.append([w * hessian[node], w, signs, -(a + b), total])
    if len(equations) < 5:
        return None
    system = np.array(equations)
    system /= np.abs(system).max(axis=1, keepdims=True)
    solution = np.linalg.lstsq(system[:, :4], system[:, 4], rcond=None)[0]
    rate, _, scaled_alpha, penalty = solution
    if rate <= 0 or np.abs(system[:, :4] @ solution - system[:, 4]).max() > 1e-4:
        return None
    return {
        "learning_rate": float(f"{rate:.4g}"),
        "reg_lambda": max(0.0, round(float(penalty), 2)),
        "reg_alpha": max(0.0, round(float(scaled_alpha / rate), 2)),
    }
