"""From labels as they came to evidence. Pending rows count for what they are expected to be, or it waits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import BatchRecord, Labelled, Numbers, Place
from airflow_labelshift.decision.labels import KEPT_BATCHES, skew_limit
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.gate.audit import MATERIAL_SKEW, outcome_of_shares
from airflow_labelshift.gate.unreported import Reported, lacking_outcomes
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.delay_changes import Changes, find_changes
from airflow_labelshift.stats.delays import (
    LONGEST_PAUSE,
    SURELY_SOME,
    Delays,
    Timeline,
    count_rows,
    expected_pending,
    fit_delays,
    information,
    quartiles,
    silent_class,
    with_own_pace,
)
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import KeptRows, own_bias, with_bias
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.shares import Shares

BEFORE_ALL_TIMES = -1e18
# Below this share of a batch's information, its labels are multiplied so much that any change in their speed
# would pass for a shift.
_LEAST_KNOWN = 0.15
# Past this share, what is still to come is within the noise of the rest.
_ALL_KNOWN = 0.99
# Batches differ in how fast their labels come: the least error of the pending part, in log odds.
_SPEED_ERROR = 0.1
# An unseen tail that leaves the log odds open by more than this makes a bound of the labels, and no measure.
_WIDEST_RANGE = 0.5
# With more rows than this never labelled, the others are a sample, and must score like one.
_MOST_LOST = 0.2
# The error that the curves give the mean score of a very young sample, in standard deviations of a row's.
_CURVES_SKEW = 0.03
# Labels have stopped after this many of their usual intervals, and had such a thing if they came so often.
_MISSED_DELIVERIES = 3
# First labels with under this share of the usual rows outside one class look like a column that was filled.
_NEARLY_FILLED = 0.2
# Under this many rows are the traces that sharing out leaves.
_NO_ROW = 0.1


def clock(place: Place) -> float:
    """Return the gate's time at a place: in seconds, or in batches if they have no times."""
    return (place[0] if place[0] > BEFORE_ALL_TIMES else 0.0) + place[1]


def usual_step(times: Sequence[float]) -> float | None:
    steps = np.diff(np.unique(times))
    return float(np.median(steps)) if len(steps) else None


@dataclass(frozen=True, eq=False)
class Completed:
    """A batch's labels with its pending rows shared out among the classes.

    Attributes
    ----------
    shares
        The mix that is expected once all are known.
    known
        The share of a whole batch's information that the labels hold. If 0, they say nothing yet.
    rows, origins
        A pending row is there once for each class. `origins` are the positions of the rows that were given.
    skew
        Where many rows will never have a label, and the others stand for them: as for `Labelled`.
    """

    shares: Shares
    known: float
    rows: KeptRows | None = None
    origins: Indices | None = None
    skew: Numbers = ()

    @property
    def is_fair(self) -> bool:
        return all(abs(each) < skew_limit(len(self.skew)) for each in self.skew)


