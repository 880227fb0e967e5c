"""Each day, test yesterday's transactions, and learn from the labels that have come since."""

import os
from datetime import datetime, timedelta

from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup, LateLabels

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "late_labels",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
    doc_md=__doc__,
) as dag:
    LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud-late-labels@champion",
        holdout=f"{DATA}/holdout.parquet",
        target=DATA + "/incoming/{{ ds }}/*.parquet",
        train=f"{DATA}/train.parquet",
        label="is_fraud",
        experiment="fraud-label-shift",
        # Rows with their features, the `day` that names their batch, and `is_fraud` once it is known. For
        # outcomes in a table of their own, see chargebacks.py.
        labels=LateLabels(f"{DATA}/labelled/", batch="day", settled_after=timedelta(days=30)),
        # A correction waits as the challenger until labels bear it out.
        promote="confirmed",
        # Also refit on `train` and the labelled rows, for changes that no class weight can mend.
        renew=True,
    )
