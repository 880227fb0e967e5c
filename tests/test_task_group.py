import inspect
import json
import os
import re

import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import LabelShiftError, LabelShiftTaskGroup, Policy, operators
from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.steps import status
from tests.support.dag_runs import new_dag, task
from tests.support.fraud import LABEL, SHIFTED, SOURCE, Fraud
from tests.support.gate_dags import MEASURING, failure_of, gate_dag, retrying_dag


@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(LogisticRegression(), id="linear", marks=pytest.mark.versions),
        pytest.param(RandomForestClassifier(30, min_samples_leaf=40, random_state=0), id="forest"),
    ],
)
def test_a_shift_is_corrected_and_promoted(registry, run_dag, estimator):
    fraud = Fraud(registry, estimator=estimator)
    environment = dict(os.environ)

    result = run_dag(gate_dag(fraud, fraud.batch(SHIFTED), promote=True))

    assert result.succeeded() == MEASURING | {"retrain", "promote", "done", "next"}
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    assert fraud.true_loss("2", SHIFTED) < 0.85 * fraud.true_loss("1", SHIFTED)
    (run,) = registry.runs()
    assert run.info.status == "FINISHED"
    assert run.data.metrics["prevalence/1"] == pytest.approx(SHIFTED, abs=0.06)
    assert run.data.metrics["comparison/candidate_loss"] < run.data.metrics["comparison/serving_loss"]
    assert run.data.tags["labelshift.outcome"] == "promoted"
    assert result.asset_events()["labelshift://promoted/fraud"]["new_version"] == "2"
    assert {key: value for key, value in os.environ.items() if "MLFLOW" in key} == {
        key: value for key, value in environment.items() if "MLFLOW" in key
    }


@pytest.mark.versions
def test_a_quiet_batch_keeps_the_model_and_is_recorded_in_full(fraud, run_dag, monkeypatch):
    reads, view_of = [], status.view_of
    monkeypatch.setattr(status, "view_of", lambda *given: reads.append(given) or view_of(*given))

    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE)))

    assert len(reads) == 1  # The report, the output and the notifiers share it.
    assert result.succeeded() == MEASURING | {"keep", "done", "next"}
    assert fraud.versions == ["1"]
    assert result.asset_events() == {}
    (run,) = fraud.registry.runs()
    assert run.info.status == "FINISHED"
    assert (
        run.data.tags.items()
        >= {
            "labelshift.verdict": "stable",
            "labelshift.action": "keep",
            "labelshift.model_version": "1",
            "labelshift.gate_id": f"{result.dag_id}.gate.fraud",
            "labelshift.batch_id": "2026-01-01T00:00:00+00:00",
            "labelshift.dag_id": result.dag_id,
            "labelshift.dag_run_id": result.run_id,
        }.items()
    )
    names = ("confusion", "weights", "test", "verdict", "provenance")
    documents = {name: fraud.registry.document(run, name) for name in names}
    assert {document["schema_version"] for document in documents.values()} == {3}
    assert [sum(column) for column in zip(*documents["confusion"]["counts"], strict=True)] == [2400, 600]
    assert run.data.metrics["sigma_min"] == documents["confusion"]["sigma_min"]
    assert run.data.metrics["pvalue"] == documents["test"]["pvalue"] > 0.05
    assert run.data.metrics["statistic"] == documents["test"]["statistic"]
    assert [run.data.metrics[f"weight/{label}"] for label in (0, 1)] == documents["weights"]["weights"]
    assert documents["provenance"]["policy"]["alpha"] == 0.05
    assert documents["provenance"]["data"]["target"]["fingerprint"]
    assert "stable" in fraud.registry.file(run, "report.html").read_text().lower()
    assert len(json.dumps(result.xcom("test_shift"))) < 2000


