"""A correction waits until a person approves it in Airflow. The page "Label shift" links to the request."""

import os
from datetime import datetime, timedelta

from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "approval",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud-approved@champion",
        holdout=f"{DATA}/holdout.parquet",
        target=DATA + "/incoming/{{ ds }}/*.parquet",
        label="is_fraud",
        experiment="fraud-label-shift",
        correction="adjust",
        # Anyone who may answer Airflow's requests can approve. `approvers=` narrows that.
        promote="approval",
        # The run ends before the next one is due. The winner then stays the challenger.
        approval_timeout=timedelta(hours=20),
    )
