import numpy as np
import pytest

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.decision.diagnosis import diagnose
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.decision.proposers import for_the_estimate
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.player import check_answer
from airflow_labelshift.stats.predictions import Measurement
from tests.support.fraud import LABEL
from tests.support.regions import RATES, check, monitor_of, moved, regions

KEEP, RETRAIN = ("stable", "keep"), ("label_shift", "retrain")


def answer(assessment):
    return assessment.verdict, assessment.action


def odds(weights):
    return weights[1] / weights[0]


def odds_of(share):
    return share / (1 - share)


def act(monitor, rows, **options):
    assessment = check(monitor, rows, **options)
    if assessment.action == "retrain":
        monitor.adopt(assessment)
    return assessment


def test_one_region_is_corrected_alone_followed_and_let_go():
    monitor = monitor_of()
    assert answer(act(monitor, regions(1))) == KEEP

    first = act(monitor, regions(2, north=0.45))
    assert (answer(first), moved(first), list(first.segment_weights)) == (RETRAIN, {"north"}, ["north"])
    assert odds(first.segment_weights["north"]) == pytest.approx(odds_of(0.45) / odds_of(0.1), rel=0.25)
    assert first.correction_weights.tolist() == [1, 1]
    assert first.estimate.prevalence[1] == pytest.approx((0.45 + 0.2 + 0.3 + 0.05) / 4, abs=0.015)
    assert '1 moved: "north"' in first.reason

    for seed in range(3, 9):
        lasting = act(monitor, regions(seed, north=0.45))
        assert (answer(lasting), moved(lasting)) == (KEEP, set())
    second = act(monitor, regions(9, north=0.45, west=0.4))
    assert (answer(second), set(second.segment_weights)) == (RETRAIN, {"north", "west"})
    assert second.segment_weights["north"] == first.segment_weights["north"]

    assert list(act(monitor, regions(10, west=0.4)).segment_weights) == ["west"]
    assert act(monitor, regions(11)).returns_to_base
    assert answer(act(monitor, regions(12))) == KEEP


def test_regions_that_move_in_opposite_ways_are_seen_though_the_whole_is_still():
    found = check(monitor_of(), regions(1, west=0.32, east=0.03))

    assert (moved(found), set(found.segment_weights)) == ({"west", "east"},) * 2
    assert found.split.within_segments[1] == pytest.approx(0, abs=0.02)


def test_a_shift_of_all_regions_gets_common_weights():
    rates = {name: 4 * rate / (1 + 3 * rate) for name, rate in RATES.items()}
    monitor = monitor_of()

    found = act(monitor, regions(1, **rates))

    assert (answer(found), found.segment_weights) == (RETRAIN, {})
    assert odds(found.correction_weights) == pytest.approx(4, rel=0.2)
    later = act(monitor, regions(2, **rates))
    assert (answer(later), moved(later)) == (KEEP, set())


def test_a_change_of_shares_alone_is_named_and_never_corrected():
    known, sizes = regions(0), {"east": 7000, "north": 300, "west": 0}
    monitor, plain = monitor_of(known), Monitor(known[LABEL], known["score"])
    batches = [regions(seed, sizes=sizes) for seed in range(1, 7)]
    expected = np.average(list(RATES.values()), weights=[300, 2000, 7000, 0])

    for found in (check(monitor, rows) for rows in batches):
        assert (answer(found), moved(found)) == (("negligible", "keep"), set())
        assert found.reason.startswith("The segments' shares changed")
        assert found.split.from_shares[1] == pytest.approx(
            expected - np.mean(list(RATES.values())), abs=0.015
        )
        assert found.split.within_segments[1] == pytest.approx(0, abs=0.025)
        assert found.estimate.prevalence_low[1] < expected < found.estimate.prevalence_high[1]
    assert any(plain.check(rows["score"]).verdict != "negligible" for rows in batches)


def test_a_region_that_shifts_while_the_shares_change_is_still_found():
    found = check(monitor_of(), regions(1, sizes={"east": 8000}, north=0.45))

    assert (answer(found), list(found.segment_weights), found.correction_weights.tolist()) == (
        RETRAIN,
        ["north"],
        [1, 1],
    )


def test_where_weights_cannot_differ_one_region_is_not_mended_at_the_others_cost():
    monitor = monitor_of(weights_by_segment=False)

    for seed in range(1, 4):
        found = check(monitor, regions(seed, north=0.7))
        assert (answer(found), moved(found)) == (("label_shift", "keep"), {"north"})
        assert "not one of the model's inputs" in found.reason


def test_a_candidate_that_wins_overall_loses_if_it_harms_a_region():
    monitor = monitor_of(weights_by_segment=False)
    holdout, found = monitor.holdout, check(monitor, regions(1, north=0.7))
    for_all = for_the_estimate(diagnose(found.case))
    built = served(holdout, for_all.transform, holdout.predictions)

    def judged(segments):
        rows = evidence_for(for_all, holdout, (), segments)
        return check_promotion(for_all, built, holdout.predictions, rows, Policy())

    assert judged(()).wins
    assert not judged(list(found.segments.values())).wins
    assert "to the loss in the segment" in judged(list(found.segments.values())).reason


