"""The gate's steps on a real MLflow without Airflow, for stories of many runs. A DAG run takes seconds."""

from dataclasses import replace
from datetime import date, timedelta

from airflow_labelshift import Policy
from airflow_labelshift.data import open_files
from airflow_labelshift.hooks.sources import open_labels
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.assess import assess_batch
from airflow_labelshift.steps.audit import audit_batch, find_batch
from airflow_labelshift.steps.candidates import Refit
from airflow_labelshift.steps.correct import correct_model
from airflow_labelshift.steps.fetch import Caller, fetch_model
from airflow_labelshift.steps.measure import measure_model
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.promote import challenge, promote_model
from airflow_labelshift.tracking.batch_run import Batch
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.runs import running
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import LABEL

TASKS = ("fetch_model", "confusion_matrix", "test_shift", "retrain", "promote")


class Gate:
    """One batch. `result` gathers what the tasks return, as XCom would."""

    def __init__(self, fraud, target, *, day=1, promote=True, policy=None, gate_id="gate", **options):
        self.fraud, self.promote, self.policy = fraud, promote, policy or Policy()
        self.target = open_files(target) if isinstance(target, str) else target
        self.batch = Batch(
            gate_id=gate_id,
            batch_id=options.pop("batch_id", f"day {day}"),
            batch_time=f"{_date(day)}T00:00:00+00:00",
            model_uri=options.pop("model_uri", f"models:/{fraud.name}@champion"),
        )
        self.endpoint = options.pop("endpoint", Endpoint(tracking_uri=fraud.registry.uri))
        self.holdout = open_files(options.pop("holdout", fraud.holdout))
        self.adjust = options.pop("adjust", False)
        self.train_fn = options.pop("train_fn", None)
        self.labels, self.renew = options.pop("labels", None), options.pop("renew", False)
        self.is_scheduled = options.pop("is_scheduled", False)
        self.measurement = Measurement(**{"label": LABEL, **options})
        self.pinned, self.result = None, {}
        self.wrap_client = lambda client: client

    def run(self, *, start=TASKS[0], until=TASKS[-1]):
        for task in TASKS[TASKS.index(start) : TASKS.index(until) + 1]:
            if task in ("retrain", "promote") and self.result["action"] != "retrain":
                break
            self.run_task(task)
        return self

    def run_task(self, task):
        with connect(self.endpoint) as opened:
            session = replace(opened, client=self.wrap_client(opened.client))
            if task == "fetch_model":
                caller = Caller(dag_id="dag", dag_run_id="run", task_id=task, is_scheduled=self.is_scheduled)
                self.pinned = fetch_model(
                    session, self.batch, experiment=self.fraud.registry.experiment, caller=caller
                )
                self.result = {}
                return
            with running(session, self.pinned.run_id, task_id=task):
                self.result |= getattr(self, f"_{task}")(OpenRun.of(session, self.pinned))

    @property
    def answer(self):
        return self.result["verdict"], self.result["action"]

    @property
    def record(self):
        return self.fraud.registry.client.get_run(self.pinned.run_id)

    def events(self, kind):
        """The base's events of one kind, as this run's gate reads them."""
        with connect(self.endpoint) as session:
            return [event for event in MlflowStore(session, self.pinned).read() if isinstance(event, kind)]

    def report(self):
        return " ".join(self.fraud.registry.file(self.record, "report.html").read_text().split())

    def audit(self, labelled):
        with connect(self.endpoint) as session:
            run = find_batch(
                session, experiment=self.fraud.registry.experiment, batch_id=self.batch.batch_id, gate_id=None
            )
            return audit_batch(run, labelled=open_files(labelled), label=None, alpha=0.01)

    def document(self, name):
        return self.fraud.registry.document(self.record, name)

    def _confusion_matrix(self, run):
        train = None if self.adjust else open_files(self.fraud.train)
        measure_model(run, holdout=self.holdout, measurement=self.measurement, train=train)
        return {}

    def _test_shift(self, run):
        return assess_batch(
            run,
            target=self.target,
            policy=self.policy,
            labels=open_labels(self.labels),
            renew=self.renew,
        ).values

    def _retrain(self, run):
        refit = None if self.adjust else Refit(train=open_files(self.fraud.train), train_fn=self.train_fn)
        correct_model(run, holdout=self.holdout, refit=refit, labels=open_labels(self.labels))
        return {}

    def _promote(self, run):
        challenge(run, holdout=self.holdout, labels=open_labels(self.labels))
        return promote_model(run, promote=self.promote).values


def run_gate(fraud, share, day, *, broken=False, **options):
    """Take a new batch with this share of fraud through the whole gate."""
    return Gate(fraud, fraud.batch(share, broken=broken), day=day, **options).run()


def _date(day):
    return date(2025, 12, 31) + timedelta(days=day)
