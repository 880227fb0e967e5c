"""What promotion does to the registry, also when others change it meanwhile."""

import warnings

import pytest

from airflow_labelshift import LabelShiftError
from tests.support.fraud import SHIFTED, SOURCE
from tests.support.gate_steps import Gate, run_gate


def test_both_models_and_the_baseline_are_logged_side_by_side(fraud):
    metrics = run_gate(fraud, SHIFTED, 1).record.data.metrics

    for model, version in (("serving", "1"), ("candidate", "2")):
        assert metrics[f"comparison/{model}_loss"] == pytest.approx(
            fraud.true_loss(version, SHIFTED), abs=0.05
        )
    for figure in ("alert_rate", "recall"):
        assert metrics[f"comparison/candidate_{figure}"] > metrics[f"comparison/serving_{figure}"]
    assert metrics["comparison/candidate_precision"] < metrics["comparison/serving_precision"]
    assert metrics["comparison/baseline_loss"] > metrics["comparison/candidate_loss"]
    assert 1000 < metrics["effective_sample_size"] < 3000


def test_a_model_watched_by_stage_is_promoted_by_stage(fraud):
    client = fraud.registry.client
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        client.transition_model_version_stage("fraud", "1", "Production")

    run_gate(fraud, SHIFTED, 1, model_uri="models:/fraud/Production")

    assert [client.get_model_version("fraud", v).current_stage for v in "12"] == ["Archived", "Production"]
    assert fraud.aliases["production-previous"] == "1"
    assert run_gate(fraud, SHIFTED, 2, model_uri="models:/fraud/Production").result["verdict"] == "stable"


def test_a_model_watched_by_version_gets_a_challenger_and_an_explanation(fraud):
    gate = run_gate(fraud, SHIFTED, 1, model_uri="models:/fraud/1")

    assert fraud.aliases == {"champion": "1", "v1-challenger": "2"}
    assert "promotion has nothing to move" in gate.result["reason"]


@pytest.mark.parametrize(
    ("model_uri", "message"),
    [
        ("models:/absent@champion", "no model named 'absent'"),
        ("models:/fraud/7", "no version 7"),
        ("models:/fraud/Staging", "No version of the model 'fraud' is in the stage Staging"),
        ("models:/fraud/latest", "would become 'latest'"),
    ],
)
def test_a_uri_that_leads_to_no_model_is_explained(fraud, model_uri, message):
    with pytest.raises(LabelShiftError, match=message):
        run_gate(fraud, SOURCE, 1, model_uri=model_uri)


def test_an_alias_that_a_person_moves_mid_run_is_left_there(fraud):
    gate = Gate(fraud, fraud.batch(SHIFTED)).run(until="fetch_model")
    fraud.register()

    gate.run(start="confusion_matrix")

    assert gate.record.data.tags["labelshift.model_version"] == "1"
    assert gate.result["outcome"] == "superseded"
    assert "moved from version 1 to 2" in gate.result["reason"]
    assert (fraud.versions, fraud.aliases) == (["1", "2"], {"champion": "2"})


def test_an_alias_that_moves_while_the_challenger_waits_is_left_there(fraud):
    gate = run_gate(fraud, SHIFTED, 1, promote=False)
    fraud.register()
    gate.promote = True

    gate.run_task("promote")

    assert (gate.result["outcome"], fraud.aliases["champion"]) == ("superseded", "3")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["earlier-first", "later-first"])
def test_two_runs_at_once_register_one_version(fraud, order):
    gates = [Gate(fraud, fraud.batch(SHIFTED), day=day) for day in (1, 2)]
    for task in ("fetch_model", "confusion_matrix", "test_shift", "retrain"):
        for gate in gates:
            gate.run_task(task)

    for index in order:
        gates[index].run_task("promote")

    assert [gates[index].result["outcome"] for index in order] == ["promoted", "superseded"]
    assert (fraud.versions, fraud.aliases["champion"]) == (["1", "2"], "2")
    assert [run.info.status for run in fraud.registry.runs()] == ["FINISHED", "FINISHED"]


def test_a_slow_refit_is_dropped_once_a_later_batch_shows_that_the_shift_has_ended(fraud):
    slow = Gate(fraud, fraud.batch(SHIFTED), day=1).run(until="retrain")
    run_gate(fraud, SOURCE, 2)

    slow.run_task("promote")

    assert (slow.result["outcome"], fraud.versions) == ("superseded", ["1"])
