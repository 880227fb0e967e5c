import pytest

from airflow_labelshift import Policy
from tests.support.fraud import SOURCE
from tests.support.gate_steps import Gate, run_gate


class Counting:
    """Passes calls to a real client, and gives searches short pages so that paging is needed."""

    def __init__(self, client, calls):
        self.client, self.calls = client, calls

    def __getattr__(self, name):
        member = getattr(self.client, name)
        if not callable(member):
            return member

        def call(*args, **kwargs):
            self.calls.append(name)
            if "max_results" in kwargs:
                kwargs["max_results"] = min(kwargs["max_results"], 20)
            return member(*args, **kwargs)

        return call


def repeat_run(gate, days):
    """Copy what history reads of a finished run to later days, since a real run takes a second."""
    client, run, record = gate.fraud.registry.client, gate.record, gate.document("record")
    for day in days:
        batch = Gate(gate.fraud, gate.target, day=day).batch
        tags = {**run.data.tags, "labelshift.key.run": batch.run_key, "labelshift.batch_id": batch.batch_id}
        del tags["labelshift.key.holdout"], tags["mlflow.runName"]
        run_id = client.create_run(run.info.experiment_id, tags=tags).info.run_id
        client.log_metric(run_id, "batch_timestamp", batch.time.timestamp())
        record["record"] |= {"batch_id": batch.batch_id, "batch_time": batch.batch_time}
        client.log_dict(run_id, record, "labelshift/record.json")
        client.set_terminated(run_id)


def calls_on(fraud, day):
    gate, calls = Gate(fraud, fraud.batch(SOURCE), day=day), []
    gate.wrap_client = lambda client: Counting(client, calls)
    remembered = [batch["batch_id"] for batch in gate.run().document("history")["batches"]]
    assert remembered == [f"day {past}" for past in range(day - Policy().horizon, day + 1)]
    return calls


@pytest.mark.slow
def test_a_year_of_history_costs_no_more_calls_than_the_horizon(fraud):
    first = run_gate(fraud, SOURCE, 1)
    repeat_run(first, range(2, 60))
    just_past_the_horizon = calls_on(fraud, 60)

    repeat_run(first, range(61, 366))

    assert calls_on(fraud, 366) == just_past_the_horizon
