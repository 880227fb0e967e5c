"""A source of late labels: which batches it has, which of them have changed, and their rows."""

import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, timedelta, tzinfo
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_labelshift.correction.holdout_checks import hash_rows
from airflow_labelshift.data.batch_rows import BatchRows, LabelledFrame, Reservoir
from airflow_labelshift.data.ids import comparable, hash_ids, spread
from airflow_labelshift.data.outcomes import OutcomeTable, labels_in, read_outcomes, times_in
from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.data.stream import Result, Stream, scan, to_frame
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import match_labels, show
from airflow_labelshift.stats.labelled import PENDING, weights_from_chances
from airflow_labelshift.stats.predictions import Measurement

# Over five years of hourly batches. More means that the column holds each row's own time or id.
_MAX_BATCHES = 50_000
# The rows that are joined at once: enough to hide the cost of the hash table that each join builds.
_JOINED_ROWS, _JOINED_BYTES = 2_000_000, 64 << 20
# A few rows are scored again after a fault, and some of those may happen to have their outcome revised.
_ENOUGH_REUSED = 10
_NO_BATCH, _SEVERAL_BATCHES = -1, -2


class Count(NamedTuple):
    """What a source has of one batch. The `checksum` is of the labelled rows, and ignores their order.

    `repeated` rows have the id of an earlier labelled row. `upcoming` labels are dated in the future.
    """

    labelled: int = 0
    checksum: int = 0
    rows: int = 0
    repeated: int = 0
    upcoming: int = 0

    def plus(self, other: "Count") -> "Count":
        return Count(*((ours + theirs) % 2**63 for ours, theirs in zip(self, other, strict=True)))


Tally = dict[str, Count]
"""By batch id, as the source spells it."""
Survey = dict[str, Mapping[str, tuple[int, ...]]]
"""The tally of each part of the source as it is stored, by its fingerprint and that of the outcomes."""


@dataclass(frozen=True, eq=False)
class _Known:
    """The labels of the rows `at` these positions of a table, and where among the `outcomes` they are."""

    at: Indices
    labels: Indices
    times: Floats
    upcoming: Indices
    outcomes: Indices | None = None


