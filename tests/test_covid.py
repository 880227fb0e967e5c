"""The published recipe as a DAG, on Israel's COVID-19 tests of 2020."""

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from airflow_labelshift import LabelShiftTaskGroup, Policy
from tests.support.dag_runs import new_dag

SYMPTOMS = ["cough", "fever", "sore_throat", "shortness_of_breath", "head_ache"]


def test_the_rise_of_august_is_corrected_and_a_batch_from_june_is_not(shared_data, registry, run_dag):
    tests = pd.read_parquet(shared_data / "covid_israel.parquet", columns=[*SYMPTOMS, "label", "period"])
    week = pd.to_datetime(tests.pop("period"))
    source = tests[(week >= "2020-06-22") & (week < "2020-07-20")].sample(frac=1, random_state=0)
    parts = {name: source[start::3] for start, name in enumerate(["train", "holdout", "quiet"])}
    august = parts["august"] = tests[week == "2020-08-03"]
    for name, rows in parts.items():
        rows[[*SYMPTOMS, "label"] if name in ("train", "holdout") else SYMPTOMS].to_parquet(f"{name}.parquet")
    base = LogisticRegression().fit(parts["train"][SYMPTOMS], parts["train"]["label"])
    registry.register("covid", base, august[SYMPTOMS])
    with new_dag() as dag:
        LabelShiftTaskGroup(
            model_uri="models:/covid@champion",
            holdout="holdout.parquet",
            target="{{ 'quiet' if ds == '2026-01-01' else 'august' }}.parquet",
            train="train.parquet",
            label="label",
            experiment=registry.experiment,
            policy=Policy.paper(),
            promote=True,
        )

    assert "keep" in run_dag(dag, day=1).succeeded()
    assert registry.versions("covid") == ["1"]

    assert "retrain" in run_dag(dag, day=2).succeeded()
    assert august["label"].mean() == pytest.approx(0.114, abs=0.001)
    estimated = registry.runs()[1].data.metrics["prevalence/1"]
    assert estimated == pytest.approx(0.114, abs=0.02)
    corrected = registry.load("covid", registry.aliases("covid")["champion"])
    before, after = (
        log_loss(august["label"], model.predict_proba(august[SYMPTOMS])) for model in (base, corrected)
    )
    print(f"Estimated {estimated:.4f}; log-loss {before:.4f} before and {after:.4f} after.")
    assert after < before
