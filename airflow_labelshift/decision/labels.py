"""Which labelled batches speak for today's batch, and what they show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np
from scipy.special import entr, ndtri

from airflow_labelshift.correction.transforms import ClassWeights, Transform
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.case import BatchRecord, Case, Labelled, ReferenceBatch
from airflow_labelshift.decision.judge import (
    EvalSet,
    Margin,
    Trial,
    decided,
    forecast,
    loss_for,
    on_labels,
    served,
    tuned_mix,
)
from airflow_labelshift.decision.retuning import best_cut_off, may_retune
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.policy import Action, AuditOutcome
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.blend import BestEstimate, Record, blend, unanchored, widened
from airflow_labelshift.stats.costs import given_costs, within_capacity
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.gain import Gain, gain_on_labels, mean_gain
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import KeptRows, Labels, own_bias
from airflow_labelshift.stats.losses import SMALLEST_WEIGHT, log_losses, reweight_scores
from airflow_labelshift.stats.persistence import FAST, BiasForecast, forecast_bias, recency
from airflow_labelshift.stats.predictions import Predictions

# The batches whose rows are kept. With fewer, a weekly cycle in daily batches would pass for a drift.
KEPT_BATCHES = 24
# Fewer labels say nothing alone.
MIN_LABELS = 30
# The chance of calling a fair sample unfair. Its labels are then lost, so this is small.
UNFAIR_ALPHA = 0.001
# What a batch counts for against the next in the record of the label-free estimate, and in the plain
# average of the labels: about the last five.
_RECENT = 0.8
# The same for a cut-off. Only the rows near it tell where it belongs, so it needs more than the last batch.
_RETUNING = 0.6
# Batches under this share of a trial are not worth scoring.
_LEAST_SHARE = 0.01
# An episode has ended if today's mean score is further from its own than so many standard errors, so many
# standard deviations of a row, and so many times the distance to the holdout's.
_ENDED_ERRORS, _ENDED_GAP, _ENDED_RATIO = 4, 0.1, 3


def fair(batches: Sequence[Labelled]) -> list[Labelled]:
    """Return the batches whose labelled rows may stand for all their rows.

    A way of choosing rows that is a little unfair passes on each batch alone, but not on all together, nor
    beside the last few, each of which counts half as much as the next.
    """
    kept, doubted, total, spread = [batch for batch in batches if batch.rows], set(), 0.0, 0.0
    if not Rule.FAIR_TOGETHER.is_on:
        return kept
    for batch in (batch for batch in batches if batch.skew):
        total, spread = total / 2 + np.array(batch.skew), spread / 4 + 1
        if np.abs(total).max() > skew_limit(len(batch.skew)) * np.sqrt(spread):
            doubted.add(batch.key)
    # Those that failed narrowly count too, or the luckiest would be left to vouch for each other.
    partial = [batch.skew for batch in batches[-KEPT_BATCHES:] if batch.skew]
    skews = np.array([skew for skew in partial if np.abs(skew).max() < skew_limit(len(skew))])
    if len(skews) and np.abs(skews.sum(axis=0)).max() > skew_limit(skews.shape[1]) * np.sqrt(len(skews)):
        return [batch for batch in kept if not batch.skew]
    return [batch for batch in kept if batch.key not in doubted]


def skew_limit(n_classes: int) -> float:
    """Return the standard errors by which a fair sample's mean scores may differ from its batch's."""
    return float(-ndtri(UNFAIR_ALPHA / 2 / (n_classes if n_classes > 2 else 1)))


def lacks_a_class(shares: Floats, expected: Floats, rows: float) -> bool:
    """Tell whether a class is absent from rows that, by the `expected` mix, were all but sure to have one."""
    return bool(((shares == 0) & (rows * expected > -np.log(UNFAIR_ALPHA))).any())


def resembles(mean: Sequence[float], other: Floats, variance: Floats, *, within: float) -> bool:
    """Tell whether two mean scores are within so many standard deviations of one row's."""
    return bool((np.abs(np.array(mean) - other) <= within * np.sqrt(variance) + 1e-6).all())


def kept_labels(holdout: Holdout, batches: Sequence[Labelled]) -> dict[str, Labels]:
    """Return the rows that are kept of each batch, by its key, with the base's predictions."""
    return {
        batch.key: Labels(
            rows.labels,
            replace(decided(holdout, rows.scores), segments=rows.segments, columns=rows.columns),
            rows.weights,
            batch.count,
        )
        for batch in batches
        if (rows := batch.rows)
    }


