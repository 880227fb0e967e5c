"""What a past batch's labels say of its estimate, and of the assumption behind it."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct, structs
from scipy.special import ndtri

from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.decision.labels import MIN_LABELS, UNFAIR_ALPHA, lacks_a_class, skew_limit
from airflow_labelshift.decision.performance import as_acted_on, measure_performance
from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.class_match import ClassMatch, match_classes
from airflow_labelshift.policy import AuditOutcome, Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats, finite, group_sums, listed
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.shares import Shares, estimate_shares, sampling_noise

AUDIT_ALPHA = 0.01
# With enough labels any difference is significant; these say when one matters.
_MATERIAL_DISTANCE = 0.05
_MATERIAL_ERROR = 0.05
MATERIAL_SKEW = 0.02
# Log odds that rows were chosen by class: a sample is fair up to the first. One that lacks a class must
# show itself fair by the second.
_BENEFIT_OF_DOUBT, _DOUBT_OF_ABSENCE = 1.0, 3.0
# The labels agree with an estimate if they rule out that its odds are wrong by this factor.
_AGREEMENT = 2.0
# A row is heavy if it stands for this many times as many as the lightest.
_HEAVY = 2


class SegmentLabels(Struct, frozen=True):
    """One segment's labelled rows, and the mix that they show."""

    rows: int
    prevalence: list[float]


class Audit(Struct, frozen=True, kw_only=True):
    """What the labels of a batch show. Per-class values follow `classes`.

    Attributes
    ----------
    true_prevalence
        With 95% limits where the labels are a sample. None where they are not a fair one.
    known_share
        The share of the batch's rows that have a label.
    is_expected
        Whether labels are still to come, so that the figures are those expected once they have.
    measured
        The loss, accuracy, precision, recall, AUC and calibration error of the version that served.
    """

    outcome: AuditOutcome
    holds: bool
    reason: str
    classes: tuple[Label, ...]
    batch_rows: int
    true_prevalence: list[float] | None
    true_prevalence_low: list[float] | None
    true_prevalence_high: list[float] | None
    estimated_prevalence: list[float] | None
    error: list[float] | None
    class_pvalues: list[float | None]
    class_distances: list[float | None]
    figures: dict[str, float | None]
    source: str | None = None
    measured: dict[str, float | None] = {}
    serving_version: str | None = None
    segments: dict[str, SegmentLabels] = {}
    known_share: float | None = None
    is_expected: bool = False


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled rows beside their batch. `skew` is in standard errors, and None if all rows are labelled.

    `best_shares` are helped by the batch's scores. So are `shares`, unless the sample is a plain one.
    """

    rows: Labels
    batch: BatchRecord
    shares: Shares
    best_shares: Shares
    skew: Floats | None
    is_fair: bool
    design_effect: float


@dataclass(frozen=True, eq=False)
class Skew:
    """The `gap` between some rows' mean scores and their batch's, its standard `error`, and their ratio."""

    values: Floats
    gap: Floats
    error: Floats
    skew: Floats
    design_effect: float


def require_no_more_rows(rows: Labels, batch: BatchRecord) -> None:
    if rows.count > batch.rows:
        raise DataError(
            f"There are {rows.count:,} labelled rows, but the batch had {batch.rows:,}. Give the labels of "
            "that batch alone, and check for rows that a join repeated."
        )


def skew_of(holdout: Holdout, rows: Labels, batch: BatchRecord) -> Skew:
    """Return how far the rows' scores are from the batch's. Their labels play no part."""
    predictions, k = rows.predictions, rows.predictions.n_classes
    has_scores = predictions.scores is not None and batch.has_scores
    values = predictions.scores_or_one_hot() if has_scores else np.eye(k)[predictions.predicted]
    design_effect = batch.rows / batch.effective_rows if batch.effective_rows else 1.0
    design_effect *= _repeats(holdout, predictions)
    parts = rows.weights / rows.weights.sum()
    noise, residuals = sampling_noise(parts, batch.rows) + 1e-9 * parts**2, values - parts @ values
    gap = parts @ values - np.array(batch.mean) if has_scores == batch.has_scores else np.zeros(k)
    # The larger variance: a few rows of a rare class are no sign of unfairness, and nor are none.
    variance = np.maximum(noise @ residuals**2, np.array(batch.variance) * noise.sum())
    # Where few heavy rows were drawn, those that are lacking hold the rest of the batch's variance.
    if (is_heavy := parts > parts.min() * _HEAVY).any():
        lacking = np.maximum(np.array(batch.variance) - parts @ residuals**2, 0)
        variance += lacking * noise[is_heavy].sum() / parts[is_heavy].sum()
    error = np.sqrt(variance * design_effect + 1e-300)
    is_material = np.abs(gap) > MATERIAL_SKEW * np.sqrt(batch.variance) + 1e-6
    return Skew(values, gap, error, gap / error * is_material, design_effect)


def examine_sample(holdout: Holdout, rows: Labels, batch: BatchRecord) -> Sample:
    """Tell whether the rows' scores are the batch's, as those of a fair sample must be. It needs one row."""
    found, k = skew_of(holdout, rows, batch), rows.predictions.n_classes
    is_fair, effect = bool(np.abs(found.skew).max() <= skew_limit(k)), found.design_effect
    if rows.count >= batch.rows:
        exact = Shares(np.bincount(rows.labels, rows.weights, k) / rows.weights.sum(), np.zeros(k), 0.0)
        return Sample(rows, batch, exact, exact, None, is_fair, effect)
    is_comparable = rows.predictions.scores is not None or not batch.has_scores
    if is_fair and is_comparable:
        is_fair = not _is_chosen_by_class(holdout, rows, batch, found)

    def shares(mean: Floats | None) -> Shares:
        drawn = estimate_shares(
            rows.labels, found.values, rows.weights, batch_mean=mean, batch_rows=batch.rows
        )
        return Shares(drawn.prevalence, drawn.variance * effect, drawn.step * effect)

    # The mean of a batch that is known only by these rows adds nothing to them.
    best = shares(np.array(batch.mean) if is_fair and np.abs(found.gap).max() > 1e-12 else None)
    return Sample(
        rows, batch, best if np.ptp(rows.weights) else shares(None), best, found.skew, is_fair, effect
    )


def _repeats(holdout: Holdout, predictions: Predictions) -> float:
    """How often a row is repeated, as by a join. That shows only where the holdout's scores never tie."""
    if predictions.scores is None or holdout.predictions.scores is None:
        return 1.0
    known, found = (
        np.unique(scores[:, -1], return_counts=True)[1]
        for scores in (holdout.predictions.scores, predictions.scores)
    )
    # Ties grow with the rows, so only a holdout without any can vouch for a larger sample.
    return (
        float(found @ found / found.sum())
        if len(known) > 0.99 * holdout.rows and len(predictions) <= 2 * holdout.rows
        else 1.0
    )


