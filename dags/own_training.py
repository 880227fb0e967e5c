"""A gate built from single operators, which routes to your own training task and promotes its model."""

import os
from datetime import datetime

from airflow.sdk import DAG, task
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift.hooks import MlflowHook
from airflow_labelshift.operators import (
    ConfusionMatrixOperator,
    FetchModelOperator,
    InvestigateOperator,
    PromoteModelOperator,
    ShiftBranchOperator,
    ShiftTestOperator,
    record_failure,
)

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")
HOLDOUT = f"{DATA}/holdout.parquet"

with DAG(
    "own_training",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    fetch = FetchModelOperator(
        task_id="fetch_model", model_uri="models:/fraud-own-training@champion", experiment="fraud-label-shift"
    )
    measure = ConfusionMatrixOperator(
        task_id="confusion_matrix", gate=fetch, holdout=HOLDOUT, label="is_fraud"
    )
    test = ShiftTestOperator(task_id="test_shift", gate=measure, target=DATA + "/incoming/{{ ds }}/*.parquet")
    branch = ShiftBranchOperator(
        task_id="branch",
        gate=test,
        follow_task_ids_if_retrain="train",
        follow_task_ids_if_investigate="investigate",
    )

    @task(on_failure_callback=record_failure(branch))
    def train(gate):
        import mlflow
        import pandas as pd
        from sklearn.linear_model import LogisticRegression

        features = pd.read_parquet(f"{DATA}/train.parquet")
        labels = features.pop("is_fraud")
        weights = dict(zip(gate["classes"], gate["weights"], strict=True))
        model = LogisticRegression().fit(features, labels, sample_weight=labels.map(weights))
        # Log the model but do not register it: the gate does that if it wins.
        with (
            MlflowHook().get_conn(),
            mlflow.start_run(experiment_id=gate["experiment_id"], run_name="training"),
        ):
            logged = mlflow.sklearn.log_model(
                model,
                name="fraud",
                signature=mlflow.models.infer_signature(features, labels.to_numpy()),
                pip_requirements=mlflow.sklearn.get_default_pip_requirements(),
            )
        return logged.model_uri

    PromoteModelOperator(
        task_id="promote", gate=branch, candidate=train(branch.output), holdout=HOLDOUT, promote=True
    )
    InvestigateOperator(task_id="investigate", gate=branch)
