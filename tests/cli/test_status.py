"""`labelshift status` on gates that really ran."""

import shlex
import time
from datetime import UTC, datetime

import pytest
from sklearn.dummy import DummyClassifier

from airflow_labelshift import LabelShiftError
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_steps import Gate, run_gate
from tests.support.late import Days, unseen_fraud
from tests.support.mlflow_server import free_port
from tests.support.pages import assert_inert, words
from tests.support.reports import HOSTILE
from tests.support.shell import labelshift, packages_imported_by


def gates(shell, line=""):
    return {gate["gate_id"]: gate for gate in shell(f"status {line} --json").json["gates"]}


def kinds(gate):
    return [need["kind"] for need in gate["attention"]]


def test_those_that_need_a_person_come_first_with_since_when_and_why(registry, shell):
    calm, waiting, broken = (Fraud(registry, name=name) for name in ("calm", "waiting", "broken"))
    starts = []
    for day in (1, 2, 3):
        starts.append(datetime.now(UTC))
        run_gate(calm, SOURCE, day, gate_id="a")
        run_gate(waiting, SHIFTED if day > 1 else SOURCE, day, gate_id="b", promote=False, adjust=True)
        run_gate(broken, SOURCE, day, gate_id="c", broken=True)

    found, text = gates(shell), shell("status").out

    assert [(name, gate["needs_attention"], kinds(gate)) for name, gate in found.items()] == [
        ("c", True, ["investigate"]),
        ("b", True, ["challenger"]),
        ("a", False, []),
    ]
    since = [datetime.fromisoformat(found[name]["attention"][0]["since"]) for name in "cb"]
    assert starts[0] < since[0] < starts[1] < since[1] < starts[2]
    assert [found["b"][key] for key in ("model_name", "verdict", "serving_version")] == [
        "waiting",
        "label_shift",
        "1",
    ]
    assert found["b"]["trend"] == pytest.approx([SOURCE, SHIFTED, SHIFTED], abs=0.06)
    assert found["b"]["mix"]["1"] == pytest.approx(SHIFTED, abs=0.06)
    assert text.startswith("2 of 3 gates need a person.")
    assert "starting with the column amount" in text
    assert "labelshift promote b --version 2" in text
    assert "labelshift promote gate" not in text


def test_a_gate_s_history_has_every_move_and_who_made_it(fraud, shell, tmp_path):
    for day, share in enumerate((SOURCE, SHIFTED), 1):
        run_gate(fraud, share, day, adjust=True)
    fraud.move("1")
    moved = run_gate(fraud, SOURCE, 3)
    fraud.register()
    run_gate(fraud, SOURCE, 4)
    fraud.registry.client.delete_run(moved.pinned.run_id)

    (gate,) = gates(shell, f"fraud --report {tmp_path}/page.html").values()

    assert [(move["old"], move["new"], move["by"]) for move in gate["moves"]] == [
        (None, "1", "someone outside the gate"),
        ("1", "2", "the gate gate"),
        ("2", "1", "someone outside the gate"),
        ("1", "3", "someone outside the gate"),
    ]
    assert [run["verdict"] for run in gate["history"]] == ["stable", "label_shift", "stable"]
    assert gate["serving_mix"] == pytest.approx({"0": 1 - SOURCE, "1": SOURCE})
    assert "Moved from version 1 to 2" in shell("status gate").out
    assert "Moved from version 2 to 1" in words((tmp_path / "page.html").read_text())


def test_labels_give_the_measured_performance_and_can_contradict_the_gate(fraud, shell):
    days = Days(fraud, promote=False, adjust=True)
    first, _ = days.run(1, unseen_fraud), days.run(2, unseen_fraud)

    gate = gates(shell, "gate")["gate"]

    assert "contradicted" in kinds(gate)
    assert gate["measured"]["figures"]["recall"] == first.record.data.metrics["measured_recall"]
    assert gate["history"][0]["true_share"] == pytest.approx(days.rows[1]["is_fraud"].mean())


def test_a_promotion_leaves_nothing_due_and_no_figure_of_the_old_version(fraud, shell):
    run_gate(fraud, SHIFTED, 1, adjust=True)

    text = shell("status gate").out

    assert "version 2" in text
    assert ("is due" in text, "tuned to" in text) == (False, False)


def test_a_limit_that_is_told_once_needs_attention_as_long_as_it_lasts(fraud, shell):
    fraud.register(DummyClassifier())

    actions = [run_gate(fraud, SOURCE, day).result["action"] for day in (1, 2)]

    assert (actions, kinds(gates(shell)["gate"])) == (["investigate", "keep"], ["investigate"])