@pytest.mark.versions
def test_a_sharded_batch_is_adjusted_for_and_the_winner_waits_as_challenger(fraud, run_dag):
    for part in range(3):
        fraud.batch(SHIFTED, rows=700, path=f"parts/{part}.parquet")
    dag = gate_dag(fraud, f"{fraud.folder}/parts", shards=2, correction="adjust", train=None)

    result = run_dag(dag)

    shards = {("score_shard", 0), ("score_shard", 1)}
    assert result.succeeded() == MEASURING | shards | {"retrain", "promote", "done", "next"}
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert list(result.asset_events()) == ["labelshift://challenger/fraud"]
    (run,) = fraud.registry.runs()
    assert (run.info.status, run.data.metrics["rows"]) == ("FINISHED", 2100)


@pytest.mark.versions
def test_a_broken_feature_calls_for_a_person_and_the_dag_goes_on(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE, broken=True), promote=True))

    assert result.succeeded() == MEASURING | {"investigate", "done", "next"}
    assert result.asset_events()["labelshift://investigate/fraud"]["verdict"] == "other_shift"
    assert fraud.versions == ["1"]


def test_investigate_can_fail_so_that_alerts_fire(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE, rows=8), fail_on_investigate=True))

    assert "8 rows" in failure_of(result, "investigate")
    assert result.state == "failed"
    (run,) = fraud.registry.runs()
    assert (run.info.status, run.data.tags["labelshift.verdict"]) == ("FAILED", "inconclusive")


@pytest.mark.versions
def test_a_failed_refit_stops_the_dag_fails_the_run_and_registers_nothing(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SHIFTED), train=f"{fraud.folder}/absent.parquet"))

    assert (result.states["retrain"], result.instances["retrain"].try_number) == ("failed", 1)
    if AIRFLOW_VERSION != (3, 1):  # Its `dag.test()` does not show a callback the exception.
        assert "absent.parquet" in failure_of(result, "retrain")
    assert result.states["next"] == "upstream_failed"
    assert fraud.versions == ["1"]
    (run,) = fraud.registry.runs()
    assert (run.info.status, run.data.tags["labelshift.failed_task"]) == ("FAILED", "gate.retrain")
    assert run.data.metrics["weight/1"] > 2


@pytest.mark.versions
def test_arguments_may_be_templates_and_upstream_outputs(fraud, run_dag):
    fraud.batch(SOURCE, path="2026-01-03/part.parquet")
    with retrying_dag(params={"alias": "champion", "label": LABEL}) as dag:

        @task
        def find_holdout():
            return fraud.holdout

        arguments = fraud.arguments(
            model_uri="models:/fraud@{{ params.alias }}",
            holdout=find_holdout(),
            label="{{ params.label }}",
            batch_id='it\'s "{{ ds }}"',
        )
        LabelShiftTaskGroup(target=f"{fraud.folder}/{{{{ ds }}}}/*.parquet", **arguments)

    assert run_dag(dag, day=3).state == "success"
    (run,) = fraud.registry.runs()
    assert run.data.tags["labelshift.batch_id"] == 'it\'s "2026-01-03"'
    assert run.data.metrics["rows"] == 2000


def test_a_template_that_cannot_render_fails_the_mlflow_run(fraud, run_dag):
    result = run_dag(gate_dag(fraud, "{{ no_such_name }}/*.parquet"))

    assert result.states["test_shift"] == "failed"
    assert [run.info.status for run in fraud.registry.runs()] == ["FAILED"]


@pytest.mark.skipif(AIRFLOW_VERSION < (3, 0), reason="every run has a logical date")
def test_a_run_with_no_logical_date_is_named_by_its_id(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE)), day=None)

    assert result.state == "success"
    (run,) = fraud.registry.runs()
    assert run.data.tags["labelshift.batch_id"] == result.run_id


def test_a_rerun_with_another_alpha_replaces_the_record(fraud, run_dag):
    target = fraud.batch(SOURCE)
    run_dag(gate_dag(fraud, target, gate_id="fraud"))

    result = run_dag(gate_dag(fraud, target, gate_id="fraud", policy=Policy(alpha=0.01)))

    assert result.state == "success"
    (run,) = fraud.registry.runs()
    assert run.info.status == "FINISHED"
    assert fraud.registry.document(run, "provenance")["policy"]["alpha"] == 0.01
    assert len(fraud.registry.document(run, "history")["batches"]) == 1


