"""What a decision is given: a batch, the holdout, the policy, and what came before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from operator import itemgetter
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from airflow_labelshift.correction.transforms import Transform, identity
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.causes import Obstacle
from airflow_labelshift.decision.judge import Trial
from airflow_labelshift.policy import Action, AuditOutcome, Policy, Verdict
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.stats.costs import growth
from airflow_labelshift.stats.delays import Arrivals
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import KeptRows
from airflow_labelshift.stats.summary import BatchSummary, Moments

Numbers = tuple[float, ...]
Basis = Literal["scores", "labels"]
Place = tuple[float, int]
"""Orders batches: by time, and then by arrival."""
# Labels that lack a twentieth of a class misstate its odds by too little to cost 0.1% of the log-loss.
FINAL_SHARE = 0.95


@dataclass(frozen=True)
class BatchRecord:
    """All that later decisions need of one batch.

    Attributes
    ----------
    effective_rows
        How many independent rows the batch is worth, or 0 if it says nothing of the mix.
    mean, variance
        Of the base's scores for each class, or of its one-hot predictions.
    decay_told
        Whether a person has been told that the labels show the model to have decayed.
    labels_told
        The code of a fault in the labels of which a person has been told, for as long as it lasts.
    fits
        False where no class mix explained the scores.
    finding
        The code of what the scores showed, so that a person is told of it only once.
    fit_margin
        Where covariate shift could not be ruled out: label shift's lead over it, less the lead needed.
    is_source_seen
        Whether the gate's first batches had the holdout's mix. None until one has told.
    rest, segments
        The record of the segments that were judged together, and one for each that was judged apart, with
        its key as the `batch_id`.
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
    fit_margin: float = 0.0
    is_source_seen: bool | None = None
    rest: "BatchRecord | None" = None
    segments: "tuple[BatchRecord, ...]" = ()
    labels_told: str | None = None

    @property
    def fits_poorly(self) -> bool:
        return not self.fits or self.verdict == Verdict.OTHER_SHIFT

    @property
    def is_broken(self) -> bool:
        """Whether it fitted so badly that its estimate says nothing."""
        return self.verdict == Verdict.OTHER_SHIFT and not self.effective_rows

    def reordered(self, order: list[int]) -> "BatchRecord":
        names = ("mean", "variance", "prevalence", "low", "high")
        found: dict[str, Any] = {
            name: itemgetter(*order)(old) for name in names if (old := getattr(self, name))
        }
        parts = tuple(each.reordered(order) for each in self.segments)
        return replace(self, **found, rest=self.rest and self.rest.reordered(order), segments=parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class Labelled:
    """The labels of one batch. It is stored as an event, which a revision of them replaces.

    Attributes
    ----------
    record
        The batch as the gate assessed it. Where it never did, `is_assessed` is False and the labelled rows
        stand for the batch.
    spellings, digest
        The batch's ids in the source of labels, none if an audit brought them; and a checksum of its rows.
    prevalence, variance
        The labels' estimate of the batch's mix.
    skew
        How far the rows' mean scores lie from the batch's, in standard errors. Empty if all are labelled.
    expected_loss
        The base's log-loss at that mix, were it label shift and corrected for.
    rows
        A sample of the labelled rows, if they are a fair one. A decision is given them with the pending rows
        shared out among the classes.
    arrivals, partial
        How the labels grew; and, while some rows have none, a sample that includes those.
    known
        The share of the whole batch's information that the labels hold, by the delay curves.
    """

    record: BatchRecord
    is_assessed: bool
    place: Place
    classes: tuple[Label, ...]
    spellings: tuple[str, ...] = ()
    digest: str = ""
    count: int
    outcome: AuditOutcome
    prevalence: Numbers
    variance: Numbers
    skew: Numbers
    expected_loss: float
    rows: KeptRows | None
    arrivals: Arrivals | None = None
    partial: KeptRows | None = None
    known: float = 1.0

    @property
    def is_final(self) -> bool:
        """Whether a model may be trained and judged on the labels as they stand."""
        return self.known >= FINAL_SHARE

    def lacks(self, columns: Sequence[str]) -> bool:
        """Tell whether its rows were taken in before the policy named one of those cost columns."""
        rows = self.rows or self.partial
        return rows is not None and not rows.columns.keys() >= set(columns)

    @property
    def key(self) -> str:
        return batch_key(self.record.batch_id)

    def in_order_of(self, classes: tuple[Label, ...]) -> "Labelled | None":
        """Return it with its figures in the order of `classes`, or None if it has other classes."""
        if self.classes == classes:
            return self
        if (order := order_by_name(self.classes, classes)) is None:
            return None
        figures = (self.prevalence, self.variance, self.skew)
        prevalence, variance, skew = (tuple(old[at] for at in order if old) for old in figures)
        moved = replace(self, prevalence=prevalence, variance=variance, skew=skew, classes=classes)
        parts = {name: getattr(self, name) for name in ("record", "rows", "arrivals", "partial")}
        return replace(moved, **{name: part and part.reordered(order) for name, part in parts.items()})


class ReferenceBatch(Struct, frozen=True, kw_only=True):
    """The batch that a correction was made for. While the correction serves, batches are tested against it.

    `holdout` is the checksum of the holdout at that time. `segments` have corrections of their own.
    """

    moments: Moments
    batch_id: str
    batch_time: datetime | None = None
    holdout: str | None = None
    basis: Basis = "scores"
    segments: "dict[str, SegmentReference]" = {}

    def reordered(self, order: list[int]) -> "ReferenceBatch":
        segments = {
            key: SegmentReference(itemgetter(*order)(each.source), each.batch and each.batch.reordered(order))
            for key, each in self.segments.items()
        }
        return structs.replace(self, moments=self.moments.reordered(order), segments=segments)


class SegmentReference(Struct, frozen=True):
    """A segment's source mix and own reference. It has none if it only kept its weights as others moved."""

    source: Numbers
    batch: ReferenceBatch | None = msgspec.field(name="anchor")


class Correction(Struct, frozen=True, kw_only=True):
    """A transform of the base's scores, and the batch that it was made for."""

    transform: Transform
    reference: ReferenceBatch = msgspec.field(name="anchor")


class Renewal(Struct, frozen=True, kw_only=True):
    """A model that was trained afresh. It may have seen the labels of batches up to the place `until`.

    `rows` is how many labelled rows were remembered then. `uri` is where it waits for later ones.
    """

    until: Place
    rows: int
    uri: str | None = None


class State(StrEnum):
    """Where a candidate stands once it is built. The gate's lifecycle says what may follow what.

    A winner is the `challenger`, or `unconfirmed` while it waits for labels, and then `promoted` and in time
    `replaced`. A person may have `declined` it or `rolled_back` to an earlier version. It is `withdrawn` if
    its mix passes, labels show harm or a newer one takes its place. One that did not win is `lost`.
    """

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


WAITING = (State.CHALLENGER, State.UNCONFIRMED, State.PROMOTING)
REFUSED = (State.DECLINED, State.ROLLED_BACK)


@dataclass(frozen=True, eq=False, kw_only=True)
class Hold:
    """An earlier candidate that waits, lost or was refused, and so is not built again for the same mix.

    `address` is its version. Its `transform` names only the segments that it would change.
    """

    id: str
    address: str
    name: Reason
    state: State
    transform: Transform
    basis: Basis
    batch_id: str
    batch_time: datetime | None


@dataclass(frozen=True, kw_only=True)
class History:
    """What came before a batch. Batches are oldest first, and figures follow today's order of classes.

    Attributes
    ----------
    serving
        The correction that serves, or None for the base.
    before_move, since_move
        The earlier batches, divided where the alias last moved.
    labelled, delay
        The earlier batches whose labels have come, and how many batches ago the last was.
    barrier
        What keeps this batch from changing the model, whatever it shows.
    """

    serving: Correction | None = None
    before_move: tuple[BatchRecord, ...] = ()
    since_move: tuple[BatchRecord, ...] = ()
    holds: tuple[Hold, ...] = ()
    labelled: tuple[Labelled, ...] = ()
    delay: int = 1
    barrier: Obstacle | None = None

    @property
    def batches(self) -> tuple[BatchRecord, ...]:
        return self.before_move + self.since_move

    @property
    def serving_basis(self) -> Basis | None:
        return self.serving.reference.basis if self.serving else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Case:
    """Rows that get one correction between them: a whole batch, or some of its segments.

    `has_moved` is given for a segment, since all segments are tested together, within one budget.
    """

    holdout: Holdout
    summary: BatchSummary
    policy: Policy
    history: History
    batch_id: str
    batch_time: datetime | None
    has_moved: bool | None = None

    @property
    def base(self) -> Transform:
        return identity(len(self.holdout.classes))

    @property
    def serving(self) -> Transform:
        return self.history.serving.transform if self.history.serving else self.base

    def sized(self, trial: Trial) -> Trial:
        """Return the trial with the capacity and the amounts of a batch like this one."""
        holdout, mix, totals = self.holdout, trial.prevalence, self.summary.costs
        grown = {
            name: growth(totals[name], costs, holdout.row_weights(mix))
            for name, costs in holdout.predictions.columns.items()
            if mix is not None and name in totals
        }
        return structs.replace(trial, capacity=self.policy.capacity_of(self.summary.rows), growth=grown)
