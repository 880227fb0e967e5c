"""The gate on a real scheduler, Celery workers, PostgreSQL, and an MLflow server that asks for a password."""

import json
import re
import tempfile
from base64 import b64encode
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.e2e.scenario import WRONG_PASSWORD, visit
from tests.support.dag_runs import EXAMPLES

pytestmark = pytest.mark.slow

MEASURING = ("fetch_model", "confusion_matrix", "test_shift", "branch")


@pytest.fixture(scope="module")
def seen():
    # Not pytest's folder: under root, PostgreSQL runs as a user who may not enter that.
    with tempfile.TemporaryDirectory(prefix="labelshift-stack-") as name:
        Path(name).chmod(0o711)
        yield visit(Path(name).resolve())


def tasks_in(seen, dag, state):
    return {name for name, task in seen.dag_runs[dag]["tasks"].items() if task["state"] == state}


def mlflow_run(seen, gate_id):
    (run,) = (run for run in seen.mlflow_runs if run["tags"]["labelshift.gate_id"] == gate_id)
    return run


def test_the_stack_comes_up_with_every_example(seen):
    assert seen.import_errors == []
    assert seen.dags >= {"late_arrivals", *(file.stem for file in EXAMPLES.glob("*.py"))} - {"spark_gate"}


def test_servers_listen_on_loopback_and_ask_for_a_login(seen):
    assert [address.ip for address in seen.addresses] == ["127.0.0.1"] * 4
    assert seen.without_login == {401}


def test_ctrl_c_stops_every_process(seen):
    assert (seen.exit_status, seen.survivors) == (0, [])
    assert "database system is shut down" in (seen.folder / "logs" / "postgres.log").read_text()


def test_both_workers_ran_tasks(seen):
    for worker in ("worker-1", "worker-2"):
        assert "succeeded in" in (seen.folder / "logs" / f"{worker}.log").read_text()


def test_a_sharded_batch_is_corrected_and_promoted(seen):
    tasks, shards = seen.dag_runs["sharded"]["tasks"], [("score_shard", 0), ("score_shard", 1)]
    assert tasks_in(seen, "sharded", "success") == {*MEASURING, *shards, "retrain", "promote", "done"}
    assert tasks_in(seen, "sharded", "skipped") == {"investigate", "keep"}
    assert sorted(tasks[shard]["xcom"]["return_value"]["rows"] for shard in shards) == [2000, 4000]
    model = seen.models["late-arrivals"]
    assert model["aliases"] == {"champion": "2", "champion-previous": "1"}
    assert model["versions"].keys() == {"1", "2"}
    assert model["versions"]["2"]["source"].startswith("mlflow-artifacts:/")


def test_the_run_is_recorded_through_the_artifact_proxy(seen):
    run = mlflow_run(seen, "sharded.gate.late-arrivals")
    assert run["status"] == "FINISHED"
    assert run["artifact_uri"].startswith("mlflow-artifacts:/")
    assert run["tags"]["labelshift.batch_id"] == run["tags"]["labelshift.dag_run_id"] == "by-rest"
    names = ("confusion", "weights", "test", "verdict", "provenance")
    documents = {name: json.loads(run["files"][f"{name}.json"]) for name in names}
    assert documents["verdict"]["verdict"] == run["tags"]["labelshift.verdict"] == "label_shift"
    assert documents["weights"]["classes"] == ["late", "on time"]
    assert documents["weights"]["prevalence"][0] == pytest.approx(seen.late_share, abs=0.04)
    assert documents["test"]["pvalue"] == run["metrics"]["pvalue"] < 1e-6
    assert b"<svg" in run["files"]["report.html"]


def test_each_task_links_to_its_run_report_and_model_version(seen):
    run = mlflow_run(seen, "sharded.gate.late-arrivals")
    page = f"{seen.mlflow_url}/#/experiments/{run['experiment_id']}/runs/{run['run_id']}"
    for name in (*MEASURING, ("score_shard", 0), ("score_shard", 1), "retrain", "promote"):
        version = 2 if name == "promote" else 1
        assert seen.dag_runs["sharded"]["tasks"][name]["links"] == {
            "MLflow run": page,
            "Report": f"{page}/artifacts/labelshift/report.html",
            "Model version": f"{seen.mlflow_url}/#/models/late-arrivals/versions/{version}",
        }, name


def test_a_promotion_starts_a_dag_that_waits_for_it(seen):
    event = seen.dag_runs["redeploy"]["tasks"]["read_event"]["xcom"]["return_value"]
    assert (event["model_uri"], event["new_version"]) == ("models:/late-arrivals@champion", "2")


def test_the_alias_waits_for_the_approver(seen):
    assert seen.approval.request["subject"] == "Promote version 2 of fraud to champion?"
    assert seen.approval.aliases_before == {"champion": "1", "champion-challenger": "2"}
    assert seen.approval.status_for_admin == 403
    assert tasks_in(seen, "guarded", "success") == {*MEASURING, "retrain", "approve", "promote", "done"}
    assert seen.models["fraud"]["aliases"] == {"champion": "2", "champion-previous": "1"}


def test_who_approved_and_when_is_recorded(seen):
    run = mlflow_run(seen, "guarded.gate.fraud")
    approval = json.loads(run["files"]["provenance.json"])["approval"]
    assert (approval["decision"], approval["by"], approval["user_id"]) == ("approved", "reviewer", "reviewer")
    assert datetime.fromisoformat(approval["at"]) == datetime.fromisoformat(
        seen.approval.answer["responded_at"]
    )
    assert b"reviewer" in run["files"]["report.html"]
    assert run["status"] == "FINISHED"


