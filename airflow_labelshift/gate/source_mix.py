"""Which mix a base was made for, when the holdout's own shares are not all that speaks of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.decision.case import Numbers
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.stats.holdout import Holdout


@dataclass(frozen=True)
class Lead:
    """A source mix found elsewhere. It `is_sure` if this alias's own events fixed it."""

    classes: Sequence[Label]
    prevalence: Numbers
    is_sure: bool = False


def under_leads(holdout: Holdout, leads: Sequence[Lead]) -> Holdout:
    """A sure lead wins. Another may be a mistake since mended, or be of another population.

    So the base is asked: the mix at which it is calibrated is its own. Failing that, the first lead is.
    """
    options = []
    for lead in leads:
        if order := order_by_name(lead.classes, holdout.classes):
            mix = np.array(lead.prevalence)[order]
            is_same = np.allclose(mix, holdout.shares, rtol=1e-9, atol=0)
            options.append(
                holdout if is_same else replace(holdout, stated_prevalence=mix, is_source_inherited=True)
            )
            if lead.is_sure:
                return options[-1]
    calibrated = (each for each in (*options, holdout) if each.is_calibrated)
    return next(calibrated, options[0]) if options else holdout
