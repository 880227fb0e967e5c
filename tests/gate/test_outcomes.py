"""Outcomes that trickle in, are implied by silence, never come, stop, or are wrong."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.intake import Intake
from airflow_labelshift.gate.player import Labelling, Period
from airflow_labelshift.gate.unreported import Reported, _is_a_fall
from airflow_labelshift.stats.delays import LONGEST_PAUSE
from airflow_labelshift.stats.labelled import PENDING, Outcomes
from airflow_labelshift.stats.predictions import parse_predictions
from benchmarks.delays.streams import Batch, figures, fraud, play
from tests.support.rules import GUARDED, guards
from tests.support.watching import SHIFTED, SOURCE, Watched, biased

RULES = list(Rule)[list(Rule).index(Rule.DELAY_CURVES) : list(Rule).index(Rule.USUAL_LOSS) + 1]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_has_a_story_and_a_row_in_the_manual(rule):
    assert rule in GUARDED
    assert f"| {rule} |" in (Path(__file__).parents[2] / "docs" / "rules.md").read_text()


def stream(odds, delays, **options):
    """A holdout and a batch for each of `odds`. `delays(rng, labels)` gives each row's."""
    watched = Watched(**options)
    drawn = [(watched.labels, watched.scores), *(biased(watched, each) for each in odds)]
    return [Batch(labels, scores, delays(watched.rng, labels)) for labels, scores in drawn]


def chargebacks(rng, labels):
    return np.where(labels, np.minimum(rng.geometric(0.3, len(labels)) - 1, 8), 8)


def steady(rng, labels):
    """Positives come evenly over 14 batches, so that their curve shows no sign of ending."""
    return np.where(labels, rng.integers(0, 14, len(labels)), 14)


def cancellations(rng, labels):
    return rng.geometric(np.where(labels, 0.6, 0.2)) - 1


@guards("unseen tail")
def test_the_share_of_zero_filled_labels_is_given_as_still_growing():
    holdout, *batches = stream([1] * 8, steady)
    monitor = Monitor(holdout.labels, holdout.scores)
    for now, batch in enumerate(batches):
        for at, past in enumerate(batches[:now]):
            monitor.learn(at, past.labels * (past.delays < now - at), past.scores)
        assessment = monitor.check(batch.scores, batch_id=now)
        assert assessment.action == "keep"

    oldest = assessment.arriving.batches[0]
    assert "The labels of 7 batches are held back" in assessment.reason
    assert (oldest.batch_id, oldest.expected) == ("0", None)
    assert oldest.so_far[1] == (batches[0].labels * (batches[0].delays < 7)).mean()


def test_the_first_labels_are_not_taken_for_a_fall():
    assert figures(play(stream([1] * 3, chargebacks), "zero-filled")[0])["promotions"] == 0


def test_labels_whose_positives_begin_to_come_only_after_many_batches_are_not_taken_for_a_fall():
    late = stream([1] * 16, lambda rng, labels: np.where(labels, rng.integers(5, 12, len(labels)), 12))

    assert figures(play(late, "zero-filled")[0])["promotions"] == 0


@guards("first labels")
def test_a_fall_is_believed_once_a_run_has_shown_that_labels_do_not_change():
    rows, _ = play(stream([0.25] * 3, lambda _, labels: 0 * labels), "at once")

    assert list(rows["action"]) == ["keep", "keep", "retrain"]


@pytest.mark.parametrize("how", ["marked", "zero-filled"])
@pytest.mark.parametrize(("odds", "within"), [(6, 4), (0.2, 10)])
def test_a_rise_is_followed_at_once_and_a_fall_when_the_curve_has_flattened(how, odds, within):
    rows, _ = play(stream([odds] * 13, chargebacks), how)

    assert rows["odds"][within] != 1
    assert np.log(rows["odds"]).between(*sorted([0, 1.15 * np.log(odds)])).all()
    assert np.log(rows["odds"].iloc[-1]) / np.log(odds) > 0.5


def test_a_batch_that_a_weekend_holds_up_is_not_taken_for_a_shift():
    days = itertools.count()

    def over_a_weekend(rng, labels):
        return np.where(labels, rng.geometric(0.25, len(labels)) + 1, 1) + 2 * (next(days) % 5 == 0)

    rows, _ = play(stream([1] * 22, over_a_weekend), "marked")

    assert "retrain" not in list(rows["action"][10:])


