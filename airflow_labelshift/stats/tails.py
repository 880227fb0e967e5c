"""Keeping a chi-square statistic honest when it rests on few rows."""

import numpy as np

from airflow_labelshift.stats.arrays import Floats


def tail_discount(skew: Floats) -> Floats:
    """Poisson deviance over its normal approximation, where the first is smaller.

    Three rows of a rare class in a small batch are many standard errors, and yet no great surprise.
    `skew` is the residual times its third cumulant, over its variance squared.
    """
    skew = np.maximum(skew, 1e-4)
    return np.asarray(2 * ((1 + skew) * np.log1p(skew) - skew) / skew**2)