def _is_chosen_by_class(holdout: Holdout, rows: Labels, batch: BatchRecord, found: Skew) -> bool:
    """Where the labels disagree with the estimate: whether the rows' scores side with the labels.

    They do if rows were labelled for their class, and do not if the labels' meaning has changed.
    """
    gap, k, predictions = found.gap, len(found.gap), holdout.predictions
    drawn = estimate_shares(rows.labels, found.values, rows.weights, batch_mean=None, batch_rows=batch.rows)
    shares, (low, high) = drawn.prevalence, drawn.limits(UNFAIR_ALPHA)
    expected = np.array(batch.prevalence or holdout.source_prevalence)
    source = holdout.source_prevalence
    # Unless the scores show that a class has become rarer, it is taken to be as common as ever.
    usual = np.where(np.array(batch.high or source) >= source, np.maximum(expected, source), expected)
    lacks = lacks_a_class(shares, usual, rows.effective_rows)
    # A few heavy rows skew a share, and so put it further out by chance than its standard error suggests.
    is_near = np.abs(shares - expected) <= 3 * np.sqrt(expected * (1 - expected) / rows.effective_rows)
    if not lacks and (is_near | ((low <= expected) & (expected <= high))).all():
        return False
    values = (
        predictions.scores
        if predictions.scores is not None and batch.has_scores
        else np.eye(k)[predictions.predicted]
    )
    tilt = (shares - expected) @ (group_sums(values, holdout.labels, k) / holdout.class_rows[:, None])
    odds = ((gap**2 - (gap - tilt) ** 2) / found.error**2).sum() / 2 * (k - 1) / k
    return bool(odds > (-_DOUBT_OF_ABSENCE if lacks else _BENEFIT_OF_DOUBT))


