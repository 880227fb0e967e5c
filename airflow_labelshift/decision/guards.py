"""Why a candidate that beats the serving model is still not made.

A guard takes a proposal, and returns its objection or None. Guards see only winners, so that a reason can say
what was at stake, and nobody is called about a correction that would gain nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile

import numpy as np

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import REFUSED, BatchRecord, Case, Hold, State
from airflow_labelshift.decision.columns import ColumnChange, name_columns
from airflow_labelshift.decision.diagnosis import Diagnosis, serving_mix
from airflow_labelshift.decision.judge import EvalSet, Margin, Trial, forecast
from airflow_labelshift.decision.proposers import Proposal, compare_with, labels_know_better, rows_of
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.decision.source import is_source_in_doubt
from airflow_labelshift.policy import Verdict
from airflow_labelshift.stats.covariate import lead_over_covariate_shift
from airflow_labelshift.stats.gain import ONE_SIDED_95, Gain, class_means

# The rows that the holdout must be worth once it is reweighted to the new mix (Kish). With fewer, a class is
# so loosely known that any change fits as more of it.
_LEAST_WORTH = 30
# A correction takes the shares within each pool on trust, which it may do for this share of the rows.
_MOST_POOLED = 0.2
# The share of the loss that a correction may be expected to waste under covariate shift.
_TOLERATED_RISK = 0.01
# One move that ended is an accident, and two are a pattern.
_PATTERN = 2
# A chase takes two promotions and its end can take two batches to see, so breaking even is not enough.
_WORTH_THE_CHASE = 3
# A label-free correction must promise this many times what following the scores has cost. Losses go
# with the square, so at 9 the move is three times the estimate's usual error.
_REGRET_MARGIN = 9
# A hold covers a mix where its candidate would leave under this share of the gain, so that jitter cannot get
# round a refusal; but never where it would leave this share of the loss, however far off what serves is.
_SAME_MIX_OF_GAIN, _SAME_MIX_OF_LOSS = 0.25, 0.05
# A correction for twice the true move gains nothing, so changed inputs may be behind less than half of it.
_MOST_OF_A_MOVE = 0.5


def unseen_source(case: Case, transform: Transform, rows: EvalSet) -> causes.Cause | None:
    """Object to a correction that gains if the holdout has the deployed mix, and loses if it does not."""
    holdout, today = case.holdout, None if rows.trial.apart else rows.trial.prevalence
    if transform.is_identity or holdout.offset is None or not is_source_in_doubt(case, today):
        return None
    for other in (case.serving, case.base):
        plain, raw = (
            forecast(transform, other, each, case.policy).gain.value
            for each in (rows, replace(rows, keeps_offset=True))
        )
        if raw < 0 < plain:
            source, calibrated = holdout.source_prevalence, holdout.mix_of(1 / holdout.offset)
            at = holdout.measurement.positive if len(source) == 2 else np.abs(source - calibrated).argmax()
            return causes.UnseenSource(holdout.classes[at], float(source[at]), float(calibrated[at]))
    return None


def changed_column(case: Case, columns: Sequence[ColumnChange] | None) -> causes.Cause | None:
    """Object if changed inputs could be behind the move. A broken row moves its own score by 1 at most."""
    holdout, batch = case.holdout, case.summary.moments
    suspects = [each for each in columns or () if each.name != holdout.measurement.segment]
    if not suspects or not Rule.CHANGED_COLUMN.is_on:
        return None
    predictions = (holdout if batch.has_scores else holdout.hard()).predictions
    usual = holdout.row_weights(serving_mix(case)) @ predictions.scores_or_one_hot()
    move = np.abs(batch.mean - usual).sum() / 2
    # A column that is as it was has moved no score, though a label shift should have moved it.
    changed = sum(min(each.distance, each.distance_from_source) for each in suspects)
    is_enough = changed >= _MOST_OF_A_MOVE * move
    return causes.ChangedColumn(name_columns(suspects)) if is_enough else None


def _unseen_source(proposal: Proposal) -> causes.Cause | None:
    diagnosis, candidate = proposal.diagnosis, proposal.candidate
    assert candidate.transform is not None
    return unseen_source(diagnosis.case, candidate.transform, rows_of(diagnosis, candidate.trial))


def _changed_column(proposal: Proposal) -> causes.Cause | None:
    return changed_column(proposal.diagnosis.case, proposal.diagnosis.columns)


def _poor_fit(proposal: Proposal) -> causes.Cause | None:
    return None if proposal.diagnosis.lack_of_fit is None else causes.PoorFit()


def _thin_class(proposal: Proposal) -> causes.Cause | None:
    holdout, estimate = proposal.diagnosis.holdout, proposal.diagnosis.estimate
    assert estimate is not None
    strain = estimate.prevalence**2 / holdout.class_rows
    if strain.sum() <= 1 / _LEAST_WORTH:
        return None
    return causes.ThinClass(holdout.classes[strain.argmax()], float(1 / strain.sum()), _LEAST_WORTH)


def _much_pooled(proposal: Proposal) -> causes.Cause | None:
    estimate = proposal.diagnosis.estimate
    assert estimate is not None
    is_pooled = np.array([any(label in pool for pool in estimate.pooled) for label in estimate.classes])
    share = float(max(estimate.source_prevalence @ is_pooled, estimate.prevalence @ is_pooled))
    return causes.MovedInPools(share) if share > _MOST_POOLED else None


def _recent_poor_fits(proposal: Proposal) -> causes.Cause | None:
    """A lasting fault gets a new chance to pass on every run, so each poor fit asks for one more good one."""
    case = proposal.diagnosis.case
    checked = [batch for batch in case.history.batches if batch.fits_poorly or batch.effective_rows]
    poor = sum(batch.fits_poorly for batch in checked)
    sound = sum(1 for _ in takewhile(lambda batch: not batch.fits_poorly, reversed(checked)))
    needed = max(poor, case.policy.quarantine)
    if not poor or not case.policy.quarantine or sound >= needed:
        return None
    return causes.RecentPoorFits(poor, len(checked), needed, sound)


def _covariate_shift(proposal: Proposal) -> causes.Cause | None:
    diagnosis, case = proposal.diagnosis, proposal.diagnosis.case
    assert diagnosis.fit is not None
    lead = lead_over_covariate_shift(diagnosis.holdout, diagnosis.summary, diagnosis.fit)
    # A lead of L is odds of exp(L / 2) on label shift, so the more is at stake, the more it must be.
    least = float(2 * np.log(max(diagnosis.downside.share / _TOLERATED_RISK, 1)))
    # What this move's earlier batches lacked must be made up, or every run would be a fresh try.
    owed = (
        max(-sum(batch.fit_margin for batch in present_move(case.history.since_move)), 0.0)
        * Rule.SHORTFALL.is_on
    )
    if lead is None or lead >= least + owed:
        return None
    is_urgent = proposal.comparison.gain.share >= case.policy.immediate_gain
    return (causes.LabelsCouldTell if is_urgent else causes.CovariateShift)(lead, least, owed)


def _fleeting(proposal: Proposal) -> causes.Cause | None:
    """Object if this correction would have been a waste in the earlier moves of its kind.

    A move is a run of batches on which correcting would have gained. Made as far into each as the gate now
    is into this one, it would have served for the rest of that move, and on the batch that ended it.
    """
    case = proposal.diagnosis.case
    savings = class_means(proposal.comparison.saved, case.holdout.labels, len(case.holdout.classes))
    gains = [
        float(savings @ each.prevalence)
        for each in case.history.batches
        if each.effective_rows and each.prevalence
    ]
    runs = [list(run) for _, run in groupby(gains, key=lambda gain: gain > 0)]
    age = 1 + (len(runs.pop()) if runs and runs[-1][0] > 0 else 0)
    moves = [(run, after[0]) for run, after in pairwise(runs) if run[0] > 0 and len(run) >= age]
    gained, lost = sum(sum(run[age:]) for run, _ in moves), -sum(end for _, end in moves)
    is_pattern = len(moves) >= (_PATTERN if Rule.TWO_MOVES.is_on else 1)
    is_worth_it = gained >= lost * (_WORTH_THE_CHASE if Rule.WORTH_THE_CHASE.is_on else 1)
    if case.policy.horizon == 1 or not is_pattern or is_worth_it:
        return None
    return causes.Fleeting(len(moves), round(np.median([len(run) for run, _ in moves])))


def _left_to_labels(proposal: Proposal) -> causes.Cause | None:
    """Scores that fit poorly say less of the serving correction than the labels of such batches do."""
    diagnosis = proposal.diagnosis
    return (
        causes.LeftToLabels() if diagnosis.lack_of_fit is not None and labels_know_better(diagnosis) else None
    )


def _overruled(proposal: Proposal) -> causes.Cause | None:
    """Object if following the scores has been costly. They may always take back a correction of their own."""
    labels, history = proposal.diagnosis.labels, proposal.diagnosis.case.history
    if labels.is_disputed and not proposal.candidate.is_base:
        return causes.InDispute()
    if not labels.batches or (proposal.candidate.is_base and history.serving_basis == "scores"):
        return None
    is_believed = proposal.comparison.gain.share >= _REGRET_MARGIN * labels.regret
    return None if is_believed else causes.Overruled(labels.regret)


# Each guard's rule, the grounds to which it applies, and the guard. The first objection is the one given.
GUARDS: tuple[
    tuple[Rule, tuple[type[causes.Grounds], ...], Callable[[Proposal], causes.Cause | None]], ...
] = (
    (Rule.POOR_FIT, (causes.MixMoved,), _poor_fit),
    (Rule.THIN_CLASS, (causes.MixMoved,), _thin_class),
    (Rule.MUCH_POOLED, (causes.MixMoved,), _much_pooled),
    (Rule.UNSEEN_SOURCE, (causes.Grounds,), _unseen_source),
    (Rule.RECENT_POOR_FITS, (causes.MixMoved,), _recent_poor_fits),
    (Rule.COVARIATE_SHIFT, (causes.MixMoved,), _covariate_shift),
    (Rule.FLEETING, (causes.MixMoved,), _fleeting),
    (Rule.LEFT_TO_LABELS, (causes.MixReturned,), _left_to_labels),
    (Rule.OVERRULED, (causes.MixMoved, causes.MixReturned), _overruled),
    (Rule.CHANGED_COLUMN, (causes.MixMoved,), _changed_column),
)


def objection_to(proposal: Proposal) -> causes.Cause | None:
    guards = (
        guard for rule, grounds, guard in GUARDS if rule.is_on and isinstance(proposal.grounds, grounds)
    )
    return next(filter(None, (guard(proposal) for guard in guards)), None)


def obstacle_to(proposal: Proposal) -> causes.Obstacle | None:
    """Return what keeps the candidate from being made whatever its merits: a barrier, or a hold."""
    history, candidate = proposal.diagnosis.case.history, proposal.candidate
    if history.barrier and isinstance(proposal.grounds, history.barrier.stops):
        return history.barrier
    assert candidate.transform is not None
    for hold in () if candidate.confirms else reversed(history.holds):
        if candidate.basis == "labels" and _was_refused(hold, proposal):
            # Labels are news only to one who refused a correction that had none.
            return causes.Refused(hold.name) if hold.basis == "scores" else causes.Held(hold.name, hold.state)
        if hold.state == State.CHALLENGER and candidate.trial.batches and not candidate.is_base:
            # A person who is deciding on a challenger is not handed another that does no better.
            rows = rows_of(proposal.diagnosis, candidate.trial)
            over_it = forecast(candidate.transform, hold.transform, rows, proposal.diagnosis.case.policy)
            if over_it.gain.value <= 0:
                return causes.Held(hold.name, hold.state)
        # Nothing but a refusal of the return itself keeps the gate from the base.
        if (
            hold.transform.is_identity
            if candidate.is_base
            else covers(hold, proposal.diagnosis, candidate.transform, candidate.trial)
        ):
            return causes.Held(hold.name, State.CHALLENGER if hold.state == State.PROMOTING else hold.state)
    return None


def _was_refused(hold: Hold, proposal: Proposal) -> bool:
    """Tell whether the candidate is nearer to a refused correction than the base and the serving model are.

    Weights from labels follow a move in steps, each unlike the refused correction, and end up at it.
    """
    case, transform = proposal.diagnosis.case, proposal.candidate.transform
    if hold.state not in REFUSED or not transform or transform.is_identity or not Rule.REFUSAL.is_on:
        return False
    own, *others = (
        proposal.diagnosis.labels.current.expected_gain(hold.transform, each).value
        for each in (transform, case.serving, case.base)
    )
    return own < min(others)


def covers(hold: Hold, diagnosis: Diagnosis, transform: Transform, trial: Trial | None) -> bool:
    """Tell whether the held candidate would do nearly as well as `transform`.

    That is by the `trial` if it is on the holdout, and otherwise by what the labels lead one to expect.
    """

    def gain_over(other: Transform) -> Gain:
        if trial is None or trial.batches:
            return diagnosis.labels.current.expected_gain(transform, other)
        return compare_with(diagnosis, transform, trial, other).gain

    case = diagnosis.case
    least = min(_SAME_MIX_OF_GAIN * gain_over(case.serving).share, _SAME_MIX_OF_LOSS)
    # A refused estimate had an error as large as today's, and two unlucky ones must not get round a person.
    errors = ONE_SIDED_95 * (np.sqrt(2) if hold.state in REFUSED else 1)
    return not Margin(max(least, case.policy.min_gain), errors).is_met_by(gain_over(hold.transform))


def present_move(batches: Sequence[BatchRecord]) -> list[BatchRecord]:
    """Return the batches since the last that was stable."""
    return list(takewhile(lambda batch: batch.verdict != Verdict.STABLE, reversed(batches)))
