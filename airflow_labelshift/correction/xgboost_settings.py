"""The training settings that can be read back from XGBoost's trees, whose file does not store them."""

import json
from typing import Any

import numpy as np

from airflow_labelshift.correction.estimators import Trace
from airflow_labelshift.errors import ModelError

_ADVICE = "Use correction='adjust', pass train_fn, or log the model with mlflow.sklearn, which keeps them."


def recover_settings(booster: Any, trace: Trace) -> dict[str, Any]:
    """Arguments for an ``XGBClassifier`` that grows trees like this booster's."""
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
        children, hessian = (
            list(zip(tree["left_children"], tree["right_children"], strict=True)),
            tree["sum_hessian"],
        )
        for node, (left, right) in enumerate(children):
            if left == -1 or children[left][0] != -1 or children[right][0] != -1:
                continue
            w, a, b = (
                tree["base_weights"][node],
                tree["split_conditions"][left],
                tree["split_conditions"][right],
            )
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
