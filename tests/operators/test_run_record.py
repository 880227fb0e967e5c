"""What a person finds of a run: in MLflow, in its report, and in the group's output."""

import json

import pytest

from airflow_labelshift import LabelShiftTaskGroup
from airflow_labelshift.compat import BaseHook
from tests.support.dag_runs import date_of, new_dag, task, task_group
from tests.support.fraud import SHIFTED, SOURCE
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import run_gate
from tests.support.pages import words


def report_of(fraud):
    return words(fraud.registry.file(fraud.registry.runs()[-1], "report.html").read_text())


def test_a_run_is_named_described_and_dated_by_its_batch(fraud):
    run_gate(fraud, 0.25, 40, batch_id="2026-02-09T00:00:00+00:00")
    gate = run_gate(fraud, SOURCE, 40, batch_id="2026-02-09T00:00:00+00:00", broken=True)
    gate = run_gate(fraud, 0.1, 40, batch_id="2026-02-09T00:00:00+00:00", adjust=True)

    run = gate.record
    assert run.info.run_name == "gate 2026-02-09"
    assert run.data.tags["mlflow.note.content"].partition("\n")[0].endswith(". Nothing to do.")
    history = fraud.registry.client.get_metric_history(run.info.run_id, "prevalence/1")
    assert {metric.timestamp for metric in history} == {1000 * date_of(40).timestamp()}
    assert run.data.metrics["prevalence/1"] == gate.document("weights")["prevalence"][1] < 0.15


def test_a_promotion_names_its_versions_and_is_no_longer_due(fraud):
    gate = run_gate(fraud, SHIFTED, 1, adjust=True)

    text = words(gate.report())

    assert gate.record.data.tags["mlflow.note.content"].startswith("Version 2 was promoted. Nothing to do.\n")
    assert "At the time, fraud version 1 served, and the candidate was version 2." in text
    assert "Confusion matrix of fraud version 1" in text
    assert " due" not in text


@pytest.mark.versions
def test_the_group_s_output_is_the_gate_as_it_ended_on_any_arm(fraud, run_dag):
    def output_on(day, target):
        with new_dag() as dag:
            group = LabelShiftTaskGroup(target=target, **fraud.arguments(promote=True, gate_id="gate"))
            task(task_id="read")(lambda gate: gate)(group.output)
        gate = run_dag(dag, day=day).xcom("read")
        return gate["action"], gate.get("new_version"), gate["todo"].partition(":")[0]

    assert output_on(1, fraud.batch(SOURCE)) == ("keep", None, "Nothing to do.")
    assert output_on(2, fraud.batch(SHIFTED)) == ("retrain", "2", "Nothing to do.")
    assert output_on(3, fraud.batch(SOURCE, broken=True)) == ("investigate", None, "You need to")


@pytest.mark.versions
def test_a_mapped_value_is_a_template_only_if_the_dag_file_wrote_it(fraud, run_dag):
    fraud.batch(SOURCE, path="2026-01-01.parquet")
    fraud.batch(SOURCE, path="{{ ds }}.parquet", broken=True)
    path = f"{fraud.folder}/" + "{{ ds }}.parquet"

    def verdict(values, gate_id):
        with new_dag() as dag:

            @task_group
            def each(target):
                LabelShiftTaskGroup(target=target, **fraud.arguments(gate_id=gate_id))

            each.expand(target=values())
        result = run_dag(dag)
        assert result.instances["keep", 0].rendered_map_index == f"fraud ({gate_id})"
        return result.xcom(("test_shift", 0))["verdict"]

    assert verdict(lambda: [path], "written") == "stable"
    assert verdict(task(task_id="list")(lambda: [path]), "returned") == "other_shift"


@pytest.mark.versions
def test_a_run_that_failed_has_a_report_that_says_why_until_it_is_mended(fraud, run_dag, shell):
    target = str(fraud.folder / "late.parquet")

    run_dag(gate_dag(fraud, target, gate_id="gate"))

    assert report_of(fraud).startswith("! The run failed")
    assert "mend what made the task gate.test_shift fail" in report_of(fraud)
    assert "late.parquet" in report_of(fraud)
    assert "late.parquet" in shell("status").out
    fraud.batch(SOURCE, path="late.parquet")
    run_dag(gate_dag(fraud, target, gate_id="gate"))
    assert "The run failed" not in report_of(fraud)
    assert shell("status").out.startswith("Nothing to do")


def test_a_failed_refit_keeps_the_verdict_in_its_report_and_no_password(fraud, run_dag, monkeypatch):
    connection = {"conn_type": "generic", "password": "planted-hunter2"}
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps(connection))

    def train_fn(features, labels, sample_weight):
        raise RuntimeError(f"No GPU for {BaseHook.get_connection('warehouse').password}")

    run_dag(gate_dag(fraud, fraud.batch(SHIFTED), train_fn=train_fn))

    assert "RuntimeError: No GPU for ***" in report_of(fraud)
    assert "Verdict label_shift" in report_of(fraud)


def test_failing_on_investigate_is_a_call_and_no_failure(fraud, run_dag, shell):
    run_dag(gate_dag(fraud, fraud.batch(SOURCE, broken=True), fail_on_investigate=True))

    (gate,) = shell("status --json").json["gates"]

    assert [need["kind"] for need in gate["attention"]] == ["investigate"]
    assert "The run failed" not in report_of(fraud)
