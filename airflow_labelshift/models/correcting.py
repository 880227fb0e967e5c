"""A loaded model that can save its own corrections, and make up rows to try them on."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction.training import Rows, lost_settings
from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.models.adjusting import check_outputs, save_adjusted, takes_any_transform
from airflow_labelshift.models.loading import LoadedModel, ask_estimator
from airflow_labelshift.models.marks import holds_correction, mark
from airflow_labelshift.models.outputs import Answer
from airflow_labelshift.models.saving import check_drop_in, embedding_local_code, save_like
from airflow_labelshift.models.versions import (
    ADVICE,
    HERE,
    Mismatch,
    find_mismatches,
    repin,
    require_new_libraries,
)
from airflow_labelshift.models.wire import Adjustment, Refitting

_SAMPLE_ROWS = 50
# Earlier versions name the parts of their wrappers otherwise.
_OLDEST_SKLEARN = (1, 2)
_MADE_UP_ROWS, _MADE_UP_TEXTS = 2000, 20
_FILLERS = {"text": "text", "boolean": False, "clock": pd.Timestamp("2020-01-01")}


class CorrectableModel(LoadedModel):
    """What `Scorer` asks of a model, wherever it runs. A correction is described by fields of a `Build`."""

    @property
    def takes_any_transform(self) -> bool:
        return takes_any_transform(self)

    def made_up_rows(self) -> pd.DataFrame:
        """Return rows that the model accepts, made from its input example or else from its signature.

        There may be none for an estimator, which names its classes without being asked.
        """
        example = _example(self)
        rows = _MADE_UP_TEXTS if self.text_classifier is not None else _MADE_UP_ROWS
        attempts = [] if example is None else [_varied(example, rows), example]
        for frame in [*attempts, _varied(_from_signature(self), rows)]:
            with suppress(LabelShiftError):
                # Unchecked: how rows that nobody sends would be cast says nothing.
                if frame.shape[1] and np.isfinite(_scores(self.answer(frame, check=False))).all():
                    return frame
        if self.classes:
            return _from_signature(self).iloc[:0]
        raise ModelError(
            "Adjusting this model needs some rows to try it on, but the holdout has only logged scores, and "
            "the model no input example that it accepts. Add its input columns to the holdout, or log it "
            "with input_example."
        )

    def check_uncorrected(self) -> None:
        if holds_correction(self.pyfunc, self.directory):
            raise ModelError(
                "This model holds one that a gate has corrected, which was then saved again or wrapped. A "
                "second correction would come on top of the first. Save or wrap the uncorrected model in the "
                "same way, and point the watched alias at that: the gate then corrects it as needed."
            )

    def save_adjusted(self, directory: Path, asked: Adjustment) -> dict[str, Any]:
        form, cut = save_adjusted(self, directory, asked)
        adjusted = LoadedModel(directory)
        check_drop_in(self, adjusted, asked.sample)
        check_outputs(self, adjusted, asked)
        return {"form": form, "cut": cut}

    def check_refittable(self, allow_version_mismatch: bool, with_weights: bool) -> None:
        if self.raw is None:
            raise ModelError(
                f"This {self.pyfunc.metadata.flavors['python_function']['loader_module']} model holds no "
                "scikit-learn, LightGBM, XGBoost or CatBoost classifier, so it cannot be refitted. Pass "
                "train_fn, or use correction='adjust'."
            )
        version = import_module("sklearn").__version__ if find_spec("sklearn") else None
        if version is None or tuple(map(int, version.split(".")[:2])) < _OLDEST_SKLEARN:
            raise ModelError(
                f"A refit needs scikit-learn {'.'.join(map(str, _OLDEST_SKLEARN))} or later, but {HERE} has "
                f"{version or 'none'}. Use correction='adjust'."
            )
        self._mismatches(self.raw, allowed=allow_version_mismatch)
        if with_weights:
            from airflow_labelshift.correction.refitting import check_refittable

            check_refittable(self.raw)

    def save_refitted(self, directory: Path, asked: Refitting) -> dict[str, Any]:
        rows, sample, fault = asked.rows, asked.held_out.head(_SAMPLE_ROWS), None
        if self.classes is not None:
            rows = replace(rows, y=rows.y.astype(np.asarray(self.raw.classes_).dtype))
        if asked.train_fn is None:
            from airflow_labelshift.correction.refitting import refit

            rows = replace(rows, X=self.features(rows.X))
            result = refit(self.raw, rows)
            model, method, warnings = result.model, result.method, list(result.warnings)
            fault = self._lost_settings(rows, asked)
        else:
            model = asked.train_fn(
                self.respelled(rows.X), pd.Series(rows.y, index=rows.X.index, name=asked.label), rows.weights
            )
            method, warnings = "train_fn", []
            if hasattr(model, "predict_proba") and not hasattr(model, "classes_"):
                # Without this, only its labels could be read.
                with suppress(AttributeError):
                    model.classes_ = np.unique(rows.y)
        if np.ptp(rows.importance):
            mark(model)
        mismatches = self._mismatches(model, allowed=asked.allow_version_mismatch)
        layout = self.answer(sample, asked.scored).layout
        with embedding_local_code(self) if asked.train_fn else nullcontext():
            save_like(self, model, directory, scores_only=layout is not None and layout.label is None)
        repin(directory, mismatches)
        if added := require_new_libraries(directory, self.raw, model):
            warnings.append(f"Unlike its parent, the new version requires {', '.join(added)}.")
        check_drop_in(self, LoadedModel(directory), sample)
        warnings += [
            f"Refitted although {found}; the new version requires the latter." for found in mismatches
        ]
        return {"method": method, "warnings": warnings, "fault": fault}

    def _lost_settings(self, rows: Rows, asked: Refitting) -> str | None:
        from airflow_labelshift.correction.refitting import refit

        if asked.held_out_labels is None:
            return None
        data, classes = self.features(asked.held_out), np.array(self.classes or np.unique(rows.y))

        def table(answer: Answer) -> Any:
            if answer.scores is not None:
                return answer.scores
            assert answer.labels is not None
            return (answer.labels[:, None] == classes).astype(float)

        return lost_settings(
            table(ask_estimator(self.raw, data, asked.scored)),
            (asked.held_out_labels[:, None] == classes).argmax(axis=1),
            rows,
            lambda some: table(ask_estimator(refit(self.raw, some).model, data, asked.scored)),
        )

    def _mismatches(self, model: Any, *, allowed: bool) -> list[Mismatch]:
        mismatches = find_mismatches(self.directory, model)
        if mismatches and not allowed:
            raise ModelError(
                f"Refusing to refit: {'; '.join(map(str, mismatches))}. The result might not load where its "
                f"parent serves. {ADVICE} Or pass allow_version_mismatch=True."
            )
        return mismatches


def _scores(answer: Any) -> Any:
    return 0 if answer.scores is None else answer.scores


def _example(model: LoadedModel) -> pd.DataFrame | None:
    with suppress(Exception):
        example = model.pyfunc.metadata.load_input_example(str(model.directory))
        if isinstance(example, np.ndarray):
            example = example.reshape(len(example), -1)
        if len(frame := pd.DataFrame(example)):
            return frame
    return None


def _from_signature(model: LoadedModel) -> pd.DataFrame:
    if model.columns is not None:
        kinds = {name: model.types.get(name, "float") for name in model.columns}
        return pd.DataFrame(
            {name: [_FILLERS.get(kind, 0.0 if kind == "float" else 0)] for name, kind in kinds.items()}
        )
    if model.text_classifier is not None:
        return pd.DataFrame({"text": [_FILLERS["text"]]})
    schema = model.pyfunc.metadata.get_input_schema()
    if schema is not None:
        width = np.prod(schema.inputs[0].shape[1:]) if schema.is_tensor_spec() else len(schema.inputs)
    else:
        width = getattr(model.raw, "n_features_in_", 0)
    return pd.DataFrame(np.zeros((1, max(int(width), 0))))


def _varied(example: pd.DataFrame, rows: int) -> pd.DataFrame:
    """The example's values in new combinations, with noise of many sizes on its fractional numbers."""
    random = np.random.default_rng(0)
    columns = {}
    for name, values in example.items():
        drawn = values.iloc[random.integers(len(values), size=rows)].reset_index(drop=True)
        if drawn.dtype.kind == "f":
            scale = (np.nanmax(np.abs(values), initial=0) or 1) * 10 ** random.uniform(-1, 0.7, rows)
            drawn = (drawn + scale * random.normal(size=rows)).astype(drawn.dtype)
        columns[name] = drawn
    return pd.DataFrame(columns)
