"""Writing factors on the class odds into a model's own parameters, so that it stays a plain model.

Adding their logarithms to the intercepts multiplies the odds only under a logistic or softmax output, so
the caller must check the result.
"""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.correction.structure import booster_in, is_a, layers, library_of
from airflow_labelshift.models.marks import MARK

Floats = NDArray[np.float64]


def move_intercepts(model: Any, factors: Floats) -> bool:
    """Change a booster, linear model or network, alone or as a last step. False if it has no intercepts."""
    *_, last = layers(model)
    booster = booster_in(last)
    if library_of(booster) == "catboost":
        scale, bias = booster.get_scale_and_bias()
        booster.set_scale_and_bias(scale, (bias + _moves(factors, np.size(bias))).tolist())
    elif library_of(booster) == "lightgbm":
        first_round = booster.dump_model(num_iteration=1)["tree_info"]
        for index, (tree, move) in enumerate(zip(first_round, _moves(factors, len(first_round)))):
            for leaf in range(tree["num_leaves"]):
                booster.set_leaf_output(index, leaf, booster.get_leaf_output(index, leaf) + move)
    elif library_of(booster) == "xgboost":
        _move_xgboost(booster, factors)
    elif is_a(last, "Module"):
        return _move_last_bias(dict(last.named_parameters()), factors) is not None
    elif np.shape(vars(last).get("intercept_")) == (1 if len(factors) == 2 else len(factors),):
        last.intercept_ += _moves(factors, len(last.intercept_))
    else:
        return False
    return True


def move_checkpoint(folder: Path, network: Any, factors: Floats) -> None:
    """Change a transformers network's files in place, so that they stay as their own version wrote them."""
    parameters, safetensors = dict(network.named_parameters()), import_module("safetensors.torch")
    name = _move_last_bias(parameters, factors)
    for path in folder.glob("*.safetensors"):
        if name in (tensors := safetensors.load(path.read_bytes())):
            safetensors.save_file({**tensors, name: parameters[name].data}, path, metadata={"format": "pt"})


def move_graph(graph: Any, factors: Floats, *, scores: str, label: str | None, labels: list[Any]) -> None:
    """Reweight the output ``scores`` of an ONNX graph, and make the output ``label`` follow it."""
    from onnx import helper, numpy_helper

    def replace(name: str, *steps: tuple[str, list[str], dict[str, Any]]) -> None:
        """Pass the tensor of that name through these operators, each with its inputs and attributes."""
        at, node = next((at, node) for at, node in enumerate(graph.node) if name in node.output)
        node.output[list(node.output).index(name)] = f"{name}_0"
        for step, (kind, inputs, attributes) in enumerate(steps, 1):
            output = name if step == len(steps) else f"{name}_{step}"
            place = at + step if name == scores else len(graph.node)
            graph.node.insert(place, helper.make_node(kind, inputs, [output], **attributes))

    scores = next((node.input[0] for node in graph.node if node.op_type == "ZipMap"), scores)
    weights = f"{MARK}_odds"  # A tool that rebuilds the graph drops its notes, but keeps this name.
    graph.initializer.append(numpy_helper.from_array(factors.astype(np.float32), weights))
    replace(scores, ("Mul", [f"{scores}_0", weights], {}), ("LpNormalization", [f"{scores}_1"], {"p": 1}))
    if label is not None:
        names = np.array(labels, dtype=object if isinstance(labels[0], str) else np.int64)
        graph.initializer.append(numpy_helper.from_array(names, "class_names"))
        likeliest = ("ArgMax", [scores], {"axis": 1, "keepdims": 0})
        replace(label, likeliest, ("Gather", ["class_names", f"{label}_1"], {}))


def _moves(factors: Floats, outputs: int) -> Floats:
    """What to add to a model's raw outputs. Two classes may share one."""
    return np.log(factors[1:] / factors[0]) if len(factors) == 2 and outputs < 2 else np.log(factors)


def _move_last_bias(parameters: dict[str, Any], factors: Floats) -> str | None:
    """Change a PyTorch network's last bias that has an entry for each class, and return its name."""
    sizes = (1, 2) if len(factors) == 2 else (len(factors),)
    for name, values in reversed(parameters.items()):
        if name.endswith("bias") and values.numel() in sizes:
            values.data += values.new_tensor(_moves(factors, values.numel()))
            return name
    return None


def _move_xgboost(booster: Any, factors: Floats) -> None:
    saved = json.loads(booster.save_raw("json"))
    moves = _moves(factors, int(saved["learner"]["learner_model_param"]["num_class"]))
    model = saved["learner"]["gradient_booster"].get("model", {})
    if "weights" in model:  # A linear booster's biases come last.
        model["weights"][-len(moves) :] = (model["weights"][-len(moves) :] + moves).tolist()
    for tree, move in zip(model.get("trees", []), moves.tolist()):
        for node, child in enumerate(tree["left_children"]):
            if child == -1:
                tree["split_conditions"][node] += move
    booster.load_model(bytearray(json.dumps(saved).encode()))
