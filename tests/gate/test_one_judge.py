"""The forecast, the promotion check, the backtest and the DAG all ask one judge."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.predictions import as_predictions
from tests.support.classifiers import save_sklearn
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.gate_steps import Gate
from tests.support.late import Days, quiet, unseen_fraud
from tests.support.regions import RATES, knowing_the_region, regions
from tests.support.shell import labelshift

COSTS = [[0, 1], [5, 0]]


@dataclass(frozen=True)
class Setting:
    metric: str
    threshold: float | None
    is_rebalanced: bool
    has_segments: bool

    def __str__(self):
        names = (
            self.metric,
            self.threshold,
            self.is_rebalanced and "rebalanced",
            self.has_segments and "segments",
        )
        return "-".join(str(name) for name in names if name)

    @property
    def policy(self):
        return Policy(metric=self.metric, costs=COSTS if self.metric == "cost" else None)

    @property
    def options(self):
        costs = "" if self.metric != "cost" else " --costs [[0,1],[5,0]]"
        threshold = f" --threshold {self.threshold}" if self.threshold else ""
        return f"--metric {self.metric}{costs}{threshold}{' --segment region' * self.has_segments}"


SETTINGS = [
    Setting(*each)
    for each in product(
        ("log_loss", "brier", "error_rate", "cost"), (None, 0.3), (False, True), (False, True)
    )
]
# Each value of each setting occurs, and costs on a rebalanced base with and without a threshold.
ON_MLFLOW = [
    Setting("log_loss", None, False, False),
    Setting("cost", None, True, False),
    Setting("cost", 0.3, True, True),
    Setting("error_rate", 0.3, False, False),
    Setting("brier", None, True, True),
]


def shifted(seed, setting):
    """With segments one region shifts, and otherwise all do."""
    # A low cut-off already suits a rise, so under the error rate it takes a fall for a correction to gain.
    odds = 1 / 8 if (setting.metric, setting.threshold) == ("error_rate", 0.3) else 8
    rates = {name: odds * rate / (1 + (odds - 1) * rate) for name, rate in RATES.items()}
    return regions(seed, **({"north": 0.6} if setting.has_segments else rates))


def times(scores, odds):
    return scores * odds / (scores * odds + 1 - scores)


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_the_forecast_and_the_promotion_check_give_one_gain(setting):
    known, batch = regions(0), shifted(1, setting)
    known["score"], batch["score"] = (
        times(each["score"], 5 if setting.is_rebalanced else 1) for each in (known, batch)
    )
    column = (lambda rows: rows["region"]) if setting.has_segments else (lambda rows: None)
    monitor = Monitor(
        known[LABEL],
        known["score"],
        policy=setting.policy,
        threshold=setting.threshold,
        segment=column(known),
        source_prevalence=known[LABEL].mean(),  # One shifted batch cannot show which side was rebalanced.
    )
    found = monitor.check(batch["score"], segment=column(batch))

    # The holdout is read again in another order, and the built model works from the published weights.
    rows = known.sample(frac=1, random_state=0)
    weights = np.array([found.segment_weights.get(name, found.correction_weights) for name in rows["region"]])
    base, built = (
        as_predictions(monitor.holdout.measurement, scores=times(rows["score"], odds).to_numpy()).by(
            column(rows)
        )
        for odds in (1, weights[:, 1] / weights[:, 0])
    )
    read = Labels(rows[LABEL].to_numpy(), base, np.ones(len(rows)), len(rows))
    decision = found.decision
    if decision.segment and decision.action != "retrain":  # Its own gain was too small to propose anything.
        assert found.gain.share < 0.01 or found.gain.low <= 0
        return
    evidence = evidence_for(
        found.candidate, monitor.holdout, (), list(found.segments.values()), holdout_rows=read
    )
    check = check_promotion(found.candidate, built, base, evidence, setting.policy)

    forecast = decision.comparison.gain
    assert (check.figures["gain"], check.figures["gain_low"]) == pytest.approx((forecast.value, forecast.low))
    assert check.wins == (found.action == "retrain")


def register_regional(fraud, setting):
    """Replace the problem's model and data with those of the regions."""
    train = regions(5).drop(columns="score")
    train.to_parquet(fraud.train)
    regions(0).drop(columns="score").to_parquet(fraud.holdout)
    weights = {0: 1, 1: 5} if setting.is_rebalanced else None
    fraud.register(knowing_the_region(LogisticRegression(C=100, class_weight=weights)))


@pytest.mark.parametrize("setting", [each for each in ON_MLFLOW if not each.has_segments], ids=str)
def test_a_saved_adjustment_gains_what_its_run_forecast(fraud, setting):
    register_regional(fraud, setting)
    shifted(1, setting).drop(columns=["score", LABEL]).to_parquet("batch.parquet")
    gate = Gate(fraud, "batch.parquet", adjust=True, policy=setting.policy, threshold=setting.threshold)

    gate.run(until="test_shift")
    for task in ("retrain", "promote"):  # Whatever the verdict, so that a forecast of a loss is checked too.
        gate.run_task(task)

    metrics = gate.record.data.metrics
    assert metrics["comparison/gain"] == pytest.approx(metrics["expected_gain"])
    assert metrics["comparison/gain_low"] == pytest.approx(metrics["expected_gain_low"])


