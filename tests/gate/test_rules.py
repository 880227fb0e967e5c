"""What each rule of the label-free decision is for. Each story must also fail with its rule switched off."""

import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from airflow_labelshift import Monitor, Policy, estimate_shift
from benchmarks.gate.switches import LABEL_FREE
from tests.support.rules import GUARDED, guards
from tests.support.scores import draw_scores, scores_for
from tests.support.watching import MILD, SHIFTED, SOURCE, Watched, answer

# These have their stories in test_safe_defaults.py and in steps/test_columns.py.
ELSEWHERE = {"unseen source", "changed column"}


@pytest.mark.parametrize("switch", LABEL_FREE)
def test_every_rule_has_a_story_and_a_row_in_the_manual(switch):
    assert switch in GUARDED | ELSEWHERE
    assert f"| {switch} |" in (Path(__file__).parents[2] / "docs" / "rules.md").read_text()


def changed(watched, mix, rows=3000, *, scale=1.0, bias=0.0):
    """Check a batch whose logits were scaled, and biased towards the last class."""
    logits = np.log(watched.draw(mix, rows)[1]) * scale
    logits[:, -1] += bias
    return watched.monitor.check(softmax(logits, axis=1))


def twins(rng, mix, rows=3000):
    """The model cannot tell the last two classes apart."""
    labels = rng.choice(len(mix), rows, p=mix)
    scores = scores_for(rng, np.minimum(labels, len(mix) - 2), len(mix) - 1)
    return labels, np.column_stack([scores[:, :-1], scores[:, -1] / 2, scores[:, -1] / 2])


def misfits(trials, source, mix, *, holdout, batch, margin=1.2):
    """The p-values of the fit under true label shift."""
    gates = (Watched(source, rows=holdout, margin=margin, seed=seed) for seed in range(trials))
    return np.array([watched.check(mix, batch).fit.pvalue for watched in gates])


# Can the model tell?


@guards("pools")
def test_two_rare_classes_among_many_do_not_hide_a_large_move():
    rng, source = np.random.default_rng(0), 1 / np.arange(1, 301)
    source /= source.sum()
    mix = np.where(np.arange(300) == 3, 12, 1) * source
    model = {"margin": 4, "distort": lambda logits: logits + np.log(source)}
    labels = np.append(np.arange(300), rng.choice(300, 4_000, p=source))
    monitor = Monitor(labels, scores_for(rng, labels, 300, **model))

    found = monitor.check(draw_scores(rng, mix / mix.sum(), 4_000, **model)[1])

    assert found.verdict != "inconclusive"
    assert "The scores have moved" in found.reason
    assert (found.estimate.prevalence - source).argmax() == 3
    assert "measured as one" in found.reason
    assert found.estimate.prevalence_low[3] < mix[3] / mix.sum() < found.estimate.prevalence_high[3] < 0.4


@guards("pools may hide a move")
def test_a_quiet_batch_is_not_stable_if_large_classes_are_pooled():
    rng, mix = np.random.default_rng(0), [0.4, 0.3, 0.3]

    assert Monitor(*twins(rng, mix)).check(twins(rng, [0.4, 0.6, 0])[1]).verdict == "inconclusive"


@guards("much pooled")
def test_no_weights_are_made_up_for_large_pooled_classes():
    rng = np.random.default_rng(0)

    found = Monitor(*twins(rng, [0.8, 0.1, 0.1])).check(twins(rng, [0.3, 0.7, 0])[1])

    assert found.action != "retrain"
    assert "Pooled classes hold" in found.reason


@guards("told once")
def test_a_model_too_weak_to_tell_calls_a_person_once():
    watched = Watched(rows=300, margin=0.1)

    answers = [answer(watched.check(SOURCE)) for _ in range(3)]

    assert answers == [("inconclusive", "investigate"), *[("inconclusive", "keep")] * 2]


def test_a_class_that_is_suddenly_predicted_is_news_after_it_was_never_predicted():
    monitor = Monitor([0] * 900 + [1] * 100, [0] * 1000)

    actions = [monitor.check([1] * rows + [0] * (1000 - rows)).action for rows in (0, 1, 900, 900)]

    assert actions == ["investigate", "keep", "investigate", "keep"]


