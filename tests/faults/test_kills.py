"""A task that is killed at any write to MLflow.

A kill lets no handler run, so it leaves MLflow exactly as it was at that instant. Each task is run once with
a copy of the store taken around every write, and is then retried from each copy.
"""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.fraud import SHIFTED, SOURCE, draw
from tests.support.gate_steps import TASKS, Gate, run_gate
from tests.support.invariants import assert_alias_is_whole, assert_promoted_once
from tests.support.late import Days, same_rows_other_cause

READS = ("get_", "search_", "list_", "download_")


class Copying:
    """Passes calls to a real client, and copies the store after each write, which is before the next."""

    def __init__(self, client, folder, copies):
        self.client, self.folder, self.copies = client, folder, copies

    def __getattr__(self, name):
        member = getattr(self.client, name)
        if not callable(member) or name.startswith(READS):
            return member

        def write(*args, **kwargs):
            result = member(*args, **kwargs)
            self.copies.append(copy_store(self.folder, self.folder / f"{len(self.copies)}-after-{name}"))
            return result

        return write


def copy_store(source, target):
    shutil.rmtree(target / "mlruns", ignore_errors=True)
    shutil.copytree(source / "mlruns", target / "mlruns")
    with (
        closing(sqlite3.connect(source / "mlflow.db")) as a,
        closing(sqlite3.connect(target / "mlflow.db")) as b,
    ):
        a.backup(b)
    return target


def kills(gate, task):
    """Put MLflow, in turn, into each state that a kill of `task` could leave."""
    folder, copies = gate.fraud.registry.folder, []
    for earlier in TASKS[: TASKS.index(task)]:
        gate.run_task(earlier)
    gate.wrap_client = lambda client: Copying(client, folder, copies)
    gate.run_task(task)
    gate.wrap_client = lambda client: client
    assert len(copies) >= 4
    for copy in copies:
        print(f"Killed at {copy.name}")
        copy_store(copy, folder)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_retry_finishes_the_work_once(fraud, task):
    gate = Gate(fraud, fraud.batch(SHIFTED))
    for _ in kills(gate, task):
        assert_alias_is_whole(fraud)

        gate.run(start=task)

        assert_promoted_once(fraud)


@pytest.mark.slow
def test_a_gate_that_is_cleared_after_a_kill_in_promotion_finishes_the_work_once(fraud):
    gate = Gate(fraud, fraud.batch(SHIFTED))
    for _ in kills(gate, "promote"):
        gate.run()

        assert_promoted_once(fraud)


@pytest.mark.slow
def test_a_promotion_that_is_never_retried_is_not_taken_for_a_rollback(fraud):
    target = fraud.batch(SHIFTED)
    for _ in kills(Gate(fraud, fraud.batch(SHIFTED)), "promote"):
        later = Gate(fraud, target, day=2).run()

        assert "rolled" not in later.result["reason"]
        assert set(fraud.aliases.values()) != {"1"}
        assert "RUNNING" not in [run.info.status for run in fraud.registry.runs()]


def assert_record_is_straight(fraud):
    """Versions' tags agree with the aliases, and each run's status and outcome with what it did."""
    client, aliases = fraud.registry.client, fraud.aliases
    states = {
        each: client.get_model_version("fraud", each).tags["labelshift.state"] for each in fraud.versions[1:]
    }
    roles = {aliases.get("champion"): "promoted", aliases.get("champion-challenger"): "challenger"}
    assert states == {each: roles.get(each, "withdrawn") for each in states}
    promoting = [
        run for run in fraud.registry.runs() if run.data.tags.get("labelshift.outcome") == "promoted"
    ]
    assert [run.info.status for run in promoting] == ["FINISHED"] * (aliases["champion"] != "1")


@pytest.mark.slow
def test_the_next_run_sets_the_record_of_a_killed_promotion_straight(fraud):
    target = fraud.batch(SHIFTED)
    for _ in kills(Gate(fraud, fraud.batch(SHIFTED), adjust=True), "promote"):
        Gate(fraud, target, day=2, adjust=True).run()

        assert_record_is_straight(fraud)


@pytest.mark.slow
def test_a_challenger_outlives_a_run_that_is_killed_while_confirming_it(fraud):
    days, shifted = (
        Days(fraud, promote="confirmed", adjust=True),
        lambda rows, seed: draw(rows, SHIFTED, seed),
    )
    days.run(1, shifted)
    days.label(1, days.rows[1][:200])
    for _ in kills(days.gate(2, shifted), "promote"):
        days.gate(3, shifted).run()

        assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
        assert_record_is_straight(fraud)


def test_a_version_whose_task_dies_is_never_tagged_as_the_challenger(fraud):
    next(_ for _ in kills(Gate(fraud, fraud.batch(SHIFTED)), "promote") if fraud.versions == ["1", "2"])
    assert fraud.registry.client.get_model_version("fraud", "2").tags["labelshift.state"] == "won"

    run_gate(fraud, SHIFTED, 2)

    assert fraud.aliases["champion"] == "3"
    assert_record_is_straight(fraud)


def test_the_next_run_finishes_the_record_of_one_that_was_killed_after_promoting_a_renewal(fraud):
    days = Days(fraud, renew=True)
    for day in range(1, 7):
        gate = days.gate(day, same_rows_other_cause).run(until="test_shift")
        if gate.result["action"] == "retrain" and gate.document("verdict")["renews"]:
            break
        gate.run(start="retrain")
        days.label(day)
    serving = fraud.aliases["champion"]
    next(_ for _ in kills(gate, "promote") if fraud.aliases["champion"] != serving)

    days.gate(day + 1, same_rows_other_cause, renew=False).run(until="fetch_model")

    assert (gate.record.info.status, gate.record.data.tags["labelshift.outcome"]) == ("FINISHED", "promoted")


def test_a_task_that_dies_just_after_registering_makes_no_second_version(fraud):
    gate = Gate(fraud, fraud.batch(SHIFTED))
    next(_ for _ in kills(gate, "promote") if fraud.versions == ["1", "2"])
    assert fraud.aliases == {"champion": "1"}

    gate.run(start="promote")

    assert_promoted_once(fraud)


def test_the_next_batch_closes_a_run_that_a_kill_left_open(fraud):
    next(kills(Gate(fraud, fraud.batch(SOURCE)), "test_shift"))
    assert [run.info.status for run in fraud.registry.runs()] == ["RUNNING"]

    later = run_gate(fraud, SOURCE, 2)

    assert [run.info.status for run in fraud.registry.runs()] == ["FAILED", "FINISHED"]
    assert len(later.document("history")["batches"]) == 1
