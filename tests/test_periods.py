"""On every Airflow, each example's `ds` is the day that has just ended."""

import re
from datetime import timedelta
from pathlib import Path

import pendulum
import pytest
from airflow.timetables.base import TimeRestriction

from airflow_labelshift.compat import AIRFLOW_VERSION, DAG
from tests.support.dag_runs import as_scheduled
from tests.support.fraud import SHIFTED, SOURCE

pytestmark = pytest.mark.versions

ROOT = Path(__file__).parents[1]
FILES = [*sorted(ROOT.glob("dags/*.py")), ROOT / "airflow_labelshift" / "demo" / "dag.py"]
EXAMPLES = {file.name: file.read_text() for file in FILES} | {
    f"{page.name} {number}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
    if re.search(r"schedule=(?!None)", code) and "{{ ds }}" in code
}


def built(code):
    """The example's DAG, with the imports that the manual gives for Airflow 2."""
    if AIRFLOW_VERSION < (3, 0):
        code = re.sub(
            r"from airflow.sdk import DAG, ", "from airflow import DAG; from airflow.decorators import ", code
        )
        code = code.replace("from airflow.sdk import DAG", "from airflow import DAG")
    # The SMTP provider that came with Airflow 3.1.0 cannot be imported, and has no part in a schedule.
    code = re.sub(r"from airflow.providers.smtp.*", "", code)
    names = {"__file__": str(FILES[-1]), "SmtpNotifier": lambda **_: print}
    code = re.sub(r"(?m)^(with DAG\(.*\)):$", r"\1 as dag:", code)
    exec(compile(code, __file__, "exec"), names)  # Airflow 2 stores the file that a DAG came from.
    assert isinstance(names["dag"], DAG)
    return names["dag"]


def scheduled_run(dag):
    """The run that the scheduler would create on unpausing the DAG."""
    timetable = dag.timetable
    if AIRFLOW_VERSION >= (3, 2):
        from airflow.serialization.encoders import coerce_to_core_timetable

        timetable = coerce_to_core_timetable(timetable)
    limits = TimeRestriction(earliest=dag.start_date, latest=None, catchup=dag.catchup)
    return timetable.next_dagrun_info(last_automated_data_interval=None, restriction=limits)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_run_starts_when_the_day_that_it_reads_has_ended(name):
    if 'promote="approval"' in EXAMPLES[name] and AIRFLOW_VERSION < (3, 1):
        pytest.skip("approval needs Airflow 3.1")
    dag = built(EXAMPLES[name])
    run = scheduled_run(dag)
    now = dag.start_date + timedelta(days=1) if dag.catchup else pendulum.now("UTC")

    assert run.logical_date + timedelta(days=1) == run.run_after
    assert timedelta(0) <= now - run.run_after < timedelta(days=1)
    assert not re.search(r"target=.*ds_add", EXAMPLES[name])


def test_the_readmes_dag_corrects_yesterdays_shift(fraud, run_dag):
    dag = built(EXAMPLES["README.md 0"].replace("s3://ml/fraud", str(fraud.folder)))
    run = scheduled_run(dag)
    fraud.batch(SHIFTED, path=f"scored/day={run.run_after.date() - timedelta(days=1)}/part.parquet")

    result = run_dag(dag, day=(run.logical_date.date() - pendulum.date(2025, 12, 31)).days)

    assert result.state == "success"
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}


@pytest.mark.parametrize(
    "trigger",
    ["today", pytest.param("undated", marks=pytest.mark.skipif(AIRFLOW_VERSION < (3, 0), reason="new in 3"))],
)
def test_a_run_by_hand_does_not_keep_an_earlier_scheduled_day_from_correcting(fraud, run_dag, trigger):
    code = EXAMPLES["README.md 0"].replace("s3://ml/fraud", str(fraud.folder))
    dag = built(code.replace("{{ ds }}", "{{ dag_run.conf.part }}"))
    today = (pendulum.now("UTC").date() - pendulum.date(2025, 12, 31)).days
    for part, share in (("quiet", SOURCE), ("shifted", SHIFTED)):
        fraud.batch(share, path=f"scored/day={part}/part.parquet")
    by_hand = run_dag(dag, day=today + 1 / 86400 if trigger == "today" else None, run_conf={"part": "quiet"})

    with as_scheduled():  # The schedule is still catching up.
        scheduled = run_dag(dag, day=today - 20, run_conf={"part": "shifted"})

    assert (by_hand.xcom("done")["action"], scheduled.xcom("done")["action"]) == ("keep", "retrain")
    assert scheduled.xcom("done")["outcome"] == "challenger"
