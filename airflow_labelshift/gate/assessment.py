"""The gate's answer for one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, reduce

import numpy as np
from msgspec import structs

from airflow_labelshift.decision.case import Basis, BatchRecord, Case, Hold, Numbers, Renewal
from airflow_labelshift.decision.choice import Decision, Result
from airflow_labelshift.decision.columns import ColumnChange
from airflow_labelshift.decision.diagnosis import Diagnosis, with_limits
from airflow_labelshift.decision.judge import EvalSet, Margin, Trial, on_holdout, served
from airflow_labelshift.decision.labels import LabelHistory
from airflow_labelshift.decision.outlook import Outlook, outlook
from airflow_labelshift.decision.paper import decide_together
from airflow_labelshift.decision.performance import Performance, performance
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import Renewable, decide_on_renewal
from airflow_labelshift.decision.segments import Segmented, decide_by_segment
from airflow_labelshift.decision.survey import room
from airflow_labelshift.decision.wording import assumption, explain, name_the_moved
from airflow_labelshift.gate.arriving import Arriving, arriving
from airflow_labelshift.gate.memory import Memory
from airflow_labelshift.gate.pending import Feed
from airflow_labelshift.policy import Action, AuditOutcome, Policy, Verdict
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.blend import BestEstimate
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.covariate import Downside
from airflow_labelshift.stats.detect import ShiftTest
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.fit import MixtureFit
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.persistence import FAST
from airflow_labelshift.stats.segments.mixes import SegmentResult, Split


@dataclass(frozen=True, eq=False, kw_only=True)
class Assessment:
    """What one batch shows and what to do about it. A figure that cannot be computed is None.

    Attributes
    ----------
    reason, grounds
        One or two sentences with the figures, and what to do next; and the same as a code with figures.
    basis
        Whether the action rests on "scores" or on "labels".
    estimate
        The batch's class mix if it is label shift.
        Its intervals hold only in that case. They are `widening` times as wide as sampling alone makes them,
        and wider still by the error that labels have shown in earlier estimates.
    best_estimate, assumption
        The mix from all that is known, which without labels is `estimate`; and a sentence on how far
        label shift has proved right on the labelled batches.
    test
        This batch alone against the holdout, or against the batch that the serving correction was made for.
    evidence
        That the scores have moved, over the whole schedule. It raises the alarm at `1 / alpha`.
    fit, misfit
        How well a mix of the holdout's classes explains the batch's scores. Where none does, how far the
        probabilities are from the best mix's, as a share of the log-loss.
    columns
        The model's inputs that changed beyond what the mix explains, or None if they were not counted.
    gain, downside
        What the candidate is expected to save; and what a label-free one would cost under covariate shift.
    serving
        The serving model's expected accuracy, precision, recall and loss on the batch. While labels
        contradict label shift, they are those of the latest labelled rows, as `estimated_from` says.
    correction_weights, segment_weights
        The candidate's factors on the base's odds, and those of the segments that get their own.
    returns_to_base
        Whether the candidate is the base itself.
    segments, split
        Each segment's result, and how much of the batch's move comes from their shares.
    candidate
        The model that the action asks for, or else the correction that the estimate would give.
    lapsed, refuted
        The waiting or lost candidates whose mix has passed, and those that labels show to be harmful.
    """

    batch_id: str
    batch_time: datetime | None
    verdict: Verdict
    action: Action
    reason: str
    basis: Basis
    estimate: ShiftEstimate | None
    best_estimate: ShiftEstimate | BestEstimate | None
    assumption: Reason | None
    test: ShiftTest | None
    evidence: float | None
    misfit: float | None
    widening: float
    columns: tuple[ColumnChange, ...] | None
    gain: Gain | None
    downside: Downside | None
    serving: Performance | None
    correction_weights: Floats | None
    segment_weights: Mapping[Label, Numbers]
    returns_to_base: bool
    segments: Mapping[Label, SegmentResult]
    split: Split | None
    fit: MixtureFit | None = field(repr=False)
    rows: EvalSet | None = field(repr=False)
    grounds: Reason = field(repr=False)
    decision: Decision = field(repr=False)
    diagnosis: Diagnosis = field(repr=False)
    lapsed: Sequence[Hold] = field(repr=False)
    refuted: Sequence[Hold] = field(repr=False)
    record: BatchRecord = field(repr=False)
    case: Case = field(repr=False)
    memory: Memory = field(repr=False)

    @property
    def candidate(self) -> Candidate | None:
        return self.decision.candidate

    @property
    def estimated_from(self) -> Basis:
        return "labels" if self.rows and self.rows.trial.batches else "scores"

    @cached_property
    def outlook(self) -> Outlook | None:
        """The alerts, misses and cost of a batch like this one, from the same rows as `serving`.

        With more than two classes there is one only if the policy has costs or a capacity.
        """
        policy, at = self.policy, self.case.holdout.measurement.positive
        mix = self.best_estimate if self.estimated_from == "labels" else self.estimate
        if not self.rows or not mix or not (len(self.classes) == 2 or policy.costs or policy.capacity):
            return None
        judged = self.candidate.transform if self.candidate and self.decision.comparison else None
        return outlook(self.case, self.rows, (mix.prevalence_low[at], mix.prevalence_high[at]), judged)

    @property
    def arriving(self) -> Arriving | None:
        """The earlier batches whose labels are still coming, and each class's delay. None without either."""
        return arriving(self.memory.feed, self.case.history.labelled)

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.case.holdout.classes

    @property
    def policy(self) -> Policy:
        return self.case.policy


