"""The demo's own process: Airflow reads its settings on import, and logs more than a person wants to see.

It runs in the demo's folder, and writes a line of JSON for each step to the descriptor that it is given.
"""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import mlflow
import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts, load_dict
from mlflow.models import infer_signature
from sklearn.metrics import log_loss

from airflow_labelshift.demo import BatchResult
from airflow_labelshift.demo.flights import (
    BATCHES,
    LABEL,
    LATE,
    Batch,
    draw,
    features,
    split_flights,
    train_model,
)
from airflow_labelshift.tracking.batch_run import Tag

_MODEL, _ALIAS, _EXPERIMENT = "late-arrivals", "champion", "late-arrivals-label-shift"


def run(folder: Path, events: TextIO) -> None:
    def tell(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    tell(step="Setting up Airflow and MLflow, and training the model")
    with subprocess.Popen([sys.executable, "-P", "-m", "airflow", "db", "migrate"]) as migration:
        train, holdout, pool = split_flights()
        train.to_parquet(folder / "data" / "train.parquet", index=False)
        holdout.to_parquet(folder / "data" / "holdout.parquet", index=False)
        _register(folder, train)
    if migration.returncode:
        raise RuntimeError("Airflow could not create its database.")
    for name in ("incoming", "labelled"):
        (folder / "data" / name).mkdir()
    (folder / "airflow" / "dags").mkdir(exist_ok=True)
    file = shutil.copy(Path(__file__).with_name("dag.py"), folder / "airflow" / "dags" / "late_arrivals.py")
    # Older releases of `dag.test()` expect the DAG and its assets to be stored already.
    subprocess.run([sys.executable, "-P", "-m", "airflow", "dags", "reserialize"], check=True)
    dag, rng = runpy.run_path(str(file))["dag"], np.random.default_rng(0)
    rows = {day: draw(batch, pool, rng) for day, batch in enumerate(BATCHES, 1)}
    for day, batch in enumerate(BATCHES, 1):
        if batch.brings_labels:
            _deliver_labels(folder, day - 1, rows[day - 1])
        tell(step=f"Running the DAG on batch {day} of {len(BATCHES)}")
        tell(result=asdict(_run_day(folder, dag, day, batch, rows[day])))
    _copy_reports(folder)


def _copy_reports(folder: Path) -> None:
    """Copy them last, since later batches and labels rewrite a report."""
    found = mlflow.search_runs(experiment_names=[_EXPERIMENT], order_by=["start_time"], output_format="list")
    gated = (run for run in found if Tag.GATE_ID in run.data.tags)
    for day, (batch, run) in enumerate(zip(BATCHES, gated, strict=True), 1):
        report = folder / "reports" / f"{day}-{batch.name.replace(' ', '-')}.html"
        shutil.copy(download_artifacts(f"{run.info.artifact_uri}/labelshift/report.html"), report)


def _register(folder: Path, train: pd.DataFrame) -> None:
    model, sample = train_model(train), features(train)
    artifacts = folder / "mlflow" / "artifacts"
    with mlflow.start_run(
        experiment_id=mlflow.create_experiment(_EXPERIMENT, str(artifacts)), run_name="train"
    ):
        logged = mlflow.sklearn.log_model(
            model,
            name="model",
            registered_model_name=_MODEL,
            signature=infer_signature(sample, model.predict(sample[:5])),
            serialization_format="cloudpickle",
            # Inferring the requirements would take longer than the rest of the demo.
            pip_requirements=mlflow.sklearn.get_default_pip_requirements(include_cloudpickle=True),
        )
    MlflowClient().set_registered_model_alias(_MODEL, _ALIAS, str(logged.registered_model_version))


def _date_of(day: int) -> datetime:
    return datetime(2024, 1, day, tzinfo=UTC)


def _deliver_labels(folder: Path, day: int, rows: pd.DataFrame) -> None:
    date = _date_of(day).date()
    rows.assign(day=date).to_parquet(folder / "data" / "labelled" / f"{date}.parquet", index=False)


def _run_day(folder: Path, dag: Any, day: int, batch: Batch, rows: pd.DataFrame) -> BatchResult:
    from airflow_labelshift.compat import AIRFLOW_VERSION

    date = _date_of(day)
    features(rows).to_parquet(folder / "data" / "incoming" / f"{date:%Y-%m-%d}.parquet", index=False)
    before = _champion()
    dag_run = dag.test(**{"logical_date" if AIRFLOW_VERSION >= (3, 0) else "execution_date": date})
    if dag_run.state != "success":
        raise RuntimeError(f"The DAG run for batch {day} ended as {dag_run.state}.")
    succeeded = {task.task_id for task in dag_run.get_task_instances() if task.state == "success"}
    [branch] = [arm for arm in ("retrain", "investigate", "keep") if f"gate.{arm}" in succeeded]
    [newest] = mlflow.search_runs(experiment_names=[_EXPERIMENT], max_results=1, output_format="list")
    files, after = f"{newest.info.artifact_uri}/labelshift", _champion()
    verdict, weights = load_dict(f"{files}/verdict.json"), load_dict(f"{files}/weights.json")
    late = weights["classes"].index(LATE)
    return BatchResult(
        name=batch.name,
        story=batch.story,
        true_share=float((rows[LABEL] == LATE).mean()),
        estimated_share=weights["prevalence"][late],
        best_share=(weights.get("best_prevalence") or weights["prevalence"])[late],
        pvalue=verdict["figures"]["pvalue"],
        sigma_min=verdict["figures"]["sigma_min"],
        verdict=verdict["verdict"],
        reason=verdict["reason"],
        branch=branch,
        version_before=before,
        version_after=after,
        loss_before=_true_loss(before, rows),
        loss_after=_true_loss(after, rows),
    )


def _champion() -> str:
    return str(MlflowClient().get_model_version_by_alias(_MODEL, _ALIAS).version)


def _true_loss(version: str, rows: pd.DataFrame) -> float:
    return float(log_loss(rows[LABEL], _load(version).predict_proba(features(rows))))


@cache
def _load(version: str) -> Any:
    return mlflow.sklearn.load_model(f"models:/{_MODEL}/{version}")


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as channel:
        run(Path.cwd(), channel)
