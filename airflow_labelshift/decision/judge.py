"""Whether one model beats another. Forecasts, promotions, confirmations and withdrawals all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from msgspec import Struct, structs

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices, group_sums
from airflow_labelshift.stats.costs import given_costs, within_capacity
from airflow_labelshift.stats.gain import ONE_SIDED_95, Gain, gain_at_mix, gain_on_labels, mean_gain
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, own_bias
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, SMALLEST_WEIGHT, Loss, reweight_scores
from airflow_labelshift.stats.predictions import Measurement, Predictions, concatenate
from airflow_labelshift.stats.segments.harms import harms_at_mixes, harms_on_labels
from airflow_labelshift.stats.segments.mixes import SegmentResult

# Leaves every weight above the floor that a model is built with, so that it gets exactly these.
_LEAST_OF_SOURCE = 2 * SMALLEST_WEIGHT
# About the mean of a share that is estimated at 0, of which the upper limit is all that is known.
_OF_UPPER_LIMIT = 0.25


class Margin(Struct, frozen=True):
    """What it takes to win: a gain of `min_gain` of the loss, and of more than so many standard errors."""

    min_gain: float = 0.0
    standard_errors: float = ONE_SIDED_95

    def is_met_by(self, gain: Gain) -> bool:
        if self.standard_errors < 0:
            return gain.value >= self.standard_errors * gain.standard_error
        least = self.standard_errors * gain.standard_error if Rule.SURE_GAIN.is_on else 0
        return gain.value > least and gain.share >= self.min_gain


NOT_SURELY_WORSE = Margin(standard_errors=-ONE_SIDED_95)


class Trial(Struct, frozen=True, kw_only=True):
    """The rows on which a candidate is judged, and what it must gain there. It holds no rows, and is stored.

    Attributes
    ----------
    batches
        Labelled batches: each one's share, by its key.
    prevalence, covariance
        Or else the class mix to which the holdout is reweighted, and the error of that mix.
    tuned_to
        The candidate's own mix, if it came from the same estimate and so shares its errors.
    apart
        The segments whose holdout rows are reweighted to a mix of their own.
    capacity, growth
        The share of a batch that can be acted on; and by cost column, the batch's amounts over the holdout's.
    """

    margin: Margin
    batches: dict[str, float] = {}
    prevalence: Floats | None = None
    covariance: Floats | None = None
    tuned_to: Floats | None = None
    apart: tuple[str, ...] = ()
    capacity: float | None = None
    growth: dict[str, float] = {}


def tuned_mix(prevalence: Floats, high: Floats, source: Floats) -> Floats:
    """Return the mix to tune a correction to, given an estimate and its upper limits.

    A weight of 0 would stop the model from ever predicting a class that one batch merely failed to show.
    """
    floor = np.clip(_OF_UPPER_LIMIT * high * Rule.FLOOR_OF_A_SHARE.is_on, _LEAST_OF_SOURCE * source, source)
    mix = np.maximum(prevalence, floor)
    return np.asarray(mix / mix.sum())


@dataclass(frozen=True, eq=False)
class Stratum:
    """Some of an `EvalSet`'s rows, which count for `share`: a labelled batch, or holdout rows at a `mix`."""

    rows: Indices
    share: float
    weights: Floats
    mix: Floats | None = None
    covariance: Floats | None = None


@dataclass(frozen=True, eq=False)
class EvalSet:
    """Labelled and weighted rows on which to compare two models.

    Attributes
    ----------
    predictions
        The base's.
    protected
        The segments whose loss must not surely rise.
    keeps_offset
        Whether probabilities are judged as they are, with the base's own offset left in.
    """

    holdout: Holdout
    trial: Trial
    predictions: Predictions
    labels: Indices
    strata: Sequence[Stratum]
    protected: Sequence[SegmentResult] = ()
    keeps_offset: bool = False

    @cached_property
    def weights(self) -> Floats:
        """Each row's share of the whole."""
        weights = np.zeros(len(self.labels))
        for each in self.strata:
            weights[each.rows] = each.share * each.weights / each.weights.sum()
        return np.asarray(weights / weights.sum())

    def as_acted_on(self, model: Predictions) -> Predictions:
        """Return a model's predictions on these rows, with their costs and within the capacity."""
        trial, positive = self.trial, self.holdout.measurement.positive
        columns = {name: each * trial.growth.get(name, 1) for name, each in self.predictions.columns.items()}
        predicted = model.predicted.copy()
        # Each labelled batch has a queue of its own, while a batch's segments share one.
        queues = [each.rows for each in self.strata] if trial.batches else [np.arange(len(model))]
        for rows in queues if trial.capacity else ():
            queued = within_capacity(model.take(rows), self.weights[rows], trial.capacity, positive)
            predicted[rows] = queued.predicted
        return replace(model, predicted=predicted, columns=columns)

    @cached_property
    def posteriors(self) -> Floats:
        """The chance of each label, by the holdout's calibration. Without probabilities, the label itself."""
        calibration, scores = self.holdout.calibration, self.predictions.scores
        if calibration is None or scores is None or not Rule.EXPECTED_LABELS.is_on:
            return np.asarray(np.eye(self.predictions.n_classes)[self.labels])
        is_holdout = self.predictions is self.holdout.predictions
        return self.holdout.posteriors if is_holdout else calibration.posteriors(scores)


