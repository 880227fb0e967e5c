"""What the gate remembers between batches. Anchors and records are stored, as strict JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.policy import Action, Verdict
from airflow_labelshift.stats.summary import Moments

HoldKind = Literal["waiting", "lost", "declined", "rolled_back"]


@dataclass(frozen=True, eq=False)
class Anchor:
    """The mix that a correction was tuned to, and the batch that later ones are tested against."""

    prevalence: NDArray[np.float64]
    covariance: NDArray[np.float64]
    moments: Moments
    batch_id: str
    batch_time: datetime | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "prevalence": self.prevalence.tolist(),
            "covariance": self.covariance.tolist(),
            "moments": self.moments.to_dict(),
            "batch_id": self.batch_id,
            "batch_time": _time_text(self.batch_time),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            prevalence=np.array(values["prevalence"], dtype=np.float64),
            covariance=np.array(values["covariance"], dtype=np.float64),
            moments=Moments.from_dict(values["moments"]),
            batch_id=values["batch_id"],
            batch_time=_time(values["batch_time"]),
        )


@dataclass(frozen=True)
class BatchRecord:
    """All that later assessments need of one batch.

    `mean` and `variance` are those of the base's scores, per class, or of its one-hot predictions.
    `effective_rows` is how many independent rows the batch is worth: 0 if it says nothing of the mix.
    """

    batch_id: str
    batch_time: datetime | None
    verdict: Verdict
    action: Action
    rows: int
    effective_rows: float = 0.0
    has_scores: bool = True
    mean: tuple[float, ...] = ()
    variance: tuple[float, ...] = ()
    prevalence: tuple[float, ...] | None = None
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "batch_id": self.batch_id,
            "batch_time": _time_text(self.batch_time),
            "verdict": self.verdict.value,
            "action": self.action.value,
            "rows": self.rows,
            "effective_rows": self.effective_rows,
            "has_scores": self.has_scores,
            "mean": list(self.mean),
            "variance": list(self.variance),
            "prevalence": None if self.prevalence is None else list(self.prevalence),
            "low": None if self.low is None else list(self.low),
            "high": None if self.high is None else list(self.high),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            batch_id=values["batch_id"],
            batch_time=_time(values["batch_time"]),
            verdict=Verdict(values["verdict"]),
            action=Action(values["action"]),
            rows=values["rows"],
            effective_rows=values["effective_rows"],
            has_scores=values["has_scores"],
            mean=tuple(values["mean"]),
            variance=tuple(values["variance"]),
            prevalence=None if values["prevalence"] is None else tuple(values["prevalence"]),
            low=None if values["low"] is None else tuple(values["low"]),
            high=None if values["high"] is None else tuple(values["high"]),
        )


@dataclass(frozen=True)
class Hold:
    """A correction that does not serve and must not be built again for the same mix.

    `anchor` is None for a return to the base. `name` is what the reason calls it, such as "version 4".
    """

    kind: HoldKind
    anchor: Anchor | None
    name: str

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "anchor": self.anchor and self.anchor.to_dict(), "name": self.name}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        anchor = None if values["anchor"] is None else Anchor.from_dict(values["anchor"])
        return cls(kind=values["kind"], anchor=anchor, name=values["name"])


@dataclass(frozen=True)
class Memory:
    """The state that one assessment sees.

    Attributes
    ----------
    serving
        The anchor of the correction that serves; None while the base does.
    history
        The batches before this one since the alias last moved, oldest first.
    earlier
        The batches just before that move, under the same base.
    is_old
        A later batch has already been assessed.
    owner
        Another gate that owns the alias, in which case this one only reports.
    """

    serving: Anchor | None = None
    history: tuple[BatchRecord, ...] = ()
    earlier: tuple[BatchRecord, ...] = ()
    holds: tuple[Hold, ...] = ()
    is_old: bool = False
    owner: str | None = None

    @property
    def past(self) -> tuple[BatchRecord, ...]:
        return self.earlier + self.history

    def to_dict(self) -> dict[str, Any]:
        return {
            "serving": self.serving and self.serving.to_dict(),
            "history": [record.to_dict() for record in self.history],
            "earlier": [record.to_dict() for record in self.earlier],
            "holds": [hold.to_dict() for hold in self.holds],
            "is_old": self.is_old,
            "owner": self.owner,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            serving=None if values["serving"] is None else Anchor.from_dict(values["serving"]),
            history=tuple(map(BatchRecord.from_dict, values["history"])),
            earlier=tuple(map(BatchRecord.from_dict, values["earlier"])),
            holds=tuple(map(Hold.from_dict, values["holds"])),
            is_old=values["is_old"],
            owner=values["owner"],
        )


def in_utc(time: datetime) -> datetime:
    """Times must be comparable, so one without a zone is taken as UTC."""
    return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)


def _time_text(time: datetime | None) -> str | None:
    return None if time is None else time.isoformat()


def _time(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)
