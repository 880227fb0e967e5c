"""From a diagnosis and its proposals to the one decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import REFUSED, Basis, BatchRecord, Case, History, Hold, State
from airflow_labelshift.decision.diagnosis import Diagnosis, correction_for, diagnose
from airflow_labelshift.decision.guards import covers, objection_to, obstacle_to, present_move
from airflow_labelshift.decision.judge import Comparison
from airflow_labelshift.decision.labels import MIN_LABELS, resembles
from airflow_labelshift.decision.proposers import (
    PROPOSERS,
    Candidate,
    Proposal,
    for_the_estimate,
    keeps_its_turn,
)
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.decision.source import is_source_seen
from airflow_labelshift.policy import Action, Verdict
from airflow_labelshift.stats.blend import BestEstimate
from airflow_labelshift.stats.covariate import Downside
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.summary import Moments

# Of the log-loss that label shift would leave: up to the first a lack of fit is harmless, and past the second
# the model has decayed.
_HARMLESS, DECAYED = 0.25, 0.5
# A lack of fit is the same one while the mean scores stay within this many standard deviations of a row's.
_SAME_LACK_OF_FIT = 0.5
# A fault is new if so many batches before it all fitted.
_BATCHES_BEFORE_A_FAULT = 4
# With no more than this share of the remembered batches fitting, a lack of fit is the usual state.
_SELDOM = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class Decision:
    """What to do and why.

    Attributes
    ----------
    verdict, basis
        What the scores show, and whether the action rests on them or on labels.
    cause, obstacle
        The grounds of the candidate, or why there is none; and what stands in its way.
    candidate, comparison
        The model that is asked for, or else the one that would be made; and how it compares with what serves.
    diagnosis, gain, segment
        Of the rows that the cause is about, which may be one segment's.
    """

    verdict: Verdict
    action: Action
    cause: causes.Cause
    diagnosis: Diagnosis
    basis: Basis = "scores"
    obstacle: causes.Obstacle | None = None
    candidate: Candidate | None = None
    comparison: Comparison | None = None
    gain: Gain | None = None
    segment: str | None = None

    @property
    def downside(self) -> Downside | None:
        """What a label-free correction that was found worth making would cost under covariate shift."""
        candidate, cause = self.candidate, self.cause
        is_label_free = candidate and candidate.basis == "scores" and not candidate.is_base and self.gain
        has_moved = self.diagnosis.finding is None and not isinstance(cause, causes.NotWorthIt)
        return self.diagnosis.downside if is_label_free and has_moved else None


@dataclass(frozen=True, eq=False)
class Result:
    """The `decision` for one case, and the one that its scores alone would have given.

    `lapsed` are the holds whose mix has passed, and `refuted` those that labels show to be harmful.
    """

    decision: Decision
    by_scores: Decision
    lapsed: Sequence[Hold] = ()
    refuted: Sequence[Hold] = ()

    @property
    def diagnosis(self) -> Diagnosis:
        return self.by_scores.diagnosis

    @cached_property
    def best_estimate(self) -> ShiftEstimate | BestEstimate | None:
        """A label shift that the gate believes is taken at its word, until labels come for it."""
        diagnosis, labels, cause = self.diagnosis, self.diagnosis.labels, self.by_scores.cause
        if not labels.batches and diagnosis.estimate and diagnosis.lack_of_fit is not None:
            return labels.without_label_shift(diagnosis.estimate)
        if not labels.batches:
            return diagnosis.estimate
        is_believed = isinstance(cause, causes.Grounds) or not labels.current.batches
        is_sound = diagnosis.lack_of_fit is None and self.decision.verdict not in (
            Verdict.OTHER_SHIFT,
            Verdict.INCONCLUSIVE,
        )
        return labels.best_estimate(diagnosis.estimate, follows_scores=is_believed and is_sound)

    def record(self, moments: Moments | None = None, estimate: ShiftEstimate | None = None) -> BatchRecord:
        """Return what later decisions need of this one. By default its figures are those of the diagnosis."""
        decision, diagnosis, cause = self.decision, self.diagnosis, self.by_scores.cause
        moments, estimate = (
            (moments, estimate) if moments else (diagnosis.summary.moments, diagnosis.estimate)
        )
        stop = decision.obstacle or decision.cause
        is_told_once = stop.calls.startswith("once") and decision.segment is None
        return BatchRecord(
            batch_id=diagnosis.case.batch_id,
            batch_time=diagnosis.case.batch_time,
            verdict=decision.verdict,
            action=decision.action,
            rows=int(moments.rows),
            effective_rows=float(moments.effective_rows) if diagnosis.tells_the_mix else 0.0,
            has_scores=moments.has_scores,
            mean=tuple(moments.mean.tolist()),
            variance=tuple(moments.covariance.diagonal().tolist()),
            prevalence=tuple(estimate.prevalence.tolist()) if estimate else None,
            low=tuple(estimate.prevalence_low.tolist()) if estimate else None,
            high=tuple(estimate.prevalence_high.tolist()) if estimate else None,
            basis=decision.basis,
            decay_told=isinstance(decision.cause, causes.Decayed) or was_decay_told(diagnosis),
            fits=diagnosis.lack_of_fit is None,
            finding=stop.code if is_told_once else None if self.by_scores.obstacle else cause.code,
            is_source_seen=is_source_seen(diagnosis.case),
            fit_margin=cause.lead - cause.least if isinstance(cause, causes.CovariateShift) else 0.0,
        )


def decide(case: Case) -> Result:
    """Diagnose the case, judge every candidate against the serving model, and choose."""
    diagnosis = diagnose(case)
    proposals = [each for propose in PROPOSERS for each in propose(diagnosis)]
    waiting = [each for each in proposals if each.candidate.confirms]
    by_scores = _by_scores(diagnosis, [each for each in proposals if each.candidate.basis == "scores"])
    has_labels = _can_labels_speak(by_scores)

    harmful = {each.candidate.confirms for each in waiting if each.comparison.gain.high < 0}
    refuted = [hold for hold in case.history.holds if hold.address in harmful and hold.state not in REFUSED]
    lapsed = [hold for hold in case.history.holds if hold not in refuted and _has_lapsed(hold, by_scores)]
    awaited = {
        hold.address for hold in case.history.holds if hold.state == State.UNCONFIRMED and hold not in lapsed
    }

    winners = [
        each for each in proposals if has_labels and each.candidate.basis == "labels" and each.comparison.wins
    ]
    confirmed = [each for each in winners if each.candidate.confirms in awaited]
    by_labels = _first(confirmed or [each for each in winners if each not in waiting], by_scores.verdict)
    # The scores have seen today's batch and the labels have not, so a label-free winner goes first.
    if by_scores.action == Action.RETRAIN and not confirmed:
        decision = by_scores
    elif by_labels and by_labels.action == Action.RETRAIN:
        decision = by_labels
    else:
        standing = by_scores if isinstance(by_scores.cause, causes.OtherShift) else by_labels or by_scores
        decision = (_reviewed(standing) if has_labels else None) or standing
    return Result(decision, by_scores, lapsed, refuted)


def action_for(cause: causes.Cause, history: History) -> Action:
    """Return whether a cause that asks for no candidate calls a person."""
    if cause.calls == "never":
        return Action.KEEP
    earlier = {"once": history.batches, "once a move": present_move(history.since_move), "always": ()}[
        cause.calls
    ]
    is_told = Rule.TOLD_ONCE.is_on and any(each.finding == cause.code for each in earlier)
    return Action.KEEP if is_told else Action.INVESTIGATE


def was_decay_told(diagnosis: Diagnosis) -> bool:
    """Decay is told again only after the loss has come most of the way back."""
    if not diagnosis.labels.batches or not any(
        each.decay_told for each in diagnosis.case.history.batches[-1:]
    ):
        return False
    left = diagnosis.labels.excess_loss()
    return left.value > _HARMLESS * left.candidate_loss


def _by_scores(diagnosis: Diagnosis, proposals: Sequence[Proposal]) -> Decision:
    chosen = _first([each for each in proposals if each.comparison.wins])
    if chosen and (diagnosis.finding is None or chosen.action == Action.RETRAIN):
        return chosen
    cause = diagnosis.finding or causes.NotWorthIt()
    return Decision(
        verdict=cause.verdict,
        action=action_for(cause, diagnosis.case.history),
        cause=cause,
        diagnosis=diagnosis,
        candidate=for_the_estimate(diagnosis) if diagnosis.finding else proposals[0].candidate,
        comparison=None if diagnosis.finding else proposals[0].comparison,
        gain=None if diagnosis.finding else proposals[0].comparison.gain,
    )


def _first(winners: Sequence[Proposal], verdict: Verdict | None = None) -> Decision | None:
    """Decide on the first winner to which no guard objects, or else on the first."""
    if not winners:
        return None
    objections = [(each, objection_to(each)) for each in winners]
    proposal, objection = min(objections, key=lambda pair: pair[1] is not None)
    # Nobody is called to settle a correction that could not be made anyway.
    obstacle, history = obstacle_to(proposal), proposal.diagnosis.case.history
    stop = obstacle or objection
    return Decision(
        verdict=verdict or (objection or proposal.grounds).verdict,
        action=action_for(stop, history) if stop else Action.RETRAIN,
        cause=objection or proposal.grounds,
        diagnosis=proposal.diagnosis,
        basis="labels" if isinstance(objection, causes.Overruled) else proposal.candidate.basis,
        obstacle=obstacle,
        candidate=proposal.candidate,
        comparison=proposal.comparison,
        gain=proposal.comparison.gain,
    )


def _can_labels_speak(by_scores: Decision) -> bool:
    """Not for a batch of a few rows, nor for a fault that has just begun, of which no label can know."""
    case = by_scores.diagnosis.case
    has_fitted = not any(each.fits_poorly for each in case.history.batches[-_BATCHES_BEFORE_A_FAULT:])
    is_new_fault = by_scores.verdict == Verdict.OTHER_SHIFT and has_fitted and Rule.NEW_FAULT.is_on
    return case.summary.rows >= case.policy.min_rows and not is_new_fault


def _has_lapsed(hold: Hold, by_scores: Decision) -> bool:
    """A person's decision never lapses. Any other hold does once its mix has passed, by its own basis."""
    diagnosis, labels = by_scores.diagnosis, by_scores.diagnosis.labels.current
    if hold.state in REFUSED or isinstance(diagnosis.case.history.barrier, causes.Owned):
        return False
    if hold.basis == "labels":
        can_tell = bool(labels.batches) and _can_labels_speak(by_scores)
        return can_tell and not (keeps_its_turn(hold, labels) or covers(hold, diagnosis, labels.learnt, None))
    if not diagnosis.estimate or not diagnosis.tells_the_mix or by_scores.verdict == Verdict.OTHER_SHIFT:
        return False
    return not covers(hold, diagnosis, *correction_for(diagnosis.estimate, diagnosis.case))


