"""The steps' interface to a model, in this process or another, in the order of the measured classes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction.build import Build, weighted_rows
from airflow_labelshift.correction.training import effective_size
from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.errors import ConfigurationError, DataError, ModelError
from airflow_labelshift.models.outputs import Answer, are_many, differences
from airflow_labelshift.models.wire import Adjustment, Refitting
from airflow_labelshift.models.zones import readings, zone_of
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, encode_labels, match_labels
from airflow_labelshift.stats.predictions import Measurement, Predictions, as_predictions
from airflow_labelshift.stats.segments.rows import Segments

ONLY_LABELS = (
    "The model gives only labels, so there are no probabilities to adjust. Use correction='retrain', or "
    "register a model that has predict_proba or returns probabilities."
)
_FEW_EFFECTIVE_ROWS = 0.1
_COMPARED_ROWS = 500
_SCORE_PREFIX = re.compile(r"^(probability|proba|prob|score|p)[_ ]?(class[_ ]?)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Training:
    """The rows of a refit, with the user's own row weights and training function if there are any."""

    features: pd.DataFrame
    labels: Indices
    own_weights: Any = None
    segments: Segments | None = None
    train_fn: Callable[[Any, Any, Any], Any] | None = None
    allow_version_mismatch: bool = False


@dataclass(frozen=True)
class ModelOutput(Answer):
    """An `Answer`, with methods that put it in the order of a measurement's classes."""

    def to_predictions(self, measurement: Measurement) -> Predictions:
        """The output in the order of the measurement's classes."""
        scores, labels = self.column_scores(measurement), self.labels
        if scores is not None:
            order = np.argsort(self.column_classes(measurement))
            if scores.ndim == 1:
                # Left as one score wherever it can be, so that its checks quote the model's own values.
                scores = scores if order[measurement.positive] == 1 else 1 - scores
            elif (np.diff(order) < 0).any():
                scores, labels = scores[:, order], self.with_labels().labels  # A tie goes to its own first.
        if labels is not None and self.classes and _is_encoded(self.classes, measurement.classes):
            labels = np.array(measurement.classes, dtype=object)[self.label_columns(measurement)]
        return as_predictions(measurement, labels=labels, scores=scores)

    def with_labels(self) -> "ModelOutput":
        """Return it with the labels that an estimator left out because they are its likeliest classes."""
        if self.labels is not None or self.scores is None or not self.classes:
            return self
        return replace(self, labels=np.array(self.classes, dtype=object)[self.scores.argmax(axis=1)])

    def column_scores(self, measurement: Measurement) -> Floats | None:
        """`scores`, but a confidence becomes the probability of the second class, if there are only two."""
        if self.scores is None or not self._is_confidence:
            return self.scores
        if len(measurement.classes) > 2:
            return None
        return np.where(self.label_columns(measurement) == 1, self.scores, 1 - self.scores)

    def label_columns(self, measurement: Measurement) -> Indices:
        """For each row, the score column of its label."""
        classes = self.classes or [measurement.classes[at] for at in self.column_classes(measurement)]
        return encode_labels(self.labels, classes, what="The predictions")

    def column_classes(self, measurement: Measurement) -> list[int]:
        """For each score column, the index of its class. A lone score counts as the second of two."""
        classes = measurement.classes
        if self.classes is not None:
            return _match_classes(self.classes, classes)
        if self.scores is None or self._is_confidence:
            return list(range(len(classes)))
        named = _classes_in_names(self.score_names, classes)
        if self.scores.ndim == 2:
            if self.scores.shape[1] != len(classes):
                raise ModelError(
                    f"The model returns {self.scores.shape[1]} probability columns, but the labels have "
                    f"{len(classes)} classes: {list(classes)}. The holdout needs rows of every class."
                )
            return named or list(range(len(classes)))
        if len(classes) != 2:
            raise ModelError(
                f"The model returns one score a row, but there are {len(classes)} classes: {list(classes)}. "
                "Return a label, or one probability per class."
            )
        owner = named[0] if named else measurement.positive
        return [1 - owner, owner]

    @property
    def _is_confidence(self) -> bool:
        return self.layout is not None and self.layout.confidence


