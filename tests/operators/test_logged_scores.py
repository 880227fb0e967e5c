"""Gates that see only what serving logged, while the versions that serve change."""

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift import LoggedPredictions
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import LabelShiftError
from tests.support.fraud import LABEL, SHIFTED, SOURCE, Fraud
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import Gate, run_gate


def serve(fraud, path, *versions, decimals=None):
    """Log a file's rows without their features, in equal parts for each version."""
    rows = pd.read_parquet(path)
    log = pd.DataFrame({"version": np.array(versions)[np.arange(len(rows)) * len(versions) // len(rows)]})
    for version in versions:
        scores = fraud.registry.load(fraud.name, version).predict_proba(rows[["amount", "velocity"]])[:, 1]
        log.loc[log["version"] == version, "score"] = pd.Series(scores.round(decimals or 20))
    log.join(rows.filter([LABEL])).to_parquet(logged := f"{path}.log.parquet")
    return logged


def logged(path, version="version"):
    return open_files(path).with_logged(LoggedPredictions(path, scores="score", model_version=version))


def test_a_dag_on_logs_alone_has_the_verdicts_of_one_that_loads_the_model(run_dag, fraud):
    twin = Fraud(fraud.registry, name="twin", folder=fraud.folder / "twin")
    holdout = LoggedPredictions(serve(fraud, fraud.holdout, "1"), scores="score", model_version=1)
    outcomes, before = [], "1"
    for day, share in enumerate([0.45, 0.45, 0.75, SOURCE], 1):
        path, serving = fraud.batch(share, rows=6000), fraud.aliases["champion"]
        target = LoggedPredictions(
            serve(fraud, path, before, serving), scores="score", model_version="version"
        )
        dag = gate_dag(
            fraud, target, holdout=holdout, correction="adjust", train=None, promote=True, gate_id="logs"
        )

        found, expected = (
            run_dag(dag, day=day).xcom("test_shift"),
            Gate(twin, path, day=day, adjust=True).run(),
        )

        assert (found["verdict"], found["action"]) == expected.answer
        assert found["weights"] == pytest.approx(expected.result["weights"], rel=1e-4)
        assert fraud.aliases == twin.aliases
        outcomes.append((found["verdict"], fraud.aliases["champion"]))
        before = serving
    assert outcomes == [("label_shift", "2"), ("stable", "2"), ("label_shift", "3"), ("label_shift", "1")]


def test_scores_that_are_plainly_not_of_the_declared_version_are_refused(fraud):
    run_gate(fraud, SHIFTED, 1, adjust=True)

    with pytest.raises(LabelShiftError, match="plainly those of version 2, the correction that serves"):
        Gate(fraud, logged(serve(fraud, fraud.batch(SHIFTED), "2"), 1), day=2, adjust=True).run()
    with pytest.raises(LabelShiftError, match="plainly those of version 1, the base"):
        Gate(fraud, logged(serve(fraud, fraud.batch(SHIFTED), "1"), 2), day=2, adjust=True).run()
    broken = logged(serve(fraud, fraud.batch(SHIFTED, broken=True), "2"), 2)
    assert Gate(fraud, broken, day=2, adjust=True).run().result["verdict"] == "other_shift"


def test_a_rounded_log_of_a_confident_model_is_no_misfit(fraud):
    model = fraud.registry.load(fraud.name, "1")
    model.coef_, model.intercept_ = 5 * model.coef_, 5 * model.intercept_
    fraud.registry.register(fraud.name, model, pd.read_parquet(fraud.train).drop(columns=LABEL))
    assert run_gate(fraud, SHIFTED, 1, adjust=True).result["new_version"] == "3"

    gate = Gate(fraud, logged(serve(fraud, fraud.batch(SHIFTED), "3", decimals=4)), day=2, adjust=True).run()

    assert gate.answer == ("stable", "keep")
    assert "widened" not in gate.result["reason"]
    with pytest.raises(LabelShiftError, match=r"with 1 decimals.*Log at least 2"):
        Gate(fraud, logged(serve(fraud, fraud.batch(SHIFTED), "3", decimals=1)), day=3, adjust=True).run()


def test_a_gate_that_refits_says_from_its_first_run_what_serving_must_log(run_dag, fraud):
    target = LoggedPredictions(serve(fraud, fraud.batch(SOURCE), "1"), scores="score")

    assert run_dag(gate_dag(fraud, target)).state == "success"

    (note,) = fraud.registry.document(fraud.registry.runs()[0], "provenance")["notes"]
    assert "Serving must then also run version 1 and log its scores" in note


@pytest.mark.parametrize(
    ("version", "message"), [("7", "neither that base nor"), ("champion", "not an alias")]
)
def test_a_version_that_is_not_known_is_named(fraud, version, message):
    path = serve(fraud, fraud.batch(SOURCE), "1")
    pd.read_parquet(path).assign(version=version).to_parquet(path)

    with pytest.raises(LabelShiftError, match=message):
        Gate(fraud, logged(path), adjust=True).run()
