"""The gate's steps on a real MLflow without Airflow, for stories of many runs. A DAG run takes seconds."""

from dataclasses import replace
from datetime import date, timedelta

from airflow_labelshift import Policy
from airflow_labelshift.data import open_files
from airflow_labelshift.steps.assess import assess_batch
from airflow_labelshift.steps.challenge import challenge
from airflow_labelshift.steps.correct import adjust_model, retrain_model
from airflow_labelshift.steps.fetch import fetch_model
from airflow_labelshift.steps.measure import Measuring, measure_model
from airflow_labelshift.steps.promote import promote_model
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.gate_run import Batch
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
        self.measuring = Measuring(**{"label": LABEL, **options})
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
                names = {"experiment": self.fraud.registry.experiment, "dag_id": "dag", "dag_run_id": "run"}
                self.pinned = fetch_model(session, self.batch, task_id=task, **names)
                self.result = {}
                return
            with running(session, self.pinned.run_id, task_id=task):
                self.result |= getattr(self, f"_{task}")(session)

    @property
    def answer(self):
        return self.result["verdict"], self.result["action"]

    @property
    def record(self):
        return self.fraud.registry.client.get_run(self.pinned.run_id)

    def document(self, name):
        return self.fraud.registry.document(self.record, name)

    def _confusion_matrix(self, session):
        return measure_model(session, self.pinned, holdout=self.holdout, measuring=self.measuring)

    def _test_shift(self, session):
        return assess_batch(session, self.pinned, target=self.target, policy=self.policy)

    def _retrain(self, session):
        if self.adjust:
            adjust_model(session, self.pinned, holdout=self.holdout)
        else:
            train = open_files(self.fraud.train)
            retrain_model(session, self.pinned, train=train, holdout=self.holdout, train_fn=self.train_fn)
        return {}

    def _promote(self, session):
        challenge(session, self.pinned, holdout=self.holdout)
        progress = promote_model(session, self.pinned, promote=self.promote)
        return {"outcome": progress.outcome, "new_version": progress.version, "reason": progress.reason}


def run_gate(fraud, share, day, *, broken=False, **options):
    """Take a new batch with this share of fraud through the whole gate."""
    return Gate(fraud, fraud.batch(share, broken=broken), day=day, **options).run()


def _date(day):
    return date(2025, 12, 31) + timedelta(days=day)