@guards("seen outcomes")
def test_outcomes_that_come_early_do_not_confirm_the_correction_that_they_caused():
    days = itertools.count()

    def sooner_for_a_while(rng, labels):
        return rng.geometric(np.where(labels, 0.45 if next(days) in (15, 16, 17) else 0.2, 0.2)) - 1

    first, *batches = stream([1] * 20, sooner_for_a_while)
    holdout = Monitor(first.labels, first.scores).holdout
    periods = [
        Period(str(at), each.labels, parse_predictions(each.scores, holdout.measurement), waits=each.delays)
        for at, each in enumerate(batches)
    ]

    result = replay(holdout, periods, policy=Policy(), labelling=Labelling(confirms=True, is_dated=True))

    assert "retrain" in [each.action for each in result.periods]
    assert result.corrections["gate"] == 0


def test_a_pause_after_the_first_few_labels_of_a_class_is_not_taken_for_their_end():
    def a_few_at_once(rng, labels):
        return np.where(rng.random(len(labels)) < 0.002, labels, np.where(labels, 9, 6))

    assert figures(play(stream([1] * 8, a_few_at_once), "marked")[0])["promotions"] == 0


@guards("young labels")
def test_a_batch_with_a_few_of_its_labels_says_nothing_yet():
    holdout, *batches = stream(
        [1] * 14, lambda rng, labels: np.where(labels, rng.binomial(6, 0.6, len(labels)), 6)
    )
    monitor = Monitor(holdout.labels, holdout.scores)
    for now, batch in enumerate(batches):
        audits = [
            monitor.learn(at, np.where(past.delays < now - at, past.labels, np.nan), past.scores)
            for at, past in enumerate(batches[:now])
        ]
        monitor.check(batch.scores, batch_id=now)

    assert (audits[-2].outcome, audits[-2].true_prevalence) == ("pending", None)
    assert audits[-5].is_expected
    assert audits[-5].true_prevalence_low[1] < batches[-6].labels.mean() < audits[-5].true_prevalence_high[1]


@pytest.mark.parametrize("with_pending_rows", [True, False])
def test_a_class_that_is_known_sooner_has_its_delay_learnt_and_calls_nobody(with_pending_rows):
    holdout, *batches = stream([1] * 16, cancellations, margin=0.6)
    monitor = Monitor(holdout.labels, holdout.scores)
    for now, batch in enumerate(batches):
        for at, past in enumerate(batches[:now]):
            seen = past.delays < now - at
            given = slice(None) if with_pending_rows else seen
            monitor.learn(at, np.where(seen, past.labels, np.nan)[given], past.scores[given])
        assessment = monitor.check(batch.scores, batch_id=now)
        assert assessment.action == "keep"

    curves, told = assessment.arriving.curves, [each for each in assessment.arriving.batches if each.expected]
    assert curves[0][:3] == pytest.approx([0.2, 0.36, 0.488], abs=0.03)
    assert curves[1][:3] == pytest.approx([0.6, 0.84, 0.936], abs=0.04)
    assert told[-1].expected[1] == pytest.approx(batches[int(told[-1].batch_id)].labels.mean(), abs=0.03)


def test_four_classes_with_delays_of_their_own_promote_nothing():
    speeds = np.array([0.7, 0.4, 0.2, 0.1])
    batches = stream(
        [1] * 14, lambda rng, labels: rng.geometric(speeds[labels]) - 1, source=(0.4, 0.3, 0.2, 0.1)
    )

    for how in ("marked", "zero-filled"):
        assert set(play(batches, how)[0]["action"]) == {"keep"}


@guards("delay curves")
def test_imputed_labels_count_for_less_than_observed_ones():
    holdout, *batches = stream([1] * 12, chargebacks)
    monitor = Monitor(holdout.labels, holdout.scores)
    for now, batch in enumerate(batches):
        for at, past in enumerate(batches[:now]):
            monitor.learn(
                at, np.where(past.labels & (past.delays < now - at), 1, None), past.scores, default_label=0
            )
        evidence = monitor.check(batch.scores, batch_id=now).case.history.labelled

    assert evidence[-1].prevalence[1] == pytest.approx(batches[-2].labels.mean(), abs=0.05)
    assert evidence[-1].rows.size < 0.35 * 3000 < 0.8 * 3000 < evidence[0].rows.size
    assert not evidence[-1].is_final


