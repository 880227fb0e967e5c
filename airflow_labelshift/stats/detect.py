"""Two-sample tests between the predictions on a reference and on a batch."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtrc, gammainc

from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.stats.arrays import whitener
from airflow_labelshift.stats.classes import (
    Label,
    as_array,
    distinct_labels,
    match_labels,
    resolve_classes,
    show,
    sort_labels,
)
from airflow_labelshift.stats.entities import bucket_sums, design_effects, entity_buckets
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.predictions import (
    Measurement,
    Predictions,
    holds_scores,
    is_lone_score,
    parse_predictions,
)
from airflow_labelshift.stats.summary import Moments, measure_moments, pool_covariance, pool_third

_METHODS = ("auto", "score", "chi2", "ks")
# Up to here SciPy's two-sample test is exact.
_EXACT_KS_ROWS = 10_000
# From this expected count up, a chi-square test of a count at 0.05 rejects at most about 6% of the time.
_SPARSE_COUNT = 3


@dataclass(frozen=True)
class ShiftTest:
    """The result of testing one batch against a reference: the test's name, statistic and p-value."""

    method: str
    statistic: float
    pvalue: float


def detect_shift(
    holdout: Any,
    target: Any,
    *,
    method: str = "auto",
    classes: Sequence[Label] | None = None,
    threshold: float | None = None,
    positive_class: Label | None = None,
    y_true: Any = None,
    source_prevalence: Any = None,
    holdout_entity: Any = None,
    target_entity: Any = None,
) -> ShiftTest:
    """Test whether a model's predictions on a batch differ from those on the holdout.

    Parameters
    ----------
    holdout, target
        n predicted labels, an n x k array of probabilities, or those of the positive class of two.
    method
        "score" compares mean probabilities; "chi2" and "ks" compare predicted classes. "auto" is
        "score" where both sides have probabilities, and otherwise "chi2"; where one side expects under
        three rows of a class, it also raises the p-value to the chance of such rows.
    classes
        The order of the columns. Needed only to relate labels to columns.
    threshold
        Where a binary model is cut.
    positive_class
        The class whose score is cut. By default the last.
    y_true, source_prevalence
        The labels of a rebalanced holdout, and the mix to weight it back to.
    holdout_entity, target_entity
        An id per row, where one entity has many rows.

    Examples
    --------
    >>> round(detect_shift([0] * 90 + [1] * 10, [0] * 70 + [1] * 30).pvalue, 5)
    0.00041
    """
    if source_prevalence is not None and y_true is None:
        raise ConfigurationError("source_prevalence reweights the holdout by class, so give y_true as well.")
    if classes is None and y_true is None:
        classes = _infer_classes(as_array(holdout), as_array(target))
    measurement = Measurement(
        resolve_classes(y_true, classes),
        threshold=threshold,
        positive_class=positive_class,
        source_prevalence=source_prevalence,
    )
    if y_true is None:
        reference = _moments(parse_predictions(holdout, measurement), holdout_entity)
    else:
        reference = holdout_from_arrays(y_true, holdout, measurement, entity=holdout_entity).reference
    return compare_moments(
        reference, _moments(parse_predictions(target, measurement), target_entity), method=method
    )


def compare_moments(reference: Moments, batch: Moments, *, method: str = "auto") -> ShiftTest:
    """Test a batch against a reference, counting the noise of both.

    The statistic is `D' S^+ D / (1 / n + 1 / m)`, with D the gap between the mean scores and S the pooled
    covariance. It is chi-square with the rank of S.
    """
    if method not in _METHODS:
        raise ConfigurationError(f"method is {method!r}; it must be one of {show(_METHODS)}.")
    if not reference.rows or not batch.rows:
        raise DataError(
            f"The reference has {reference.rows:,} rows and the batch {batch.rows:,}. "
            "A test needs rows on both sides."
        )
    if reference.n_classes != batch.n_classes:
        raise DataError(
            f"The reference has {reference.n_classes} classes and the batch {batch.n_classes}. "
            "Score both with the same model."
        )
    soft = reference.has_scores and batch.has_scores
    chosen = method if method != "auto" else "score" if soft else "chi2"
    if chosen != "score" or not soft:
        reference, batch = reference.hard(), batch.hard()
    statistic, pvalue = (_ks_test if chosen == "ks" else _mean_test)(reference, batch)
    if method == "auto":
        pvalue = max(pvalue, _chance_of_rare_rows(reference, batch, statistic))
    return ShiftTest(chosen, statistic, pvalue)