# Is it label shift?


@guards("rounded alike")
def test_the_holdout_s_own_scores_are_stable_when_rounded():
    for watched in (Watched(rows=5000), Watched((0.99, 0.01), rows=20_000, margin=2)):
        found = watched.monitor.check(watched.scores.round(2))

        assert (found.verdict, found.misfit, found.widening) == ("stable", None, 1)


def test_two_decimals_are_enough_for_thirty_classes():
    labels, scores = draw_scores(np.random.default_rng(0), [1 / 30] * 30, 10_000, margin=1.5)

    found = estimate_shift(labels, scores.round(2), scores.round(2))

    assert found.prevalence == pytest.approx(np.bincount(labels) / 10_000, abs=0.005)


@guards("cells within a class")
def test_a_model_that_has_become_less_sure_calls_a_person():
    for mix in (SOURCE, (0.5, 0.3, 0.2)):
        assert answer(changed(Watched(mix), mix, scale=0.5)) == ("other_shift", "investigate")


@guards("rows in a cell")
def test_a_small_holdout_and_batch_are_not_cut_into_cells_of_a_few_rows():
    fit = Watched((0.5, 0.5), rows=40, margin=3).check((0.5, 0.5), 30).fit

    assert len(fit.cells) <= 70 / 12


@guards("widening")
def test_a_poor_fit_widens_the_interval():
    def width(found):
        return found.estimate.prevalence_high[1] - found.estimate.prevalence_low[1]

    assert width(changed(Watched(), SOURCE, scale=0.6)) > 2 * width(Watched().check(SOURCE))


@guards("large lack of fit", "poor fit")
def test_a_slight_lack_of_fit_bars_a_correction_and_calls_nobody():
    found = changed(Watched(rows=40_000), SHIFTED, 40_000, scale=0.93)

    assert answer(found) == ("other_shift", "keep")
    assert found.widening > 1


@guards("sure lack of fit")
def test_the_lack_of_fit_of_sampling_alone_bars_nothing():
    assert Watched(margin=2).check(SHIFTED, 300).action == "retrain"


@guards("material lack of fit")
def test_a_poor_fit_of_a_few_rows_in_a_thousand_bars_nothing():
    found = changed(Watched(rows=400_000), SHIFTED, 400_000, scale=0.99)

    assert found.fit.pvalue < 0.01
    assert found.action == "retrain"


@guards("material beside the move")
def test_a_poor_fit_of_few_rows_counts_where_the_move_is_as_small():
    watched = Watched((0.995, 0.005), rows=40_000, margin=2)
    doubtful = np.full((300, 2), 0.5)

    found = watched.monitor.check(np.vstack([watched.draw(watched.source, 60_000)[1], doubtful]))

    assert found.fit.distance < 0.01
    assert found.misfit is not None


@guards("smooth part")
def test_a_slight_drift_of_confidence_shows_among_many_cells():
    mix = (0.1,) * 10
    gates = (Watched(mix, rows=2000, margin=2, seed=seed) for seed in range(12))

    assert sum(changed(watched, mix, 2000, scale=0.9).fit.pvalue < 0.01 for watched in gates) >= 10


@guards("size less noise")
def test_sampling_does_not_make_a_slight_lack_of_fit_large():
    def sizes(rows, trials):
        gates = (Watched(rows=rows, seed=seed) for seed in range(trials))
        return [changed(watched, SOURCE, rows, scale=0.85).misfit or 0 for watched in gates]

    assert np.median(sizes(1000, 20)) <= sizes(100_000, 1)[0]


@guards("pooled tables", "skew of a cell")
def test_a_class_of_a_dozen_holdout_rows_may_surge_without_a_poor_fit():
    assert (misfits(40, (0.98, 0.02), (0.5, 0.5), holdout=600, batch=20_000, margin=2) < 0.01).sum() <= 1


@guards("batch counts for two holdouts")
def test_a_vast_batch_does_not_turn_the_holdout_s_sparse_cells_into_a_poor_fit():
    assert (misfits(40, (0.98, 0.02), (0.9, 0.1), holdout=500, batch=50_000, margin=2.5) < 0.01).sum() <= 1


