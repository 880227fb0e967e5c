"""What is known of each segment of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentResult:
    """One segment of a batch. Per-class arrays follow the classes.

    Attributes
    ----------
    prevalence, prevalence_low, prevalence_high
        Its class mix, with an interval. Where it has no rows, they are the serving mix, 0 and 1.
    moved
        Whether its scores differ from those that the serving model is tuned to.
    source_prevalence, serving_prevalence
        Its mix when the base was deployed, and the one that the serving model is tuned to.
    is_apart
        Whether it was judged on its own, and not with the segments that move together.
    grounds
        The answer as a code with figures. `reason` has it in words.
    """

    name: Label
    rows: int
    holdout_rows: int
    prevalence: Floats
    prevalence_low: Floats
    prevalence_high: Floats
    moved: bool
    pvalue: float
    source_prevalence: Floats
    serving_prevalence: Floats
    is_apart: bool
    grounds: Reason

    @property
    def reason(self) -> str:
        return str(self.grounds)

    @property
    def move(self) -> float:
        """On a scale where a rare class's doubling counts."""
        return float(np.abs(np.sqrt(self.prevalence) - np.sqrt(self.serving_prevalence)).max())


@dataclass(frozen=True, eq=False)
class Split:
    """The batch's mix less the source's, in two parts. A new segment counts under `from_shares`."""

    from_shares: Floats
    within_segments: Floats


def most_moved_first(results: Mapping[Label, SegmentResult]) -> list[SegmentResult]:
    return sorted(
        results.values(), key=lambda each: (not each.moved, -each.move if each.moved else each.pvalue)
    )
