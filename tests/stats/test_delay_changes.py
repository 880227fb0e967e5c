"""Changes in the delays are found where they are, and batches that merely vary show none."""

import numpy as np
import pytest
from scipy.special import expit

from airflow_labelshift.stats.delay_changes import find_changes
from airflow_labelshift.stats.delays import Arrivals, Timeline

ROWS, POSITIVES = 2000, 400


def timeline(rng, chances, *, history=0):
    """Zero-filled batches, each with its chance of a report in a step. The first `history` came in one go."""
    now, batches = len(chances) - history - 1, []
    for origin, chance in enumerate(chances, -history):
        times, delays = np.arange(max(origin, 0), now + 1.0), rng.geometric(chance, POSITIVES) - 1
        found = (delays <= times[:, None] - origin).sum(axis=1)
        counts = np.column_stack([ROWS - found, found, 0 * found])[:, None]
        batches.append(Arrivals(origin=origin, times=times, counts=counts))
    return Timeline(batches, now, 1.0, silent=0)


def test_a_change_of_speed_is_found_at_its_first_batch():
    changes = find_changes(timeline(np.random.default_rng(0), [0.5] * 12 + [0.2] * 4))

    assert [each.batches[0].origin for each in changes.stretches] == [0, 12]


@pytest.mark.parametrize("history", [0, 40])
def test_batches_that_vary_in_speed_seldom_show_a_change_and_their_spread_is_measured(history):
    rng = np.random.default_rng(0)

    speeds = expit(rng.normal(0, 0.5, (40, history + 20)))
    found = [find_changes(timeline(rng, each, history=history)) for each in speeds]

    assert sum(bool(each.stretches or each.shortfalls or each.surpluses) for each in found) <= 8
    assert np.median([each.spread for each in found]) == pytest.approx(0.5, rel=0.4)
