"""`Sql` through the real hooks and drivers. MariaDB is a real server; the rest are cut off inside the driver.

Their providers are large and pin other libraries, so `make test-providers` gives them an environment.
"""

import json
import socket
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from airflow_labelshift import Sql
from airflow_labelshift.compat import BaseHook
from airflow_labelshift.data.source import Selection
from airflow_labelshift.errors import DataError
from airflow_labelshift.hooks.sources import open_source
from tests.support.mariadb import PASSWORD, running_mariadb
from tests.support.tables import read_table

pytest.importorskip("airflow.providers.mysql", reason="run by `make test-providers`")
pytestmark = pytest.mark.slow

HOSTILE = "x' OR '1'='1 \\ 100% :day"
QUERY = "SELECT doc:day, n % 2 FROM t WHERE day = :day AND shop IN :shops; "
PARAMETERS = {"day": HOSTILE, "shops": [1, 2]}
BY_NAME = {"day": HOSTILE, "shops__0": 1, "shops__1": 2}


@pytest.fixture
def source(monkeypatch):
    def opened(fields, text=QUERY, parameters=PARAMETERS):
        monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps(fields))
        return open_source(Sql(text, conn_id="db", parameters=parameters), role="target")

    return opened


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    with running_mariadb(tmp_path_factory.mktemp("mariadb")) as fields:
        yield fields


@pytest.fixture(params=["mysqlclient", "mysql-connector-python"])
def mysql(request, mariadb):
    return {**mariadb, "extra": {"client": request.param}}


def test_mariadb_is_reached_with_the_connections_settings(source, mariadb):
    text = "SELECT @@character_set_client AS charset, DATABASE() AS name"
    frame = read_table(
        source({**mariadb, "extra": {"charset": "latin1", "cursor": "dictcursor"}}, text, None)
    )
    assert frame.to_dict("list") == {"charset": ["latin1"], "name": ["risk"]}


def test_mariadb_is_not_reached_in_plain_text_when_tls_is_required(source, mariadb):
    fields = {**mariadb, "extra": {"ssl_mode": "VERIFY_IDENTITY"}}
    with pytest.raises(ConnectionError, match="SSL"):
        read_table(source(fields, "SELECT 1 AS x", None))


def test_mariadb_binds_values_as_values(source, mysql):
    text = r"SELECT :day AS v, 'it\'s 5% :day' AS t, 7 % 4 AS n FROM seq_1_to_3 WHERE seq IN :shops # :day"
    frame = read_table(source(mysql, text))
    assert frame.to_dict("list") == {"v": [HOSTILE] * 2, "t": ["it's 5% :day"] * 2, "n": [3, 3]}
    assert len(read_table(source(mysql, "SELECT 1 AS x WHERE 1 NOT IN :none", {"none": []}))) == 1


def test_mariadb_streams_and_a_lost_session_is_retried(source, mysql):
    endless = source(mysql, "SELECT CONNECTION_ID() AS id, seq FROM seq_1_to_20000000", None)
    chunks = endless.chunks(Selection(columns=("id",)))
    session = next(chunks).table["id"][0].as_py()

    with closing(BaseHook.get_hook("db").get_conn()) as other:
        cursor = other.cursor()
        cursor.execute("SELECT info FROM information_schema.processlist WHERE id = %s", [session])
        assert "seq_1_to" in (cursor.fetchall()[0][0] or ""), "the server has sent everything already"
        cursor.execute("KILL %s", [session])
    with pytest.raises(ConnectionError):
        list(chunks)


def test_mariadb_mistakes_are_not_retried_and_change_nothing(source, mysql):
    with pytest.raises(DataError, match="Unknown column 'absent'"):
        read_table(source(mysql, "SELECT absent", None))
    BaseHook.get_hook("db").run("CREATE OR REPLACE TABLE kept AS SELECT 1 AS x")
    with pytest.raises(DataError, match="returns no table"):
        read_table(source(mysql, "DELETE FROM kept", None))
    assert len(read_table(source(mysql, "SELECT x FROM kept", None))) == 1
    with pytest.raises(ConnectionError, match="Access denied") as raised:
        read_table(source({**mysql, "password": f"not-{PASSWORD}"}))
    assert PASSWORD not in str(raised.value)


class Cursor:
    """Has no `fetchall`."""

    description = (("x",),)

    def __init__(self):
        self.rows = [(1,), (2,), (3,)]

    def execute(self, *arguments):
        self.executed = arguments

    def fetchmany(self, size):
        rows, self.rows = self.rows[:size], self.rows[size:]
        return rows


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a driver reached for the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def cut_off(monkeypatch, offline):
    """Note what a driver's connection is made with, and what its cursor is asked."""

    def cut(kind):
        seen = SimpleNamespace(cursor=Cursor(), closed=False)
        monkeypatch.setattr(kind, "__init__", lambda _, *a, **k: vars(seen).update(arguments=a, options=k))
        monkeypatch.setattr(kind, "cursor", lambda _: seen.cursor)
        monkeypatch.setattr(kind, "close", lambda *_, **__: setattr(seen, "closed", True))
        kind.__del__ = lambda _: None  # for good, as an object may outlive the test
        return seen

    return cut


