"""The demo: each day, test a batch of flights for a new share of late arrivals, and correct the model."""

from datetime import UTC, datetime
from pathlib import Path

from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import LabelShiftTaskGroup, LateLabels
from airflow_labelshift.compat import DAG

DATA = Path(__file__).parents[2] / "data"

with DAG(
    "late_arrivals",
    schedule=CronDataIntervalTimetable("@daily", "UTC"),
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
) as dag:
    LabelShiftTaskGroup(
        group_id="gate",
        model_uri="models:/late-arrivals@champion",
        holdout=f"{DATA}/holdout.parquet",
        target=f"{DATA}/incoming/" + "{{ ds }}.parquet",
        train=f"{DATA}/train.parquet",
        label="arrival",
        labels=LateLabels(f"{DATA}/labelled", batch="day"),
        positive_class="late",
        experiment="late-arrivals-label-shift",
        promote=True,
    )