@dataclass(frozen=True)
class LateSource:
    """An opened `LateLabels`. `readable` has the rows, and their labels too unless there are `outcomes`.

    Without a `batch` column, all rows are of one batch, whose id is empty. Labels that became known after
    `now`, in seconds since 1970, are pending. `zone` is that of the DAG's calendar.
    """

    readable: Readable
    batch: str | None = None
    chance: str | None = None
    settled_after: timedelta | None = None
    outcomes: Readable | None = None
    id: str | None = None
    known_at: str | None = None
    default_label: Any = None
    zone: tzinfo = UTC
    now: float = math.inf
    _read: dict[float, OutcomeTable] = field(default_factory=dict, repr=False)

    @property
    def description(self) -> str:
        return (self.outcomes or self.readable).description

    def default_class(self, measurement: Measurement) -> int | None:
        if self.default_label is None:
            return None
        if (at := match_labels([self.default_label], measurement.classes)[0]) < 0:
            raise ConfigurationError(
                f"default_label is {self.default_label!r}, but must be one of {show(measurement.classes)}."
            )
        return at

    def some_ids(self) -> list[Any]:
        """Return ids from all over the rows, beginning with the first."""
        selection = Selection(columns=(str(self.id),), types={str(self.id): "id"})

        def some(stream: Stream) -> list[Any]:
            chunks = (table[self.id].drop_null() for table in stream)
            return [each for ids in chunks for each in spread(ids)]

        return scan(self.readable.started(), selection, some)

    def own_columns(self, label: str) -> dict[str, str]:
        """Return the types of the columns of `readable` that say how a row is labelled."""
        types = {self.id: "id"} if self.outcomes else {label: "label", self.known_at: "datetime"}
        return {
            name: kind for name, kind in (types | {self.batch: "label", self.chance: "float"}).items() if name
        }

    def known_outcomes(self, measurement: Measurement) -> OutcomeTable | None:
        if self.outcomes and self.id and self.now not in self._read:
            self._read[self.now] = read_outcomes(
                self.outcomes, measurement, id=self.id, known_at=self.known_at, now=self.now
            )
        return self._read.get(self.now)

    def survey(
        self, selection: Selection, measurement: Measurement, known: Survey, *, closed: Collection[str] = ()
    ) -> Survey:
        """Count each batch's rows and labels.

        What `known` says of a part stands if it cannot have changed, and so does what it says of the
        `closed` batches if that saves reading them.
        """
        outcomes, found = self.known_outcomes(measurement), Survey()
        earlier = {name.partition("/")[0]: name for name in known}
        found_in = np.full(len(outcomes or ()), _NO_BATCH)
        for name, part in self._parts(selection):
            version = f"{name}/{outcomes.digest}" if outcomes else name
            before = known.get(earlier.get(name, ""), {})
            # An earlier release may have spelled the ids otherwise.
            if name in earlier and part.fingerprint() and all(batch_key(each) == each for each in before):
                is_same = version in known and not any(Count(*each).upcoming for each in before.values())
                if is_same or (before and all(spelling in closed for spelling in before)):
                    found[earlier[name]] = before
                    continue
            needed = self._narrowed(part, lambda spelling: spelling not in closed) if closed else part
            tally = partial(self._tally, measurement=measurement, found_in=found_in)
            # Features do not change once they are scored, so a join needs only its own columns here.
            own = self.own_columns(measurement.label)
            counts, found_in = self._scan(
                needed, Selection(columns=tuple(own), types=own) if self.outcomes else selection, tally
            )
            unread = () if needed is part else before.keys() & set(closed)
            found[version] = {spelling: before[spelling] for spelling in unread} | counts
        if outcomes:
            self._refuse_reused_ids(found_in[outcomes.is_revised])
        return found

    def _refuse_reused_ids(self, revised: Indices) -> None:
        """A customer's id has a row and an outcome in each batch. The latest would label all of its rows."""
        reused = int((revised == _SEVERAL_BATCHES).sum())
        if reused >= _ENOUGH_REUSED and 2 * reused > (revised != _NO_BATCH).sum():
            raise DataError(
                f"{reused:,} values of {self.id!r} have rows in several batches, and outcomes that differ in "
                f"{self.description}. If each row has its own outcome, join by an id that includes the "
                "batch. If the last outcome is true of all those rows, leave out the earlier ones."
            )

    def read(
        self, selection: Selection, measurement: Measurement, batches: Mapping[str, str], **options: Any
    ) -> dict[str, LabelledFrame]:
        """Return the labelled rows of batches whose labels are all in, as `read_all` finds them."""
        found, default = (
            self.read_all(selection, measurement, batches, **options),
            self.default_class(measurement),
        )
        return {name: rows for name, each in found.items() if (rows := each.labelled(default)).count}

    def read_all(
        self,
        selection: Selection,
        measurement: Measurement,
        batches: Mapping[str, str],
        *,
        limit: int | None = None,
        survey: Survey | None = None,
    ) -> dict[str, BatchRows]:
        """Return the rows of `batches`, which maps spellings to names. `survey` says which parts to skip.

        A batch of over `limit` rows is sampled class by class, and its weights keep the classes' shares.
        """
        kept = defaultdict[str, Reservoir](partial(Reservoir, len(measurement.classes), limit))
        tallies = {name.partition("/")[0]: tally for name, tally in (survey or {}).items()}
        collect = partial(self._collect, measurement=measurement, batches=batches, limit=limit)
        for name, part in self._parts(selection):
            if name not in tallies or not tallies[name].keys().isdisjoint(batches):
                needed = self._narrowed(part, batches.__contains__)
                for batch, rows in self._scan(needed, selection, collect).items():
                    kept[batch].add(rows)
        found = {batch: reservoir.rows() for batch, reservoir in kept.items()}
        return {batch: rows.without_copies() for batch, rows in found.items()} if self.outcomes else found

    def _collect(
        self, stream: Stream, *, measurement: Measurement, batches: Mapping[str, str], limit: int | None
    ) -> dict[str, BatchRows]:
        n_classes, place = len(measurement.classes), stream.description
        kept = defaultdict[str, Reservoir](partial(Reservoir, n_classes, limit))
        # The same draws in each run, so that most of a sample has been scored before.
        rng = np.random.default_rng(list(hashlib.sha256(place.encode()).digest()))
        for table in self._blocks(stream):
            codes, spellings = self._batch_codes(table, place)
            if batches.keys().isdisjoint(spellings):
                continue
            rows = self._rows(table, self._labels(table, measurement, place), rng, place)
            for code in (code for code, spelling in enumerate(spellings) if spelling in batches):
                own = rows if (is_own := codes == code).all() else rows.take(is_own)
                own = replace(own, count=int((own.labels != PENDING).sum()), rows=len(own.labels))
                own = own.sampled(n_classes, limit)
                features = to_frame(table.take(own.features.index.to_numpy()))
                kept[batches[spellings[code]]].add(replace(own, features=features))
        return {batch: reservoir.rows() for batch, reservoir in kept.items()}

    def _scan(self, part: Readable, selection: Selection, consume: Callable[[Stream], Result]) -> Result:
        # A label request, which has chances, escapes its text for spreadsheets.
        is_request = bool(self.chance) and not self.outcomes
        return scan(part.started(), replace(selection, escaped=is_request), consume)

    def _parts(self, selection: Selection) -> Iterator[tuple[str, Readable]]:
        settings = hashlib.sha256(repr(selection.columns).encode()).hexdigest()[:6]
        for number, part in enumerate(self.readable.parts()):
            yield settings + (part.fingerprint() or str(number))[:20], part

    def _narrowed(self, part: Readable, wanted: Callable[[str], bool]) -> Readable:
        return part.narrowed(self.batch, lambda value: wanted(batch_key(value))) if self.batch else part

    def _blocks(self, stream: Stream) -> Iterator[pa.Table]:
        waiting, rows, size = list[pa.Table](), 0, 0
        for table in stream:
            waiting.append(table)
            rows, size = rows + len(table), size + table.nbytes
            if not self.outcomes or rows >= _JOINED_ROWS or size >= _JOINED_BYTES:
                yield pa.concat_tables(waiting)
                waiting, rows, size = [], 0, 0
        if waiting:
            yield pa.concat_tables(waiting)

    def _labels(self, table: pa.Table, measurement: Measurement, place: str) -> _Known:
        if (outcomes := self.known_outcomes(measurement)) is not None:
            at, found = outcomes.match(table[self.id])
            return _Known(at, outcomes.labels[found], outcomes.known_at[found], at[:0], found)
        labels, times = labels_in(table, measurement, place), times_in(table, self.known_at, place)
        at = np.flatnonzero((labels != PENDING) & ~(times > self.now))
        return _Known(at, labels[at], times[at], np.flatnonzero(times > self.now))

    def _rows(self, table: pa.Table, known: _Known, rng: np.random.Generator, place: str) -> BatchRows:
        """Return a table's rows with their positions in place of features, which only a sample will need."""
        size = len(table)
        labels, times, chances = np.full(size, PENDING), np.full(size, np.nan), np.ones(size)
        labels[known.at], times[known.at] = known.labels, known.times
        if self.chance:
            given = table[self.chance].cast(pa.float64()).to_numpy()
            chances = np.nan_to_num(given)
            is_checked = (chances != 0) | (np.isnan(given) & (labels != PENDING))
            weights_from_chances(given[is_checked], what=f"Column {self.chance!r} of {place}")
            # An outcome of a blocked row stands for no others. If every row is blocked, the gate objects.
            labels[(chances == 0) & chances.any()] = PENDING
        draws = _draws_by_id(comparable(table[self.id]), rng) if self.outcomes else rng.random(size)
        positions = pd.DataFrame(index=pd.RangeIndex(size))
        return BatchRows(positions, labels, chances, times, np.ones(size), draws, len(known.at), size)

    def _tally(self, stream: Stream, *, measurement: Measurement, found_in: Indices) -> tuple[Tally, Indices]:
        """Count a part's rows. `found_in` has a hash of each outcome's batch, before this part and after."""
        tally, found_in = Tally(), found_in.copy()
        for table in self._blocks(stream):
            codes, spellings = self._batch_codes(table, stream.description)
            known = self._labels(table, measurement, stream.description)
            labelled, size = codes[known.at], len(spellings) + 1
            if (labelled == len(spellings)).any():
                raise DataError(
                    f"{stream.description} has labelled rows with nothing in column {self.batch!r}. Give "
                    "each its batch's id, or filter them out."
                )
            is_repeated, checksums = np.zeros(len(labelled), bool), np.zeros(size, np.uint64)
            if (at := known.outcomes) is not None:
                is_repeated = (found_in[at] != _NO_BATCH) | pd.Index(at).duplicated()
                batches = np.array([zlib.crc32(each.encode()) for each in spellings], np.intp)[labelled]
                found_in[at[~is_repeated]] = batches[~is_repeated]
                found_in[at[found_in[at] != batches]] = _SEVERAL_BATCHES
            if len(labelled):
                np.add.at(checksums, labelled, self._hashes(table.take(known.at), known))
            kinds = labelled, codes, labelled[is_repeated], codes[known.upcoming]
            counts = np.array([np.bincount(kind, minlength=size) for kind in kinds]).T.tolist()
            for spelling, checksum, (count, *rest) in zip(
                spellings, checksums.tolist(), counts, strict=False
            ):
                tally[spelling] = tally.get(spelling, Count()).plus(Count(count, checksum, *rest))
            self._require_few(tally, stream.description)
        return tally, found_in

    def _hashes(self, labelled: pa.Table, known: _Known) -> NDArray[np.uint64]:
        if self.outcomes:
            row = {name: labelled[name].to_numpy() for name in (self.id, self.chance) if name}
        else:
            row = {"features": hash_rows(to_frame(labelled))}
        frame = pd.DataFrame(dict(enumerate([known.labels, known.times, *row.values()])))
        return np.asarray(pd.util.hash_pandas_object(frame, index=False, categorize=False))

    def _batch_codes(self, table: pa.Table, place: str) -> tuple[NDArray[np.uint16], list[str]]:
        """Return the batches' ids, and each row's position among them. A row with none is past the end."""
        if self.batch is None:
            return np.zeros(len(table), np.uint16), [""]
        ids = table[self.batch]
        ids = ids.cast(ids.type.value_type) if pa.types.is_dictionary(ids.type) else ids
        if not ids.null_count and pc.all(pc.equal(ids, ids[0])).as_py():  # as in most files, and far quicker
            return np.zeros(len(table), np.uint16), [batch_key(ids[:1].to_pandas().iloc[0])]
        coded = pc.dictionary_encode(ids.combine_chunks())
        self._require_few(coded.dictionary, place)
        values = coded.dictionary.to_pandas()
        indices, used = coded.indices.fill_null(len(values)).to_numpy(), np.flatnonzero(values.notna())
        codes, spellings = pd.factorize(np.array([batch_key(values.iloc[at]) for at in used], object))
        by_value = np.full(len(values) + 1, len(spellings), np.uint16)
        by_value[used] = codes
        return by_value[indices], spellings.tolist()

    def _require_few(self, ids: Collection[Any], place: str) -> None:
        if len(ids) > _MAX_BATCHES:
            raise DataError(
                f"Column {self.batch!r} of {place} has over {_MAX_BATCHES:,} values, such as "
                f"{str(next(iter(ids)))!r}. Name a column that holds the id of each row's batch, such as "
                "its day."
            )


def _draws_by_id(ids: pa.ChunkedArray, rng: np.random.Generator) -> Floats:
    """Return a uniform draw for each id, so that a row's copies are sampled with it, in whatever order."""
    draws = np.asarray(pd.util.hash_array(hash_ids(ids.drop_null())) / 2.0**64)
    if not ids.null_count:
        return draws
    filled = rng.random(len(ids))
    filled[ids.is_valid().to_numpy()] = draws
    return filled


def total(survey: Survey) -> Tally:
    tally = Tally()
    for part in survey.values():
        for spelling, count in part.items():
            tally[spelling] = tally.get(spelling, Count()).plus(Count(*count))
    return tally
