"""What a monitor remembers from batch to batch."""

import pytest
from msgspec import json

from airflow_labelshift import LabelShiftError, Policy
from tests.support.watching import SHIFTED, SOURCE, Watched, answer


def test_a_year_with_a_shift_its_end_and_a_fault_takes_two_corrections():
    watched = Watched()
    year = [SOURCE] * 10 + [SHIFTED] * 20 + [SOURCE] * 8 + ["broken"] * 4 + [SOURCE] * 10

    assert watched.follow(year) == [10, 30]
    assert watched.monitor.serving_prevalence == pytest.approx(watched.monitor.holdout.shares)


def test_after_a_correction_batches_are_tested_against_its_batch():
    watched = Watched()
    watched.follow([SHIFTED])

    later = watched.check(SHIFTED)

    assert watched.monitor.serving_prevalence == pytest.approx(SHIFTED, abs=0.04)
    assert later.verdict == "stable"
    assert later.test.pvalue > 0.001
    assert later.estimate.weights[1] == pytest.approx(0.65 / 0.2, rel=0.1)


def test_a_shift_just_after_a_fault_waits_but_a_return_to_the_base_does_not():
    watched = Watched()
    watched.check_broken()
    assert [watched.check(SHIFTED).verdict for _ in range(2)] == ["inconclusive"] * 2

    assert watched.follow([SHIFTED, "broken", SOURCE]) == [0, 2]


def test_a_batch_counts_once_however_often_it_is_checked():
    watched = Watched()
    batch = watched.draw((0.77, 0.23))[1]

    evidence = {watched.monitor.check(batch, batch_id="monday").evidence for _ in range(4)}

    assert len(evidence) == len(watched.monitor.history) == 1


def test_an_adopted_batch_keeps_its_recorded_answer():
    watched = Watched()
    first = watched.check(SHIFTED, batch_id="monday")
    watched.monitor.adopt(first)

    assert watched.check(SOURCE, batch_id="monday") is first


def test_an_old_batch_is_assessed_but_asks_for_nothing():
    watched = Watched()
    watched.check(SOURCE, batch_id="b", batch_time="2026-03-02")

    assert answer(watched.check(SHIFTED, batch_id="a", batch_time="2026-03-01")) == ("label_shift", "keep")
    assert [record.batch_id for record in watched.monitor.history] == ["a", "b"]


def test_a_rollback_stands_while_another_mix_is_still_corrected():
    watched = Watched()
    watched.follow([SHIFTED])
    watched.monitor.roll_back()

    again = watched.check(SHIFTED)

    assert answer(again) == ("label_shift", "keep")
    assert "rolled back" in again.reason
    assert watched.check((0.99, 0.01)).action == "retrain"


@pytest.mark.parametrize(
    ("because", "later"), [("waiting", "retrain"), ("lost", "retrain"), ("declined", "keep")]
)
def test_a_held_correction_is_not_rebuilt_and_only_a_refusal_outlasts_its_mix(because, later):
    watched = Watched()
    watched.monitor.hold(watched.check(SHIFTED), because=because)

    assert answer(watched.check(SHIFTED)) == ("label_shift", "keep")
    assert watched.follow([SOURCE] * 3) == []
    assert watched.check(SHIFTED).action == later


def test_state_is_bounded_and_a_shift_past_the_horizon_is_found():
    watched = Watched(policy=Policy(horizon=8))

    assert watched.follow([SOURCE] * 30 + [SHIFTED]) == [30]
    assert len(watched.monitor.history) == 9


def test_misuse_is_explained():
    watched = Watched()
    with pytest.raises(LabelShiftError, match="no estimate to correct for"):
        watched.monitor.adopt(watched.check(SOURCE, 0))
    with pytest.raises(LabelShiftError, match="no correction to roll back"):
        watched.monitor.roll_back()
    with pytest.raises(LabelShiftError, match="batch_time is 'monday'"):
        watched.check(SOURCE, batch_time="monday")


@pytest.mark.parametrize("because", ["waiting", "declined"])
def test_a_hold_covers_only_mixes_close_to_its_own_however_far_off_the_serving_model_is(because):
    watched = Watched((0.5, 0.5))
    watched.follow([(0.01, 0.99)])
    watched.monitor.hold(watched.check((0.8, 0.2)), because=because)

    assert watched.check((0.77, 0.23)).action == "keep"
    assert watched.check((0.6, 0.4)).action == "retrain"


def test_jitter_does_not_get_round_a_rollback():
    watched = Watched(rows=40_000)
    watched.monitor.adopt(watched.check(SHIFTED, 40_000))
    watched.monitor.roll_back()

    assert answer(watched.check((0.43, 0.57), 40_000)) == ("label_shift", "keep")


def test_a_refused_return_counts_only_while_the_same_correction_serves():
    watched = Watched()
    watched.follow([SHIFTED, SOURCE])
    watched.monitor.roll_back()

    assert watched.follow([SOURCE, (0.02, 0.98), SOURCE]) == [1, 2]


def test_later_changes_to_an_input_change_nothing():
    watched = Watched()
    first = watched.check(SHIFTED)
    watched.monitor.adopt(first)
    expected = watched.monitor.serving_prevalence

    watched.scores[:] = watched.draw(SHIFTED, len(watched.scores))[1]
    watched.labels[:] = 0
    first.correction_weights[:] = 1

    assert watched.monitor.serving_prevalence.tolist() == expected.tolist()
    assert watched.check(SHIFTED).estimate.prevalence == pytest.approx(SHIFTED, abs=0.04)


def test_adopting_a_refused_correction_lifts_its_hold():
    watched = Watched()
    refused = watched.check(SHIFTED)
    watched.monitor.hold(refused, because="declined")
    watched.monitor.adopt(refused)

    assert watched.follow([SOURCE, SHIFTED]) == [0, 1]


def test_a_backfill_from_before_the_remembered_batches_is_judged_against_what_served_then():
    watched = Watched(policy=Policy(horizon=3))
    watched.check(SOURCE, batch_time=1)
    watched.monitor.adopt(watched.check(SHIFTED, batch_time=3))
    for day in range(4, 12):
        watched.check(SHIFTED, batch_time=day)

    assert watched.check(SOURCE, batch_time=2).verdict == "stable"


def test_a_record_goes_to_json_and_back():
    record = Watched().check(SOURCE, batch_time="2026-01-01").record

    assert json.decode(json.encode(record), type=type(record)) == record


def test_a_class_that_the_holdout_barely_has_is_not_corrected_for():
    watched = Watched((0.98, 0.02), rows=600, margin=3)

    assessment = watched.check((0.1, 0.9))

    assert (assessment.action, "Add labelled rows of class 1" in assessment.reason) == (
        "investigate",
        True,
    )
