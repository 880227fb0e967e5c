"""Putting a model's answer in the order of the classes that are measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.outputs import Answer
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, encode_labels, match_labels
from airflow_labelshift.stats.predictions import Measurement, Predictions, as_predictions

_SCORE_PREFIX = re.compile(r"^(probability|proba|prob|score|p)[_ ]?(class[_ ]?)?", re.IGNORECASE)


@dataclass(frozen=True)
class ModelOutput(Answer):
    """An answer that can be read under a measurement."""

    def to_predictions(self, measurement: Measurement) -> Predictions:
        """The output in the order of the measurement's classes."""
        scores, labels = self.column_scores(measurement), self.labels
        if scores is not None:
            order = np.argsort(self.column_classes(measurement))
            if scores.ndim == 1:
                # Left as one score wherever it can be, so that its checks quote the model's own values.
                scores = scores if order[measurement.positive] == 1 else 1 - scores
            elif (np.diff(order) < 0).any():
                scores = scores[:, order]
        if labels is not None and self.classes and _is_encoded(self.classes, measurement.classes):
            labels = np.array(measurement.classes, dtype=object)[self.label_columns(measurement)]
        return as_predictions(measurement, labels=labels, scores=scores)

    def column_scores(self, measurement: Measurement) -> Floats | None:
        """`scores`, but a confidence becomes the probability of the second class, if there are only two."""
        if self.scores is None or not self._is_confidence:
            return self.scores
        if len(measurement.classes) > 2:
            return None
        return np.where(self.label_columns(measurement) == 1, self.scores, 1 - self.scores)

    def label_columns(self, measurement: Measurement) -> Indices:
        """For each row, the score column of its label."""
        classes = self.classes or [measurement.classes[at] for at in self.column_classes(measurement)]
        return encode_labels(self.labels, classes, what="The predictions")

    def column_classes(self, measurement: Measurement) -> list[int]:
        """For each score column, the index of its class. A lone score counts as the second of two."""
        classes = measurement.classes
        if self.classes is not None:
            return match_classes(self.classes, classes)
        if self.scores is None or self._is_confidence:
            return list(range(len(classes)))
        named = _classes_in_names(self.score_names, classes)
        if self.scores.ndim == 2:
            if self.scores.shape[1] != len(classes):
                raise ModelError(
                    f"The model returns {self.scores.shape[1]} probability columns, but the labels have "
                    f"{len(classes)} classes: {list(classes)}. The holdout needs rows of every class."
                )
            return named or list(range(len(classes)))
        if len(classes) != 2:
            raise ModelError(
                f"The model returns one score a row, but there are {len(classes)} classes: {list(classes)}. "
                "Return a label, or one probability per class."
            )
        owner = named[0] if named else measurement.positive
        return [1 - owner, owner]

    @property
    def _is_confidence(self) -> bool:
        return self.layout is not None and self.layout.confidence


def are_codes(own: Sequence[Label]) -> bool:
    """Whether a model's classes are just numbers for labels that it never saw."""
    positions = range(len(own))
    return list(own) in (list(positions), [f"LABEL_{position}" for position in positions])


def _is_encoded(own: Sequence[Label], classes: Sequence[Label]) -> bool:
    return len(own) == len(classes) and are_codes(own) and _indices(own, classes) is None


def match_classes(own: Sequence[Label], classes: Sequence[Label]) -> list[int]:
    """For each of the model's own classes, its index. Codes stand for ``classes`` in their order."""
    if _is_encoded(own, classes):
        return list(range(len(own)))
    indices = _indices(own, classes)
    if indices is None or len(own) != len(classes):
        missing = [label for label in own if _indices([label], classes) is None]
        raise ModelError(
            f"The model's classes are {list(own)}, but the labels' are {list(classes)}."
            + (f" The holdout needs rows labelled {missing}." if missing else "")
        )
    return indices


def _indices(labels: Sequence[Label], classes: Sequence[Label]) -> list[int] | None:
    found = match_labels(labels, classes)
    return found if min(found) >= 0 and len(set(found)) == len(found) else None


def _classes_in_names(names: Sequence[str], classes: Sequence[Label]) -> list[int] | None:
    """The classes that column names such as "cat", "proba_cat" or "p1" stand for."""
    if not names:
        return None
    if len(names) == 1:
        # A lone column called 0 is just pandas' default name.
        bare = _SCORE_PREFIX.sub("", names[0])
        return None if names[0].isdigit() else _indices(names, classes) or _indices([bare], classes)
    shared, tail = _shared_length(names), _shared_length([name[::-1] for name in names])
    for start, end in product(range(shared + 1), range(tail + 1)):
        if found := _indices([name[start : len(name) - end] for name in names], classes):
            return found
    return None


def _shared_length(names: Sequence[str]) -> int:
    return sum(len({name[: end + 1] for name in names}) == 1 for end in range(min(map(len, names))))