@guards("fit's share of alpha")
def test_a_poor_fit_alone_raises_no_alarm_that_the_policy_s_alpha_forbids():
    def action(alpha):
        watched = Watched((0.5, 0.5), rows=500, policy=Policy(alpha=alpha))
        return changed(watched, watched.source, 500, scale=0.7).action

    assert (action(0.05), action(1e-12)) == ("investigate", "keep")


# Has anything moved?


@guards("ended moves")
def test_a_move_that_has_ended_no_longer_counts():
    watched = Watched()
    for _ in range(6):
        watched.check(SHIFTED)

    assert watched.check(SOURCE).verdict == "stable"


def alarms(trials, batches, source=SOURCE, **model):
    """In how many schedules the evidence passes 1 / alpha."""
    gates = (Watched(source, seed=seed, **model) for seed in range(trials))
    return sum(max(watched.check(*batch).evidence for batch in batches) >= 20 for watched in gates)


@guards("small and large moves")
def test_one_small_batch_can_show_a_large_move():
    assert alarms(30, [(SOURCE, 100)] * 4 + [((0.5, 0.5), 100)]) >= 10


@guards("from the start")
def test_a_small_holdout_still_shows_that_the_first_batch_differs():
    assert alarms(20, [(MILD, 20_000)], rows=500) >= 10


@guards("skew of a mean")
def test_a_few_rare_rows_in_a_small_batch_are_no_alarm():
    rare = (0.995, 0.005)

    assert alarms(30, [(rare, 30)] * 10, rare, rows=10_000, margin=3) <= 1