def test_trino_gets_its_protocol_auth_and_catalog(source, cut_off):
    import trino

    seen = cut_off(trino.dbapi.Connection)
    extra = {"protocol": "https", "catalog": "lake", "auth": "jwt", "jwt__token": "dummy"}
    fields = {"conn_type": "trino", "host": "127.0.0.1", "login": "me", "schema": "risk", "extra": extra}

    assert read_table(source(fields))["x"].tolist() == [1, 2, 3]

    assert [seen.options[key] for key in ("http_scheme", "catalog", "schema")] == ["https", "lake", "risk"]
    assert seen.options["auth"] == trino.auth.JWTAuthentication("dummy")
    assert seen.cursor.executed == (
        "SELECT doc:day, n % 2 FROM t WHERE day = ? AND shop IN (?, ?)",
        (HOSTILE, 1, 2),
    )
    assert seen.closed


def test_snowflake_gets_its_role_warehouse_and_session(source, cut_off, monkeypatch):
    from snowflake.connector import SnowflakeConnection

    seen = cut_off(SnowflakeConnection)
    monkeypatch.setattr(SnowflakeConnection, "autocommit", lambda _, mode: setattr(seen, "commits", mode))
    extra = {
        "account": "a",
        "role": "reader",
        "warehouse": "small",
        "session_parameters": {"TIMEZONE": "UTC"},
    }

    read_table(source({"conn_type": "snowflake", "login": "me", "password": "dummy", "extra": extra}))

    assert {key: seen.options[key] for key in extra} == extra
    assert seen.commits is False
    assert seen.cursor.executed == (
        "SELECT doc:day, n %% 2 FROM t WHERE day = %(day)s AND shop IN (%(shops__0)s, %(shops__1)s)",
        BY_NAME,
    )


def test_databricks_gets_its_sql_warehouse(source, cut_off):
    from databricks.sql.client import Connection

    seen = cut_off(Connection)
    extra = {"http_path": "/sql/1.0/warehouses/w", "session_configuration": {"timezone": "UTC"}}

    read_table(source({"conn_type": "databricks", "host": "127.0.0.1", "password": "dummy", "extra": extra}))

    assert seen.arguments == ("127.0.0.1", "/sql/1.0/warehouses/w", "dummy")
    assert seen.options["session_configuration"] == {"timezone": "UTC"}
    assert seen.cursor.executed == (
        "SELECT doc:day, n % 2 FROM t WHERE day = :day AND shop IN (:shops__0, :shops__1)",
        BY_NAME,
    )


@pytest.mark.parametrize("conn_type", ["gcpbigquery", "google_cloud_platform"])
def test_bigquery_gets_its_impersonation_location_and_true_parameters(
    source, offline, monkeypatch, conn_type
):
    from cryptography.hazmat.primitives import serialization as keys
    from cryptography.hazmat.primitives.asymmetric import rsa
    from google.api_core.exceptions import BadRequest, ServiceUnavailable
    from google.cloud import bigquery

    requests = []

    def call_api(client, retry, **request):
        """One reply serves for a job, its status and its rows."""
        if request["method"] == "POST":
            requests.append((client, json.loads(json.dumps(request["data"]))))
        schema = {"fields": [{"name": "x", "type": "INTEGER"}]}
        job = {**requests[0][1], "status": {"state": "DONE"}, "jobComplete": True}
        return {**job, "schema": schema, "totalRows": "1", "rows": [{"f": [{"v": "7"}]}]}

    monkeypatch.setattr(bigquery.Client, "_call_api", call_api)
    key = rsa.generate_private_key(65537, 2048)
    account = {
        "type": "service_account",
        "project_id": "risk",
        "client_email": "worker@risk.iam.gserviceaccount.com",
        "token_uri": "http://127.0.0.1/token",
        "private_key": key.private_bytes(
            keys.Encoding.PEM, keys.PrivateFormat.PKCS8, keys.NoEncryption()
        ).decode(),
    }
    reader = "reader@risk.iam.gserviceaccount.com"
    extra = {
        "keyfile_dict": account,
        "impersonation_chain": reader,
        "location": "EU",
        "priority": "BATCH",
        "labels": {"team": "risk"},
    }
    opened = source({"conn_type": conn_type, "extra": extra})

    assert read_table(opened)["x"].tolist() == [7]

    ((client, body),) = requests
    assert (client.project, client._credentials.service_account_email) == ("risk", reader)
    assert (body["jobReference"]["location"], body["configuration"]["labels"]) == ("EU", {"team": "risk"})
    query = body["configuration"]["query"]
    assert (query["priority"], query["useLegacySql"]) == ("BATCH", False)
    assert query["query"].endswith(
        "doc:day, n % 2 FROM t WHERE day = @`day` AND shop IN (@`shops__0`, @`shops__1`)"
    )
    assert query["queryParameters"][0]["parameterValue"] == {"value": HOSTILE}
    for failure, error in (
        (BadRequest("no such table"), DataError),
        (ServiceUnavailable("busy"), ConnectionError),
    ):
        monkeypatch.setattr(bigquery.Client, "query_and_wait", Mock(side_effect=failure))
        with pytest.raises(error, match=failure.message):
            read_table(opened)
