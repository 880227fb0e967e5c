"""What is stored in MLflow follows the gate's events, and its commands run as they are shown."""

from datetime import UTC, datetime

import pytest

from airflow_labelshift import LabelShiftError
from tests.support.fraud import SHIFTED, SOURCE
from tests.support.gate_steps import Gate, run_gate
from tests.support.histories import read, read_json
from tests.support.late import Days, unseen_fraud
from tests.support.pages import words
from tests.support.shell import labelshift


def status(shell, name=""):
    (gate,) = shell(f"status {name} --json").json["gates"]
    return gate


def assert_agreed(shell, latest):
    gate = status(shell, "gate")
    expected, parts = read_json(gate), ("tasks", "commands", "share")
    assert read(words(latest.report())) == read(shell("status").out) == expected
    description = read(latest.record.data.tags["mlflow.note.content"])
    assert [getattr(description, part) for part in parts] == [getattr(expected, part) for part in parts]
    assert gate["history"][-1]["best_share"] == gate["mix"].get(gate["followed"])
    return expected


def test_the_stored_report_and_status_agree_after_every_event(fraud, shell):
    days = Days(fraud, promote=False, adjust=True)
    first = days.run(1, unseen_fraud)
    assert assert_agreed(shell, first).tasks == ()
    assert "No labels have arrived" in first.report()
    assert 'class="warning"' not in first.report()

    second = days.run(2, unseen_fraud)

    true_share = days.rows[1]["is_fraud"].mean()
    assert f"is {true_share:.1%}, from its labels" in words(first.report())
    assert "This is not the gate's latest report" in words(first.report())
    assert not any(text in first.report() for text in ("No labels have arrived", "Nothing to do"))
    for needs in (2, 1):
        asked = assert_agreed(shell, second)
        assert len(asked.tasks) == needs
        assert shell(asked.commands[0]).code == 0
    assert assert_agreed(shell, second).tasks == ()
    shell("roll-back gate")
    assert "models:/fraud@champion is version 1" in words(second.report())


def test_the_report_of_a_challenger_stops_asking_once_its_mix_has_passed(fraud):
    waiting = run_gate(fraud, SHIFTED, 1, promote=False, adjust=True)

    run_gate(fraud, SOURCE, 2)

    assert not any(text in words(waiting.report()) for text in ("waits for", "labelshift promote"))


def test_acknowledging_one_problem_leaves_the_other(fraud, shell):
    run_gate(fraud, SOURCE, 1, broken=True)
    with pytest.raises(LabelShiftError):
        Gate(fraud, "absent.parquet", day=2).run()
    failure, call = status(shell)["attention"]

    answer = shell(call["commands"][0])

    assert [bool(need["acknowledged"]) for need in status(shell)["attention"]] == [False, True]
    assert failure["commands"][0] in " ".join(answer.out.split())
    assert "no open problem of the kind 'investigate'" in shell(call["commands"][0]).err


@pytest.mark.parametrize(
    ("typo", "name"), [("models:/fraud@champ", "fraud"), ("models:/fruad@champion", "fruad")]
)
def test_the_card_of_a_typo_goes_once_it_is_corrected(fraud, shell, typo, name):
    with pytest.raises(LabelShiftError):
        run_gate(fraud, SOURCE, 1, model_uri=typo, gate_id=f"dag.{name}")
    assert status(shell)["needs_attention"]

    run_gate(fraud, SOURCE, 1, gate_id="dag.fraud")

    assert not status(shell)["needs_attention"]


@pytest.mark.parametrize("experiment", ["fraud-label-shift", "elsewhere"])
def test_a_move_by_another_gate_has_its_author_time_and_reason(fraud, shell, experiment):
    run_gate(fraud, SOURCE, 1)
    before, fraud.registry.experiment = datetime.now(UTC), experiment
    run_gate(fraud, SHIFTED, 1, gate_id="other", adjust=True)

    move = status(shell, "gate")["moves"][-1]

    assert (move["old"], move["new"], move["by"]) == ("1", "2", "the gate other")
    assert datetime.fromisoformat(move["at"]) > before
    assert "a gain of" in move["why"]
    shell("acknowledge gate")
    assert "not_owner" not in shell("status gate").out.replace("--kind not_owner", "")
    fraud.move("1")
    assert status(shell, "gate")["moves"][-1]["at"] is None


def test_a_gate_that_has_yet_to_assess_its_batch_is_running(fraud, shell):
    gate = Gate(fraud, fraud.batch(SOURCE)).run(until="confusion_matrix")

    assert "Nothing to do" not in shell("status").out
    assert "gate: Running." in shell("status").out
    gate.run(start="test_shift")
    assert shell("status").out.startswith("Nothing to do")


def test_the_report_of_a_check_names_its_files_its_predictions_and_its_date(files):
    labelshift(
        "check --holdout holdout.csv --target shifted.csv --label kind --scores p_spam --report r.html"
    )

    text = words((files / "r.html").read_text())

    assert "Model: the predictions in p_spam. Data: shifted.csv. Holdout: holdout.csv. As of 20" in text
    assert "You need to: correct the model with the weights below." in text
