"""Between the base's predictions and an adjusted version's, by that version's known transform."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, order_by_name, show
from airflow_labelshift.stats.predictions import Measurement, Predictions, count_decimals, round_scores

_VERSION = re.compile(r"\s*v?(\d+)(\.0*)?\s*")
# Rounding moves a few rows across a cut.
_MOST_OFF_RULE = 0.01
# Taking weights out stretches a logged step by up to their ratio. Past this, too little is left of a score.
_WIDEST_STEP = 0.1
# Fewer distinct scores may all be round by chance, as those of a small tree can.
_ROUNDED_VALUES = 10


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
