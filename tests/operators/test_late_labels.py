"""Late labels in real DAG runs. Earlier days go through the steps, which is much quicker."""

import json
from datetime import timedelta
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import Files, LabelShiftTaskGroup, LateLabels, LoggedPredictions, Policy, Sql
from airflow_labelshift.compat import EmptyOperator, TaskGroup
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators import (
    ConfusionMatrixOperator,
    FetchModelOperator,
    LabelAuditOperator,
    PromoteModelOperator,
    ReweightedRetrainOperator,
    ShiftBranchOperator,
    ShiftTestOperator,
)
from tests.support.classifiers import save_sklearn
from tests.support.dag_runs import new_dag, task
from tests.support.fraud import LABEL, SOURCE
from tests.support.gate_dags import MEASURING
from tests.support.late import Days, quiet, same_rows_other_cause

GROUP = {
    "model_uri": "models:/fraud@champion",
    "holdout": "holdout.parquet",
    "target": "batch.parquet",
    "train": "train.parquet",
    "label": LABEL,
    "experiment": "fraud",
}
LABELS = LateLabels("labelled", batch="day")
LOGGED = LateLabels(LoggedPredictions("labelled", scores="score"), batch="day")


def batch_of(days, day, world):
    """Write the day's batch for a DAG, and return its path."""
    days.gate(day, world)
    return str(days.fraud.folder / f"day-{day}.parquet")


@pytest.mark.versions
def test_the_group_renews_the_model_from_templated_labels(fraud, run_dag):
    days = Days(fraud)
    for day in (1, 2, 3):
        days.label(day, same_rows_other_cause(2000, day))
    labels = LateLabels("{{ params.folder }}/*.parquet", batch="{{ params.column }}")
    # A correction that is due would go first, and no weights save this much.
    policy = Policy(min_gain=0.1)
    with new_dag(params={"folder": str(days.folder), "column": "day"}) as dag:
        LabelShiftTaskGroup(
            target=batch_of(days, 4, same_rows_other_cause),
            **fraud.arguments(labels=labels, renew=True, promote="confirmed", policy=policy),
        )

    result = run_dag(dag, day=4)

    assert result.succeeded() == MEASURING | {"retrain", "promote", "done"}
    assert fraud.registry.document(fraud.registry.runs()[-1], "verdict")["renews"]
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    assert days.true_loss(same_rows_other_cause) < 0.8 * days.true_loss(same_rows_other_cause, "1")
    assert (labels.source, labels.batch) == ("{{ params.folder }}/*.parquet", "{{ params.column }}")


def read_labels(token):
    raise AssertionError("Parsing a DAG must read nothing.")


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("https://user:hunter2@127.0.0.1/{{ ds }}.csv", "127.0.0.1/{{ ds }}.csv"),
        (Files("https://127.0.0.1/labels.csv?signature=hunter2"), "127.0.0.1/labels.csv"),
        (Sql("SELECT * FROM t WHERE key = :key", conn_id="dwh", parameters={"key": "hunter2"}), "dwh"),
        (partial(read_labels, "hunter2"), "read_labels()"),
    ],
    ids=["url", "files", "sql", "callable"],
)
def test_the_serialised_dag_holds_no_secret_and_no_memory_address(source, shown):
    serialization = import_module("airflow.serialization.serialized_objects")
    serializer = getattr(serialization, "DagSerialization", None) or serialization.SerializedDAG
    with new_dag() as dag:
        labels = LateLabels(source, batch="day", settled_after=timedelta(days=30))
        LabelShiftTaskGroup(**GROUP, labels=labels, renew=True, promote="confirmed")
        LabelShiftTaskGroup(
            **GROUP, group_id="joined", labels=LateLabels("a", id="id", rows=source, batch="day")
        )

    stored = json.dumps(serializer.to_dict(dag))

    assert shown in stored
    assert "hunter2" not in stored
    assert " at 0x" not in stored


def test_a_users_retrained_model_is_promoted_under_the_verdict_stable(fraud, run_dag):
    days, folder = Days(fraud), fraud.folder / "retrained"
    for day in (1, 2, 3):
        days.label(day, same_rows_other_cause(2000, day))

    with new_dag() as dag:
        fetch = FetchModelOperator(
            task_id="fetch_model", model_uri="models:/fraud@champion", experiment=fraud.registry.experiment
        )
        measure = ConfusionMatrixOperator(task_id="measure", gate=fetch, holdout=fraud.holdout, label=LABEL)
        test = ShiftTestOperator(task_id="test_shift", gate=measure, target=batch_of(days, 4, quiet))
        branch = ShiftBranchOperator(task_id="branch", gate=test, follow_task_ids_if_retrain="correct")
        branch >> EmptyOperator(task_id="correct")

        @task
        def train():
            rows = pd.read_parquet(days.folder / "1.parquet")
            features = rows[["amount", "velocity"]]
            save_sklearn(LogisticRegression().fit(features, rows[LABEL]), folder, features)
            return str(folder)

        PromoteModelOperator(
            task_id="promote",
            gate=branch,
            holdout=fraud.holdout,
            candidate=train(),
            labels=days.labels,
            renew=True,
            trained_until="{{ macros.ds_add(ds, -3) }}",
            promote=True,
        )

    result = run_dag(dag, day=4)

    assert (result.states["correct"], result.states["promote"]) == ("skipped", "success")
    gate = result.xcom("promote")
    assert (gate["verdict"], gate["action"], gate["outcome"]) == ("stable", "keep", "promoted")
    assert days.true_loss(same_rows_other_cause) < 0.5 * days.true_loss(same_rows_other_cause, "1")


