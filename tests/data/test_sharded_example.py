import pandas as pd
import pytest

from airflow_labelshift import estimate_shift
from tests.support.dag_runs import example_dag
from tests.support.fraud import LABEL, SHIFTED, Fraud

pytestmark = pytest.mark.slow


def test_the_sharded_example_gives_the_in_memory_estimate(registry, run_dag, monkeypatch):
    fraud = Fraud(registry, name="fraud-sharded")
    monkeypatch.setenv("FRAUD_DATA", str(fraud.folder))
    files = [fraud.batch(SHIFTED, rows=800, path=f"incoming/2026-01-01/{part}.parquet") for part in range(5)]

    result = run_dag(example_dag("sharded_gate"), day=1)

    assert result.state == "success"
    assert {("score_shard", index) for index in range(4)} <= result.succeeded()
    model, holdout = fraud.registry.load(fraud.name, "1"), pd.read_parquet(fraud.holdout)
    labels = holdout.pop(LABEL)
    expected = estimate_shift(
        labels, model.predict_proba(holdout), model.predict_proba(pd.read_parquet(files))
    )
    (run,) = fraud.registry.runs()
    assert fraud.registry.document(run, "weights")["prevalence"] == pytest.approx(
        expected.prevalence, abs=1e-4
    )
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
