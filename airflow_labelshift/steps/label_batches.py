"""Match the batch ids in a source of labels to the batches that the gate assessed, or place them in time."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo

import pandas as pd

from airflow_labelshift.data.late import Count, LateSource, Survey, total
from airflow_labelshift.data.values import only_format
from airflow_labelshift.decision.batch_ids import as_instant, batch_key
from airflow_labelshift.decision.case import Place
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, digest, tag_filter
from airflow_labelshift.tracking.runs import search_runs

# One page of runs. Further pages are read only as far back as the labels go.
_PAGE = 1000
_NUMBERED = re.compile(r"(\D*?)(-?\d+)(\D*)")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A batch in the source. `run` assessed it, under this base or an earlier one, unless it is history.

    `spellings` are its ids in the source. Its `digest` changes when its labels must be taken in again.
    """

    batch_id: str
    time: datetime | None
    place: Place
    run: BatchRun | None = None
    is_audited: bool = False
    spellings: tuple[str, ...] = ()
    count: Count = field(default_factory=Count)
    is_settled: bool = False
    digest: str = ""

    @property
    def key(self) -> str:
        return batch_key(self.batch_id)


def entry_of(run: BatchRun, *, is_audited: bool) -> Entry:
    place = run.time.timestamp(), 0
    return Entry(batch_id=run.batch_id, time=run.time, place=place, run=run, is_audited=is_audited)


def list_batches(
    run: OpenRun, survey: Survey, late: LateSource, *, window: int
) -> tuple[list[Entry], list[Reason]]:
    """Return the source's batches, oldest first, and any notes. The gate may use the latest `window`.

    A batch with no label is left out, unless the source is known to list every batch or silence has a
    meaning.
    """
    has_all = late.outcomes is not None or late.default_label is not None
    tally = {spelling: count for spelling, count in total(survey).items() if count.labelled or has_all}
    written = only_format(pd.Series([each for each in tally if not as_instant(each)], dtype=object))
    times = {each: as_instant(each) or _as_written(each, written) for each in tally}
    recent = sorted(each for each in times.values() if each and each < run.time)[-window:]
    assessed = _assessed(run, since=min(recent, default=run.time) - timedelta(days=1))
    known = {batch_key(entry.time): entry for entry in assessed if not as_instant(entry.batch_id)}
    known |= {entry.key: entry for entry in assessed}
    if all(each.time() == time() for each in times.values() if each):
        known |= _by_day(assessed, late.zone)
    entries = dict[str, Entry]()
    for spelling, count in sorted(tally.items()):
        key = batch_key(times[spelling]) if written and not as_instant(spelling) else spelling
        entry = known.get(spelling) or known.get(key) or _unassessed(key, assessed, late)
        entry = entries.get(entry.key, entry)
        entries[entry.key] = replace(
            entry, spellings=(*entry.spellings, spelling), count=entry.count.plus(count)
        )
    ordered = sorted(
        (_described(each, run, late) for each in entries.values()), key=lambda entry: entry.place
    )
    first = min(each.place for each in assessed)
    since = [entry for entry in ordered if first < entry.place < (run.time.timestamp(), 0)]
    if since and not any(entry.run for entry in since):
        note = because("note_unmatched", column=late.batch, found=since[-1].spellings[0], own=run.batch_id)
        return ordered, [note]
    return ordered, []


def latest_place(run: OpenRun) -> Place:
    """Return the place of the latest batch that the gate of `run` has reached."""
    clause, order = tag_filter(Tag.GATE_KEY, run.gate_key), f"metrics.{BATCH_TIMESTAMP} DESC"
    latest = next(search_runs(run.session, run.experiment_id, clause, order_by=order, page_size=1), None)
    return max(run.time.timestamp(), latest.data.metrics.get(BATCH_TIMESTAMP, 0) if latest else 0), 0


def _described(entry: Entry, run: BatchRun, late: LateSource) -> Entry:
    """Add whether the batch has settled, and a checksum of all that the gate is told of it."""
    wait = late.settled_after
    is_settled = entry.time is not None and wait is not None and run.time >= entry.time + wait
    checksum = digest(entry.count.checksum, entry.count.rows, is_settled, str(late.default_label))
    return replace(entry, is_settled=is_settled, digest=checksum)


def _as_written(spelling: str, written: str | None) -> datetime | None:
    return as_instant(pd.to_datetime(spelling, format=written)) if written else None


def _assessed(run: OpenRun, *, since: datetime) -> list[Entry]:
    """Return a page of the gate's latest assessed batches, any more from `since` on, and this one."""
    found = search_runs(
        run.session,
        run.experiment_id,
        tag_filter(Tag.GATE_KEY, run.gate_key),
        order_by=f"metrics.{BATCH_TIMESTAMP} DESC",
        page_size=_PAGE,
    )
    entries = []
    for number, each in enumerate(found, 1):
        if Tag.VERDICT in each.data.tags:
            entries.append(entry_of(BatchRun.from_tags(each), is_audited=Tag.AUDIT in each.data.tags))
        if number % _PAGE == 0 and each.data.metrics.get(BATCH_TIMESTAMP, 0) < since.timestamp():
            break
    return [*entries, entry_of(run, is_audited=False)]


def _by_day(assessed: list[Entry], zone: tzinfo) -> dict[str, Entry]:
    """Key each calendar day's batch by its date: the day's only one, or the only one at a usual hour.

    So a run by hand takes no date from a daily gate, and no date names a batch of an hourly one.
    """
    entries = {entry.key: entry for entry in assessed}.values()
    # Batches at midnight in UTC were named by their dates, whatever the DAG's zone.
    instants = [as_instant(entry.batch_id) or entry.time for entry in entries]
    is_utc = 2 * sum(each is not None and each.time() == time() for each in instants) > len(instants)
    clocks = {entry.key: _local_time(entry, UTC if is_utc else zone) for entry in entries}
    hours, days = Counter(each.time() for each in clocks.values()), defaultdict[date, list[Entry]](list)
    for entry in entries:
        days[clocks[entry.key].date()].append(entry)
    found = {}
    for day, batches in days.items():
        usual = [entry for entry in batches if hours[clocks[entry.key].time()] > 1]
        if len(named := usual or batches) == 1:
            found[batch_key(day)] = named[0]
    return found


def _local_time(entry: Entry, zone: tzinfo) -> datetime:
    """Return a batch's time as its id writes it, but in `zone` if that is UTC, as a logical date is."""
    instant = as_instant(entry.batch_id)
    if instant is None:
        assert entry.time is not None
        return entry.time.astimezone(zone)
    try:
        written = datetime.fromisoformat(entry.batch_id.strip())
    except ValueError:
        return instant
    return instant.astimezone(zone) if written.utcoffset() == timedelta(0) else written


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
