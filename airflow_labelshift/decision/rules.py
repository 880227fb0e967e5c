"""The decision's rules by name, and the switch with which tests and benchmarks measure what each earns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum

_off: ContextVar[frozenset[str]] = ContextVar("rules that are off", default=frozenset())


class Rule(StrEnum):
    """docs/rules.md says what each does and earns."""

    POOLS = "pools"
    POOLS_HIDE_A_MOVE = "pools may hide a move"
    TOLD_ONCE = "told once"
    ROUNDED_ALIKE = "rounded alike"
    SURE_LACK_OF_FIT = "sure lack of fit"
    LARGE_LACK_OF_FIT = "large lack of fit"
    FIT_WITHIN_ALPHA = "fit's share of alpha"
    WIDENING = "widening"
    FLOOR_OF_A_SHARE = "floor of a share"
    OPTIMISM = "optimism"
    EXPECTED_LABELS = "expected labels"
    SURE_GAIN = "sure gain"
    UNSEEN_SOURCE = "unseen source"
    POOR_FIT = "poor fit"
    CHANGED_COLUMN = "changed column"
    THIN_CLASS = "thin class"
    MUCH_POOLED = "much pooled"
    RECENT_POOR_FITS = "recent poor fits"
    COVARIATE_SHIFT = "covariate shift"
    SHORTFALL = "shortfall"
    FLEETING = "fleeting"
    TWO_MOVES = "two moves are a pattern"
    WORTH_THE_CHASE = "worth the chase"
    GIVING_UP = "giving up"
    PATIENCE = "patience"
    # The rules on labels.
    LEARNT_WEIGHTS = "learnt weights"
    RETUNING = "retuning"
    FAIR_TOGETHER = "fair together"
    FAMILIAR_HISTORY = "familiar history"
    ENDED_EPISODES = "ended episodes"
    SINCE_THE_SHIFT = "since the shift"
    SURE_BIAS = "sure bias"
    WORTH_A_MOVE = "worth a move"
    TWO_TRIALS = "two trials"
    BEYOND_LUCK = "beyond luck"
    HARM_SINCE_SERVING = "harm since serving"
    GROUNDLESS = "groundless"
    NEW_FAULT = "new fault"
    LEFT_TO_LABELS = "left to labels"
    OVERRULED = "overruled"
    DECAY = "decay"
    HARMLESS = "harmless lack of fit"
    STANDING = "standing lack of fit"
    WEAK_MODEL = "weak model"
    # The rules on labels that trickle in, stop, or are wrong.
    DELAY_CURVES = "delay curves"
    YOUNG_LABELS = "young labels"
    SEEN_OUTCOMES = "seen outcomes"
    UNSEEN_TAIL = "unseen tail"
    FIRST_LABELS = "first labels"
    UNREPORTED = "unreported outcomes"
    BLOCKED_ROWS = "blocked rows"
    UNRELATED_LABELS = "unrelated labels"
    LABELS_AGE = "labels age"
    KEEPS_ITS_TURN = "keeps its turn"
    USUAL_LOSS = "usual loss"
    REFUSAL = "refusal"
    # The rules on delays that change.
    CHANGE_OF_SPEED = "change of speed"
    UNUSUAL_DELIVERIES = "unusual deliveries"
    OWN_PACE = "own pace"
    VARYING_SPEED = "varying speed"
    DELIVERY_DAYS = "delivery days"

    @property
    def is_on(self) -> bool:
        return self not in _off.get()


@contextmanager
def without(*rules: str) -> Iterator[None]:
    """Switch the named rules off inside a `with` block."""
    token = _off.set(_off.get() | {Rule(name) for name in rules})
    try:
        yield
    finally:
        _off.reset(token)
