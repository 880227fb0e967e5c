"""Which labels would narrow the intervals most."""

from dataclasses import dataclass

import numpy as np

from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import Uncertainty

_WORTHWHILE = 0.01


@dataclass(frozen=True)
class LabelAdvice:
    """`rows` more holdout rows of class `label` would narrow the intervals by the share `narrowing`."""

    label: Label
    rows: int
    narrowing: float

    def __str__(self) -> str:
        return (
            f"{self.rows:,} more labelled rows of class {self.label!r} would narrow the intervals by about "
            f"{self.narrowing:.0%}."
        )


def advise_labels(holdout: Holdout, uncertainty: Uncertainty) -> LabelAdvice | None:
    """The class whose next label is worth most, or None if the holdout is not what limits the estimate."""
    terms, total = uncertainty.holdout_terms.sum(axis=0), uncertainty.variances.sum()
    worth = terms / holdout.class_rows
    best = int(worth.argmax())
    if worth[best] <= 0:
        return None
    # A label's worth falls with the square of its class's size: grow it until another class is as good.
    growth = np.clip(np.sqrt(worth[best] / max(np.sort(worth)[-2], 1e-3 * worth[best])), 2, 4)
    narrowing = 1 - np.sqrt(1 - terms[best] * (1 - 1 / growth) / total)
    if narrowing < _WORTHWHILE:
        return None
    rows = int(np.ceil((growth - 1) * holdout.class_rows[best]))
    return LabelAdvice(holdout.classes[best], rows, float(narrowing))
