import pandas as pd
import pytest

from airflow_labelshift.cli.reading import Calendar
from airflow_labelshift.errors import DataError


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
