"""What a correction does to the base model's scores.

A copy of this file ships inside each adjusted model, so it imports nothing from the package that wrote it.
To add a kind of correction, subclass `Transform` here. Saving, serving, judging and reporting use only the
methods of that class.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


class RowSegments(Protocol):
    """The segment of each row: row i is in the segment `keys[codes[i]]`."""

    @property
    def keys(self) -> Sequence[str]: ...

    @property
    def codes(self) -> Indices: ...


class Transform(ABC):
    """A function from the base's n x k probabilities, and each row's segment, to corrected probabilities.

    `weights` are the factors that it puts on each class's odds in a row that is in no particular segment.
    A subclass is a frozen dataclass, whose field `kind` names it wherever it is stored.
    """

    kind: str
    weights: tuple[float, ...]

    @abstractmethod
    def apply(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        """Return the corrected probabilities."""

    @abstractmethod
    def undo(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        """Return the base's probabilities, given the corrected ones."""

    @abstractmethod
    def reordered(self, order: Sequence[int]) -> Transform:
        """Return the same correction for scores whose column j is this one's column `order[j]`."""

    def training_weights(self, labels: Indices, segments: RowSegments | None = None) -> Floats | None:
        """Return the row weights with which a refit makes this correction, or None if no weights can."""
        return None

    def normalised(self, prevalence: Floats) -> Transform:
        """Return the same correction, with training weights that average 1 on rows of that class mix."""
        return self

    @property
    def odds_factors(self) -> Floats | None:
        """The factors on each class's odds, if they are the same in every row. Otherwise None."""
        return None

    @property
    def is_identity(self) -> bool:
        """Whether it leaves every score as it is."""
        factors = self.odds_factors
        return factors is not None and bool(factors.max() - factors.min() <= 1e-9 * factors.max())

    @property
    def common(self) -> Transform:
        """The correction of rows whose segment has none of its own."""
        return self

    @property
    def by_segment(self) -> Mapping[str, Transform]:
        """The segments that have a correction of their own. If there are any, `apply` needs `segments`."""
        return {}

    def of_segment(self, key: str) -> Transform:
        """Return the correction of the rows in one segment."""
        return self.by_segment.get(key, self.common)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values, from which `transform_from_dict` makes it again."""
        return asdict(self)  # type: ignore[call-overload,no-any-return]

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Transform:
        return cls(**{name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()})


@dataclass(frozen=True)
class ClassWeights(Transform):
    """Multiplies each class's odds by its weight. With equal weights it is the base itself."""

    weights: tuple[float, ...]
    kind: str = "class_weights"

    @classmethod
    def of(cls, weights: Any) -> ClassWeights:
        return cls(tuple(np.asarray(weights, dtype=np.float64).tolist()))

    def apply(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        return _normalised(scores * np.array(self.weights), scores)

    def undo(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        return _normalised(scores / np.array(self.weights), scores)

    def reordered(self, order: Sequence[int]) -> Transform:
        return replace(self, weights=tuple(self.weights[at] for at in order))

    def training_weights(self, labels: Indices, segments: RowSegments | None = None) -> Floats:
        return np.array(self.weights)[labels]

    def normalised(self, prevalence: Floats) -> Transform:
        return ClassWeights.of(np.array(self.weights) / (prevalence @ self.weights))

    @property
    def odds_factors(self) -> Floats:
        return np.array(self.weights)


@dataclass(frozen=True)
class BySegment(Transform):
    """Corrects the segments in `own` each in its own way, and all other rows by `rest`."""

    rest: Transform
    own: dict[str, Transform]
    kind: str = "by_segment"

    @property
    def weights(self) -> tuple[float, ...]:  # type: ignore[override]
        return self.rest.weights

    @property
    def common(self) -> Transform:
        return self.rest

    @property
    def by_segment(self) -> Mapping[str, Transform]:
        return self.own

    def apply(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        return self._in_each_segment("apply", scores, segments)

    def undo(self, scores: Floats, segments: RowSegments | None = None) -> Floats:
        return self._in_each_segment("undo", scores, segments)

    def reordered(self, order: Sequence[int]) -> Transform:
        own = {key: each.reordered(order) for key, each in self.own.items()}
        return BySegment(self.rest.reordered(order), own)

    def training_weights(self, labels: Indices, segments: RowSegments | None = None) -> Floats | None:
        if any(each.training_weights(labels[:1]) is None for each in (self.rest, *self.own.values())):
            return None
        return self._in_each_segment("training_weights", labels, segments)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Transform:
        own = {key: transform_from_dict(each) for key, each in fields["own"].items()}
        return cls(transform_from_dict(fields["rest"]), own)

    def _in_each_segment(self, method: str, values: NDArray[Any], segments: RowSegments | None) -> Floats:
        result: Floats = getattr(self.rest, method)(values)
        if segments is not None:
            for code, key in enumerate(segments.keys):
                if key in self.own:
                    rows = segments.codes == code
                    result[rows] = getattr(self.own[key], method)(values[rows])
        return result


def identity(n_classes: int) -> Transform:
    """Return the transform that leaves the base as it is."""
    return ClassWeights((1.0,) * n_classes)


def with_segments(common: Transform, own: Mapping[str, Transform]) -> Transform:
    """Return `common` with the segments' `own` corrections, if there are any."""
    return BySegment(common, dict(own)) if own else common


def transform_from_dict(values: Mapping[str, Any]) -> Transform:
    """Return the transform that `Transform.to_dict` wrote."""
    fields = dict(values)
    kinds = {each.kind: each for each in Transform.__subclasses__()}
    if (name := fields.pop("kind", None)) not in kinds:
        raise ValueError(f"The correction is of the kind {name!r}, and this release knows {sorted(kinds)}")
    return kinds[name].from_fields(fields)


def _normalised(values: Floats, fallback: Floats) -> Floats:
    """Scale each row to sum to one. A row with no mass left keeps its `fallback`."""
    totals = values.sum(axis=1, keepdims=True)
    result: Floats = np.divide(values, totals, out=fallback.astype(np.float64), where=totals > 0)
    return result
