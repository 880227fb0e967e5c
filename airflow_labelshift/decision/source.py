"""Whether the holdout has the mix that the base was deployed for, or may have been rebalanced."""

import numpy as np

from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.stats.arrays import Floats

# A batch has one of two mixes if it is within this share of the distance between them.
_NEAR = 0.25


def is_source_seen(case: Case, today: Floats | None = None) -> bool | None:
    """Tell whether a batch had the holdout's mix before one had the mix that the base is calibrated for.

    Where the two differ, either the training rows or the holdout were rebalanced.
    """
    holdout, history = case.holdout, case.history
    if holdout.offset is None or holdout.is_calibrated:
        return None
    source, calibrated = np.sqrt([holdout.source_prevalence, holdout.mix_of(1 / holdout.offset)])
    if source.sum() > calibrated.sum():  # Rebalancing evens the shares, and the holdout's are the more even.
        return False
    near = _NEAR * np.linalg.norm(source - calibrated)
    seen = [(each.is_source_seen, each.effective_rows and each.prevalence) for each in history.batches]
    seen += [(None, each.prevalence) for each in history.labelled if each.rows]
    for known, mix in [*seen, (None, None if today is None else tuple(today))]:
        if known is not None:
            return known
        for answer, mark in ((True, source), (False, calibrated)):
            if mix and np.linalg.norm(np.sqrt(np.maximum(mix, 0)) - mark) <= near:
                return answer
    return None


def is_source_in_doubt(case: Case, today: Floats | None) -> bool:
    """Tell whether the base's offset may be the holdout's doing, and no choice of the user's."""
    holdout = case.holdout
    if holdout.offset is None or not Rule.UNSEEN_SOURCE.is_on:
        return False
    is_stated = holdout.stated_prevalence is not None and not holdout.is_source_inherited
    is_segment = case.has_moved is not None  # The whole batch answers for its segments.
    is_known = is_stated or is_segment or holdout.is_of_renewal or holdout.is_calibrated
    return not is_known and not is_source_seen(case, today)
