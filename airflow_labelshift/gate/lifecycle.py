"""The life of a candidate. It belongs to a watched alias, and events alone say where it stands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from airflow_labelshift.decision.case import REFUSED, WAITING, State
from airflow_labelshift.gate.events import AliasMoved, CandidateMoved, Event, Proposed, Reset, SourceFixed
from airflow_labelshift.reasons import Reason, because

# A person may move the alias to any registered version, so much can lead to PROMOTED.
MOVES = {
    State.BUILT: {State.LOST, State.WON, State.WITHDRAWN},
    State.LOST: {State.WITHDRAWN},
    State.WON: {State.CHALLENGER, State.WITHDRAWN},
    State.CHALLENGER: {State.UNCONFIRMED, State.PROMOTING, State.PROMOTED, State.DECLINED, State.WITHDRAWN},
    State.UNCONFIRMED: {State.PROMOTING, State.PROMOTED, State.DECLINED, State.WITHDRAWN},
    State.PROMOTING: {State.PROMOTED, State.DECLINED, State.WITHDRAWN},
    State.PROMOTED: {State.REPLACED, State.ROLLED_BACK},
    State.REPLACED: {State.PROMOTED},
    State.ROLLED_BACK: {State.PROMOTED},
    State.DECLINED: {State.PROMOTED},
    State.WITHDRAWN: {State.PROMOTED, State.DECLINED},
}

# More events than the runs that a reader looks at can write between them, so that none sees a candidate's
# start without its end.
_RECENT_EVENTS = 24
# Bounds what every run carries, at more refusals than there are distinct mixes to refuse in practice.
_MOST_HOLDS = 32


@dataclass(frozen=True)
class Status:
    """Where a candidate stands. `last` is its latest move, and None while it has only been built."""

    proposal: Proposed
    last: CandidateMoved | None = None
    version: str | None = None

    @property
    def id(self) -> str:
        return self.proposal.candidate

    @property
    def state(self) -> State:
        return self.last.state if self.last else State.BUILT

    @property
    def is_return(self) -> bool:
        return self.proposal.transform is None and self.proposal.renewal is None

    @property
    def address(self) -> str:
        """What an alias points at to serve it. Without a registry there are no versions."""
        return self.version or self.id

    def is_attempt(self, gate_id: str, batch_id: str) -> bool:
        """Tell whether it lost in an earlier run of that batch."""
        made = self.proposal
        return self.state == State.LOST and (made.gate_id, made.batch_id) == (gate_id, batch_id)

    @property
    def name(self) -> Reason:
        if self.is_return:
            return because("the_return")
        if self.version:
            return because("version", version=self.version)
        return because("of_batch", batch_id=self.proposal.batch_id)


@dataclass(frozen=True)
class Standing:
    """A watched alias: its last known move, and its candidates, oldest first."""

    move: AliasMoved | None
    candidates: dict[str, Status]

    @property
    def last_move(self) -> int:
        """The number of the event in which the alias last moved. A gate's first look is no move."""
        return self.move.sequence if self.move and self.move.old is not None else 0

    @property
    def holds(self) -> list[Status]:
        """The candidates that must not be built again for their mix."""
        return [
            candidate
            for candidate in self.within(State.LOST, *WAITING, *REFUSED)
            if not self._is_outdated(candidate) and candidate.proposal.renewal is None
        ][-_MOST_HOLDS:]

    @property
    def renewals(self) -> list[Status]:
        return [candidate for candidate in self.candidates.values() if candidate.proposal.renewal]

    def within(self, *states: State) -> list[Status]:
        return [candidate for candidate in self.candidates.values() if candidate.state in states]

    def _is_outdated(self, candidate: Status) -> bool:
        """A loss, or a refusal to go back to the base, speaks only of the version that served then."""
        is_relative = candidate.state == State.LOST or (candidate.is_return and candidate.state in REFUSED)
        return is_relative and candidate.last is not None and candidate.last.sequence < self.last_move


def standing_of(events: Iterable[Event], alias: str) -> Standing:
    """A move that the table forbids is passed over: it lost a race between two runs."""
    move, candidates = None, dict[str, Status]()
    for event in (event for event in events if event.alias == alias):
        if isinstance(event, AliasMoved):
            move = event
        elif isinstance(event, Reset):
            candidates = {name: known for name, known in candidates.items() if known.state == State.PROMOTED}
        elif isinstance(event, Proposed):
            candidates.pop(event.candidate, None)
            candidates[event.candidate] = Status(event)
        elif isinstance(event, CandidateMoved):
            known = candidates.get(event.candidate)
            if known and event.state in MOVES[known.state]:
                candidates[known.id] = replace(known, last=event, version=event.version or known.version)
    return Standing(move, candidates)


def worth_keeping(events: Sequence[Event]) -> list[Event]:
    """The latest events, and the older ones that memory still rests on. None of them is of a batch."""
    kept = set(map(_subject, events[-_RECENT_EVENTS:]))
    for alias in {event.alias for event in events}:
        standing = standing_of(events, alias)
        live = [*standing.holds, *standing.within(State.WON)[-1:], *standing.within(*WAITING, State.PROMOTED)]
        # The last attempt, the last that was undone, and those that wait for labels.
        for states, most in ((set(State), 1), ({State.ROLLED_BACK}, 1), ({State.BUILT}, 2)):
            live += [each for each in standing.renewals if each.state in states][-most:]
        kept |= {_subject(candidate.proposal) for candidate in live} | {
            (alias, standing.move and standing.move.sequence)
        }
    lasting = (event for event in events if isinstance(event, SourceFixed | Reset))
    kept |= set({(type(event), event.gate_id, event.alias): _subject(event) for event in lasting}.values())
    return [event for event in events if _subject(event) in kept]


def _subject(event: Event) -> tuple[str, object]:
    """A candidate's events stay or go together."""
    return event.alias, event.candidate if isinstance(event, Proposed | CandidateMoved) else event.sequence