def _reviewed(decision: Decision) -> Decision | None:
    """Labels end a call that they show to be needless, and make one when no weights can mend the model."""
    diagnosis = decision.diagnosis
    if not diagnosis.labels.current.batches or not (cause := _decay(diagnosis) or _needless_call(decision)):
        return None
    return Decision(
        verdict=decision.verdict,
        action=action_for(cause, diagnosis.case.history),
        cause=cause,
        diagnosis=diagnosis,
        basis="labels",
        candidate=decision.candidate,
        comparison=decision.comparison,
        gain=decision.gain,
    )


def _decay(diagnosis: Diagnosis) -> causes.Cause | None:
    labels = diagnosis.labels.current
    if labels.size < MIN_LABELS or not Rule.DECAY.is_on or was_decay_told(diagnosis):
        return None
    left = labels.excess_loss()
    return (
        causes.Decayed(left.serving_loss, left.candidate_loss)
        if left.low > DECAYED * left.candidate_loss
        else None
    )


def _needless_call(decision: Decision) -> causes.Cause | None:
    case, labels = decision.diagnosis.case, decision.diagnosis.labels.current
    if decision.obstacle or isinstance(decision.cause, causes.UnseenSource):
        return None
    is_weak = isinstance(decision.cause, causes.Weakness) and not isinstance(
        decision.cause, causes.NewlyPredicted
    )
    if is_weak and Rule.WEAK_MODEL.is_on:
        return causes.LabelsOnly()
    if decision.action != Action.INVESTIGATE:
        return None
    now, excess = case.summary.moments, labels.excess_loss(case.serving)
    is_same = resembles(
        labels.batches[-1].record.mean, now.mean, now.covariance.diagonal(), within=_SAME_LACK_OF_FIT
    )
    was_odd = any(
        each.record.fits_poorly or each.record.verdict == Verdict.INCONCLUSIVE for each in labels.batches[-2:]
    )
    if not is_same or not was_odd:
        return None
    if excess.high <= _HARMLESS * excess.candidate_loss and Rule.HARMLESS.is_on:
        return causes.Harmless(excess.serving_loss, excess.candidate_loss)
    return causes.Standing(excess.serving_loss, excess.candidate_loss) if _is_standing(decision) else None


def _is_standing(decision: Decision) -> bool:
    """Tell whether a lack of fit is this stream's usual state, and a person has heard enough of it.

    A fault that began under the gate's eyes can be mended, and a model that is no better than a constant
    answer must be replaced, so those go on calling.
    """
    diagnosis, labels = decision.diagnosis, decision.diagnosis.labels.current
    batches = diagnosis.case.history.batches
    calls = sum(each.action == Action.INVESTIGATE and each.fits_poorly for each in batches)
    is_told = calls >= _BATCHES_BEFORE_A_FAULT or len(batches) >= diagnosis.case.policy.remembered
    if not Rule.STANDING.is_on or not isinstance(decision.cause, causes.OtherShift) or not is_told:
        return False
    now, usual = diagnosis.case.summary.moments, np.median([each.mean for each in batches], axis=0)
    is_usual = resembles(usual.tolist(), now.mean, now.covariance.diagonal(), within=_SAME_LACK_OF_FIT)
    is_usual = is_usual and sum(not each.fits_poorly for each in batches) <= _SELDOM * len(batches)
    return is_usual and not diagnosis.columns and labels.has_skill