def assess(
    case: Case, memory: Memory, renewable: Renewable | None, attempts: Sequence[Renewal]
) -> Assessment:
    """Decide on a batch, and gather all that is said of it. `attempts` are the earlier renewals."""
    has_segments = case.summary.segments and case.holdout.predictions.segments
    result, parts = decide_by_segment(case) if has_segments else (decide_together(case), None)
    renewal = decide_on_renewal(case, result.decision, renewable, attempts) if renewable else None
    decision, diagnosis = renewal or result.decision, result.diagnosis
    grounds, segments = explain(result.decision), parts.results if parts else {}
    # Shares that were read off scores which no mix explains would mislead.
    if decision.verdict != Verdict.OTHER_SHIFT and (moved := name_the_moved(segments, case.holdout)):
        grounds = because("and_then", first=grounds, second=moved)
    if renewal:
        is_call = result.decision.action == Action.INVESTIGATE
        grounds = because("and_then", first=grounds, second=explain(renewal)) if is_call else explain(renewal)

    fault = None if case.policy.is_paper else memory.feed.fault
    is_told = fault and any(each.labels_told == fault.code for each in case.history.batches[-1:])
    if fault and not is_told and decision.action == Action.KEEP:
        decision = replace(decision, action=Action.INVESTIGATE, cause=fault, basis="labels", obstacle=None)
        decision, is_told = replace(decision, segment=None), True
        grounds = explain(decision)

    estimate, best, rows = diagnosis.estimate, result.best_estimate, _rows_like_the_batch(result, parts)
    if parts and not parts.is_whole:
        labels, estimate = LabelHistory.of(case), parts.estimate
        best = labels.best_estimate(estimate, follows_scores=False) if labels.batches else estimate
    candidate, said = decision.candidate, _on_labels(diagnosis.labels, memory.feed, decision)
    transform, names = candidate.transform if candidate else None, {str(name): name for name in segments}
    weights = estimate.weights if case.policy.is_paper and estimate else transform and transform.weights
    shown = estimate
    if estimate and diagnosis.labels.batches:
        shown = with_limits(
            estimate, case.holdout, estimate.prevalence, *diagnosis.labels.limits_of(estimate)
        )
        shown = replace(shown, weights=estimate.weights)
    record = _record(Result(decision, result.by_scores), parts)
    return Assessment(
        batch_id=case.batch_id,
        batch_time=case.batch_time,
        verdict=decision.verdict,
        action=decision.action,
        reason=f"{grounds} {said}" if said else str(grounds),
        basis=decision.basis,
        estimate=shown,
        best_estimate=shown if best is estimate else best,
        assumption=said,
        test=diagnosis.test,
        evidence=diagnosis.evidence,
        misfit=diagnosis.lack_of_fit,
        widening=diagnosis.widening,
        columns=diagnosis.columns,
        gain=decision.gain,
        downside=decision.downside,
        serving=_serving_figures(case, rows) if rows else None,
        correction_weights=None if weights is None else np.array(weights),
        segment_weights={names.get(key, key): each.weights for key, each in transform.by_segment.items()}
        if transform
        else {},
        returns_to_base=bool(candidate and candidate.is_base),
        segments=segments,
        split=parts.split if parts else None,
        fit=diagnosis.fit,
        rows=rows,
        grounds=grounds,
        decision=decision,
        diagnosis=diagnosis,
        lapsed=result.lapsed,
        refuted=result.refuted,
        record=replace(record, labels_told=fault.code if fault and is_told else None),
        case=case,
        memory=memory,
    )


