"""Reviewers label a random sample of each day's transactions. Check the day's estimate against it.

The gate's later runs learn from these labels. The audit can also run days later, in a DAG of its own. A gate
with `labels=`, as in late_labels.py, audits its own batches.
"""

import os
from datetime import datetime

from airflow.sdk import DAG, task
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup
from airflow_labelshift.operators import LabelAuditOperator

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG(
    "label_audit",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    gate = LabelShiftTaskGroup(
        group_id="fraud",
        model_uri="models:/fraud-audited@champion",
        holdout=f"{DATA}/holdout.parquet",
        target=DATA + "/incoming/{{ ds }}/*.parquet",
        label="is_fraud",
        experiment="fraud-label-shift",
        correction="adjust",
        promote=True,
    )
    audit = LabelAuditOperator(
        task_id="audit",
        experiment="fraud-label-shift",
        gate_id="label_audit.fraud.fraud-audited",
        batch_id="{{ logical_date.isoformat() }}",
        labelled=DATA + "/reviewed/{{ ds }}.parquet",
        follow_task_ids_if_not="train_afresh",
        follow_task_ids_if_inconclusive="label_more",
    )

    @task
    def train_afresh(result):
        print(f"Reweighting may not be enough for {result['model_name']}: {result['reason']}")

    @task
    def label_more(result):
        print(f"These labels cannot settle batch {result['batch_id']}: {result['reason']}")

    gate >> audit
    train_afresh(audit.output)
    label_more(audit.output)