@dataclass(frozen=True, eq=False)
class Feed:
    """A gate's labelled `batches` as they came, oldest first, seen at the time `now` on its clock.

    `step` is the time between two batches, if they show it. `serving` are the serving model's weights.
    The gate forgets a batch, and so cannot see it revised, once `remembered` others have followed.
    """

    holdout: Holdout
    batches: Sequence[Labelled]
    now: float
    step: float | None = None
    serving: Floats | None = None
    remembered: int = KEPT_BATCHES

    @cached_property
    def news(self) -> list[float]:
        """The times at which labels are known to have come, in order."""
        return sorted({time for each in self.batches if each.arrivals for time in each.arrivals.news})

    @cached_property
    def delays(self) -> Delays | None:
        """The curves as of the last news, so that a feed that has died is not taken for one that is done."""
        has_curves = self.news and Rule.DELAY_CURVES.is_on
        return fit_delays(self._timeline, self.holdout.source_prevalence) if has_curves else None

    @cached_property
    def _timeline(self) -> Timeline:
        related = (each for each in self.batches if each.outcome != AuditOutcome.UNRELATED)
        arrivals, now = [each.arrivals for each in related if each.arrivals], self.news[-1]
        begun = [each for each in arrivals if each.origin <= now + self._step / 2]
        timeline = Timeline(begun, now, self._step, silent_class(arrivals))
        return timeline.at_deliveries() if Rule.DELIVERY_DAYS.is_on else timeline

    @cached_property
    def _changes(self) -> Changes:
        return find_changes(self._timeline)

    @cached_property
    def _curves_since(self) -> dict[float, Delays | None]:
        stretches = self._changes.stretches if Rule.CHANGE_OF_SPEED.is_on else []
        return {
            each.batches[0].origin: fit_delays(each, self.holdout.source_prevalence) for each in stretches
        }

    def _known(self, delays: Delays, origin: float, now: float) -> Floats:
        """Return the share of a batch that is known, by scenario, quartile and class.

        A change in the delays may be a passing one, so it only adds scenarios: the curves of the batch's own
        stretch, that nothing has been reported since a shortfall began, and that a surplus left none to come.
        """
        own = [each for since, each in self._curves_since.items() if since <= origin][-1:]
        scenarios = [each.known(now - origin) for each in (delays, *own) if each]
        shortfalls = {
            at: delays.known(since - origin)[..., at] * (since > origin - delays.step / 2)
            for at, since in self._changes.shortfalls.items()
        }
        surpluses = dict.fromkeys(self._changes.surpluses, np.array(1 - delays.lost))
        for known in filter(None, (shortfalls, surpluses) if Rule.UNUSUAL_DELIVERIES.is_on else ()):
            scenarios.append(scenarios[0].copy())
            for at, share in known.items():
                scenarios[-1][..., at] = share
        return np.concatenate(scenarios)

    @cached_property
    def silence(self) -> int:
        """For how many batches no label has come, if that is so long that they have stopped. Otherwise 0."""
        if not self.news or self.step is None or not Rule.LABELS_AGE.is_on:
            return 0
        usual, silent = usual_step(self.news), round((self.now - self.news[-1]) / self.step)
        allowed = max(_MISSED_DELIVERIES * usual / self.step, LONGEST_PAUSE) if usual else KEPT_BATCHES
        return silent if silent > allowed else 0

    @property
    def fault(self) -> causes.LabelsStopped | causes.UnrelatedLabels | None:
        """What a person should mend in the source of the labels."""
        if self.silence:
            return causes.LabelsStopped(self.silence) if len(self.news) >= _MISSED_DELIVERIES else None
        latest = (
            each for each in self.batches if each.arrivals and [*each.arrivals.news[-1:]] == self.news[-1:]
        )
        wrong = [each for each in latest if each.outcome == AuditOutcome.UNRELATED]
        return causes.UnrelatedLabels(wrong[-1].record.batch_id) if wrong else None

    def evidence(self) -> tuple[Labelled, ...]:
        """Return the batches as a decision sees them. Only the latest that can speak have rows."""
        found, room = [], 0 if self.silence else KEPT_BATCHES
        for batch in reversed(self.batches):
            # Labels that were still coming when they stopped will never be the batch's.
            outcome = (
                AuditOutcome.UNREPRESENTATIVE if batch.outcome == AuditOutcome.PENDING else batch.outcome
            )
            dropped = replace(batch, outcome=outcome, rows=None, partial=None)
            found.append(self._as_evidence(batch) if room else dropped)
            room -= found[-1].rows is not None
        lacking = self._lacking_outcomes([each for each in reversed(found) if each.rows])
        return tuple(_held(each) if each.key in lacking else each for each in reversed(found))

    def complete(self, batch: Labelled, *, now: float) -> Completed | None:
        """Return a batch with its pending rows shared out, or None if its labels can be taken as they are."""
        rows, k = batch.partial or batch.rows, len(self.holdout.classes)
        if rows is None or batch.arrivals is None or batch.outcome == AuditOutcome.UNRELATED:
            return None
        if (delays := self.delays) is None or (batch.rows and not batch.skew and delays.silent is None):
            return None
        known, bins = self._known(delays, batch.arrivals.origin, now), quartiles(self.holdout, rows.scores)
        labels = np.where(rows.labels == delays.silent, k, rows.labels)
        is_sample = delays.lost > _MOST_LOST or not (labels == k).any()
        if batch.rows and known[..., np.arange(k) != delays.silent].min() > _ALL_KNOWN * (1 - delays.lost):
            return None
        table = count_rows(bins, labels, rows.weights, k)
        expected = rows.weights @ reweight_scores(rows.scores, self._factors) / rows.size
        if not is_sample and Rule.OWN_PACE.is_on:
            known = with_own_pace(known, table, expected)
        if is_sample:
            table[:, -1] = 0
            added = table[:, :-1] * (1 / np.maximum(known, 1e-3) - 1)
        else:
            added = expected_pending(table, known, self.holdout.source_prevalence)
        totals = table[:, :-1] + added
        mixes = totals.sum(axis=1) / np.maximum(totals.sum(axis=(1, 2))[:, None], 1e-12)
        blend = _nearest(mixes, expected)
        mix, total = blend @ mixes, np.tensordot(blend, totals, 1)
        by_class = (np.tensordot(blend, known, 1) * (total + 1e-9)).sum(axis=0) / (total + 1e-9).sum(axis=0)
        if is_sample:
            # Labels without the commonest class are a list of cases, and no sample.
            share = float(by_class.min() / (1 - delays.lost) * table[:, expected.argmax()].any())
            size = float(table.sum() * by_class.min() / max(mix @ by_class, 1e-9))
        else:
            # A batch with far fewer labels than its age promises is late, whatever the others did.
            on_time = float(table[:, :-1].sum() / rows.size / (mix @ by_class + 1e-9))
            share = information(mix, by_class) * min(on_time, 1)
            size = rows.size * share
        shares, size = self._shares(delays, batch.record, mix, mixes, size=size, share=share)
        is_wide = np.ptp(mixes, axis=0).sum() > _WIDEST_RANGE * (mix @ (1 - mix))
        is_beyond = (np.abs(mix - expected) > 3 * np.sqrt(expected * (1 - expected) / size)).any()
        is_open = is_wide and not is_beyond and Rule.UNSEEN_TAIL.is_on
        if is_open or share < _LEAST_KNOWN * Rule.YOUNG_LABELS.is_on or not table[:, :-1].any():
            return Completed(shares, 0.0)
        added = np.tensordot(blend, added, 1)
        origins, labels, weights = _shared_out(rows, labels, bins, table, added, is_sample=is_sample)
        whole = with_bias(self.holdout, rows.scores[origins], labels, weights * size / weights.sum())
        whole = whole.as_in(rows, origins)
        skew = _skew(whole, batch.record, step=shares.step, known=share) if is_sample else ()
        return Completed(shares, share, whole, origins, skew)

    @cached_property
    def _step(self) -> float:
        origins = [each.arrivals.origin for each in self.batches if each.arrivals]
        return self.step or usual_step([*origins, self.now]) or 1.0

    def _age(self, time: float) -> int:
        return round((self.now - time) / self._step)

    @property
    def _factors(self) -> Floats:
        return np.asarray(np.exp(own_bias(self.holdout)) * (1 if self.serving is None else self.serving))

    def _shares(
        self, delays: Delays, record: BatchRecord, mix: Floats, mixes: Floats, *, size: float, share: float
    ) -> tuple[Shares, float]:
        """Return the final mix with its error, and how many observed labels would tell as much."""
        spread, is_told = mix * (1 - mix), np.arange(len(mix)) != delays.silent
        speed = max(_SPEED_ERROR, self._changes.spread * Rule.VARYING_SPEED.is_on)
        of_curves = (speed**2 + 1 / delays.rows[is_told].mean()) * (1 - share) ** 2
        size = max(1 / (1 / max(size, 1e-9) + of_curves * float(spread.max())), 1.0)
        step = max(1 / size - 1 / max(record.rows, 1), 1e-9)
        return Shares(mix, spread * step + (np.abs(mixes - mix).max(axis=0) / 2) ** 2, step), size

    def _as_evidence(self, batch: Labelled) -> Labelled:
        found = self.complete(batch, now=self.news[-1]) if self.news else None
        if found:
            outcome = outcome_of_shares(batch.record, found.shares, batch.count)
            batch = replace(
                batch,
                outcome=AuditOutcome.UNREPRESENTATIVE if not found.is_fair else outcome,
                prevalence=tuple(found.shares.prevalence.tolist()),
                variance=tuple(found.shares.variance.tolist()),
                skew=(),
                expected_loss=self.holdout.log_loss_at(found.shares.prevalence),
                rows=found.rows if found.is_fair else None,
                known=found.known,
            )
        elif batch.rows and batch.outcome == AuditOutcome.PENDING:  # It has settled since its audit.
            batch = replace(batch, outcome=AuditOutcome.INCONCLUSIVE)
        if (found and not found.known) or (batch.rows and self._is_in_doubt(batch)):
            batch = _held(batch)
        return replace(batch, partial=None, skew=found.skew if found else batch.skew)

    def _lacking_outcomes(self, batches: Sequence[Labelled]) -> set[str]:
        """Return the keys of those that may have been filled in where outcomes are still to come."""
        delays, arrivals = self.delays, [each.arrivals for each in self.batches if each.arrivals]
        if not Rule.UNREPORTED.is_on or (delays and delays.silent is None):
            return set()
        if any(each.settled is not None for each in arrivals) and not (delays and delays.outlasts):
            return set()
        # Older batches have no rows, so their audits must tell whether labels were ever whole.
        may_wait = all(each.outcome.contradicts for each in self.batches[:-KEPT_BATCHES])
        may_wait = may_wait and all(self._age(each.origin) < self.remembered for each in arrivals)
        lacking = set[str]()
        may_fill = np.arange(len(self._may_fill)) == delays.silent if delays else self._may_fill
        for silent in np.flatnonzero(may_fill).tolist():
            reported = [
                Reported(self.holdout, each, silent, self._age(seen.origin), self._age(seen.times[0]))
                for each in batches
                # A sample that leaves most rows without a label was not filled in.
                if (seen := each.arrivals) and (delays or seen.pending < _MOST_LOST)
            ]
            lacking |= lacking_outcomes(reported, may_wait=may_wait)
        return lacking

    def lacks_outcomes(self, batch: Labelled) -> bool:
        """Tell whether all rows have one label, which may stand for silence, and the scores are as ever."""
        if batch.rows is None or batch.record.fits_poorly or not Rule.FIRST_LABELS.is_on:
            return False
        others = (1 - np.array(batch.prevalence)) * batch.rows.size
        return bool((self._in_excess(batch) & self._may_fill & (others < _NO_ROW)).any())

    def _is_in_doubt(self, batch: Labelled) -> bool:
        """Tell whether the labels show what late ones would, and nothing yet rules that out."""
        if batch.arrivals is None or not Rule.FIRST_LABELS.is_on:
            return False
        if self.lacks_outcomes(batch) or (batch.arrivals.default is not None and not self.delays):
            return True
        if not self.news or (self.delays and (self.delays.silent is not None or batch.skew or self.news[1:])):
            return False
        is_over, watched = self._in_excess(batch), (self.now - self.news[0]) / self._step
        source, so_far = (
            self.holdout.source_prevalence,
            np.array([each.prevalence for each in self.batches if each.count]),
        )
        if batch.skew and not so_far[:, source.argmax()].any():  # A list of cases, which is no sample.
            return True
        is_filled = 1 - so_far.min(axis=0) < _NEARLY_FILLED * (1 - source)
        if watched <= KEPT_BATCHES and (is_over & self._may_fill & is_filled).any():
            return True
        # Where rows lack a label, any class may be the one that is known soonest.
        is_first = len(self.news) == 1 and (watched <= LONGEST_PAUSE or self._has_filled_batch)
        return is_first and bool((is_over & (self._may_fill | bool(batch.skew))).any())

    @cached_property
    def _has_filled_batch(self) -> bool:
        return any(map(self.lacks_outcomes, self.batches))

    def _in_excess(self, batch: Labelled) -> Mask:
        """Return the classes of which the labels have more than the source, the base or the scores expect."""
        assert batch.rows is not None
        source, rows, record = self.holdout.source_prevalence, batch.rows, batch.record
        most = np.maximum(rows.weights @ rows.at(own_bias(self.holdout)) / rows.size, source)
        if record.low and record.high and not record.fits_poorly:
            # By twice the interval's margin, since one of many batches misses the source by chance.
            has_risen = np.array(record.low) - np.subtract(record.high, record.low) / 2 > source
            most = np.where(has_risen, np.maximum(record.high, most), most)
        is_over = np.array(batch.prevalence) > most + 2 * np.sqrt(most * (1 - most) / rows.size)
        return np.asarray(is_over & ((1 - most) * rows.size > SURELY_SOME))

    @cached_property
    def _may_fill(self) -> Mask:
        """Silence is filled with the negative class, or with the commonest."""
        source, negative = self.holdout.source_prevalence, int(not self.holdout.measurement.positive)
        return np.isin(np.arange(len(source)), [negative, int(source.argmax())])