def intake_days(batches, settled_after, *, is_dated=False):
    """Yield each day's assessment, with zero-filled labels given as a DAG gives them."""
    holdout, *batches = batches
    monitor = Monitor(holdout.labels, holdout.scores)
    store, measurement, records = monitor._gate.store, monitor.holdout.measurement, []
    for now, batch in enumerate(batches):
        intake, events = Intake(monitor.holdout, monitor.policy, store.labelled(), (float(now), 0)), []
        for at, past in enumerate(batches[:now] if not is_dated or now == len(batches) - 1 else ()):
            labels = np.where(past.labels & (past.delays < now - at), 1, PENDING)
            rows = Outcomes(labels, parse_predictions(past.scores, measurement), default=0)
            rows = replace(
                rows,
                is_settled=now - at >= settled_after,
                known_after=past.delays + 0.5 if is_dated else None,
            )
            events.append(intake.take_in(rows, records[at], place=(float(at), 0))[0])
        store.add_labelled(events, batches=52)
        assessment = monitor.check(batch.scores, batch_id=now, batch_time=now)
        records.append(assessment.record)
        yield assessment


def test_labels_that_outlast_settled_after_are_believed_and_promote_nothing():
    days = list(intake_days(stream([1] * 12, steady), settled_after=7))

    assert {each.action for each in days} == {"keep"}
    assert "gone on changing after settled_after" in days[-1].reason


def test_a_true_settled_after_lets_a_fall_be_followed_sooner():
    def first_move(settled_after):
        days = intake_days(stream([0.45] * 18, steady), settled_after)
        return next((at for at, each in enumerate(days) if each.action == "retrain"), np.inf)

    assert first_move(14) == 15 < first_move(99)


def test_dated_labels_show_their_delays_in_the_first_run_that_has_them():
    *_, last = intake_days(stream([0.2] * 14, chargebacks), settled_after=99, is_dated=True)

    assert last.arriving.curves[1][1:4] == pytest.approx([0.3, 0.51, 0.657], abs=0.05)
    assert (last.action, last.correction_weights[1] < 0.7) == ("retrain", True)


def test_the_first_few_chargebacks_are_no_sample_of_their_batch():
    holdout, *batches = stream([1] * 4, chargebacks)
    monitor = Monitor(holdout.labels, holdout.scores)
    for at, batch in enumerate(batches):
        best = monitor.check(batch.scores, batch_id=at).best_estimate
        first = np.argmin(np.where(batch.labels, batch.scores[:, 1], 1))
        monitor.learn(at, np.where(np.arange(3000) == first, 1, np.nan), batch.scores)

    assert best.prevalence_high[1] < 0.3


def test_silence_is_no_fall_while_no_outcome_at_all_has_come():
    days = intake_days(stream([1] * 4, lambda _, labels: 0 * labels + 9), settled_after=99)

    assert {each.action for each in days} == {"keep"}


@pytest.mark.parametrize("date_of_a_zero", [np.nan, 0.0])
def test_dated_labels_that_were_filled_with_zeros_promote_nothing(date_of_a_zero):
    holdout, *batches = stream([1] * 5, steady)
    monitor, records = Monitor(holdout.labels, holdout.scores), []
    store, measurement = monitor._gate.store, monitor.holdout.measurement
    for now, batch in enumerate(batches):
        intake = Intake(monitor.holdout, monitor.policy, store.labelled(), (float(now), 0))
        for at, past in enumerate(batches[:now]):
            labels = past.labels * (past.delays < now - at)
            dates = np.where(labels, past.delays + 0.5, date_of_a_zero)
            rows = Outcomes(labels, parse_predictions(past.scores, measurement), known_after=dates)
            store.add_labelled([intake.take_in(rows, records[at], place=(float(at), 0))[0]], batches=52)
        records.append(monitor.check(batch.scores, batch_id=now, batch_time=now).record)

    assert {each.action for each in records} == {"keep"}


def holdback_audits(*, is_checked):
    holdout, *batches = fraud(40, seed=0)
    monitor = Monitor(holdout.labels, holdout.scores, threshold=0.13)
    for at, batch in enumerate(batches):
        if is_checked:
            monitor.check(batch.scores, batch_id=at)
        seen = batch.chances > 0
        audit = monitor.learn(
            at, batch.labels[seen], batch.scores[seen], sampling_probability=batch.chances[seen]
        )
        yield audit, batch.labels.mean()


