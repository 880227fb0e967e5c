"""Where a chunk's predictions come from: the model, or the columns that serving logged.

What an adjusted version logged is turned back into the base's scores, by undoing its transform.
"""

import hashlib
import io
import re
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, match_labels, order_by_name, show
from airflow_labelshift.stats.costs import with_costs
from airflow_labelshift.stats.predictions import (
    Measurement,
    Predictions,
    as_predictions,
    count_decimals,
    round_scores,
)
from airflow_labelshift.stats.segments.rows import Segments

_VERSION = re.compile(r"\s*v?(\d+)(\.0*)?\s*")
# Rounding moves a few rows across a cut.
_MOST_OFF_RULE = 0.01
# Taking weights out stretches a logged step by up to their ratio. Past this, too little is left of a score.
_WIDEST_STEP = 0.1
# Fewer distinct scores may all be round by chance, as those of a small tree can.
_ROUNDED_VALUES = 10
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


def with_row_columns(
    selection: Selection,
    model: Scorer | None,
    measurement: Measurement,
    *,
    optional: Collection[str | None] = (),
) -> Selection:
    """Add the columns of the costs and of the segment. Those in `optional` may be absent.

    A model that names no inputs is not given them.
    """
    kinds = [*((name, "float") for name in measurement.cost_columns), (measurement.segment, "label")]
    added = {
        name: kind
        for name, kind in kinds
        if name is not None and name not in selection.columns
        if not (model and selection.others and model.position_of(name) is not None)
    }
    may_lack = [name for name in added if name in optional]
    return replace(
        selection,
        columns=(*selection.columns, *added),
        optional=(*selection.optional, *may_lack),
        types={**selection.types, **added},
    )


def features_of(frame: pd.DataFrame, model: Scorer, selection: Selection) -> pd.DataFrame:
    """Return the model's input. If it names no columns, that is all that were not read for another use."""
    return frame.drop(columns=list(selection.columns), errors="ignore") if model.columns is None else frame


def on_rows(predictions: Predictions, frame: pd.DataFrame, measurement: Measurement) -> Predictions:
    """Return the predictions on a frame, with its segments and costs."""
    return with_costs(replace(predictions, segments=segments_in(frame, measurement)), frame, measurement)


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
    return as_the_bases(on_rows(served, frame, measurement), frame, logged, measurement)


def logged_columns(logged: LoggedPredictions | None) -> list[str | None]:
    return [*_score_columns(logged), logged.prediction, version_column(logged)] if logged else []


def columns_by_class(logged: LoggedPredictions, measurement: Measurement) -> tuple[str, ...]:
    """Return the column of each class's score or, of two, the positive one's. Empty without those."""
    names, classes = _score_columns(logged), measurement.classes
    if isinstance(logged.scores, Mapping):
        by_class = dict(zip(match_labels(list(logged.scores), classes), names, strict=True))
    else:
        by_class = dict(enumerate(names)) if len(names) > 1 else dict.fromkeys([measurement.positive], *names)
    wanted = [
        by_class.get(at) for at in ([measurement.positive] if len(classes) == 2 else range(len(classes)))
    ]
    return tuple(filter(None, wanted)) if all(wanted) else ()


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
    zones: dict[str, str]

    @classmethod
    def of(cls, model: Scorer) -> Self:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for path in sorted(model.directory.rglob("*")):
                archive.write(path, path.relative_to(model.directory))
        digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
        return cls(buffer.getvalue(), digest, model.environment, dict(model.zones))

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
        _loaded[key][0].zones = self.zones
        return _loaded[key][0]


@dataclass(frozen=True)
class Adjusted:
    """What a version does to the base's scores. It predicts the class in ``cut`` from that score up."""

    version: str
    classes: tuple[Label, ...]
    transform: Transform
    cut: tuple[Label, float] | None = None

    def applied(self, base: Predictions, measurement: Measurement) -> Predictions:
        assert base.scores is not None
        scores = self._in_order(base, measurement).apply(base.scores, base.segments)
        return replace(base, predicted=self._decide(scores, measurement), scores=scores)

    def removed(self, served: Predictions, measurement: Measurement, *, has_labels: bool) -> Predictions:
        """What would have been logged of the base: its own labels if the log has labels."""
        if served.scores is None:
            raise ConfigurationError(
                f"The log has only the labels of version {self.version}, a correction, and its weights "
                "cannot be taken out of those. Log its probabilities, and name them in scores."
            )
        if has_labels:
            self._check_rule(served, measurement)
        scores = self._in_order(served, measurement).undo(served.scores, served.segments)
        # A forest's 0.5 must come back as exactly that, to fall on the same side of a cut.
        nearest = scores.round(6)
        scores = np.where((np.abs(scores - nearest) < 1e-12) & (nearest % 1 > 0), nearest, scores)
        decided = self._decide(scores, measurement) if has_labels else measurement.decide(scores)
        return replace(served, predicted=decided, scores=scores)

    def _in_order(self, rows: Predictions, measurement: Measurement) -> Transform:
        if (order := order_by_name(self.classes, measurement.classes)) is None:
            raise ConfigurationError(
                f"Version {self.version} was made for the classes {show(self.classes)}, but the holdout has "
                f"{show(measurement.classes)}. Use the labels as they were."
            )
        if self.transform.by_segment and rows.segments is None:
            raise DataError(
                f"Version {self.version} has weights for each segment, and these logged rows have no "
                "segment. Log that column too, and pass it as segment."
            )
        return self.transform.reordered(order)

    def _decide(self, scores: Floats, measurement: Measurement) -> Indices:
        if self.cut is None or measurement.threshold is not None:
            return measurement.decide(scores)
        return replace(measurement, positive_class=self.cut[0], threshold=self.cut[1]).decide(scores)

    def _check_rule(self, served: Predictions, measurement: Measurement) -> None:
        assert served.scores is not None
        off = int((self._decide(served.scores, measurement) != served.predicted).sum())
        if off > max(1, _MOST_OFF_RULE * len(served)):
            raise DataError(
                f"{off:,} of {len(served):,} logged labels of version {self.version} are not the ones that "
                "its scores give, so the base's labels cannot be worked out. If serving applies a cut of "
                "its own, pass that as threshold."
            )


