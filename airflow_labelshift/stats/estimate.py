"""The class mix of an unlabelled batch, and the importance weights that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from airflow_labelshift.errors import ConfigurationError, DataError, InseparableClassesError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.bbse import bbse, bbse_soft
from airflow_labelshift.stats.classes import Label, resolve_classes, show
from airflow_labelshift.stats.efficient import efficient
from airflow_labelshift.stats.holdout import Holdout, holdout_from_arrays, measure_separations
from airflow_labelshift.stats.intervals import LabelAdvice, Uncertainty, advise_labels, weight_interval
from airflow_labelshift.stats.mlls import mlls
from airflow_labelshift.stats.predictions import Measurement, Predictions, parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, summarize

# Each takes a holdout and a batch's summary, and returns a `Solution`.
ESTIMATORS = {"bbse": bbse, "bbse-soft": bbse_soft, "mlls": mlls, "efficient": efficient}


@dataclass(frozen=True, eq=False)
class ShiftEstimate:
    """A batch's estimated class mix. Per-class arrays follow `classes`.

    Attributes
    ----------
    prevalence, weights
        Each class's share of the batch, and that over `source_prevalence`. `*_low` and `*_high` are the
        limits of their intervals, and `covariance` is that of `prevalence`.
    joint, sigma_min
        `joint[i, j]` is the source's share of rows predicted i with label j; and its least singular value.
    separation
        How well the model tells the classes apart, in standard errors. Under 4, do not rely on the estimate.
    advice
        The labels that would narrow the intervals most.
    pooled
        In a gate's estimate, the groups of classes that were measured as one.
    """

    classes: tuple[Label, ...]
    source_prevalence: Floats
    joint: Floats = field(repr=False)
    sigma_min: float
    prevalence: Floats
    prevalence_low: Floats
    prevalence_high: Floats
    weights: Floats
    weights_low: Floats
    weights_high: Floats
    method: str
    covariance: Floats = field(repr=False)
    separation: float
    confidence_level: float = 0.95
    advice: LabelAdvice | None = None
    pooled: tuple[tuple[Label, ...], ...] = ()


def estimate_shift(
    y_true: Any,
    holdout: Any,
    target: Any,
    *,
    classes: Sequence[Label] | None = None,
    method: str = "auto",
    confidence_level: float = 0.95,
    source_prevalence: Any = None,
    threshold: float | None = None,
    positive_class: Label | None = None,
    holdout_entity: Any = None,
    target_entity: Any = None,
) -> ShiftEstimate:
    """Estimate the class mix of an unlabelled batch from a model's predictions.

    Parameters
    ----------
    y_true
        The labels of the holdout, on which the model was never trained.
    holdout, target
        n predicted labels, or an n x k array of probabilities whose columns follow `classes`. Of two
        classes, the positive one's probabilities will do.
    classes
        By default the sorted labels of `y_true`.
    method
        "bbse", "bbse-soft", "mlls" or "efficient". "auto" is "efficient" where both sides have
        probabilities, and otherwise "bbse".
    confidence_level
        Of each class's interval on its own.
    source_prevalence
        The mix that the model was deployed for, if the holdout was rebalanced: {label: share}, shares in
        the order of `classes`, or the positive class's share.
    threshold
        Where a binary model is cut.
    positive_class
        The class whose score is cut. By default the last.
    holdout_entity, target_entity
        An id per row, where one entity has many rows.

    Raises
    ------
    InseparableClassesError
        If some change of mix leaves the predictions exactly as they were.

    Examples
    --------
    >>> y_true = [0] * 100 + [1] * 100
    >>> holdout = [0] * 90 + [1] * 10 + [0] * 20 + [1] * 80
    >>> estimate_shift(y_true, holdout, [0] * 340 + [1] * 660).prevalence.round(3).tolist()
    [0.2, 0.8]
    """
    measurement = Measurement(
        resolve_classes(y_true, classes),
        threshold=threshold,
        positive_class=positive_class,
        source_prevalence=source_prevalence,
    )
    measured = holdout_from_arrays(y_true, holdout, measurement, entity=holdout_entity)
    summary = summarize(parse_predictions(target, measurement), entity=target_entity)
    return estimate_from_summary(measured, summary, method=method, confidence_level=confidence_level)


def estimate_from_summary(
    holdout: Holdout, summary: BatchSummary, *, method: str = "auto", confidence_level: float = 0.95
) -> ShiftEstimate:
    """Do what `estimate_shift` does, for a measured holdout and a summarised batch."""
    if not isinstance(confidence_level, Real) or not 0 < confidence_level < 1:
        raise ConfigurationError(f"confidence_level is {confidence_level!r}; it must be between 0 and 1.")
    method = _choose_method(method, holdout, summary)
    _check_batch(holdout, summary)
    used = holdout.hard() if method == "bbse" else holdout
    _check_separable(used)
    solution = ESTIMATORS[method](used, summary)
    uncertainty = Uncertainty(solution, summary)
    low, high = uncertainty.interval(confidence_level)
    return ShiftEstimate(
        **_per_class_fields(holdout, solution.prevalence, low, high, confidence_level),
        method=method,
        covariance=uncertainty.covariance,
        separation=used.separation,
        confidence_level=float(confidence_level),
        advice=advise_labels(used, uncertainty),
    )


def _per_class_fields(
    holdout: Holdout, prevalence: Floats, low: Floats, high: Floats, confidence_level: float
) -> dict[str, Any]:
    """Return the fields of a `ShiftEstimate` that follow from the holdout, a mix and its interval."""
    weights_low, weights_high = weight_interval(holdout, prevalence, low, high, confidence_level)
    return {
        "classes": holdout.classes,
        "source_prevalence": holdout.source_prevalence.copy(),
        "joint": holdout.joint.copy(),
        "sigma_min": holdout.sigma_min,
        "prevalence": prevalence,
        "prevalence_low": low,
        "prevalence_high": high,
        "weights": prevalence / holdout.source_prevalence,
        "weights_low": weights_low,
        "weights_high": weights_high,
    }


def _choose_method(method: str, holdout: Holdout, summary: BatchSummary) -> str:
    if method not in ("auto", *ESTIMATORS):
        raise ConfigurationError(f"method is {method!r}; it must be one of {show(['auto', *ESTIMATORS])}.")
    soft = holdout.predictions.scores is not None and summary.moments.has_scores
    if method == "auto":
        return "efficient" if soft else "bbse"
    if method != "bbse" and not soft:
        raise ConfigurationError(
            f"method {method!r} needs probabilities for both the holdout and the batch, but got labels. "
            "Give probabilities, or use method 'bbse'."
        )
    return method


def _check_batch(holdout: Holdout, summary: BatchSummary) -> None:
    if not summary.rows:
        raise DataError("The batch has 0 rows, so it has no class mix. Check the batch's source.")
    if summary.moments.n_classes != len(holdout.classes):
        raise DataError(
            f"The holdout has {len(holdout.classes)} classes and the batch {summary.moments.n_classes}. "
            "Score both with the same model."
        )


def _check_separable(holdout: Holdout) -> None:
    if holdout.separation > 0:
        return
    if holdout.predictions.scores is None and holdout.never_predicted:
        raise InseparableClassesError(
            f"On the holdout the model never predicts {show(holdout.never_predicted)}, out of the classes "
            f"{show(holdout.classes)}, so no mix can be estimated from predicted labels. "
            "Use probabilities, another threshold or a larger holdout."
        )
    first, second = holdout.confused_classes
    raise InseparableClassesError(
        f"On the holdout the predictions do not tell class {first!r} from class {second!r}, so no mix can be "
        "estimated. Merge those classes, or use a model that separates them."
    )


@dataclass(frozen=True, eq=False)
class Pools:
    """Classes merged into pools. `groups` has each class's pool, and `holdout` has the pools as classes."""

    groups: Indices
    holdout: Holdout


