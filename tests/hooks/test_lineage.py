"""What Airflow's OpenLineage provider sends about a gate's tasks."""

import json
import os
from unittest.mock import patch

import pytest

from airflow_labelshift import DeltaTable, Files, IcebergTable, LateLabels, LoggedPredictions, Sql
from airflow_labelshift.hooks.lineage import operator_lineage
from tests.support.fraud import SHIFTED
from tests.support.gate_dags import gate_dag
from tests.support.postgres import running_postgres

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("run_dag")]


def names_of(source):
    mlflow = {"conn_type": "mlflow", "host": "http://me:hunter2@127.0.0.1:5000"}
    with patch.dict(os.environ, AIRFLOW_CONN_ML=json.dumps(mlflow)):
        lineage = operator_lineage({"target": source, "mlflow_conn_id": "ml"}, {})
    return [(each.namespace, each.name) for each in lineage.inputs]


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Switch the provider's own listener on, and have it write to a file."""
    from airflow.providers.openlineage import conf
    from airflow.providers.openlineage.plugins.listener import OpenLineageListener
    from airflow.sdk.listener import get_listener_manager

    file = tmp_path / "events.jsonl"
    transport = {"type": "file", "log_file_path": str(file), "append": True}
    monkeypatch.setenv("AIRFLOW__OPENLINEAGE__TRANSPORT", json.dumps(transport))
    monkeypatch.setenv("AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT", "120")
    for setting in vars(conf).values():
        getattr(setting, "cache_clear", str)()
    get_listener_manager().add_listener(listener := OpenLineageListener())
    yield lambda: [json.loads(line) for line in file.read_text().splitlines()]
    get_listener_manager().pm.unregister(listener)


def test_each_task_reports_what_it_read_and_wrote(fraud, run_dag, events):
    target = fraud.batch(SHIFTED, path="incoming/2026-01-01/0.parquet")
    pattern = str(fraud.folder / "incoming/{{ ds }}/*.parquet")

    assert run_dag(gate_dag(fraud, pattern, promote=True)).state == "success"

    done = {e["job"]["name"].rpartition(".")[2]: e for e in events() if e["eventType"] == "COMPLETE"}
    read, written = (
        {task: {each["name"] for each in event[side]} for task, event in done.items()}
        for side in ("inputs", "outputs")
    )
    base, run = "models/fraud/1", f"runs/{fraud.registry.runs()[0].info.run_id}"
    assert (read["fetch_model"], written["fetch_model"]) == ({base}, {run})
    assert read["test_shift"] == {base, target.removesuffix("/0.parquet")}
    assert read["retrain"] == {base, fraud.train, fraud.holdout}
    assert (written["retrain"], written["promote"]) == ({run}, {run, "models/fraud/2"})


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (Files("s3a://lake@ml/fraud/day=1/*.csv"), [("s3://ml", "fraud/day=1")]),
        (LateLabels(DeltaTable("gs://ml/labels"), batch="day"), [("gs://ml", "labels")]),
        (
            LateLabels("s3://ml/outcomes", id="id", rows="s3://ml/scored", batch="day"),
            [("s3://ml", "outcomes"), ("s3://ml", "scored")],
        ),
        (IcebergTable("risk.payments", catalog="lake"), [("iceberg://lake", "risk.payments")]),
        ("runs:/0123/train.csv", [("mlflow://127.0.0.1:5000", "runs/0123/train.csv")]),
        (print, []),
    ],
)
def test_sources_have_the_names_that_other_jobs_give_them(source, names):
    assert names_of(source) == names


def test_a_query_is_named_by_its_tables(monkeypatch):
    source = LoggedPredictions(Sql("SELECT p FROM scores WHERE day = :day", conn_id="db"), scores="p")
    with running_postgres() as server:
        monkeypatch.setenv("AIRFLOW_CONN_DB", server.airflow_connection())

        assert names_of(source) == [(f"postgres://127.0.0.1:{server.port}", "postgres.public.scores")]