@pytest.mark.parametrize("is_checked", [True, False])
def test_a_holdback_is_a_fair_sample_with_a_samples_interval(is_checked):
    audits = list(holdback_audits(is_checked=is_checked))

    fair = [(each, truth) for each, truth in audits if each.outcome in ("confirmed", "inconclusive")]
    assert len(fair) >= len(audits) - 1
    assert (
        sum(each.true_prevalence_low[1] < truth < each.true_prevalence_high[1] for each, truth in fair) >= 36
    )
    assert np.mean([each.true_prevalence[1] for each, _ in fair]) == pytest.approx(0.01, abs=0.0015)


def test_a_quiet_stream_with_chargebacks_and_a_holdback_promotes_nothing():
    rows, audits = play(list(fraud(25, seed=0, rows=10_000)), "zero-filled", threshold=0.13)

    assert set(rows["action"]) == {"keep"}
    assert sum(each.contradicts for each in audits) <= 0.02 * len(audits)


def blocked(given):
    """The audit of a batch that was never checked, of which no flagged row has an outcome."""
    holdout, batch = fraud(1, seed=0)
    monitor, is_approved = Monitor(holdout.labels, holdout.scores, threshold=0.13), batch.chances == 1
    rows = is_approved if given == "approved" else slice(None)
    chances = is_approved.astype(float) if given == "chances" else None
    return monitor.learn(
        0, (batch.labels * is_approved)[rows], batch.scores[rows], sampling_probability=chances
    )


@guards("blocked rows")
def test_without_outcomes_of_flagged_rows_recall_cannot_be_measured():
    for given in ("approved", "zero-filled", "chances"):
        audit = blocked(given)

        assert (audit.outcome, audit.measured, audit.true_prevalence) == ("unrepresentative", {}, None)
        assert "recall cannot be measured. Let " in audit.reason


def test_outcomes_that_take_longer_than_the_horizon_are_audited_and_used():
    watched = Watched(policy=Policy(horizon=5))
    batches = [biased(watched, 6, rows=500) for _ in range(62)]
    for at, (_, scores) in enumerate(batches[:-1]):
        watched.monitor.check(scores, batch_id=at)

    audit = watched.monitor.learn(0, *batches[0])
    assessment = watched.monitor.check(batches[-1][1], batch_id=61)

    assert audit.outcome.contradicts
    assert (assessment.action, assessment.case.history.delay) == ("retrain", 61)


def test_intervals_grow_with_the_age_of_the_labels_and_hold_when_they_are_twenty_batches_late():
    odds = np.exp(np.cumsum(np.random.default_rng(0).normal(0, 0.25, 60)))
    prompt, late = (
        figures(play(stream(odds, lambda _, labels, delay=delay: 0 * labels + delay), "waiting")[0][21:])
        for delay in (0, 19)
    )

    assert late["width, points"] > 1.5 * prompt["width, points"]
    assert late["intervals hold, %"] >= 80


def confirmed_moves(odds, delay):
    watched = Watched()
    drawn = (biased(watched, each) for each in odds)
    measurement = watched.monitor.holdout.measurement
    periods = [Period("", labels, parse_predictions(scores, measurement)) for labels, scores in drawn]
    result = replay(
        watched.monitor.holdout, periods, policy=Policy(), labelling=Labelling(delay=delay, confirms=True)
    )
    return [
        [at for at, each in enumerate(result.periods) if test(each)]
        for test in (lambda each: each.action == "retrain", lambda each: each.promoted)
    ]


def test_learnt_weights_are_promoted_only_when_labels_that_they_were_not_fitted_to_bear_them_out():
    assert confirmed_moves([6] * 3, delay=1) == [[1, 2], [2]]
    assert confirmed_moves([6, 1, 1], delay=1) == [[1], []]


@guards("keeps its turn")
def test_newer_weights_do_not_keep_a_waiting_correction_from_its_labels():
    assert confirmed_moves(np.geomspace(3, 60, 9), delay=4)[1] == [8]


def taught(watched, batches, labels_of):
    """Each batch's assessment, with `labels_of(at, labels)` given one batch late unless it is None."""
    answers = []
    for at, (_, scores) in enumerate(batches):
        if at and (labels := labels_of(at - 1, batches[at - 1][0])) is not None:
            watched.monitor.learn(at - 1, labels, batches[at - 1][1])
        answers.append(watched.monitor.check(scores, batch_id=at))
        if answers[-1].action == "retrain":
            watched.monitor.adopt(answers[-1])
    return answers


