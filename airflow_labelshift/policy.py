"""When the gate acts, and the answers that it can give. A DAG file imports this, so it stays light."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from math import inf
from numbers import Integral, Real
from typing import Any, Self

from airflow_labelshift.errors import ConfigurationError

METRICS = ("log_loss", "error_rate", "brier", "cost")
ESTIMATORS = ("auto", "bbse", "bbse-soft", "mlls", "efficient")
RECIPES = ("gate", "paper")


class Verdict(StrEnum):
    """What the data shows."""

    STABLE = "stable"
    NEGLIGIBLE = "negligible"
    LABEL_SHIFT = "label_shift"
    OTHER_SHIFT = "other_shift"
    INCONCLUSIVE = "inconclusive"


class Action(StrEnum):
    """Which branch runs."""

    KEEP = "keep"
    RETRAIN = "retrain"
    INVESTIGATE = "investigate"


class AuditOutcome(StrEnum):
    """What a batch's labels say of the label-free estimate."""

    CONFIRMED = "confirmed"
    CLASSES_CHANGED = "classes_changed"
    ESTIMATE_MISSED = "estimate_missed"
    INCONCLUSIVE = "inconclusive"
    UNREPRESENTATIVE = "unrepresentative"
    PENDING = "pending"
    UNRELATED = "unrelated"

    @property
    def is_usable(self) -> bool:
        """Whether anything may be learnt from the labels."""
        return self not in (AuditOutcome.UNREPRESENTATIVE, AuditOutcome.PENDING, AuditOutcome.UNRELATED)

    @property
    def contradicts(self) -> bool:
        return self in (AuditOutcome.CLASSES_CHANGED, AuditOutcome.ESTIMATE_MISSED)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """When a move of the class mix is believed, and when it is worth a correction.

    Parameters
    ----------
    alpha
        The chance of any false alarm over ``horizon`` runs.
    horizon
        The number of runs that share ``alpha``, and the most that the gate remembers.
        With 1, each run is an ordinary test.
    metric
        The loss that a correction must lower: "log_loss", "error_rate", "brier" or "cost".
    min_gain
        The share of the current loss that a correction must be expected to save.
    costs
        For ``metric="cost"``: ``costs[i][j]`` is the cost of predicting class j for a row of class i.
        In place of a number, an entry may name a column with each row's own cost, such as its amount.
    capacity
        The most rows of a batch that can be acted on. Of those predicted as the positive class, the highest
        scores go first, and the rest count as not flagged.
    immediate_gain
        A move that only labels can settle calls a person if it promises this share of the loss.
    quarantine
        After a batch that no class mix explains, a label-free correction needs this many that fit, and one
        for each poor fit that the gate remembers. With 0 it needs none.
    min_rows
        A smaller batch is ``inconclusive``.
    min_separation
        The model must tell its two closest mixes apart by this many standard errors.
    estimator
        The ``method`` of ``estimate_shift``.
    confidence_level
        Of the intervals around the class shares and the weights.
    max_alert_rate
        The share of rows that a promoted model may predict as the positive class. A winner that would raise
        the rate above it waits for a person.
    recipe
        Set by `paper`.
    delta
        Set by `paper`.
    """

    alpha: float = 0.05
    horizon: int = 52
    metric: str = "log_loss"
    min_gain: float = 0.01
    costs: Sequence[Sequence[float | str]] | None = None
    capacity: int | None = None
    immediate_gain: float = 0.15
    quarantine: int = 2
    min_rows: int = 30
    min_separation: float = 4.0
    estimator: str = "auto"
    confidence_level: float = 0.95
    max_alert_rate: float | None = None
    recipe: str = "gate"
    delta: float = 0.001

    def __post_init__(self) -> None:
        for name in ("alpha", "confidence_level"):
            self._set_number(name, below=1, zero_allowed=False)
        for name in ("min_gain", "delta", *["max_alert_rate"] * (self.max_alert_rate is not None)):
            self._set_number(name, below=1)
        for name in ("immediate_gain", "min_separation"):
            self._set_number(name, below=inf)
        for name, least in (("horizon", 1), ("min_rows", 1), ("quarantine", 0)):
            self._set_count(name, least)
        if self.capacity is not None:
            self._set_count("capacity", 1)
        for name, choices in (("metric", METRICS), ("estimator", ESTIMATORS), ("recipe", RECIPES)):
            if getattr(self, name) not in choices:
                raise ConfigurationError(f"{name} is {getattr(self, name)!r}; choose one of {choices}.")
        if (self.metric == "cost") != (self.costs is not None):
            raise ConfigurationError(
                f"metric is {self.metric!r} and costs is {self.costs!r}. "
                "Pass both metric='cost' and costs, or neither."
            )
        if self.costs is not None:
            object.__setattr__(self, "costs", _cost_matrix(self.costs))

    @classmethod
    def paper(cls, *, alpha: float = 0.05, delta: float = 0.001) -> Self:
        """The recipe of Lipton, Wang and Smola (2018), with no memory and no further checks.

        Each batch's hard predictions are tested against the holdout's by Kolmogorov-Smirnov at ``alpha``.
        A rejection retrains with hard BBSE weights clipped at 0. If the confusion matrix's smallest
        singular value is at most ``delta``, the weights are 1 and the verdict is ``inconclusive``.
        """
        return cls(
            recipe="paper", alpha=alpha, delta=delta, horizon=1, estimator="bbse", min_gain=0.0, min_rows=1
        )

    @property
    def is_paper(self) -> bool:
        return self.recipe == "paper"

    @property
    def judges_decisions(self) -> bool:
        """Whether the metric looks at predicted classes, and not at probabilities."""
        return self.metric in ("error_rate", "cost")

    @property
    def cost_columns(self) -> tuple[str, ...]:
        """The columns that `costs` names."""
        return tuple(dict.fromkeys(cost for row in self.costs or () for cost in row if isinstance(cost, str)))

    def capacity_of(self, rows: float) -> float | None:
        """Return the share of a batch of that many rows that can be acted on, or None for no limit."""
        return None if self.capacity is None else self.capacity / max(rows, 1)

    @property
    def remembered(self) -> int:
        """How many earlier batches an assessment may be shown."""
        return max(self.horizon, self.quarantine, 4)

    def to_dict(self) -> dict[str, Any]:
        costs = None if self.costs is None else [list(row) for row in self.costs]
        return asdict(self) | {"costs": costs}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(values) - set(known)):
            raise ConfigurationError(f"A policy has no setting {unknown}; it has {known}.")
        return cls(**values)

    def _set_number(self, name: str, *, below: float, zero_allowed: bool = True) -> None:
        value = getattr(self, name)
        if not _is_number(value) or not 0 <= value < below or (value == 0 and not zero_allowed):
            lower = "at least 0" if zero_allowed else "above 0"
            upper = "" if below == inf else f" and below {below}"
            raise ConfigurationError(f"{name} is {value!r}; it must be a number {lower}{upper}.")
        object.__setattr__(self, name, float(value))

    def _set_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ConfigurationError(f"{name} is {value!r}; it must be a whole number, at least {least}.")
        object.__setattr__(self, name, int(value))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_cost(value: Any) -> bool:
    if isinstance(value, str):  # A number in quotes is a slip, and no column's name.
        return any(character.isalpha() for character in value)
    return _is_number(value) and 0 <= value < inf


def _cost_matrix(costs: Any) -> tuple[tuple[float | str, ...], ...]:
    rows = [list(row) if _is_list(row) else [] for row in costs] if _is_list(costs) else []
    if len(rows) < 2 or any(len(row) != len(rows) for row in rows):
        raise ConfigurationError(
            f"costs is {costs!r}; it must be a square list of lists in the order of the classes, "
            "with a row for each true class and a column for each prediction."
        )
    cells = [cost for row in rows for cost in row]
    if not all(map(_is_cost, cells)) or not any(cells):
        raise ConfigurationError(
            f"costs is {costs!r}; every cost must be a finite number of at least 0 or the name of a column, "
            "and one above 0. Write a benefit as the cost of missing it."
        )
    return tuple(tuple(cost if isinstance(cost, str) else float(cost) for cost in row) for row in rows)
