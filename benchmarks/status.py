"""`labelshift status` on 100 gates with a year of daily runs each: `python -m benchmarks.status`.

One gate really runs for two weeks. Its last run is then copied, in SQL, to every gate and day.
The peer is the least that any tool must do: start Python, import MLflow's client, and ask the server once.
"""

import argparse
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from uuid import uuid4

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import pandas as pd

from airflow_labelshift.tracking.batch_run import Batch, Tag
from benchmarks.common import show
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_steps import run_gate
from tests.support.mlflow_server import running_server
from tests.support.proxy import proxying
from tests.support.registry import Registry

REAL_DAYS, DAY = 14, 86_400_000
STATUS = [sys.executable, "-m", "airflow_labelshift.cli", "status"]
COMMANDS = {
    "MLflow's client, one request": [
        sys.executable,
        "-c",
        "import mlflow; mlflow.MlflowClient().search_experiments()",
    ],
    "labelshift status": STATUS,
    "labelshift status GATE": [*STATUS, "gate-7"],
}


def run_one_gate(folder):
    registry = Registry(f"sqlite:///{folder}/server.db", folder)
    os.environ["MLFLOW_TRACKING_URI"] = registry.uri
    fraud = Fraud(registry)
    for day in range(1, REAL_DAYS + 1):
        last = run_gate(fraud, SHIFTED if day > REAL_DAYS / 2 else SOURCE, day, adjust=True)
    return registry, last.record


def copy_run(folder, registry, run, gates, days):
    """Each gate has a registered model of its own. Return the number of runs."""
    for number in range(1, gates):
        registry.client.create_registered_model(f"model-{number}")
        registry.client.create_model_version(f"model-{number}", str(folder))
        registry.client.set_registered_model_alias(f"model-{number}", "champion", "1")
    with closing(sqlite3.connect(folder / "server.db")) as database, database:
        for number in range(1, gates):
            name, uri = f"gate-{number}", f"models:/model-{number}@champion"
            key = Batch(gate_id=name, batch_id="", batch_time="", model_uri=uri).gate_key
            own = {
                Tag.GATE_ID: name,
                Tag.GATE_KEY: key,
                Tag.MODEL_URI: uri,
                Tag.MODEL_NAME: f"model-{number}",
            }
            tags = {tag: value for tag, value in run.data.tags.items() if tag != Tag.LATEST} | own
            for day in days:
                _insert(database, run, tags | ({} if day else {Tag.LATEST: key}), days_ago=day)
        return database.execute("select count(*) from runs").fetchone()[0]


def _insert(database, run, tags, *, days_ago):
    run_id, start = uuid4().hex, run.info.start_time - days_ago * DAY
    database.execute(
        "insert into runs (run_uuid, name, source_type, user_id, status, start_time, end_time, "
        "lifecycle_stage, artifact_uri, experiment_id) "
        "values (?, '', 'UNKNOWN', '', 'FINISHED', ?, ?, 'active', '', ?)",
        (run_id, start, start, run.info.experiment_id),
    )
    database.executemany(
        "insert into tags (key, value, run_uuid) values (?, ?, ?)",
        ((str(tag), value, run_id) for tag, value in tags.items()),
    )
    database.executemany(
        "insert into latest_metrics (key, value, timestamp, step, is_nan, run_uuid) "
        "values (?, ?, ?, 0, 0, ?)",
        ((key, value, start, run_id) for key, value in run.data.metrics.items()),
    )


def _cpu_seconds():
    """Of the commands that have ended. The server's are not among them."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(url, gates, repeats):
    def run(command, address):
        started, used = time.perf_counter(), _cpu_seconds()
        done = subprocess.run(
            command, env={**os.environ, "MLFLOW_TRACKING_URI": address}, capture_output=True, check=True
        )
        return time.perf_counter() - started, done.stdout, _cpu_seconds() - used

    assert len(json.loads(run([*STATUS, "--json"], url)[1])["gates"]) == gates
    runs = [{name: run(command, url) for name, command in COMMANDS.items()} for _ in range(repeats)]
    times, cpu = (
        pd.DataFrame({name: each[at] for name, each in found.items()} for found in runs) for at in (0, 2)
    )
    requests = {}
    for name, command in COMMANDS.items():
        with proxying(url) as proxy:
            run(command, proxy.url)
            requests[name] = len(proxy.seen)
    seconds = times.median()
    return pd.DataFrame(
        {
            "seconds": seconds,
            "slowest": times.max(),
            "CPU": cpu.median(),
            "ratio": seconds / seconds.iloc[0],
            "requests": requests,
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gates", type=int, default=100)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.chdir(folder)
        runs = copy_run(folder, *run_one_gate(folder), options.gates, range(options.days))
        with running_server(folder) as url:
            show(f"{options.gates} gates, {runs:,} runs", measure(url, options.gates, options.repeats))


if __name__ == "__main__":
    main()
