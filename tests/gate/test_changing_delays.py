"""Delays that change or come in bursts while the class mix stays as it is. None may pass for a shift."""

import numpy as np
import pytest

from benchmarks.delays import patterns
from benchmarks.delays.streams import Batch, play
from tests.support.rules import guards
from tests.support.watching import Watched, biased


def odds_served(pattern, how, odds, **options):
    """The positive class's odds under the serving model, batch by batch. The model is a weak one."""
    watched = Watched(margin=0.5, **options)
    drawn = [biased(watched, each) for each in odds]
    batches = [Batch(*each, pattern(watched.rng, each[0], at)) for at, each in enumerate(drawn)]
    return play([Batch(watched.labels, watched.scores, None), *batches], how)[0]["odds"].to_numpy()


@guards("change of speed")
def test_reports_that_slow_down_are_not_taken_for_a_fall():
    # One look at the first slow batch cannot tell, so it may cost one batch.
    assert (odds_served(patterns.slowing, "zero-filled", [1] * 19) < 0.8).sum() <= 1


@guards("change of speed")
def test_reports_that_speed_up_are_not_taken_for_a_rise():
    assert odds_served(patterns.speeding, "zero-filled", [1] * 19).max() < 1.25


@guards("varying speed")
def test_batches_that_differ_in_speed_are_not_taken_for_shifts():
    for seed in range(3):
        assert odds_served(patterns.varying, "zero-filled", [1] * 18, seed=seed) == pytest.approx(1)


@guards("own pace")
def test_rows_by_which_the_common_class_is_behind_do_not_count_for_a_rare_one():
    assert odds_served(patterns.creeping, "marked", [1] * 18, source=(0.995, 0.005)).max() < 1.5


@guards("unusual deliveries")
def test_a_feed_that_delivers_only_some_of_its_outcomes_is_not_taken_for_a_fall():
    assert odds_served(patterns.backlog, "zero-filled", [1] * 16) == pytest.approx(1)


@guards("unusual deliveries")
def test_a_backlog_that_was_cleared_does_not_make_later_batches_pass_for_a_rise():
    assert odds_served(patterns.backlog, "zero-filled", [1] * 24).max() < 1.1


def test_a_true_fall_is_followed_since_it_leaves_earlier_batches_their_outcomes():
    assert odds_served(patterns.steady, "zero-filled", [1] * 10 + [0.2] * 6)[-1] < 0.4


def test_a_weekly_export_is_not_taken_for_a_rise():
    assert odds_served(patterns.weekly, "zero-filled", [1] * 22) == pytest.approx(1)


@guards("delivery days")
def test_a_fall_is_followed_under_a_weekly_export():
    odds = odds_served(patterns.weekly, "zero-filled", [1] * 10 + [0.3] * 7)

    assert 0.25 < odds[-1] < 0.6


def test_pending_rows_of_several_classes_that_have_no_labels_yet_are_shared_as_usual():
    source = (0.4, 0.1, 0.15, 0.15, 0.2)

    assert odds_served(patterns.fixed, "marked", [1] * 14, source=source) == pytest.approx(1)


def test_labels_that_one_class_loses_more_often_are_no_fair_sample():
    odds = odds_served(patterns.lost, "marked", [1] * 16, source=(0.65, 0.35))

    assert np.allclose(odds[8:], 1)
