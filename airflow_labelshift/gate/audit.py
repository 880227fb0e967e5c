"""What a past batch's labels say of its estimate, and of the assumption behind it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.gate import reasons
from airflow_labelshift.gate.class_match import ClassMatch, match_classes
from airflow_labelshift.gate.documents import json_number, json_numbers
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Predictions

MIN_LABELS = 30
# With enough labels any difference is significant; these say when one matters.
_MATERIAL_DISTANCE = 0.05
_MATERIAL_ERROR = 0.05


class AuditOutcome(StrEnum):
    CONFIRMED = "confirmed"
    CLASSES_CHANGED = "classes_changed"
    ESTIMATE_MISSED = "estimate_missed"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, eq=False)
class Audit:
    """The labels' class shares, with 95% limits if they are a sample, beside the estimate."""

    outcome: AuditOutcome
    reason: str
    classes: tuple[Label, ...]
    rows: int
    batch_rows: int
    prevalence: Floats | None
    low: Floats | None
    high: Floats | None
    estimated: Floats | None
    accuracy: float | None
    match: ClassMatch

    @property
    def holds(self) -> bool:
        """Whether the labels bear out label shift and the estimate."""
        return self.outcome == AuditOutcome.CONFIRMED

    @property
    def error(self) -> Floats | None:
        """The estimate minus the truth."""
        return None if self.estimated is None or self.prevalence is None else self.estimated - self.prevalence

    def to_dict(self) -> dict[str, Any]:
        error, tested = self.error, self.match.pvalue is not None
        figures = {
            "labelled_rows": self.rows,
            "mean_absolute_error": None if error is None else np.abs(error).mean(),
            "max_absolute_error": None if error is None else np.abs(error).max(),
            "base_accuracy": self.accuracy,
            "match_pvalue": self.match.pvalue,
            "match_distance": np.nanmax(self.match.distances) if tested else None,
        }
        return {
            "outcome": self.outcome.value,
            "holds": self.holds,
            "reason": self.reason,
            "classes": list(self.classes),
            "batch_rows": self.batch_rows,
            "true_prevalence": json_numbers(self.prevalence),
            "true_prevalence_low": json_numbers(self.low),
            "true_prevalence_high": json_numbers(self.high),
            "estimated_prevalence": json_numbers(self.estimated),
            "error": json_numbers(error),
            "class_pvalues": json_numbers(self.match.pvalues),
            "class_distances": json_numbers(self.match.distances),
            "figures": {name: json_number(value) for name, value in figures.items()},
        }


def audit_labels(
    holdout: Holdout,
    labels: Indices,
    predictions: Predictions,
    *,
    weights: Mapping[str, Any],
    batch_rows: int,
    alpha: float = 0.05,
    design_effect: float = 1.0,
) -> Audit:
    """Audit a batch with the labels of all of its rows, or of a random sample.

    `predictions` are the base's on those rows, and `weights` is the batch's document of that name.
    `design_effect` is the batch's rows over its effective rows. `alpha` is the chance of a false finding.
    """
    _check(holdout, labels, predictions, weights, batch_rows, alpha)
    rows, k = len(labels), len(holdout.classes)
    match = match_classes(holdout, labels, predictions, design_effect=design_effect)
    estimated = None if weights["prevalence"] is None else np.array(weights["prevalence"], dtype=np.float64)
    truth = low = high = accuracy = missed = None
    if rows:
        truth, accuracy = (
            np.bincount(labels, minlength=k) / rows,
            float((predictions.predicted == labels).mean()),
        )
        sample = _Sample(truth, rows / design_effect, 1 - rows / batch_rows)
        low, high = sample.limits(0.05)
        missed = None if estimated is None else _worst_miss(sample, weights, alpha / 2 / (k if k > 2 else 1))
    outcome = _outcome(rows, match, missed, alpha)
    if outcome == AuditOutcome.INCONCLUSIVE or truth is None:
        reason = (
            f"There are {rows:,} labelled rows, too few to compare with the holdout (the minimum is "
            f"{MIN_LABELS}, and more for many classes). Label a larger random sample of the batch."
        )
    else:
        reason = _reason(outcome, holdout, match, truth, estimated, missed)
    return Audit(
        outcome, reason, holdout.classes, rows, batch_rows, truth, low, high, estimated, accuracy, match
    )


