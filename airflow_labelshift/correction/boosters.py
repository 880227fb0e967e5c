"""Weighted fits of LightGBM, XGBoost and CatBoost models.

A model that stopped early is refitted with the number of trees it stopped at, on all the rows.
"""

from __future__ import annotations

import inspect
import json
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split

from airflow_labelshift.correction.estimators import Trace
from airflow_labelshift.correction.structure import is_a, library_of
from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import ModelError

_LIGHTGBM_STOPPING = ("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change")
_LIGHTGBM_ROUNDS = (
    *("num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees", "num_round", "num_rounds"),
    *("nrounds", "num_boost_round", "n_estimators", "max_iter"),
)
_CATBOOST_STOPPING = ("early_stopping_rounds", "od_wait", "od_type", "od_pval", "use_best_model")
_CATBOOST_ROUNDS = ("iterations", "n_estimators", "num_boost_round", "num_trees")
_ADVICE = "Use correction='adjust', pass train_fn, or log the model with mlflow.sklearn, which keeps them."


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
        return _fit(xgboost.XGBClassifier(**settings), rows).get_booster()
    if is_a(model, "LGBMClassifier"):
        return _lightgbm(model, rows)
    return _xgboost(model, rows, trace) if is_a(model, "XGBClassifier") else _catboost(model, rows)


def _fit(model: Any, rows: Rows, **options: Any) -> Any:
    model.fit(rows.X, rows.y, sample_weight=rows.weights, **options)
    return model


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _stop_early(model: Any, rows: Rows) -> Any:
    """Learn where an unfitted model would stop, on a fifth of the rows set aside."""
    positions = train_test_split(np.arange(len(rows.y)), test_size=0.2, stratify=rows.y, random_state=0)
    inside, outside = (rows.uncorrected().take(part) for part in positions)
    if "eval_X" in inspect.signature(model.fit).parameters:
        return _fit(model, inside, eval_X=outside.X, eval_y=outside.y)
    return _fit(model, inside, eval_set=[(outside.X, outside.y)])


def _lightgbm(model: Any, rows: Rows) -> Any:
    settings = model.get_params(deep=False)
    if not model.__sklearn_is_fitted__():
        if not any(settings.get(name) for name in _LIGHTGBM_STOPPING):
            return _fit(type(model)(**settings), rows)
        model = _stop_early(type(model)(**settings), rows)
    booster = model.booster_
    if model.best_iteration_ or booster.current_iteration() < booster.params.get("num_iterations", 0):
        rounds = model.best_iteration_ or booster.current_iteration()
        settings = _without(settings, *_LIGHTGBM_ROUNDS) | {"n_estimators": rounds}
    categorical = booster.params.get("categorical_column") or "auto"
    return _fit(type(model)(**_without(settings, *_LIGHTGBM_STOPPING)), rows, categorical_feature=categorical)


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
            return _fit(type(model)(**settings), rows)
        model = _stop_early(type(model)(**settings), rows)
    elif _is_from_own_file(model):
        settings |= {"base_score": None} | _recover_settings(model.get_booster(), trace)
    if (best := model.get_booster().attr("best_iteration")) is not None:
        settings["n_estimators"] = int(best) + 1
    settings |= {"early_stopping_rounds": None, "callbacks": callbacks or None}
    return _fit(type(model)(**settings), rows)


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
    fitted = _fit(type(model)(**settings), rows)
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
