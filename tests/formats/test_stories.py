"""A gate carries on from wherever a release left it. `scripts/save_format_stories.py` tells each story."""

import json
import lzma
import shutil
from base64 import b64decode
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.corrections import read_correction
from airflow_labelshift.tracking.documents import SCHEMA_VERSION
from airflow_labelshift.tracking.session import connect
from benchmarks.gate.switches import without
from tests.support.fraud import SHIFTED, SOURCE, draw
from tests.support.gate_steps import Gate, run_gate
from tests.support.invariants import assert_alias_is_whole
from tests.support.late import Days

HELD, STABLE = ("label_shift", "keep"), ("stable", "keep")


@pytest.fixture(params=range(1, SCHEMA_VERSION + 1), ids="format {}".format)
def inherit(request, fraud):
    """`inherit(story)` fills MLflow with what that story left. Day 1 was quiet in all of them."""
    stories = json.loads(
        lzma.decompress(Path(__file__).with_name(f"stories-v{request.param}.json.xz").read_bytes())
    )
    draw(400, SOURCE, seed=2).to_parquet(fraud.holdout)

    def inherit(story):
        if story not in stories:
            pytest.skip(f"Format {request.param} had no such story.")
        restore(fraud, stories[story])

    # The holdout keeps the files small, and has too few rows to rule out a change of population.
    with without("rival"):
        yield inherit


def restore(fraud, stored):
    registry, client = fraud.registry, fraud.registry.client
    experiment = client.create_experiment(registry.experiment)
    ids = {run["id"]: client.create_run(experiment).info.run_id for run in stored["runs"]}
    ids |= {old: log_correction(fraud, experiment, text) for old, text in stored["models"].items()}

    def renamed(text):
        for old, new in ids.items():
            text = text.replace(old, new)
        return text

    for run in stored["runs"]:
        folder = registry.scratch()
        for name, content in run["files"].items():
            (folder / name).parent.mkdir(exist_ok=True)
            data = b64decode(content)
            (folder / name).write_bytes(renamed(data.decode()).encode() if name.endswith(".json") else data)
        client.log_artifacts(ids[run["id"]], folder, "labelshift")
        for key, value in run["tags"].items():
            client.set_tag(ids[run["id"]], key, renamed(value))
        for key, value in run["metrics"].items():
            client.log_metric(ids[run["id"]], key, value)
        client.set_terminated(ids[run["id"]])
    for version in stored["versions"]:
        (model_id,) = next(run["models"] for run in stored["runs"] if run["id"] == version["run_id"])
        source = client.get_logged_model(ids[model_id]).artifact_location
        client.create_model_version("fraud", source, ids[version["run_id"]], tags=version["tags"])
    for key, value in stored["model_tags"].items():
        client.set_registered_model_tag("fraud", key, value)
    for alias, version in stored["aliases"].items():
        fraud.move(version, alias)


def log_correction(fraud, experiment, text):
    """The base with the stored weights in its intercept."""
    client, model = fraud.registry.client, fraud.registry.load("fraud", "1")
    folder = shutil.copytree(fraud.registry.model_folder("fraud", "1"), fraud.registry.scratch() / "model")
    model.intercept_ += np.diff(np.log(json.loads(text)["weights"]))
    (folder / "model.pkl").write_bytes(cloudpickle.dumps(model))
    (folder / "labelshift").mkdir()
    (folder / "labelshift" / "correction.json").write_text(text)
    model_id = client.create_logged_model(experiment, name="candidate").model_id
    client.log_model_artifacts(model_id, str(folder))
    return model_id


def resumed(fraud, day=2):
    """The gate of that day's run, as its next task finds it in XCom."""
    gate = Gate(fraud, fraud.batch(SHIFTED), day=day)
    gate.pinned, gate.result = BatchRun.from_tags(fraud.registry.runs()[day - 1]), {"action": "retrain"}
    return gate


def test_a_serving_correction_stays_and_the_next_starts_from_the_base(fraud, inherit):
    inherit("serving")
    draw(3000, SHIFTED, seed=7).to_parquet(fraud.holdout)

    same, further = run_gate(fraud, SHIFTED, 3), run_gate(fraud, 0.9, 4)

    assert (same.answer, len(same.document("history")["batches"])) == (STABLE, 3)
    assert further.result["weights"][1] == pytest.approx(0.9 / SOURCE, rel=0.05)
    assert fraud.aliases == {"champion": "3", "champion-previous": "2"}


def test_it_is_known_how_a_serving_correction_was_made(fraud, inherit):
    inherit("serving")
    gate = resumed(fraud)

    with connect(gate.endpoint) as session:
        assert read_correction(session, gate.pinned, "2").method == "sample_weight"


def test_the_source_mix_is_that_of_the_first_holdout(fraud, inherit):
    inherit("refreshed")
    draw(400, SHIFTED, seed=7).to_parquet(fraud.holdout)

    assert run_gate(fraud, SHIFTED, 4).document("weights")["source_prevalence"] == pytest.approx([0.8, 0.2])


