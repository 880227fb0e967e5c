"""What can happen to the gates of one base. Events are stored, so a change to one takes a migration."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision.case import Basis, BatchRecord, Numbers, Place, Renewal, State
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.classes import Label

Role = Literal["serving", "challenger", "previous"]

# MLflow does not say who moved an alias.
OUTSIDER = "someone outside the gate"


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", tag=True):
    """`sequence` is one more than any that its writer had read, so the order needs no shared clock."""

    alias: str
    gate_id: str
    sequence: int = 0
    at: datetime | None = None


class Assessed(_Event, frozen=True, kw_only=True):
    """A batch was assessed against `version`, which has served since the event numbered `last_move`."""

    record: BatchRecord
    classes: tuple[Label, ...]
    version: str
    last_move: int
    place: Place


class SourceFixed(_Event, frozen=True, kw_only=True):
    """The base's source mix was first measured, or was stated. `offset` is the base's own at that mix."""

    classes: tuple[Label, ...]
    prevalence: Numbers
    offset: Numbers | None


class Proposed(_Event, frozen=True, kw_only=True):
    """A candidate was built to replace the version `over`. With no `transform` or `renewal` it is the base.

    The transform names only the segments that it changes.
    """

    candidate: str
    batch_id: str
    over: str
    classes: tuple[Label, ...] = ()
    transform: Transform | None = None
    batch_time: datetime | None = None
    basis: Basis = "scores"
    renewal: Renewal | None = None


class CandidateMoved(_Event, frozen=True, kw_only=True):
    candidate: str
    state: State
    by: str
    why: Reason
    version: str | None = None


# The codes of a move that took a promotion back: by command, and by hand.
UNDOING = ("undone", "rolled_back")


class AliasMoved(_Event, frozen=True, kw_only=True):
    old: str | None
    new: str
    by: str
    why: Reason


class Acknowledged(_Event, frozen=True, kw_only=True):
    """A person has seen these kinds of problem. It changes no decision."""

    needs: tuple[str, ...]
    by: str
    why: Reason


class Reset(_Event, frozen=True, kw_only=True):
    """A person had the gate forget its batches, and every candidate but one that serves."""

    by: str
    why: Reason


Event = Assessed | SourceFixed | Proposed | CandidateMoved | AliasMoved | Acknowledged | Reset


def is_change(event: Event) -> bool:
    """Tell whether it is a move of the alias, or a person's answer."""
    is_refusal = isinstance(event, CandidateMoved) and event.state == State.DECLINED
    return is_refusal or isinstance(event, AliasMoved | Acknowledged | Reset)
