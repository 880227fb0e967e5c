"""Costs by row, a review capacity, and the correction as a cut-off."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax

from airflow_labelshift import LabelShiftError, Monitor, Policy
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period, check_answer
from airflow_labelshift.stats.costs import with_costs
from airflow_labelshift.stats.predictions import parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries, summarize
from benchmarks.costs.coverage import coverage
from tests.support.payments import COSTS, SOURCE, THRESHOLD, money, payments
from tests.support.rules import guards

HOLDOUT = payments(12_000, SOURCE, seed=0)


def watch(holdout=HOLDOUT, threshold=THRESHOLD, costs=COSTS, **settings):
    policy = Policy(metric="cost", costs=costs, **settings)
    return Monitor(holdout["is_fraud"], holdout["score"], threshold=threshold, policy=policy, columns=holdout)


def check(monitor, rows, day=0):
    return monitor.check(rows["score"], batch_id=day, columns=rows)


def predictions(monitor, rows):
    measurement = monitor.holdout.measurement
    return with_costs(parse_predictions(rows["score"], measurement), rows, measurement)


@pytest.mark.parametrize("capacity", [None, 2500])
def test_the_forecast_and_the_promotion_check_count_the_same_money(capacity):
    monitor, coming = watch(capacity=capacity), payments(200_000, 0.25, seed=2)

    answer = check(monitor, payments(5000, 0.25, seed=1))
    promotion = check_answer(monitor, answer)
    monitor.adopt(answer)

    before, after = (
        money(coming, cut, capacity and 40 * capacity) / len(coming)
        for cut in (THRESHOLD, monitor.serving_threshold)
    )
    assert answer.action == "retrain"
    assert promotion.figures["gain"] == pytest.approx(answer.gain.value)
    by_class = [money(rows, THRESHOLD) / len(rows) for _, rows in HOLDOUT.groupby("is_fraud")]
    assert answer.serving.loss == pytest.approx(answer.estimate.prevalence @ by_class, rel=0.03)
    assert answer.gain.value == pytest.approx(before - after, abs=2 * answer.gain.standard_error)
    assert answer.outlook.serving.cost.low < 5000 * before < answer.outlook.serving.cost.high
    assert answer.outlook.serving.cost.value == pytest.approx(5000 * answer.serving.loss)
    assert answer.outlook.candidate.cost.low < 5000 * after < answer.outlook.candidate.cost.high


def test_a_correction_that_only_lengthens_a_full_queue_is_not_made():
    answer = check(watch(capacity=300), payments(5000, 0.25, seed=1))

    assert (answer.verdict, answer.action, answer.gain.value) == ("negligible", "keep", 0)
    assert answer.outlook.candidate.alerts.value > answer.outlook.serving.alerts.value > 300
    assert answer.outlook.candidate.missed == answer.outlook.serving.missed


def test_a_return_to_the_base_for_disputed_labels_is_judged_at_the_batchs_amounts_and_capacity():
    def disputed(factor):
        monitor, rows = watch(capacity=2500), payments(5000, 0.25, seed=1)
        monitor.adopt(check(monitor, rows))
        monitor.learn(0, rows["is_fraud"] * (rows.index % 12 == 0), rows["score"], columns=rows)
        rows = payments(5000, 0.25, seed=2)
        return check(monitor, rows.assign(amount=factor * rows["amount"]), day=1).decision

    as_ever, smaller = disputed(1), disputed(0.1)

    assert as_ever.cause.code == smaller.cause.code == "disputed"
    assert as_ever.candidate.trial.capacity == 0.5
    assert smaller.gain.candidate_loss < as_ever.gain.candidate_loss / 1.5


def test_rarer_but_larger_frauds_do_not_raise_the_cut_off():
    rarer = payments(20_000, 0.015, seed=1)

    as_ever, larger = (check(watch(), rarer.assign(amount=factor * rarer["amount"])) for factor in (1, 10))

    assert (as_ever.action, larger.action) == ("retrain", "keep")


@pytest.mark.parametrize("oddity", ["card checks", "one huge payment"])
def test_odd_amounts_neither_withdraw_a_good_correction_nor_spoil_the_forecast(oddity):
    monitor, rows = watch(), payments(8000, 0.35, seed=2)
    monitor.adopt(check(monitor, payments(8000, 0.2, seed=1)))
    good = rows.index[rows["is_fraud"] == 0]
    odd, amount = (good[::3], 0.01) if oddity == "card checks" else (good[:1], 1e9)
    rows.loc[odd, "amount"] = amount

    answer = check(monitor, rows, day=1)

    assert not answer.returns_to_base
    forecast = answer.outlook.serving.cost
    assert forecast.low < money(rows, monitor.serving_threshold) < forecast.high


def test_a_segment_that_only_loses_places_in_the_queue_is_not_harmed():
    def of(shares, rows, seed):
        parts = (payments(rows, share, seed + at).assign(shop=at) for at, share in enumerate(shares))
        return pd.concat(parts, ignore_index=True)

    holdout, rows = of([SOURCE] * 3, 4000, 0), of([SOURCE, SOURCE, 0.3], 2000, 10)
    policy = Policy(metric="cost", costs=COSTS, capacity=1200)
    given = {"threshold": THRESHOLD, "policy": policy, "columns": holdout, "segment": holdout["shop"]}
    monitor = Monitor(holdout["is_fraud"], holdout["score"], **given)

    assert monitor.check(rows["score"], segment=rows["shop"], columns=rows).action == "retrain"


@pytest.mark.parametrize("costs", [COSTS, [[0, 1], [20, 0]]])
def test_costs_that_were_written_for_another_order_of_the_classes_are_refused(costs):
    def start(costs, **more):
        labels, policy = np.where(HOLDOUT["is_fraud"], "fraud", "legit"), Policy(metric="cost", costs=costs)
        return Monitor(
            labels, HOLDOUT["score"], positive_class="fraud", policy=policy, columns=HOLDOUT, **more
        )

    with pytest.raises(LabelShiftError, match=r"a missed 'fraud' costs [15].*Swap the two"):
        start(costs)
    assert start([row[::-1] for row in costs[::-1]]).classes == ("fraud", "legit")
    assert start(costs, classes=["fraud", "legit"]).classes == ("fraud", "legit")


def test_the_best_in_hindsight_of_three_classes_minimises_the_cost():
    rng = np.random.default_rng(0)

    def draw(rows, mix):
        labels = rng.choice(3, rows, p=mix)
        signal = rng.normal(size=(rows, 3)) + 1.5 * np.eye(3)[labels]
        return labels, softmax(1.5 * signal + np.log([0.6, 0.3, 0.1]), axis=1)

    policy = Policy(metric="cost", costs=[[0, 1, 1], [1, 0, 1], [60, 60, 0]])
    holdout = Monitor(*draw(4000, [0.6, 0.3, 0.1]), policy=policy).holdout
    labels, scores = draw(3000, [0.65, 0.32, 0.03])
    period = Period("day", labels, parse_predictions(scores, holdout.measurement))

    loss = replay(holdout, [period], policy=policy).loss

    costs = np.array(policy.costs)
    bayes = ((scores * [0.65 / 0.6, 0.32 / 0.3, 0.3]) @ costs).argmin(axis=1)
    assert loss["best"] < 1.03 * costs[labels, bayes].mean() < loss["never"]


@pytest.mark.parametrize("capacity", [None, 200])
def test_the_audit_and_the_backtest_count_money_within_the_capacity(capacity):
    monitor, rows = watch(capacity=capacity), payments(4000, SOURCE, seed=3)
    check(monitor, rows)

    audit = monitor.learn(0, rows["is_fraud"], rows["score"], columns=rows)
    period = Period("day", rows["is_fraud"].to_numpy(), predictions(monitor, rows))
    result = replay(monitor.holdout, [period] * 3, policy=monitor.policy, labelling=Labelling())

    reviewed = rows[rows["score"] >= THRESHOLD].nlargest(capacity or len(rows), "score")
    assert audit.measured["loss"] == pytest.approx(money(rows, THRESHOLD, capacity) / len(rows))
    assert audit.measured["precision"] == pytest.approx(reviewed["is_fraud"].mean())
    assert result.loss["never"] == pytest.approx(audit.measured["loss"])
    least = min(money(rows, cut, capacity) for cut in rows["score"].quantile(np.linspace(0.5, 1, 60)))
    assert 0.95 * least < result.loss["best"] * len(rows) <= least + 1e-6


def test_tied_scores_fill_the_queue_whatever_the_order_of_the_rows():
    rows = pd.DataFrame({"is_fraud": np.repeat([1, 0], 1000), "score": 0.5, "amount": 1.0})
    monitor = watch(capacity=500)

    audit = monitor.learn("old", rows["is_fraud"], rows["score"], columns=rows)
    check(monitor, rows)
    period = Period("day", rows["is_fraud"].to_numpy(), predictions(monitor, rows))

    assert audit.outcome == "unrelated"
    measured = replay(monitor.holdout, [period], policy=monitor.policy).periods[0].measured
    assert measured["precision"] == pytest.approx(0.5, abs=0.06)


def test_the_rows_that_are_kept_of_a_large_batch_hold_its_money():
    monitor, errors = watch(), []
    for day in range(4):
        rows = payments(60_000, 0.1, seed=day, spread=2.0)
        monitor.learn(f"old {day}", rows["is_fraud"], rows["score"], columns=rows)
        kept = monitor._gate.store.labelled()[-1].rows
        at_stake = kept.weights @ (kept.labels * kept.columns["amount"]) / kept.size
        errors.append(at_stake / (rows["is_fraud"] * rows["amount"]).mean() - 1)

    own_noise = np.sqrt((np.exp(2.0**2) - 1) / 6000)  # Of the mean of the batch's 6,000 log-normal frauds.
    assert np.abs(errors).max() < own_noise


def test_amounts_survive_chunks_and_storage():
    monitor, rows = watch(), payments(3000, SOURCE, seed=4)
    parts = (summarize(predictions(monitor, part)).to_bytes() for part in (rows[:1000], rows[1000:]))

    merged = merge_summaries(map(BatchSummary.from_bytes, parts))
    stored = type(monitor.holdout).from_bytes(monitor.holdout.to_bytes())

    assert merged.costs == summarize(predictions(monitor, rows)).costs
    assert sum(merged.costs["amount"].values()) == 3000
    assert stored.predictions.columns["amount"].tolist() == HOLDOUT["amount"].tolist()


@pytest.mark.parametrize(
    ("amount", "message"),
    [
        (np.nan, "'amount' is missing in 1 of 100 rows, first in row 7"),
        (None, "'amount' is missing in 1 of 100 rows"),
        (-3, "negative in 1 of 100 rows"),
        (np.inf, r"1e\+15 or more"),
        ("12 EUR", "must be numbers"),
    ],
)
def test_an_amount_that_is_no_cost_is_refused(amount, message):
    rows = payments(100, SOURCE, seed=5)

    with pytest.raises(LabelShiftError, match=message):
        watch().check(rows["score"], columns={"amount": [*[1.0] * 7, amount, *[1.0] * 92]})


def test_a_missing_column_and_bad_settings_are_named():
    with pytest.raises(LabelShiftError, match=r"Pass columns=\{'amount': values\}"):
        watch().check(HOLDOUT["score"])
    with pytest.raises(LabelShiftError, match="3 values of 'amount' for 12,000 rows"):
        watch().check(HOLDOUT["score"], columns={"amount": [1, 2, 3]})
    with pytest.raises(LabelShiftError, match="capacity is 0"):
        Policy(capacity=0)
    with pytest.raises(LabelShiftError, match="or the name of a column"):
        Policy(metric="cost", costs=[[0, "5"], [1, 0]])


def test_the_forecasts_intervals_hold_with_heavy_tails():
    held = coverage(12)

    assert held.mean().min() >= 90


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("threshold", [None, 0.2])
def test_the_cut_off_decides_as_the_corrected_scores_do(threshold, positive):
    def both(rows):
        return np.column_stack([1 - rows["score"], rows["score"]])

    monitor = Monitor(HOLDOUT["is_fraud"], both(HOLDOUT), threshold=threshold, positive_class=positive)
    assert monitor.serving_threshold == (threshold or 0.5)

    monitor.adopt(monitor.check(both(payments(5000, 0.3, seed=1))))

    cut, weights = monitor.serving_threshold, np.array(monitor.serving_correction.weights)
    raw = np.array([0, 1, np.nextafter(cut, 0), cut, np.nextafter(cut, 1), *np.linspace(0, 1, 101)])
    scores = np.column_stack([1 - raw, raw][:: 1 if positive else -1]) * weights
    scores /= scores.sum(axis=1, keepdims=True)
    expected = scores[:, positive] >= threshold if threshold else scores.argmax(axis=1) == positive
    assert (
        raw > cut if monitor.serving_correction.operator == ">" else raw >= cut
    ).tolist() == expected.tolist()


def overconfident(threshold):
    """The mix stays, but the low scores sink, which no weights that calibrate them all would mend."""
    monitor, days = watch(threshold=threshold, costs=[[0, 1], [50, 0]]), []
    for day in range(6):
        rows = payments(6000, SOURCE, seed=10 + day)
        days.append(rows.assign(score=expit(np.minimum(logit(rows["score"]), 3 * logit(rows["score"]) + 4))))
        if day:
            monitor.learn(day - 1, days[-2]["is_fraud"], days[-2]["score"])
        if (answer := check(monitor, days[-1], day)).action == "retrain":
            monitor.adopt(answer)
    return monitor.serving_threshold


@guards("retuning")
def test_labels_retune_a_cut_off_that_was_chosen_for_the_costs():
    best = 3 * logit(1 / 51) + 4

    assert logit(overconfident(1 / 51)) == pytest.approx(best, abs=1.5)


def test_a_cut_off_that_was_chosen_for_other_reasons_only_follows_the_mix():
    assert overconfident(0.5) > 0.3
