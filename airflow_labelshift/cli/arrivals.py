"""For `backtest --known-at`: the period in which each label came, and the periods that still await some."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from airflow_labelshift.data.outcomes import times_in
from airflow_labelshift.data.source import Readable, Selection
from airflow_labelshift.data.stream import scan
from airflow_labelshift.decision.case import FINAL_SHARE
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.labelled import PENDING

_DAY = 86_400
_NUMBER, _DATE = r"-?\d+(\.\d+)?", r"(19|20)\d\d[01]\d[0-3]\d(\.0)?"


def read_times(source: Readable, period: str, known_at: str, keys: pd.Series) -> tuple[Floats, Floats]:
    """Return each row's time and that of its label, on one scale: numbers if the periods' `keys` are."""
    names = [str(each).strip() for each in keys.unique()[:1000]]
    are_numbers, are_dates = (all(re.fullmatch(form, each) for each in names) for form in (_NUMBER, _DATE))
    are_numbers &= not are_dates
    types = dict.fromkeys((period, known_at), "float" if are_numbers else "datetime")
    try:
        table = pa.concat_tables(scan(source.started(), Selection(columns=tuple(types), types=types), list))
        if are_numbers:
            return table[period].cast(pa.float64()).to_numpy(), table[known_at].cast(pa.float64()).to_numpy()
        times, known = (times_in(table, name, source.description) for name in (period, known_at))
    except (DataError, pa.ArrowException) as error:
        raise DataError(
            f"For --known-at, columns {period!r} and {known_at!r} must both hold dates or times, or both "
            f"numbers of periods. {error if isinstance(error, DataError) else ''}"
        ) from None
    # A label with only a date may have come at any time that day, so also after the day's first row.
    return times, known if np.nan_to_num(known % _DAY).any() else known + _DAY - 1


def arrivals(
    labels: Indices,
    times: Floats,
    known: Floats,
    periods: Sequence[Indices],
    default: int | None,
    column: str,
) -> tuple[Indices, Floats, Mask]:
    """Return the labels with silence as the `default`, the periods that each took, and which are open.

    A period is open until it is as old as nearly all labels of the slowest class were when they came.
    """
    is_silent = (labels == PENDING) | (np.isnan(known) & (labels == default))
    if (undated := np.isnan(known) & ~is_silent).any():
        raise DataError(
            f"{undated.sum():,} labelled row(s) have nothing in column {column!r}. Fill it in, or if their "
            "label only means that none came, name it with --default-label."
        )
    last, own = len(periods) - 1, np.full(len(labels), -1)
    for at, rows in enumerate(periods):
        own[rows] = at
    came = _periods_of(known, np.array([times[rows].min() for rows in periods]))
    waits = np.where(is_silent, np.inf, np.maximum(came - own, 0))
    is_outcome = ~is_silent & (labels != default) & (own >= 0)
    # One period early is no fault, since a period may be named after its last day.
    early = (is_outcome & (came < own - 1)).sum()
    if early > (1 - FINAL_SHARE) * is_outcome.sum() or not (came[is_outcome] < last).any():
        found = f"{early:,} labels came before their rows" if early else "no label came within the history"
        raise DataError(
            f"By column {column!r}, {found}. It must say when each label became known, not how long that "
            "took, in the same form as the periods."
        )
    # The oldest periods have had the longest to show how late a label can be.
    third = max(len(periods) // 3, own[is_outcome].min())
    is_old = is_outcome & (own <= third)
    longest = max(
        np.quantile(waits[is_old & (labels == each)], FINAL_SHARE, method="higher")
        for each in np.unique(labels[is_old])
    )
    # Labels show until when they were collected, but one with a mistyped year must not.
    ages = came[is_outcome & (waits <= 2 * longest)].max(initial=last) - np.arange(len(periods))
    if default is not None and longest > ages[third]:
        raise DataError(
            f"Labels still come {longest:.0f} periods after their rows, so a history of {len(periods)} "
            "cannot show when silence means --default-label. Give a longer one."
        )
    return np.where(is_silent, PENDING if default is None else default, labels), waits, ages < longest


def _periods_of(times: Floats, starts: Floats) -> Floats:
    """Return the position of each time's period. Beyond the `starts`, periods go on at their usual length."""
    beyond = times - np.clip(times, starts[0], starts[-1])
    within = np.maximum(np.searchsorted(starts, times, side="right") - 1, 0)
    return np.asarray(within + beyond // np.median(np.diff(starts)))
