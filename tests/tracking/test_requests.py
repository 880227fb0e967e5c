"""What a run asks of a real MLflow server, counted on the wire."""

import dataclasses
import re
from collections import Counter

import pytest
from msgspec.structs import replace

from airflow_labelshift import Policy
from airflow_labelshift.gate.events import Assessed
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import SOURCE
from tests.support.gate_steps import Gate, run_gate
from tests.support.shell import labelshift

POLICY = Policy(horizon=365)


def counted(proxy):
    """By kind. MLflow's client also asks what the server supports, whenever its own cache has expired."""
    paths = ((request.method, request.path.partition("?")[0]) for request in proxy.seen)
    return Counter(
        (method, re.sub("[0-9a-f]{32}", "", path)) for method, path in paths if "server-info" not in path
    )


def repeat_run(gate, days):
    """Copy a finished run's event to later days, since a real run takes seconds."""
    with connect(gate.endpoint) as session:
        events = MlflowStore(session, gate.pinned).read(OpenRun.of(session, gate.pinned).viewpoint(POLICY))
        event = next(event for event in events if isinstance(event, Assessed))
        for day in days:
            batch = Gate(gate.fraud, gate.target, day=day).batch
            run_id = session.client.create_run(
                gate.pinned.experiment_id, tags={"labelshift.batch_id": batch.batch_id}
            ).info.run_id
            record = dataclasses.replace(event.record, batch_id=batch.batch_id, batch_time=batch.time)
            store = MlflowStore(session, dataclasses.replace(gate.pinned, run_id=run_id))
            store.append([replace(event, record=record, place=(batch.time.timestamp(), 0))])


@pytest.mark.slow
def test_a_run_with_365_remembered_batches_makes_no_more_requests_than_one_with_5(served_fraud, proxy):
    def requests_on(day, share=SOURCE):
        proxy.seen.clear()
        options = {"day": day, "policy": POLICY, "adjust": True, "endpoint": Endpoint(tracking_uri=proxy.url)}
        gate = Gate(served_fraud, served_fraud.batch(share), **options).run()
        assert len(gate.document("history")["batches"]) == min(day, 366)
        return gate, counted(proxy)

    first, _ = requests_on(1)
    repeat_run(first, range(2, 6))
    _, with_5 = requests_on(6)
    repeat_run(first, range(7, 366))

    _, with_365 = requests_on(366)

    print(f"{with_5.total()} requests with 5 batches, and {with_365.total()} with 365.")
    assert with_365 - with_5 == Counter()


@pytest.mark.slow
def test_status_makes_no_more_requests_after_many_runs_than_after_few(served_fraud, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)

    def requests_after(days):
        for day in days:
            run_gate(served_fraud, SOURCE, day, gate_id=served_fraud.name)
        proxy.seen.clear()
        (gate,) = labelshift(f"status {served_fraud.name} --experiment {served_fraud.name} --json").json[
            "gates"
        ]
        assert len(gate["history"]) == days[-1]
        assert not any(request.writes for request in proxy.seen)
        return counted(proxy)

    assert requests_after([1]) == requests_after(range(2, 7))