class Scorer(ABC):
    """A classifier.

    ``columns``, ``types`` and ``classes`` are what the model says of itself, or else None or empty.
    A correction is saved in ``directory`` as the model's drop-in. The work is done by a
    `CorrectableModel`, which knows nothing of the measured classes.
    """

    directory: Path
    columns: list[str] | None
    optional_columns: list[str]
    input_names: list[str]
    types: dict[str, str]
    classes: tuple[Label, ...] | None
    takes_any_transform: bool
    """If not, `adjust` refuses a transform that has no `odds_factors`."""
    environment: str | None = None
    zones: Mapping[str, str] = MappingProxyType({})
    """By column, the zone in which the model gets its times: the first that it met, unless set."""

    @abstractmethod
    def _ask(self, task: str, method: str, *arguments: Any) -> Any:
        """Call a method of the `CorrectableModel`. ``task`` completes "failed while", for messages."""

    def answer(self, frame: pd.DataFrame, scored: bool | None = None, check: bool = True) -> Answer:
        return cast(Answer, self._ask("scoring", "answer", frame, scored, check))

    def made_up_rows(self) -> pd.DataFrame:
        return self._ask("scoring", "made_up_rows")

    def check_refittable(self, *, allow_version_mismatch: bool, with_weights: bool = True) -> None:
        """Refuse, before any training row is read, a model that only a ``train_fn`` could refit."""
        self._ask("being examined", "check_refittable", allow_version_mismatch, with_weights)

    def check_uncorrected(self) -> None:
        """Refuse a model that holds a corrected one, which would be corrected twice."""
        self._ask("being examined", "check_uncorrected")

    def position_of(self, column: str | None) -> int | None:
        """Return a column's place among the model's inputs, or None. LightGBM spells a space as "_"."""
        spellings = (column, column.replace(" ", "_")) if column else ()
        return next((self.input_names.index(name) for name in spellings if name in self.input_names), None)

    def predict(self, frame: pd.DataFrame, *, scored: bool | None = None) -> ModelOutput:
        """Score the rows. ``scored`` says whether the model is already known to give probabilities."""
        return ModelOutput(**vars(self.answer(self.in_zones(frame, scored=scored), scored)))

    def in_zones(self, frame: pd.DataFrame, *, scored: bool | None = None) -> pd.DataFrame:
        """Return the rows with their times in `zones`. Refuse doubtful times on which the answers depend."""
        for name, kind in frame.dtypes.items():
            is_time = kind.kind == "M" or self.types.get(name) == "clock"
            if is_time and name not in self.zones and frame[name].notna().any():
                self.zones = {**self.zones, name: zone_of(frame[name])}
        found = {name: readings(frame[name], zone) for name, zone in self.zones.items() if name in frame}
        frame = frame.assign(**{name: each[0] for name, each in found.items()}) if found else frame
        some = slice(None, None, 1 + len(frame) // _COMPARED_ROWS)
        for name, times in ((name, times) for name, each in found.items() for times in each[1:]):
            both = frame.iloc[some].copy(), frame.iloc[some].assign(**{name: times.iloc[some].array})
            try:
                differs = differences(*(self.answer(each, scored, check=False) for each in both))
            except (DataError, ModelError):  # A reading that the model cannot take is not the right one.
                continue
            if are_many(differs):
                raise DataError(
                    f"The model's answers depend on the zone of {name!r}, but these times or the holdout's "
                    "do not name theirs, so the two cannot be put on one clock. Store both in the same way, "
                    "or in Parquet with a zone such as Europe/Paris."
                )
        return frame

    def adjust(
        self,
        directory: Path,
        transform: Transform,
        measurement: Measurement,
        sample: pd.DataFrame | None,
        *,
        is_order_known: bool = True,
    ) -> Build:
        """Save the model with ``transform`` on its probabilities. Check it on ``sample`` or made-up rows.

        Without ``is_order_known``, the model's output must itself show which class each score is for.
        """
        self.check_uncorrected()
        position = self.position_of(measurement.segment)
        if transform.by_segment and position is None:
            raise ModelError(
                f"The segment {measurement.segment!r} is not one of the model's inputs, so an adjusted model "
                "could not tell the segments apart."
            )
        rows = self.made_up_rows() if sample is None else sample
        # The holdout may be logged labels of a model that has probabilities.
        output = ModelOutput(**vars(self.answer(rows, measurement.scored or None, sample is not None)))
        output = output.with_labels()
        if (scores := output.column_scores(measurement)) is None:
            raise ModelError(ONLY_LABELS)
        is_named = output.classes or _classes_in_names(output.score_names, measurement.classes)
        if not (is_order_known or is_named or output.labels is not None):
            raise ModelError(
                "The model does not say which class each of its scores is for, and a holdout of logs "
                "cannot show it, so a correction might move the wrong odds. Pass classes in the order of its "
                "columns or, if it returns one score, positive_class."
            )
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
        saved = self._ask("being adjusted", "save_adjusted", directory.absolute(), asked)
        return Build(
            method="adjust",
            form=saved["form"],
            weights=transform.weights,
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
        if training.train_fn is not None and self.environment is not None:
            raise ConfigurationError(str(because("train_fn_stays")))
        if not transform.is_identity:
            self.check_uncorrected()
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
        saved = self._ask("being refitted", "save_refitted", directory.absolute(), asked)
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
        return np.asarray(np.asarray(self.classes)[np.argsort(_match_classes(self.classes, classes))])


class LocalScorer(Scorer):
    """A model in this process, with the attributes of its `CorrectableModel`."""

    def __init__(self, directory: Path) -> None:
        from airflow_labelshift.models.correcting import CorrectableModel  # It imports MLflow.

        self._model = CorrectableModel(directory)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _ask(self, task: str, method: str, *arguments: Any) -> Any:
        return getattr(self._model, method)(*arguments)


def are_codes(own: Sequence[Label]) -> bool:
    """Whether a model's classes are just numbers for labels that it never saw."""
    positions = range(len(own))
    return list(own) in (list(positions), [f"LABEL_{position}" for position in positions])


def _is_encoded(own: Sequence[Label], classes: Sequence[Label]) -> bool:
    return len(own) == len(classes) and are_codes(own) and _indices(own, classes) is None


def _match_classes(own: Sequence[Label], classes: Sequence[Label]) -> list[int]:
    """For each of the model's own classes, its index. Codes stand for ``classes`` in their order."""
    if _is_encoded(own, classes):
        return list(range(len(own)))
    indices = _indices(own, classes)
    if indices is None or len(own) != len(classes):
        missing = [label for label in own if _indices([label], classes) is None]
        raise ModelError(
            f"The model's classes are {list(own)}, but the labels' are {list(classes)}."
            + (f" The holdout needs rows labelled {missing}." if missing else "")
        )
    return indices


def _indices(labels: Sequence[Label], classes: Sequence[Label]) -> list[int] | None:
    found = match_labels(labels, classes)
    return found if min(found) >= 0 and len(set(found)) == len(found) else None


def _classes_in_names(names: Sequence[str], classes: Sequence[Label]) -> list[int] | None:
    """The classes that column names such as "cat", "proba_cat" or "p1" stand for."""
    if not names:
        return None
    if len(names) == 1:
        # A lone column called 0 is just pandas' default name.
        bare = _SCORE_PREFIX.sub("", names[0])
        return None if names[0].isdigit() else _indices(names, classes) or _indices([bare], classes)
    shared, tail = _shared_length(names), _shared_length([name[::-1] for name in names])
    for start, end in product(range(shared + 1), range(tail + 1)):
        if found := _indices([name[start : len(name) - end] for name in names], classes):
            return found
    return None


def _shared_length(names: Sequence[str]) -> int:
    return sum(len({name[: end + 1] for name in names}) == 1 for end in range(min(map(len, names))))
