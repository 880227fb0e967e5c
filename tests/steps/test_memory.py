"""What the gate remembers from one run to the next, with MLflow as its only store."""

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import LabelShiftError, LoggedPredictions
from airflow_labelshift.data import open_files
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw, ignoring_the_weights
from tests.support.gate_steps import Gate, run_gate

RETRAIN, HELD, STABLE = ("label_shift", "retrain"), ("label_shift", "keep"), ("stable", "keep")


@pytest.mark.versions
def test_a_lasting_shift_is_corrected_once_and_its_end_brings_back_the_base(fraud):
    gates = [run_gate(fraud, share, day) for day, share in enumerate([SHIFTED, SHIFTED, SOURCE, SOURCE])]

    assert [gate.answer for gate in gates] == [RETRAIN, STABLE, RETRAIN, STABLE]
    assert [gate.pinned.model_version for gate in gates] == ["1", "2", "2", "1"]
    assert gates[1].document("test")["reference"] == "anchor"
    assert fraud.versions == ["1", "2"]
    assert fraud.aliases == {"champion": "1", "champion-previous": "2"}
    assert fraud.registry.client.get_model_version("fraud", "1").tags == {}
    # A return that the gate made itself is no rollback.
    assert run_gate(fraud, SHIFTED, 4).result["outcome"] == "promoted"


def test_a_second_correction_starts_from_the_base(fraud):
    run_gate(fraud, SHIFTED, 1)

    second = run_gate(fraud, 0.9, 2)

    assert (second.pinned.base_version, second.result["new_version"]) == ("1", "3")
    assert second.result["weights"][1] == pytest.approx(0.9 / SOURCE, rel=0.05)
    features = draw(5000, 0.9, seed=4).drop(columns=LABEL)
    assert fraud.registry.load("fraud", "3").predict_proba(features)[:, 1].mean() == pytest.approx(
        0.9, abs=0.03
    )


def test_a_rollback_stands_but_another_mix_is_still_corrected(fraud):
    run_gate(fraud, SHIFTED, 1)
    fraud.move("1")

    lasting = run_gate(fraud, SHIFTED, 2)

    assert lasting.answer == HELD
    assert "version 2" in lasting.result["reason"].lower()
    assert (fraud.versions, fraud.aliases["champion"]) == (["1", "2"], "1")
    assert run_gate(fraud, 0.02, 3).result["outcome"] == "promoted"


def test_a_return_to_the_base_that_a_person_undid_is_not_repeated(fraud):
    run_gate(fraud, SHIFTED, 1)
    run_gate(fraud, SOURCE, 2)
    fraud.move("2")

    assert run_gate(fraud, SOURCE, 3).answer == HELD
    assert fraud.aliases["champion"] == "2"


def test_a_waiting_challenger_is_not_rebuilt_and_is_withdrawn_when_its_mix_passes(fraud):
    assert run_gate(fraud, SHIFTED, 1, promote=False).result["outcome"] == "challenger"

    assert run_gate(fraud, SHIFTED, 2, promote=False).answer == HELD
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}

    assert run_gate(fraud, SOURCE, 3, promote=False).result["action"] == "keep"
    assert (fraud.versions, fraud.aliases) == (["1", "2"], {"champion": "1"})


def test_a_challenger_that_a_person_promotes_becomes_the_reference(fraud):
    run_gate(fraud, SHIFTED, 1, promote=False)
    fraud.move("2")

    assert run_gate(fraud, SHIFTED, 2, promote=False).answer == STABLE
    assert fraud.aliases == {"champion": "2"}


def test_a_candidate_that_lost_is_logged_but_neither_registered_nor_rebuilt(fraud):
    first = run_gate(fraud, SHIFTED, 1, train_fn=ignoring_the_weights)

    assert first.result["outcome"] == "lost"
    assert len(first.record.outputs.model_outputs) == 1
    assert run_gate(fraud, SHIFTED, 2, train_fn=ignoring_the_weights).answer == HELD
    assert (fraud.versions, fraud.aliases) == (["1"], {"champion": "1"})


