"""Saving the base with a `Transform` on its probabilities, in the closest format to the base's own."""

from __future__ import annotations

import copy
import hashlib
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction import transforms
from airflow_labelshift.correction.structure import is_a, layers, library_of, predicts_likeliest
from airflow_labelshift.errors import ModelError
from airflow_labelshift.models import wrapper
from airflow_labelshift.models.inputs import cause_of
from airflow_labelshift.models.loading import LoadedModel
from airflow_labelshift.models.saving import BOOSTER_FLAVORS, copy_model, save_like, write_metadata
from airflow_labelshift.models.versions import find_mismatches, read_description
from airflow_labelshift.models.wire import Adjustment

# Support vector machines label a few rows against their own probabilities.
_LEAST_AGREEMENT = 0.95
# Made-up rows must come this close to a cut to show it.
_WIDEST_GAP = 0.01
_ENVIRONMENT_FILES = ("requirements.txt", "constraints.txt", "conda.yaml", "python_env.yaml")
_SPREAD_ROWS, _END_ROWS = 200, 30
# A value on fewer rows may lie in one range of the scores by chance.
_LEAST_BAND_ROWS = 3


def save_adjusted(base: LoadedModel, directory: Path, asked: Adjustment) -> tuple[str, float | None]:
    """Write the adjusted model. Return its form, "estimator", "intercepts" or "pyfunc", and its cut."""
    cut, flavors = _label_rule(base, asked), base.pyfunc.metadata.flavors
    settings = {**asked.settings, "cut": cut}
    factors = transforms.transform_from_dict(settings["transform"]).odds_factors
    # Saving the estimator again under another version would contradict the base's requirements.
    if base.raw is not None and not find_mismatches(base.directory, base.raw):
        if "sklearn" in flavors and base.classes:
            _save_estimator(base, directory, settings)
            return "estimator", cut
        if any(name in flavors for name in BOOSTER_FLAVORS) and len(asked.sample) and factors is not None:
            save_like(base, _with_moved_intercepts(base.raw, factors), directory)
            moved = LoadedModel(directory).answer(asked.sample, scored=True, check=False).scores
            wanted = wrapper.corrector(asked.sample, settings)(asked.scores)
            if moved is not None and np.allclose(moved, wanted, atol=1e-5):
                return "intercepts", cut
            shutil.rmtree(directory)
    if base.text_classifier is not None:
        settings["text"] = True
    elif base.classes:
        if base.default_params and "sklearn" not in flavors:
            raise ModelError(
                f"The model takes the params {sorted(base.default_params)}, which an adjusted copy saved "
                "here would ignore. Pass environment='model', or use correction='retrain'."
            )
        settings["method"] = flavors["python_function"].get("predict_fn", "predict")
        settings["labels_as_column"] = "catboost" in flavors and len(base.classes) > 2
    else:
        assert asked.layout is not None
        settings |= {
            "score_columns": asked.layout.scores,
            "label_column": asked.layout.label,
            "confidence": asked.layout.confidence,
            "labels": asked.labels,
            "cut_param": _cut_param(base, cut) if len(asked.labels) == 2 else None,
        }
    _save_pyfunc(base, directory, settings)
    return "pyfunc", cut


def _label_rule(base: LoadedModel, asked: Adjustment) -> float | None:
    """Return the score from which the base predicts its second class, or None if it picks the likeliest."""
    scores, chosen = asked.scores, asked.chosen
    is_plain = base.text_classifier is not None or (base.raw is not None and predicts_likeliest(base.raw))
    if chosen is None or (is_plain and asked.is_made_up):
        return None
    declared = _declared_cuts(base.raw)
    if asked.is_made_up and not _shows_the_rule(scores, chosen, is_declared=bool(declared)):
        raise ModelError(
            "The model turns its probabilities into labels by a rule of its own, and the holdout has no "
            "features on which to learn it. Add the model's input columns to the holdout."
        )
    cuts: list[float | None] = [None]
    if scores.shape[1] == 2:
        fractions = [value for value in base.default_params.values() if isinstance(value, float)]
        cuts = [*declared, None, *fractions, *_cuts_between(scores[:, 1], chosen)]
    agreement = [_agreement(wrapper.choose(scores, cut), chosen) for cut in cuts]
    if max(agreement) < _LEAST_AGREEMENT:
        raise ModelError(
            f"The model's labels follow from its probabilities on only {max(agreement):.0%} of the rows "
            "outside its commonest label, so adjusted probabilities cannot be turned into its labels. "
            "Pass train_fn, or use correction='retrain'."
        )
    return cuts[int(np.argmax(agreement))]


