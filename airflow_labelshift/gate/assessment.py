"""The gate's answer for one batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from airflow_labelshift.gate.columns import ColumnChange
from airflow_labelshift.gate.events import Basis, BatchRecord, Numbers, Renewal
from airflow_labelshift.gate.forecast import ExpectedPerformance
from airflow_labelshift.gate.memory import Anchor, Hold, Memory
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.blend import BestEstimate
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.detect import ShiftTest
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.fit import MixtureFit
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.rival import Downside
from airflow_labelshift.stats.segments.mixes import SegmentResult, Split
from airflow_labelshift.stats.summary import Moments


@dataclass(frozen=True, eq=False, kw_only=True)
class Assessment:
    """What one batch shows and what to do about it. A figure that cannot be computed is None.

    Attributes
    ----------
    reason, grounds
        One or two sentences with the figures, and what to do next; and the same as a code with figures.
    basis
        Whether the action rests on "scores" or on "labels".
    best_estimate, assumption
        The mix from all that is known, which without labels is `estimate`; and a sentence on how far
        label shift has proved right on the labelled batches.
    estimate
        The batch's class mix if it is label shift.
        Its intervals are `widening` times as wide as sampling alone makes them.
    test
        This batch alone against the reference: the holdout, or the anchor of the serving correction.
    evidence
        That the scores have moved, over the whole schedule. It raises the alarm at `1 / alpha`.
    fit
        How well a mix of the holdout's classes explains the batch's scores.
    misfit
        Where none does: how far the probabilities are from the best mix's, as a share of the log-loss.
    columns
        The model's inputs that changed beyond what the mix explains, or None if they were not counted.
    downside
        What a label-free correction would cost if the population moved and not the mix.
    gain
        What a correction is expected to save, where the mix has moved.
    serving
        The serving model's expected accuracy, precision, recall and loss on the batch. While labels
        contradict label shift, they are those of the latest labelled rows, as `estimated_from` says.
    anchor, correction_weights
        What a correction would be tuned to, and the weights on the base's odds that give it. They follow
        `estimate`, except that a class estimated near 0 keeps a small share.
    returns_to_base
        The mix is the source's again, so the candidate is the base itself and `anchor` is None.
    lapsed, refuted, confirms
        The waiting or lost corrections whose mix has passed, those that labels show to be harmful, and the
        one that they bear out, which is then the candidate.
    segments, split
        Each segment's result, and how much of the batch's move comes from their shares.
    segment_weights
        The segments that get weights of their own in the correction, in place of `correction_weights`.
    renewal, trial
        The candidate is to be trained afresh; and the labelled batches on which it is judged.
    """

    batch_id: str
    batch_time: datetime | None
    verdict: Verdict
    action: Action
    reason: str = field(init=False)
    estimate: ShiftEstimate | None = None
    best_estimate: ShiftEstimate | BestEstimate | None = None
    basis: Basis = "scores"
    assumption: Reason | None = None
    test: ShiftTest | None = None
    evidence: float | None = None
    gain: Gain | None = None
    serving: ExpectedPerformance | None = None
    widening: float = 1.0
    misfit: float | None = None
    columns: tuple[ColumnChange, ...] | None = None
    downside: Downside | None = None
    returns_to_base: bool = False
    correction_weights: Floats | None = None
    segments: Mapping[Label, SegmentResult] = field(default_factory=dict)
    split: Split | None = None
    segment_weights: Mapping[Label, Numbers] = field(init=False)
    changed_segments: dict[str, Numbers] = field(default_factory=dict, repr=False)
    rest_record: BatchRecord | None = field(default=None, repr=False)
    segment_records: tuple[BatchRecord, ...] = field(default=(), repr=False)
    fit: MixtureFit | None = field(default=None, repr=False)
    anchor: Anchor | None = field(default=None, repr=False)
    lapsed: tuple[Hold, ...] = field(default=(), repr=False)
    refuted: tuple[Hold, ...] = field(default=(), repr=False)
    confirms: Hold | None = field(default=None, repr=False)
    renewal: Renewal | None = field(default=None, repr=False)
    trial: Mapping[str, float] = field(default_factory=dict, repr=False)
    estimated_from: Basis = field(default="scores", repr=False)
    tells_the_mix: bool = field(default=False, repr=False)
    finding: str | None = field(default=None, repr=False)
    rival_margin: float = field(default=0.0, repr=False)
    decay_told: bool = field(default=False, repr=False)
    is_anchored: bool = field(default=False, repr=False)
    grounds: Reason = field(repr=False)
    classes: tuple[Label, ...] = field(repr=False)
    moments: Moments = field(repr=False)
    policy: Policy = field(repr=False)
    memory: Memory = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "reason", " ".join(map(str, filter(None, (self.grounds, self.assumption)))))
        object.__setattr__(self, "best_estimate", self.best_estimate or self.estimate)
        names, own = (
            {str(name): name for name in self.segments},
            self.anchor.own_weights if self.anchor else {},
        )
        object.__setattr__(self, "segment_weights", {names.get(key, key): each for key, each in own.items()})

    @property
    def rows(self) -> int:
        return self.moments.rows

    @property
    def record(self) -> BatchRecord:
        """What later assessments need of this one."""
        moments, estimate = self.moments, self.estimate
        return BatchRecord(
            batch_id=self.batch_id,
            batch_time=self.batch_time,
            verdict=self.verdict,
            action=self.action,
            rows=int(moments.rows),
            effective_rows=float(moments.effective_rows) if self.tells_the_mix else 0.0,
            has_scores=moments.has_scores,
            mean=tuple(moments.mean.tolist()),
            variance=tuple(moments.covariance.diagonal().tolist()),
            prevalence=tuple(estimate.prevalence.tolist()) if estimate else None,
            low=tuple(estimate.prevalence_low.tolist()) if estimate else None,
            high=tuple(estimate.prevalence_high.tolist()) if estimate else None,
            basis=self.basis,
            decay_told=self.decay_told,
            fits=self.misfit is None,
            finding=self.finding,
            rival_margin=self.rival_margin,
            rest=self.rest_record,
            segments=self.segment_records,
        )
