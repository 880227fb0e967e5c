"""What a gate remembers as of any batch: one pure function of its events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile

import numpy as np

from airflow_labelshift.correction.transforms import identity
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.case import BatchRecord, Correction, History, Hold, Labelled, Numbers, Place
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.events import Assessed, Event, Reset
from airflow_labelshift.gate.lifecycle import Status, standing_of
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES, Feed, clock, usual_step
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.classes import Label, order_by_name, show
from airflow_labelshift.stats.holdout import Holdout

# A backfill ends at a run of later batches. A mistyped date leaves a few, this many usual steps ahead.
_FEW_LATER, _FAR_AHEAD = 3, 10


class SavedCorrection(Correction, frozen=True, kw_only=True):
    """What a corrected model carries with it, so that it is understood wherever it goes."""

    classes: tuple[Label, ...]
    source_prevalence: Numbers | None = None
    segment: str | None = None

    def under(self, holdout: Holdout) -> Correction:
        """Return it in the holdout's order of classes."""
        order = order_by_name(self.classes, holdout.classes)
        if order is None:
            raise ConfigurationError(
                f"The serving correction was made for the classes {show(self.classes)}, but the holdout "
                f"has {show(holdout.classes)}. Use the labels as they were, or move the alias to the base."
            )
        if self.transform.by_segment and self.segment != holdout.measurement.segment:
            raise ConfigurationError(
                f"The serving correction has weights for each {self.segment!r}, but the gate's segment is "
                f"{holdout.measurement.segment!r}. Pass segment={self.segment!r}, or move the alias to the "
                "base."
            )
        return Correction(
            transform=self.transform.reordered(order), reference=self.reference.reordered(order)
        )


@dataclass(frozen=True)
class Viewpoint:
    """The batch that remembers, the version that serves now, and how many earlier batches it may see.

    `successor` is a batch that soon followed it under another base. It too makes this batch an old one.
    """

    batch_id: str
    batch_time: datetime | None
    version: str
    batches: int
    successor: BatchRecord | None = None


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What one assessment sees.

    Attributes
    ----------
    history
        What the decision is given.
    feed
        The labels as they came, and their delays.
    version
        The one that served at this batch's time.
    last_move, place
        As in `Assessed`.
    later
        The batches after this one that have been assessed already. If there are any, this one is old.
    owner
        Another gate that owns the alias, in which case this one only reports.
    """

    history: History
    feed: Feed
    version: str
    last_move: int
    place: Place
    later: tuple[BatchRecord, ...]
    classes_changed: bool
    owner: str | None


def remember(
    events: Sequence[Event],
    view: Viewpoint,
    *,
    gate_id: str,
    alias: str,
    holdout: Holdout,
    base: str,
    correction_of: Callable[[str], Correction | None],
    labelled: Sequence[Labelled] = (),
    owner: str | None = None,
) -> Memory:
    """Return the memory of the gate `gate_id` as of the batch in `view`, in the holdout's order."""
    standing, classes = standing_of(events, alias), holdout.classes
    ours = [event for event in events if (event.gate_id, event.alias) == (gate_id, alias)]
    reset = max((event.sequence for event in ours if isinstance(event, Reset)), default=-1)
    assessed = {
        event.record.batch_id: event
        for event in ours
        if isinstance(event, Assessed) and event.sequence > reset
    }
    own = assessed.pop(view.batch_id, None)
    own = own if own and view.batch_time in (None, own.record.batch_time) else None
    others = sorted(assessed.values(), key=lambda event: event.place)
    place = own.place if own else _new_place(others, view.batch_time)
    before = [event for event in others if event.place <= place][-view.batches :]
    later = [event for event in others if event.place > place][: view.batches]
    # An old batch is judged against what served then, which the next batch saw too.
    then = (own or later[0]) if later else None
    version, last_move = (then.version, then.last_move) if then else (view.version, standing.last_move)
    past = _in_order(before[::-1], classes)[::-1]
    since_move = sum(
        1 for _ in takewhile(lambda e: (e.version, e.last_move) == (version, last_move), reversed(before))
    )
    after = _in_order(later, classes) or tuple(replace(event.record, prevalence=None) for event in later)
    after = after or tuple(filter(None, [view.successor]))
    start = max(len(past) - since_move, 0)
    earlier = (event for event in labelled if event.place < place and event.key != batch_key(view.batch_id))
    correction, step = (
        correction_of(version),
        usual_step([*(clock(each.place) for each in before), clock(place)]),
    )
    feed = Feed(
        holdout,
        tuple(filter(None, (event.in_order_of(classes) for event in earlier))),
        clock(place),
        step,
        np.array(correction.transform.weights) if correction else None,
        view.batches,
    )
    known = feed.evidence()
    told = [event.place for event in known if event.outcome != AuditOutcome.PENDING]
    # What this batch's last attempt built must not stand in the way of this one.
    held = (each for each in standing.holds if not after and not each.is_attempt(gate_id, view.batch_id))
    history = History(
        serving=correction,
        before_move=past[:start],
        since_move=past[start:],
        holds=tuple(filter(None, (_hold(each, classes) for each in held))),
        labelled=known,
        delay=_delay(told, place, step),
        barrier=causes.Owned(owner) if owner else _old(after, past, place),
    )
    return Memory(
        history=history,
        feed=feed,
        version=version if correction else base,
        last_move=last_move,
        place=place,
        later=after,
        classes_changed=len(past) < len(before),
        owner=owner,
    )


