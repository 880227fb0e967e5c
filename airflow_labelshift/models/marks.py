"""The mark by which a corrected model is known again, so that it is never corrected twice.

It is inside the model, since the file that records a correction is lost when the model is saved again.
"""

from __future__ import annotations

import inspect
import mmap
import pickle
import zlib
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from airflow_labelshift.correction.structure import booster_in, is_a, is_network, layers, library_of, parts_of

# Every release's wrapper has a module name that starts with this, so its pickles hold the mark too.
MARK = "labelshift_adjusted"
# An exported network or a state_dict keeps only the weights, so one tensor's all end in the bits 01. That
# moves a weight by a few parts in ten million, and this many different ones end so by chance once in 10^14.
_LEAST_WEIGHTS, _CHECKED_WEIGHTS = 24, 4096


def mark(model: Any) -> None:
    """Put the mark where the model's own format keeps it. It counts until the model is fitted again."""
    *_, last = layers(model)
    booster = booster_in(last)
    if library_of(booster) == "lightgbm":  # Its file has no place for notes, but keeps this unused setting.
        text = booster.model_to_string(num_iteration=-1)
        booster.model_from_string(text.replace("\n[data: ]\n", f"\n[data: {MARK}]\n"))
    elif library_of(booster) == "xgboost":
        booster.set_attr(**{MARK: "yes"})
    elif library_of(booster) == "catboost":
        booster.get_metadata()[MARK] = _fit_id(booster)
    else:
        if is_network(last):
            _mark_weights(last)
        with suppress(TypeError):  # A train_fn may return a path.
            vars(last)[MARK] = _fit_id(last)


def holds_correction(pyfunc: Any, directory: Path) -> bool:
    """Whether a corrected model is anywhere in this loaded model or in its files."""
    parts = parts_of(pyfunc)
    parts += parts_of([_named_in(part.predict) for part in parts if is_a(part, "PythonModel")])
    if found := [each for each in map(_mark_counts, parts) if each is not None]:
        return any(found)
    # A wrapper's code that was passed on to a new model is no sign of a correction.
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc"))
    return any(path.match("labelshift/correction.json") or _has_mark(path) for path in files)


def _named_in(method: Any) -> list[Any]:
    """What a method takes from outside itself, such as a model that its module loads on import."""
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(inspect.unwrap(method))
        return [*found.nonlocals.values(), *found.globals.values()]
    return []


def _mark_counts(part: Any) -> bool | None:
    """None for an object without a mark, and False for one that was fitted again since."""
    if (
        is_a(part, "PriorAdjustedClassifier", "_AdjustedOutput")
        or (is_a(part, "Booster") and MARK.encode() in pickle.dumps(part))
        or (is_network(part) and any(_is_marked(_first_weights(each)) for each in _plain_weights(part)))
        # Quantising takes away the weights that would show a later fit.
        or (is_network(part) and MARK in vars(part) and any(map(_is_quantised, part.modules())))
    ):
        return True
    if is_a(part, "InferenceSession"):
        notes = part.get_modelmeta().custom_metadata_map
    else:
        notes = dict(part.get_metadata()) if is_a(part, "CatBoost") and part.is_fitted() else vars(part)
    return notes[MARK] in ("yes", _fit_id(part)) if MARK in notes else None


def _fit_id(model: Any) -> str:
    """Text that another fit of a model changes, and that saving and loading it does not."""
    if is_a(model, "CatBoost"):
        return str(model.get_metadata()["model_guid"])
    if is_network(model):  # The signs, which another precision leaves as they are.
        return str(sum(zlib.crc32(np.signbit(_first_weights(each))) for each in _plain_weights(model)))
    sums = set()
    for part in parts_of(model) if hasattr(model, "get_params") else ():
        for field in vars(part).values():
            for each in (
                field if isinstance(field, list) else [field.threshold if is_a(field, "Tree") else field]
            ):
                if isinstance(each, np.ndarray) and each.dtype.kind == "f":
                    sums.add(zlib.crc32(each.tobytes()))
    return str(sum(sums))


def _mark_weights(network: Any) -> None:
    for tensor in reversed(_plain_weights(network)):
        # One that is not trained may hold codes or thresholds, which must stay exact.
        if tensor.requires_grad and str(tensor.dtype) == "torch.float32":
            values = tensor.detach().cpu().numpy()
            marked = (values.view(np.int32) & ~3 | 1).view(np.float32)
            marked = np.where(np.isfinite(values) & (values != 0), marked, values)
            if _is_marked(marked):
                tensor.data.copy_(tensor.new_tensor(marked))
                return


def _plain_weights(network: Any) -> list[Any]:
    """Without the quantised and sparse tensors, and those of a subclass, which NumPy cannot read."""
    tensors = (each for each in network.parameters() if type(each).__name__ in ("Parameter", "Tensor"))
    return [each for each in tensors if each.is_floating_point() and str(each.layout) == "torch.strided"]


def _is_quantised(layer: Any) -> bool:
    return "quantized" in type(layer).__module__ or len(_plain_weights(layer)) < len(list(layer.parameters()))


def _first_weights(tensor: Any) -> Any:
    return tensor.detach().flatten()[:_CHECKED_WEIGHTS].float().cpu().numpy()


def _is_marked(weights: Any) -> bool:
    values = weights.ravel()[:_CHECKED_WEIGHTS]
    digits = np.unique(values[np.isfinite(values) & (values != 0)].view(np.int32) & 0x7FFFFF)
    return len(digits) >= _LEAST_WEIGHTS and bool((digits & 3 == 1).all())


def _has_mark(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(MARK.encode()) >= 0:
            return True
    if path.suffix != ".onnx":
        return False
    with suppress(ImportError):  # A model that only runs its graph need not have the library.
        onnx = import_module("onnx")
        tensors = (each for each in onnx.load(path).graph.initializer if each.data_type == each.FLOAT)
        return any(_is_marked(onnx.numpy_helper.to_array(each)) for each in tensors)
    return False
