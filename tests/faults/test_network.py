"""A real MLflow server behind a connection that fails."""

from contextlib import suppress
from itertools import count

import pytest

from airflow_labelshift import LabelShiftError
from airflow_labelshift.errors import TrackingUnavailableError
from airflow_labelshift.tracking.endpoint import Endpoint
from tests.support.fraud import SHIFTED
from tests.support.gate_steps import TASKS, Gate
from tests.support.invariants import assert_alias_is_whole, assert_promoted_once

pytestmark = pytest.mark.slow


@pytest.fixture
def gate(served_fraud, proxy):
    return Gate(served_fraud, served_fraud.batch(SHIFTED), endpoint=Endpoint(tracking_uri=proxy.url))


def test_a_server_that_is_down_fails_each_task_in_a_way_that_is_retried(gate, proxy):
    for task in TASKS:
        proxy.drops = lambda request: True
        with pytest.raises(TrackingUnavailableError, match=f"{proxy.url} could not be reached") as failure:
            gate.run_task(task)
        assert not isinstance(failure.value, LabelShiftError)

        proxy.drops = lambda request: False
        gate.run_task(task)

    assert_promoted_once(gate.fraud)


@pytest.mark.parametrize("counted", ["writes", "requests"])
def test_a_server_that_goes_down_a_little_later_in_every_try(gate, proxy, counted):
    tries = 0
    for task in TASKS:
        for allowed in count(1, 1 if counted == "writes" else 3):
            tries += 1
            proxy.seen.clear()
            proxy.drops = lambda _, allowed=allowed: (
                allowed < sum(request.writes or counted == "requests" for request in proxy.seen)
            )
            with suppress(TrackingUnavailableError):
                gate.run_task(task)
                break
        assert_alias_is_whole(gate.fraud)

    assert tries > 30
    assert_promoted_once(gate.fraud)


@pytest.mark.versions
def test_the_first_reply_to_every_kind_of_write_is_lost_after_the_write_took_effect(gate, proxy):
    lost = set()

    def loses(request):
        kind = task, request.method, request.path.rpartition("/")[2] if "m-" not in request.path else "model"
        is_first = request.writes and kind not in lost
        lost.update([kind] if is_first else [])
        return is_first

    proxy.loses = loses
    for task in TASKS:
        for _ in range(20):
            with suppress(TrackingUnavailableError):
                gate.run_task(task)
                break

    assert {("fetch_model", "POST", "create"), ("promote", "POST", "create")} <= lost
    assert_promoted_once(gate.fraud)