def _cut_param(base: LoadedModel, cut: float | None) -> str | None:
    """The param whose default is the model's cut-off. The wrapper checks this on each request."""
    fractions = {name: value for name, value in base.default_params.items() if isinstance(value, float)}
    return next((name for name, value in fractions.items() if value == (cut or 0.5)), None)


def _shows_the_rule(scores: NDArray[np.float64], chosen: NDArray[np.intp], *, is_declared: bool) -> bool:
    """Whether the rows have every label, and for two classes lie close to the cut on both sides."""
    if len(np.unique(chosen)) < scores.shape[1]:
        return False
    if is_declared or scores.shape[1] > 2:
        return True
    return bool(scores[chosen == 1, 1].min() - scores[chosen == 0, 1].max() < _WIDEST_GAP)


def _agreement(guessed: NDArray[np.intp], chosen: NDArray[np.intp]) -> float:
    """Rows where both give the commonest label are left out: they would hide a rule for a rare class."""
    usual = np.bincount(chosen).argmax()
    telling = (guessed != usual) | (chosen != usual)
    return float(np.mean(guessed[telling] == chosen[telling])) if telling.any() else 1.0


def _declared_cuts(raw: Any) -> list[float]:
    for layer in layers(raw):
        threshold = getattr(layer, "best_threshold_", getattr(layer, "threshold", None))
        if isinstance(threshold, float) and 0 < threshold < 1:
            # The threshold may be that of the first class.
            return [float(threshold), float(np.nextafter(1 - threshold, 1))]
    return []


def _cuts_between(scores: NDArray[np.float64], chosen: NDArray[np.intp]) -> list[float]:
    """Guesses at a cut that is buried in the model's code, the roundest first."""
    if np.ptp(chosen) == 0:
        return []
    middle = float(scores[chosen == 0].max() + scores[chosen == 1].min()) / 2
    return [*(round(middle, digits) for digits in range(1, 7)), middle]


def _ship_wrapper(code: Path) -> ModuleType:
    """Copy the wrapper and the transforms into a model's code folder, and return that copy of the wrapper."""
    shipped = _ship(Path(transforms.__file__).read_text(encoding="utf-8"), code, "labelshift_transforms")
    source = Path(wrapper.__file__).read_text(encoding="utf-8")
    return _ship(source.replace(transforms.__name__, shipped.__name__), code, "labelshift_adjusted")


def _ship(source: str, code: Path, stem: str) -> ModuleType:
    """The name ends in a hash, since one process may load models that different releases saved."""
    name = f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    code.mkdir(parents=True, exist_ok=True)
    (code / f"{name}.py").write_text(source, encoding="utf-8")
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        exec(compile(source, f"{name}.py", "exec"), vars(sys.modules[name]))
    return sys.modules[name]


def _save_estimator(base: LoadedModel, directory: Path, settings: dict[str, Any]) -> None:
    """Keep the scikit-learn flavour. The class is pickled by reference to the shipped module."""
    code = base.pyfunc.metadata.flavors["python_function"].get("code") or "code"
    save_like(base, _ship_wrapper(directory / code).PriorAdjustedClassifier(base.raw, settings), directory)
    metadata = read_description(directory)
    for flavor in ("python_function", "sklearn"):
        metadata["flavors"][flavor]["code"] = code
    write_metadata(metadata, directory)


def _save_pyfunc(base: LoadedModel, directory: Path, settings: dict[str, Any]) -> None:
    """Nest the base's folder, untouched, inside a model that the shipped module loads."""
    copy_model(base.directory, directory / "data" / wrapper.BASE_FOLDER)
    (directory / "data" / wrapper.SETTINGS_FILE).write_text(json.dumps(settings), encoding="utf-8")
    metadata = read_description(base.directory)
    example = metadata.get("saved_input_example_info") or {}
    for name in (*_ENVIRONMENT_FILES, example.get("artifact_path"), example.get("serving_input_path")):
        if name and (base.directory / name).is_file():
            shutil.copyfile(base.directory / name, directory / name)
    if (base.directory / "wheels").is_dir():
        copy_model(base.directory / "wheels", directory / "wheels")
    pyfunc = metadata["flavors"]["python_function"]
    kept = {name: pyfunc[name] for name in ("env", "python_version", "config") if name in pyfunc}
    loader = _ship_wrapper(directory / "code").__name__
    metadata["flavors"] = {
        "python_function": kept | {"loader_module": loader, "code": "code", "data": "data"}
    }
    write_metadata(metadata, directory)


