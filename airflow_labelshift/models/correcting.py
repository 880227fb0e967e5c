"""A loaded model that can save its own corrections."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction.reproduction import lost_settings
from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.adjusting import save_adjusted
from airflow_labelshift.models.examples import made_up_rows
from airflow_labelshift.models.loading import LoadedModel, ask_estimator
from airflow_labelshift.models.orders import Adjustment, Refitting
from airflow_labelshift.models.outputs import Answer
from airflow_labelshift.models.params import check_outputs
from airflow_labelshift.models.saving import check_drop_in, embedding_local_code, save_like
from airflow_labelshift.models.versions import (
    ADVICE,
    HERE,
    Mismatch,
    find_mismatches,
    repin,
    require_new_libraries,
)

_SAMPLE_ROWS = 50
# Earlier versions name the parts of their wrappers otherwise.
_OLDEST_SKLEARN = (1, 2)


class CorrectableModel(LoadedModel):
    """What `Scorer` asks of a model, wherever it runs. A correction is described by fields of a `Build`."""

    def made_up_rows(self) -> pd.DataFrame:
        return made_up_rows(self)

    def save_adjusted(self, directory: Path, asked: Adjustment) -> dict[str, Any]:
        form, cut = save_adjusted(self, directory, asked)
        adjusted = LoadedModel(directory)
        check_drop_in(self, adjusted, asked.sample)
        if form == "pyfunc":
            check_outputs(self, adjusted, asked)
        lost = sorted(set(self.pyfunc.metadata.flavors) - set(adjusted.pyfunc.metadata.flavors))
        warnings = [
            f"The adjusted model loads with mlflow.pyfunc, but not as the flavour {name}." for name in lost
        ]
        return {"form": form, "cut": cut, "warnings": warnings}

    def check_refittable(self, *, allow_version_mismatch: bool, with_weights: bool = True) -> None:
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
                rows.X, pd.Series(rows.y, index=rows.X.index, name=asked.label), rows.weights
            )
            method, warnings = "train_fn", []
            if hasattr(model, "predict_proba") and not hasattr(model, "classes_"):
                # Without this, only its labels could be read.
                with suppress(AttributeError):
                    model.classes_ = np.unique(rows.y)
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
                f"parent serves. {ADVICE} Or use correction='adjust', or pass allow_version_mismatch=True."
            )
        return mismatches