@guards("missed spread")
def test_a_small_batch_does_not_make_the_earlier_ones_look_further_off():
    monitor = Monitor(*[[0] * 598 + [1] * 2] * 2)

    large, small = (monitor.check([0] * (rows - rows // 60) + [1] * (rows // 60)) for rows in (20_000, 50))

    assert (large.verdict, small.verdict) == ("stable", "stable")


def test_a_holdout_with_two_rows_of_each_of_many_classes_raises_no_alarm():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(200), 2)
    monitor = Monitor(labels, labels)

    assert max(monitor.check(rng.choice(200, 30)).evidence for _ in range(5)) < 20


# Is it worth it?


@guards("floor of a share")
def test_a_class_that_one_batch_failed_to_show_keeps_a_fair_weight():
    found = Watched().check((1, 0), 100)

    assert found.correction_weights[1] * SOURCE[1] > found.estimate.prevalence_high[1] / 5


@guards("optimism")
def test_the_noise_of_many_estimated_shares_is_not_taken_for_a_gain():
    watched = Watched(np.full(30, 1 / 30), rows=3000, margin=2, policy=Policy(horizon=1, alpha=0.5))

    assert "retrain" not in [watched.check(watched.source, 100).action for _ in range(10)]


def corrections(mix, *, metric="log_loss", **model):
    policy = Policy(horizon=1, metric=metric)
    gates = (Watched((0.5, 0.5), seed=seed, policy=policy, **model) for seed in range(20))
    return sum(watched.check(mix, 5000).action == "retrain" for watched in gates)


@guards("expected labels")
def test_a_model_that_seldom_errs_is_corrected_for_a_large_shift():
    assert corrections((0.9, 0.1), rows=500, margin=3.3) >= 15


@guards("sure gain")
def test_a_gain_within_its_own_error_is_seldom_acted_on():
    assert corrections((0.62, 0.38), metric="error_rate", rows=1000, margin=2) < 10


# Is there an objection?


@guards("thin class")
def test_a_class_that_the_holdout_barely_has_is_not_corrected_for():
    found = Watched((0.98, 0.02), rows=600, margin=3).check((0.1, 0.9))

    assert found.action == "investigate"
    assert "Add labelled rows of class 1" in found.reason


@guards("recent poor fits")
def test_each_poor_fit_on_the_record_asks_for_one_more_batch_that_fits():
    assert Watched().follow(["broken"] * 4 + [SHIFTED] * 5) == [8]


@guards("covariate shift")
def test_a_bias_on_every_score_is_not_corrected():
    gates = (Watched(rows=1000, margin=0.7, seed=seed) for seed in range(10))

    assert "retrain" not in [changed(watched, SOURCE, 1000, bias=0.4).action for watched in gates]


@guards("shortfall")
def test_a_lasting_bias_does_not_get_a_fresh_try_on_every_run():
    gates = (Watched((0.7, 0.3), rows=2000, margin=0.7, seed=seed) for seed in range(10))

    fooled = [
        any(changed(each, each.source, 2000, bias=0.35).action == "retrain" for _ in range(20))
        for each in gates
    ]

    assert sum(fooled) <= 1


def test_a_move_that_covariate_shift_explains_calls_once_it_is_large_and_again_after_a_quiet_batch():
    def calls(seed):
        watched = Watched((0.7, 0.3), rows=2000, margin=0.7, seed=seed)
        found = [changed(watched, watched.source, 2000, bias=bias) for bias in (0.15, 0.4, 0.4, 0, 0.4)]
        return tuple(at for at, each in enumerate(found) if each.action == "investigate")

    assert statistics.mode(map(calls, range(10))) == (1, 4)


def test_nobody_is_called_to_settle_a_correction_that_a_person_rolled_back():
    watched = Watched()
    watched.follow([SHIFTED])
    watched.monitor.roll_back()

    found = changed(watched, SOURCE, 150, bias=1.4)

    assert answer(found) == ("inconclusive", "keep")
    assert "lowers every score alike" in found.reason
    assert "rolled back" in found.reason


def test_a_correction_says_what_it_would_cost_if_the_population_had_moved():
    watched = Watched(rows=20_000)
    scores = watched.draw(SHIFTED, 20_000)[1]

    found = watched.monitor.check(scores)

    # In that world the base is still right about each row, so its scores are the labels' chances.
    corrected = softmax(np.log(scores * found.correction_weights), axis=1)
    cost = (scores * np.log(corrected)).sum() / (scores * np.log(scores)).sum() - 1
    assert found.downside.share == pytest.approx(cost, rel=0.1)
    assert found.downside.prevalence == pytest.approx(scores.mean(axis=0), abs=0.01)
    assert f"about {found.downside.labels} labels" in found.reason
    assert "assumes that only the class mix moved" in found.reason


@guards("fleeting", "worth the chase")
def test_a_weekly_cycle_is_not_chased():
    for week in ([SOURCE] * 6 + [(0.5, 0.5)], [SOURCE] * 5 + [(0.5, 0.5)] * 2):
        watched = Watched(policy=Policy(horizon=365))

        assert max(watched.follow(week * 5 + [SOURCE] * 6)) < 3 * len(week) - 2
        assert "the mix cycles" in watched.check((0.5, 0.5)).reason


def test_a_move_that_outlasts_the_cycle_is_corrected():
    corrected = Watched().follow([SOURCE, SOURCE, SHIFTED] * 3 + [SHIFTED] * 2)

    assert corrected == [2, 3, 5, 6, 9]


@guards("two moves are a pattern")
def test_one_move_that_ended_does_not_delay_the_next():
    assert Watched().follow([SHIFTED, SOURCE, SOURCE, SHIFTED]) == [0, 1, 3]


# Should the base return?


def test_an_objection_to_a_better_correction_does_not_keep_a_bad_one():
    watched = Watched()

    assert watched.follow([SHIFTED, "broken", (0.97, 0.03)]) == [0, 2]
    assert watched.monitor.serving_prevalence == pytest.approx(SOURCE, abs=0.02)


def test_a_slight_lack_of_fit_does_not_keep_the_base_from_returning():
    watched = Watched(rows=40_000)
    watched.follow([SHIFTED])

    assert changed(watched, SOURCE, 40_000, scale=0.95).returns_to_base


@guards("giving up", "patience")
def test_a_correction_outlasts_a_short_fault_but_not_a_lasting_one():
    watched = Watched()

    assert watched.follow([SHIFTED, *["broken"] * 8]) == [0, 5]
    assert watched.monitor.serving_prevalence == pytest.approx(SOURCE, abs=0.02)


def test_a_correction_ends_with_its_shift_although_a_feature_changed_then():
    watched = Watched()
    watched.follow([SHIFTED])

    found = next(
        each for each in (changed(watched, SOURCE, scale=1.2) for _ in range(5)) if each.action == "retrain"
    )

    assert found.returns_to_base
