"""The candidates for a batch. To try another kind of correction, add a function to `PROPOSERS`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import Basis, Case, Hold, ReferenceBatch, Renewal, State
from airflow_labelshift.decision.diagnosis import Diagnosis, correction_for, serving_mix
from airflow_labelshift.decision.judge import (
    NOT_SURELY_WORSE,
    Comparison,
    EvalSet,
    Margin,
    Trial,
    forecast,
    on_holdout,
)
from airflow_labelshift.decision.labels import MIN_LABELS, LabelHistory
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.decision.source import is_source_in_doubt
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.delays import silent_class
from airflow_labelshift.stats.gain import ONE_SIDED_95
from airflow_labelshift.stats.persistence import FAST

# A correction outlasts this many broken batches, the time that a person needs to mend a fault.
_PATIENCE = 4
# Labels come with every batch, so a move of the alias must be worth this many times `min_gain`.
_MOVE_MARGIN = 2
# While none of the last few audits contradicts label shift, the scores know more than a few labels do, and
# those must show a gain of this many standard errors.
_RECENT_AUDITS, _SURE_ERRORS = 5, 4
# What a batch counts for against the next in the longer of two trials, which spans all that are kept.
_LONG = 0.95
# With less than half a batch's outcomes, a confirmation rests more on the delay curves than on labels.
_LEAST_SEEN = 0.5


class Candidate(Struct, frozen=True, kw_only=True):
    """A model that is proposed to serve, and the `trial` that it must win against the one that does.

    Attributes
    ----------
    transform, reference
        What it does to the base's scores, and the batch that a new correction is made for.
    changed_segments
        The segments whose own corrections it changes.
    confirms
        Its version, if it has been built already and waits for labels.
    renewal, training, skipped
        In place of a transform: a model that is trained afresh, on the labelled batches with these keys and
        without those that are no fair sample.
    """

    basis: Basis
    trial: Trial
    transform: Transform | None = None
    reference: ReferenceBatch | None = None
    changed_segments: tuple[str, ...] = ()
    confirms: str | None = None
    renewal: Renewal | None = None
    training: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    @property
    def is_base(self) -> bool:
        return self.transform is not None and self.transform.is_identity and self.reference is None


@dataclass(frozen=True, eq=False)
class Proposal:
    """A candidate, the `grounds` on which it is proposed, and how it compares with the serving model."""

    diagnosis: Diagnosis
    candidate: Candidate
    grounds: causes.Grounds
    comparison: Comparison


def rows_of(diagnosis: Diagnosis, trial: Trial) -> EvalSet:
    return diagnosis.labels.evidence(trial) if trial.batches else on_holdout(diagnosis.case.holdout, trial)


def compare_with(diagnosis: Diagnosis, transform: Transform, trial: Trial, over: Transform) -> Comparison:
    """Return how `transform` does against `over` on the rows that the `trial` names."""
    return forecast(transform, over, rows_of(diagnosis, trial), diagnosis.case.policy)


def candidate_of(diagnosis: Diagnosis, transform: Transform, trial: Trial, basis: Basis) -> Candidate:
    """Return a new correction, made for the diagnosed batch."""
    case = diagnosis.case
    reference = ReferenceBatch(
        moments=diagnosis.summary.moments,
        batch_id=case.batch_id,
        batch_time=case.batch_time,
        holdout=diagnosis.holdout.checksum,
        basis=basis,
    )
    return Candidate(basis=basis, trial=trial, transform=transform, reference=reference)


def for_the_estimate(diagnosis: Diagnosis) -> Candidate | None:
    """Return the correction for the label-free estimate, whether or not one is due."""
    if diagnosis.estimate is None:
        return None
    return candidate_of(diagnosis, *correction_for(diagnosis.estimate, diagnosis.case), "scores")


def _judged(diagnosis: Diagnosis, candidate: Candidate, grounds: causes.Grounds) -> Proposal:
    assert candidate.transform is not None
    comparison = compare_with(diagnosis, candidate.transform, candidate.trial, diagnosis.case.serving)
    return Proposal(diagnosis, candidate, grounds, comparison)


def _from_scores(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """Weights for the estimate, if the mix has moved and the base would not do as well."""
    case = diagnosis.case
    if diagnosis.finding is None and diagnosis.estimate:
        weights, trial = correction_for(diagnosis.estimate, case)
        if not case.history.serving or _beats_the_base(case, weights, trial):
            yield _judged(diagnosis, candidate_of(diagnosis, weights, trial, "scores"), causes.MixMoved())


def _beats_the_base(case: Case, weights: Transform, trial: Trial) -> bool:
    """By today's holdout alone, which gave the weights. The first one may have shown a wrong offset."""
    first = case.holdout
    is_own = first.first_offset is None or first.is_of_renewal
    holdout = first if is_own else first.derived("own offset", lambda: replace(first, first_offset=None))
    return forecast(weights, case.base, on_holdout(holdout, trial), case.policy).wins


