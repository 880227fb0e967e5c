"""`labelshift export` and `labelshift record`, and a gate that has no model."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

from airflow_labelshift import LabelShiftError, LabelShiftTaskGroup, LateLabels, LoggedPredictions, Policy
from airflow_labelshift.data import open_files
from tests.support import payments as paying
from tests.support.fraud import LABEL, SHIFTED, SOURCE, Fraud, draw
from tests.support.gate_dags import failure_of, retrying_dag
from tests.support.gate_steps import Gate, run_gate
from tests.support.pages import assert_inert, words


def test_the_export_and_the_record_follow_a_promotion_and_its_rollback(fraud, shell):
    run_gate(fraud, SOURCE, 1, adjust=True)
    assert "has recorded no change" in shell("record gate").err
    gate = run_gate(fraud, SHIFTED, 2, adjust=True, promote=False)
    assert shell("export gate").json["threshold"] == 0.5
    shell("promote gate --why 'ticket <b>7</b>'")

    exported, record = shell("export gate").json, shell("record gate --report change.html").out

    rows = draw(5000, SHIFTED, seed=5).drop(columns=LABEL)
    base, promoted = (fraud.registry.load(fraud.name, version) for version in "12")
    assert ((base.predict_proba(rows)[:, 1] > exported["threshold"]) == promoted.predict(rows)).all()
    assert (exported["classes"], exported["version"], exported["is_exact"]) == ([0, 1], "2", True)
    assert exported["weights"] == pytest.approx(gate.result["weights"])
    assert {**shell("status --json").json["gates"][0]["serving_correction"], "schema_version": 1} == exported
    assert gate.document("serving")["version"] == "1"
    assert "What to expect of the next batch" in gate.report()
    assert_inert(page := Path("change.html").read_text())
    for text in (
        "from version 1 to 2",
        "Batch day 2, dated 2026-01-02",
        "made by ada",
        "ticket <b>7</b>",
        "Alerts",
    ):
        assert text in record
        assert text in words(page)

    shell(next(line for line in record.splitlines() if "roll-back" in line).strip())

    assert (shell("export gate").json["threshold"], fraud.aliases["champion"]) == (0.5, "1")
    undone = shell("record gate").out
    assert "The correction was withdrawn" in undone
    assert "point the alias at version 2 again" in undone
    assert "roll-back" not in undone
    assert record.startswith(shell("record gate --version 2").out)
    assert "It has records of the versions 2, 1." in shell("record gate --version 9").err


def test_the_export_of_a_refitted_version_says_that_it_is_not_exact(fraud, shell):
    run_gate(fraud, SHIFTED, 1)

    answer = shell("export fraud --format sql --scores 'raw score'")

    assert answer.out.startswith('CASE ("raw score" > 0.1')
    assert "was refitted" in answer.err
    assert "No person approved it" in shell("record fraud").out


def test_the_export_has_the_cut_that_is_inside_the_model(registry, shell):
    fraud = Fraud(registry, estimator=FixedThresholdClassifier(LogisticRegression(), threshold=0.6))
    run_gate(fraud, SHIFTED, 1, adjust=True)

    assert shell("export gate").json["base_threshold"] == 0.6


def test_sql_is_not_made_for_a_column_of_corrected_scores(fraud, shell):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    served = fraud.registry.load(fraud.name, "2").predict_proba(draw(3000, SHIFTED, 7).drop(columns=LABEL))
    pd.DataFrame({"score": served[:, 1], "version": 2}).to_parquet("log.parquet")
    log = open_files("log.parquet").with_logged(scores("log.parquet", model_version="version"))
    Gate(fraud, log, day=2, adjust=True, gate_id="gate").run()

    assert "would correct them twice" in shell("export gate --format sql").err
    assert shell("export gate --format sql --scores raw").out.startswith('CASE ("raw" > 0.1')


def test_a_refit_sets_the_costs_aside_for_a_model_that_names_no_inputs(fraud):
    train = pd.read_parquet(fraud.train)
    model = LogisticRegression().fit(train.drop(columns=LABEL).to_numpy(), train[LABEL])
    mlflow.sklearn.save_model(model, "unnamed", serialization_format="cloudpickle", pip_requirements=[])
    fraud.registry.register_folder(fraud.name, Path("unnamed").absolute())
    for path in (fraud.train, fraud.holdout, batch := fraud.batch(SHIFTED)):
        pd.read_parquet(path).assign(price=5.0).to_parquet(path)
    policy = Policy(metric="cost", costs=[[0, 5], ["price", 0]])

    gate = Gate(fraud, batch, policy=policy, cost_columns=("price",)).run()

    assert gate.result["outcome"] == "promoted"


def test_a_model_is_judged_in_money_on_the_holdout_and_on_labels(fraud):
    def priced(path):
        rows = pd.read_parquet(path)
        rows.assign(price=np.exp(rows["velocity"])).to_parquet(path)
        return path

    priced(fraud.holdout)
    policy = Policy(metric="cost", costs=[[0, 2], ["price", 0]], capacity=1500)
    options = {"policy": policy, "cost_columns": ("price",), "promote": "confirmed"}
    labelled = pd.read_parquet(priced(first := fraud.batch(SHIFTED, labelled=True)))
    labelled.assign(day="day 1").to_parquet("labels.parquet")
    labels = LateLabels("labels.parquet", batch="day")

    asked = Gate(fraud, first, day=1, **options).run()
    confirmed = Gate(fraud, priced(fraud.batch(SHIFTED)), day=2, labels=labels, **options).run()

    flagged = fraud.registry.load(fraud.name, "1").predict(labelled[["amount", "velocity"]])
    cost = np.where(labelled[LABEL], labelled["price"] * (1 - flagged), 2 * flagged).mean()
    assert (asked.result["outcome"], confirmed.result["outcome"]) == ("challenger", "promoted")
    assert asked.document("audit")["measured"]["loss"] == pytest.approx(cost)
    assert confirmed.document("outcome")["comparison"]["figures"]["serving_loss"] == pytest.approx(cost)
    with pytest.raises(LabelShiftError, match="Give ConfusionMatrixOperator the same policy"):
        Gate(fraud, first, day=3, policy=policy).run()


def scores(path, **more):
    return LoggedPredictions(path, scores="score", **more)


def test_a_gate_with_no_model_adopts_and_withdraws_a_cut_off_by_segment(registry, run_dag, shell):
    def write(name, shares, seed):
        parts = (
            paying.payments(6000, share, seed + at).assign(region=region)
            for at, (region, share) in enumerate(shares.items())
        )
        pd.concat(parts).to_parquet(name)

    write("holdout.parquet", {"north": paying.SOURCE, "O'Neill": paying.SOURCE}, 0)
    told, outputs = [], []
    notifiers = dict.fromkeys(("promoted", "withdrawn"), lambda context: told.append(context["labelshift"]))
    with retrying_dag() as dag:
        LabelShiftTaskGroup(
            gate_id="team/fraud",
            holdout=scores("holdout.parquet"),
            target=scores("batch.parquet"),
            label=LABEL,
            experiment=registry.experiment,
            threshold=0.1,
            segment="region",
            promote=True,
            notifiers=notifiers,
        )

    for day, share in enumerate([0.3, paying.SOURCE], 1):
        write("batch.parquet", {"north": paying.SOURCE, "O'Neill": share}, 10 * day)
        outputs.append(run_dag(dag, day=day).xcom("done")["serving_correction"])

    adopted, withdrawn = outputs
    assert (adopted["version"], adopted["threshold"], list(adopted["segments"])) == ("2", 0.1, ["O'Neill"])
    assert adopted["segments"]["O'Neill"]["threshold"] == pytest.approx(0.0135, rel=0.25)
    assert (withdrawn["version"], withdrawn["segments"]) == ("1", {})
    assert len(told) == 2
    assert "in segment O'Neill" in shell("record team/fraud --version 2").out
    with retrying_dag() as other:
        logs = {"holdout": scores("holdout.parquet"), "target": scores("batch.parquet")}
        LabelShiftTaskGroup(gate_id="team/fraud", label=LABEL, experiment="staging", **logs)
    assert "would move each other's cut-off" in failure_of(run_dag(other), "fetch_model")


def test_a_gate_with_no_model_refuses_what_needs_one(fraud, run_dag):
    arguments = {"holdout": fraud.holdout, "target": fraud.holdout, "label": LABEL, "experiment": "none"}
    with retrying_dag() as dag:
        LabelShiftTaskGroup(**arguments)

    assert "must be LoggedPredictions" in failure_of(run_dag(dag), "confusion_matrix")
    with retrying_dag() as dag:
        with pytest.raises(LabelShiftError, match="cannot train or run a model"):
            LabelShiftTaskGroup("trained", train=fraud.train, **arguments)
        LabelShiftTaskGroup(gate_id=fraud.name, **arguments)
    assert "is a model of yours" in failure_of(run_dag(dag), "fetch_model")
    assert list(fraud.versions) == ["1"]
