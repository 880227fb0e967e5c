"""Thirty days on, when chargebacks have settled, check that day's estimate against its labels.

It audits the gate in scheduled_retraining.py, whose later runs learn from these labels. A gate with
`labels=`, as in late_labels.py, audits its own batches.
"""

import os
from datetime import datetime

from airflow.sdk import DAG, task
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift.operators import LabelAuditOperator

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "label_audit",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 31),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    audit = LabelAuditOperator(
        task_id="audit",
        experiment="fraud-label-shift",
        batch_id="{{ macros.ds_add(ds, -30) }}",
        labelled=DATA + "/labelled/{{ macros.ds_add(ds, -30) }}/*.parquet",
        follow_task_ids_if_not="train_afresh",
        follow_task_ids_if_inconclusive="label_more",
    )

    @task
    def train_afresh(result):
        print(f"Reweighting may not be enough for {result['model_name']}: {result['reason']}")

    @task
    def label_more(result):
        print(f"These labels cannot settle batch {result['batch_id']}: {result['reason']}")

    train_afresh(audit.output)
    label_more(audit.output)