@guards("unrelated labels")
def test_labels_that_are_inverted_or_of_other_rows_call_a_person_once_and_teach_nothing():
    for wrong in (
        lambda labels: 1 - labels,
        lambda labels: np.random.default_rng(0).binomial(1, 0.5, len(labels)),
    ):
        watched = Watched()
        batches = [biased(watched) for _ in range(8)]

        answers = taught(
            watched, batches, lambda at, labels, wrong=wrong: wrong(labels) if at >= 3 else labels
        )

        assert [each.action for each in answers] == ["keep"] * 4 + ["investigate"] + ["keep"] * 3
        assert all("inverted, or joined to the wrong rows" in each.reason for each in answers[4:])


@guards("labels age")
def test_labels_that_stop_are_reported_once_and_lose_their_say():
    watched = Watched()
    batches = [biased(watched, 4 if at < 5 else 1) for at in range(18)]

    answers = taught(watched, batches, lambda at, labels: labels if at < 5 else None)

    assert ["No label has come" in each.reason for each in answers if each.action == "investigate"] == [True]
    assert watched.monitor.serving_prevalence == pytest.approx(watched.monitor.holdout.source_prevalence)


@guards("usual loss")
def test_the_base_returns_when_a_class_that_vanished_comes_back():
    watched = Watched()
    batches = [watched.draw(mix) for mix in [SOURCE] * 3 + [(1, 0)] * 15 + [SOURCE]]

    answers = taught(watched, batches, lambda _, labels: labels)

    assert (answers[-1].action, answers[-1].returns_to_base) == ("retrain", True)


def test_a_label_free_interval_says_what_it_assumes_and_is_widened_by_the_errors_that_labels_show():
    watched = Watched()
    batches = [biased(watched, 0.4, SHIFTED) for _ in range(4)]

    first, *_, last = taught(watched, batches, lambda _, labels: labels)

    truth = batches[-1][0].mean()
    assert "if only the mix moved" in first.reason
    assert first.estimate.prevalence_low[1] > truth > last.estimate.prevalence_low[1]


def test_one_labelled_batch_gives_an_interval_that_says_something():
    watched = Watched()
    batches = [biased(watched, 30) for _ in range(2)]

    best = taught(watched, batches, lambda _, labels: labels)[-1].best_estimate

    assert best.prevalence_low[1] < batches[-1][0].mean() < best.prevalence_high[1]
    assert best.prevalence_high[1] - best.prevalence_low[1] < 0.8


def promotions_while_quiet(is_known, *, history, days, **options):
    """Zero-filled labels of a stream in which nothing changes. `is_known` says which positives have come."""
    rng = np.random.default_rng(0)

    def draw(rows):
        scores = rng.beta(1, 6, rows)
        return (rng.random(rows) < scores).astype(int), scores, rng.random(rows)

    monitor, batches, given = Monitor(*draw(8000)[:2]), [draw(3000) for _ in range(history)], {}
    for today in range(history, history + days):
        for day, (labels, scores, luck) in enumerate(batches):
            known = labels * is_known(luck, today - day, today)
            if given.get(day) != known.sum():
                given[day] = known.sum()
                monitor.learn(day, known, scores, batch_time=86400 * day, **options)
        batches.append(draw(3000))
        if monitor.check(batches[-1][1], batch_id=today, batch_time=86400 * today).action == "retrain":
            yield today


def loaded_every(days):
    return lambda luck, age, today: 1 + 21 * luck <= age - today % days


@pytest.mark.parametrize(
    ("is_known", "history", "days"),
    [
        (loaded_every(7), 0, 36),
        (loaded_every(7), 28, 16),
        (loaded_every(28), 28, 12),
        (loaded_every(1), 28, 2),
    ],
    ids=["weekly", "weekly, with a history", "monthly", "daily"],
)
def test_zero_filled_labels_promote_nothing_however_they_are_loaded(is_known, history, days):
    assert list(promotions_while_quiet(is_known, history=history, days=days)) == []


def test_a_lull_after_the_first_outcomes_is_not_taken_for_their_end():
    def is_known(luck, age, today):
        return (luck < 0.4) | (10 + (luck - 0.4) / 0.06 <= age)

    assert list(promotions_while_quiet(is_known, history=0, days=14, default_label=0)) == []


def much_later(is_prompt, first=10):
    """A quiet stream whose positives come at once where `is_prompt`, and else from the age `first` on."""
    holdout, *batches = stream(
        [1] * (first + 4), lambda rng, labels: first + rng.integers(0, 10, len(labels))
    )
    rng = np.random.default_rng(1)
    for at, batch in enumerate(batches):
        batch.delays[is_prompt(rng.random(len(batch.labels)), batch.scores[:, 1], at)] = 0
    return [holdout, *batches]


