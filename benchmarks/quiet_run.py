"""CPU time of a quiet run on 5,000 rows, each task in its own process: `python -m benchmarks.quiet_run`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import show
from tests.support.fraud import SOURCE, Fraud
from tests.support.mlflow_server import running_server
from tests.support.registry import Registry

GATE = ("fetch_model", "confusion_matrix", "test_shift", "branch", "keep", "done")
# A worker forks each task from a process that has imported Airflow, so only what comes after that counts.
DAG_FILE = """
import time
from airflow.sdk import DAG, task
from airflow_labelshift import LabelShiftTaskGroup

def note(context):
    with open({log!r}, "a") as log:
        print(time.process_time(), file=log)

with DAG("quiet", default_args=dict(on_execute_callback=note, on_success_callback=note)):
    LabelShiftTaskGroup(**{arguments!r})

    @task
    def bare():
        import mlflow.sklearn, pandas

        model = mlflow.sklearn.load_model({arguments[model_uri]!r})
        model.predict_proba(pandas.read_parquet({arguments[target]!r}))

    bare()
"""


def measure(folder, url, runs):
    fraud, log = Fraud(Registry(url, folder)), folder / "times"
    arguments = fraud.arguments(target=fraud.batch(SOURCE, rows=5000))
    (folder / "dags").mkdir()
    (folder / "dags" / "quiet.py").write_text(DAG_FILE.format(log=str(log), arguments=arguments))
    variables = os.environ | {
        "AIRFLOW_HOME": str(folder),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW_CONN_MLFLOW_DEFAULT": json.dumps({"conn_type": "mlflow", "host": url}),
        "MLFLOW_TRACKING_URI": url,
    }

    def airflow(*words):
        subprocess.run(
            [sys.executable, "-m", "airflow", *words], env=variables, check=True, capture_output=True
        )

    airflow("db", "migrate")
    airflow("dags", "reserialize")
    for day in range(1, runs + 1):
        airflow("dags", "trigger", "quiet", "--run-id", f"day-{day}", "--logical-date", f"2026-01-{day:02}")
        seconds = {}
        for task in ("bare", *(f"gate.{name}" for name in GATE)):
            log.unlink(missing_ok=True)
            airflow("tasks", "test", "quiet", task, f"day-{day}")
            start, end = map(float, log.read_text().split())
            seconds[task.removeprefix("gate.")] = end - start
        yield seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as folder, running_server(Path(folder)) as url:
        table = pd.DataFrame(measure(Path(folder), url, runs), index=range(1, runs + 1))
    table["all six"] = table[list(GATE)].sum(axis=1)
    show("CPU seconds, by run", table.assign(ratio=table["all six"] / table["bare"]))


if __name__ == "__main__":
    main()