def _with_moved_intercepts(model: Any, weights: NDArray[np.float64]) -> Any:
    """A copy of a booster with log(weights) added to its raw scores, in its own trees and native format.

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
    for index, (tree, move) in enumerate(zip(first_round, moves)):
        for leaf in range(tree["num_leaves"]):
            booster.set_leaf_output(index, leaf, booster.get_leaf_output(index, leaf) + move)


def _move_xgboost(booster: Any, moves: NDArray[np.float64]) -> None:
    saved = json.loads(booster.save_raw("json"))
    first_round = saved["learner"]["gradient_booster"].get("model", {}).get("trees", [])
    for tree, move in zip(first_round, moves.tolist()):
        for node, child in enumerate(tree["left_children"]):
            if child == -1:
                tree["split_conditions"][node] += move
    booster.load_model(bytearray(json.dumps(saved).encode()))


def check_outputs(base: LoadedModel, adjusted: LoadedModel, asked: Adjustment) -> None:
    """Refuse an adjusted model that fails under params which its base accepts, or keeps its decisions."""
    if asked.sample.empty:
        return
    # The ends too, where the decisions for a rare class lie.
    order = np.argsort(asked.scores[:, -1])
    rows = np.unique([*order[:: -(-len(order) // _SPREAD_ROWS)], *order[:_END_ROWS], *order[-_END_ROWS:]])
    sample, scores = asked.sample.iloc[rows], asked.scores[rows]
    request = base.request(sample)
    moved = wrapper.corrector(sample, asked.settings)(scores)
    # A signature lists no values for a param, so text cannot be tried. The wrapper checks each request.
    others = [
        {name: not value if isinstance(value, bool) else value + (1 if isinstance(value, int) else 0.1)}
        for name, value in base.default_params.items()
        if isinstance(value, (int, float))
    ]
    for options in ({}, *({"params": params} for params in others)):
        try:
            output = base.pyfunc.predict(request, **options)
        except Exception:  # No caller gets an answer to this request from the base either.
            continue
        try:
            found = wrapper.columns_of(adjusted.pyfunc.predict(request, **options))
        except Exception as error:
            raise ModelError(
                f"The model cannot be adjusted. {cause_of(error)} Pass train_fn, or log the model without "
                "those params."
            ) from None
        for name, values in wrapper.columns_of(output).items():
            echoes = (np.array_equal(values, column) for _, column in sample.items())
            if (
                np.array_equal(values, found.get(name, ()))
                and _should_change(values, scores, moved)
                and not any(echoes)
            ):
                raise ModelError(
                    f"The model cannot be adjusted: its output {name!r} follows from its probabilities, and "
                    "would stay as the base's. Name its one decision 'prediction' and derive the others "
                    "where it is used, or pass train_fn."
                )


def _should_change(values: Any, before: Any, after: Any) -> bool:
    """Whether a column is a function of the probabilities, under which the new ones give other values."""
    if values.size != len(before) or values.dtype.kind not in "biufUO":
        return False
    if before.shape[1] > 2:
        chosen, texts = before.argmax(axis=1), values.ravel().astype(str)
        is_label = len(set(zip(chosen, texts))) == len(set(chosen)) and len(set(texts)) > 1
        return bool(is_label and (chosen != after.argmax(axis=1)).any())
    order = np.argsort(before[:, 1], kind="stable")
    ranked = values.ravel()[order]
    codes = pd.factorize(ranked.astype(str))[0]
    steps = np.diff(ranked.astype(float)) if ranked.dtype.kind in "iuf" else np.zeros(1)
    # Codes are given in order of appearance, so they never fall if each value has a range of its own.
    is_banded = (np.diff(codes) >= 0).all() and np.bincount(codes).min() >= _LEAST_BAND_ROWS
    is_monotone = (
        codes.max() >= _LEAST_BAND_ROWS and steps.any() and ((steps >= 0).all() or (steps <= 0).all())
    )
    nearest = np.minimum(np.searchsorted(before[order, 1], after[order, 1]), len(order) - 1)
    return bool((is_banded or is_monotone) and (codes[nearest] != codes).sum() >= _LEAST_BAND_ROWS)
