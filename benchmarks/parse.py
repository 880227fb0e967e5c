"""Parsing a DAG file with the task group, against as many empty tasks: `python -m benchmarks.parse`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import show

FILES = {
    "gate": """
from airflow.sdk import DAG
from airflow_labelshift import LabelShiftTaskGroup

with DAG("gate"):
    LabelShiftTaskGroup(
        model_uri="models:/fraud@champion", holdout="holdout.parquet", target="{{ ds }}.parquet",
        train="train.parquet", label="is_fraud", experiment="fraud",
    )
""",
    "empty": """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, chain

with DAG("empty"):
    chain(*[EmptyOperator(task_id=f"task_{number}") for number in range(9)])
""",
}
# What Airflow's DAG processor does with a file.
PARSE = """
import json, sys, time
from airflow.dag_processing.dagbag import DagBag
from airflow.serialization.serialized_objects import DagSerialization

ready = time.process_time()
(dag,) = DagBag(sys.argv[1]).dags.values()
DagSerialization.to_dict(dag)
assert len(dag.tasks) == 9
end = time.process_time()
print(json.dumps({"a new process": end, "once Airflow is imported": end - ready}))
"""


def parse(file):
    variables = {"AIRFLOW_HOME": str(file.parent), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    command = [sys.executable, "-c", PARSE, file]
    output = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{name}.py") for name in FILES}
        for name, file in files.items():
            file.write_text(FILES[name])
        rows = [{"file": name} | parse(file) for _ in range(repeats) for name, file in files.items()]
    table = pd.DataFrame(rows).groupby("file").median().T
    show(f"Median CPU seconds of {repeats}", table.assign(ratio=table["gate"] / table["empty"]), digits=3)


if __name__ == "__main__":
    main()
