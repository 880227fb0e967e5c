"""Whether a candidate's class odds moved as the weights ask."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.losses import reweight_scores

# A refit never lands exactly: forests and boosted trees that nearly memorise their rows fall well short.
_LEAST_PROGRESS, _MOST_PROGRESS = 0.25, 2.0
# A miss of this much in log odds is within the noise of any refit.
_NOISE = 0.15
_SEARCHED = 10.0


@dataclass(frozen=True)
class OddsCheck:
    """``progress`` is the power of the weights that best describes the candidate: 0 is the base, 1 exact."""

    progress: float | None
    fault: Reason | None = None


def check_scores(
    base: NDArray[np.float64],
    candidate: NDArray[np.float64],
    *,
    weights: NDArray[np.float64],
    base_rows: NDArray[np.float64],
    candidate_rows: NDArray[np.float64],
) -> OddsCheck:
    """Compare two models' holdout probabilities, each averaged with its own row weights.

    The power t is where the base, adjusted by weights ** t, gives the heavier classes as much probability
    as the candidate does. That is the closest such model to the candidate in Kullback-Leibler divergence.
    """
    asked = np.log(weights) - np.log(weights).mean()
    target = float(candidate_rows @ candidate @ asked)

    def excess(power: float) -> float:
        return float(base_rows @ reweight_scores(base, np.exp(power * asked)) @ asked) - target

    if np.ptp(asked) < 1e-9:
        return OddsCheck(None)
    if excess(1) - excess(0) < 1e-9 * np.ptp(asked):
        # Probabilities of just 0 and 1 have no odds to multiply; only the direction can be seen.
        return OddsCheck(None, None if excess(0) < 0 else because("odds_unmoved"))
    reach = _SEARCHED / min(1.0, float(np.ptp(asked)))
    if excess(-reach) >= 0 or excess(reach) <= 0:
        progress = -reach if excess(-reach) >= 0 else reach
    else:
        progress = float(scipy.optimize.brentq(excess, -reach, reach, xtol=1e-4))
    if _LEAST_PROGRESS <= progress <= _MOST_PROGRESS or abs(progress - 1) * np.ptp(asked) <= _NOISE:
        return OddsCheck(progress)
    ratio = float(np.exp(np.ptp(asked)))
    cause = because("weights_lost" if abs(progress) < _LEAST_PROGRESS else "other_sampling")
    return OddsCheck(progress, because("odds_missed", asked=ratio, found=ratio**progress, cause=cause))
