"""What a DAG file and a notebook each pay for. Each check needs a fresh interpreter."""

import subprocess
import sys

import pytest

DAG_FILE = """
import sys
from airflow import DAG
from airflow.models import BaseOperator
before = set(sys.modules)

from airflow_labelshift import Files, LabelShiftTaskGroup, LoggedPredictions, Policy, Sql
from airflow_labelshift.hooks import MlflowHook
from airflow_labelshift.operators import LabelAuditOperator

def never_called():
    raise SystemExit("A data callable ran while the DAG was built.")

with DAG("gate", schedule=None):
    LabelShiftTaskGroup(
        model_uri="models:/fraud@champion",
        holdout=Sql("select 1", conn_id="absent"),
        target=LoggedPredictions(never_called, scores="score"),
        train=Files("absent.parquet"),
        label="y",
        experiment="fraud",
        mlflow_conn_id="absent",
        policy=Policy(alpha=0.01),
        shards=2,
    )
    LabelAuditOperator(task_id="audit", labelled=never_called, experiment="fraud", batch_id="{{ ds }}")
print("loaded:", *{name.partition(".")[0] for name in set(sys.modules) - before})
"""
NOTEBOOK = """
import sys
from airflow_labelshift import Monitor, Policy, detect_shift, estimate_shift, fit_weighted

labels = [0, 1] * 50
Monitor(labels, labels).check(labels)
print("loaded:", *{name.partition(".")[0] for name in sys.modules})
"""


def packages_loaded_by(script):
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    loaded = set(output.partition("loaded:")[2].split())
    assert "airflow_labelshift" in loaded
    return loaded


@pytest.mark.versions
def test_a_dag_file_needs_no_server_or_data_and_imports_no_ml_library():
    heavy = {"numpy", "pandas", "scipy", "sklearn", "mlflow", "pyarrow", "matplotlib"}

    assert packages_loaded_by(DAG_FILE) & heavy == set()


def test_the_array_interface_imports_neither_airflow_nor_mlflow():
    assert packages_loaded_by(NOTEBOOK) & {"airflow", "mlflow"} == set()


def test_the_tasks_that_fit_nothing_import_no_optimiser_or_scikit_learn():
    code = "import sys, airflow_labelshift.steps.fetch, airflow_labelshift.steps.measure; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"scipy.optimize", "sklearn"}.isdisjoint(loaded)
