"""Chargebacks trickle into PostgreSQL by payment id, and confirm a correction before it is promoted.

Unpause it, and it replays a week in which fraud has tripled. The first run makes a correction, which waits
as `champion-challenger`. A later run promotes it, once enough chargebacks have come to bear it out.
"""

from datetime import datetime, timedelta

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.sdk import DAG
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup, LateLabels, Sql

with DAG(
    "chargebacks",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2026, 1, 1),
    end_date=datetime(2026, 1, 7),
    catchup=True,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    # Stands in for the world: it adds the day's payments, and the chargebacks that were reported that day.
    a_day_passes = SQLExecuteQueryOperator(
        task_id="a_day_passes",
        conn_id="warehouse",
        sql="CALL simulate_until(%(day)s)",
        parameters={"day": "{{ ds }}"},
    )

    a_day_passes >> LabelShiftTaskGroup(
        group_id="payments",
        model_uri="models:/payments@champion",
        holdout=Sql("SELECT * FROM holdout", conn_id="warehouse"),
        target=Sql(
            "SELECT * FROM payments WHERE day = :day", conn_id="warehouse", parameters={"day": "{{ ds }}"}
        ),
        label="is_fraud",
        experiment="fraud-label-shift",
        correction="adjust",
        labels=LateLabels(
            # A chargeback that the merchant wins gets a second, later line with is_fraud = 0.
            Sql("SELECT payment_id, reported_at, is_fraud FROM chargebacks", conn_id="warehouse"),
            id="payment_id",
            rows=Sql("SELECT * FROM payments", conn_id="warehouse"),
            batch="day",
            known_at="reported_at",
            default_label=0,  # a good payment never gets a line
            settled_after=timedelta(days=7),
            sampling_probability="chance",  # 0 if blocked; 0.1 if it would have been, but was let through
        ),
        promote="confirmed",
    )
