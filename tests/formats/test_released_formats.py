"""A gate carries on from what each released format version left in MLflow. The samples never change."""

import json
import shutil
from pathlib import Path

import pytest

from airflow_labelshift.data import open_files
from airflow_labelshift.steps.audit import audit_batch, find_batch
from airflow_labelshift.tracking.documents import SCHEMA_VERSION
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import SHIFTED, SOURCE, draw
from tests.support.gate_steps import run_gate


@pytest.fixture(params=range(1, SCHEMA_VERSION + 1))
def inherited(request, fraud):
    """Day 1 was quiet. Day 2 shifted, and its correction, version 2, serves."""
    sample, registry = Path(__file__).with_name(f"v{request.param}"), fraud.registry
    stored, client = json.loads((sample / "tags.json").read_text()), registry.client
    draw(400, SOURCE, seed=2).to_parquet(fraud.holdout)
    experiment = client.create_experiment(registry.experiment)
    ids = {run["id"]: client.create_run(experiment, tags=run["tags"]).info.run_id for run in stored["runs"]}
    for day, run in enumerate(stored["runs"], 1):
        files = shutil.copytree(sample / f"day-{day}", registry.scratch() / "files")
        for file in files.glob("*.json"):
            for old, new in ids.items():
                file.write_text(file.read_text().replace(old, new))
        client.log_artifacts(ids[run["id"]], files, "labelshift")
        for key, value in run["metrics"].items():
            client.log_metric(ids[run["id"]], key, value)
        client.set_terminated(ids[run["id"]])

    model = shutil.copytree(registry.model_folder("fraud", "1"), registry.scratch() / "model")
    (model / "labelshift").mkdir()
    shutil.copy(sample / "correction.json", model / "labelshift")
    client.create_model_version("fraud", str(model), [*ids.values()][-1], tags=stored["version_tags"])
    for key, value in stored["model_tags"].items():
        client.set_registered_model_tag("fraud", key, value)
    for alias, version in stored["aliases"].items():
        fraud.move(version, alias)
    return fraud


def test_the_history_and_the_anchor_are_used(inherited):
    gate = run_gate(inherited, SHIFTED, 3)

    assert (gate.pinned.base_version, gate.result["verdict"]) == ("1", "stable")
    assert [batch["verdict"] for batch in gate.document("history")["batches"]] == [
        "stable",
        "label_shift",
        "stable",
    ]
    assert gate.document("weights")["serving_prevalence"][1] == pytest.approx(SHIFTED, abs=0.08)


def test_a_sealed_run_gives_its_recorded_result_and_its_report(inherited):
    gate = run_gate(inherited, SOURCE, 2)

    assert (gate.result["verdict"], gate.result["outcome"]) == ("label_shift", "promoted")
    assert inherited.versions == ["1", "2"]
    assert "was promoted" in inherited.registry.file(gate.record, "report.html").read_text()


def test_a_rollback_and_the_owner_are_understood(inherited):
    inherited.move("1")

    assert "rolled back version 2" in run_gate(inherited, SHIFTED, 3).result["reason"]
    assert "'gate' owns the alias" in run_gate(inherited, 0.01, 3, gate_id="other").result["reason"]


def test_a_batch_is_audited_against_its_stored_holdout(inherited):
    labelled = open_files(inherited.batch(SHIFTED, labelled=True))

    with connect(Endpoint(tracking_uri=inherited.registry.uri)) as session:
        run = find_batch(session, experiment=inherited.registry.experiment, batch_id="day 2", gate_id=None)

        assert audit_batch(run, labelled=labelled, label=None, alpha=0.01)["holds"]


def test_status_shows_it_and_a_person_can_answer_it_before_it_has_run_again(inherited, shell):
    (gate,) = shell("status gate --json").json["gates"]

    assert (gate["verdict"], gate["serving_version"]) == ("label_shift", "2")
    assert (gate["moves"][-1]["old"], gate["moves"][-1]["new"]) == ("1", "2")
    assert shell("roll-back gate").code == 0
    assert "rolled back version 2" in run_gate(inherited, SHIFTED, 3).result["reason"]
