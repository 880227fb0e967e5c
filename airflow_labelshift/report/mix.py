"""A batch's best estimate of its class mix, and what that rests on. Every page takes its shares from here."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from math import isclose, sqrt
from typing import Literal

from airflow_labelshift.report.documents import Documents, PerClass
from airflow_labelshift.report.formats import (
    class_name,
    interval_name,
    is_reliable,
    percent,
    span,
    whole_percents,
)

Basis = Literal["labels", "labels so far", "scores and labels", "scores", "scores in doubt"]

UNKNOWN = "unknown"
_BASES = {
    "labels": "from its labels",
    "labels so far": "expected from its labels so far",
    "scores and labels": "from its scores and earlier labels",
    "scores": "from its scores, if only the mix moved",
    "scores in doubt": "from its scores, but do not rely on that",
}
# These findings doubt an estimate that could be made. Under any other unreliable verdict there is none.
_DOUBTS = ("covariate_shift", "labels_could_tell", "recent_poor_fits", "poor_fit", "thin_class")
# Under these findings a move inside a pool may have passed for one of any other class.
POOL_FINDINGS = ("moved_in_pools", "hidden_in_pools")
_FOLLOWED_CLASSES = 3


@dataclass(frozen=True, kw_only=True)
class ClassRow:
    """One class. `before` is the share that the serving model is tuned to, and `source` the base's.

    `share` is the best estimate, and `by_scores` the label-free one. Each is None where it cannot be told.
    """

    index: int
    name: str
    source: float
    before: float
    share: float | None
    low: float | None
    high: float | None
    by_scores: float | None

    @property
    def move(self) -> float:
        """How far the share moved, between square roots, so that a rare class's doubling counts."""
        return -1.0 if self.share is None else abs(sqrt(max(self.share, 0)) - sqrt(self.before))

    @property
    def interval(self) -> str:
        """Empty where the share is unknown, or was counted."""
        return "" if self.low == self.high else span(self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class Mix:
    """`is_overruled` says that labels contradict the scores. `positive` is a position, of two classes."""

    rows: list[ClassRow]
    basis: Basis
    level: str
    is_overruled: bool
    is_pooled: bool
    positive: int | None

    def most_moved(self, limit: int) -> list[ClassRow]:
        """Return all the rows in order if at most `limit`, or else those that moved most, largest first."""
        return self.rows if len(self.rows) <= limit else sorted(self.rows, key=lambda row: -row.move)[:limit]

    @cached_property
    def followed(self) -> list[ClassRow]:
        """The classes to follow: the positive one of two, or else those that moved most."""
        if self.positive is not None:
            return [self.rows[self.positive]]
        return sorted(self.rows, key=lambda row: -row.move)[:_FOLLOWED_CLASSES]

    @property
    def is_label_free(self) -> bool:
        return "labels" not in self.basis

    @property
    def sentence(self) -> str:
        """The best estimate of the first followed class, with its interval and its basis."""
        row = self.followed[0]
        if row.share is None:
            why = (
                "the model cannot tell some classes apart" if self.is_pooled else "its scores cannot show it"
            )
            return f"The class mix is unknown, since {why}."
        name = f"\N{LEFT DOUBLE QUOTATION MARK}{row.name}\N{RIGHT DOUBLE QUOTATION MARK}"
        interval = f" ({self.level} {row.interval})" if row.interval else ""
        return f"Class {name} is {percent(row.share)}{interval}, {_BASES[self.basis]}."

    def shown(self, field: str) -> list[str]:
        """Return every class's `before` or `share` as text, rounded together if all are known."""
        shares = [getattr(row, field) for row in self.rows]
        if None in shares:
            return [UNKNOWN if share is None else percent(share) for share in shares]
        return whole_percents(shares, self.followed[0].index)

    def rest(self, field: str, besides: list[ClassRow]) -> str:
        """Return the total that is `shown` of all other classes."""
        texts = [
            text for at, text in enumerate(self.shown(field)) if at not in {row.index for row in besides}
        ]
        return UNKNOWN if UNKNOWN in texts else f"{sum(Decimal(text[:-1]) for text in texts)}%"


def mix_of(documents: Documents) -> Mix:
    """Go by the batch's own labels; or else by its scores with earlier labels; or by its scores alone."""
    weights, decision, audit = documents.weights, documents.verdict, documents.audit
    pooled = {label for pool in weights.pooled for label in pool}
    is_in_doubt = decision.cause in _DOUBTS
    can_tell = is_in_doubt or (is_reliable(decision.verdict) and decision.cause not in POOL_FINDINGS)
    basis: Basis = "scores in doubt" if is_in_doubt else "scores"
    level = weights.confidence_level
    mixes: tuple[PerClass, ...] = weights.prevalence, weights.prevalence_low, weights.prevalence_high
    if audit and audit.true_prevalence and audit.outcome.is_usable:
        basis, level = "labels so far" if audit.is_expected else "labels", 0.95
        mixes = audit.true_prevalence, audit.true_prevalence_low, audit.true_prevalence_high
    elif weights.best_prevalence:
        basis = "scores and labels"
        mixes = weights.best_prevalence, weights.best_prevalence_low, weights.best_prevalence_high

    def row(at: int) -> ClassRow:
        share, low, high, by_scores = (each[at] if each else None for each in (*mixes, weights.prevalence))
        if not can_tell or weights.classes[at] in pooled:
            # An estimate that merely follows the scores knows no more than they do.
            if "scores" in basis and None not in (share, by_scores) and isclose(share or 0, by_scores or 0):
                share = low = high = None
            by_scores = None
        source, before = weights.source_prevalence[at], weights.serving_prevalence[at]
        limits = {"share": share, "low": low, "high": high, "by_scores": by_scores}
        return ClassRow(
            index=at, name=class_name(weights.classes[at]), source=source, before=before, **limits
        )

    is_doubted = decision.estimated_from == "labels" or decision.cause == "overruled"
    has_own = audit and "scores" not in basis
    return Mix(
        rows=[row(at) for at in range(len(weights.classes))],
        basis=basis,
        level=interval_name(level),
        is_overruled=audit.outcome.contradicts if audit and has_own else is_doubted,
        is_pooled=bool(pooled),
        positive=weights.classes.index(documents.confusion.positive_class)
        if len(weights.classes) == 2
        else None,
    )
