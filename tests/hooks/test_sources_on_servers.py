"""Sources on a real PostgreSQL and an S3-compatible server, through Airflow's connections."""

import gzip
import json
import logging
import socket
import traceback
from importlib import import_module
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift import Files, LabelShiftTaskGroup, Sql
from airflow_labelshift.compat import EmptyOperator
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.sql import SqlSource
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.hooks.sources import open_source
from tests.support.dag_runs import new_dag, task
from tests.support.fraud import SHIFTED, SOURCE, draw
from tests.support.mlflow_server import free_port
from tests.support.postgres import PASSWORD, USER, running_postgres
from tests.support.s3 import ACCESS_KEY, SECRET_KEY, running_s3
from tests.support.tables import read_table

# run_dag gives Airflow the database in which it looks for a connection that no variable defines.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("run_dag")]

ROWS = pd.DataFrame({"x": [0.5, 2.0], "code": ["007", "12"]})


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_WAREHOUSE", server.airflow_connection())
        yield server


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_LAKE", server.airflow_connection())
        yield server


def opened(source):
    return open_source(source, role="target")


def query(text, parameters=None):
    return opened(Sql(text, conn_id="warehouse", parameters=parameters))


def test_postgres_types(postgres):
    text = """SELECT * FROM (VALUES (1, 0.10::numeric, '007', true, NULL), (NULL, 1234.567, '%', false, NULL))
              AS rows (n, price, code, ok, nothing);"""
    expected = {"n": [1, np.nan], "price": [0.1, 1234.567], "code": ["007", "%"], "ok": [True, False]}
    pd.testing.assert_frame_equal(read_table(query(text)), pd.DataFrame(expected | {"nothing": np.nan}))


@pytest.mark.parametrize(
    ("text", "parameters"),
    [("SELECT :v::text AS v", dict), ("SELECT %(v)s::text AS v", dict), ("SELECT %s::text AS v", list)],
)
def test_postgres_binds_values_as_values(postgres, text, parameters):
    value = "'; DROP TABLE rows; -- 100% :v"
    assert read_table(query(text, {"v": value} if parameters is dict else [value]))["v"].tolist() == [value]


@pytest.mark.parametrize(
    "value", ["'a'::text", "1", "current_date", "true", "gen_random_uuid()", "NULL::text"]
)
def test_postgres_takes_an_empty_list_for_any_type(postgres, value):
    conditions = ["x IN :none", "x not in :none", "x NOT IN ( :none )", "NOT x IN (:none) AND 1 IN :one"]
    columns = ", ".join(f"{condition} AS c{at}" for at, condition in enumerate(conditions))
    source = query(f"SELECT {columns} FROM (SELECT {value} AS x) AS t", {"none": [], "one": [1]})
    assert read_table(source).iloc[0].tolist() == [False, True, True, True]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize(
    ("least", "parameters"), [("7 % 7", None), (":n", {"n": 0}), ("%(n)s", {"n": 0}), ("%s", [0])]
)
@pytest.mark.parametrize(
    "values", [("DATE '2026-01-01'", "DATE '2026-01-02'"), ("'a'", "'x'' OR ''1''=''1'")]
)
def test_postgres_narrows_a_query_by_values_that_stay_values(postgres, driver, least, parameters, values):
    text = f'SELECT * FROM (VALUES (1, {values[0]}), (2, {values[1]})) AS t (id, "Da""y") WHERE id > {least};'
    options = {"host": "127.0.0.1", "port": postgres.port, "user": USER, "password": PASSWORD}
    source = SqlSource(
        Sql(text, conn_id="db", parameters=parameters),
        lambda: import_module(driver).connect(**options, dbname="postgres"),
    )

    second = source.narrowed('da"y', lambda value: str(value) not in ("a", "2026-01-01"))

    assert read_table(second)["id"].tolist() == [2]
    assert read_table(source.narrowed('da"y', lambda _: False)).empty


def test_postgres_sends_the_first_chunk_before_it_has_made_the_last_row(postgres):
    source = query("SELECT 1 / (:last - n) AS x FROM generate_series(1, 100000) AS n", {"last": 100_000})
    chunks = source.chunks(Selection(columns=("x",)))
    assert 0 < next(chunks).table.num_rows < 100_000
    with pytest.raises(DataError, match="division by zero"):
        list(chunks)
    assert postgres.execute("SELECT count(*) FROM pg_stat_activity WHERE state LIKE 'idle in trans%'") == [
        (0,)
    ]