def on_holdout(
    holdout: Holdout, trial: Trial, segments: Sequence[SegmentResult] = (), *, rows: Labels | None = None
) -> EvalSet:
    """Return the holdout at the trial's mix. `rows` are its rows in another order, as when read again."""
    assert trial.prevalence is not None
    labels, predictions = (rows.labels, rows.predictions) if rows else (holdout.labels, holdout.predictions)
    apart = [each for each in segments if str(each.name) in trial.apart]
    groups = np.full(len(labels), -1)
    if apart and predictions.segments:
        groups = predictions.segments.among([str(each.name) for each in apart])

    def stratum(group: int, share: float, mix: Floats, covariance: Floats | None) -> Stratum:
        own = np.flatnonzero(groups == group)
        weights = np.maximum(mix, 1e-12)[labels[own]] / np.bincount(labels[own])[labels[own]]
        return Stratum(own, share, weights, mix, covariance)

    rest_rows = sum(each.rows for each in segments) - sum(each.rows for each in apart) if apart else 1
    strata = [stratum(-1, rest_rows, trial.prevalence, trial.covariance)]
    strata += [stratum(at, each.rows, each.prevalence, each.covariance) for at, each in enumerate(apart)]
    return EvalSet(holdout, trial, predictions, labels, [each for each in strata if len(each.rows)])


def on_labels(holdout: Holdout, trial: Trial, batches: dict[str, Labels]) -> EvalSet:
    """Return those `batches` that the trial names. Each one's weights sum to its independent rows."""
    used = {key: rows for key, rows in batches.items() if key in trial.batches}
    ends = np.cumsum([len(rows.labels) for rows in used.values()])
    strata = [
        Stratum(np.arange(end - len(rows.labels), end), trial.batches[key], rows.weights)
        for (key, rows), end in zip(used.items(), ends, strict=True)
    ]
    predictions = concatenate(rows.predictions for rows in used.values())
    labels = np.concatenate([rows.labels for rows in used.values()])
    return EvalSet(holdout, trial, predictions, labels, strata)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The answer to "does the candidate beat the serving model".

    Attributes
    ----------
    saved
        The loss that the candidate saves on each row.
    alert_rates
        The share of the rows that each of the two predicts as the positive class.
    harms
        The protected segments whose loss surely rises, each with the share by which it does, worst first.
    """

    gain: Gain
    margin: Margin
    loss: Loss
    saved: Floats = field(repr=False)
    alert_rates: tuple[float, float]
    harms: dict[str, float]

    @property
    def wins(self) -> bool:
        return self.margin.is_met_by(self.gain) and not self.harms


def compare(candidate: Predictions, serving: Predictions, rows: EvalSet, policy: Policy) -> Comparison:
    """Return how much lower the loss is under `candidate` than under `serving`, with a standard error.

    Both are predictions on `rows`, so the error is that of the paired difference. If either has no
    probabilities, they are compared by their errors or costs.
    """
    has_scores = candidate.scores is not None and serving.scores is not None
    policy = policy if has_scores or policy.judges_decisions else replace(policy, metric="error_rate")
    is_raw = rows.keeps_offset or not has_scores
    loss = Loss.of(policy, serving.n_classes) if is_raw else loss_for(rows.holdout, policy)
    before, after = (loss.by_label(rows.as_acted_on(model)) for model in (serving, candidate))
    gain = _gain(before, after, candidate, serving, rows)
    if has_scores and gain.value > 0 and (optimism := _optimism(rows)):
        # It is known for log-loss, and the same share is taken off any other metric.
        in_logs = gain
        if policy.metric != "log_loss":
            logs = loss_for(rows.holdout, Policy())
            in_logs = _gain(logs.by_label(serving), logs.by_label(candidate), candidate, serving, rows)
        gain = replace(gain, value=gain.value * max(1 - optimism / max(in_logs.value, 1e-300), 0.0))
    before, after = (table[np.arange(len(rows.labels)), rows.labels] for table in (before, after))
    positive = rows.holdout.measurement.positive
    rates = [float(rows.weights @ (model.predicted == positive)) for model in (serving, candidate)]
    harms = _harms(before, after, rows)
    if harms and rows.trial.capacity:  # To lose places in the queue to likelier rows is no harm.
        free = replace(rows, trial=structs.replace(rows.trial, capacity=None))
        old, new = (loss.by_row(free.as_acted_on(model), rows.labels) for model in (serving, candidate))
        harms = _harms(old, new, rows)
    return Comparison(gain, rows.trial.margin, loss, before - after, (rates[0], rates[1]), harms)


def forecast(candidate: Transform, serving: Transform, rows: EvalSet, policy: Policy) -> Comparison:
    """Compare two transforms of the base's scores, before any model is built."""
    base = scored(rows.holdout, rows.predictions)
    return compare(served(rows.holdout, candidate, base), served(rows.holdout, serving, base), rows, policy)


