"""Each day, test yesterday's unlabelled transactions and correct the fraud model if that will help."""

import os
from datetime import datetime, timedelta

from airflow.sdk import DAG, task
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "scheduled_retraining",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    # Batches should be assessed in order, and one correction built at a time.
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
    doc_md=__doc__,
) as dag:
    gate = LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud@champion",
        holdout=f"{DATA}/holdout.parquet",
        target=DATA + "/incoming/{{ ds }}/*.parquet",
        train=f"{DATA}/train.parquet",
        label="is_fraud",
        experiment="fraud-label-shift",
        promote=True,
    )

    @task
    def after_the_gate():
        print("The champion is up to date. Batch scoring could start here.")

    gate >> after_the_gate()
