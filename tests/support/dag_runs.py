"""Run DAG objects with `dag.test()` on a real Airflow database."""

import os
import runpy
import sqlite3
import subprocess
import sys
from argparse import Namespace
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

from airflow_labelshift.compat import AIRFLOW_VERSION, DAG

decorators = import_module("airflow.sdk" if AIRFLOW_VERSION >= (3, 0) else "airflow.decorators")
task, task_group = decorators.task, decorators.task_group

EXAMPLES = Path(__file__).parents[2] / "dags"

# `dag.test()` wants its DAG in a file of the DAGs folder. That file takes it from here.
current = {}


def prepare_airflow(cache):
    """Give this process a database. Migrating one is slow, so `cache` keeps a copy."""
    home = Path(os.environ["AIRFLOW_HOME"])
    folder = home / "dags"
    folder.mkdir(exist_ok=True)
    (folder / "under_test.py").write_text(
        "# The airflow DAG under test.\nfrom tests.support.dag_runs import current\n\ndag = current['dag']\n"
    )
    migrated = cache / f"{version('apache-airflow')}.db"
    if not migrated.exists():
        subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True, capture_output=True)
        partial = cache / uuid4().hex
        _copy_database(home / "airflow.db", partial)
        partial.replace(migrated)
    _copy_database(migrated, home / "airflow.db")


def _copy_database(source, target):
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)


def new_dag(**arguments):
    return DAG(f"dag_{uuid4().hex[:8]}", schedule=None, start_date=date_of(0), **arguments)


def example_dag(name):
    """Load a file of `dags/`."""
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["dag"]


def date_of(day):
    """Day 1 is 1 January 2026."""
    return datetime(2025, 12, 31, tzinfo=UTC) + timedelta(days=day)


@dataclass
class DagResult:
    dag_id: str
    run_id: str
    state: str
    instances: dict
    """By task id without its group, or by (id, map index) where the task is mapped."""

    @property
    def states(self):
        return {key: str(getattr(ti.state, "value", ti.state)) for key, ti in self.instances.items()}

    def succeeded(self):
        return {key for key, state in self.states.items() if state == "success"}

    def xcom(self, task, key="return_value"):
        ti = self.instances[task]
        index = None if ti.map_index < 0 else ti.map_index
        return ti.xcom_pull(task_ids=ti.task_id, key=key, map_indexes=index)

    def asset_events(self):
        """The run's events, as {asset URI: extra}."""
        from airflow.utils.session import create_session

        if AIRFLOW_VERSION >= (3, 0):
            from airflow.models.asset import AssetEvent
        else:
            from airflow.models.dataset import DatasetEvent as AssetEvent
        with create_session() as session:
            events = session.query(AssetEvent).filter_by(source_dag_id=self.dag_id, source_run_id=self.run_id)
            return {event.uri: event.extra for event in events}


@contextmanager
def as_scheduled():
    """Give new DAG runs the scheduler's type, since `dag.test()` makes only manual ones."""
    from airflow.models import DagRun
    from sqlalchemy import event

    def retype(_mapper, _connection, run):
        run.run_type = "scheduled"

    event.listen(DagRun, "before_insert", retype)
    try:
        yield
    finally:
        event.remove(DagRun, "before_insert", retype)


def run_dag(dag, day=1, **arguments):
    current["dag"] = dag
    # `dag.test()` expects a processor to have stored the DAG (Airflow 3.0, 3.1) or its asset aliases (2).
    if AIRFLOW_VERSION in ((3, 0), (3, 1)):
        import_module("airflow.cli.commands.dag_command").dag_reserialize(
            Namespace(bundle_name=None, verbose=False)
        )
    elif AIRFLOW_VERSION < (3, 0):
        dag.sync_to_db()
    arguments["logical_date" if AIRFLOW_VERSION >= (3, 0) else "execution_date"] = (
        None if day is None else date_of(day)
    )
    run = dag.test(**arguments)
    instances = {}
    for ti in run.get_task_instances():
        name = ti.task_id.rpartition(".")[2]
        instances[name if ti.map_index < 0 else (name, ti.map_index)] = ti
    return DagResult(dag.dag_id, run.run_id, str(getattr(run.state, "value", run.state)), instances)
