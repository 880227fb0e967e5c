"""A base's events, in the tags of its gates' runs. A search returns tags, so reading takes no download.

Each run holds its own batch's event, and a copy of all other events that are worth keeping. So runs never
write to each other, and deleting earlier ones loses only their batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from mlflow.entities import Run
from msgspec import structs

from airflow_labelshift.decision.case import WAITING, Labelled, State
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.events import Assessed, CandidateMoved, Event, is_change
from airflow_labelshift.gate.lifecycle import Standing, standing_of, worth_keeping
from airflow_labelshift.gate.memory import Viewpoint
from airflow_labelshift.gate.store import merged
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.documents import encode
from airflow_labelshift.tracking.label_book import LabelBook, read_book, write_book
from airflow_labelshift.tracking.recovery import assessed_in_files
from airflow_labelshift.tracking.runs import (
    Events,
    as_tags,
    is_ahead_of_schedule,
    log_values,
    read_tag,
    search_runs,
)
from airflow_labelshift.tracking.session import Session, if_exists

# Runs that write at the same moment do not see each other's events, so a reader merges the latest few.
_MERGED_RUNS = 4
_RETURN_TAGS = {State.PROMOTED: "done", State.DECLINED: "declined", State.ROLLED_BACK: "rolled_back"}


@dataclass
class MlflowStore:
    """The `Store` of one run. `deleted` is the deleted runs that the last history left out."""

    session: Session
    run: BatchRun
    deleted: list[str] = field(default_factory=list)

    def read(self, view: Viewpoint | None = None) -> list[Event]:
        # Deleting a run does not undo what it did to the alias.
        runs = self._search(
            Tag.MEMORY_KEY, self.run.memory_key, order_by=f"tags.`{Tag.SEQUENCE}` DESC", size=_MERGED_RUNS
        )
        found = {
            encode(event): event
            for run in islice(runs, _MERGED_RUNS)
            for event in _events_in(run, Tag.EVENTS)
        }
        events = [found[text] for text in sorted(found, key=lambda text: (found[text].sequence, text))]
        if view is None:
            return worth_keeping(events)
        later, _ = self._batches(view, ">", "ASC")
        earlier, self.deleted = self._batches(view, "<=", "DESC")
        return [*worth_keeping(events), *earlier, *later]

    def append(self, events: Sequence[Event]) -> None:
        batches = [event for event in events if isinstance(event, Assessed)]
        standing = [*self.read(), *(event for event in events if not isinstance(event, Assessed))]
        # The index comes first: the events say that all is done, and a retry would not come back for it.
        for event in events:
            if isinstance(event, CandidateMoved) and not self.run.is_dry:
                self._index(event, standing_of(standing, event.alias))
        sequence = max((event.sequence for event in standing), default=0)
        tags = _as_tags(Tag.EVENTS, worth_keeping(standing)) | {
            Tag.SEQUENCE: f"{sequence:012}",
            Tag.MEMORY_KEY: self.run.memory_key,
        }
        if batches:
            tags |= _as_tags(Tag.ASSESSED, batches) | {Tag.HISTORY_KEY: self.run.history_key}
        if any(map(is_change, events)):
            tags[Tag.CHANGES] = "true"
        metrics = {BATCH_TIMESTAMP: batches[0].place[0] if batches else None}
        log_values(self.session, self.run.run_id, metrics=metrics, tags=tags)

    @cached_property
    def book(self) -> LabelBook:
        return read_book(self.session, self.run)

    def labelled(self) -> list[Labelled]:
        return merged(self.book.events, batches=len(self.book.events))

    def add_labelled(self, events: Sequence[Labelled], *, batches: int) -> None:
        self.book = structs.replace(
            self.book, events=tuple(merged([*self.book.events, *events], batches=batches))
        )
        if self.book.events or self.book.survey:
            write_book(self.session, self.run, self.book)

    def _search(self, tag: Tag, key: str, *clauses: str, order_by: str, size: int) -> Iterator[Run]:
        return search_runs(
            self.session,
            self.run.experiment_id,
            tag_filter(tag, key),
            *clauses,
            order_by=order_by,
            page_size=min(size, 1000),
            with_deleted=True,
        )

    def _batches(self, view: Viewpoint, side: str, order: str) -> tuple[list[Event], list[str]]:
        clause, events = f"metrics.{BATCH_TIMESTAMP} {side} {self.run.time.timestamp():.6f}", list[Event]()
        wanted, redone, deleted = view.batches + 1, {view.batch_id}, {}
        for run in self._search(
            Tag.HISTORY_KEY,
            self.run.history_key,
            clause,
            order_by=f"metrics.{BATCH_TIMESTAMP} {order}",
            size=wanted,
        ):
            tags = run.data.tags
            if tags.get(Tag.BASE_ID, self.run.base_id) != self.run.base_id:
                continue
            if side == ">" and is_ahead_of_schedule(self.session, run, self.run.run_id):
                continue
            if run.info.lifecycle_stage != "active":
                deleted[tags[Tag.BATCH_ID]] = run.info.run_id
                continue
            if Tag.ASSESSED not in tags:
                tags |= _as_tags(Tag.ASSESSED, [assessed_in_files(self.session, run, self.run.watch.handle)])
                log_values(
                    self.session,
                    run.info.run_id,
                    tags={key: tags[key] for key in tags if key.startswith(Tag.ASSESSED)},
                )
            events += _events_in(run, Tag.ASSESSED)
            redone.add(tags[Tag.BATCH_ID])
            if len(events) == wanted:
                break
        return events, [run_id for batch, run_id in deleted.items() if batch not in redone]

    def _index(self, event: CandidateMoved, standing: Standing) -> None:
        """Write the tags that people and their programs read. Memory never reads them back."""
        name, state, candidate = self.run.watch.name, event.state, standing.candidates[event.candidate]
        # A version that one run hands to another for confirmation is still the challenger.
        is_handed_on = state == State.WITHDRAWN and any(
            each.address == candidate.address for each in standing.within(*WAITING)
        )
        if candidate.is_return and state in _RETURN_TAGS:
            registry.tag_version(self.session, name, candidate.proposal.over, Tag.RETURN, _RETURN_TAGS[state])
        elif (
            not candidate.is_return
            and candidate.version
            and not is_handed_on
            and state not in (State.PROMOTING, State.UNCONFIRMED)
        ):
            registry.tag_version(self.session, name, candidate.version, Tag.STATE, state.value)
        tag = Tag.SEALED if state == State.WON else Tag.LAPSED if event.why.code == "lapsed" else None
        run = if_exists(self.session.client.get_run, candidate.id) if tag else None
        if run is not None and run.info.lifecycle_stage == "active":
            log_values(self.session, candidate.id, tags={tag: "true"})


def _as_tags(tag: Tag, events: Sequence[Event]) -> dict[str, str]:
    return as_tags(tag, Events(list(events)))


def _events_in(run: Run, tag: Tag) -> list[Event]:
    try:
        return read_tag(run, tag, Events).events
    except TrackingError:
        if run.info.lifecycle_stage == "active":
            raise
        return []
