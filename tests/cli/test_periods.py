import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.cli.backtest import _read_keys
from airflow_labelshift.cli.options import Inputs
from airflow_labelshift.cli.reading import Calendar
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import DataError
from tests.support.shell import SOURCE, mail


def divide(values, **settings):
    periods = Calendar(column="when", **settings).divide(pd.Series(values), min_rows=1)
    return [(name, rows.tolist()) for name, rows in periods]


@pytest.mark.parametrize(
    "in_order",
    [
        ["2", "9", "10"],
        ["-10", "-2", "0", "1.5"],
        ["week 9", "week 10"],
        ["2023-12", "2024-1", "2024-2", "2024-10"],
        ["2023-W52", "2024-W01"],
        ["2023Q4", "2024Q1"],
        ["25/12/2023", "01/02/2024", "02/02/2024"],
        ["12/25/2023", "01/02/2024", "02/01/2024"],
        ["Dec 2023", "Feb 2024", "May 2024"],
    ],
)
def test_text_is_put_in_the_order_of_time(in_order):
    assert [name for name, _ in divide(in_order[::-1])] == in_order


@pytest.mark.parametrize("names", [["Jan", "Feb"], ["01/02/2024", "02/01/2024"], ["Q4 2023", "Q1 2024"]])
def test_text_with_no_sure_order_is_refused(names):
    with pytest.raises(DataError, match="no sure order in time"):
        divide(names)


def test_two_spellings_of_one_period_are_one_period():
    assert divide(["2024-01", "2024-2", "2024-1"]) == [("2024-01", [0, 2]), ("2024-2", [1])]


def test_times_are_grouped_on_their_own_clock():
    times = pd.to_datetime(["2024-02-01 00:30", "2024-01-31 23:30"]).tz_localize("Asia/Tokyo")

    assert divide(times, every="month") == [("2024-01-01", [1]), ("2024-02-01", [0])]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("every", "expected"),
    [("--every day", [23 * 60, 25 * 60, 120]), ("--every hour", [60] * 50), ("", [60] * 50)],
)
def test_zoned_times_give_the_same_periods_in_every_format(suffix, every, expected):
    """The clocks go back on the second day, which has 2 o'clock twice."""
    hours = pd.date_range("2026-10-24 01:00", periods=50, freq="h", tz="Europe/Berlin")
    history = mail(3000, SOURCE, seed=3).assign(at=hours.repeat(60))
    getattr(history, f"to_{suffix}")(f"zoned.{suffix}", index=False)
    calendar = Calendar(column="at", every=every.removeprefix("--every ") or None)
    inputs = Inputs(holdout="holdout.csv", label="kind", scores="p_spam")

    keys = _read_keys(open_files(f"zoned.{suffix}"), calendar, inputs)
    names, rows = zip(*calendar.divide(keys["at"], min_rows=1), strict=True)

    assert list(map(len, rows)) == expected
    assert np.concatenate(rows).tolist() == list(range(3000))
    if len(expected) == 50:
        assert names[25:27] == ("2026-10-25 02:00:00+02:00", "2026-10-25 02:00:00+01:00")
    else:
        assert names == ("2026-10-24", "2026-10-25", "2026-10-26")
