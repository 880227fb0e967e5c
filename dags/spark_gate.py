"""Score a day of a Spark table on the executors. Only summaries reach the Airflow worker."""

import os
from datetime import datetime, timedelta

from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup, SparkTable

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "spark_gate",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
    doc_md=__doc__,
) as dag:
    LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud-spark@champion",
        holdout=f"{DATA}/holdout.parquet",
        # The task is the driver. The cluster and the catalog come from spark-defaults.conf, or from config.
        target=SparkTable(
            "transactions",
            filters={"day": "{{ ds }}"},
            config={"spark.app.name": "fraud label shift {{ ds }}"},
        ),
        label="is_fraud",
        experiment="fraud-label-shift",
        correction="adjust",
    )