def _old(later: Sequence[BatchRecord], past: Sequence[BatchRecord], place: Place) -> causes.Obstacle | None:
    """Return what keeps a batch from changing the model once later ones have been assessed."""
    if not later:
        return None
    steps = np.diff([*(each.batch_time.timestamp() for each in past if each.batch_time), place[0]])
    ahead = later[0].batch_time.timestamp() - place[0] if later[0].batch_time else 0.0
    if len(later) <= _FEW_LATER and steps.any() and ahead > _FAR_AHEAD * np.median(steps[steps > 0]):
        return causes.Misdated(later[0].batch_id, str(later[0].batch_time))
    return causes.Old(later[-1].batch_id)


def _delay(labelled: Sequence[Place], now: Place, step: float | None) -> int:
    """In steps between labelled batches, so that labels for every tenth batch are not ten batches late."""
    # History without times comes just before the first batch.
    times = [clock(place) for place in labelled if place[0] >= BEFORE_ALL_TIMES]
    if not times:
        return 1 + now[1] * bool(labelled and now[0] == BEFORE_ALL_TIMES)
    step = usual_step(times) or step
    return max(round((clock(now) - times[-1]) / step), 1) if step else 1


def _new_place(others: Sequence[Assessed], time: datetime | None) -> Place:
    """A batch with no time follows all that came before it."""
    latest = others[-1].place[0] if others else BEFORE_ALL_TIMES
    moment = latest if time is None else time.timestamp()
    return moment, max((event.place[1] + 1 for event in others if event.place[0] == moment), default=0)


def _in_order(events: Sequence[Assessed], classes: Sequence[Label]) -> tuple[BatchRecord, ...]:
    """Their records, as far as the first whose classes are not today's."""
    orders = {found: order_by_name(found, classes) for found in {event.classes for event in events}}
    return tuple(
        event.record if event.classes == classes else event.record.reordered(orders[event.classes] or [])
        for event in takewhile(lambda event: orders[event.classes], events)
    )


def _hold(status: Status, classes: Sequence[Label]) -> Hold | None:
    made, order = status.proposal, order_by_name(status.proposal.classes, classes)
    if made.transform and order is None:
        return None
    return Hold(
        id=status.id,
        address=status.address,
        name=status.name,
        state=status.state,
        transform=made.transform.reordered(order) if made.transform and order else identity(len(classes)),
        basis=made.basis,
        batch_id=made.batch_id,
        batch_time=made.batch_time,
    )
