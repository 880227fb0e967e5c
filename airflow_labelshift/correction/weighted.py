"""Refitting a classifier with importance weights, from Python."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from airflow_labelshift.correction.build import weighted_rows
from airflow_labelshift.correction.refitting import refit
from airflow_labelshift.correction.structure import is_foreign, layers
from airflow_labelshift.correction.training import Rows
from airflow_labelshift.errors import ModelError

_CHECKED_ROWS = 1000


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
