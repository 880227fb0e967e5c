"""Whether labels look more like a fall in some outcomes, or like outcomes that have yet to be reported.

A fall lowers every row's odds by one factor, so rows that the model is sure of keep their outcomes. If a
share of the outcomes is unreported, those rows lose that share too, as in positive-unlabelled learning.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import expit, logit

from airflow_labelshift.stats.arrays import Floats, Mask

# No row is taken to be surer than this, so that a few wrong labels decide nothing.
_SUREST = 0.995
# Outcomes of high scores may be reported sooner. Each of these bands of the score has as many due.
_BANDS = 4
# Of a log odds or a log share. Beyond that, no outcome is left.
_DEEPEST = -12.0


@dataclass(frozen=True)
class Lead:
    """The log-likelihood by which unreported outcomes explain the labels better than a fall does.

    That is with one share unreported `throughout`, or at best, where it may differ `by_score`.
    """

    throughout: float = 0.0
    by_score: float = 0.0


def lead_over_a_fall(is_found: Mask, chances: Floats, weights: Floats) -> Lead:
    """Compare the two explanations. `chances` are those of each row's having an outcome, were all known."""
    chances = np.clip(chances, 1e-9, _SUREST)

    def likelihood(fitted: Floats) -> float:
        return float(weights @ np.log(np.where(is_found, fitted, 1 - fitted)))

    def best(fit: Callable[[float], Floats]) -> float:
        found = scipy.optimize.minimize_scalar(
            lambda value: -likelihood(fit(value)), bounds=(_DEEPEST, 0), options={"xatol": 2e-3}
        )
        return -float(found.fun)

    odds, order = logit(chances), np.argsort(chances)
    fall, throughout = best(lambda bias: expit(odds + bias)), best(lambda share: chances * np.exp(share))
    due, bands = weights * chances, np.empty(len(chances), np.intp)
    bands[order] = np.minimum(np.cumsum(due[order]) / due.sum() * _BANDS, _BANDS - 1)
    shares = np.bincount(bands, weights * is_found) / np.maximum(np.bincount(bands, due), 1e-12)
    # The further shares are charged for as Schwarz's criterion does.
    charge = (_BANDS - 1) / 2 * float(np.log1p(weights @ is_found))
    by_score = likelihood(chances * np.clip(shares, 1e-6, 1)[bands]) - charge
    return Lead(throughout - fall, max(throughout, by_score) - fall)
