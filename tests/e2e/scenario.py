"""One visit to the stack. It notes all that the tests look at, so that the stack can stop before they run."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import requests

from airflow_labelshift.demo import flights
from tests.e2e import browsing
from tests.e2e.fab import fab_server
from tests.e2e.stack import Api, running_stack
from tests.support.browser import chromium
from tests.support.mlflow_server import free_port

WRONG_PASSWORD = "planted-wrong-p@ss/word"
DAGS = ("sharded", "redeploy", "guarded", "mistakes", "mapped_models")
MODELS = ("late-arrivals", "fraud", "fraud-north", "fraud-south")
EXPERIMENTS = ("late-arrivals-label-shift", "fraud-label-shift")


def visit(folder):
    (folder / "airflow" / "dags").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("dags.py"), folder / "airflow" / "dags" / "end_to_end.py")
    seen = SimpleNamespace(folder=folder, late_share=_write_batch(folder / "batch"))
    port = free_port()
    with running_stack(folder) as stack, ExitStack() as servers, chromium() as browser:
        fab = servers.enter_context(fab_server(stack, port))
        airflow, mlflow, admin = stack.airflow("admin"), stack.mlflow(), browsing.as_admin(browser, stack)
        admin.open()
        admin.note("none")
        _prepare(stack, airflow)
        seen.approval = _approve(stack, airflow, mlflow, admin)
        for dag in ("sharded", "mistakes"):
            _trigger(stack, airflow, dag)
        airflow.send("PATCH", "dags/mapped_models", is_paused=False)
        seen.dag_runs = {dag: _finished_run(stack, airflow, dag) for dag in DAGS}
        seen.dags = {dag["dag_id"] for dag in airflow.get("dags")["dags"]}
        seen.import_errors = airflow.get("importErrors")["import_errors"]
        seen.asset_events = airflow.get("assets/events")["asset_events"]
        seen.models = {name: _model(mlflow, name) for name in MODELS}
        seen.mlflow_runs = [run for name in EXPERIMENTS for run in _mlflow_runs(mlflow, name)]
        browsing.follow_the_links(admin)
        browsing.change_the_looks(admin)
        browsing.run_the_command(admin, stack)
        browsing.let_an_mlflow_hang(admin, airflow)
        seen.pages, seen.faults = admin.seen, admin.faults
        fab_url = f"http://127.0.0.1:{port}"
        stack.wait_for("the second API server", lambda: _is_up(fab, fab_url, folder))
        seen.others = browsing.as_others(browser, stack, fab_url, admin.seen.report_url)
        servers.close()  # PostgreSQL would wait for the second API server.
        seen.without_login = {
            Api(airflow.url).request("GET", "dags").status_code,
            Api(mlflow.url).request("GET", "mlflow/registered-models/search").status_code,
        }
        seen.secrets, seen.mlflow_url = stack.secrets, stack.mlflow_url
        seen.addresses = stack.listening_addresses()
        seen.exit_status, seen.survivors = stack.interrupt()
    return seen


def _write_batch(folder):
    """Write three files of a shifted batch, and return its true share of late flights."""
    folder.mkdir()
    pool, rng = flights.split_flights()[2], np.random.default_rng(0)
    parts = [flights.draw(flights.BATCHES[1], pool, rng)[:2000] for _ in range(3)]
    for number, part in enumerate(parts):
        flights.features(part).to_parquet(folder / f"{number}.parquet", index=False)
    return np.mean([part[flights.LABEL] == flights.LATE for part in parts])


def _is_up(server, url, folder):
    assert server.poll() is None, (folder / "logs" / "fab.log").read_text()[-3000:]
    with suppress(requests.ConnectionError):
        return Api(url).request("GET", "api/v2/monitor/health").ok
    return False


def _prepare(stack, airflow):
    stack.wait_for(
        "the DAGs to be parsed",
        lambda: (
            {dag["dag_id"] for dag in airflow.get("dags")["dags"]} >= set(DAGS)
            or airflow.get("importErrors")["import_errors"]
        ),
    )
    connection = {"conn_type": "mlflow", "host": stack.mlflow_url, "login": "labelshift"}
    airflow.send("POST", "connections", connection_id="wrong_password", password=WRONG_PASSWORD, **connection)


def _trigger(stack, airflow, dag):
    conf = {"batch": str(stack.folder / "batch")}
    airflow.send("POST", f"dags/{dag}/dagRuns", dag_run_id="by-rest", logical_date=None, conf=conf)


def _approve(stack, airflow, mlflow, admin):
    _trigger(stack, airflow, "guarded")
    run = "dags/guarded/dagRuns/by-rest"
    task = f"{run}/taskInstances/gate.approve"
    stack.wait_for(
        "the request for approval",
        lambda: (
            airflow.get(task)["state"]
            in ("awaiting_input", "success", "skipped", "failed", "upstream_failed")
        ),
    )
    details, answer = f"{task}/-1/hitlDetails", {"chosen_options": ["Approve"]}
    if not airflow.request("GET", details).ok:
        return None
    browsing.follow_the_approval(admin)
    return SimpleNamespace(
        request=airflow.get(details),
        aliases_before=_model(mlflow, "fraud")["aliases"],
        status_for_admin=airflow.request("PATCH", details, json=answer).status_code,
        answer=stack.airflow("reviewer").send("PATCH", details, **answer),
    )


def _finished_run(stack, airflow, dag):
    def finished():
        runs = airflow.get(f"dags/{dag}/dagRuns")["dag_runs"]
        return [run for run in runs if run["state"] in ("success", "failed")]

    if dag == "redeploy" and not airflow.get("assets/events", source_dag_id="sharded")["asset_events"]:
        return None
    (run,) = stack.wait_for(f"a run of {dag} to end", finished)
    path = f"dags/{dag}/dagRuns/{run['dag_run_id']}/taskInstances"
    tasks = {}
    for task in airflow.get(path)["task_instances"]:
        name, index = task["task_id"].rpartition(".")[2], task["map_index"]
        tasks[name if index < 0 else (name, index)] = task | _traces(
            airflow, f"{path}/{task['task_id']}", task
        )
    return run | {"tasks": tasks}


def _traces(airflow, path, task):
    """What the web interface shows of a task."""
    if not task["hostname"]:
        return {}
    index = {"map_index": task["map_index"]}
    keys = [entry["key"] for entry in airflow.get(f"{path}/xcomEntries", **index)["xcom_entries"]]
    return {
        "log": str(airflow.get(f"{path}/logs/{task['try_number']}", full_content=True, **index)["content"]),
        "xcom": {key: airflow.get(f"{path}/xcomEntries/{key}", **index)["value"] for key in keys},
        "links": airflow.get(f"{path}/links", **index)["extra_links"],
    }


def _model(mlflow, name):
    model = mlflow.get("mlflow/registered-models/get", name=name)["registered_model"]
    versions = mlflow.get("mlflow/model-versions/search", filter=f"name = '{name}'")["model_versions"]
    aliases = {alias["alias"]: alias["version"] for alias in model["aliases"]}
    return model | {"aliases": aliases, "versions": {version["version"]: version for version in versions}}


def _mlflow_runs(mlflow, experiment_name):
    experiment = mlflow.get("mlflow/experiments/get-by-name", experiment_name=experiment_name)["experiment"]
    found = mlflow.send("POST", "mlflow/runs/search", experiment_ids=[experiment["experiment_id"]])
    for run in found.get("runs", []):
        info = run["info"]
        listing = mlflow.get("mlflow/artifacts/list", run_id=info["run_id"], path="labelshift")
        root = "mlflow-artifacts/artifacts" + info["artifact_uri"].removeprefix("mlflow-artifacts:")
        files = {
            file["path"].removeprefix("labelshift/"): mlflow.request("GET", f"{root}/{file['path']}").content
            for file in listing.get("files", [])
            if not file["is_dir"]
        }
        values = {kind: {e["key"]: e["value"] for e in entries} for kind, entries in run["data"].items()}
        yield info | values | {"files": files}
