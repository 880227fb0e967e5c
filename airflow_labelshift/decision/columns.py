"""The input columns that changed, each with what a person should look for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.columns import FIRST_VALUE, MISSING, OTHER, ColumnMove, Size, find_moves
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import BatchSummary

_LISTED, _IN_A_REASON = 20, 3
# A description leads with gaps or new values where they are this share of all that moved.
_MOST = 0.5
# A change of unit is at least this factor, and leaves the spread of the logarithms within this ratio. A
# shift is at least this many standard deviations, and leaves the spread itself within that ratio.
_LEAST_FACTOR, _LEAST_SHIFT, _SAME_SPREAD = 1.5, 0.25, 1.5
# Sums of squares lose this share of the mean to rounding.
_NO_SPREAD = 1e-6


@dataclass(frozen=True)
class ColumnChange:
    """`distance` is the share of the rows whose value no class mix explains. `str` gives the description.

    `distance_from_source` is the share that differ from the holdout's, whatever the mix.
    """

    name: str
    description: Reason
    distance: float
    pvalue: float
    distance_from_source: float = 1.0

    def __str__(self) -> str:
        return str(self.description)


def changed_columns(
    holdout: Holdout, summary: BatchSummary, estimate: Floats | None
) -> tuple[ColumnChange, ...] | None:
    """The furthest moved first, or None if the columns were not counted."""
    if holdout.columns is None or summary.columns is None:
        return None
    moves = find_moves(
        holdout.columns,
        summary.columns,
        starts=[holdout.source_prevalence, *([] if estimate is None else [estimate / estimate.sum()])],
        class_effects=holdout.class_rows / holdout.effective_class_rows,
        batch_effect=summary.moments.design_effect,
    )
    return tuple(
        ColumnChange(
            move.slots.name,
            _describe(move),
            move.distance,
            move.pvalue,
            float(np.abs(move.observed - move.at_source).sum() / 2),
        )
        for move in moves[:_LISTED]
    )


def name_columns(changes: Sequence[ColumnChange] | None) -> Reason | None:
    """A sentence for a reason."""
    if not changes:
        return None if changes is None else because("no_column")
    listed = changes[:_IN_A_REASON][-1].description
    for change in changes[:_IN_A_REASON][-2::-1]:
        listed = because("listing", first=change.description, rest=listed)
    return because("columns", listed=listed)


def _describe(move: ColumnMove) -> Reason:
    slots, gaps = move.slots, move.observed - move.expected

    def of_slot(code: str, slot: int, **figures: object) -> Reason:
        now, before = float(move.observed[slot]), float(move.expected[slot])
        way = because("up" if now > before else "down")
        return because(code, column=slots.name, now=now, before=before, way=way, **figures)

    if abs(gaps[MISSING]) >= _MOST * move.distance:
        return of_slot("column_missing", MISSING)
    if gaps[OTHER] >= _MOST * move.distance:
        return of_slot("column_new" if slots.edges is None else "column_no_number", OTHER)
    if move.usual and move.now and (resized := _resized(move, move.usual, move.now)):
        return resized
    slot = int(gaps.argmax())
    if slot < FIRST_VALUE:
        slot = FIRST_VALUE + int(np.abs(gaps[FIRST_VALUE:]).argmax()) if len(gaps) > FIRST_VALUE else OTHER
    if slot == OTHER:
        return of_slot("column_new", OTHER)
    if slots.edges is None:
        return of_slot("column_text", slot, value=slots.texts[slot - FIRST_VALUE])
    low, high = slots.span(slot)
    kind = "any" if not slots.edges else "below" if low is None else "above" if high is None else "between"
    value = because("number" if low == high and slots.edges else kind, low=low, high=high)
    return of_slot("column_range", slot, value=value)


def _resized(move: ColumnMove, usual: Size, now: Size) -> Reason | None:
    name = move.slots.name
    if now.spread <= _NO_SPREAD * abs(now.mean):
        # The sums leave out a few odd rows, and cannot tell vast numbers apart.
        is_vast = usual.spread + abs(now.mean - usual.mean) < _NO_SPREAD * abs(usual.mean)
        if is_vast or np.count_nonzero(move.observed[FIRST_VALUE:]) > 1:
            return None
        if np.count_nonzero(move.expected[FIRST_VALUE:]) > 1 or usual.spread > _NO_SPREAD * abs(usual.mean):
            return because("column_frozen", column=name, value=now.mean)
        return because("column_constant", column=name, value=now.mean, before=usual.mean)
    keeps_spread = _is_near(now.spread, usual.spread)
    if now.log_mean is not None and usual.log_mean is not None and not keeps_spread:
        factor = float(np.exp(now.log_mean - usual.log_mean))
        if not 1 / _LEAST_FACTOR < factor < _LEAST_FACTOR and _is_near(now.log_spread, usual.log_spread):
            code = "column_larger" if factor > 1 else "column_smaller"
            return because(code, column=name, factor=max(factor, 1 / factor))
    if keeps_spread and abs(now.mean - usual.mean) >= _LEAST_SHIFT * usual.spread:
        way = because("higher" if now.mean > usual.mean else "lower")
        return because(
            "column_shifted", column=name, by=abs(now.mean - usual.mean), way=way, usual=usual.mean
        )
    return None


def _is_near(first: float | None, second: float | None) -> bool:
    """A flag's logarithms have no spread at all, which rounding must not turn into a ratio."""
    low, high = sorted((first or 0.0, second or 0.0))
    return high <= _SAME_SPREAD * low + _NO_SPREAD