def test_an_old_batch_is_assessed_on_earlier_history_and_registers_nothing(fraud):
    for day in (1, 9):
        run_gate(fraud, SOURCE, day)

    old = run_gate(fraud, SHIFTED, 5)

    assert old.answer == HELD
    assert [batch["batch_id"] for batch in old.document("history")["batches"]] == ["day 1", "day 5"]
    assert fraud.versions == ["1"]


def test_a_batch_from_before_a_correction_is_tested_against_what_served_then(fraud):
    run_gate(fraud, SHIFTED, 9)

    assert run_gate(fraud, SOURCE, 5).answer == STABLE
    assert fraud.aliases["champion"] == "2"


def test_a_run_that_registered_a_version_is_sealed(fraud):
    first = run_gate(fraud, SHIFTED, 1)
    weights = first.document("weights")
    fraud.move("1")

    again = run_gate(fraud, 0.02, 1)

    # The recorded answer stands, while the numbers are those of what serves now.
    serving = again.result["serving_correction"]
    assert again.result == first.result | {"serving_correction": serving, "serving_threshold": 0.5}
    assert (serving["version"], serving["weights"]) == ("1", [1, 1])
    assert again.document("weights") == weights
    assert (fraud.versions, fraud.aliases["champion"]) == (["1", "2"], "1")


def test_the_anchor_outlives_the_run_that_made_it(fraud):
    fraud.registry.client.delete_run(run_gate(fraud, SHIFTED, 1).pinned.run_id)

    later = run_gate(fraud, SHIFTED, 2)

    assert later.answer == STABLE
    assert "1 deleted run" in later.document("provenance")["notes"][0]


def test_a_version_that_the_user_registers_is_a_new_base_with_no_history(fraud):
    run_gate(fraud, SHIFTED, 1, promote=False)
    version = fraud.register(LogisticRegression(C=0.5))

    later = run_gate(fraud, SOURCE, 2)

    assert later.pinned.base_version == version == "3"
    assert len(later.document("history")["batches"]) == 1
    assert fraud.aliases == {"champion": "3"}


def test_a_second_gate_on_the_alias_only_reports(fraud):
    run_gate(fraud, SHIFTED, 1, gate_id="daily")

    other = run_gate(fraud, SOURCE, 2, gate_id="weekly")

    assert other.answer == HELD
    assert "'daily'" in other.result["reason"]
    assert fraud.aliases["champion"] == "2"


def test_an_unchanged_holdout_is_not_scored_again_and_a_changed_one_is_noticed(fraud, caplog):
    caplog.set_level("INFO", "airflow_labelshift")
    first, second = (run_gate(fraud, SOURCE, day) for day in (1, 2))
    assert f"its scores from MLflow run {first.pinned.run_id} are used" in caplog.text
    assert second.record.data.tags["labelshift.holdout_changed"] == "false"
    draw(1000, SOURCE, seed=9).to_parquet(fraud.holdout)

    third = run_gate(fraud, SOURCE, 3)

    assert third.record.data.tags["labelshift.holdout_changed"] == "true"
    assert third.document("confusion")["rows"] == 1000
    assert "holdout has changed" in third.document("provenance")["notes"][0]


def logged(fraud, share, *, version):
    features = pd.read_parquet(fraud.batch(share))
    path = str(fraud.folder / "served.parquet")
    pd.DataFrame({"score": fraud.registry.load("fraud", "1").predict_proba(features)[:, 1]}).to_parquet(path)
    return open_files(path).with_logged(LoggedPredictions(path, scores="score", model_version=version))


def test_while_a_correction_serves_logged_scores_must_be_declared_as_the_bases(fraud):
    assert Gate(fraud, logged(fraud, SHIFTED, version=None), day=1).run().result["outcome"] == "promoted"

    with pytest.raises(LabelShiftError, match=r"do not say which version.*model_version=1"):
        Gate(fraud, logged(fraud, SHIFTED, version=None), day=2).run()
    with pytest.raises(LabelShiftError, match=r"from version 2\..*compound"):
        Gate(fraud, logged(fraud, SHIFTED, version=2), day=2).run()
    assert Gate(fraud, logged(fraud, SHIFTED, version=1), day=2).run().answer == STABLE
