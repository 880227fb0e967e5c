"""A source of late labels: which batches it has, which of them have changed, and their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

import numpy as np
import pandas as pd

from airflow_labelshift.correction.holdout_checks import hash_rows
from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.data.stream import Result, Stream, scan, to_frame
from airflow_labelshift.data.values import GAPS
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import encode_labels, match_labels
from airflow_labelshift.stats.labelled import weights_from_chances
from airflow_labelshift.stats.predictions import Measurement

# Over five years of hourly batches. More means that the column holds each row's own time or id.
_MAX_BATCHES = 50_000

Tally = dict[str, tuple[int, int]]
"""By batch id, as the source spells it: the labelled rows, and a checksum that ignores their order."""
Survey = dict[str, Tally]
"""A tally for each part of the source, by its fingerprint."""


@dataclass(frozen=True, eq=False)
class LabelledFrame:
    """Rows of one batch: `count` were labelled, and each of these stands for `weights` rows."""

    features: pd.DataFrame
    labels: Indices
    weights: Floats
    count: int


@dataclass(frozen=True)
class LateSource:
    """An opened `LateLabels`. Without a `batch` column, all rows are of one batch, whose id is empty."""

    readable: Readable
    batch: str | None = None
    chance: str | None = None
    settled_after: timedelta | None = None

    def survey(self, selection: Selection, measurement: Measurement, known: Survey) -> Survey:
        """Reads only the parts that `known` does not have."""
        found: Survey = {}
        for name, part in self._parts(selection):
            is_known = name in known and part.fingerprint() is not None
            # An earlier release may have spelled the ids otherwise.
            is_known = is_known and all(batch_key(spelling) == spelling for spelling in known[name])
            tally = partial(self._tally, measurement=measurement)
            found[name] = known[name] if is_known else self._scan(part, selection, tally)
        return found

    def read(
        self,
        selection: Selection,
        measurement: Measurement,
        batches: Mapping[str, str],
        *,
        limit: int | None = None,
        survey: Survey | None = None,
    ) -> dict[str, LabelledFrame]:
        """The rows of `batches`, which maps each spelling to a name. `survey` says which parts to skip.

        A batch of over `limit` rows is sampled class by class, and its weights keep the classes' shares.
        """
        kept: dict[str, _Reservoir] = {}

        def collect(stream: Stream) -> dict[str, _Reservoir]:
            found: dict[str, _Reservoir] = {}
            for spelling, frame in self._by_batch(stream, measurement, wanted=batches.__contains__):
                if len(frame):
                    rows = self._labelled(frame, measurement, stream.description)
                    found.setdefault(batches[spelling], _Reservoir(measurement, limit)).add(rows)
            return found

        for name, part in self._parts(selection):
            if survey and name in survey and survey[name].keys().isdisjoint(batches):
                continue
            for batch, found in self._scan(part, selection, collect).items():
                kept.setdefault(batch, _Reservoir(measurement, limit)).add(found.rows())
        return {batch: reservoir.rows() for batch, reservoir in kept.items()}

    def _scan(self, part: Readable, selection: Selection, consume: Callable[[Stream], Result]) -> Result:
        # A label request, which has chances, escapes its text for spreadsheets.
        return scan(part.started(), replace(selection, escaped=bool(self.chance)), consume)

    def _parts(self, selection: Selection) -> Iterator[tuple[str, Readable]]:
        columns = f"{hash_rows(pd.DataFrame({'columns': [repr(selection.columns)]}))[0]:x}"[:6]
        for number, part in enumerate(self.readable.parts()):
            yield columns + (part.fingerprint() or str(number))[:20], part

    def _tally(self, stream: Stream, *, measurement: Measurement) -> Tally:
        """A batch whose rows are all unlabelled counts too, as its labels may have been taken back."""
        tally: Tally = {}
        for spelling, frame in self._by_batch(stream, measurement, wanted=lambda _: True):
            add_to_tally(tally, spelling, 0, 0)
            if len(frame):
                rows = self._labelled(frame, measurement, stream.description)
                hashes = hash_rows(rows.features.assign(**{" label": rows.labels, " weight": rows.weights}))
                add_to_tally(tally, spelling, rows.count, int(pd.util.hash_array(hashes).sum()))
        return tally

    def _by_batch(
        self, stream: Stream, measurement: Measurement, *, wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str, pd.DataFrame]]:
        """The labelled rows of each wanted batch in each chunk, even if there are none."""
        seen = set[str]()
        for frame in map(to_frame, stream):
            is_labelled = _has_label(frame[measurement.label], measurement).to_numpy()
            codes, ids = pd.factorize(frame[self.batch] if self.batch else np.full(len(frame), ""))
            if (codes[is_labelled] < 0).any():
                raise DataError(
                    f"{stream.description} has labelled rows with nothing in column {self.batch!r}. Give "
                    "each its batch's id, or filter them out."
                )
            if len(ids) > _MAX_BATCHES or len(seen := seen | set(map(str, ids))) > _MAX_BATCHES:
                raise DataError(
                    f"Column {self.batch!r} of {stream.description} has over {_MAX_BATCHES:,} values, such "
                    f"as {str(ids[0])!r}. Name a column that holds the id of each row's batch, such as its "
                    "day."
                )
            for code, positions in pd.Series(codes).groupby(codes).indices.items():
                if code >= 0 and wanted(spelling := batch_key(ids[code])):
                    yield spelling, frame.iloc[positions[is_labelled[positions]]]

    def _labelled(self, frame: pd.DataFrame, measurement: Measurement, place: str) -> LabelledFrame:
        label = measurement.label
        labels = encode_labels(
            frame[label].to_numpy(), measurement.classes, what=f"In {place}, the labels in {label!r}"
        )
        chances = frame[self.chance].to_numpy(float, na_value=np.nan) if self.chance else np.ones(len(frame))
        weights = weights_from_chances(chances, what=f"Column {self.chance!r} of {place}")
        return LabelledFrame(frame, labels, weights, len(frame))


def total(survey: Survey) -> Tally:
    tally: Tally = {}
    for part in survey.values():
        for spelling, (rows, checksum) in part.items():
            add_to_tally(tally, spelling, rows, checksum)
    return tally


def add_to_tally(tally: Tally, batch: str, rows: int, checksum: int) -> None:
    before = tally.get(batch, (0, 0))
    tally[batch] = before[0] + rows, (before[1] + checksum) % 2**63


def join_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """pandas turns categories that differ into plain objects, which a booster would refuse."""
    joined = pd.concat(frames, ignore_index=True)
    lost = [
        name for name, kind in frames[0].dtypes.items() if kind == "category" and joined[name].dtype != kind
    ]
    return joined.astype(dict.fromkeys(lost, "category"))


class _Reservoir:
    """At most about `limit` rows, thinned as they come. Rare classes are kept whole for longest."""

    def __init__(self, measurement: Measurement, limit: int | None) -> None:
        self._classes, self._limit = len(measurement.classes), limit
        self._parts: list[LabelledFrame] = []

    def add(self, rows: LabelledFrame) -> None:
        self._parts.append(rows)
        if self._limit and sum(len(part.labels) for part in self._parts) > 2 * self._limit:
            self._parts = [self.rows()]

    def rows(self) -> LabelledFrame:
        parts = self._parts
        labels, weights = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("labels", "weights")
        )
        rows = LabelledFrame(
            join_frames([part.features for part in parts]), labels, weights, sum(part.count for part in parts)
        )
        if not self._limit or len(labels) <= self._limit:
            return rows
        totals = np.bincount(labels, weights, self._classes)
        # A row's chance follows its weight, so that rows which were thinned before are not thinned twice.
        quotas = self._limit * np.sqrt(totals) / np.sqrt(totals).sum()
        chances = np.minimum(weights * np.maximum(quotas, 30)[labels] / totals[labels], 1)
        drawn = np.random.default_rng(len(labels)).random(len(labels)) < chances
        labels, weights = labels[drawn], (weights / chances)[drawn]
        weights *= totals[labels] / np.bincount(labels, weights)[labels]
        return replace(rows, features=rows.features[drawn], labels=labels, weights=weights)


def _has_label(values: pd.Series, measurement: Measurement) -> pd.Series:
    """Text such as "NULL" is a gap, unless it is a class."""
    words = GAPS.to_pylist()
    gaps = [word for word, at in zip(words, match_labels(words, measurement.classes), strict=True) if at < 0]
    blank = [value for value in values.dropna().unique() if isinstance(value, str) and value.strip() in gaps]
    return values.notna() & ~values.isin(blank)
