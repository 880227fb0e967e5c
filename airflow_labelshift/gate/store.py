"""Where a gate keeps its events and finds its alias: the contracts, and their forms in one process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.gate.events import Assessed, Event, Role
from airflow_labelshift.gate.lifecycle import worth_keeping
from airflow_labelshift.gate.memory import Viewpoint


class Store(Protocol):
    """The events of one base."""

    def read(self, view: Viewpoint | None = None) -> list[Event]:
        """Those worth keeping, in order. With `view`, also the batches that it may see, if not more."""

    def append(self, events: Sequence[Event]) -> None:
        """All or none. A batch that is assessed again replaces its earlier event."""

    def labelled(self) -> list[Labelled]:
        """The gate's latest labelled batches, oldest first."""

    def add_labelled(self, events: Sequence[Labelled], *, batches: int) -> None:
        """Keep these too, and at least `batches` in all."""


class Alias(Protocol):
    """A watched alias, with the two that go with it."""

    @property
    def name(self) -> str: ...

    def version(self, role: Role) -> str | None: ...

    def point(self, role: Role, version: str | None) -> None: ...

    def owner(self) -> str | None: ...

    def claim(self, gate_id: str | None) -> None:
        """With None, nobody owns it."""


def merged(events: Iterable[Labelled], *, batches: int) -> list[Labelled]:
    """Return the last event of each of the latest `batches`, oldest first. Old ones have no rows."""
    latest = sorted({event.key: event for event in events}.values(), key=lambda event: event.place)
    latest = latest[-max(batches, KEPT_BATCHES) :]
    kept = [event for event in latest if event.rows][-KEPT_BATCHES:]
    return [event if event in kept or not event.rows else replace(event, rows=None) for event in latest]


@dataclass
class ProcessStore:
    """Keeps each gate's latest batch, and the `batches` before it.

    Of older ones it keeps the last under each version, which tells a backfill what served at its time.
    """

    batches: int
    _events: list[Event] = field(default_factory=list)
    _assessed: dict[tuple[str, str], list[Assessed]] = field(default_factory=dict)
    _labelled: list[Labelled] = field(default_factory=list)

    def labelled(self) -> list[Labelled]:
        return self._labelled

    def add_labelled(self, events: Sequence[Labelled], *, batches: int) -> None:
        self._labelled = merged([*self._labelled, *events], batches=batches)

    def read(self, view: Viewpoint | None = None) -> list[Event]:
        return [*self._events, *(event for gate in self._assessed.values() if view for event in gate)]

    def append(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Assessed):
                known = self._assessed.setdefault((event.gate_id, event.alias), [])
                others = (other for other in known if other.record.batch_id != event.record.batch_id)
                ordered = sorted([*others, event], key=lambda each: each.place)
                last = {each.last_move: each for each in ordered[: -self.batches - 1]}
                known[:] = [*list(last.values())[-self.batches :], *ordered[-self.batches - 1 :]]
            else:
                self._events = worth_keeping([*self._events, event])


@dataclass
class ProcessAlias:
    name: str
    versions: dict[Role, str | None]
    owned_by: str | None = None

    def version(self, role: Role) -> str | None:
        return self.versions.get(role)

    def point(self, role: Role, version: str | None) -> None:
        self.versions[role] = version

    def owner(self) -> str | None:
        return self.owned_by

    def claim(self, gate_id: str | None) -> None:
        self.owned_by = gate_id