def test_postgres_errors_hold_no_secret(postgres, monkeypatch, caplog):
    secret = uuid4().hex
    monkeypatch.setenv("AIRFLOW_CONN_WRONG", postgres.airflow_connection(password=secret))
    with socket.socket() as closed, caplog.at_level(logging.DEBUG):
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AIRFLOW_CONN_DOWN", postgres.airflow_connection(port=closed.getsockname()[1]))
        for sql, error, message in [
            (Sql("SELECT 1", conn_id="wrong"), ConnectionError, "password authentication failed"),
            (Sql("SELECT 1", conn_id="down"), ConnectionError, "Connection 'down' failed"),
            (
                Sql("SELECT :k::int", conn_id="warehouse", parameters={"k": secret}),
                DataError,
                "invalid input",
            ),
            (Sql(f"SELECT '{secret}'::int", conn_id="warehouse"), DataError, "invalid input"),
            (Sql("SELECT :a, :b", conn_id="warehouse", parameters={"a": secret}), DataError, "parameter 'b'"),
        ]:
            with pytest.raises(error, match=message) as raised:
                read_table(opened(sql))
            shown = "".join(traceback.format_exception(raised.value)) + caplog.text
            assert secret not in shown
            assert PASSWORD not in shown


def test_postgres_is_reached_with_the_connections_settings(postgres, monkeypatch):
    postgres.execute(
        "CREATE SCHEMA risk; CREATE TABLE risk.whose AS SELECT 'risk' AS x;"
        "CREATE TABLE public.whose AS SELECT 'public' AS x"
    )

    def read(**extra):
        monkeypatch.setenv("AIRFLOW_CONN_TUNED", postgres.airflow_connection(extra=extra))
        return read_table(opened(Sql("SELECT x FROM whose", conn_id="tuned")))["x"].tolist()

    assert read() == ["public"]
    assert read(options="-c search_path=risk", cursor="dictcursor") == ["risk"]
    with pytest.raises(ConnectionError, match="does not support SSL"):
        read(sslmode="require")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_both_postgres_drivers_stream_bind_and_tell_an_outage(postgres, driver):
    def source(text, parameters=None):
        address = postgres.url().replace("+psycopg2", "")
        return SqlSource(
            Sql(text, conn_id="db", parameters=parameters), lambda: import_module(driver).connect(address)
        )

    text = "SELECT 1 / (:last - n) AS x FROM generate_series(1, 100000) AS n WHERE n % 1 IN :rests"
    chunks = source(text, {"last": 100_000, "rests": [0]}).chunks(Selection(columns=("x",)))
    assert 0 < next(chunks).table.num_rows < 100_000
    postgres.execute(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE query LIKE 'FETCH%'"
    )
    with pytest.raises(ConnectionError):
        list(chunks)
    assert read_table(source("SELECT 1 AS x WHERE 1 IN :none", {"none": []}), columns=["x"]).empty


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("part.parquet", ROWS.to_parquet()),
        ("part.csv.gz", gzip.compress(ROWS.to_csv(index=False, sep=";").encode())),
        ("part.csv", ROWS.to_csv(index=False).encode()),
        ("part.jsonl", ROWS.to_json(orient="records", lines=True).encode()),
    ],
    ids=["parquet", "gzip", "csv", "jsonl"],
)
def test_objects_as_a_file_a_folder_and_a_glob(s3, name, content):
    folder = f"s3://batches/{uuid4().hex}"
    for key in (f"/a/{name}", f"/b/{name}", f"-other/{name}"):
        s3.put(folder + key, content)
    for marker in ("/_SUCCESS", "/a/"):
        s3.put(folder + marker, b"")
    for path, copies in [(f"/a/{name}", 1), ("", 2), ("/", 2), ("/?/part.*", 2)]:
        frame = read_table(opened(Files(folder + path, conn_id="lake")))
        pd.testing.assert_frame_equal(frame, pd.concat([ROWS] * copies, ignore_index=True))


