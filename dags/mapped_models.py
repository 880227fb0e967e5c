"""One gate mapped over several models. Only those that shifted are corrected."""

import os
from datetime import datetime

from airflow.sdk import DAG, task_group
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")
REGIONS = ["north", "south"]

with DAG(
    "mapped_models",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:

    @task_group
    def region(model_uri, holdout, target):
        LabelShiftTaskGroup(
            group_id="gate",
            model_uri=model_uri,
            holdout=holdout,
            target=target,
            label="is_fraud",
            experiment="fraud-label-shift",
            correction="adjust",
            promote=True,
        )

    # The gate renders templates in these mapped values, so a backfill reads each day's rows.
    region.expand_kwargs(
        [
            {
                "model_uri": f"models:/fraud-{name}@champion",
                "holdout": f"{DATA}/{name}/holdout.parquet",
                "target": f"{DATA}/{name}/incoming/" + "{{ ds }}/*.parquet",
            }
            for name in REGIONS
        ]
    )