def audit_sample(holdout: Holdout, sample: Sample, served: Labels, *, policy: Policy, alpha: float) -> Audit:
    """Audit a batch's labels. `served` is the same rows under the version that served.

    `alpha` is the chance of a false finding.
    """
    rows, batch, shares, measured = (
        sample.rows,
        sample.batch,
        sample.shares,
        _measured(holdout, served, policy, sample.batch.rows if sample.is_fair else served.count),
    )
    if not sample.is_fair:
        # Rows that were chosen by their scores still show how often those flagged were right.
        precision = measured["precision"] if len(holdout.classes) == 2 else None
        grounds = _unfair(holdout, sample, precision)
        audit = unmeasured(batch, rows, holdout, AuditOutcome.UNREPRESENTATIVE, grounds)
        return structs.replace(audit, measured={"precision": precision})
    match = match_classes(holdout, rows, design_effect=sample.design_effect)
    missed = _worst_miss(batch, shares, policy.confidence_level, alpha)
    outcome = outcome_of_shares(batch, shares, rows.count, policy.confidence_level, alpha)
    differs = match.pvalue is not None and match.pvalue < alpha / 2 and rows.count >= MIN_LABELS
    if differs and (missed is not None or np.nanmax(match.distances) > _MATERIAL_DISTANCE):
        outcome = AuditOutcome.CLASSES_CHANGED
    grounds = _grounds(outcome, holdout, match, sample, missed)
    audit = _with_shares(unmeasured(batch, rows, holdout, outcome, grounds), shares)
    figures = {
        "base_accuracy": np.average(rows.predictions.predicted == rows.labels, weights=rows.weights),
        "match_pvalue": match.pvalue,
        "match_distance": None if match.pvalue is None else np.nanmax(match.distances),
    }
    return structs.replace(
        audit,
        class_pvalues=list(map(finite, match.pvalues)),
        class_distances=list(map(finite, match.distances)),
        figures=audit.figures | {name: finite(value) for name, value in figures.items()},
        measured=measured,
        segments=_by_segment(rows),
    )


def audit_expected(
    holdout: Holdout,
    batch: BatchRecord,
    rows: Labels,
    shares: Shares,
    served: Labels | None,
    *,
    policy: Policy,
) -> Audit:
    """Audit a batch whose labels are still coming, by the mix that it is expected to end at.

    `served` has the pending rows shared out among the classes, and is None if too little is known for that.
    """
    at = _followed(holdout, batch, shares.prevalence, None)
    so_far = float(rows.weights @ (rows.labels == at) / rows.weights.sum())
    figures = {"label": holdout.classes[at], "rows": rows.count, "so_far": so_far}
    if served is None:
        return unmeasured(batch, rows, holdout, AuditOutcome.PENDING, because("pending", **figures))
    outcome = outcome_of_shares(batch, shares, rows.count, policy.confidence_level)
    estimate = batch.prevalence and because("against_estimate", share=batch.prevalence[at])
    said = because("expected_share", **figures, share=shares.prevalence[at], estimate=estimate)
    grounds = because(f"expected_{outcome.value}", shares=said)
    audit = _with_shares(unmeasured(batch, rows, holdout, outcome, grounds), shares)
    return structs.replace(audit, measured=_measured(holdout, served, policy, batch.rows), is_expected=True)


def unmeasured(
    batch: BatchRecord, rows: Labels, holdout: Holdout, outcome: AuditOutcome, why: Reason
) -> Audit:
    """Return an audit that has its outcome, and no figures from the labels but their number."""
    absent = ("mean_absolute_error", "max_absolute_error", "base_accuracy", "match_pvalue", "match_distance")
    return Audit(
        outcome=outcome,
        holds=outcome == AuditOutcome.CONFIRMED,
        reason=str(why),
        classes=holdout.classes,
        batch_rows=batch.rows,
        true_prevalence=None,
        true_prevalence_low=None,
        true_prevalence_high=None,
        estimated_prevalence=listed(batch.prevalence),
        error=None,
        class_pvalues=[None] * len(holdout.classes),
        class_distances=[None] * len(holdout.classes),
        figures={"labelled_rows": float(rows.count), **dict.fromkeys(absent)},
    )


def _with_shares(audit: Audit, shares: Shares) -> Audit:
    low, high = map(listed, shares.limits(0.05))
    audit = structs.replace(
        audit, true_prevalence=listed(shares.prevalence), true_prevalence_low=low, true_prevalence_high=high
    )
    if audit.estimated_prevalence is None:
        return audit
    error = np.array(audit.estimated_prevalence) - shares.prevalence
    sizes = {
        "mean_absolute_error": float(np.abs(error).mean()),
        "max_absolute_error": float(np.abs(error).max()),
    }
    return structs.replace(audit, error=listed(error), figures=audit.figures | sizes)


def _measured(holdout: Holdout, served: Labels, policy: Policy, batch_rows: int) -> dict[str, float | None]:
    served = as_acted_on(served, policy, batch_rows=batch_rows, positive=holdout.measurement.positive)
    positive = holdout.measurement.positive if len(holdout.classes) == 2 else None
    return measure_performance(served, policy=policy, positive=positive)