@guards("unreported outcomes")
def test_zero_filled_labels_whose_other_positives_come_much_later_promote_nothing():
    for batches in (
        much_later(lambda luck, *_: luck < 0.4),
        much_later(lambda luck, *_: luck < 0.4, first=30),
        much_later(lambda luck, score, _: (score > 0.5) | (luck < 0.1)),
        much_later(lambda luck, _, at: (at < 3) | (luck < 0.5), first=6),
    ):
        assert figures(play(batches, "zero-filled")[0])["promotions"] == 0


def test_a_few_sure_rows_without_their_outcomes_are_a_lack_under_a_sharp_model():
    watched = Watched((0.997, 0.003), margin=4, rows=20_000)
    labels, scores = watched.draw(watched.source)
    labels[np.flatnonzero(labels)[::2]] = 0
    watched.monitor.learn(0, labels, scores)

    reported = Reported(watched.monitor.holdout, *watched.monitor._gate.store.labelled(), 0, 1, 1)

    assert reported.due - reported.found < 2 * np.sqrt(reported.due)
    assert _is_a_fall([reported])


def test_scores_that_fit_no_mix_do_not_vouch_for_a_fall_that_the_first_labels_show():
    holdout, *batches = much_later(lambda luck, score, _: luck < 0.25 / (1 - 0.75 * score), first=4)
    timid = [
        replace(each, scores=np.sqrt(each.scores) / np.sqrt(each.scores).sum(1)[:, None]) for each in batches
    ]

    assert figures(play([holdout, *timid[:5]], "zero-filled")[0])["promotions"] == 0


def test_labels_that_lack_outcomes_for_good_are_believed_in_the_end():
    batches = much_later(lambda luck, _, at: (at < 3) | (luck < 0.5), first=12)

    rows, _ = play(batches, "zero-filled")

    assert list(rows["action"]).index("retrain") == 3 + LONGEST_PAUSE


def test_a_first_revision_withdraws_a_correction_for_a_false_fall():
    # The positives that come at once are just those that a true fall would leave.
    batches = much_later(lambda luck, score, _: luck < 0.25 / (1 - 0.75 * score), first=6)

    odds = play(batches, "zero-filled")[0]["odds"]

    assert odds[7] < 0.5
    assert list(odds[8:]) == pytest.approx([1, 1])


def test_a_correction_goes_when_later_labels_put_those_that_taught_it_in_doubt():
    # By chance, the first two batches lack just the positives that a true fall would take.
    batches = much_later(lambda luck, score, at: luck < (0.5 / (1 - 0.5 * score) if at < 2 else 0.3), first=6)

    odds = play(batches[:7], "zero-filled")[0]["odds"]

    assert odds[3] < 0.9
    assert odds[5] == pytest.approx(1)


def test_a_holdback_is_seldom_called_unfair_however_many_rows_it_lets_through():
    holdout, batch = fraud(1, seed=0)
    monitor, rng = Monitor(holdout.labels, holdout.scores, threshold=0.13), np.random.default_rng(0)
    is_flagged, outcomes = batch.scores[:, 1] >= 0.13, []
    # Six are due. None, and seven positives among thirteen, each happen about once a year.
    for at, (good, bad) in enumerate([(3, 2), (0, 0), (1, 0), (2, 0), (6, 7), (0, 1), (0, 0), (0, 0)]):
        chances = 1.0 - is_flagged
        for label, count in enumerate((good, bad)):
            chances[rng.choice(np.flatnonzero(is_flagged & (batch.labels == label)), count, False)] = 0.02
        monitor.check(batch.scores, batch_id=at)
        outcomes.append(monitor.learn(at, batch.labels, batch.scores, sampling_probability=chances).outcome)

    assert [each.is_usable for each in outcomes] == [True] * 7 + [False]


def test_until_labels_come_the_interval_of_scores_that_fit_no_mix_grows_with_every_batch():
    watched = Watched()

    first, *_, last = [watched.check_broken() for _ in range(4)]

    assert not first.estimate.prevalence_low[1] < SOURCE[1] < first.estimate.prevalence_high[1]
    assert last.best_estimate.prevalence_low[1] < first.best_estimate.prevalence_low[1] < SOURCE[1]
    assert first.best_estimate.prevalence == pytest.approx(first.estimate.prevalence)