@dataclass(eq=False, repr=False)
class VersionedLog(LoggedPredictions):
    """A log whose versions can be looked up: None for the base, and an error if there is no way back to it.

    ``everything`` names all the versions that might occur. Unless it ``is_exact``, rounded scores will do.
    """

    look_up: Callable[[str], Adjusted | None] = field(kw_only=True)
    everything: Callable[[], Iterable[str]] = field(kw_only=True, default=tuple)
    is_exact: bool = field(kw_only=True, default=True)

    def for_shipping(self) -> "VersionedLog":
        """The same with no tie to MLflow, which Spark's executors cannot ask."""
        known: dict[str, Adjusted | LabelShiftError | None] = {}
        for version in self.everything() if version_column(self) else [as_version(self.model_version)]:
            try:
                known[version] = self.look_up(version)
            except LabelShiftError as error:
                known[version] = error

        def look_up(version: str) -> Adjusted | None:
            found = known.get(
                version, DataError(f"The log names version {version}, which is not registered.")
            )
            if isinstance(found, LabelShiftError):
                raise found
            return found

        return replace(self, look_up=look_up, everything=tuple)


def version_column(logged: LoggedPredictions) -> str | None:
    """`model_version` names a column unless it is a number."""
    name = logged.model_version
    return name if isinstance(name, str) and name.strip() and not _VERSION.fullmatch(name) else None


def as_version(value: object) -> str:
    if (found := _VERSION.fullmatch(str(value))) is None:
        raise DataError(
            f"The log gives the model's version as {str(value)[:40]!r}, but the registry's version number is "
            "needed, such as 3. Log that, and not an alias."
        )
    return str(int(found[1]))


def as_the_bases(
    served: Predictions, frame: pd.DataFrame, logged: LoggedPredictions, measurement: Measurement
) -> Predictions:
    """Take each row's version's weights out of its logged prediction."""
    if not isinstance(logged, VersionedLog):
        return served
    column = version_column(logged)
    if column is None:
        codes, versions = np.zeros(len(served), dtype=np.intp), [logged.model_version]
    else:
        codes, versions = pd.factorize(frame[column], use_na_sentinel=False)
    base = served
    for code, version in enumerate(versions):
        if (adjusted := logged.look_up(as_version(version))) is None:
            continue
        rows = np.flatnonzero(codes == code)
        part = served.take(rows)
        if logged.is_exact:
            _check_precision(part, adjusted)
        part = adjusted.removed(part, measurement, has_labels=logged.prediction is not None)
        base = served.take(np.arange(len(served))) if base is served else base
        assert base.scores is not None
        base.predicted[rows], base.scores[rows] = part.predicted, part.scores
    # The log's steps are uneven now. Wider ones hide that, and the holdout is then rounded to them as well.
    decimals = None if served.scores is None else count_decimals(served.scores)
    return round_scores(base, measurement, max(decimals - 1, 2)) if decimals else base


def _check_precision(served: Predictions, adjusted: Adjusted) -> None:
    if served.scores is None or not (decimals := count_decimals(served.scores)):
        return
    ratio = max(
        max(each.weights) / min(each.weights)
        for each in (adjusted.transform, *adjusted.transform.by_segment.values())
    )
    needed = int(np.ceil(np.log10(ratio / _WIDEST_STEP)))
    if decimals < needed and len(np.unique(served.scores)) > _ROUNDED_VALUES:
        raise DataError(
            f"The scores of version {adjusted.version} were logged with {decimals} decimals, too few to "
            f"take its weights out of them. Log at least {needed}, or the base's scores."
        )
