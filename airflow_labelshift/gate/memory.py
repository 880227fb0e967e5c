"""What a gate remembers as of any batch: one pure function of its events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import takewhile

import numpy as np
from msgspec import Struct

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.events import Assessed, Basis, BatchRecord, Event, Numbers, Place, Reset
from airflow_labelshift.gate.labelled import Labelled, batch_key
from airflow_labelshift.gate.lifecycle import Candidate, standing_of
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, order_by_name, show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import Moments

BEFORE_ALL_TIMES = -1e18


@dataclass(frozen=True, eq=False)
class Anchor:
    """The batch that a correction was made for, and its mix by the holdout whose checksum is `holdout`.

    `segments` are those with weights of their own, in place of the correction's.
    """

    prevalence: Floats
    covariance: Floats
    moments: Moments
    batch_id: str
    batch_time: datetime | None = None
    holdout: str | None = None
    basis: Basis = "scores"
    segments: "dict[str, SegmentAnchor]" = field(default_factory=dict)

    @property
    def own_weights(self) -> dict[str, Numbers]:
        return {key: each.weights for key, each in self.segments.items()}

    def reordered(self, order: list[int]) -> "Anchor":
        return replace(
            self,
            prevalence=self.prevalence[order],
            covariance=self.covariance[np.ix_(order, order)],
            moments=self.moments.reordered(order),
            segments={key: each.reordered(order) for key, each in self.segments.items()},
        )


@dataclass(frozen=True, eq=False)
class SegmentAnchor:
    """A segment's weights and source mix. One that only kept its weights as the rest moved has no anchor."""

    weights: Numbers
    source: Numbers
    anchor: Anchor | None

    def reordered(self, order: list[int]) -> "SegmentAnchor":
        weights, source = (tuple(old[at] for at in order) for old in (self.weights, self.source))
        return SegmentAnchor(weights, source, self.anchor and self.anchor.reordered(order))


class Correction(Struct, frozen=True, kw_only=True):
    """What a corrected model carries with it, so that it is understood wherever it goes."""

    classes: tuple[Label, ...]
    weights: Numbers
    anchor: Anchor
    source_prevalence: Numbers | None = None
    segment: str | None = None

    def anchor_under(self, holdout: Holdout) -> Anchor:
        """In the holdout's order of classes, with the mix that the weights give from its source mix."""
        order = order_by_name(self.classes, holdout.classes)
        if order is None:
            raise ConfigurationError(
                f"The serving correction was made for the classes {show(self.classes)}, but the holdout "
                f"has {show(holdout.classes)}. Use the labels as they were, or move the alias to the base."
            )
        if self.anchor.segments and self.segment != holdout.measurement.segment:
            raise ConfigurationError(
                f"The serving correction has weights for each {self.segment!r}, but the gate's segment is "
                f"{holdout.measurement.segment!r}. Pass segment={self.segment!r}, or move the alias to the "
                "base."
            )
        return replace(self.anchor.reordered(order), prevalence=holdout.mix_of(np.array(self.weights)[order]))


@dataclass(frozen=True, eq=False)
class Hold:
    """A candidate that must not be built again for its mix, with its weights in today's order of classes."""

    candidate: Candidate
    weights: Floats
    segments: Mapping[str, Floats] = field(default_factory=dict)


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
    """What one assessment sees. Batches are oldest first, and per-class figures follow today's classes.

    Attributes
    ----------
    version, serving
        The version that served at this batch's time, and its anchor if it is a correction.
    tenure, place
        As in `Assessed`.
    history, earlier
        The batches before this one since the alias last moved, and those just before that move.
    later
        The batches after this one that have been assessed already. If there are any, this one is old.
    owner
        Another gate that owns the alias, in which case this one only reports.
    labelled, delay
        The batches before this one whose labels have come, and how many batches ago the last was.
    """

    version: str = ""
    serving: Anchor | None = None
    tenure: int = 0
    place: Place = (BEFORE_ALL_TIMES, 0)
    history: tuple[BatchRecord, ...] = ()
    earlier: tuple[BatchRecord, ...] = ()
    later: tuple[BatchRecord, ...] = ()
    holds: tuple[Hold, ...] = ()
    classes_changed: bool = False
    owner: str | None = None
    labelled: tuple[Labelled, ...] = ()
    delay: int = 1

    @property
    def past(self) -> tuple[BatchRecord, ...]:
        return self.earlier + self.history

    @property
    def own_weights(self) -> dict[str, Numbers]:
        return self.serving.own_weights if self.serving else {}


def remember(
    events: Sequence[Event],
    view: Viewpoint,
    *,
    gate_id: str,
    alias: str,
    classes: Sequence[Label],
    labelled: Sequence[Labelled] = (),
) -> Memory:
    """All but `serving`, which is in the correction's own files, and `owner`, which is in the registry."""
    standing = standing_of(events, alias)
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
    version, tenure = (then.version, then.tenure) if then else (view.version, standing.tenure)
    past = _in_order(before[::-1], classes)[::-1]
    since_move = sum(
        1 for _ in takewhile(lambda e: (e.version, e.tenure) == (version, tenure), reversed(before))
    )
    after = _in_order(later, classes) or tuple(replace(event.record, prevalence=None) for event in later)
    after = after or tuple(filter(None, [view.successor]))
    start = max(len(past) - since_move, 0)
    earlier = (event for event in labelled if event.place < place and event.key != batch_key(view.batch_id))
    known = tuple(filter(None, (event.in_order_of(classes) for event in earlier)))
    return Memory(
        version=version,
        tenure=tenure,
        place=place,
        history=past[start:],
        earlier=past[:start],
        later=after,
        holds=() if after else tuple(filter(None, (_hold(held, classes) for held in standing.holds))),
        classes_changed=len(past) < len(before),
        labelled=known,
        delay=_delay([event.place for event in known], [event.place for event in before], place),
    )


def _delay(labelled: Sequence[Place], assessed: Sequence[Place], now: Place) -> int:
    """In steps between labelled batches, so that labels for every tenth batch are not ten batches late."""
    if not labelled:
        return 1
    steps = np.diff([place[0] for place in labelled])
    if len(steps) and labelled[0][0] > BEFORE_ALL_TIMES and np.median(steps) > 0:
        return max(round((now[0] - labelled[-1][0]) / float(np.median(steps))), 1)
    since = [1 + sum(place > each for place in assessed) for each in labelled if each in assessed] or [
        1 + len(assessed)
    ]
    return max(round(since[-1] / (float(np.median(-np.diff(since))) if since[1:] else 1)), 1)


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


def _hold(candidate: Candidate, classes: Sequence[Label]) -> Hold | None:
    if candidate.is_return:
        return Hold(candidate, np.ones(len(classes)))
    made = candidate.proposal
    if (order := order_by_name(made.classes, classes)) is None:
        return None
    segments = {key: np.array(weights)[order] for key, weights in made.segments.items()}
    return Hold(candidate, np.array(made.weights)[order], segments)
