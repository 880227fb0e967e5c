import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_labelshift.report.charts import linear_axis, share_axis


def test_marks_lie_where_their_values_do():
    assert linear_axis(0.75).ticks == pytest.approx((0, 0.2, 0.4, 0.6, 0.8))
    assert linear_axis(0.75).at(0.2) == 25


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=5))
def test_a_share_axis_has_few_ticks_and_reaches_the_largest_share(shares):
    axis = share_axis([share] for share in shares)

    assert 2 <= len(axis.ticks) <= 5
    assert axis.ticks[-1] >= max(shares) - 1e-9
    assert [axis.at(share) for share in sorted(shares)] == sorted(map(axis.at, shares))
