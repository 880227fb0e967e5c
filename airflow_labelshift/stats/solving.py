"""Linear algebra that stays quick at a thousand classes."""

import numpy as np
import scipy
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from airflow_labelshift.stats.arrays import Floats

# Up to this many unknowns, the sturdier method costs nothing to speak of.
FEW_CLASSES = 100
_PIVOTS, _LEAST_PIVOT = 30, 1e-4
_LARGEST_INVERSE = 1e9


def rough_precision(n_classes: int) -> type:
    """Single where that halves a long wait. For figures that have sampling noise anyway."""
    return np.float32 if n_classes > FEW_CLASSES else np.float64


def rough_product(left: Floats, right: Floats | None = None) -> Floats:
    """`left @ right` in `rough_precision`. By default `right` is the transpose, at half the cost."""
    if rough_precision(len(left) if right is None else right.shape[1]) is np.float32:
        # The tiny term keeps products above the subnormal numbers, on which some processors crawl.
        left = np.add(left, 1e-18, dtype=np.float32)
        right = None if right is None else np.add(right, 1e-18, dtype=np.float32)
    return np.asarray(left @ (left.T if right is None else right), np.float64)


def invert(means: Floats) -> Floats:
    """An inverse that gives a vast variance to what the feature cannot see; a pseudo-inverse gives none."""
    if len(means) > FEW_CLASSES and np.linalg.slogdet(means)[0]:
        inverse = np.linalg.inv(means)
        if np.abs(inverse).max() < _LARGEST_INVERSE:
            return np.asarray(inverse)
    left, values, right = np.linalg.svd(means)
    return np.asarray((right.T / np.maximum(values, 1e-12)) @ left.T)


def nonnegative_fit(matrix: Floats, target: Floats) -> Floats:
    """The least-squares solution that has no entry below zero."""
    unknowns = matrix.shape[1]
    solved = _by_pivoting(matrix.T @ matrix, target @ matrix) if unknowns > FEW_CLASSES else None
    return (
        np.asarray(scipy.optimize.nnls(matrix, target, maxiter=30 * unknowns)[0])
        if solved is None
        else solved
    )


def _by_pivoting(gram: Floats, moments: Floats) -> Floats | None:
    """Frees or fixes all unknowns that are wrong at once, where SciPy takes one at a time (Judice and Pires).

    None if that does not settle, or if the columns are too alike for the normal equations.
    """
    is_free = np.ones(len(gram), bool)
    for _ in range(_PIVOTS):
        part = gram[np.ix_(is_free, is_free)]
        try:
            factor = cho_factor(part, check_finite=False)
        except LinAlgError:
            return None
        if (np.diag(factor[0]) < _LEAST_PIVOT * np.sqrt(np.diag(part))).any():
            return None
        solved = np.zeros(len(gram))
        solved[is_free] = cho_solve(factor, moments[is_free], check_finite=False)
        is_wrong = np.where(is_free, solved < 0, gram @ solved < moments)
        if not is_wrong.any():
            return solved
        is_free ^= is_wrong
    return None
