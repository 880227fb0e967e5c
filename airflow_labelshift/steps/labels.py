"""Take in the labels that are new or revised: find which batches have changed, and have them audited."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import reduce

import numpy as np
from msgspec import structs

from airflow_labelshift.data.ids import in_order, spelled_alike, spread
from airflow_labelshift.data.late import Count, LateSource, Survey, total
from airflow_labelshift.data.source import Selection
from airflow_labelshift.decision.batch_ids import as_instant, batch_key
from airflow_labelshift.errors import DataError, NoFilesError
from airflow_labelshift.gate.intake import Intake
from airflow_labelshift.gate.store import OPEN_BATCHES, merged, window
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.delays import LONGEST_LULL
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.predictions import Measurement, Predictions
from airflow_labelshift.steps.audit import Auditor, row_limit, select_labelled
from airflow_labelshift.steps.label_batches import Entry, list_batches
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.predictors import features_of, on_rows
from airflow_labelshift.steps.scoring import score_frame
from airflow_labelshift.tracking.label_book import LabelBook, read_last_book

log = logging.getLogger(__name__)

# The feature rows that are held at once.
_ROWS_IN_MEMORY = 1_000_000
# A join has failed if, of at least so many outcomes, a smaller share than this finds a row.
_ENOUGH_OUTCOMES, _LEAST_MATCHED = 10, 0.02


def as_of(late: LateSource, run: OpenRun) -> LateSource:
    """Return the source as it stood at the time of the run's batch."""
    return replace(late, now=run.time.timestamp())


def take_in_labels(
    run: OpenRun, holdout: Holdout, late: LateSource | None, policy: Policy
) -> tuple[list[Entry], list[Reason]]:
    """Bring the store up to date with the source. Return all the batches that it has, and any notes."""
    store, measurement = run.store, holdout.measurement
    if late is None:
        store.add_labelled([], batches=policy.remembered)
        return [], []
    late, earlier = as_of(late, run), store.labelled()
    # How labels arrived is the same under any model.
    if is_inherited := not earlier and run.renewal is not None:
        earlier = merged(read_last_book(run.session, run).events, batches=policy.remembered)
    # Silence is slow by its nature, so a first run need not wait to see that.
    room = max(
        window(earlier, policy.remembered), 0 if late.default_class(measurement) is None else OPEN_BATCHES
    )
    with ExitStack() as stack:
        intake = Intake(holdout, policy, earlier, (late.now, 0), is_inherited=is_inherited)
        auditor = Auditor(run, late, intake, stack)
        survey = _survey(late, auditor.selection, measurement, store.book, room)
        if survey is None:
            store.add_labelled([], batches=policy.remembered)
            return [], [because("note_no_labels", place=late.description)]
        entries, notes = list_batches(run, survey, late, window=room)
        notes += _check_join(late, measurement, survey)
        events = []
        for group in _groups(_changed(run, entries, intake, room), row_limit(holdout)):
            names = {spelling: entry.key for entry in group for spelling in entry.spellings}
            frames = late.read_all(
                auditor.selection, measurement, names, limit=row_limit(holdout), survey=survey
            )
            events += [auditor.learn(entry, frames[entry.key])[0] for entry in group if entry.key in frames]
    log.info("Took in new or revised labels of %d batch(es), of %d in the source.", len(events), len(entries))
    emptied = total(survey).keys() - {spelling for entry in entries for spelling in entry.spellings}
    kept = (
        event
        for event in store.book.events
        if not (event.spellings and emptied >= set(map(batch_key, event.spellings)))
    )
    store.book = structs.replace(store.book, events=tuple(kept), survey=survey, surveyed=late.now)
    store.add_labelled(events, batches=policy.remembered)
    return entries, notes


def _survey(
    late: LateSource, selection: Selection, measurement: Measurement, book: LabelBook, room: int
) -> Survey | None:
    """Count the labels of the batches that are still open. Return None if no label has ever arrived."""
    is_rewound = late.known_at is not None and late.now < (book.surveyed or late.now)
    known = {} if is_rewound else book.survey
    try:
        outcomes = late.known_outcomes(measurement)
    except NoFilesError:
        return None
    if outcomes is not None and not len(outcomes):
        return None
    try:
        return late.survey(selection, measurement, known, closed=_closed(late, book, known, room))
    except NoFilesError as error:
        if outcomes is not None:
            raise DataError(f"The outcomes have no rows to be joined to. {error}") from None
        return None