def test_a_scheduled_mapped_gate_corrects_only_the_model_that_shifted(seen):
    north = {(name, 0) for name in (*MEASURING, "retrain", "promote", "done")}
    south = {(name, 1) for name in (*MEASURING, "keep", "done")}
    assert seen.dag_runs["mapped_models"]["state"] == "success"
    assert tasks_in(seen, "mapped_models", "success") == north | south
    assert seen.models["fraud-north"]["aliases"]["champion"] == "2"
    assert seen.models["fraud-south"]["versions"].keys() == {"1"}


def test_each_mapped_task_shows_its_model(seen):
    tasks = seen.dag_runs["mapped_models"]["tasks"]

    assert [tasks["test_shift", index]["rendered_map_index"] for index in (0, 1)] == [
        "fraud-north",
        "fraud-south",
    ]


def test_with_no_gate_the_page_says_how_to_get_one(seen):
    assert "add a LabelShiftTaskGroup to a DAG" in seen.pages.none


def test_with_one_gate_its_card_leads_to_the_open_approval(seen):
    assert "1 of 1 gate needs a person" in seen.pages.one
    assert "You need to: approve or reject version 2 in Airflow" in seen.pages.one
    assert "Promote version 2 of fraud to champion?" in seen.pages.approval


def test_with_many_gates_those_that_need_a_person_come_first(seen):
    overview = seen.pages.many

    assert "sharded.gate.late-arrivals" in overview
    assert overview.index("Run failed") < overview.index("guarded.gate.fraud")
    assert "The user's own training failed" in overview
    # One connection has a wrong password, which hides no gate of the others.
    assert "refused the credentials" in overview
    assert ("fraud-south" in seen.pages.tab, "late-arrivals" in seen.pages.tab) == (True, False)


def test_the_history_links_to_the_report_the_dag_run_and_mlflow(seen):
    pages = seen.pages
    estimate = re.search(r"Class “late” is [\d.]+%", pages.report)[0]

    assert "Moved from version 1 to 2" in pages.history
    assert "Version 2 was promoted" in pages.report
    assert "/dags/sharded/runs/by-rest" in pages.dag_run_url
    assert [estimate in text for text in (pages.many, pages.history, pages.mlflow_run)] == [True] * 3


def test_the_pages_follow_airflow_s_dark_theme_and_fit_a_phone(seen):
    light, dark = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in seen.pages.papers)

    assert dark < 50 < 200 < light
    assert seen.faults == []


def test_a_card_s_command_runs_as_pasted_and_changes_the_page(seen):
    pages = seen.pages

    assert pages.command == f"labelshift acknowledge own_task --kind failed --tracking-uri {seen.mlflow_url}"
    assert "Acknowledged: run failed" in pages.printed
    assert ("Acknowledged by admin" in pages.many, "Acknowledged by admin" in pages.answered) == (False, True)
    assert pages.command not in pages.answered


def test_an_mlflow_that_hangs_hides_only_its_own_gates(seen):
    assert "The gates of mistakes: MLflow has not answered in time" in seen.pages.hanging
    assert "sharded.gate.late-arrivals" in seen.pages.hanging
    assert "Nothing to do for 1 gate" in seen.pages.tab_beside_hanging


def test_the_pages_need_a_login_and_take_no_write(seen):
    assert [(status, "Sign in" in text) for status, text in seen.others.refusals] == [(401, True)] * 6
    assert seen.pages.post_status == 405


def test_a_fab_user_sees_only_the_gates_of_dags_that_they_may_read(seen):
    overview, answers = seen.others.overview, seen.others.answers

    assert "guarded.gate.fraud" in overview
    # The gates of `mapped_models` and `mistakes` share its experiment.
    assert not re.search("late-arrivals|fraud-north|own_task|mistakes", overview)
    assert [status for status, _ in answers] == [200, 403, 404, 404]
    assert not any("late-arrivals" in text for _, text in answers)


def test_a_wrong_password_fails_at_once_and_says_what_to_change(seen):
    task = seen.dag_runs["mistakes"]["tasks"]["wrong_password"]
    assert (task["state"], task["try_number"]) == ("failed", 1)
    assert "refused the credentials" in task["log"]


@pytest.mark.parametrize("task", ["bad_template", "own_task"])
def test_a_failure_outside_our_code_marks_the_run_failed(seen, task):
    run = mlflow_run(seen, task)
    assert task in tasks_in(seen, "mistakes", "failed")
    assert (run["status"], run["tags"].get("labelshift.failed_task")) == ("FAILED", task)


def test_no_password_reaches_a_log_xcom_tag_artifact_or_link(seen):
    passwords = (seen.secrets["MLFLOW_GATE_PASSWORD"], WRONG_PASSWORD)
    spellings = {
        spelling.encode()
        for password in passwords
        for spelling in (
            password,
            quote(password, safe=""),
            b64encode(f"labelshift:{password}".encode()).decode(),
        )
    }
    shown = ("dag_runs", "approval", "asset_events", "models", "mlflow_runs", "pages", "others")
    places = {name: repr(getattr(seen, name)).encode() for name in shown}
    for part in ("launcher.log", "logs/*", "airflow/logs/**/*", "mlflow/artifacts/**/*"):
        files = [file for file in seen.folder.glob(part) if file.is_file()]
        assert files, part
        places |= {str(file): file.read_bytes() for file in files}

    assert [place for place, content in places.items() if any(text in content for text in spellings)] == []
    assert "Careless: *** and ***" in seen.dag_runs["mistakes"]["tasks"]["own_task"]["log"]
