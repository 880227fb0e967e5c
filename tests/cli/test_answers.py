"""A person answers a gate from the shell, and its next run knows."""

import re

import pytest

from airflow_labelshift import LabelShiftError, Policy
from airflow_labelshift.gate.events import Acknowledged, AliasMoved, Reset
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import Gate, run_gate
from tests.support.pages import words

HELD = ("label_shift", "keep")


def status(shell, name="gate"):
    (gate,) = shell(f"status {name} --json").json["gates"]
    return gate


def top(gate):
    return words(gate.report()).partition("Why")[0]


@pytest.fixture
def waiting(fraud):
    """Version 2 has been the challenger for two days."""
    return [run_gate(fraud, SHIFTED, day, promote=False, adjust=True) for day in (1, 2)]


def test_the_command_in_the_message_promotes_and_both_reports_stop_asking(fraud, shell, waiting):
    assert all("You need to: promote version 2, or decline it" in top(gate) for gate in waiting)
    command = re.search("`(.*?)`", waiting[0].result["reason"])[1]

    answer = shell(f"{command} --reason 'Agreed with risk'")

    assert "is now version 2" in answer.out
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    move = waiting[1].events(AliasMoved)[-1]
    assert (move.by, str(move.why)) == ("ada", "Agreed with risk")
    assert top(waiting[0]).startswith("↔ Version 2 was promoted")
    assert ("You need to" in top(waiting[0]), "Nothing to do" in top(waiting[1])) == (False, True)
    assert not status(shell)["needs_attention"]
    assert run_gate(fraud, SHIFTED, 3).answer == ("stable", "keep")


def test_a_declined_mix_is_not_proposed_again(fraud, shell, waiting):
    shell("decline fraud --by grace --reason 'A campaign, which ends on Friday'")

    assert fraud.aliases == {"champion": "1"}
    assert run_gate(fraud, SHIFTED, 3).answer == HELD
    (answer,) = status(shell)["answers"]
    assert (answer["what"], answer["by"]) == ("Declined version 2", "grace")
    assert answer["why"].endswith("ends on Friday")
    assert "no challenger that waits" in shell("promote gate").err


@pytest.mark.parametrize("verb", ["promote", "decline"])
def test_an_old_message_cannot_answer_for_a_newer_challenger(fraud, shell, waiting, verb):
    run_gate(fraud, 0.01, 3, promote=False, adjust=True)

    answer = shell(f"{verb} gate --version 2")

    assert (answer.code, "is version 3, and not 2" in answer.err) == (1, True)
    assert fraud.aliases == {"champion": "1", "champion-challenger": "3"}


def test_a_challenger_is_not_promoted_over_a_model_that_it_never_met(fraud, shell, waiting):
    fraud.register()

    assert shell("promote gate").code == 1
    assert fraud.aliases["champion"] == "3"


def test_a_rollback_holds_and_a_second_goes_on_to_the_base(fraud, shell):
    for day, share in enumerate((0.5, 0.9), 1):
        last = run_gate(fraud, share, day, adjust=True)

    assert "nothing was rolled back" in shell("roll-back gate --version 2").err
    shell("roll-back gate --version 3 --reason 'Too many alerts'")

    assert fraud.aliases["champion"] == "2"
    assert str(last.events(AliasMoved)[-1].why) == "Rolled back. Too many alerts"
    assert "rolled back version 3" in run_gate(fraud, 0.9, 3, adjust=True).result["reason"]
    shell("roll-back gate")
    assert fraud.aliases["champion"] == "1"
    assert "no promotion that could be undone" in shell("roll-back gate").err


def test_an_acknowledged_problem_asks_again_once_it_has_ended_and_come_back(fraud, shell):
    first = run_gate(fraud, SOURCE, 1, broken=True)

    shell("acknowledge gate --reason 'Ticket open'")

    (event,) = first.events(Acknowledged)
    assert (event.by, str(event.why), event.needs) == ("ada", "Ticket open", ("investigate",))
    needs = []
    for day, broken in enumerate((True, False, True), 2):
        run_gate(fraud, SOURCE, day, broken=broken)
        needs.append(status(shell)["needs_attention"])
    assert needs == [False, False, True]


def test_an_acknowledged_problem_asks_again_when_another_column_breaks(fraud, shell):
    run_gate(fraud, SOURCE, 1, broken=True)
    shell("acknowledge gate")
    draw(2000, SOURCE, seed=9).drop(columns=LABEL).assign(amount=2.5, velocity=9.0).to_parquet("both.parquet")

    Gate(fraud, "both.parquet", day=2).run()

    assert status(shell)["needs_attention"]


def test_a_challenger_cannot_be_acknowledged_away(shell, waiting):
    assert "`labelshift promote gate --version 2`" in shell("acknowledge gate").err


def test_a_gate_whose_alias_a_trial_took_needs_attention_and_takes_it_over(fraud, shell):
    run_gate(fraud, SHIFTED, 1, gate_id="trial", promote=False, adjust=True)
    blocked = run_gate(fraud, SHIFTED, 1, adjust=True)
    (need,) = status(shell)["attention"]
    assert (need["kind"], blocked.answer) == ("not_owner", HELD)
    assert "labelshift reset gate" in top(blocked)
    assert "'trial' owns" in shell("promote gate").err

    shell(need["commands"][0])

    assert not status(shell)["needs_attention"]
    assert run_gate(fraud, SHIFTED, 2, gate_id="trial", adjust=True).answer == HELD
    assert run_gate(fraud, SHIFTED, 2, adjust=True).result["outcome"] == "promoted"