def loss_for(holdout: Holdout, policy: Policy) -> Loss:
    """Return the loss by which models are compared.

    The base's own offset is taken out, so that undoing the user's class weights never counts as a gain.
    Costs, cut-offs and capacities were chosen for the scores as they are, so those decisions are judged so.
    """
    is_as_decided = policy.metric == "cost" or (
        policy.judges_decisions and (policy.capacity or decision_rule(holdout).threshold is not None)
    )
    return Loss.of(policy, len(holdout.classes), offset=None if is_as_decided else holdout.offset)


def served(holdout: Holdout, transform: Transform, base: Predictions) -> Predictions:
    """Return what a model that applies `transform` predicts on rows where the base predicts `base`."""
    scores = holdout.scores_of(base)
    if transform.is_identity:
        return replace(base, scores=scores)
    scores = transform.apply(scores, base.segments)
    return replace(base, predicted=decision_rule(holdout).decide(scores), scores=scores)


def scored(holdout: Holdout, base: Predictions) -> Predictions:
    """Return `base` with probabilities. A bare prediction stands for the holdout rows that got it."""
    return base if base.scores is not None else decided(holdout, holdout.scores_of(base)).on_rows_of(base)


def decided(holdout: Holdout, scores: Floats) -> Predictions:
    """Return probabilities with the class that the base would predict from each row of them."""
    return Predictions(decision_rule(holdout).decide(scores), scores, scores.shape[1])


def decision_rule(holdout: Holdout) -> Measurement:
    """Return how the base decides. A cut inside a binary model shows in its holdout predictions."""

    def find() -> Measurement:
        measurement, scores, predicted = (
            holdout.measurement,
            holdout.predictions.scores,
            holdout.predictions.predicted,
        )
        if scores is None or scores.shape[1] > 2 or (measurement.decide(scores) == predicted).all():
            return measurement
        is_alert = predicted == measurement.positive
        below, above = (scores[side, measurement.positive] for side in (~is_alert, is_alert))
        if not len(below) or not len(above) or below.max() >= above.min():
            return measurement
        return replace(measurement, threshold=float(below.max() + above.min()) / 2)

    return holdout.derived("cut", find)


def _gain(before: Floats, after: Floats, candidate: Predictions, serving: Predictions, rows: EvalSet) -> Gain:
    holdout = rows.holdout
    if rows.trial.batches:  # The holdout's calibration is what labels put in question.
        midway = np.sqrt(holdout.scores_of(candidate) * holdout.scores_of(serving)) + SMALLEST_PROBABILITY
        posteriors = reweight_scores(midway, np.exp(own_bias(holdout)))
    else:
        posteriors = rows.posteriors
    posteriors, gains = given_costs(posteriors, rows.predictions.columns, rows.labels, rows.weights), []
    for each in rows.strata:
        own = before[each.rows], after[each.rows], rows.labels[each.rows], posteriors[each.rows]
        if each.mix is None:
            gains.append(gain_on_labels(*own, each.weights))
        else:
            effect = float(each.mix @ (holdout.class_rows / holdout.effective_class_rows))
            gains.append(
                gain_at_mix(*own, prevalence=each.mix, covariance=each.covariance, design_effect=effect)
            )
    return mean_gain(gains, [each.share for each in rows.strata])


def _optimism(rows: EvalSet) -> float:
    """Return the log-loss by which a mix looks too good on the estimate that it came from."""
    holdout, mix, covariance = rows.holdout, rows.trial.tuned_to, rows.trial.covariance
    if mix is None or covariance is None or not Rule.OPTIMISM.is_on:
        return 0.0
    mean_posteriors = group_sums(holdout.posteriors_at(mix), holdout.labels, len(mix))
    slopes = (np.eye(len(mix)) - mean_posteriors / holdout.class_rows[:, None]) / mix
    return max(float((slopes * covariance).sum()), 0.0)


def _harms(before: Floats, after: Floats, rows: EvalSet) -> dict[str, float]:
    segments = rows.predictions.segments
    if segments is None or not rows.protected:
        return {}
    if not rows.trial.batches:
        return harms_at_mixes(rows.protected, segments, rows.labels, before, after)
    shares = np.array([each.share for each in rows.strata])
    worth = shares.sum() ** 2 / (shares**2 @ [1 / each.weights.sum() for each in rows.strata])
    harms = harms_on_labels(segments, rows.weights, before, after, worth=worth)
    keys = {str(each.name) for each in rows.protected}
    return {key: share for key, share in harms.items() if key in keys}
