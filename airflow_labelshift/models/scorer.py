"""All that the steps know of a model. The live estimator sits behind it, in this process or in another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.rows import weighted_rows
from airflow_labelshift.correction.training import effective_size
from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.models.orders import Adjustment, Refitting
from airflow_labelshift.models.outputs import Answer
from airflow_labelshift.models.predictions import ModelOutput, match_classes
from airflow_labelshift.stats.arrays import Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.segments.rows import Segments

ONLY_LABELS = (
    "The model gives only labels, so there are no probabilities to adjust. Use correction='retrain', or "
    "register a model that has predict_proba or returns probabilities."
)
_FEW_EFFECTIVE_ROWS = 0.1


@dataclass(frozen=True, kw_only=True)
class Training:
    """The rows of a refit, with the user's own row weights and training function if there are any."""

    features: pd.DataFrame
    labels: Indices
    own_weights: Any = None
    segments: Segments | None = None
    train_fn: Callable[[Any, Any, Any], Any] | None = None
    allow_version_mismatch: bool = False


class Scorer(ABC):
    """A classifier. No call changes what a later one returns.

    ``columns``, ``types`` and ``classes`` are what the model says of itself, or else None or empty.
    A correction is saved in ``directory`` as the model's drop-in. The abstract methods are those of
    `CorrectableModel`, which knows nothing of the measured classes.
    """

    directory: Path
    columns: list[str] | None
    optional_columns: list[str]
    input_names: list[str]
    types: dict[str, str]
    classes: tuple[Label, ...] | None
    environment: str | None = None

    @abstractmethod
    def answer(self, frame: pd.DataFrame, scored: bool | None = None, check: bool = True) -> Answer: ...

    @abstractmethod
    def made_up_rows(self) -> pd.DataFrame: ...

    @abstractmethod
    def save_adjusted(self, directory: Path, asked: Adjustment) -> dict[str, Any]: ...

    @abstractmethod
    def save_refitted(self, directory: Path, asked: Refitting) -> dict[str, Any]: ...

    @abstractmethod
    def check_refittable(self, *, allow_version_mismatch: bool, with_weights: bool = True) -> None:
        """Refuse, before any training row is read, a model that only a ``train_fn`` could refit."""

    def position_of(self, column: str | None) -> int | None:
        """Among the model's inputs, or None if it is not one. LightGBM records a space as an underscore."""
        spellings = (column, column.replace(" ", "_")) if column else ()
        return next((self.input_names.index(name) for name in spellings if name in self.input_names), None)

    def predict(self, frame: pd.DataFrame, *, scored: bool | None = None) -> ModelOutput:
        """``scored`` says whether the model is already known to give probabilities."""
        return ModelOutput(**vars(self.answer(frame, scored)))

    def adjust(
        self, directory: Path, transform: Transform, measurement: Measurement, sample: pd.DataFrame | None
    ) -> Build:
        """Save the model with ``transform`` on its probabilities. Check it on ``sample`` or made-up rows."""
        position = self.position_of(measurement.segment)
        if transform.by_segment and position is None:
            raise ModelError(
                f"The segment {measurement.segment!r} is not one of the model's inputs, so an adjusted model "
                "could not tell the segments apart."
            )
        rows = self.made_up_rows() if sample is None else sample
        # The holdout may be logged labels of a model that has probabilities.
        output = ModelOutput(**vars(self.answer(rows, measurement.scored or None, sample is not None)))
        if (scores := output.column_scores(measurement)) is None:
            raise ModelError(ONLY_LABELS)
        order = output.column_classes(measurement)
        labels = list(output.classes or [measurement.classes[index] for index in order])
        chosen = None if output.labels is None else output.label_columns(measurement)
        if chosen is not None and output.labels is not None:
            spelled = dict(zip(chosen.tolist(), output.labels.tolist(), strict=True))
            labels = [spelled.get(column, label) for column, label in enumerate(labels)]
        table = scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])
        settings = {
            "transform": transform.reordered(order).to_dict(),
            "segment": {"column": measurement.segment, "position": position},
        }
        asked = Adjustment(settings, labels, rows, sample is None, table, chosen, output.layout)
        saved = self.save_adjusted(directory, asked)
        return Build(
            method="adjust",
            form=saved["form"],
            weights=transform.weights,
            warnings=tuple(saved["warnings"]),
            cut=None if saved["cut"] is None else (measurement.classes[order[1]], float(saved["cut"])),
        )

    def refit(
        self,
        directory: Path,
        transform: Transform,
        measurement: Measurement,
        training: Training,
        *,
        held_out: pd.DataFrame,
        held_out_labels: Indices | None,
    ) -> Build:
        """Save the model refitted with the row weights that make ``transform``.

        With ``held_out_labels``, a refit of ours that cannot reproduce the model on those rows has a fault.
        """
        spelled = self._spelled(measurement, training)
        if transform.by_segment and training.segments is None:
            raise DataError(f"The training data lacks the segment column {measurement.segment!r}.")
        if (importance := transform.training_weights(training.labels, training.segments)) is None:
            raise ModelError("No row weights make this correction in a refit. Use correction='adjust'.")
        even = dict.fromkeys(spelled.tolist(), 1.0)
        rows = weighted_rows(training.features, spelled[training.labels], even, training.own_weights)
        rows = replace(rows, importance=importance)
        asked = Refitting(
            rows,
            measurement.label,
            held_out,
            None if held_out_labels is None else spelled[held_out_labels],
            measurement.scored,
            training.train_fn,
            training.allow_version_mismatch,
        )
        saved = self.save_refitted(directory, asked)
        if effective_size(rows.importance) < _FEW_EFFECTIVE_ROWS * len(rows.y):
            saved["warnings"].append(
                f"The weights leave the {len(rows.y):,} training rows worth "
                f"{effective_size(rows.weights):,.0f}. correction='adjust' loses none."
            )
        return Build(
            method=saved["method"],
            weights=transform.weights,
            training_rows=len(rows.y),
            effective_sample_size=effective_size(rows.weights),
            warnings=tuple(saved["warnings"]),
            fault=saved["fault"],
        )

    def _spelled(self, measurement: Measurement, training: Training) -> NDArray[Any]:
        """The classes as the model predicts them: 1, and not 1.0 or "1"."""
        classes = measurement.classes
        counts = np.bincount(training.labels, minlength=len(classes))
        if absent := [name for name, count in zip(classes, counts, strict=True) if not count]:
            raise DataError(f"The training data has no rows of {absent}. A refit must keep every class.")
        if not self.classes:
            # Without a train_fn this is a bare booster, which knows the classes by their positions.
            return np.asarray(classes) if training.train_fn else np.arange(len(classes))
        return np.asarray(np.asarray(self.classes)[np.argsort(match_classes(self.classes, classes))])
