"""Match the ids in a source of labels to batches, and take in the labels that are new or revised."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from airflow_labelshift.correction.holdout_checks import hash_rows
from airflow_labelshift.data.late import LabelledFrame, LateSource, Survey, Tally, add_to_tally, total
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.values import only_format
from airflow_labelshift.decision.batch_ids import as_instant, batch_key
from airflow_labelshift.decision.case import Labelled, Place
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.errors import DataError, NoFilesError
from airflow_labelshift.gate.audit import AUDIT_ALPHA, Audit, require_no_more_rows
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.intake import Intake, stand_in
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import AuditOutcome, Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, Outcomes
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.steps.loading import loaded, scorer_for
from airflow_labelshift.steps.predictors import (
    features_of,
    logged_predictions,
    segments_in,
    select_inputs,
    with_segment,
)
from airflow_labelshift.steps.record import publish_report, upgraded
from airflow_labelshift.steps.scoring import score_frame
from airflow_labelshift.steps.snapshot import note_audit
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.corrections import read_correction, read_renewal
from airflow_labelshift.tracking.documents import read_document, write_documents
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.label_book import StoredScores
from airflow_labelshift.tracking.names import BATCH_TIMESTAMP, Tag, class_keys, tag_filter
from airflow_labelshift.tracking.recovery import RecordFile
from airflow_labelshift.tracking.runs import get_run, log_values, search_runs
from airflow_labelshift.tracking.session import Session, if_exists

log = logging.getLogger(__name__)

# One page of runs. A batch further back than this counts as history.
_MOST_RUNS = 1000
_NUMBERED = re.compile(r"(\D*?)(-?\d+)(\D*)")
# A batch's labelled rows are all scored up to these bounds. Past them, sampling error is under half a point.
_MOST_ROWS, _MOST_CELLS = 50_000, 2_500_000
# The feature rows that are held at once.
_ROWS_IN_MEMORY = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A batch in the source. `run` assessed it, under this base or an earlier one, unless it is history."""

    batch_id: str
    time: datetime | None
    place: Place
    run: BatchRun | None = None
    is_audited: bool = False
    is_settled: bool = True
    spellings: tuple[str, ...] = ()
    count: int = 0
    digest: str = ""

    @property
    def key(self) -> str:
        return batch_key(self.batch_id)


def entry_of(run: BatchRun, *, is_audited: bool) -> Entry:
    place = run.time.timestamp(), 0
    return Entry(batch_id=run.batch_id, time=run.time, place=place, run=run, is_audited=is_audited)


def _list_batches(
    session: Session, run: BatchRun, survey: Survey, late: LateSource
) -> tuple[list[Entry], list[Reason]]:
    """Return the source's batches, oldest first, and any notes. Only those before this run's are settled."""
    tally = {spelling: found for spelling, found in total(survey).items() if found[0]}
    assessed = _assessed(session, run)
    known = {batch_key(entry.time): entry for entry in assessed if not as_instant(entry.batch_id)}
    known |= {entry.key: entry for entry in assessed}
    if all(batch_key(day.date()) == spelling for spelling in tally if (day := as_instant(spelling))):
        known = _by_day(assessed) | known
    written = only_format(pd.Series([spelling for spelling in tally if spelling not in known], dtype=object))
    entries, totals = dict[str, Entry](), Tally()
    for spelling, (rows, checksum) in sorted(tally.items()):
        is_local_date = written and spelling not in known
        key = batch_key(pd.to_datetime(spelling, format=written)) if is_local_date else spelling
        entry = known.get(key) or _unassessed(key, assessed, late)
        add_to_tally(totals, entry.key, rows, checksum)
        spellings = (*entries.get(entry.key, entry).spellings, spelling)
        waits = entry.time and late.settled_after and run.time < entry.time + late.settled_after
        entries[entry.key] = replace(
            entry,
            spellings=spellings,
            count=totals[entry.key][0],
            digest=f"{totals[entry.key][1]:x}",
            is_settled=entry.place < (run.time.timestamp(), 0) and not waits,
        )
    ordered = sorted(entries.values(), key=lambda entry: entry.place)
    first = min(each.place for each in assessed)
    since = [entry for entry in ordered if first < entry.place and entry.is_settled]
    if since and not any(entry.run for entry in since):
        note = because("note_unmatched", column=late.batch, found=since[-1].spellings[0], own=run.batch_id)
        return ordered, [note]
    return ordered, []