def _waiting(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """A challenger, on the labels of its own batch and of those after it, to which it was not fitted."""
    for hold in diagnosis.case.history.holds:
        labels = diagnosis.labels.since(hold.batch_id, hold.batch_time)
        is_waiting = hold.state == State.UNCONFIRMED or (hold.state, hold.basis) == (
            State.CHALLENGER,
            "scores",
        )
        if is_waiting and labels.size >= MIN_LABELS and not _are_too_young(labels):
            trial = labels.trial(Margin(diagnosis.case.policy.min_gain), _LONG)
            candidate = Candidate(
                basis="labels", trial=trial, transform=hold.transform, confirms=hold.address
            )
            yield _judged(diagnosis, candidate, causes.BorneOut(hold.name))


def _are_too_young(labels: LabelHistory) -> bool:
    return 0 < sum(each.known for each in labels.batches) < _LEAST_SEEN and Rule.SEEN_OUTCOMES.is_on


def _from_labels(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """The weights that the labelled batches forecast for the next one."""
    labels = diagnosis.labels.current
    if labels.batches:
        waiting = [each.transform for each in diagnosis.case.history.holds if keeps_its_turn(each, labels)]
        yield from learnt_from(diagnosis, labels, waiting[-1] if waiting else labels.learnt)


def keeps_its_turn(hold: Hold, labels: LabelHistory) -> bool:
    """Tell whether weights that wait for confirmation should stand against newly learnt ones.

    Each run learns slightly other weights. If those took its place, slow labels would never confirm any.
    Nor may labels that are too young to confirm a challenger replace it.
    """
    if hold.state != State.UNCONFIRMED or hold.transform.by_segment:
        return False
    is_favoured = hold.basis == "labels" and Rule.KEEPS_ITS_TURN.is_on and labels.favours(hold.transform)
    return is_favoured or _are_too_young(labels.since(hold.batch_id, hold.batch_time))


def learnt_from(diagnosis: Diagnosis, labels: LabelHistory, transform: Transform) -> Iterator[Proposal]:
    """Propose a transform that was fitted to `labels`, if it is expected to be worth a move of the alias."""
    case, is_base = diagnosis.case, transform.is_identity
    least = case.policy.min_gain * (_MOVE_MARGIN if Rule.WORTH_A_MOVE.is_on else 1)
    if not Margin(least).is_met_by(labels.expected_gain(transform, case.serving)):
        return
    has_failed = any(batch.outcome.contradicts for batch in labels.batches[-_RECENT_AUDITS:])
    errors = _SURE_ERRORS if Rule.BEYOND_LUCK.is_on and not has_failed else ONE_SIDED_95 * is_base
    proposals = []
    for rate in (FAST, _LONG) if Rule.TWO_TRIALS.is_on else (FAST,):
        trial = labels.trial(Margin(standard_errors=errors), rate)
        if is_base:
            proposals.append(_back_to_base(diagnosis, trial, "labels", causes.Harmful(len(trial.batches))))
        else:
            candidate = candidate_of(diagnosis, transform, trial, "labels")
            proposals.append(_judged(diagnosis, candidate, causes.Learnt(len(trial.batches))))
    yield max(proposals, key=lambda each: each.comparison.gain.value)


def _base(diagnosis: Diagnosis) -> Iterator[Proposal]:
    """The base, on all the evidence. It is known to be sound, so any sure gain brings it back.

    Where nothing vouches for the correction, the base need only be not surely worse. That is so if the
    holdout may have been rebalanced, held labels dispute the move, a fault lasts, or the labels that taught
    the correction no longer count.
    """
    case, serving = diagnosis.case, diagnosis.case.history.serving
    if serving is None:
        return
    if diagnosis.finding is None:
        yield _back_to_base(diagnosis, at_todays_mix(diagnosis, Margin()), "scores", causes.MixReturned())
    at_source = _at_source_mix(diagnosis, NOT_SURELY_WORSE)
    if diagnosis.tells_the_mix and _harms_if_rebalanced(diagnosis):
        yield _back_to_base(diagnosis, at_source, "scores", causes.SourceInDoubt())
    if case.history.serving_basis == "scores" and diagnosis.labels.is_disputed:
        yield _back_to_base(diagnosis, at_source, "labels", causes.Disputed())
    since = diagnosis.labels.current.since(serving.reference.batch_id, serving.reference.batch_time)
    if since.size >= MIN_LABELS and Rule.HARM_SINCE_SERVING.is_on:
        trial = since.trial(Margin(case.policy.min_gain), _LONG)
        yield _back_to_base(diagnosis, trial, "labels", causes.Harmful(len(trial.batches)))
    # Where nothing vouches for the correction any more, it is for the correction to show that it is better.
    unvouched = at_todays_mix(diagnosis, NOT_SURELY_WORSE)
    is_lasting_fault = sum(each.is_broken for each in case.history.since_move[-_PATIENCE:]) == _PATIENCE
    is_fault = isinstance(diagnosis.finding, causes.OtherShift) and (
        is_lasting_fault or not Rule.PATIENCE.is_on
    )
    if is_fault and not labels_know_better(diagnosis) and Rule.GIVING_UP.is_on:
        yield _back_to_base(diagnosis, unvouched, "scores", causes.GivenUp(_PATIENCE + 1))
    has_no_labels = case.history.labelled and not diagnosis.labels.relevant.batches
    is_groundless = serving.reference.basis == "labels" and has_no_labels and not _awaits_labels(diagnosis)
    if is_groundless and Rule.GROUNDLESS.is_on:
        yield _back_to_base(diagnosis, unvouched, "labels", causes.Groundless())


def _harms_if_rebalanced(diagnosis: Diagnosis) -> bool:
    """Tell whether the base beats what serves at today's mix, should the holdout have been rebalanced."""
    case, trial = diagnosis.case, at_todays_mix(diagnosis, Margin(diagnosis.case.policy.min_gain))
    if case.history.serving_basis != "scores" or not is_source_in_doubt(case, trial.prevalence):
        return False
    rows = replace(on_holdout(case.holdout, trial), keeps_offset=True)
    return forecast(case.base, case.serving, rows, case.policy).wins


def _awaits_labels(diagnosis: Diagnosis) -> bool:
    """Tell whether the serving correction may stay while all labels are held back.

    It may while they trickle in, unless it favours a class that has turned out to stand for silence. Labels
    that never changed are held only because they are in doubt, and then so is what they taught.
    """
    case, labelled = diagnosis.case, diagnosis.case.history.labelled
    if diagnosis.labels.batches or all(each.outcome != AuditOutcome.PENDING for each in labelled):
        return False
    arrivals = [each.arrivals for each in labelled if each.arrivals]
    if (silent := silent_class(arrivals)) is None:
        return any(each.has_changed for each in arrivals)
    return bool(serving_mix(case)[silent] <= case.holdout.source_prevalence[silent])


def _back_to_base(diagnosis: Diagnosis, trial: Trial, basis: Basis, grounds: causes.Grounds) -> Proposal:
    return _judged(diagnosis, Candidate(basis=basis, trial=trial, transform=diagnosis.case.base), grounds)


def at_todays_mix(diagnosis: Diagnosis, margin: Margin) -> Trial:
    """Return a trial on the holdout at the estimate, or at the source mix where the estimate says nothing."""
    case, estimate = diagnosis.case, diagnosis.estimate
    if estimate is None or not diagnosis.tells_the_mix:
        return _at_source_mix(diagnosis, margin)
    return case.sized(Trial(margin=margin, prevalence=estimate.prevalence, covariance=estimate.covariance))


def _at_source_mix(diagnosis: Diagnosis, margin: Margin) -> Trial:
    return diagnosis.case.sized(
        Trial(margin=margin, prevalence=np.array(diagnosis.holdout.source_prevalence))
    )


def labels_know_better(diagnosis: Diagnosis) -> bool:
    """Tell whether labels taught the serving correction, or have come for a batch that fitted poorly."""
    history = diagnosis.case.history
    is_labelled = any(batch.rows and batch.record.fits_poorly for batch in history.labelled[-1:])
    return Rule.LEFT_TO_LABELS.is_on and (history.serving_basis == "labels" or is_labelled)


# Of several winners on one basis, the first is chosen.
PROPOSERS: tuple[Callable[[Diagnosis], Iterator[Proposal]], ...] = (
    _waiting,
    _from_scores,
    _from_labels,
    _base,
)
