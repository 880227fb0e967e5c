"""When each label of a history came, however its times are written, and which periods may be judged."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.cli.arrivals import arrivals, read_times
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.labelled import PENDING

# Thirty periods across a new year. One row in 25 is positive, and is reported after 0 to 4 periods.
OWN, ROW = np.divmod(np.arange(30 * 125), 125)
LAG = ROW // 25
CAME = np.where((ROW % 25 == 0) & (OWN + LAG < 30), OWN + LAG, np.nan)
LABELS = np.where(np.isnan(CAME), PENDING, 1)
WAITS, OPEN = np.where(np.isnan(CAME), np.inf, LAG), [False] * 26 + [True] * 4


def days(at):
    return pd.Timestamp("2023-12-25") + pd.to_timedelta(pd.Series(at), unit="D")


FORMS = {
    "number": lambda at: at,
    "date": days,
    "time": lambda at: days(at) + pd.Timedelta(hours=9),
    "yyyymmdd": lambda at: pd.to_numeric(days(at).dt.strftime("%Y%m%d")),
    "seconds": lambda at: (days(at) - pd.Timestamp(0)).dt.total_seconds(),
    "monday": lambda at: days(7 * at),
    "week": lambda at: days(7 * at).dt.strftime("%G-W%V"),
    "yyyyww": lambda at: pd.to_numeric(days(7 * at).dt.strftime("%G%V")),
    "lag": lambda at: at - OWN,
}


def replayed(period, known, labels=LABELS, *, default=0, periods=30, suffix="csv", **options):
    rows = pd.DataFrame({"period": period, "known": known})
    getattr(rows, f"to_{suffix}")(f"history.{suffix}", index=False)
    times = read_times(open_files(f"history.{suffix}", options=options), "period", "known", rows["period"])
    return arrivals(labels, *times, [np.flatnonzero(at == OWN) for at in range(periods)], default, "known")


@pytest.mark.parametrize(
    ("period", "known", "options"),
    [
        ("number", "number", {}),
        ("yyyymmdd", "yyyymmdd", {}),
        ("yyyymmdd", "date", {}),
        ("time", "date", {}),
        ("date", "seconds", {"dateformat": "%s"}),
        ("week", "monday", {}),
        ("yyyyww", "yyyyww", {}),
    ],
)
def test_the_form_of_the_times_changes_nothing(period, known, options):
    labels, waits, is_open = replayed(FORMS[period](OWN), FORMS[known](CAME), **options)

    assert (labels == (LABELS == 1)).all()
    assert (waits == WAITS).all()
    assert is_open.tolist() == OPEN


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ("lag", "labels came before their rows"),
        ("yyyymmdd", "no label came within the history"),
        ("date", "must both hold dates or times, or both numbers"),
    ],
)
def test_times_on_another_scale_than_the_periods_are_refused(known, message):
    with pytest.raises(DataError, match=message):
        replayed(OWN, FORMS[known](CAME))


@pytest.mark.parametrize(
    ("filler", "default"), [(None, None), (None, 0), (date(1970, 1, 1), 0), (date(9999, 12, 31), 0)]
)
def test_a_period_that_awaits_its_rare_class_is_open_though_every_row_has_a_label(filler, default):
    known = days(CAME).dt.date.where(LABELS == 1, filler or days(OWN).dt.date)

    *_, is_open = replayed(days(OWN), known, LABELS.clip(0), default=default, suffix="parquet")

    assert is_open.tolist() == OPEN


def test_one_mistyped_year_closes_no_period():
    came = CAME.copy()
    came[0] += 3650

    assert replayed(days(OWN), days(came))[2].tolist() == OPEN


def test_labels_that_were_collected_after_the_last_period_close_them_all():
    came = np.where(ROW % 25 == 0, OWN + LAG, np.nan)

    assert not replayed(days(OWN), days(came), (ROW % 25 == 0) * 1)[2].any()


def test_a_history_that_is_shorter_than_the_delays_gives_silence_no_meaning():
    came = np.where(CAME < 4, CAME, np.nan)

    with pytest.raises(DataError, match="a history of 4 cannot show"):
        replayed(OWN, came, np.where(CAME < 4, 1, PENDING), periods=4)
