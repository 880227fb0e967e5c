"""Where a gate keeps its events and finds its alias: the contracts, and their forms in one process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.gate.events import Assessed, Event, Role
from airflow_labelshift.gate.lifecycle import worth_keeping
from airflow_labelshift.gate.memory import Viewpoint

# Outcomes may take this many batches to come, whatever the horizon: over half a year of daily ones.
OPEN_BATCHES = 200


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


def window(events: Sequence[Labelled], batches: int) -> int:
    """Return how many of the latest labelled batches are kept: `batches`, or more while labels trickle in."""
    arrivals = (event.arrivals for event in events if event.arrivals)
    is_slow = any(each.has_changed or not each.news or each.default is not None for each in arrivals)
    return max(batches, OPEN_BATCHES if is_slow else KEPT_BATCHES)


def merged(events: Iterable[Labelled], *, batches: int) -> list[Labelled]:
    """Return the last event of each of the latest batches, oldest first.

    Rows are kept for those young enough to change, and for `KEPT_BATCHES` before them.
    """
    latest = sorted({event.key: event for event in events}.values(), key=lambda event: event.place)
    latest = latest[-window(latest, batches) :]
    with_rows = [event for event in latest if event.rows or event.partial]
    arrivals = [event.arrivals for event in with_rows if event.arrivals]
    longest = max((each.news[-1] - each.origin for each in arrivals if each.news[1:]), default=-1.0)
    young = sum(arrivals[-1].origin - each.origin <= longest for each in arrivals)
    old = set(with_rows[: -KEPT_BATCHES - young])
    return [replace(event, rows=None, partial=None) if event in old else event for event in latest]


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
