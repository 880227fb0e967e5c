"""What can happen to the gates of one base. Events are stored, so their fields never change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from operator import itemgetter
from typing import Any, Literal

from msgspec import Struct, convert, json

from airflow_labelshift.policy import Action, Verdict
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.classes import Label

Numbers = tuple[float, ...]
Place = tuple[float, int]
Basis = Literal["scores", "labels"]
Role = Literal["serving", "challenger", "previous"]

# MLflow does not say who moved an alias.
OUTSIDER = "someone outside the gate"


@dataclass(frozen=True)
class BatchRecord:
    """All that later assessments need of one batch.

    `mean` and `variance` are those of the base's scores, per class, or of its one-hot predictions.
    `effective_rows` is how many independent rows the batch is worth: 0 if it says nothing of the mix.
    `decay_told` says that a person has been told that the labels show the model to have decayed.
    `fits` is false where no class mix explained the scores. `finding` is the code of the verdict's reason.
    `rival_margin` is the lead over the rival, less the lead needed, where the rival stopped a correction.
    With segments, `rest` is the record of those that were judged together, and `segments` has one for each
    that was examined apart, with its key as the `batch_id`.
    """

    batch_id: str
    batch_time: datetime | None
    verdict: Verdict
    action: Action
    rows: int
    effective_rows: float = 0.0
    has_scores: bool = True
    mean: Numbers = ()
    variance: Numbers = ()
    prevalence: Numbers | None = None
    low: Numbers | None = None
    high: Numbers | None = None
    basis: Basis = "scores"
    decay_told: bool = False
    fits: bool = True
    finding: str | None = None
    rival_margin: float = 0.0
    rest: "BatchRecord | None" = None
    segments: "tuple[BatchRecord, ...]" = ()

    @property
    def misfits(self) -> bool:
        return not self.fits or self.verdict == Verdict.OTHER_SHIFT

    @property
    def is_broken(self) -> bool:
        """Whether it fitted so badly that its estimate says nothing."""
        return self.verdict == Verdict.OTHER_SHIFT and not self.effective_rows

    def to_dict(self) -> dict[str, Any]:
        return dict(json.decode(json.encode(self)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "BatchRecord":
        return convert(values, cls)

    def reordered(self, order: list[int]) -> "BatchRecord":
        names = ("mean", "variance", "prevalence", "low", "high")
        found: dict[str, Any] = {
            name: itemgetter(*order)(old) for name in names if (old := getattr(self, name))
        }
        parts = tuple(each.reordered(order) for each in self.segments)
        return replace(self, **found, rest=self.rest and self.rest.reordered(order), segments=parts)


class State(StrEnum):
    """Where a candidate stands. `lifecycle.MOVES` says what may follow what."""

    BUILT = "built"
    LOST = "lost"
    WON = "won"
    CHALLENGER = "challenger"
    UNCONFIRMED = "unconfirmed"
    PROMOTING = "promoting"
    PROMOTED = "promoted"
    REPLACED = "replaced"
    ROLLED_BACK = "rolled_back"
    DECLINED = "declined"
    WITHDRAWN = "withdrawn"


class _Event(Struct, frozen=True, kw_only=True, tag_field="event", tag=True):
    """`sequence` is one more than any that its writer had read, so the order needs no shared clock."""

    alias: str
    gate_id: str
    sequence: int = 0
    at: datetime | None = None


class Assessed(_Event, frozen=True, kw_only=True):
    """A batch was assessed against `version`, which has served since the move that `tenure` names.

    `place` orders batches: by time, and then by arrival.
    """

    record: BatchRecord
    classes: tuple[Label, ...]
    version: str
    tenure: int
    place: Place


class SourceFixed(_Event, frozen=True, kw_only=True):
    """The base's source mix was first measured, or was stated. `offset` is the base's own at that mix."""

    classes: tuple[Label, ...]
    prevalence: Numbers
    offset: Numbers | None


class Renewal(Struct, frozen=True, kw_only=True):
    """A model that was trained afresh. It may have seen the labels of batches up to the place `until`.

    `rows` is how many labelled rows were remembered then. `uri` is where it waits for later ones.
    """

    until: Place
    rows: int
    uri: str | None = None


class Proposed(_Event, frozen=True, kw_only=True):
    """A candidate was built to replace the version `over`. With no `weights` or `renewal` it is the base.

    `segments` has the own weights that it gives segments anew.
    """

    candidate: str
    batch_id: str
    over: str
    classes: tuple[Label, ...] = ()
    weights: Numbers | None = None
    batch_time: datetime | None = None
    basis: Basis = "scores"
    renewal: Renewal | None = None
    segments: dict[str, Numbers] = {}


class CandidateMoved(_Event, frozen=True, kw_only=True):
    candidate: str
    state: State
    by: str
    why: Reason
    version: str | None = None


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


def is_deed(event: Event) -> bool:
    """A move of the alias, or a person's answer."""
    is_refusal = isinstance(event, CandidateMoved) and event.state == State.DECLINED
    return is_refusal or isinstance(event, AliasMoved | Acknowledged | Reset)