def _held(batch: Labelled) -> Labelled:
    return replace(batch, outcome=AuditOutcome.PENDING, rows=None, known=0.0)


def _nearest(mixes: Floats, expected: Floats) -> Floats:
    """Return the blend of scenarios that is nearest to no change, so that what is unseen moves nothing."""
    if np.ptp(mixes, axis=0).max() < 1e-6:
        return np.full(len(mixes), 1 / len(mixes))
    gaps = ((mixes - expected) / np.sqrt(expected + 1e-6)).T
    # The last row fixes the weights' scale alone, and so leaves the best blend as it is.
    blend = scipy.optimize.nnls(np.vstack([gaps, np.ones(len(mixes))]), np.eye(len(gaps) + 1)[-1])[0]
    return np.asarray(blend / blend.sum())


def _shared_out(
    rows: KeptRows, labels: Indices, bins: Indices, table: Floats, added: Floats, *, is_sample: bool
) -> tuple[Indices, Indices, Floats]:
    """Return positions, labels and weights in which each quartile has its `added` rows of each class.

    In a sample the known rows stand for them. Otherwise the pending rows do, each as its scores suggest.
    """
    k = added.shape[1]
    seen, pending = np.flatnonzero(labels < k), np.flatnonzero(labels == k)
    if is_sample:
        growth = (added / np.maximum(table[:, :k], 1e-12))[bins[seen], labels[seen]]
        return seen, labels[seen], rows.weights[seen] * (1 + growth)
    members, parts = np.eye(len(added))[bins[pending]], rows.scores[pending] + 1e-4
    for _ in range(20):  # Iterative proportional fitting, which ends on the classes' totals.
        parts *= (rows.weights[pending] / (parts.sum(axis=1) + 1e-300))[:, None]
        parts *= members @ (added / (members.T @ parts + 1e-300))
    at, classes = np.nonzero(parts > 1e-4 * parts.sum(axis=0) / len(parts))
    weights = np.concatenate([rows.weights[seen], parts[at, classes]])
    return np.concatenate([seen, pending[at]]), np.concatenate([labels[seen], classes]), weights


def _skew(rows: KeptRows, record: BatchRecord, *, step: float, known: float) -> Numbers:
    if not record.has_scores:
        return ()
    gap = (rows.weights @ rows.scores / rows.size - record.mean) / (np.sqrt(record.variance) + 1e-6)
    error, limit = np.sqrt(step + (_CURVES_SKEW * (1 - known)) ** 2), skew_limit(len(gap))
    return tuple(np.clip(gap / error * (np.abs(gap) > MATERIAL_SKEW), -limit, limit).tolist())