@pytest.mark.parametrize(("route", "followed"), [(None, ["own.promote"]), ("own.promote", []), ("own", [])])
def test_a_task_that_judges_a_users_model_keeps_to_an_arm_that_it_was_given(route, followed):
    with new_dag():
        branch = ShiftBranchOperator(
            task_id="branch", gate={"action": "keep"}, follow_task_ids_if_retrain=route
        )
        with TaskGroup("own"):
            PromoteModelOperator(
                task_id="promote",
                gate=branch,
                holdout="holdout.csv",
                candidate="model",
                labels=LABELS,
                renew=True,
            )

    assert branch.choose_branch({}) == followed


def audit(fraud, name, rows, **arguments):
    """An audit of day 1, by its date, with a task for each outcome."""
    arms = {outcome: f"{name}_{outcome}" for outcome in ("holds", "not", "inconclusive")}
    LabelAuditOperator(
        task_id=name,
        labelled=partial(rows.copy),
        experiment=fraud.registry.experiment,
        batch_id="2026-01-01",
        **{f"follow_task_ids_if_{outcome}": task_id for outcome, task_id in arms.items()},
        **arguments,
    ) >> [EmptyOperator(task_id=task_id) for task_id in arms.values()]


def test_audits_of_few_missing_and_unevenly_sampled_labels_take_their_branches(fraud, run_dag):
    days = Days(fraud)
    gates = {name: days.gate(1, quiet, gate_id=name).run() for name in ("few", "gaps", "uneven")}
    rows = days.rows[1]
    chance = np.where(rows["amount"] > 0.5, 1, 0.3)
    uneven = rows.assign(chance=chance)[np.random.default_rng(0).random(len(rows)) < chance]
    with new_dag() as dag:
        audit(fraud, "few", rows[:20], gate_id="few")
        audit(fraud, "gaps", rows.assign(**{LABEL: rows[LABEL][:1200]}), gate_id="gaps")
        audit(fraud, "uneven", uneven, gate_id="uneven", sampling_probability="chance")

    result = run_dag(dag, day=2)

    assert result.succeeded() == {*gates, "few_inconclusive", "gaps_holds", "uneven_holds"}
    assert result.xcom("gaps", "audit")["batch_id"] == "2026-01-01T00:00:00+00:00"
    assert gates["gaps"].record.data.metrics["audit/labelled_rows"] == 1200
    assert uneven[LABEL].mean() > SOURCE + 0.05
    assert gates["uneven"].record.data.metrics["audit/prevalence/1"] == pytest.approx(SOURCE, abs=0.03)


group = partial(LabelShiftTaskGroup, **GROUP)
shift_test = partial(ShiftTestOperator, task_id="task", gate={}, target="batch.parquet")
retrain = partial(
    ReweightedRetrainOperator, task_id="task", gate={}, train="train.csv", holdout="holdout.csv"
)
promote = partial(PromoteModelOperator, task_id="task", gate={}, holdout="holdout.parquet")


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (group, {"labels": "labelled/"}, "labels is a str, but must be LateLabels"),
        (group, {"renew": True}, "renew=True needs labelled rows"),
        (group, {"renew": True, "labels": LABELS, "correction": "adjust"}, "Use correction='retrain'"),
        (group, {"renew": True, "labels": LOGGED}, "not LoggedPredictions"),
        (group, {"labels": LABELS, "promote": "confirm"}, "must be True, False, 'approval' or 'confirmed'"),
        (shift_test, {"renew": True}, "renew=True needs labelled rows"),
        (retrain, {"labels": Files("labelled/")}, "labels is a Files, but must be LateLabels"),
        (promote, {"renew": True, "labels": LABELS}, "together with candidate="),
        (promote, {"renew": True, "candidate": "model"}, "renew=True needs labelled rows"),
        (promote, {"renew": True, "candidate": "model", "labels": LOGGED}, "not LoggedPredictions"),
        (promote, {"candidate": "model", "trained_until": "2026-01-01"}, "Pass renew=True"),
        (partial(LateLabels, "labelled/", batch="day"), {"settled_after": 30}, "must be like timedelta"),
        (partial(LateLabels, "outcomes/", batch="day"), {"id": "id"}, "needs id= and rows= together"),
        (partial(LateLabels, LOGGED.source, batch="day"), {"id": "id", "rows": "a"}, "Pass those as rows="),
    ],
)
def test_wrong_arguments_are_refused_when_the_dag_is_parsed(build, arguments, message):
    with new_dag(), pytest.raises(ConfigurationError, match=message):
        build(**arguments)