def test_new_vanished_tiny_and_missing_segments_get_plain_answers():
    rows = regions(1, sizes={"west": 0, "east": 5, "abroad": 500}, abroad=0.6)
    rows.loc[:99, "region"] = None

    found = check(monitor_of(), rows)

    assert (found.action, moved(found)) == ("keep", set())
    assert {name: each.grounds.code for name, each in found.segments.items()} == {
        "north": "segment_quiet",
        "south": "segment_quiet",
        "east": "segment_tiny",
        "west": "segment_gone",
        "abroad": "segment_new",
        "(missing)": "segment_new",
    }
    assert found.segments["abroad"].prevalence_low[1] < 0.6 < found.segments["abroad"].prevalence_high[1]
    assert found.segments["west"].prevalence_high.tolist() == [1, 1]


def test_a_batch_of_mostly_unknown_segments_calls_once():
    monitor = monitor_of()
    respelled = [regions(seed).assign(region=lambda rows: rows["region"].str.upper()) for seed in (1, 2)]

    assert [answer(check(monitor, rows)) for rows in respelled] == [
        ("inconclusive", "investigate"),
        ("inconclusive", "keep"),
    ]


FIVEFOLD = {name: 5 * rate / (1 + 4 * rate) for name, rate in RATES.items()}


@pytest.mark.parametrize("others", [0, 10])
def test_one_region_does_not_speak_for_those_that_hardly_came(others):
    rows = regions(2, sizes=dict.fromkeys(["south", "east", "west"], others), north=0.5)

    found = check(monitor_of(), rows)

    assert (list(found.segment_weights), found.correction_weights.tolist()) == (["north"], [1, 1])
    assert check(monitor_of(weights_by_segment=False), rows).action == "keep"


def test_a_few_known_rows_do_not_earn_a_correction_for_many_unknown_ones():
    found = check(monitor_of(), regions(1, sizes={"new": 70_000}, new=0.15, **FIVEFOLD))

    assert (answer(found), found.record.finding) == (("inconclusive", "investigate"), "unknown_segments")


def test_a_new_region_is_spared_a_correction_that_would_harm_it():
    rows = regions(1, sizes={"new": 7000}, new=0.03, **FIVEFOLD)

    found = check(monitor_of(), rows)

    assert (answer(found), found.segment_weights) == (RETRAIN, {"new": pytest.approx((1, 1))})
    assert check(monitor_of(weights_by_segment=False), rows).action == "keep"


@pytest.mark.parametrize(
    ("still_shifted", "returns"), [(["west"], True), (["north", "south", "east"], False)]
)
def test_common_weights_give_way_to_the_base_once_that_is_better_overall(still_shifted, returns):
    monitor = monitor_of(weights_by_segment=False)
    assert answer(act(monitor, regions(1, **FIVEFOLD))) == RETRAIN

    found = check(monitor, regions(3, **{name: FIVEFOLD[name] for name in still_shifted}))

    assert (found.action == "retrain" and found.returns_to_base) == returns
    assert not returns or check_answer(monitor, found).wins


def test_own_weights_that_the_holdout_can_no_longer_judge_call_once():
    monitor = monitor_of()
    act(monitor, regions(1, north=0.5))
    monitor.holdout = monitor_of(regions(0, sizes={"north": 0})).holdout

    first, second = (check(monitor, regions(seed)) for seed in (3, 4))

    assert (first.action, first.record.finding, answer(second)) == ("investigate", "unwatched_segment", KEEP)


def test_the_label_is_no_segment():
    with pytest.raises(ConfigurationError, match="segment and label are both 'y'"):
        Measurement(label="y", segment="y")


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_batch_with_next_to_no_rows_is_inconclusive(rows):
    assert check(monitor_of(), regions(1, rows)).verdict == "inconclusive"


def test_a_fault_in_one_region_calls_and_names_it():
    rows = regions(1)
    rows.loc[rows["region"] == "south", "score"] = 0.6

    found = check(monitor_of(), rows)

    assert answer(found) == ("other_shift", "investigate")
    assert found.reason.startswith('In the segment "south": No class mix explains')
    assert '"south" (class' not in found.reason


def test_no_segment_is_called_moved_in_a_quiet_year():
    def in_shops(rows):
        return rows.assign(region=rows["region"] + (rows.index % 10).astype(str))

    monitor = monitor_of(in_shops(regions(0)))
    assert not any(moved(check(monitor, in_shops(regions(seed, 1000)))) for seed in range(1, 53))


