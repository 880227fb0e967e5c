"""Labels that lack outcomes which may yet be reported, though none has been seen to come that late."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.delays import LONGEST_LULL, LONGEST_PAUSE
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.unreported import Lead, lead_over_a_fall

# Log odds of 20 to 1 hold labels back, which costs little. To believe a fall takes 100 to 1.
_TO_HOLD, _TO_BELIEVE = 3.0, 4.6
# Standard errors. Every run tests afresh, and many sets of batches.
_SURELY = 3


@dataclass(frozen=True, eq=False)
class Reported:
    """A batch's rows of any class but the one that may stand for silence: those `found`, and those due.

    `age` is the batch's and `watched` that of its first labels, both in batches.
    """

    holdout: Holdout
    batch: Labelled
    silent: int
    age: int
    watched: int

    @cached_property
    def found(self) -> float:
        assert self.batch.rows is not None
        return float(self.batch.rows.weights @ (self.batch.rows.labels != self.silent))

    @cached_property
    def dues(self) -> list[float]:
        """How many are due if the population has moved, and if the mix has, where the scores suggest that."""
        assert self.batch.rows is not None
        return [float(self.batch.rows.weights @ each) for each in self._chances]

    @property
    def due(self) -> float:
        return self.dues[-1]

    @cached_property
    def variance(self) -> float:
        """That of `found`, given the scores. Under a sharp model it is far below the count."""
        assert self.batch.rows is not None
        return float(self.batch.rows.weights @ (self._chances[-1] * (1 - self._chances[-1])))

    @property
    def usual(self) -> float:
        """How many the source mix has."""
        assert self.batch.rows is not None
        return float(self.batch.rows.size * (1 - self.holdout.source_prevalence[self.silent]))

    @cached_property
    def lead(self) -> Lead:
        rows = self.batch.rows
        if rows is None or self.found >= self.due:
            return Lead()
        return lead_over_a_fall(rows.labels != self.silent, self._chances[-1], rows.weights)

    @cached_property
    def _chances(self) -> list[Floats]:
        """Each row's chance of an outcome at the source mix, and at another that the scores clearly show."""
        holdout, rows, record = self.holdout, self.batch.rows, self.batch.record
        assert rows is not None
        mixes = [source := holdout.source_prevalence]
        is_sound = self.batch.is_assessed and not record.fits_poorly
        if record.prevalence and record.low and record.high and is_sound:
            has_moved = np.abs(record.prevalence - source) > np.subtract(record.high, record.low)
            mixes += [np.maximum(record.prevalence, 1e-6)] * bool(has_moved.any())
        calibration = holdout.calibration
        scores, at = (
            (calibration.posteriors(rows.scores), holdout.shares) if calibration else (rows.scores, source)
        )
        return [1 - reweight_scores(scores, mix / at)[:, self.silent] for mix in mixes]


def lacking_outcomes(batches: Sequence[Reported], *, may_wait: bool) -> set[str]:
    """Return the keys of the batches whose low share of outcomes is no evidence of a fall yet.

    With `may_wait`, labels that have surely lacked outcomes from the first are held beyond the longest lull.
    """
    if _have_always_lacked(batches, may_wait):
        return {each.batch.key for each in batches if each.found < max(each.dues)}
    # Once labels have been whole, a lack is put down to their source only on evidence, and not for long.
    fitting = [each for each in batches if not each.batch.record.fits_poorly]
    if _surely_lacking([each for each in fitting if each.watched >= LONGEST_PAUSE]):
        return set()
    return _surely_lacking([each for each in fitting if each.watched < LONGEST_PAUSE])


def _surely_lacking(batches: Sequence[Reported]) -> set[str]:
    """Return the keys of those that lack a share of their outcomes, alone or with all that follow."""
    runs = [[each] for each in batches] + [list(batches[at:]) for at in range(len(batches) - 1)]
    sure = (run for run in runs if sum(each.lead.throughout for each in run) * _trust(run) > _TO_HOLD)
    return {each.batch.key for run in sure for each in run if each.due - each.found > np.sqrt(each.variance)}


def _have_always_lacked(batches: Sequence[Reported], may_wait: bool) -> bool:
    # A history that is whole has had its time, and says nothing of labels that are new.
    batches = [each for each in batches if each.batch.is_assessed or _is_a_fall([each])]
    is_early = all(each.age < LONGEST_LULL for each in batches)
    if not batches or not (is_early or may_wait) or _were_ever_whole(batches):
        return False
    throughout, by_score = _trust(batches) * np.array(
        [(each.lead.throughout, each.lead.by_score) for each in batches]
    ).sum(axis=0)
    fits = 2 * sum(each.batch.record.fits_poorly for each in batches) < len(batches)
    if fits and throughout > _TO_HOLD:
        return True
    # Scores that fit no mix may have lost their calibration too, and cannot vouch for a low share.
    can_vouch = fits or not _fall_short(batches, sum(each.usual for each in batches))
    return is_early and _is_a_fall(batches) and not (can_vouch and by_score < -_TO_BELIEVE)


def _is_a_fall(batches: Sequence[Reported]) -> bool:
    return _fall_short(batches, sum(min(each.dues) for each in batches))


def _fall_short(batches: Sequence[Reported], due: float) -> bool:
    found, variance = np.sum([(each.found, each.variance) for each in batches], axis=0)
    return bool(due - found > _SURELY * np.sqrt(variance * (1 + due / _in_holdout(batches[0]))))


def _were_ever_whole(batches: Sequence[Reported]) -> bool:
    """Tell whether one batch, the first few or the last few lack nothing, and are surely unlike the rest."""
    counts, firsts = np.array([(each.found, max(each.dues) + 1e-9) for each in batches]), np.tri(len(batches))
    some = np.vstack([firsts[:-1], firsts.T[1:], np.eye(len(batches))[1:-1]])
    (found, due), (other_found, other_due) = (some @ counts).T, ((1 - some) @ counts).T
    error = np.sqrt((found + other_found + 1) / (due + other_due) * (1 / due + 1 / other_due))
    is_whole = due - found < np.sqrt(due + due**2 / _in_holdout(batches[0]))
    return bool((is_whole & (found / due - other_found / other_due > _SURELY * error)).any())


def _trust(batches: Sequence[Reported]) -> float:
    """Return what a log-likelihood counts for, since the holdout's own error is in every batch alike."""
    return 1 / (1 + sum(each.found for each in batches) / _in_holdout(batches[0]))


def _in_holdout(outcomes: Reported) -> float:
    return float(outcomes.holdout.rows - outcomes.holdout.class_rows[outcomes.silent])