@pytest.mark.parametrize(
    ("overrides", "failing", "words"),
    [
        ({"model_uri": "models:/fraud@{{ 'champ' }}"}, "fetch_model", ["no alias 'champ'", "champion"]),
        ({"model_uri": "{{ 'fraud' }}"}, "fetch_model", ["model_uri is 'fraud'", "models:/name@alias"]),
        ({"mlflow_conn_id": "absent"}, "fetch_model", ["connection 'absent' does not exist"]),
        ({"label": "fraud?"}, "confusion_matrix", ["'fraud?'", LABEL]),
    ],
    ids=["alias", "uri", "connection", "column"],
)
def test_a_mistake_fails_at_once_with_its_cause(fraud, run_dag, overrides, failing, words):
    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE), **overrides))

    message = failure_of(result, failing)
    assert all(word in message for word in words), message


ARGUMENTS = {
    "model_uri": "models:/fraud@champion",
    "holdout": "holdout.csv",
    "target": "target.csv",
    "train": "train.csv",
    "label": "y",
    "experiment": "fraud",
}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train": None, "correction": "retrain"}, "Pass train=, or correction='adjust'"),
        ({"correction": "refit"}, "must be 'retrain' or 'adjust'"),
        ({"correction": "adjust", "sample_weight": "w"}, "cannot use ..sample_weight"),
        ({"promote": "yes"}, "must be True, False, 'approval' or 'confirmed'"),
        ({"approvers": "risk"}, "need promote='approval'"),
        ({"policy": {"alpha": 0.01}}, "must be a Policy"),
        ({"shards": 0}, "whole number from 1"),
        ({"task_kwargs": {"train": {}}}, "the group's tasks are fetch_model"),
    ],
)
def test_arguments_that_cannot_work_are_refused_as_the_dag_is_built(overrides, message):
    with new_dag(), pytest.raises(LabelShiftError, match=message):
        LabelShiftTaskGroup(**ARGUMENTS | overrides)


@pytest.mark.parametrize(("train", "correction"), [(None, "adjust"), ("train.csv", "retrain")])
def test_the_correction_is_an_adjustment_unless_there_is_training_data(train, correction):
    with new_dag() as dag:
        LabelShiftTaskGroup("g", **ARGUMENTS | {"train": train})

    assert dag.get_task("g.fetch_model").correction == correction
    assert isinstance(dag.get_task("g.retrain"), operators.PriorAdjustOperator) == (train is None)
    assert dag.get_task("g.confusion_matrix").train == train


@pytest.mark.versions
def test_the_group_has_the_documented_shape_and_takes_arguments_per_task():
    with new_dag() as dag:
        LabelShiftTaskGroup("g", **ARGUMENTS, task_kwargs={"retrain": {"queue": "big", "retries": 4}})

    after = {task.task_id[2:]: sorted(name[2:] for name in task.downstream_task_ids) for task in dag.tasks}
    assert after == {
        "fetch_model": ["confusion_matrix"],
        "confusion_matrix": ["test_shift"],
        "test_shift": ["branch"],
        "branch": ["investigate", "keep", "retrain"],
        "retrain": ["promote"],
        "promote": ["done"],
        "investigate": ["done"],
        "keep": ["done"],
        "done": [],
    }
    assert {task.task_id for task in dag.tasks if (task.queue, task.retries) == ("big", 4)} == {"g.retrain"}


OPERATORS = [name for name in operators.__all__ if name.endswith("Operator")]


@pytest.mark.parametrize("name", ["LabelShiftTaskGroup", "ApproveModelOperator", *OPERATORS])
def test_the_docstring_lists_every_parameter(name):
    kind = LabelShiftTaskGroup if name == "LabelShiftTaskGroup" else getattr(operators, name)
    ours = [parent for parent in kind.__mro__ if parent.__module__.startswith("airflow_labelshift")]
    taken = {
        parameter
        for parent in ours
        if "__init__" in vars(parent)
        for parameter in inspect.signature(parent.__init__).parameters
    }

    assert set(re.findall(r":param (\w+):", kind.__doc__)) == taken - {"self", "kwargs"}
