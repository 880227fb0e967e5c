import json
import os

import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import LabelShiftTaskGroup
from airflow_labelshift.compat import EmptyOperator
from tests.support.dag_runs import new_dag
from tests.support.fraud import SHIFTED, SOURCE, Fraud

MEASURING = {"fetch_model", "confusion_matrix", "test_shift", "branch"}


def gate_dag(fraud, target, **overrides):
    with new_dag() as dag:
        LabelShiftTaskGroup(target=target, **fraud.arguments(**overrides)) >> EmptyOperator(task_id="next")
    return dag


@pytest.mark.parametrize(
    "estimator",
    [LogisticRegression(), RandomForestClassifier(30, min_samples_leaf=40, random_state=0)],
    ids=["linear", "forest"],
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


def test_a_quiet_batch_keeps_the_model_and_is_recorded_in_full(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE)))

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
    assert {document["schema_version"] for document in documents.values()} == {1}
    assert [sum(column) for column in zip(*documents["confusion"]["counts"], strict=True)] == [2400, 600]
    assert run.data.metrics["sigma_min"] == documents["confusion"]["sigma_min"]
    assert run.data.metrics["pvalue"] == documents["test"]["pvalue"] > 0.05
    assert run.data.metrics["statistic"] == documents["test"]["statistic"]
    assert [run.data.metrics[f"weight/{label}"] for label in (0, 1)] == documents["weights"]["weights"]
    assert documents["provenance"]["policy"]["alpha"] == 0.05
    assert documents["provenance"]["data"]["target"]["fingerprint"]
    assert "stable" in fraud.registry.file(run, "report.html").read_text().lower()
    assert len(json.dumps(result.xcom("test_shift"))) < 2000
