"""A secrets backend that fails is not a connection that is missing."""

import json
import logging
import shutil

import pytest
from airflow.secrets.environment_variables import EnvironmentVariablesBackend

from airflow_labelshift import Sql
from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.hooks.sources import open_source
from airflow_labelshift.hooks.stores import Store, connection_of
from airflow_labelshift.operators import FetchModelOperator
from tests.support.dag_runs import task
from tests.support.fraud import SOURCE
from tests.support.gate_dags import gate_dag, retrying_dag
from tests.support.registry import Registry

pytestmark = pytest.mark.usefixtures("run_dag")


class Flaky(EnvironmentVariablesBackend):
    """A secrets backend of the user's, which has its connections under other names."""

    is_down = False

    def get_conn_value(self, conn_id, **options):
        if Flaky.is_down:
            raise TimeoutError("no answer for the token hunter2")
        return super().get_conn_value(f"vault_{conn_id}")


@pytest.fixture
def vault(monkeypatch):
    monkeypatch.setenv("AIRFLOW__SECRETS__BACKEND", f"{__name__}.Flaky")
    monkeypatch.setattr(Flaky, "is_down", True)
    if AIRFLOW_VERSION < (3, 1):  # which load their backends once
        from airflow import configuration

        monkeypatch.setattr(
            configuration, "secrets_backend_list", configuration.initialize_secrets_backends()
        )


@pytest.fixture
def elsewhere(fraud, tmp_path, monkeypatch):
    """Another MLflow with the same model, which the worker's environment names."""
    shutil.copy(tmp_path / "mlflow.db", tmp_path / "elsewhere.db")
    other = Registry(f"sqlite:///{tmp_path}/elsewhere.db", tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other.uri)
    return other


def fetching(fraud, **options):
    return FetchModelOperator(
        task_id="fetch", model_uri="models:/fraud@champion", experiment=fraud.registry.experiment, **options
    )


@pytest.mark.parametrize(
    "look_up",
    [
        lambda: find_endpoint("mlflow_default"),
        lambda: find_endpoint("named"),
        lambda: connection_of(Store("s3"), "target"),
        lambda: connection_of(Store("s3", "named"), "target"),
        lambda: open_source(Sql("SELECT 1", conn_id="named"), role="target"),
    ],
    ids=["default MLflow", "named MLflow", "default store", "named store", "database"],
)
def test_an_outage_is_an_error_that_is_retried(vault, look_up):
    with pytest.raises(ConnectionError, match="Flaky failed with TimeoutError") as raised:
        look_up()
    assert "hunter2" not in str(raised.value)


def test_a_fallback_is_logged(caplog):
    with caplog.at_level(logging.INFO, "airflow_labelshift"):
        assert find_endpoint("mlflow_default").tracking_uri is None
        assert connection_of(Store("s3"), "target") is None
    assert "no connection 'mlflow_default', so MLflow's own environment variables apply" in caplog.text
    assert "no connection 'aws_default', so target is read with the worker's own credentials" in caplog.text


@pytest.mark.versions
def test_a_task_waits_out_an_outage_and_uses_no_other_server(fraud, elsewhere, vault, run_dag, monkeypatch):
    connection = json.dumps({"conn_type": "mlflow", "host": fraud.registry.uri})
    monkeypatch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")
    monkeypatch.setenv("AIRFLOW_CONN_VAULT_MLFLOW_DEFAULT", connection)
    with retrying_dag() as dag:
        fetching(fraud, on_retry_callback=lambda _: setattr(Flaky, "is_down", False))

    result = run_dag(dag)

    assert (result.state, result.instances["fetch"].try_number) == ("success", 2)
    assert len(fraud.registry.runs()) == 1
    assert elsewhere.client.get_experiment_by_name(elsewhere.experiment) is None


@pytest.mark.versions
def test_a_gate_whose_connection_vanishes_stays_on_its_server(fraud, elsewhere, run_dag, monkeypatch):
    with retrying_dag() as dag:
        fetching(fraud)
    assert run_dag(dag, day=1).state == "success"
    monkeypatch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")

    result = run_dag(dag, day=2)

    assert (result.state, result.instances["fetch"].try_number) == ("failed", 2)
    assert elsewhere.client.get_experiment_by_name(elsewhere.experiment) is None

    monkeypatch.setenv("MLFLOW_TRACKING_URI", fraud.registry.uri)
    assert run_dag(dag, day=3).state == "success"
    assert len(fraud.registry.runs()) == 2


@pytest.mark.skipif(AIRFLOW_VERSION < (3, 0), reason="every run has a logical date")
def test_so_does_a_gate_in_a_run_without_a_logical_date(fraud, elsewhere, run_dag, monkeypatch):
    with retrying_dag() as dag:
        fetching(fraud)
    assert run_dag(dag, day=1).state == "success"  # `dag.test()` would delete an earlier run without a date.
    monkeypatch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")

    assert run_dag(dag, day=None).state == "failed"
    assert elsewhere.client.get_experiment_by_name(elsewhere.experiment) is None


def test_a_later_task_whose_connection_vanishes_is_retried(fraud, elsewhere, run_dag, monkeypatch):
    vanish = {"on_success_callback": lambda _: monkeypatch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")}

    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE), task_kwargs={"fetch_model": vanish}))

    assert (result.states["confusion_matrix"], result.instances["confusion_matrix"].try_number) == (
        "failed",
        2,
    )


@pytest.mark.skipif(AIRFLOW_VERSION < (3, 0), reason="tasks read the database themselves")
def test_an_api_server_that_fails_is_an_outage_too(run_dag, monkeypatch):
    from airflow.sdk.api.client import ConnectionOperations
    from airflow.sdk.exceptions import ErrorType
    from airflow.sdk.execution_time.comms import ErrorResponse

    monkeypatch.setattr(
        ConnectionOperations, "get", lambda *_: ErrorResponse(error=ErrorType.API_SERVER_ERROR)
    )
    with retrying_dag() as dag:

        @task
        def look_up():
            with pytest.raises(ConnectionError, match="the API server failed"):
                find_endpoint("mlflow_default")

        look_up()

    assert run_dag(dag).state == "success"
