"""Labelled rows and their scores, which are too many for tags and so are stored in a run's files.

Each run stores a copy of all that it knew. An audit, which may run beside others, stores only its own
batch, on that batch's run, and the next run takes it up.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Indices, pack, unpack
from airflow_labelshift.stats.predictions import Predictions, concatenate
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, digest, tag_filter
from airflow_labelshift.tracking.documents import read_file, write_files
from airflow_labelshift.tracking.runs import log_values, search_runs
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

_FORMAT = 1
_ALL, _AUDITED = "labels/all.npz", "labels/audited.npz"
_SCORES = "labels/scores.npz"


class LabelBook(Struct, frozen=True):
    """The labelled batches that a gate knows.

    `survey` is what each part of the source held when it was last read, by the run whose batch's time is
    `surveyed`. `audits` is the time of each audit that is included, by its run.
    """

    events: tuple[Labelled, ...] = ()
    survey: dict[str, Mapping[str, tuple[int, ...]]] = {}
    surveyed: float | None = None
    audits: dict[str, str] = {}


def read_book(session: Session, run: BatchRun) -> LabelBook:
    """Return the latest stored labels, with those of newer audits. A damaged file counts as empty."""
    books = (
        _read(session, found.info.run_id, _ALL)
        for found in _runs(session, run, Tag.LABELS_KEY, f"tags.`{Tag.LABELS_AT}`", 1)
    )
    book = next(books, LabelBook())
    audited = _runs(session, run, Tag.AUDITED_KEY, f"metrics.{BATCH_TIMESTAMP}", KEPT_BATCHES)
    audits = {found.info.run_id: found.data.tags[Tag.AUDITED_AT] for found in audited}
    new = [_read(session, run_id, _AUDITED) for run_id, at in audits.items() if book.audits.get(run_id) != at]
    events = (*book.events, *(event for each in new for event in each.events))
    return structs.replace(book, events=events, audits=audits)


def read_last_book(session: Session, run: BatchRun) -> LabelBook:
    """Return the labels that the gate stored last, under whichever base."""
    clauses = tag_filter(Tag.GATE_KEY, run.gate_key), f"tags.`{Tag.LABELS_AT}` != ''"
    found = search_runs(
        session, run.experiment_id, *clauses, order_by=f"tags.`{Tag.LABELS_AT}` DESC", page_size=1
    )
    return next((_read(session, each.info.run_id, _ALL) for each in found), LabelBook())


def write_book(session: Session, run: BatchRun, book: LabelBook) -> None:
    write_files(session, run.run_id, {_ALL: _packed(book)})
    log_values(session, run.run_id, tags={Tag.LABELS_AT: _now(), Tag.LABELS_KEY: _key(run)})


def write_audited(session: Session, run: BatchRun, event: Labelled) -> None:
    write_files(session, run.run_id, {_AUDITED: _packed(LabelBook((event,)))})
    log_values(session, run.run_id, tags={Tag.AUDITED_AT: _now(), Tag.AUDITED_KEY: _key(run)})


def _key(run: BatchRun) -> str:
    return digest(run.history_key, run.base_id)


def _now() -> str:
    return f"{time.time_ns():020}"


def _runs(session: Session, run: BatchRun, tag: Tag, order: str, most: int) -> Iterator[Any]:
    found = search_runs(
        session, run.experiment_id, tag_filter(tag, _key(run)), order_by=f"{order} DESC", page_size=most
    )
    return islice(found, most)


def _packed(book: LabelBook) -> bytes:
    arrays: dict[str, Any] = {}

    def set_aside(array: Any) -> str:
        kind = np.uint16 if array.dtype.kind == "i" else np.float32 if array.ndim == 2 else np.float64
        arrays[name := f"a{len(arrays)}"] = array.astype(kind)
        return name

    return pack({"book": msgspec.to_builtins(book, enc_hook=set_aside)}, arrays, version=_FORMAT)


def _read(session: Session, run_id: str, name: str) -> LabelBook:
    try:
        header, arrays = unpack(read_file(session, run_id, name) or b"", version=_FORMAT, what="file")
    except DataError:
        log.warning("%s of MLflow run %s cannot be read, so its labels are taken in afresh.", name, run_id)
        return LabelBook()

    def put_back(_: type, name: str) -> Any:
        return arrays[name].astype(np.intp if arrays[name].dtype.kind == "u" else np.float64)

    return msgspec.convert(header["book"], LabelBook, dec_hook=put_back)


class StoredScores:
    """What each version gave a batch's labelled rows, so that no row is scored twice.

    Rows are known by `hashes` of their features. A batch with no run has nowhere to store them.
    """

    def __init__(
        self, session: Session, run: BatchRun | None, hashes: NDArray[np.uint64], *, is_stored: bool
    ) -> None:
        self._session, self._run, self._hashes = session, run, hashes
        self._known: dict[str, Any] = {}
        self._found: dict[str, Predictions] = {}
        content = read_file(session, run.run_id, _SCORES) if run and is_stored else None
        try:
            header, self._known = unpack(content or b"", version=_FORMAT, what="scores")
            self._uris = header["uris"]
        except DataError:
            self._uris = []

    def of(self, uri: str, predict: Callable[[Indices], Predictions]) -> Predictions:
        """Return the predictions of the model at `uri`. `predict` gets the rows that are not stored."""
        hashes, at = self._hashes, self._uris.index(uri) if uri in self._uris else None
        if at is None:
            self._found[uri] = predict(np.arange(len(hashes)))
            return self._found[uri]
        stored = Predictions(
            self._known[f"predicted{at}"].astype(np.intp),
            self._known.get(f"scores{at}"),
            int(self._known["classes"]),
        )
        rows = np.minimum(np.searchsorted(self._known["hashes"], hashes), len(stored) - 1)
        new = np.flatnonzero(self._known["hashes"][rows] != hashes)
        rows[new] = len(stored) + np.arange(len(new))
        self._found[uri] = (concatenate([stored, predict(new)]) if len(new) else stored).take(rows)
        return self._found[uri]

    def save(self) -> None:
        if self._run and self._found:
            hashes, rows = np.unique(self._hashes, return_index=True)
            arrays: dict[str, Any] = {"hashes": hashes}
            for at, found in enumerate(self._found.values()):
                kept = found.take(rows)
                arrays |= {
                    f"predicted{at}": kept.predicted.astype(np.uint16),
                    f"scores{at}": kept.scores,
                    "classes": kept.n_classes,
                }
            content = pack({"uris": list(self._found)}, arrays, version=_FORMAT)
            write_files(self._session, self._run.run_id, {_SCORES: content})
