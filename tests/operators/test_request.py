import io
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import Files, LoggedPredictions
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators import (
    ConfusionMatrixOperator,
    FetchModelOperator,
    LabelRequestOperator,
    ShiftTestOperator,
)
from tests.support.fraud import LABEL, SHIFTED
from tests.support.gate_dags import failure_of, retrying_dag
from tests.support.s3 import running_s3


def request_dag(fraud, target, *, segment=None, **requests):
    """Each keyword names a request's task, and holds its arguments."""
    with retrying_dag() as dag:
        model = FetchModelOperator(
            task_id="fetch",
            model_uri="models:/fraud@champion",
            experiment=fraud.registry.experiment,
            batch_id="{{ ds }}",
        )
        measured = ConfusionMatrixOperator(
            task_id="measure", gate=model, holdout=fraud.holdout, label=LABEL, segment=segment
        )
        tested = ShiftTestOperator(task_id="test", gate=measured, target=target)
        for name, arguments in requests.items():
            gate = measured if name == "early" else tested
            LabelRequestOperator(task_id=name, gate=gate, **{"target": target, **arguments})
    return dag


def with_ids(fraud):
    rows = pd.read_parquet(fraud.batch(SHIFTED))
    rows = rows.assign(customer=[f"private-{number}" for number in rows.index])
    rows.to_parquet("batch.parquet")
    return rows


@pytest.mark.versions
def test_rows_go_to_the_file_alone_and_a_second_run_keeps_their_labels(fraud, run_dag):
    batch, path = with_ids(fraud), Path("labels/2026-01-01.csv")
    ask = {"destination": "labels/{{ ds }}.csv", "rows": "{{ 25 * 2 }}"}

    answer = run_dag(request_dag(fraud, "batch.parquet", ask=ask)).xcom("ask")

    rows = pd.read_csv(path)
    assert (answer["verdict"], answer["label_request"]["rows"]) == ("label_shift", 50)
    assert answer["label_request"]["labels_needed"] < 50
    assert set(rows["batch"]) == {answer["batch_id"]}
    assert rows["amount"].tolist() == pytest.approx(
        batch.set_index("customer")["amount"][rows["customer"]].tolist()
    )
    assert "private-" not in str(answer)
    holding = [file for file in Path().rglob("*") if file.is_file() and b"private-" in file.read_bytes()]
    assert set(holding) <= {path, Path("batch.parquet")}

    rows.assign(**{LABEL: 1}).to_csv(path, index=False)
    filled = path.read_bytes()
    again = run_dag(request_dag(fraud, "batch.parquet", ask=ask)).xcom("ask")["label_request"]
    assert (again["rows"], again["already_labelled"], path.read_bytes()) == (0, 50, filled)


def test_a_model_that_names_no_inputs_is_not_given_the_segment(fraud, run_dag):
    known = pd.read_parquet(fraud.holdout)
    features = known.drop(columns=LABEL).to_numpy()
    fraud.registry.register("fraud", LogisticRegression().fit(features, known[LABEL]), features)
    known.assign(shop="web").to_parquet(fraud.holdout)
    pd.read_parquet(fraud.batch(SHIFTED)).assign(shop="web").to_parquet("batch.parquet")

    result = run_dag(request_dag(fraud, "batch.parquet", segment="shop", ask={"destination": "ask.csv"}))

    assert result.state == "success"
    assert set(pd.read_csv("ask.csv")["shop"]) == {"web"}


def test_logged_scores_work_and_a_mistake_fails_at_once_and_leaves_the_gates_run_alone(fraud, run_dag):
    rows = with_ids(fraud)
    rows["score"] = fraud.registry.load("fraud", "1").predict_proba(rows[["amount", "velocity"]])[:, 1]
    logged = LoggedPredictions(lambda: rows[["customer", "score"]], scores="score")
    mistakes = {
        "early": ({"destination": "early.csv"}, "Pass ShiftTestOperator or a later task"),
        "other": ({"destination": "other.csv", "target": lambda: rows[:90]}, "has 90 rows, but the batch"),
        "suffix": ({"destination": "labels"}, "End it in .csv, .parquet or .jsonl"),
        "several": ({"destination": Files(["a.csv", "b.csv"])}, "Give the path of one file"),
        "format": ({"destination": Files("a.csv", format="csv")}, "its suffix is its format"),
        "blocked": ({"destination": "batch.parquet/a.csv"}, "cannot be written"),
    }
    requests = {name: arguments for name, (arguments, _) in mistakes.items()}

    result = run_dag(request_dag(fraud, logged, ask={"destination": "ask.parquet"}, **requests))

    assert list(pd.read_parquet("ask.parquet")) == [
        "batch",
        "customer",
        "score",
        "sampling_probability",
        LABEL,
    ]
    for name, (_, words) in mistakes.items():
        assert words in failure_of(result, name)
    assert fraud.registry.client.get_run(result.xcom("ask")["run_id"]).info.status == "FINISHED"


@pytest.mark.parametrize("rows", [0, 2.5, True])
def test_a_wrong_number_of_rows_is_refused_when_the_dag_is_built(rows):
    with pytest.raises(ConfigurationError, match="must be a whole number from 1"):
        LabelRequestOperator(task_id="ask", gate={}, target="a.csv", destination="b.csv", rows=rows)


@pytest.mark.slow
def test_an_object_store_takes_the_file_and_keeps_a_filled_one(fraud, run_dag, monkeypatch):
    with_ids(fraud)
    with running_s3() as s3:
        monkeypatch.setenv("AIRFLOW_CONN_LABELS", s3.airflow_connection())
        filled = f"batch,sampling_probability,{LABEL}\n2026-01-01,0.1,1\n".encode()
        s3.put("s3://labels/filled.csv", filled)
        requests = {
            name: {"destination": Files(f"s3://labels/{name}.csv", conn_id="labels")}
            for name in ("new", "filled")
        }

        assert run_dag(request_dag(fraud, "batch.parquet", **requests)).state == "success"

        stored = [
            s3.client().get_object(Bucket="labels", Key=f"{name}.csv")["Body"].read() for name in requests
        ]
    assert (len(pd.read_csv(io.BytesIO(stored[0]))), stored[1]) == (200, filled)
