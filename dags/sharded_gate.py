"""Score a large daily batch in parallel tasks, on any executor, and test their merged summaries."""

import os
from datetime import datetime, timedelta

from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "sharded_gate",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
    doc_md=__doc__,
) as dag:
    LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud-sharded@champion",
        holdout=f"{DATA}/holdout.parquet",
        # Each shard takes a share of the files or, where there are few, of their row groups.
        target=DATA + "/incoming/{{ ds }}/",
        shards=4,
        label="is_fraud",
        experiment="fraud-label-shift",
        # A refit would hold the training set in memory; adjusting the probabilities reads none of it.
        correction="adjust",
        task_kwargs={"score_shard": {"execution_timeout": timedelta(hours=1)}},
    )
