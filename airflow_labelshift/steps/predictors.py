"""Where a chunk's predictions come from: the model, or the columns that serving logged."""

import hashlib
import io
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.classes import Label, match_labels, show
from airflow_labelshift.stats.predictions import Measurement, Predictions, as_predictions
from airflow_labelshift.stats.segments.rows import Segments
from airflow_labelshift.steps.unadjusting import as_the_bases, version_column

# Spark reuses a Python worker for many partitions. The folder lasts as long as its model is held.
_loaded: dict[str, tuple[Scorer, ExitStack]] = {}


def select_inputs(
    source: Readable,
    model: Scorer | None,
    *,
    needed: Sequence[str | None],
    ignored: Sequence[str | None] = (),
) -> Selection:
    """Select the columns that predictions come from, and the `needed` ones, which allow no gap."""
    if source.logged is None:
        if model is None:
            raise ConfigurationError(
                f"{source.description} needs a model to score it. Name one, or the columns of its "
                "predictions."
            )
        return select_features(model, needed=needed, ignored=ignored)
    scores = _score_columns(source.logged)
    as_stored = [
        name
        for name in (source.logged.prediction, version_column(source.logged), *needed)
        if name is not None
    ]
    types = dict.fromkeys(as_stored, "label") | dict.fromkeys(scores, "float")
    return Selection(columns=tuple(types), types=types, complete=tuple(types))


def select_features(
    model: Scorer, *, needed: Sequence[str | None], ignored: Sequence[str | None] = ()
) -> Selection:
    as_stored = tuple(dict.fromkeys(name for name in needed if name is not None))
    return Selection(
        columns=tuple(dict.fromkeys([*(model.columns or ()), *as_stored])),
        optional=tuple(name for name in model.optional_columns if name not in as_stored),
        others=model.columns is None,
        without=tuple(name for name in ignored if name is not None),
        types={name: "label" for name in as_stored if name not in (model.columns or ())} | model.types,
        complete=as_stored,
    )


def with_segment(
    selection: Selection, model: Scorer | None, measurement: Measurement, *, optional: bool = False
) -> Selection:
    """Add the segment's column, which may have gaps. A model that names no inputs is not given it."""
    name = measurement.segment
    if (
        name is None
        or name in selection.columns
        or (model and selection.others and model.position_of(name) is not None)
    ):
        return selection
    return replace(
        selection,
        columns=(*selection.columns, name),
        optional=(*selection.optional, *[name] * optional),
        types={**selection.types, name: "label"},
    )


def features_of(frame: pd.DataFrame, model: Scorer, selection: Selection) -> pd.DataFrame:
    """Return the model's input. If it names no columns, that is all that were not read for another use."""
    return frame.drop(columns=list(selection.columns), errors="ignore") if model.columns is None else frame


def segments_in(frame: pd.DataFrame, measurement: Measurement) -> Segments | None:
    if measurement.segment is None or measurement.segment not in frame:
        return None
    try:
        codes, values = pd.factorize(frame[measurement.segment], use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        raise DataError(
            f"Column {measurement.segment!r} holds lists, but a row has one segment. Name another."
        ) from None
    return Segments.of(values, codes)


def logged_predictions(
    frame: pd.DataFrame, logged: LoggedPredictions, measurement: Measurement
) -> Predictions:
    names = _score_columns(logged)
    if isinstance(logged.scores, Mapping):
        names = _in_class_order(logged.scores, measurement.classes)
    scores = _stacked(frame, names) if names else None
    if scores is not None and isinstance(logged.scores, Mapping) and scores.shape[1] == 1:
        is_first = match_labels(list(logged.scores), measurement.classes) == [0]
        scores = np.hstack([scores, 1 - scores] if is_first else [1 - scores, scores])
    labels = None if logged.prediction is None else frame[logged.prediction].to_numpy()
    served = as_predictions(measurement, labels=labels, scores=scores)
    return as_the_bases(replace(served, segments=segments_in(frame, measurement)), frame, logged, measurement)


def logged_columns(logged: LoggedPredictions | None) -> list[str | None]:
    return [*_score_columns(logged), logged.prediction, version_column(logged)] if logged else []


def _score_columns(logged: LoggedPredictions) -> list[str]:
    scores = logged.scores
    if isinstance(scores, Mapping):
        return list(scores.values())
    return [scores] if isinstance(scores, str) else list(scores or ())


def _in_class_order(scores: Mapping[Label, str], classes: Sequence[Label]) -> list[str]:
    positions = match_labels(list(scores), classes)
    is_one_of_two = len(classes) == 2 and positions in ([0], [1])
    if not is_one_of_two and sorted(positions) != list(range(len(classes))):
        raise ConfigurationError(
            f"scores has columns for {show(list(scores))}, but the classes are {show(classes)}. Name one for "
            "each."
        )
    return [name for _, name in sorted(zip(positions, scores.values(), strict=True))]


def _stacked(frame: pd.DataFrame, names: list[str]) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
    holds_lists = len(names) == 1 and frame[names[0]].dtype == object
    try:
        values = np.array(frame[names[0]].tolist() if holds_lists else frame[names], dtype=np.float64)
    except (TypeError, ValueError):
        raise DataError(
            f"The scores in {show(names)} are not numbers, nor lists of numbers of one length. "
            "Name the columns that hold the probabilities."
        ) from None
    return values.reshape(len(frame), -1)


@dataclass(frozen=True)
class ShippedModel:
    """A model for Spark's executors, which then need neither MLflow's credentials nor a shared disk.

    It travels as an archive of its folder: a loaded model need not survive pickling.
    """

    archive: bytes
    digest: str
    environment: str | None

    @classmethod
    def of(cls, model: Scorer) -> Self:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for path in sorted(model.directory.rglob("*")):
                archive.write(path, path.relative_to(model.directory))
        return cls(buffer.getvalue(), hashlib.sha256(buffer.getbuffer()).hexdigest(), model.environment)

    def load(self) -> Scorer:
        key = f"{self.digest} {self.environment}"
        if key not in _loaded:
            for _, stale in _loaded.values():
                stale.close()
            _loaded.clear()
            with ExitStack() as stack:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="labelshift-"))
                with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
                    archive.extractall(folder)
                _loaded[key] = (
                    stack.enter_context(open_scorer(Path(folder), self.environment)),
                    stack.pop_all(),
                )
        return _loaded[key][0]