def _on_labels(labels: LabelHistory, feed: Feed, decision: Decision) -> Reason | None:
    """Return what the labels have shown of label shift, and why any of them do not count."""
    case, fault = labels.case, feed.fault
    if case.policy.is_paper:
        return None
    said = [] if feed.silence else [assumption(labels)]
    if fault and decision.cause != fault:
        said.append(because(fault.code, **structs.asdict(fault)))
    if held := sum(each.outcome == AuditOutcome.PENDING and each.count > 0 for each in case.history.labelled):
        said.append(because("labels_pending", batches=held))
    if feed.delays and feed.delays.outlasts:
        said.append(because("labels_outlast"))
    found = list(filter(None, said))
    return (
        reduce(lambda first, second: because("and_then", first=first, second=second), found)
        if found
        else None
    )


def _record(result: Result, parts: Segmented | None) -> BatchRecord:
    if parts is None:
        return result.record()
    kept = list(parts.apart.items())[: room(len(parts.case.holdout.classes))]
    apart = tuple(replace(each.record(), batch_id=key, batch_time=None) for key, each in kept)
    return replace(
        result.record(parts.case.summary.moments, parts.estimate), rest=parts.rest.record(), segments=apart
    )


def _rows_like_the_batch(result: Result, parts: Segmented | None) -> EvalSet | None:
    """Return the holdout at the estimate or, if labels contradict that, the latest labelled rows."""
    diagnosis, is_divided = result.diagnosis, parts is not None and not parts.is_whole
    labels = (LabelHistory.of(parts.case) if parts and is_divided else diagnosis.labels).relevant
    case = labels.case
    decisive = [each.outcome for each in labels.batches if each.outcome != AuditOutcome.INCONCLUSIVE]
    if decisive and decisive[-1].contradicts:
        return labels.evidence(labels.trial(Margin(), FAST))
    if not diagnosis.estimate or result.by_scores.verdict in (Verdict.OTHER_SHIFT, Verdict.INCONCLUSIVE):
        return None
    present = [each for each in parts.results.values() if each.rows and each.holdout_rows] if parts else []
    apart = tuple(str(each.name) for each in present if each.is_apart)
    trial = case.sized(Trial(margin=Margin(), prevalence=diagnosis.estimate.prevalence, apart=apart))
    return on_holdout(case.holdout, trial, present)


def _serving_figures(case: Case, rows: EvalSet) -> Performance:
    holdout, base = case.holdout, rows.predictions
    predictions = rows.as_acted_on(served(holdout, case.serving, base))
    predictions = predictions if base.scores is not None else replace(predictions, scores=None)
    positive = holdout.measurement.positive if len(holdout.classes) == 2 else None
    return performance(predictions, rows.labels, rows.weights, policy=case.policy, positive=positive)
