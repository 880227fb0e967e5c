"""How a model's output, and the rows beside it, are read."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, positive_index


@dataclass(frozen=True)
class Measurement:
    """The user's settings. Measuring a holdout fills in `classes` and `scored`.

    `label`, `entity` and `segment` name columns. `source_prevalence` is {label: share}, shares in the order
    of `classes`, or the positive class's share. `scored` says whether the model gives probabilities, which
    a chunk of only 0.0 and 1.0 cannot show. `check_columns` is True for all the model's inputs, or names.
    `weights_by_segment` says that the model is given the segment, so that a correction can differ by it.
    """

    classes: Sequence[Label] = ()
    _: KW_ONLY
    threshold: float | None = None
    positive_class: Label | None = None
    source_prevalence: Any = None
    label: str = "label"
    entity: str | None = None
    scored: bool | None = None
    check_columns: bool | Sequence[str] = True
    segment: str | None = None
    weights_by_segment: bool = False

    def __post_init__(self) -> None:
        if self.segment == self.label:
            raise ConfigurationError(
                f"segment and label are both {self.label!r}, but a batch has no labels. Name another column."
            )

    @property
    def positive(self) -> int:
        """The position of the positive class."""
        return positive_index(self.classes, self.positive_class)

    def decide(self, scores: Floats) -> Indices:
        """Each row's predicted class: the positive one from `threshold` up, or else the likeliest."""
        if self.threshold is not None:
            return np.where(scores[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)
        if scores.shape[1] == 2:  # Several times faster than argmax.
            return (scores[:, 1] > scores[:, 0]).astype(np.intp)
        return np.asarray(scores.argmax(axis=1), dtype=np.intp)