def _by_segment(rows: Labels) -> dict[str, SegmentLabels]:
    if (segments := rows.predictions.segments) is None:
        return {}
    k, counts = rows.predictions.n_classes, np.bincount(segments.codes)
    totals = np.bincount(segments.codes * k + rows.labels, rows.weights, len(counts) * k).reshape(-1, k)
    return {
        segments.keys[at]: SegmentLabels(int(counts[at]), (totals[at] / totals[at].sum()).tolist())
        for at in np.flatnonzero(counts)
    }


def _worst_miss(batch: BatchRecord, found: Shares, confidence_level: float, alpha: float) -> int | None:
    """The class whose estimate is furthest out, if any is beyond both intervals together."""
    shares, k = found.prevalence, len(found.prevalence)
    alpha = alpha / 2 / (k if k > 2 else 1)
    if batch.prevalence is None:
        return None
    estimated, low, high = np.array([batch.prevalence, batch.low, batch.high])
    stretch = ndtri(1 - alpha / 2) / ndtri((1 + confidence_level) / 2)
    true_low, true_high = found.limits(alpha)
    error = estimated - shares
    allowed = np.where(
        error > 0,
        np.hypot(stretch * (estimated - low), true_high - shares),
        np.hypot(stretch * (high - estimated), shares - true_low),
    )
    excess = np.abs(error) - np.maximum(allowed, _MATERIAL_ERROR * np.minimum(shares, 1 - shares))
    return int(excess.argmax()) if excess.max() > 1e-9 else None


def _agrees(batch: BatchRecord, found: Shares) -> bool:
    """Two one-sided tests at 5%. Of many classes, the smaller ones cannot be pinned down and need not be."""
    if batch.prevalence is None:
        return False
    shares = np.clip([batch.prevalence, *found.limits(0.1)], 1e-6, 1 - 1e-6)
    estimated, low, high = np.log(shares / (1 - shares))
    is_close = np.maximum(high - estimated, estimated - low) < np.log(_AGREEMENT)
    return bool(is_close.all() if len(low) == 2 else found.prevalence @ is_close >= 0.8)


def outcome_of_shares(
    batch: BatchRecord,
    shares: Shares,
    rows: int,
    confidence_level: float = Policy.confidence_level,
    alpha: float = AUDIT_ALPHA,
) -> AuditOutcome:
    """Return what the mix that `rows` labels show says of the batch's label-free estimate."""
    if rows < MIN_LABELS:
        return AuditOutcome.INCONCLUSIVE
    if _worst_miss(batch, shares, confidence_level, alpha) is not None:
        return AuditOutcome.ESTIMATE_MISSED
    return AuditOutcome.CONFIRMED if _agrees(batch, shares) else AuditOutcome.INCONCLUSIVE


def _followed(holdout: Holdout, batch: BatchRecord, shares: Floats, missed: int | None) -> int:
    """Return the class to speak of: the positive one of two, or else the one furthest from its estimate."""
    if len(shares) == 2:
        return holdout.measurement.positive
    furthest = np.abs(shares - np.array(batch.prevalence or holdout.source_prevalence)).argmax()
    return int(furthest) if missed is None else missed


def _grounds(
    outcome: AuditOutcome, holdout: Holdout, match: ClassMatch, sample: Sample, missed: int | None
) -> Reason:
    if sample.rows.count < MIN_LABELS:
        return because("too_few_labels", rows=sample.rows.count, least=MIN_LABELS)
    truth, estimated = sample.shares.prevalence, sample.batch.prevalence
    index = _followed(holdout, sample.batch, truth, missed)
    estimate = None if estimated is None else because("against_estimate", share=estimated[index])
    shares = because("labelled_share", label=holdout.classes[index], share=truth[index], estimate=estimate)
    if outcome != AuditOutcome.CLASSES_CHANGED:
        return because(outcome.value if estimated else "no_estimate", shares=shares)
    # The largest change among those that are surest.
    changed = int(
        np.nanargmax(np.where(match.pvalues <= max(np.nanmin(match.pvalues), 1e-3), match.distances, 0))
    )
    return because(
        "classes_changed", shares=shares, label=holdout.classes[changed], pvalue=match.pvalues[changed]
    )


def _unfair(holdout: Holdout, sample: Sample, precision: float | None) -> Reason:
    rows, k = sample.rows, len(holdout.classes)
    scores = rows.predictions.scores
    mean = np.average(
        np.eye(k)[rows.predictions.predicted] if scores is None else scores, axis=0, weights=rows.weights
    )
    at = holdout.measurement.positive if k == 2 else int(np.abs(mean - sample.batch.mean).argmax())
    shown = None if precision is None else because("flagged_precision", precision=precision)
    figures = {"label": holdout.classes[at], "labelled": mean[at], "batch": sample.batch.mean[at]}
    return because("unrepresentative", rows=rows.count, **figures, shown=shown)
