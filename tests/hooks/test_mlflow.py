import json
import os
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import mlflow
import pytest

from airflow_labelshift import LabelShiftError
from airflow_labelshift.errors import TrackingError, TrackingUnavailableError
from airflow_labelshift.hooks import MlflowHook
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.tracking.batch_run import Watch
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.model_files import downloaded
from airflow_labelshift.tracking.runs import links_to
from airflow_labelshift.tracking.session import check_access, connect
from tests.support.fraud import SHIFTED
from tests.support.gate_dags import gate_dag
from tests.support.mlflow_server import ADMIN, free_port, running_server
from tests.support.proxy import proxying

pytestmark = pytest.mark.usefixtures("run_dag")

SECRET = "planted/s3cret+pass"
SAGEMAKER = "arn:aws:sagemaker:eu-west-1:000000000000:mlflow-tracking-server/risk"


@pytest.fixture
def connection(monkeypatch):
    def define(uri=None, **fields):
        value = uri or json.dumps({"conn_type": "mlflow", **fields})
        monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", value)

    return define


@pytest.mark.parametrize(
    ("fields", "tracking_uri"),
    [
        ({"host": "https://mlflow.example.com/"}, "https://mlflow.example.com"),
        ({"host": "https://mlflow.example.com/ml", "port": 8443}, "https://mlflow.example.com:8443/ml"),
        ({"conn_type": "http", "host": "mlflow", "schema": "https", "port": 5000}, "https://mlflow:5000"),
        ({"conn_type": "http", "host": "mlflow"}, "http://mlflow"),
        ({"uri": "https://mlflow.example.com:5871/prefix"}, "https://mlflow.example.com:5871/prefix"),
        ({"host": "http://me:pass@mlflow:5000"}, "http://mlflow:5000"),
        ({"host": "sqlite:////data/mlflow.db"}, "sqlite:////data/mlflow.db"),
        ({"host": "databricks"}, "databricks"),
        ({"host": "databricks", "port": 5000}, "http://databricks:5000"),
        ({"host": SAGEMAKER}, SAGEMAKER),
    ],
)
def test_the_address_is_read_however_the_connection_spells_it(connection, fields, tracking_uri):
    connection(**fields)

    assert find_endpoint("mlflow_default").tracking_uri == tracking_uri


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "has no host"), ({"host": "http://mlflow", "login": "me"}, "a user name but no password")],
)
def test_an_incomplete_connection_is_refused(connection, fields, message):
    connection(**fields)

    with pytest.raises(LabelShiftError, match=message):
        find_endpoint("mlflow_default")


def test_without_the_default_connection_mlflows_own_variables_apply(registry, monkeypatch):
    monkeypatch.delenv("AIRFLOW_CONN_MLFLOW_DEFAULT")
    assert "No MLflow server is configured" in MlflowHook().test_connection()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.uri)

    with MlflowHook().get_conn() as client:
        client.create_registered_model("found")

    assert registry.client.get_registered_model("found")


@pytest.mark.versions
def test_the_connection_wins_over_the_environment_which_is_restored(fraud, run_dag, monkeypatch, tmp_path):
    elsewhere = f"sqlite:///{tmp_path}/elsewhere.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", elsewhere)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", elsewhere)

    run_dag(gate_dag(fraud, fraud.batch(SHIFTED), promote=True))

    assert os.environ["MLFLOW_TRACKING_URI"] == mlflow.get_tracking_uri() == elsewhere
    assert os.environ["MLFLOW_REGISTRY_URI"] == mlflow.get_registry_uri() == elsewhere
    assert not (tmp_path / "elsewhere.db").exists()
    assert fraud.aliases["champion"] == "2"


@pytest.mark.versions
def test_the_fluent_api_follows_the_hook_after_it_was_set_elsewhere(registry, monkeypatch, tmp_path):
    elsewhere = f"sqlite:///{tmp_path}/elsewhere.db"
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", elsewhere)
    monkeypatch.setattr("mlflow.tracking._model_registry.utils._registry_uri", elsewhere)
    environment = dict(os.environ)

    with MlflowHook().get_conn():
        mlflow.create_experiment("mine")
        mlflow.MlflowClient().create_registered_model("mine")

    assert registry.client.get_experiment_by_name("mine")
    assert registry.client.get_registered_model("mine")
    assert (mlflow.get_tracking_uri(), mlflow.get_registry_uri()) == (elsewhere, elsewhere)
    assert os.environ == environment


def test_only_headers_that_could_be_secret_are_masked(connection):
    token = "0123456789abcdefghijklmn"
    headers = {"X-Team": "risk", "X-MLflow-Workspace": "fraud-detection-production", "X-Api-Key": "k3y"}
    connection(host="http://127.0.0.1", extra={"headers": {**headers, "X-Gateway": token}})

    assert find_endpoint("mlflow_default").secrets() == [token, "k3y"]