def test_a_backfill_says_nothing_of_today(fraud, shell):
    run_gate(fraud, SOURCE, 5)
    run_gate(fraud, SOURCE, 2, broken=True)

    gate = gates(shell)["gate"]

    assert (gate["batch_id"], gate["needs_attention"]) == ("day 5", False)


@pytest.mark.parametrize(("days_ago", "expected"), [(1.5, []), (2.5, ["silent"])])
def test_a_daily_gate_is_silent_once_it_has_missed_two_runs(fraud, shell, monkeypatch, days_ago, expected):
    with monkeypatch.context() as patch:
        clock = time.time
        patch.setattr(time, "time", lambda: clock() - days_ago * 86400)
        for day in (1, 2):
            run_gate(fraud, SOURCE, day)

    assert kinds(gates(shell)["gate"]) == expected


def test_one_bad_gate_hides_no_other(registry, shell):
    runs = {name: run_gate(Fraud(registry, name=name), SOURCE, 1, gate_id=name) for name in "abcd"}
    registry.client.set_tag(runs["a"].pinned.run_id, "labelshift.snapshot", "{broken")
    registry.client.delete_registered_model("b")
    registry.client.set_tag(runs["c"].pinned.run_id, "labelshift.assessed", "[]")

    with pytest.raises(LabelShiftError):
        run_gate(runs["d"].fraud, SOURCE, 1, gate_id="e", model_uri="models:/no:name@champion")

    found = gates(shell)

    assert [kinds(found[name])[:1] for name in "abde"] == [["damaged"], ["damaged"], [], ["damaged"]]
    assert runs["a"].pinned.run_id in found["a"]["attention"][0]["reason"]
    assert "damaged" in gates(shell, "c")["c"]["history"][0]["problem"]
    assert all(shell(f"status {name}").code == 0 for name in "abcd")


def test_the_next_run_mends_a_damaged_snapshot(fraud, shell):
    fraud.registry.client.set_tag(run_gate(fraud, SOURCE, 1).pinned.run_id, "labelshift.snapshot", "{")

    run_gate(fraud, SOURCE, 2)

    assert not gates(shell)["gate"]["needs_attention"]


def test_deleting_the_last_run_shows_the_one_before(fraud, shell):
    _, last = (run_gate(fraud, SOURCE, day) for day in (1, 2))
    fraud.registry.client.delete_run(last.pinned.run_id)

    assert gates(shell)["gate"]["batch_id"] == "day 1"


def test_a_gate_that_never_found_its_model_shows_why(fraud, shell):
    with pytest.raises(LabelShiftError):
        run_gate(fraud, SOURCE, 1, model_uri="models:/fraud@champ")

    gate = gates(shell)["gate"]

    assert kinds(gate) == ["damaged", "failed"]
    assert "has no alias 'champ'" in gate["attention"][1]["reason"]


def test_names_stay_text_and_commands_can_be_pasted(fraud, shell, tmp_path):
    name = f"-{HOSTILE[1]} $(touch x) it's"
    run_gate(fraud, SOURCE, 1, gate_id=name, batch_id=f"\x1b[2J{HOSTILE[0]}", broken=True)

    for line in ("status", "status fraud"):
        out = shell(f"{line} --report {tmp_path}/page.html").out
        page = (tmp_path / "page.html").read_text()
        assert "\x1b" not in out
        assert name in words(page)
        assert_inert(page)
    (command,) = gates(shell)[name]["attention"][0]["commands"]
    assert shlex.split(command)[-1] == name
    assert shell(command).code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("status gaet", "No gate has the id or the model 'gaet'. The nearest are 'gate'."),
        ("promote gaet", "The nearest are 'gate'."),
        ("status --experiment other", "no experiment 'other'"),
    ],
)
def test_an_unknown_name_gets_the_nearest(fraud, shell, line, message):
    Gate(fraud, fraud.batch(SOURCE)).run(until="fetch_model")

    answer = shell(line)

    assert (answer.code, message in answer.err) == (1, True)


def test_a_server_that_is_unset_or_unreachable_is_named(monkeypatch):
    assert "set MLFLOW_TRACKING_URI" in labelshift("status").err
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    answer = labelshift("status")

    assert (answer.code, "could not be reached" in answer.err) == (1, True)


def test_status_loads_neither_airflow_nor_the_libraries_for_models_and_data(shell):
    code, packages = packages_imported_by("status")

    assert (code, packages & {"airflow", "sklearn"}) == (0, set())