def find_pools(holdout: Holdout, *, min_separation: float) -> Pools | None:
    """Merge the classes that the model cannot tell apart, so that they do not hide the others.

    Return None if only one pool would be left.
    """
    pools = Pools(np.arange(len(holdout.classes)), holdout)
    while (joined := pools.holdout).separation < min_separation:
        k = len(joined.classes)
        changes = measure_separations(joined.predictions, joined.labels, joined.effective_class_rows, count=k)
        weak = [change.confused for change in changes[1:] if change.z < min_separation]
        pairs = np.array([changes[0].confused, *weak])
        links = coo_array((np.ones(len(pairs)), tuple(pairs.T.astype(np.int32))), shape=(k, k))
        count, groups = connected_components(links, directed=False)
        if count == 1:  # Pooling one pair may be enough, where all at once would leave nothing.
            first, second = pairs[0]
            merged = np.where(np.arange(k) == second, first, np.arange(k))
            count, groups = k - 1, np.unique(merged, return_inverse=True)[1]
        if count == 1:
            return None
        groups = groups[pools.groups].astype(np.intp)
        pools = Pools(groups, _pooled(holdout, groups))
    return pools


def estimate_in_pools(
    holdout: Holdout, pools: Pools, summary: BatchSummary, *, method: str, confidence_level: float
) -> ShiftEstimate:
    """Estimate each pool's share, and split it among its classes in their source proportions.

    A pooled class's interval runs from 0 to the pool's upper limit.
    """
    groups, source = pools.groups, holdout.source_prevalence
    found = estimate_from_summary(
        pools.holdout, summary.pooled(groups), method=method, confidence_level=confidence_level
    )
    parts, is_alone = source / found.source_prevalence[groups], np.bincount(groups)[groups] == 1
    prevalence = found.prevalence[groups] * parts
    low, high = found.prevalence_low[groups] * is_alone, found.prevalence_high[groups]
    members = (np.flatnonzero(groups == group) for group in np.unique(groups[~is_alone]))
    return replace(
        found,
        **_per_class_fields(holdout, prevalence, low, high, confidence_level),
        covariance=found.covariance[np.ix_(groups, groups)] * np.outer(parts, parts),
        advice=None,
        pooled=tuple(tuple(holdout.classes[at] for at in pool) for pool in members),
    )


def _pooled(holdout: Holdout, groups: Indices) -> Holdout:
    count, scores = groups.max() + 1, holdout.predictions.scores
    joins, stated = np.eye(count)[groups], holdout.stated_prevalence
    return Holdout(
        Measurement(range(count), scored=scores is not None),
        groups[holdout.labels],
        Predictions(groups[holdout.predictions.predicted], None if scores is None else scores @ joins, count),
        None if stated is None else stated @ joins,
        holdout.entity_buckets,
    )
