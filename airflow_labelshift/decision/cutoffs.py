"""A correction as plain numbers, for a system that has only the base's scores."""

from dataclasses import replace
from datetime import datetime
from typing import Literal

import numpy as np
from msgspec import Struct, structs

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision.judge import decision_rule
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement

# Rounding moves a corrected score across the cut within this many floats of the formula's cut-off.
_NEAR = 16


class SegmentCorrection(Struct, frozen=True):
    weights: tuple[float, ...]
    threshold: float | None


class ServingCorrection(Struct, frozen=True, kw_only=True):
    """What to do to the base's raw scores, so as to decide as the serving model does.

    Attributes
    ----------
    weights
        Multiply each class's score by its weight, and predict the class with the largest product.
    positive_class, operator, threshold
        With two classes, predict the positive one where `its raw score <operator> threshold`.
    base_threshold, is_stated
        The base's cut-off, which `threshold` is without a correction; and whether the user gave it.
    segment, segments
        The column of segments, and the numbers of those that have their own.
    score_columns
        Where logged scores are: the positive class's column for two classes, and otherwise each class's.
    are_logged_raw
        False if the log has the scores of whichever version serves, to which these numbers do not apply.
    version, base_version, since
        The version that serves, the one whose scores these numbers are for, and when the first began.
    is_exact
        False if that version was refitted, so that it only comes near to these numbers.
    """

    classes: tuple[Label, ...]
    weights: tuple[float, ...]
    positive_class: Label | None = None
    operator: Literal[">", ">="] | None = None
    threshold: float | None = None
    base_threshold: float | None = None
    is_stated: bool = False
    segment: str | None = None
    segments: dict[str, SegmentCorrection] = {}
    score_columns: tuple[str, ...] = ()
    are_logged_raw: bool = True
    version: str | None = None
    base_version: str | None = None
    since: datetime | None = None
    is_exact: bool = True

    @property
    def rule(self) -> Measurement:
        """How the base decides."""
        rule = Measurement(self.classes, threshold=self.base_threshold, positive_class=self.positive_class)
        return replace(rule, segment=self.segment)


def as_numbers(transform: Transform, rule: Measurement) -> ServingCorrection:
    """Return `transform` as weights and cut-offs, for a base that decides by `rule`."""
    is_binary = len(rule.classes) == 2
    # Without a threshold, a tie goes to the first class.
    is_strict = rule.threshold is None and rule.positive == 1

    def of(own: Transform) -> SegmentCorrection:
        return SegmentCorrection(own.weights, _threshold(own, rule, is_strict) if is_binary else None)

    common = of(transform.common)
    return ServingCorrection(
        classes=tuple(rule.classes),
        weights=common.weights,
        positive_class=rule.classes[rule.positive] if is_binary else None,
        operator=(">" if is_strict else ">=") if is_binary else None,
        threshold=common.threshold,
        base_threshold=rule.threshold,
        segment=rule.segment,
        segments={key: of(each) for key, each in transform.by_segment.items()},
    )


def numbers_on(holdout: Holdout, transform: Transform) -> ServingCorrection:
    """Return `transform` as weights and cut-offs, for the base that was measured on `holdout`."""
    numbers = as_numbers(transform, decision_rule(holdout))
    return structs.replace(numbers, is_stated=holdout.measurement.threshold is not None)


def _threshold(transform: Transform, rule: Measurement, is_strict: bool) -> float:
    """Return the last raw score that is not flagged if `is_strict`, and otherwise the first that is."""
    cut, order = 0.5 if rule.threshold is None else rule.threshold, 1 if rule.positive else -1
    if transform.is_identity:
        return cut
    middle = transform.undo(np.array([[1 - cut, cut][::order]]))[0, rule.positive]
    near = np.clip(middle + np.spacing(middle) * np.arange(-_NEAR, _NEAR + 1), 0, 1)
    is_flagged = rule.decide(transform.apply(np.column_stack([1 - near, near][::order]))) == rule.positive
    return float(near[max(is_flagged.argmax() - is_strict, 0)] if is_flagged.any() else middle)