def through_the_dag(fraud, worlds, *, renew=False, **options):
    """Each day's action, basis and whether it promoted. Corrections are adjustments, as in a backtest."""
    days, answers = Days(fraud, renew=renew, **options), []
    for day, world in enumerate(worlds, 1):
        if day > 1:
            days.label(day - 1)
        gate = days.gate(day, world).run(until="test_shift")
        is_renewal = gate.document("verdict")["renews"]
        gate.adjust = not is_renewal
        if gate.result["action"] == "retrain":
            gate.run(start="retrain")
        answers.append(
            (
                gate.result["action"],
                gate.result["basis"],
                is_renewal,
                gate.result.get("outcome") == "promoted",
            )
        )
    pd.concat(rows.assign(day=day) for day, rows in days.rows.items()).to_parquet("history.parquet")
    return answers


def through_the_backtest(fraud, shell, version, options):
    model = fraud.registry.model_folder("fraud", version)
    result = shell(
        f"backtest --holdout {fraud.holdout} --history history.parquet --label {LABEL} --period day "
        f"--model {model} --label-delay 1 --json {options}"
    )
    return [
        tuple(each[name] for name in ("action", "basis", "renewal", "promoted"))
        for each in result.json["periods"]
    ]


@pytest.mark.parametrize("setting", ON_MLFLOW, ids=str)
def test_a_backtest_takes_the_same_actions_as_the_dag(fraud, shell, setting):
    def usual(rows, seed):
        return regions(seed).drop(columns="score")

    def moved(rows, seed):
        return shifted(seed, setting).drop(columns="score")

    def unseen(rows, seed):
        frame = usual(rows, seed)
        return frame.assign(
            **{LABEL: frame[LABEL] | (np.random.default_rng(seed + 1).random(len(frame)) < 0.4)}
        )

    register_regional(fraud, setting)
    options = {
        "policy": setting.policy,
        "threshold": setting.threshold,
        "segment": "region" if setting.has_segments else None,
    }

    answers = through_the_dag(fraud, [moved, usual, unseen, unseen, unseen], **options)

    assert through_the_backtest(fraud, shell, "2", setting.options) == answers
    assert any(promoted for *_, promoted in answers)


def test_a_backtest_renews_when_the_dag_does(fraud, shell):
    def new_pattern(rows, seed):
        """The old model keeps some skill. Labels that it could not predict at all would teach nothing."""
        frame = quiet(rows, seed)
        return frame.assign(velocity=frame["velocity"] - 1.6 * frame[LABEL])

    worlds = [quiet, unseen_fraud, *[new_pattern] * 5]

    answers = through_the_dag(fraud, worlds, renew=True)

    assert through_the_backtest(fraud, shell, "1", f"--train {fraud.train}") == answers
    assert sum(is_renewal and promoted for *_, is_renewal, promoted in answers) >= 2


def test_a_backtest_refuses_a_holdout_with_training_rows_though_no_renewal_is_due(fraud):
    model, history = fraud.registry.scratch() / "model", fraud.folder / "short.parquet"
    save_sklearn(fraud.registry.load("fraud", "1"), model, quiet(5, 0).drop(columns=LABEL))
    quiet(120, 7).assign(day=np.arange(120) // 60).to_parquet(history)

    answer = labelshift(
        f"backtest --model {model} --holdout {fraud.holdout} --train {fraud.holdout} --history {history} "
        f"--label {LABEL} --period day --label-delay 1"
    )

    assert "3,000 of the holdout's 3,000 rows also occur in the training data" in " ".join(answer.err.split())


def test_a_winner_over_the_cap_waits_for_a_person_in_the_dag_the_backtest_and_a_monitor(fraud):
    policy, worlds = Policy(max_alert_rate=0.2), [lambda rows, seed: draw(rows, SHIFTED, seed)] * 2
    model, known = fraud.registry.load("fraud", "1"), draw(3000, SOURCE, seed=2)

    def scores(rows):
        return model.predict_proba(rows[["amount", "velocity"]])

    answers = through_the_dag(fraud, worlds, policy=policy)
    batches = [rows for _, rows in pd.read_parquet("history.parquet").groupby("day")]
    monitor = Monitor(known[LABEL], scores(known), policy=policy)
    periods = [
        Period("", rows[LABEL].to_numpy(), as_predictions(monitor.holdout.measurement, scores=scores(rows)))
        for rows in batches
    ]
    replayed = replay(monitor.holdout, periods, policy=policy, labelling=Labelling()).periods
    first = monitor.check(scores(batches[0]))

    assert [(each[0], each[-1]) for each in answers] == [("retrain", False), ("keep", False)]
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert [(each.action, each.promoted) for each in replayed] == [("retrain", False), ("keep", False)]
    assert "waits for a person" in replayed[1].reason
    assert (first.action, monitor.adopt(first)) == ("retrain", False)
    assert "waits for a person" in monitor.check(scores(batches[1])).reason
    assert monitor.serving_prevalence[1] == pytest.approx(SOURCE)
    assert monitor.adopt(first, approved=True)
    assert monitor.serving_prevalence[1] == pytest.approx(SHIFTED, abs=0.05)