def _assessed(session: Session, run: BatchRun) -> list[Entry]:
    """Return the gate's latest assessed batches, and this one."""
    found = search_runs(
        session,
        run.experiment_id,
        tag_filter(Tag.GATE_KEY, run.gate_key),
        order_by=f"metrics.{BATCH_TIMESTAMP} DESC",
        page_size=_MOST_RUNS,
    )
    others = [each for each in islice(found, _MOST_RUNS) if Tag.VERDICT in each.data.tags]
    entries = [entry_of(BatchRun.from_tags(each), is_audited=Tag.AUDIT in each.data.tags) for each in others]
    return [*entries, entry_of(run, is_audited=False)]


def _by_day(assessed: list[Entry]) -> dict[str, Entry]:
    """Key the batches by their date, if the gate runs at one time of day. Otherwise return nothing."""
    days = {entry.key: (day, entry) for entry in assessed if (day := as_instant(entry.batch_id))}
    found = {batch_key(day.date()): entry for day, entry in days.values()}
    return found if len({day.time() for day, _ in days.values()}) == 1 else {}


def _unassessed(key: str, assessed: list[Entry], late: LateSource) -> Entry:
    """Place a batch that was never assessed: by its date, or by its number among the assessed ones."""
    if time := as_instant(key):
        return Entry(batch_id=key, time=time, place=(time.timestamp(), 0))
    own = _NUMBERED.fullmatch(key)
    alike = [
        (int(match[2]), entry)
        for entry in assessed
        if own and (match := _NUMBERED.fullmatch(entry.key)) and match.group(1, 3) == own.group(1, 3)
    ]
    if not own or not alike:
        raise DataError(
            f"Column {late.batch!r} of {late.readable.description} holds {key!r}, which is no batch that the "
            f"gate has assessed, such as {assessed[-1].batch_id!r}, and has no sure place in time. Spell the "
            "ids as the gate does, or as dates with the year first."
        )
    before = max((pair for pair in alike if pair[0] < int(own[2])), key=lambda pair: pair[0], default=None)
    place = (before[1].place[0], int(own[2]) - before[0]) if before else (2 * BEFORE_ALL_TIMES, int(own[2]))
    return Entry(batch_id=key, time=None, place=place)


def row_limit(holdout: Holdout) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // len(holdout.classes))


def select_labelled(late: LateSource, model: Scorer | None, holdout: Holdout) -> Selection:
    measurement = holdout.measurement
    needed = [measurement.label, late.batch, late.chance]
    selection = select_inputs(
        late.readable, model, needed=needed, ignored=[measurement.entity, f"original_{measurement.label}"]
    )
    selection = with_segment(selection, model, measurement, optional=True)
    types = {**selection.types, **({late.chance: "float"} if late.chance else {})}
    return replace(selection, types=types, complete=())


def take_in_labels(
    gate: Gate, holdout: Holdout, late: LateSource | None, policy: Policy
) -> tuple[list[Entry], list[Reason]]:
    """Bring the store up to date with the source. Return all the batches that it has, and any notes."""
    store = gate.store
    assert isinstance(store, MlflowStore)
    session = store.session
    if late is None:
        store.add_labelled([], batches=policy.remembered)
        return [], []
    with ExitStack() as stack:
        auditor = Auditor(session, store.run, holdout, late, policy, stack, earlier=store.labelled())
        try:
            survey = late.survey(auditor.selection, holdout.measurement, store.book.survey)
        except NoFilesError:
            store.add_labelled([], batches=policy.remembered)
            return [], [because("note_no_labels", place=late.readable.description)]
        entries, notes = _list_batches(session, store.run, survey, late)
        seen = read_renewal(session, store.run)
        # Labels stored under another spelling may have been taken for history, so they are read again.
        known = {(event.key, event.spellings, event.digest) for event in store.labelled()}
        usable = [entry for entry in entries if entry.is_settled and not (seen and entry.place <= seen.until)]
        window = max(policy.remembered, KEPT_BATCHES)
        # In a backfill, the batches that memory has room for are later ones.
        places = sorted({entry.place for entry in usable} | {event.place for event in store.labelled()})
        changed = [
            entry
            for entry in usable
            if entry.place >= places[-window:][0] and (entry.key, entry.spellings, entry.digest) not in known
        ]
        events = []
        for group in _groups(changed, row_limit(holdout)):
            names = {spelling: entry.key for entry in group for spelling in entry.spellings}
            frames = late.read(
                auditor.selection, holdout.measurement, names, limit=row_limit(holdout), survey=survey
            )
            events += [auditor.learn(entry, frames[entry.key])[0] for entry in group if entry.key in frames]
    log.info("Took in new or revised labels of %d batch(es), of %d in the source.", len(events), len(entries))
    emptied = {spelling for spelling, (rows, _) in total(survey).items() if not rows}
    kept = (
        event
        for event in store.book.events
        if not (event.spellings and emptied >= set(map(batch_key, event.spellings)))
    )
    store.book = structs.replace(store.book, events=tuple(kept), survey=survey)
    store.add_labelled(events, batches=policy.remembered)
    return entries, notes


