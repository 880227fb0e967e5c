"""Saving the base with a `Transform` on its probabilities, in the closest format to the base's own."""

from __future__ import annotations

import hashlib
import json
import pickle
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift import segment_keys
from airflow_labelshift.correction import transforms
from airflow_labelshift.correction.structure import layers, predicts_likeliest
from airflow_labelshift.errors import ModelError
from airflow_labelshift.models import wrapper
from airflow_labelshift.models.inputs import cause_of
from airflow_labelshift.models.intercepts import move_checkpoint, move_graph, move_intercepts
from airflow_labelshift.models.loading import LoadedModel
from airflow_labelshift.models.marks import MARK, mark
from airflow_labelshift.models.saving import copy_model, save_like, write_metadata, write_skops
from airflow_labelshift.models.versions import ADVICE, find_mismatches, read_description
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
    """Write the adjusted model with all of the base's flavours, or refuse.

    Return its form, "intercepts", "estimator" or "pyfunc", and its cut. A form counts only if the saved
    model, loaded again, gives the sample the probabilities that the transform asks for.
    """
    cut, flavor = _label_rule(base, asked), _flavor_of(base)
    asked = replace(asked, settings={**asked.settings, "cut": cut})
    is_uniform = transforms.transform_from_dict(asked.settings["transform"]).odds_factors is not None
    forms = {"intercepts": _save_intercepts} if flavor and is_uniform and len(asked.sample) else {}
    if takes_any_transform(base):
        forms |= {"estimator": _save_estimator} if flavor else {"pyfunc": _save_pyfunc}
    for form, save in forms.items():
        if save(base, directory, asked) and _serves_as_asked(base, LoadedModel(directory), asked):
            return form, cut
        shutil.rmtree(directory, ignore_errors=True)
    if takes_any_transform(base):
        raise ModelError(
            "Saved and loaded again, the adjusted model does not give the corrected probabilities. With "
            "segments, check that the model's signature does not change the segment's values."
        )
    if mismatches := find_mismatches(base.directory, base.inner):
        raise ModelError(f"The model cannot be saved again in its own format: {mismatches[0]}. {ADVICE}")
    raise ModelError(
        f"This correction cannot be written into the model's own format, and mlflow.{flavor or 'pyfunc'}"
        ".load_model would fail on any other. Use correction='retrain', or log the model with mlflow.sklearn "
        "or as an mlflow.pyfunc.PythonModel."
    )


def takes_any_transform(base: LoadedModel) -> bool:
    """Whether the base's loaders would accept a wrapper. If not, only its intercepts can be changed."""
    if (flavor := _flavor_of(base)) is None:
        return base.raw is None
    is_skops = base.pyfunc.metadata.flavors[flavor].get("serialization_format") == "skops"
    is_wrappable = flavor in ("sklearn", "lightgbm", "xgboost") and base.classes is not None
    return is_wrappable and not (is_skops and find_mismatches(base.directory, base.raw))


def _flavor_of(base: LoadedModel) -> str | None:
    return next((name for name in base.pyfunc.metadata.flavors if name != "python_function"), None)


def _serves_as_asked(base: LoadedModel, adjusted: LoadedModel, asked: Adjustment) -> bool:
    def gives(model: LoadedModel, wanted: Any) -> bool:
        answer = model.answer(asked.sample, scored=True, check=False)
        found: Any = answer.scores
        if asked.layout is not None and asked.layout.confidence:
            found = np.where(answer.labels == asked.labels[1], found, 1 - found)
        found = found if found.ndim == 2 else np.column_stack([1 - found, found])
        return bool(np.allclose(found, wanted, rtol=1e-4, atol=2e-5))

    # A base that answers at random cannot be compared even with itself.
    wanted = wrapper.corrector(asked.sample, asked.settings)(asked.scores)
    return gives(adjusted, wanted) or (_flavor_of(base) is None and not gives(base, asked.scores))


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
    """Copy the wrapper and its imports into a model's code folder, and return that copy of the wrapper."""
    source = Path(wrapper.__file__).read_text(encoding="utf-8")
    for module, stem in ((transforms, "labelshift_transforms"), (segment_keys, "labelshift_segments")):
        shipped = _ship(Path(str(module.__file__)).read_text(encoding="utf-8"), code, stem)
        source = source.replace(module.__name__, shipped.__name__)
    return _ship(source, code, MARK)


def _ship(source: str, code: Path, stem: str) -> ModuleType:
    """The name ends in a hash, since one process may load models that different releases saved."""
    name = f"{stem}_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    code.mkdir(parents=True, exist_ok=True)
    (code / f"{name}.py").write_text(source, encoding="utf-8")
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        exec(compile(source, f"{name}.py", "exec"), vars(sys.modules[name]))
    return sys.modules[name]


