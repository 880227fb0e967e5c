"""Give the example DAGs their data and registered models, and the gate its MLflow user.

It runs at every start, and adds only what is missing. The flights are the demo's; the fraud data is
simulated. Each batch from yesterday's on has shifted, except in the region `south`. Earlier days have labels,
and every day has a reviewed sample.
"""

import os
import sys
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import warehouse
from mlflow import MlflowClient, MlflowException
from mlflow.models import infer_signature
from mlflow.server.auth.client import AuthServiceClient
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression

from airflow_labelshift.demo import flights

TRAINING = "training"
EXPERIMENTS = ("late-arrivals-label-shift", "fraud-label-shift")
# An alias has one gate that may move it, so each example has a model of its own.
USES = ("north", "south", "approved", "audited", "late-labels", "own-training", "sharded")
FRAUD_MODELS = ("fraud", *(f"fraud-{use}" for use in USES))
REVIEWED_ROWS = 1000
USUAL_FRAUD, SHIFTED_FRAUD = 0.1, 0.4


def main(data: Path, user: str) -> None:
    train, holdout, pool = flights.split_flights()
    write_flights(data, train, holdout, pool)
    write_fraud(data / "fraud")

    register("late-arrivals", flights.train_model(train), flights.features(train))
    register_fraud(data / "fraud")
    model, features = warehouse.train_model()
    register("payments", model, features)
    warehouse.fill_warehouse(os.environ["WAREHOUSE_URL"], model)
    admit(user, os.environ["MLFLOW_GATE_PASSWORD"])


def write_flights(folder: Path, train: pd.DataFrame, holdout: pd.DataFrame, pool: pd.DataFrame) -> None:
    write(folder / "train.parquet", train)
    write(folder / "holdout.parquet", holdout)
    quiet, shifted = flights.BATCHES[:2]
    for day, has_shifted in days().items():
        rows = flights.draw(shifted if has_shifted else quiet, pool, np.random.default_rng(day.toordinal()))
        write(folder / "incoming" / f"{day}.parquet", flights.features(rows))


def write_fraud(folder: Path) -> None:
    write(folder / "train.parquet", simulate_fraud(USUAL_FRAUD, seed=0))
    for part in ("", "north", "south"):
        write(folder / part / "holdout.parquet", simulate_fraud(USUAL_FRAUD, seed=1))
    for day, has_shifted in days().items():
        for part in ("", "north", "south"):
            share = SHIFTED_FRAUD if has_shifted and part != "south" else USUAL_FRAUD
            rows = simulate_fraud(share, seed=2 if part else day.toordinal())
            write(folder / part / "incoming" / str(day) / "0.parquet", rows.drop(columns="is_fraud"))
            if not part:
                write(folder / "truth" / f"{day}.parquet", rows)
        # From the file, since an earlier start may have written this day as a shifted one.
        truth = pd.read_parquet(folder / "truth" / f"{day}.parquet")
        write(folder / "reviewed" / f"{day}.parquet", truth[:REVIEWED_ROWS])
        if not has_shifted:
            write(folder / "labelled" / f"{day}.parquet", truth.assign(day=day))


def register_fraud(folder: Path) -> None:
    transactions = pd.read_parquet(folder / "train.parquet")
    labels = transactions.pop("is_fraud")
    for name in FRAUD_MODELS:
        register(name, LogisticRegression().fit(transactions, labels), transactions)


def simulate_fraud(share: float, *, seed: int, rows: int = 5000) -> pd.DataFrame:
    return warehouse.draw(share, rows, np.random.default_rng(seed))


def days() -> dict[date, bool]:
    """Return the past week and the coming month, and whether each day's mix has shifted."""
    today = datetime.now(UTC).date()
    return {today + timedelta(days=offset): offset >= -1 for offset in range(-7, 31)}


def write(file: Path, rows: pd.DataFrame) -> None:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(file, index=False)


def register(name: str, model: BaseEstimator, features: pd.DataFrame) -> None:
    client = MlflowClient()
    if any("champion" in found.aliases for found in client.search_registered_models(f"name = '{name}'")):
        return
    with mlflow.start_run(experiment_id=mlflow.set_experiment(TRAINING).experiment_id, run_name=name):
        logged = mlflow.sklearn.log_model(
            model,
            name=name,
            registered_model_name=name,
            signature=infer_signature(features, model.predict(features[:5])),
            serialization_format="cloudpickle",
            # Inferring the requirements takes half a minute for each model.
            pip_requirements=mlflow.sklearn.get_default_pip_requirements(include_cloudpickle=True),
        )
    client.set_registered_model_alias(name, "champion", str(logged.registered_model_version))


def admit(user: str, password: str) -> None:
    """Give the gate's user the permissions that docs/deployment.md lists, and no others."""
    auth = AuthServiceClient(mlflow.get_tracking_uri())
    grants = [("experiment", mlflow.set_experiment(TRAINING).experiment_id, "READ")]
    grants += [("experiment", mlflow.set_experiment(name).experiment_id, "MANAGE") for name in EXPERIMENTS]
    grants += [("registered_model", name, "MANAGE") for name in ("late-arrivals", "payments", *FRAUD_MODELS)]
    unless_it_exists(auth.create_user, user, password)
    for grant in grants:
        unless_it_exists(auth.grant_user_permission, user, *grant)


def unless_it_exists(create: Callable[..., object], *arguments: str) -> None:
    try:
        create(*arguments)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