def _closed(late: LateSource, book: LabelBook, known: Survey, room: int) -> set[str]:
    """Return the ids, as the source spells them, of the batches that need not be read again.

    Those are the ones too old to be remembered, and those last read at twice the age of settling, or of the
    latest change that was seen in any batch. Until then they are watched, in case labels go on changing.
    """
    events = merged(book.events, batches=room)
    closed = set[str]()
    if len(events) >= room:
        oldest = events[0].place[0] - timedelta(days=1).total_seconds()
        closed |= {each for each in total(known) if (time := as_instant(each)) and time.timestamp() < oldest}
    if late.settled_after is not None and book.surveyed is not None:
        waits = [
            each.news[-1] - each.origin for event in events if (each := event.arrivals) and each.news[1:]
        ]
        until = min(book.surveyed, late.now) - 2 * max([late.settled_after.total_seconds(), *waits])
        old = (event for event in events if event.record.batch_time and event.place[0] < until)
        closed |= {spelling for event in old for spelling in event.spellings}
    return closed & total(known).keys()


def _changed(run: OpenRun, entries: Sequence[Entry], intake: Intake, room: int) -> list[Entry]:
    """Return the batches from before the run's that memory has room for, and lacks the labels or audit of."""
    seen, stored = run.renewal, run.store.labelled()
    # Labels stored under another spelling may have been taken for history, so they are read again.
    whole = (
        each for each in stored if not (intake.can_audit(each) or each.lacks(intake.policy.cost_columns))
    )
    known = {(event.key, event.spellings, event.digest) for event in whole}
    usable = [each for each in entries if each.place < intake.now and not (seen and each.place <= seen.until)]
    # In a backfill, the batches that memory has room for are later ones.
    places = sorted({entry.place for entry in usable} | {event.place for event in stored})[-room:]
    return [
        entry
        for entry in usable
        if entry.place >= places[0] and (entry.key, entry.spellings, entry.digest) not in known
    ]


def _check_join(late: LateSource, measurement: Measurement, survey: Survey) -> list[Reason]:
    """Refuse a join that matches almost nothing, and return a note of any ids that are amiss."""
    outcomes = late.known_outcomes(measurement)
    if outcomes is None:
        return []
    count = reduce(Count.plus, total(survey).values(), Count())
    matched = min(count.labelled - count.repeated, len(outcomes))
    # An outcome from before the first batch is of a row that was never logged.
    first = min((time.timestamp() for each in total(survey) if (time := as_instant(each))), default=-np.inf)
    due = np.flatnonzero(~(outcomes.known_at < first))
    possible = min(len(due), count.rows)
    early = None
    if possible >= _ENOUGH_OUTCOMES and matched < _LEAST_MATCHED * possible:
        theirs, ours = spread(outcomes.ids.take(due)), late.some_ids() or [None]
        if not _may_be_of_earlier_rows(theirs, ours, batches=len(total(survey))):
            raise DataError(
                f"Only {matched:,} of the {len(due):,} outcomes in {late.description} match one of the "
                f"{count.rows:,} rows in {late.readable.description}. Their {late.id!r} is like "
                f"{theirs[0]!r} in the outcomes, and like {ours[0]!r} in the rows. Give both the same ids. "
                "If the outcomes are of earlier rows, add those rows or leave those outcomes out."
            )
        early = because("join_early", outcome=theirs[0], row=ours[0])
    counts = {
        "join_unmatched": len(outcomes) - matched,
        "join_without_id": outcomes.without_id,
        "join_superseded": outcomes.superseded,
        "join_disputed": outcomes.disputed,
        "join_repeated": count.repeated,
    }
    amiss = None
    for code in filter(counts.get, reversed(counts)):
        amiss = because("join_also", first=because(code, count=counts[code]), rest=amiss)
    note = because("note_join", id=late.id, matched=matched, amiss=amiss, early=early)
    log.info("%s", note)
    return [note] if amiss else []


def _may_be_of_earlier_rows(outcomes: Sequence[object], rows: Sequence[object], *, batches: int) -> bool:
    """Tell from ids of both sides whether the gate has only just gone live, with so many `batches` of rows.

    Ids that count up show it, for as long as an outcome may take. Random ones can only fail to rule it out.
    """
    typical, keys = sorted(map(in_order, outcomes))[len(outcomes) // 2], list(map(in_order, rows))
    if not spelled_alike(outcomes, rows) or typical > max(keys):
        return False
    return batches <= (OPEN_BATCHES if typical < min(keys) else LONGEST_LULL)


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
        before = on_rows(before, frame.features, measurement)
        scored[key] = Labels(frame.labels, before, frame.weights, frame.count), after
    return scored


def _groups(entries: Sequence[Entry], limit: int) -> Iterator[list[Entry]]:
    """Split the batches into consecutive groups whose rows fit in memory together."""
    group, rows = list[Entry](), 0
    for entry in entries:
        if group and rows + min(entry.count.rows, limit) > _ROWS_IN_MEMORY:
            yield group
            group, rows = [], 0
        group.append(entry)
        rows += min(entry.count.rows, limit)
    if group:
        yield group
