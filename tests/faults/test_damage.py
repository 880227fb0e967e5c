"""What a gate says when something that it stored is deleted, damaged or too new, and the way back."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from airflow_labelshift import LabelShiftError
from tests.support.fraud import SHIFTED, SOURCE
from tests.support.gate_steps import Gate, run_gate


def stored(gate, name):
    return Path(urlsplit(gate.record.info.artifact_uri).path, "labelshift", name)


def test_a_run_deleted_mid_way_can_be_restored_or_redone(fraud):
    gate = Gate(fraud, fraud.batch(SOURCE)).run(until="confusion_matrix")
    fraud.registry.client.delete_run(gate.pinned.run_id)

    with pytest.raises(
        LabelShiftError, match=f"was deleted.*mlflow runs restore --run-id {gate.pinned.run_id}"
    ):
        gate.run_task("test_shift")

    assert gate.run().result["verdict"] == "stable"
    assert len(fraud.registry.runs()) == 1


def test_a_deleted_experiment_is_not_silently_started_again(fraud):
    experiment_id = run_gate(fraud, SOURCE, 1).pinned.experiment_id
    fraud.registry.client.delete_experiment(experiment_id)

    with pytest.raises(LabelShiftError, match=f"was deleted.*restore --experiment-id {experiment_id}"):
        run_gate(fraud, SOURCE, 2)

    fraud.registry.client.restore_experiment(experiment_id)
    assert len(run_gate(fraud, SOURCE, 2).document("history")["batches"]) == 2


def test_a_deleted_base_stops_the_gate_until_a_new_one_is_registered(fraud):
    run_gate(fraud, SHIFTED, 1)
    fraud.registry.client.delete_model_version("fraud", "1")

    with pytest.raises(
        LabelShiftError, match=r"correction of version 1 of 'fraud', which was deleted.*Register"
    ):
        run_gate(fraud, SHIFTED, 2)

    assert fraud.registry.runs()[-1].info.status == "FAILED"
    version = fraud.register()
    assert run_gate(fraud, SHIFTED, 2).pinned.base_version == version


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def from_the_future(file):
    file.write_text(json.dumps({**json.loads(file.read_text()), "schema_version": 4}))


DAMAGE = [
    (truncate, "is damaged.*Restore it"),
    (lambda file: file.write_text('{"schema_version": 1}'), "is damaged.*Restore it"),
    (Path.unlink, "is missing. Restore it"),
    (from_the_future, "schema_version 4, but this release reads up to 3. Upgrade"),
]


def assert_refused_while_damaged(file, gate):
    whole = file.read_bytes()
    for damage, message in DAMAGE:
        damage(file)
        with pytest.raises(LabelShiftError, match=f"{file.name} of .*{message}"):
            gate.run()
        assert gate.fraud.registry.runs()[-1].info.status == "FAILED"
        file.write_bytes(whole)


@pytest.mark.parametrize("tag", ["labelshift.assessed", "labelshift.events"])
def test_damaged_events_of_an_earlier_batch_stop_the_gate_until_its_run_is_deleted(fraud, tag):
    first, second = run_gate(fraud, SOURCE, 1), Gate(fraud, fraud.batch(SOURCE), day=2)
    whole, client = first.record.data.tags[tag], fraud.registry.client

    for text, message in ((whole[:40], "is damaged.*Restore it"), ('{"schema_version": 4}', "Upgrade")):
        client.set_tag(first.pinned.run_id, tag, text)
        with pytest.raises(LabelShiftError, match=f"{tag} of MLflow run {first.pinned.run_id} .*{message}"):
            second.run()

    client.delete_run(first.pinned.run_id)
    assert "1 deleted run" in second.run().document("provenance")["notes"][0]


def test_a_damaged_anchor_stops_the_gate_until_it_is_restored(fraud):
    run_gate(fraud, SHIFTED, 1)
    folder = urlsplit(fraud.registry.client.get_model_version_download_uri("fraud", "2")).path
    later = Gate(fraud, fraud.batch(SHIFTED), day=2)

    assert_refused_while_damaged(Path(folder, "labelshift", "correction.json"), later)

    assert later.run().result["verdict"] == "stable"


def test_a_damaged_scored_holdout_is_scored_again(fraud):
    gate = Gate(fraud, fraud.batch(SOURCE)).run(until="confusion_matrix")
    truncate(next(stored(gate, "holdouts").iterdir()))

    with pytest.raises(LabelShiftError, match=r"missing or damaged\. Clear this batch's confusion_matrix"):
        gate.run_task("test_shift")

    assert gate.run(start="confusion_matrix").result["verdict"] == "stable"
