"""When the gate acts, and the words for what it found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any


class Verdict(StrEnum):
    """What the data shows."""

    STABLE = "stable"
    NEGLIGIBLE = "negligible"
    LABEL_SHIFT = "label_shift"
    OTHER_SHIFT = "other_shift"
    INCONCLUSIVE = "inconclusive"


class Action(StrEnum):
    """Which branch to take."""

    KEEP = "keep"
    RETRAIN = "retrain"
    INVESTIGATE = "investigate"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """When to act."""

    alpha: float = 0.05
    horizon: int = 52
    metric: str = "log_loss"
    min_gain: float = 0.01
    min_rows: int = 30

    def to_dict(self) -> dict[str, Any]:
        """Return the policy as strict JSON values."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Policy:
        """Rebuild a policy from `to_dict`."""
        return cls(**stored)