@dataclass(frozen=True, eq=False)
class _Sample:
    shares: Floats
    rows: float
    unlabelled_share: float

    def limits(self, alpha: float) -> tuple[Floats, Floats]:
        """Clopper and Pearson's, shrinking to nothing as the sample nears the whole batch."""
        hits, misses = self.shares * self.rows, (1 - self.shares) * self.rows
        low = np.nan_to_num(betaincinv(hits, misses + 1, alpha / 2), nan=0.0)
        high = np.nan_to_num(betaincinv(hits + 1, misses, 1 - alpha / 2), nan=1.0)
        scale = np.sqrt(self.unlabelled_share)
        return self.shares + scale * (low - self.shares), self.shares + scale * (high - self.shares)


def _worst_miss(sample: _Sample, weights: Mapping[str, Any], alpha: float) -> int | None:
    """The class whose estimate is furthest out, if any is beyond both intervals together."""
    estimated, low, high = (
        np.array(weights[f"prevalence{end}"], dtype=np.float64) for end in ("", "_low", "_high")
    )
    stretch = ndtri(1 - alpha / 2) / ndtri((1 + weights["confidence_level"]) / 2)
    true_low, true_high = sample.limits(alpha)
    error = estimated - sample.shares
    allowed = np.where(
        error > 0,
        np.hypot(stretch * (estimated - low), true_high - sample.shares),
        np.hypot(stretch * (high - estimated), sample.shares - true_low),
    )
    material = _MATERIAL_ERROR * np.minimum(sample.shares, 1 - sample.shares)
    excess = np.abs(error) - np.maximum(allowed, material)
    return int(excess.argmax()) if excess.max() > 1e-9 else None


def _outcome(rows: int, match: ClassMatch, missed: int | None, alpha: float) -> AuditOutcome:
    if rows < MIN_LABELS:
        return AuditOutcome.INCONCLUSIVE
    differs = match.pvalue is not None and match.pvalue < alpha / 2
    if differs and (missed is not None or np.nanmax(match.distances) > _MATERIAL_DISTANCE):
        return AuditOutcome.CLASSES_CHANGED
    if missed is not None:
        return AuditOutcome.ESTIMATE_MISSED
    # Fewer than ten rows a class could have shown nothing; with more, no test means that no row varied.
    untested = match.pvalue is None and rows < 10 * len(match.pvalues)
    return AuditOutcome.INCONCLUSIVE if untested else AuditOutcome.CONFIRMED


def _reason(
    outcome: AuditOutcome,
    holdout: Holdout,
    match: ClassMatch,
    truth: Floats,
    estimated: Floats | None,
    missed: int | None,
) -> str:
    index = holdout.positive
    if len(truth) > 2:
        furthest = np.abs(truth - (holdout.source_prevalence if estimated is None else estimated)).argmax()
        index = int(furthest) if missed is None else missed
    shares = f"Class {holdout.classes[index]!r} was {reasons.percent(truth[index])} of the labelled rows"
    if estimated is not None:
        shares += f" against an estimate of {reasons.percent(estimated[index])}"
    if outcome == AuditOutcome.CONFIRMED:
        return f"{shares}, and each class's scores still match the holdout's. Nothing needs doing."
    if outcome == AuditOutcome.ESTIMATE_MISSED:
        return (
            f"{shares}, which sampling error does not explain. Check that the labels are a random sample "
            "of the batch; if they are, review any correction made from this estimate."
        )
    # The largest change among those that are surest.
    changed = int(
        np.nanargmax(np.where(match.pvalues <= max(np.nanmin(match.pvalues), 1e-3), match.distances, 0))
    )
    return (
        f"{shares}, and rows of class {holdout.classes[changed]!r} no longer get the scores that they got on "
        f"the holdout ({reasons.pvalue(match.pvalues[changed])}). This is not label shift, so reweighting "
        "cannot mend it: train on recent labels and renew the holdout."
    )


def _check(
    holdout: Holdout,
    labels: Indices,
    predictions: Predictions,
    weights: Mapping[str, Any],
    batch_rows: int,
    alpha: float,
) -> None:
    if not 0 < alpha < 1:
        raise ConfigurationError(f"alpha is {alpha!r}; it must be between 0 and 1.")
    if list(weights["classes"]) != list(holdout.classes):
        raise DataError(
            f"The batch was assessed with the classes {show(weights['classes'])}, but the holdout has "
            f"{show(holdout.classes)}. Audit it against the holdout that it was assessed with."
        )
    if len(labels) != len(predictions):
        raise DataError(
            f"There are {len(labels):,} labels for {len(predictions):,} predictions. Give one each."
        )
    if len(labels) > batch_rows:
        raise DataError(
            f"There are {len(labels):,} labelled rows, but the batch had {batch_rows:,}. Give the labels of "
            "that batch alone, and check for rows that a join repeated."
        )
