"""Awkward classes on their way through files, XCom and MLflow."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import LabelShiftTaskGroup
from tests.support.gate_dags import failure_of, retrying_dag


def draw(classes, rows_per_class, seed):
    index = np.repeat(np.arange(len(classes)), rows_per_class)
    features = np.random.default_rng(seed).normal(size=(len(index), 3)) + 2.5 * np.eye(3)[index % 3]
    return pd.DataFrame(features, columns=["a", "b", "c"]).assign(y=np.array(classes)[index])


def run_on(registry, run_dag, estimator, *, train, holdout, target, suffix="csv"):
    features = train.drop(columns="y")
    registry.register("model", estimator.fit(features, train["y"]), features)
    files = {}
    for name, frame in {"train": train, "holdout": holdout, "target": target}.items():
        files[name] = str(registry.folder / f"{name}.{suffix}")
        getattr(frame, f"to_{suffix}")(files[name], index=False)
    with retrying_dag() as dag:
        LabelShiftTaskGroup(
            model_uri="models:/model@champion",
            label="y",
            experiment=registry.experiment,
            promote=True,
            **files,
        )
    return run_dag(dag)


@pytest.mark.parametrize(
    ("classes", "suffix"),
    [(["007", "101", "cat"], "csv"), (["", "..", "<script>alert(1)</script>"], "parquet")],
    ids=["digits", "signs"],
)
def test_classes_stay_as_they_are_spelled(registry, run_dag, classes, suffix):
    rows = {"train": draw(classes, 500, 1), "holdout": draw(classes, 500, 2)}
    target = draw(classes, [1600, 300, 100], 3)

    result = run_on(registry, run_dag, LogisticRegression(), **rows, target=target, suffix=suffix)

    (run,) = registry.runs()
    weights = registry.document(run, "weights")
    assert weights["classes"] == result.xcom("test_shift")["classes"] == classes
    assert weights["prevalence"] == pytest.approx([0.8, 0.15, 0.05], abs=0.03)
    logged = [value for key, value in run.data.metrics.items() if key.startswith("prevalence/")]
    assert sorted(logged) == sorted(weights["prevalence"])
    assert registry.load("model", registry.aliases("model")["champion"]).classes_.tolist() == classes
    assert registry.versions("model") == ["1", "2"]
    assert "<script>alert" not in registry.file(run, "report.html").read_text()


@pytest.mark.versions
def test_300_classes_and_a_singular_matrix_leave_xcom_small_and_strict(registry, run_dag):
    rows = {name: draw(range(300), 5, seed) for seed, name in enumerate(["train", "holdout", "target"])}

    result = run_on(registry, run_dag, DummyClassifier(), **rows)

    assert {"investigate", "done"} <= result.succeeded()
    assert len(json.dumps(result.xcom("test_shift"), allow_nan=False)) < 5000
    (run,) = registry.runs()
    assert run.data.tags["labelshift.verdict"] == "inconclusive"
    assert registry.document(run, "weights")["weights"] is None
    assert not any(key.startswith("weight/") for key in run.data.metrics)


def test_labels_that_share_nothing_with_the_model_are_shown_beside_its_classes(registry, run_dag):
    train, holdout = draw(["bad", "good"], 50, 1), draw(["no", "yes"], 50, 2)

    result = run_on(registry, run_dag, LogisticRegression(), train=train, holdout=holdout, target=train)

    message = failure_of(result, "confusion_matrix")
    assert all(f"'{name}'" in message for name in ("bad", "good", "no", "yes")), message