def _save_intercepts(base: LoadedModel, directory: Path, asked: Adjustment) -> bool:
    """Save a plain model with the factors in its parameters. False if it has no place for them."""
    factors: Any = transforms.transform_from_dict(asked.settings["transform"]).odds_factors
    flavors, layout = base.pyfunc.metadata.flavors, asked.layout
    if "onnx" in flavors and layout is not None and asked.settings["cut"] is None:
        copy_model(base.directory, directory)
        onnx, path = import_module("onnx"), str(directory / flavors["onnx"]["data"])
        model = onnx.load(path)
        move_graph(model.graph, factors, scores=layout.scores[0], label=layout.label, labels=asked.labels)
        model.metadata_props.add(key=MARK, value="yes")
        onnx.save(model, path)
    elif base.text_classifier is not None and "model_binary" in flavors["transformers"]:
        copy_model(base.directory, directory)
        folder = directory / flavors["transformers"]["model_binary"]
        move_checkpoint(folder, LoadedModel(base.directory).inner.model, factors)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | {MARK: "yes"}), encoding="utf-8")
    else:
        # Saved by another version, the model might not load under the base's requirements.
        if not (base.raw is not None or "pytorch" in flavors) or find_mismatches(base.directory, base.inner):
            return False
        if not move_intercepts(model := LoadedModel(base.directory).inner, factors):
            return False
        mark(model)
        save_like(base, model, directory)
    write_metadata(read_description(directory), directory)
    return True


class _Call:
    """Unpickled, it is the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.parts = function, arguments

    def __reduce__(self) -> Any:
        return self.parts


def _save_estimator(base: LoadedModel, directory: Path, asked: Adjustment) -> bool:
    """Make the flavour load the base inside the shipped wrapper. Only skops must write the base again."""
    copy_model(base.directory, directory)
    metadata, settings = read_description(directory), {**asked.settings, **_margin_settings(base, asked)}
    pyfunc, own = (metadata["flavors"][name] for name in ("python_function", _flavor_of(base)))
    pyfunc["code"] = own["code"] = pyfunc.get("code") or "code"
    kind = _ship_wrapper(directory / own["code"]).PriorAdjustedClassifier
    path = directory / (own.get("pickled_model") or own["data"])
    if "xgboost" in metadata["flavors"]:
        path.with_name(wrapper.SETTINGS_FILE).write_text(json.dumps(settings), encoding="utf-8")
        own["model_class"] = f"{kind.__module__}.{kind.__name__}"
    elif own.get("serialization_format") == "skops":
        own["skops_trusted_types"] = write_skops(
            kind(base.raw, settings), path, own.get("skops_trusted_types")
        )
    else:
        path.write_bytes(
            pickle.dumps(_Call(kind, _Call(pickle.loads, path.read_bytes()), settings), protocol=4)
        )
    write_metadata(metadata, directory)
    return True


def _margin_settings(base: LoadedModel, asked: Adjustment) -> dict[str, Any]:
    """Whether `decision_function` picks the base's labels, and how far it moves for each unit of log odds.

    That is not 1 for an SVM or AdaBoost.
    """
    if not hasattr(base.raw, "decision_function") or asked.chosen is None or asked.sample.empty:
        return {}
    *_, last = layers(base.raw)
    margins = np.reshape(base.raw.decision_function(base.features(asked.sample)), (len(asked.sample), -1))
    count = len(asked.labels)
    by_pair = count > 2 and getattr(last, "decision_function_shape", None) == "ovo"
    if by_pair or margins.shape[1] == 1:
        margins = margins @ wrapper.margin_signs(count, by_pair=True).T / count
    rows = asked.scores.min(axis=1) > 1e-3
    odds, gaps = np.log(asked.scores[rows, -1] / asked.scores[rows, 0]), margins[rows, -1] - margins[rows, 0]
    return {
        "one_vs_one": by_pair,
        "margins_decide": by_pair or _agreement(margins.argmax(axis=1), asked.chosen) >= _LEAST_AGREEMENT,
        "margin_scale": float(np.polyfit(odds, gaps, 1)[0]) if len(set(odds)) > 1 else 1.0,
    }


def _save_pyfunc(base: LoadedModel, directory: Path, asked: Adjustment) -> bool:
    """Nest the base's folder, untouched, inside a model that the shipped module loads."""
    assert asked.layout is not None
    settings = asked.settings | {
        "score_columns": asked.layout.scores,
        "label_column": asked.layout.label,
        "confidence": asked.layout.confidence,
        "labels": asked.labels,
        "cut_param": _cut_param(base, asked.settings["cut"]) if len(asked.labels) == 2 else None,
    }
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
    return True


def check_outputs(base: LoadedModel, adjusted: LoadedModel, asked: Adjustment) -> None:
    """Refuse an adjusted model that fails under params which its base accepts, or keeps its decisions."""
    if asked.sample.empty or asked.layout is None:  # An estimator or a pipeline gives nothing further.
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
                name != asked.layout.label
                and np.array_equal(values, found.get(name, ()))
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