def _mean_test(reference: Moments, batch: Moments) -> tuple[float, float]:
    """Return the statistic and p-value for equal means. On one-hot rows it is Pearson's chi-square test."""
    n, m = reference.effective_rows, batch.effective_rows
    # Pooled, since a small batch may hold no row of a rare class and so understate its own variance.
    white = (batch.mean - reference.mean) @ whitener(pool_covariance(reference, batch, n / (n + m)))
    statistic = float(white @ white / (1 / n + 1 / m))
    return statistic, float(chdtrc(len(white), statistic)) if len(white) else 1.0


def _chance_of_rare_rows(reference: Moments, batch: Moments, statistic: float) -> float:
    """The chance that a few stray rows of one rare class would reach the statistic on their own.

    Chi-square takes one such row in a small batch for proof, and then rejects up to 16% of quiet batches.
    Here each class's mean score counts as the Poisson count that has the same skewness.
    """
    n, m = reference.effective_rows, batch.effective_rows
    variances = np.diag(pool_covariance(reference, batch, n / (n + m))) * (1 / n + 1 / m)
    thirds = pool_third(reference, batch, n / (n + m)) * (1 / m**2 - 1 / n**2)
    sparse = (variances**3 < _SPARSE_COUNT * thirds**2) & (variances > 1e-30)
    # The commonest class only mirrors the others.
    sparse[(n * reference.mean + m * batch.mean).argmax()] = False
    expected = variances[sparse] ** 3 / thirds[sparse] ** 2
    return float(1 - np.prod(1 - gammainc(expected + np.sqrt(statistic * expected), expected)))


def _ks_test(reference: Moments, batch: Moments) -> tuple[float, float]:
    """Kolmogorov-Smirnov on the position of the predicted class."""
    from scipy import stats  # Takes most of a second to import, and no other test needs it.

    sides = (reference, batch)
    if all(side.design_effect == 1 and side.rows <= _EXACT_KS_ROWS for side in sides):
        rows = (np.repeat(np.arange(side.n_classes), np.rint(side.counts).astype(int)) for side in sides)
        with warnings.catch_warnings():
            # SciPy then gives the asymptotic p-value, which is all that a caller could do.
            warnings.filterwarnings("ignore", "ks_2samp: Exact calculation unsuccessful")
            result = stats.ks_2samp(*rows)
        return float(result.statistic), float(result.pvalue)
    statistic = float(np.abs(np.cumsum(reference.mean - batch.mean)).max())
    n, m = reference.effective_rows, batch.effective_rows
    return statistic, float(np.clip(stats.kstwo.sf(statistic, max(round(n * m / (n + m)), 1)), 0, 1))


def _moments(predictions: Predictions, entity: Any) -> Moments:
    moments = measure_moments(predictions)
    if entity is None:
        return moments
    sums = bucket_sums(predictions, entity_buckets(entity, len(predictions)))
    effect, _ = design_effects(sums, moments.covariance)
    return replace(moments, design_effect=effect)


def _infer_classes(holdout: np.ndarray[Any, Any], target: np.ndarray[Any, Any]) -> Sequence[Label]:
    for side in (holdout, target):
        if holds_scores(side):
            return range(side.shape[1])
    if is_lone_score(holdout) or is_lone_score(target):
        return range(2)
    known, _ = distinct_labels(holdout, what="The holdout's predictions")
    seen, _ = distinct_labels(target, what="The batch's predictions")
    new = [label for label, position in zip(seen, match_labels(seen, known), strict=True) if position < 0]
    found = sort_labels([*known, *new])
    if len(known) > 1 and seen and len(new) == len(seen):
        raise DataError(
            f"The predictions are {show(known)} on the holdout and {show(seen)} on the batch, with nothing "
            "in common. Use the same labels for both, or list them all in `classes`."
        )
    # A test between two constant sides is valid, and an unused class changes nothing.
    return found if len(found) > 1 else [*found, *(f"{found} unused {i}" for i in range(2 - len(found)))]