@pytest.mark.parametrize(
    ("story", "share", "words"),
    [
        ("waiting", SHIFTED, "version 2 was made for this mix and waits"),
        ("return waiting", SOURCE, "the return to the base was made for this mix and waits"),
        ("rolled back", SHIFTED, "rolled back version 2"),
        ("return rolled back", SOURCE, "rolled back the return to the base"),
        ("lost", SHIFTED, "did not beat the serving model"),
    ],
)
def test_what_was_held_is_still_held(fraud, inherit, story, share, words):
    inherit(story)
    before = fraud.aliases

    gate = run_gate(fraud, share, 4)

    assert (gate.answer, fraud.aliases) == (HELD, before)
    assert words in gate.result["reason"]


@pytest.mark.parametrize(("story", "day", "version"), [("waiting", 2, "2"), ("return waiting", 3, "1")])
def test_a_waiting_challenger_is_promoted_by_its_own_run(fraud, inherit, story, day, version):
    inherit(story)

    assert resumed(fraud, day).run(start="promote").result["outcome"] == "promoted"
    assert (fraud.aliases["champion"], "champion-challenger" in fraud.aliases) == (version, False)


def test_a_waiting_challenger_is_withdrawn_when_its_mix_has_passed(fraud, inherit):
    inherit("waiting")

    run_gate(fraud, SOURCE, 3)

    assert fraud.aliases == {"champion": "1"}
    assert fraud.registry.client.get_model_version("fraud", "2").tags["labelshift.state"] == "withdrawn"


def test_challengers_that_were_accepted_by_hand_block_nothing(fraud, inherit):
    inherit("accepted")

    assert run_gate(fraud, SHIFTED, 5).result["outcome"] == "promoted"


@pytest.mark.parametrize(
    ("story", "start"),
    [
        ("after fetch_model", "confusion_matrix"),
        ("after confusion_matrix", "test_shift"),
        ("after test_shift", "retrain"),
        ("after retrain", "promote"),
        ("registered", "promote"),
        ("registered", "fetch_model"),
        ("previous set", "promote"),
        ("alias moved", "promote"),
        ("alias moved", "fetch_model"),
    ],
)
def test_a_run_that_was_half_done_is_finished_once(fraud, inherit, story, start):
    inherit(story)

    assert resumed(fraud).run(start=start).result["outcome"] == "promoted"

    assert (fraud.versions, fraud.aliases) == (["1", "2"], {"champion": "2", "champion-previous": "1"})
    assert_alias_is_whole(fraud)
    assert run_gate(fraud, SHIFTED, 3).answer == STABLE


@pytest.mark.parametrize("act", ["copy", "rename"])
def test_an_old_correction_under_another_name_is_no_base(fraud, inherit, act):
    inherit("serving")
    if act == "copy":
        fraud.registry.client.copy_model_version("models:/fraud/2", "prod")
        fraud.registry.client.set_registered_model_alias("prod", "champion", "1")
    else:
        fraud.registry.client.rename_registered_model("fraud", "prod")

    gate = run_gate(fraud, SHIFTED, 3, model_uri="models:/prod@champion")

    assert (gate.answer, gate.pinned.base_uri) == (
        STABLE,
        f"models:/{'fraud' if act == 'copy' else 'prod'}/1",
    )


def test_a_batch_is_audited_after_the_run_that_held_its_holdout_was_purged(fraud, inherit):
    inherit("serving")
    fraud.registry.purge(fraud.registry.runs()[0].info.run_id)
    run_gate(fraud, SHIFTED, 3)

    assert Gate(fraud, "unused.parquet", day=2).audit(fraud.batch(SHIFTED, labelled=True))["holds"]


def test_going_back_to_an_earlier_correction_is_a_rollback(fraud, inherit):
    inherit("serving")
    run_gate(fraud, 0.9, 3, adjust=True)
    fraud.registry.experiment = "another"
    run_gate(fraud, 0.9, 4)
    fraud.move("2")

    assert run_gate(fraud, 0.9, 5).answer == HELD


def test_labels_are_still_known_and_what_they_taught_still_serves(fraud, inherit):
    inherit("learnt")

    gate = run_gate(fraud, SOURCE, 4)

    assert "Of 1 labelled batch, label shift held on 0 and failed on 1" in gate.result["reason"]
    assert "the model has decayed" in gate.result["reason"]
    assert (gate.answer, fraud.aliases["champion"]) == (("stable", "investigate"), "2")


def test_an_unconfirmed_challenger_is_promoted_when_its_labels_come(fraud, inherit):
    inherit("unconfirmed")
    days = Days(fraud, promote="confirmed")
    days.label(2, draw(2000, SHIFTED, seed=101))

    gate = days.gate(3, lambda rows, seed: draw(rows, SHIFTED, seed)).run()

    assert (gate.result["outcome"], fraud.aliases["champion"]) == ("promoted", "2")


def test_answers_are_still_shown_and_still_hold(fraud, inherit, shell):
    inherit("answered")

    (gate,) = shell("status gate --json").json["gates"]

    assert [answer["what"] for answer in gate["answers"]] == [
        "Declined version 2",
        "Reset",
        "Acknowledged: investigate",
    ]
    assert (gate["needs_attention"], gate["attention"][0]["acknowledged"]["by"]) == (False, "ada")
    assert len(run_gate(fraud, SOURCE, 4).document("history")["batches"]) == 2
