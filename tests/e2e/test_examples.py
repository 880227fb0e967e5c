"""The stack's examples on its data, one after another on one MLflow. The scheduler would add only minutes."""

import runpy
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest

from tests.e2e.stack import DOCKER
from tests.operators.test_approve import answering, run_and_respond
from tests.support.dag_runs import EXAMPLES, example_dag

pytestmark = pytest.mark.slow

# These need PostgreSQL and Spark, and run in tests that have them.
ELSEWHERE = {"chargebacks", "spark_gate"}


def test_each_example_runs_green_beside_the_others(registry, run_dag, shell, monkeypatch):
    monkeypatch.syspath_prepend(DOCKER)
    monkeypatch.setenv("FRAUD_DATA", str(registry.folder / "fraud"))
    stack = SimpleNamespace(**runpy.run_path(str(DOCKER / "examples.py")))
    stack.write_fraud(registry.folder / "fraud")
    monkeypatch.setitem(stack.register_fraud.__globals__, "register", registry.register)
    stack.register_fraud(registry.folder / "fraud")
    yesterday = (datetime.now(UTC).date() - date(2026, 1, 1)).days

    def run(dag):
        return run_dag(dag, day=yesterday)

    names = sorted({file.stem for file in EXAMPLES.glob("*.py")} - ELSEWHERE - {"approval"})
    states = {name: run(example_dag(name)).state for name in names}
    run_and_respond(run, example_dag("approval"), answering("Approve"))

    gates = {gate["model_name"]: gate for gate in shell("status --json").json["gates"]}
    assert states == dict.fromkeys(names, "success")
    assert set(gates) == set(stack.FRAUD_MODELS)
    needs = {
        name: [need["kind"] for need in gate["attention"]]
        for name, gate in gates.items()
        if gate["attention"]
    }
    assert needs == {"fraud-sharded": ["challenger"]}
    assert gates["fraud-approved"]["serving_version"] == "2"
    assert (gates["fraud-audited"]["basis"], gates["fraud-late-labels"]["basis"]) == (
        "labels",
        "scores and labels",
    )
