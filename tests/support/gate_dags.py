"""DAGs around the task group, and what their tasks said when they failed."""

from datetime import timedelta

from airflow_labelshift import LabelShiftTaskGroup
from airflow_labelshift.compat import EmptyOperator
from tests.support.dag_runs import new_dag

MEASURING = {"fetch_model", "confusion_matrix", "test_shift", "branch"}

_failures = {}


def retrying_dag(**arguments):
    """A DAG whose tasks retry at once, and whose errors `failure_of` returns."""
    default_args = {"retries": 1, "retry_delay": timedelta(0), "on_failure_callback": _note_failure}
    return new_dag(default_args=default_args, **arguments)


def gate_dag(fraud, target, **overrides):
    with retrying_dag() as dag:
        LabelShiftTaskGroup(target=target, **fraud.arguments(**overrides)) >> EmptyOperator(task_id="next")
    return dag


def failure_of(result, task):
    """The message of a task that failed at its first try, though it had a retry left."""
    instance = result.instances[task]
    assert (result.states[task], instance.try_number) == ("failed", 1)
    return _failures[result.dag_id, instance.task_id]


def _note_failure(context):
    _failures[context["ti"].dag_id, context["ti"].task_id] = str(context["exception"])