def test_the_connection_supplies_the_keys_however_it_is_named(s3, monkeypatch):
    from airflow.sdk import ObjectStoragePath
    from botocore.auth import SigV4Auth

    s3.put("s3://named/rows.parquet", ROWS.to_parquet())
    keys, sign = [], SigV4Auth.add_auth

    def note_key(self, request):
        keys.append(self.credentials.access_key)
        sign(self, request)

    monkeypatch.setattr(SigV4Auth, "add_auth", note_key)
    for source in (
        "s3://lake@named/rows.parquet",
        ObjectStoragePath("s3://named/rows.parquet", conn_id="lake"),
    ):
        assert len(read_table(opened(source))) == 2
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", s3.airflow_connection())
    assert len(read_table(opened("s3://named/rows.parquet"))) == 2
    assert set(keys) == {ACCESS_KEY}


def test_a_storage_path_keeps_its_options(s3, monkeypatch):
    from airflow.sdk import ObjectStoragePath

    s3.put("s3://options/rows.parquet", ROWS.to_parquet())
    fields = json.loads(s3.airflow_connection())
    endpoint = fields["extra"]["endpoint_url"]
    fields["extra"]["endpoint_url"] = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("AIRFLOW_CONN_ELSEWHERE", json.dumps(fields))
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(fields))

    for credentials in ({"conn_id": "elsewhere"}, {"key": ACCESS_KEY, "secret": SECRET_KEY}):
        folder = ObjectStoragePath("s3://options/", endpoint_url=endpoint, **credentials)
        path = EmptyOperator(task_id="task").render_template(folder / "{{ name }}.parquet", {"name": "rows"})
        pd.testing.assert_frame_equal(read_table(opened(path)), ROWS)


def test_what_is_missing_in_the_store_is_named(s3):
    s3.put("s3://faults/cut.parquet", ROWS.to_parquet()[:-9])
    for path, message in [
        ("s3://faults/*.csv", r"No file matches s3://faults/\*.csv"),
        ("s3://no-bucket/a.csv", "No file matches s3://no-bucket/a.csv"),
        ("s3://faults/", "s3://faults/cut.parquet is truncated"),
    ]:
        with pytest.raises(DataError, match=message):
            read_table(opened(Files(path, conn_id="lake")))
    for source in (Files("s3://faults/", conn_id="typo"), Sql("SELECT 1", conn_id="typo")):
        with pytest.raises(ConfigurationError, match="connection 'typo', which does not exist"):
            opened(source)


def test_the_fingerprint_sees_an_object_replaced_by_one_of_its_size(s3):
    source = opened("s3://lake@changing/")
    s3.put("s3://changing/a.csv", b"x\n1\n")
    before = source.fingerprint()
    assert source.fingerprint() == before
    s3.put("s3://changing/a.csv", b"x\n2\n")
    assert source.fingerprint() != before


def test_a_gate_reads_objects_and_each_day_of_a_table(s3, postgres, fraud, run_dag):
    s3.put("s3://ml-fraud/holdout.csv", pd.read_parquet(fraud.holdout).to_csv(sep=";", decimal=",").encode())
    s3.put("s3://ml-fraud/train/0.parquet", pd.read_parquet(fraud.train).to_parquet())
    days = [draw(2000, SOURCE, 7).assign(day="2026-01-01"), draw(2000, SHIFTED, 8).assign(day="2026-01-02")]
    pd.concat(days).to_sql("payments", postgres.url(), index=False)

    (fraud.folder / "day.sql").write_text("SELECT * FROM {{ 'pay' ~ 'ments' }} WHERE day = :day;\n")

    with new_dag(template_searchpath=str(fraud.folder)) as dag:

        @task
        def find_training_data():
            return "s3://ml-fraud/train/"

        sources = {
            "holdout": "s3://lake@ml-fraud/holdout.csv",
            "train": Files(find_training_data(), conn_id="lake"),
            "target": Sql("day.sql", conn_id="warehouse", parameters={"day": "{{ ds }}"}),
        }
        LabelShiftTaskGroup(**fraud.arguments(promote=True, **sources))

    assert [run_dag(dag, day).state for day in (1, 2)] == ["success", "success"]
    runs = fraud.registry.runs()
    assert [run.data.tags["labelshift.verdict"] for run in runs] == ["stable", "label_shift"]
    assert fraud.registry.document(runs[1], "weights")["prevalence"][1] == pytest.approx(SHIFTED, abs=0.06)
    assert fraud.aliases["champion"] == "2"
