"""Prior adjustment written into a booster's own trees, so that it stays in its native format."""

import copy
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.correction.structure import is_a, library_of


def with_moved_intercepts(model: Any, weights: NDArray[np.float64]) -> Any:
    """A copy of a booster with log(weights) added to its raw scores.

    That multiplies the odds under the logistic and softmax objectives only, so check the result.
    """
    moves = np.log(weights[1:] / weights[0]) if len(weights) == 2 else np.log(weights)
    moved = copy.deepcopy(model)
    if library_of(model) == "catboost":
        scale, bias = moved.get_scale_and_bias()
        moved.set_scale_and_bias(
            scale, (np.resize(bias, len(moves)) + moves).tolist() if np.size(bias) == len(moves) else bias
        )
    elif library_of(model) == "lightgbm":
        booster = getattr(moved, "booster_", moved)
        # Before 4.7 a copy forgets these, and with them which columns are categories.
        booster.params = dict(getattr(model, "booster_", model).params)
        _move_lightgbm(booster, moves)
    else:
        _move_xgboost(moved if is_a(moved, "Booster") else moved.get_booster(), moves)
    return moved


def _move_lightgbm(booster: Any, moves: NDArray[np.float64]) -> None:
    first_round = booster.dump_model(num_iteration=1)["tree_info"]
    for index, (tree, move) in enumerate(zip(first_round, moves, strict=False)):
        for leaf in range(tree["num_leaves"]):
            booster.set_leaf_output(index, leaf, booster.get_leaf_output(index, leaf) + move)


def _move_xgboost(booster: Any, moves: NDArray[np.float64]) -> None:
    saved = json.loads(booster.save_raw("json"))
    first_round = saved["learner"]["gradient_booster"].get("model", {}).get("trees", [])
    for tree, move in zip(first_round, moves.tolist(), strict=False):
        for node, child in enumerate(tree["left_children"]):
            if child == -1:
                tree["split_conditions"][node] += move
    booster.load_model(bytearray(json.dumps(saved).encode()))
