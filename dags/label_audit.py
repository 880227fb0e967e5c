"""Thirty days on, when chargebacks have settled, check that day's estimate against its labels."""

import os
from datetime import datetime

from airflow.sdk import DAG, task

from airflow_labelshift.operators import LabelAuditOperator

DATA = os.environ.get("FRAUD_DATA", "s3://ml/fraud")

with DAG("label_audit", schedule="@daily", start_date=datetime(2026, 2, 1), catchup=False) as dag:
    audit = LabelAuditOperator(
        task_id="audit",
        experiment="fraud-label-shift",
        batch_id="{{ (logical_date - macros.timedelta(days=30)).isoformat() }}",
        labelled=DATA + "/labelled/{{ macros.ds_add(ds, -31) }}/*.parquet",
        follow_task_ids_if_not="train_afresh",
    )

    @task
    def train_afresh(result):
        print(f"Reweighting may not be enough for {result['model_name']}: {result['reason']}")

    train_afresh(audit.output)