def score_trial(
    candidate: Scorer,
    serving: Scorer,
    holdout: Holdout,
    late: LateSource,
    names: Mapping[str, str],
    survey: Survey,
) -> dict[str, tuple[Labels, Predictions]]:
    """Return by batch its labels with the serving model's predictions, and the candidate's predictions."""
    selection, measurement = select_labelled(late, serving, holdout), holdout.measurement
    extra = [
        name
        for name in candidate.columns or ()
        if name not in (*selection.columns, *candidate.optional_columns)
    ]
    wider = (
        replace(selection, columns=(*selection.columns, *extra), types={**candidate.types, **selection.types})
        if serving.columns
        else selection
    )
    limit = min(row_limit(holdout), _ROWS_IN_MEMORY // len(set(names.values())))
    scored = {}
    try:
        frames = late.read(wider, measurement, names, limit=limit, survey=survey)
    except NoFilesError:
        return {}
    for key, frame in frames.items():
        before, after = (
            score_frame(model, features_of(frame.features, model, selection), measurement)
            for model in (serving, candidate)
        )
        before = replace(before, segments=segments_in(frame.features, measurement))
        scored[key] = Labels(frame.labels, before, frame.weights, frame.count), after
    return scored


@dataclass
class Auditor:
    """Scores labelled batches for `run`, whose base was measured on `holdout`, and records their audits."""

    session: Session
    run: BatchRun
    holdout: Holdout
    late: LateSource
    policy: Policy
    stack: ExitStack
    alpha: float = AUDIT_ALPHA
    earlier: Sequence[Labelled] = ()

    def __post_init__(self) -> None:
        self._base = self.stack.enter_context(scorer_for(self.session, self.run, self.late.readable))
        self.selection = select_labelled(self.late, self._base, self.holdout)
        self._other: tuple[str, Scorer] | None = None
        self._unload = self.stack.enter_context(ExitStack())

    def learn(
        self, entry: Entry, frame: LabelledFrame, *, is_whole_batch: bool = False
    ) -> tuple[Labelled, Audit]:
        """Score and audit one batch's labelled rows, and return the event to store and the audit.

        `is_whole_batch` refuses more rows than the batch had. A gate's source may have late ones.
        """
        own = entry.run and upgraded(self.session, entry.run)
        aside = [self.holdout.measurement.label, self.late.batch, self.late.chance]
        inputs = [
            name
            for name in frame.features
            if name not in aside or name in ((self._base and self._base.columns) or ())
        ]
        scores = StoredScores(
            self.session, own, hash_rows(frame.features[inputs]), is_stored=entry.is_audited
        )
        rows = self._score(frame, self.run.base_uri, scores)
        event = audit = None
        intake = Intake(self.holdout, self.policy, self.earlier, (self.run.time.timestamp(), 0), self.alpha)
        is_ours = own is not None and own.memory_key == self.run.memory_key
        # A batch that an earlier base assessed is audited as it was assessed.
        if own and (is_ours or self._can_score(own.base_uri)):
            holdout = self.holdout if is_ours else load_holdout(self.session, own.run_id)[0]
            file = read_document(self.session, own.run_id, "record", RecordFile)
            if holdout.classes == self.holdout.classes and len(file.record.mean) == len(holdout.classes):
                assessed = rows if is_ours else self._score(frame, own.base_uri, scores)
                if is_whole_batch:
                    require_no_more_rows(assessed, file.record)
                as_served, version = self._as_served(own, file.serving_version, assessed, frame, scores)
                event, audit = replace(intake, holdout=holdout).take_in(
                    _outcomes(assessed), file.record, place=entry.place, served=as_served.predictions
                )
                audit = structs.replace(audit, source=self.late.readable.description, serving_version=version)
                scores.save()
                _record(self.session, own, audit)
        if event is None or audit is None or not is_ours:
            record = stand_in(
                self.holdout, _outcomes(rows), self.policy, batch_id=entry.batch_id, batch_time=entry.time
            )
            event, found = intake.take_in(
                _outcomes(rows), record, place=entry.place, is_assessed=audit is not None
            )
            if audit and audit.outcome == AuditOutcome.UNREPRESENTATIVE:
                event = replace(event, outcome=audit.outcome, rows=None)
            audit = audit or found
        return replace(event, spellings=entry.spellings, digest=entry.digest), audit

    def _as_served(
        self, own: BatchRun, version: str, base: Labels, frame: LabelledFrame, scores: StoredScores
    ) -> tuple[Labels, str]:
        """The rows under the version that served. Without features or without it, under its weights."""
        uri = f"models:/{self.run.watch.name}/{version}"
        if version == own.base:
            return base, version
        if self._can_score(uri):
            return self._score(frame, uri, scores), version
        if (correction := read_correction(self.session, own, version)) is None:
            return base, own.base
        transform = correction.under(self.holdout).transform
        return replace(base, predictions=served(self.holdout, transform, base.predictions)), version

    def _can_score(self, uri: str) -> bool:
        name, _, version = uri.removeprefix("models:/").rpartition("/")
        if self._base is None or not version.isdigit():
            return False
        return if_exists(self.session.client.get_model_version, name, version) is not None

    def _score(self, frame: LabelledFrame, uri: str, scores: StoredScores) -> Labels:
        measurement, logged = self.holdout.measurement, self.late.readable.logged
        if logged is not None:
            predictions = logged_predictions(frame.features, logged, measurement)
        else:
            predictions = scores.of(uri, lambda rows: self._predict(uri, frame.features.iloc[rows]))
            predictions = replace(predictions, segments=segments_in(frame.features, measurement))
        return Labels(frame.labels, predictions, frame.weights, frame.count)

    def _predict(self, uri: str, frame: Any) -> Predictions:
        if uri != self.run.base_uri and (self._other is None or self._other[0] != uri):
            self._unload.close()  # Batches come in order, and so do the versions that served them.
            self._other = uri, self._unload.enter_context(loaded(self.session, uri, self.run.environment))
        model = self._other[1] if self._other and uri != self.run.base_uri else self._base
        assert model is not None
        return score_frame(model, features_of(frame, model, self.selection), self.holdout.measurement)


def _outcomes(rows: Labels) -> Outcomes:
    if len(rows.labels) < rows.count:
        return Outcomes(rows.labels, rows.predictions, weights=rows.weights * rows.count / rows.weights.sum())
    return Outcomes(rows.labels, rows.predictions, 1 / rows.weights)


def _groups(entries: Sequence[Entry], limit: int) -> Iterator[list[Entry]]:
    """Split the batches into consecutive groups whose rows fit in memory together."""
    group, rows = list[Entry](), 0
    for entry in entries:
        if group and rows + min(entry.count, limit) > _ROWS_IN_MEMORY:
            yield group
            group, rows = [], 0
        group.append(entry)
        rows += min(entry.count, limit)
    if group:
        yield group


def _record(session: Session, run: BatchRun, audit: Audit) -> None:
    """Write the audit to the batch's own run, under the batch's date."""
    metrics = {f"audit/{name}": value for name, value in audit.figures.items()}
    metrics |= {f"measured_{name}": value for name, value in audit.measured.items()}
    for key, share in zip(class_keys(audit.classes), audit.true_prevalence or (), strict=False):
        metrics[f"audit/prevalence/{key}"] = share
    stale = [
        key for key in get_run(session, run.run_id).data.metrics if key.startswith(("audit/", "measured_"))
    ]
    metrics |= {key: np.nan for key in stale if metrics.get(key) is None}
    write_documents(session, run.run_id, audit=audit)
    log_values(session, run.run_id, metrics=metrics, tags={Tag.AUDIT: audit.outcome})
    note_audit(session, run, audit)
    publish_report(session, run.run_id)
    log.info("Batch %s, %s: %s", run.batch_id, audit.outcome, audit.reason)