def test_an_owner_that_is_reset_lets_go_of_the_alias(fraud, shell):
    run_gate(fraud, SHIFTED, 1, gate_id="trial", promote=False, adjust=True)

    shell("reset trial")

    assert run_gate(fraud, SHIFTED, 2, adjust=True).result["outcome"] == "promoted"


def test_a_reset_forgets_refusals_and_batches_but_not_what_serves(fraud, shell):
    run_gate(fraud, 0.5, 1, adjust=True)
    run_gate(fraud, SOURCE, 2, adjust=True, promote=False)
    shell("decline gate")
    misdated = run_gate(fraud, 0.5, 400)

    shell("reset gate --reason 'New season'")

    assert ([event.by for event in misdated.events(Reset)], fraud.aliases["champion"]) == (["ada"], "2")
    again = run_gate(fraud, SOURCE, 3, adjust=True)
    assert (again.result["outcome"], len(again.document("history")["batches"])) == ("promoted", 1)


def test_a_name_that_fits_two_gates_changes_neither(fraud, shell):
    fraud.move("1", "canary")
    for alias in ("champion", "canary"):
        run_gate(fraud, SHIFTED, 1, model_uri=f"models:/fraud@{alias}", promote=False, adjust=True)

    assert "could be any of" in shell("promote gate").err
    canary = next(gate for gate in shell("status --json").json["gates"] if "canary" in gate["model_uri"])
    shell(canary["attention"][0]["commands"][0])

    assert (fraud.aliases["champion"], fraud.aliases["canary"]) == ("1", "3")


def test_a_winner_that_brings_too_many_alerts_waits_for_a_person(fraud, shell):
    features = draw(20_000, SHIFTED, seed=3).drop(columns=LABEL)

    gate = run_gate(fraud, SHIFTED, 1, adjust=True, policy=Policy(max_alert_rate=0.5))

    said = re.search(r"alert rate goes from ([\d.]+)% to ([\d.]+)%", gate.result["reason"]).groups()
    true = [100 * fraud.registry.load("fraud", version).predict(features).mean() for version in "12"]
    assert list(map(float, said)) == pytest.approx(true, abs=4)
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert "above max_alert_rate, 50%" in status(shell)["attention"][0]["reason"]
    shell("promote gate")
    # A winner that lowers the rate is never held back.
    lower = run_gate(fraud, SOURCE, 2, adjust=True, policy=Policy(max_alert_rate=0.01))
    assert lower.result["outcome"] == "promoted"


def test_a_rollback_of_a_new_base_goes_back_step_by_step_and_never_forward(fraud, shell):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    fraud.register()
    shell("roll-back gate")
    assert fraud.aliases["champion"] == "2"
    fraud.move("3")
    run_gate(fraud, SOURCE, 2)

    shell("roll-back gate")
    shell("roll-back gate")
    run_gate(fraud, SOURCE, 3)

    assert (shell("roll-back gate").code, fraud.aliases["champion"]) == (1, "1")
    assert [move["old"] + move["new"] for move in status(shell)["moves"][1:]] == [
        "12",
        "32",
        "23",
        "32",
        "21",
    ]


def test_a_rollback_withdraws_the_challenger_without_banning_its_mix(fraud, shell):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    run_gate(fraud, 0.01, 2, adjust=True, promote=False)
    assert fraud.aliases["champion-challenger"] == "3"

    shell("roll-back gate")

    assert ("champion-challenger" in fraud.aliases, status(shell)["needs_attention"]) == (False, False)
    assert run_gate(fraud, 0.01, 3, adjust=True).result["outcome"] == "promoted"


def test_a_gate_on_a_fixed_version_gives_way_to_the_one_that_it_advised(fraud, run_dag, shell):
    for version in "12":
        options = {"gate_id": "gate", "model_uri": f"models:/fraud/{version}", "correction": "adjust"}
        run_dag(gate_dag(fraud, fraud.batch(SHIFTED), **options), day=int(version))
        assert status(shell)["needs_attention"] == (version == "1")


def test_an_acknowledged_owner_stays_so_after_the_next_run(fraud, shell):
    run_gate(fraud, SOURCE, 1)
    run_gate(fraud, SHIFTED, 1, gate_id="trial", promote=False, adjust=True)
    shell("acknowledge gate")

    run_gate(fraud, SOURCE, 2)

    assert not status(shell)["needs_attention"]


def test_a_failure_outlasts_a_backfill_and_its_acknowledgement_covers_no_other(fraud, shell):
    def fail():
        with pytest.raises(LabelShiftError):
            Gate(fraud, "absent.parquet", day=3).run()

    fail()
    run_gate(fraud, SOURCE, 1)
    assert status(shell)["needs_attention"]
    shell("acknowledge gate")
    assert not status(shell)["needs_attention"]
    fail()
    assert status(shell)["needs_attention"]
    run_gate(fraud, SOURCE, 3)
    assert status(shell)["attention"] == []