@dataclass(frozen=True, eq=False)
class LabelHistory:
    """Fairly labelled batches from before the `case`, oldest first. Biases are relative to the base's own."""

    case: Case
    batches: Sequence[Labelled]

    @classmethod
    def of(cls, case: Case) -> "LabelHistory":
        batches = (each for each in fair(case.history.labelled) if not each.lacks(case.policy.cost_columns))
        return cls(case, [batch for batch in batches if _can_be_trusted(batch, case)])

    @cached_property
    def relevant(self) -> "LabelHistory":
        """Without the batches of an episode that has ended, after which the scores are the holdout's."""
        now, usual = self.case.summary.moments, self.case.holdout.reference
        if not self.batches or now.has_scores != usual.has_scores or not Rule.ENDED_EPISODES.is_on:
            return self
        spread = np.sqrt((now.covariance.diagonal() + usual.covariance.diagonal()) / 2) + 1e-9

        def has_ended(record: BatchRecord) -> bool:
            gap, to_usual = (np.abs(np.array(mean) - now.mean) / spread for mean in (record.mean, usual.mean))
            noise = np.sqrt(1 / max(record.effective_rows or record.rows, 1) + 1 / now.effective_rows)
            return bool(gap.max() > max(_ENDED_ERRORS * noise, _ENDED_GAP, _ENDED_RATIO * to_usual.max()))

        return replace(self, batches=[batch for batch in self.batches if not has_ended(batch.record)])

    @cached_property
    def current(self) -> "LabelHistory":
        """The relevant batches since the last shift in the scores. Earlier ones say nothing of it."""
        history = self.case.history
        shifts: list[ReferenceBatch | BatchRecord] = []
        shifts += [history.serving.reference] if history.serving and history.serving_basis == "scores" else []
        shifts += [
            each for each in history.batches if (each.action, each.basis) == (Action.RETRAIN, "scores")
        ]
        if not shifts or not Rule.SINCE_THE_SHIFT.is_on:
            return self.relevant
        return self.relevant.since(shifts[-1].batch_id, shifts[-1].batch_time)

    def since(self, batch_id: str, batch_time: datetime | None) -> "LabelHistory":
        """Return those of that batch and after. Labels may come so late that it is no longer remembered."""
        if batch_time is not None:
            return replace(
                self, batches=[each for each in self.batches if each.place[0] >= batch_time.timestamp()]
            )
        keys = [batch_key(each.batch_id) for each in self.case.history.batches]
        keys = keys[keys.index(batch_key(batch_id)) if batch_key(batch_id) in keys else 0 :]
        return replace(self, batches=[each for each in self.batches if each.key in keys])

    @cached_property
    def rows(self) -> list[KeptRows]:
        return [batch.rows for batch in self.batches if batch.rows]

    @property
    def size(self) -> float:
        return sum(rows.size for rows in self.rows)

    def trial(self, margin: Margin, rate: float) -> Trial:
        """Return a trial on these batches, in which each counts for `rate` times the next."""
        shares = recency(self.rows, rate)
        pairs = zip(self.batches, (shares / shares.sum()).tolist(), strict=True)
        batches = {batch.key: share for batch, share in pairs if share >= _LEAST_SHARE}
        return self.case.sized(Trial(margin=margin, batches=batches))

    def evidence(self, trial: Trial) -> EvalSet:
        return on_labels(self.case.holdout, trial, kept_labels(self.case.holdout, self.batches))

    @cached_property
    def forecast(self) -> BiasForecast:
        """For the next batch, which is the first that a correction made now can serve."""
        holdout, own = self.case.holdout, own_bias(self.case.holdout)
        weights = holdout.row_weights(holdout.source_prevalence) * holdout.rows
        first = KeptRows(holdout.scores_of(holdout.predictions), holdout.labels, weights, own)
        return forecast_bias(self.rows, first, own, lag=self.case.history.delay + 1)

    @cached_property
    def learnt(self) -> Transform:
        """The weights that calibrate the next batch, or those of a cut-off that surely costs less."""
        if (rows := self._for_retuning) is None:
            return self._calibrating
        # The holdout counts as the oldest batch, so that one odd batch cannot send the cut-off to an extreme.
        shares = _RETUNING ** np.arange(len(self.batches) + 1)
        retuned = best_cut_off(self.case, rows, of_holdout=shares[-1] / shares[:-1].sum())
        is_better = forecast(retuned, self._calibrating, rows, self.case.policy).wins
        return retuned if is_better else self._calibrating

    @cached_property
    def _for_retuning(self) -> EvalSet | None:
        return self.evidence(self.trial(Margin(), _RETUNING)) if may_retune(self.case) else None

    @cached_property
    def _calibrating(self) -> Transform:
        """The class weights that the next batch is forecast to need. Unsure ones are the base's."""
        case, policy, source = self.case, self.case.policy, self.case.holdout.source_prevalence
        is_unsure = Rule.SURE_BIAS.is_on and self.forecast.pvalue >= policy.alpha / policy.horizon
        if is_unsure or not Rule.LEARNT_WEIGHTS.is_on:
            return case.base
        # Above the floor that a model is built with, so that it gets exactly these.
        weights = np.maximum(case.holdout.mix_of(np.exp(self.forecast.bias)) / source, 2 * SMALLEST_WEIGHT)
        return ClassWeights.of(weights).normalised(source)

    def expected_gain(self, transform: Transform, over: Transform) -> Gain:
        """Return what `transform` saves on the latest batch, if its probabilities are the true ones.

        A retuned cut-off makes no claim on the probabilities, so it is then the saving on recent labels.
        """
        if rows := self._for_retuning:
            return replace(forecast(transform, over, rows, self.case.policy).gain, standard_error=0.0)
        holdout, loss = self.case.holdout, loss_for(self.case.holdout, self.case.policy)
        recent = list(kept_labels(holdout, self.batches[-3:]).values())
        latest, capacity = recent[-1], self.case.policy.capacity_of(self.case.summary.rows)

        def acted_on(model: Transform, rows: Labels) -> Predictions:
            predictions = served(holdout, model, rows.predictions)
            return within_capacity(predictions, rows.weights, capacity, holdout.measurement.positive)

        before, after = acted_on(over, latest), acted_on(transform, latest)
        truth = reweight_scores(holdout.scores_of(after), np.exp(own_bias(holdout)))
        truth = given_costs(truth, after.columns, latest.labels, latest.weights)
        saved = (truth * (loss.by_label(before) - loss.by_label(after))).sum(axis=1)
        losses = [loss.mean(acted_on(over, each), each.labels, each.weights) for each in recent]
        return Gain(float(np.average(saved, weights=latest.weights)), 0.0, float(np.mean(losses)))

    def favours(self, transform: Transform) -> bool:
        """Tell whether `transform` would beat the serving model, were the learnt weights the true ones."""
        own, serving = (
            self.expected_gain(self.learnt, each).value for each in (transform, self.case.serving)
        )
        return own < serving

    def limits_of(self, estimate: ShiftEstimate) -> tuple[Floats, Floats]:
        """Return a label-free estimate's limits, widened by the error that such estimates have shown."""
        past = [
            each for each in self.batches if each.record.prevalence and each.record.low and each.record.high
        ]
        if not past:
            return estimate.prevalence_low, estimate.prevalence_high
        names = ("prevalence", "low", "high")
        said = np.array([[getattr(each.record, name) for name in names] for each in past])
        truth, variance = np.array([(each.prevalence, each.variance) for each in past]).swapaxes(0, 1)
        limits = np.array([estimate.prevalence, estimate.prevalence_low, estimate.prevalence_high])
        return widened(
            limits, Record(said, truth, variance, self.case.history.delay), estimate.confidence_level
        )

    @cached_property
    def regret(self) -> float:
        """The share of the log-loss that following the label-free estimate has lately cost, beyond chance."""
        own, source, shares = own_bias(self.case.holdout), self.case.holdout.source_prevalence, []
        # While a class is absent the loss is near 0, and any trifle would be most of it.
        least = self.case.holdout.log_loss * Rule.USUAL_LOSS.is_on
        for batch, rows in zip(self.batches, self.rows, strict=True):
            if batch.record.prevalence is None:
                shares.append(0.0)
                continue
            mix = tuned_mix(np.array(batch.record.prevalence), np.array(batch.record.high), source)
            followed, best = (rows.log_loss(bias) + 1e-12 for bias in (own + np.log(mix / source), rows.bias))
            shares.append((followed - best - (len(own) - 1) / (2 * rows.size)) / max(followed, least))
        return max(float(np.average(shares, weights=recency(self.rows, rate))) for rate in (FAST, _RECENT))

    def excess_loss(self, transform: Transform | None = None) -> Gain:
        """Return the recent log-loss above what label shift would leave, by default at the best weights."""
        holdout, gains = self.case.holdout, []
        for batch, rows in zip(self.batches, self.rows, strict=True):
            scores = transform.apply(rows.at(own_bias(holdout))) if transform else rows.at(rows.bias)
            expected = np.full(scores.shape, max(batch.expected_loss, holdout.log_loss))
            gains.append(gain_on_labels(log_losses(scores), expected, rows.labels, scores, rows.weights))
        return mean_gain(gains, recency(self.rows, FAST).tolist())

    @cached_property
    def is_disputed(self) -> bool:
        """Whether the latest labels deny a move that the scores showed, but are held back.

        Neither side can then be believed, which leaves the base.
        """
        labelled, source = self.case.history.labelled, self.case.holdout.source_prevalence
        arrivals = [each.arrivals for each in labelled if each.arrivals]
        if not labelled or any(each.has_changed or each.default is not None for each in arrivals):
            return False
        last, said = labelled[-1], labelled[-1].record
        if (
            last.outcome != AuditOutcome.PENDING
            or last.skew
            or not last.count
            or not said.low
            or not said.high
        ):
            return False
        shown, nearest = np.array(last.prevalence), np.clip(source, said.low, said.high)
        has_outcomes = bool((shown > 0).sum() > 1)
        return has_outcomes and bool(np.abs(shown - source).sum() < np.abs(shown - nearest).sum() / 2)

    @property
    def has_skill(self) -> bool:
        """Whether the base at its best weights has lately had less log-loss than a constant answer."""
        gains = [
            entr(batch.prevalence).sum() - rows.log_loss(rows.bias)
            for batch, rows in zip(self.batches, self.rows, strict=True)
        ]
        return bool(recency(self.rows, _RECENT) @ gains > 0)

    def without_label_shift(self, estimate: ShiftEstimate) -> BestEstimate:
        """Return the estimate of a batch that no class mix fits, while only the holdout has labels."""
        case = self.case
        return unanchored(
            estimate.prevalence,
            np.array([estimate.prevalence_low, estimate.prevalence_high, case.holdout.source_prevalence]),
            batches=1 + sum(each.fits_poorly for each in case.history.batches),
            confidence_level=estimate.confidence_level,
        )

    def best_estimate(self, estimate: ShiftEstimate | None, *, follows_scores: bool) -> BestEstimate:
        """Blend three explanations of the batch, each scored by what it said with the labels known then."""
        holdout, summary, delay = self.case.holdout, self.case.summary, self.case.history.delay
        own, fast, said = own_bias(holdout), self.forecast.fast, []
        truth = np.array([batch.prevalence for batch in self.batches])
        shares = [holdout.source_prevalence]
        shares += [
            np.average(truth[:end], axis=0, weights=recency(self.rows[:end], _RECENT))
            for end in range(1, len(truth) + 1)
        ]
        for at, (batch, rows) in enumerate(zip(self.batches, self.rows, strict=True)):
            # Some labels are known today, so an explanation is not judged by what it says with none.
            known = max(at + 1 - delay, min(at, 1))
            # The labelled rows stand in for the batch, so their own luck is taken out.
            luck = np.bincount(rows.labels, rows.weights, len(own)) / rows.size - truth[at]
            moved = rows.weights @ rows.at(own + fast[known]) / rows.size - luck
            said.append([batch.record.prevalence or moved, moved, shares[known]])
        if summary.sample is not None:
            scores, weights = summary.sample.scores, summary.sample.weights
        else:
            scores = holdout.scores_of(Predictions(np.arange(len(own)), None, len(own)))
            weights = summary.moments.counts
        moved = weights @ reweight_scores(scores, np.exp(own + fast[-1])) / summary.rows
        return blend(
            np.array([moved if estimate is None else estimate.prevalence, moved, shares[-1]]),
            Record(np.array(said), truth, np.array([batch.variance for batch in self.batches]), delay),
            rows=summary.moments.effective_rows,
            confidence_level=self.case.policy.confidence_level,
            trust=np.array([1.0, 0, 0]) if follows_scores else None,
        )


def _can_be_trusted(batch: Labelled, case: Case) -> bool:
    """A batch that was never assessed cannot be checked. One like no known batch may be flagged rows."""
    if batch.is_assessed or not Rule.FAMILIAR_HISTORY.is_on:
        return True
    if lacks_a_class(np.array(batch.prevalence), case.holdout.source_prevalence, batch.count):
        return False
    known = [
        (each.mean, each.covariance.diagonal()) for each in (case.holdout.reference, case.summary.moments)
    ]
    known += [(np.array(past.mean), np.array(past.variance)) for past in case.history.batches]
    return any(resembles(batch.record.mean, mean, variance, within=1.0) for mean, variance in known)