def test_a_modest_move_of_a_region_is_corrected():
    assert check(monitor_of(regions(0, 8000)), regions(1, 8000, north=0.2)).action == "retrain"


def test_a_waiting_candidate_is_not_built_again_and_a_new_one_does_its_work_too():
    monitor = monitor_of()
    monitor.hold(check(monitor, regions(1, north=0.45)))
    again = check(monitor, regions(2, north=0.45))
    assert again.action == "keep"
    assert "waits for a person" in again.reason

    both = check(monitor, regions(3, north=0.45, west=0.4))
    assert set(both.segment_weights) == {"north", "west"}
    monitor.hold(both)
    assert check(monitor, regions(4, north=0.45, west=0.4)).action == "keep"
    assert check(monitor, regions(5)).lapsed


def test_a_rollback_holds_for_its_region_alone():
    monitor = monitor_of()
    act(monitor, regions(1, north=0.45))
    monitor.roll_back()

    assert check(monitor, regions(2, north=0.45)).action == "keep"
    assert list(check(monitor, regions(3, north=0.45, west=0.4)).segment_weights) == ["west"]


def follow(monitor, batches):
    """Each batch's labels come just before the next."""
    for day, rows in enumerate(batches):
        yield act(monitor, rows, batch_id=day)
        monitor.learn(day, rows[LABEL], rows["score"], segment=rows["region"])


def test_labels_of_a_corrected_region_teach_the_others_nothing():
    found = list(follow(monitor_of(), (regions(seed, north=0.6) for seed in range(1, 9))))

    assert [each.action for each in found] == ["retrain", *["keep"] * 7]


def test_labels_mend_a_region_whose_scores_show_nothing():
    def drifted(seed):
        rows = regions(seed)
        odds_now = odds_of(rows["score"]) * np.where(rows["region"] == "south", 5, 1)
        return rows.assign(
            **{LABEL: (np.random.default_rng(seed + 50).random(len(rows)) < odds_now / (1 + odds_now)) * 1}
        )

    adopted = [each for each in follow(monitor_of(), map(drifted, range(1, 9))) if each.action == "retrain"]

    assert {(each.basis, *each.segment_weights, *each.correction_weights) for each in adopted} == {
        ("labels", "south", 1, 1)
    }
    assert odds(adopted[-1].segment_weights["south"]) == pytest.approx(5, rel=0.4)


def test_labels_withdraw_a_regions_correction_that_does_harm():
    def riskier_crowd(seed):
        """The scores are those of a label shift, but each is as right as ever."""
        rows = regions(seed, north=0.45)
        return rows.assign(
            **{LABEL: (np.random.default_rng(seed + 50).random(len(rows)) < rows["score"]) * 1}
        )

    found = list(follow(monitor_of(), map(riskier_crowd, range(1, 7))))

    assert [each.action for each in found] == ["retrain", "retrain", *["keep"] * 4]
    assert (found[1].basis, found[1].returns_to_base) == ("labels", True)


def test_labels_confirm_a_regions_candidate_and_the_audit_has_each_region():
    monitor, rows = monitor_of(), regions(1, north=0.45)
    monitor.hold(check(monitor, rows, batch_id=1), because="unconfirmed")

    audit = monitor.learn(1, rows[LABEL], rows["score"], segment=rows["region"])
    found = check(monitor, regions(2, north=0.45), batch_id=2)

    shares = {name: each.prevalence[1] for name, each in audit.segments.items()}
    assert shares == pytest.approx(rows.groupby("region")[LABEL].mean().to_dict())
    assert (found.action, found.basis, list(found.segment_weights)) == ("retrain", "labels", ["north"])
    assert found.candidate.confirms


def test_the_published_recipe_reports_segments_and_stays_as_it_is():
    known, rows = regions(0), regions(1, north=0.7)
    found = check(monitor_of(known, policy=Policy.paper()), rows)
    plain = Monitor(known[LABEL], known["score"], policy=Policy.paper()).check(rows["score"])

    assert (moved(found), found.segment_weights, answer(found)) == ({"north"}, {}, answer(plain))
    np.testing.assert_array_equal(found.correction_weights, plain.correction_weights)


def test_segments_keep_the_callers_names_and_are_needed_on_both_sides():
    known = regions(0).assign(region=lambda rows: rows.index % 3)
    monitor = monitor_of(known)

    assert set(check(monitor, known).segments) == {0, 1, 2}
    with pytest.raises(ConfigurationError, match="given for the holdout, but not for the batch"):
        monitor.check(known["score"])


def test_a_flag_that_the_batch_spells_as_numbers_is_the_same_flag():
    known, rows = regions(0), regions(1)
    monitor = monitor_of(known.assign(region=known["region"] == "north"))

    found = check(monitor, rows.assign(region=(rows["region"] == "north") * 1))

    assert found.verdict == "stable"
    assert {name: each.holdout_rows for name, each in found.segments.items()} == {0: 6000, 1: 2000}