@pytest.mark.parametrize("in_header", [True, False])
def test_links_keep_the_workspace(connection, monkeypatch, in_header):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "other" if in_header else "risk")
    connection(
        host="http://127.0.0.1", extra={"headers": {"X-MLFLOW-WORKSPACE": "risk"} if in_header else {}}
    )

    with connect(find_endpoint("mlflow_default")) as session:
        links = links_to(session, "1", "r", Watch("m", "alias", "champion"), "3")

    assert links == {
        "run": "http://127.0.0.1/#/experiments/1/runs/r?workspace=risk",
        "report": "http://127.0.0.1/#/experiments/1/runs/r/artifacts/labelshift/report.html?workspace=risk",
        "model_version": "http://127.0.0.1/#/models/m/versions/3?workspace=risk",
    }


@pytest.fixture
def replying(monkeypatch):
    """A server that gives every request one reply, and notes its headers."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append(self.headers)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

        do_GET = do_POST = reply

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.body = [], 200, b"{}"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.versions
@pytest.mark.parametrize(("password", "signed_by"), [(None, "Plugin 1"), (SECRET, f"Bearer {SECRET}")])
def test_a_header_leaves_the_workers_auth_plugin_on(connection, replying, monkeypatch, password, signed_by):
    from mlflow.tracking.request_auth.registry import _request_auth_provider_registry as plugins

    def sign(request):
        request.headers["Authorization"] = "Plugin 1"
        return request

    plugin = SimpleNamespace(get_name=lambda: "own", get_auth=lambda: sign)
    monkeypatch.setattr(plugins, "_registry", [*plugins, plugin])
    monkeypatch.setenv("MLFLOW_TRACKING_AUTH", "own")
    connection(host=replying.url, password=password, extra={"headers": {"X-Team": "risk"}})

    with MlflowHook().get_conn():  # A `train_fn` may open a session inside the task's.
        assert MlflowHook().test_connection()[0]

    assert {(seen["Authorization"], seen["X-Team"]) for seen in replying.seen} == {(signed_by, "risk")}


@pytest.mark.versions
@pytest.mark.parametrize(
    ("status", "body", "is_outage"),
    [
        (503, b"<html>Bad gateway", True),
        (500, b'{"error_code": "INTERNAL_ERROR"}', True),
        (429, b"", True),
        (413, b"<html>Too large", False),
        (405, b"<html>Not allowed", False),
        (200, b"<html>Sign in", False),
    ],
)
def test_only_what_may_pass_is_an_outage(replying, status, body, is_outage):
    replying.status, replying.body = status, body

    with (
        pytest.raises(TrackingUnavailableError if is_outage else TrackingError),
        connect(Endpoint(tracking_uri=replying.url)) as session,
    ):
        check_access(session)


def test_a_check_in_mlflows_client_is_no_outage(registry):
    with (
        pytest.raises(TrackingError, match="Could not find a registered artifact repository"),
        connect(Endpoint(tracking_uri=registry.uri)) as session,
        downloaded(session, "nosuch://models/1"),
    ):
        pass


def test_an_unreachable_server_is_named(connection, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    address = f"http://127.0.0.1:{free_port()}"
    connection(host=address, password=SECRET)

    works, message = MlflowHook().test_connection()

    assert not works
    assert f"{address} could not be reached" in message
    assert "'mlflow_default'" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        (
            {"login": "me", "password": SECRET},
            {"Authorization": f"Basic {b64encode(f'me:{SECRET}'.encode()).decode()}"},
        ),
        ({"password": SECRET}, {"Authorization": f"Bearer {SECRET}"}),
        (
            {"conn_type": "http", "login": "token", "password": SECRET, "extra": {"X-Team": "risk"}},
            {"Authorization": f"Bearer {SECRET}", "X-Team": "risk"},
        ),
        ({}, {"Authorization": None}),
    ],
    ids=["basic", "token", "http", "none"],
)
def test_requests_carry_the_connections_credentials_and_no_others(
    connection, proxy, monkeypatch, fields, headers
):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "other")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "other")
    connection(host=proxy.url, **fields)
    environment = dict(os.environ)

    assert MlflowHook().test_connection()[0]

    assert proxy.seen
    assert all({name: request.headers.get(name) for name in headers} == headers for request in proxy.seen)
    assert os.environ == environment


@pytest.mark.slow
def test_the_registry_may_be_another_server(connection, served_fraud, proxy, mlflow_server, run_dag):
    with proxying(mlflow_server) as registry:
        extra = {"registry_uri": registry.url, "ui_url": "https://mlflow.example.com/"}
        connection(host=proxy.url, extra=extra)
        result = run_dag(gate_dag(served_fraud, served_fraud.batch(SHIFTED), promote=True))

    assert served_fraud.aliases["champion"] == "2"
    for server, is_registry in ((registry, True), (proxy, False)):
        paths = [request.path for request in server.seen if "/server-info" not in request.path]
        assert {"/registered-models/" in path or "/model-versions/" in path for path in paths} == {
            is_registry
        }
    links = result.xcom("promote", "links")
    assert links["model_version"] == f"https://mlflow.example.com/#/models/{served_fraud.name}/versions/2"


@pytest.mark.slow
def test_a_server_with_authentication_accepts_the_right_password_only(connection, tmp_path):
    with running_server(tmp_path, password=SECRET) as url:
        connection(host=url, login=ADMIN, password=SECRET)
        assert MlflowHook().test_connection()[0]

        connection(host=url, login=ADMIN, password=f"not {SECRET}")
        works, message = MlflowHook().test_connection()

    assert not works
    assert "refused the credentials" in message
    assert SECRET not in message
