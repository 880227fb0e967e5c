"""Refitting a classifier with importance weights."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context

from airflow_labelshift.correction.boosters import is_booster
from airflow_labelshift.correction.composites import fit_any
from airflow_labelshift.correction.estimators import Trace
from airflow_labelshift.correction.rows import Rows, weighted_rows
from airflow_labelshift.correction.structure import is_foreign, layers, non_classifier_kind
from airflow_labelshift.errors import DataError, LabelShiftError, ModelError

_CHECKED_ROWS = 1000


@dataclass(frozen=True)
class Refit:
    """A weighted fit. ``method`` is "sample_weight", "priors" or "resampling", or several joined by "+"."""

    model: Any
    method: str
    warnings: tuple[str, ...]


def fit_weighted(
    estimator: Any, X: Any, y: Any, weights: Mapping[Any, float], *, sample_weight: Any = None
) -> Any:
    """Return a copy of ``estimator`` fitted so that its class odds are multiplied by ``weights``.

    Parameters
    ----------
    estimator
        A scikit-learn, LightGBM, XGBoost or CatBoost classifier, which is left unchanged. If it is fitted,
        what it tuned is kept: a search's best parameters, a threshold, an early-stopped number of trees.
    X, y
        The training data, sampled as it was for the original fit.
    weights
        ``{label: weight}`` for every class. They go on top of the estimator's class weights, and only their
        ratios matter. A weight below 0.01 is raised to that, so that no class is dropped.
    sample_weight
        The row weights of the original fit, if it had any.

    Raises
    ------
    LabelShiftError
        If the input is bad, or the estimator is one whose odds weights cannot move.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> model = fit_weighted(GaussianNB(), [[0], [1], [2], [3]], ["a", "a", "b", "b"], {"a": 1, "b": 3})
    >>> model.class_prior_.tolist()
    [0.25, 0.75]
    """
    rows = weighted_rows(X, y, weights, sample_weight)
    result = refit(estimator, rows)
    if "sample_weight" in result.method and any(map(is_foreign, layers(result.model))):
        _check_weights_were_used(estimator, result.model, rows)
    for message in result.warnings:
        warnings.warn(message, stacklevel=2)
    return result.model


def refit(estimator: Any, rows: Rows) -> Refit:
    """`fit_weighted` on checked rows, with an account of how it was done."""
    _check_estimator(estimator, rows)
    trace = Trace()
    try:
        with config_context(enable_metadata_routing=False):
            model = fit_any(estimator, rows, trace)
    except (LabelShiftError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"Refitting the {type(estimator).__name__} failed with {type(error).__name__}: {error}. If the "
            "training data is as the model expects, pass train_fn or use correction='adjust'."
        ) from error
    return Refit(model, "+".join(sorted(trace.methods)), tuple(dict.fromkeys(trace.warnings)))


def _check_weights_were_used(estimator: Any, weighted: Any, rows: Rows) -> None:
    """A class that we do not know may accept weights and drop them. Only a plain fit can show that."""
    if not hasattr(weighted, "predict_proba") or np.ptp(rows.importance) < 0.01 * rows.importance.max():
        return
    X = rows.take(np.arange(min(len(rows.y), _CHECKED_ROWS))).X
    scores = np.asarray(weighted.predict_proba(X))
    # Probabilities of just 0 and 1 stay put on the training rows under any weights.
    if scores.max(axis=1).min() < 0.999 and np.allclose(
        scores, refit(estimator, rows.uncorrected()).model.predict_proba(X), rtol=1e-9, atol=0
    ):
        raise ModelError(
            f"The {type(estimator).__name__} accepts sample_weight but fits the same model with and without "
            "it. Make its fit use the weights, or remove that argument so that the rows are resampled."
        )


def _check_estimator(estimator: Any, rows: Rows) -> None:
    name = type(estimator).__name__
    if not is_booster(estimator) and not (hasattr(estimator, "fit") and hasattr(estimator, "get_params")):
        raise ModelError(
            f"A {name} cannot be refitted: it is not a scikit-learn, LightGBM, XGBoost or CatBoost "
            "classifier. Pass train_fn, or use correction='adjust'."
        )
    if kind := non_classifier_kind(estimator):
        raise ModelError(f"The {name} is a {kind}. Importance weights by class need a classifier.")
    known, found = getattr(estimator, "classes_", None), np.unique(rows.y).tolist()
    if known is not None and set(np.asarray(known).tolist()) != set(found):
        raise DataError(
            f"The model's classes are {np.asarray(known).tolist()}, but the training rows have {found}. "
            "A refit must keep every class and add none."
        )
