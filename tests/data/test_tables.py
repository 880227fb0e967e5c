"""Delta and Iceberg tables, written by their own libraries."""

import json
import os
import struct
import zlib
from datetime import UTC, date, datetime
from importlib import import_module
from unittest import mock
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_labelshift import DeltaTable, Files, IcebergTable, LabelShiftTaskGroup, LateLabels
from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.data.source import Selection
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.hooks.sources import open_source
from tests.support.dag_runs import new_dag
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.s3 import ACCESS_KEY, REGION, running_s3
from tests.support.shell import labelshift
from tests.support.tables import read_table

pytestmark = pytest.mark.slow

HOSTILE = "x' OR '1'='1"


class Delta:
    def __init__(self, folder):
        self.path = str(folder / "payments")

    def append(self, rows):
        from deltalake import write_deltalake

        write_deltalake(self.path, rows, mode="append", partition_by=["day"])

    def delete(self, condition):
        import deltalake

        deltalake.DeltaTable(self.path).delete(condition)

    def source(self, *, first=False, **options):
        return DeltaTable(self.path, version="0" if first else None, **options)


class Iceberg:
    def __init__(self, folder):
        self.options = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}
        self.table = None

    def append(self, rows):
        from pyiceberg.catalog import load_catalog

        if self.table is None:
            catalog = load_catalog("lake", **self.options)
            catalog.create_namespace("risk")
            self.table = catalog.create_table("risk.payments", rows.schema)
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def source(self, *, first=False, **options):
        snapshot = str(self.table.snapshots()[0].snapshot_id) if first else None
        return IcebergTable(
            "risk.payments", catalog="lake", snapshot_id=snapshot, **{"options": self.options, **options}
        )


def payments(day, ids):
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "day": [date(2026, 1, day)] * len(ids),
            "at": [datetime(2026, 1, day, 6, tzinfo=UTC)] * len(ids),
            "shop": [HOSTILE if number % 2 else "007" for number in ids],
        }
    )


@pytest.fixture(params=[Delta, Iceberg])
def empty(request, tmp_path):
    return request.param(tmp_path)


@pytest.fixture
def table(empty):
    empty.append(payments(1, [0, 1, 2]))
    empty.append(payments(2, [3, 4, 5]))
    return empty


def opened(source):
    return open_source(source, role="target")


def ids_in(readable, shard=None):
    chunks = readable.chunks(Selection(columns=("ID",)), shard)
    return sorted(number for chunk in chunks for number in chunk.table["ID"].to_pylist())


def test_filters_take_a_template_s_text_and_keep_it_text(table):
    for options, expected in [
        ({}, [0, 1, 2, 3, 4, 5]),
        ({"filters": {"day": "2026-01-02"}}, [3, 4, 5]),
        ({"filters": {"at": "2026-01-01T07:00:00+01:00", "ID": ["1", 2, 3]}}, [1, 2]),
        ({"filters": {"at": "2026-01-02 06:00"}, "where": "id < 4 OR id = 0"}, [3]),
        ({"filters": {"shop": HOSTILE}}, [1, 3, 5]),
        ({"filters": {"id": []}}, []),
    ]:
        source = opened(table.source(**options))
        assert ids_in(source) == expected, options
        assert source.fingerprint()


def test_columns_keep_their_types(table):
    source = opened(table.source(filters={"id": 0}))
    (row,) = read_table(source, types={"shop": "text"}).to_dict("records")
    assert (row["id"], row["shop"], row["at"]) == (0, "007", pd.Timestamp("2026-01-01T06:00Z"))


def test_a_task_reads_one_snapshot_and_no_deleted_row(table):
    earlier = opened(table.source())
    before = earlier.fingerprint()
    table.delete("id = 1")
    table.append(payments(3, [6]))

    assert (ids_in(earlier), earlier.fingerprint()) == ([0, 1, 2, 3, 4, 5], before)
    assert ids_in(opened(table.source())) == [0, 2, 3, 4, 5, 6]
    assert ids_in(opened(table.source(first=True))) == [0, 1, 2]


def test_a_filter_on_an_earlier_snapshot_means_the_column_that_had_the_name_then(tmp_path):
    table = Iceberg(tmp_path)
    table.append(pa.table({"id": [1, 2], "flag": [1, 0], "new_flag": [0, 1]}))
    for name, later in (("flag", "old_flag"), ("new_flag", "flag")):
        table.table.update_schema().rename_column(name, later).commit()

    assert ids_in(opened(table.source(filters={"flag": 1}))) == [2]
    assert ids_in(opened(table.source(first=True, filters={"flag": 1}))) == [1]
    assert ids_in(opened(table.source(first=True, where="new_flag = 1"))) == [2]


def test_only_a_write_to_its_own_rows_changes_the_fingerprint(table):
    def fingerprint(day="2026-01-01"):
        return opened(table.source(filters={"day": day})).fingerprint()

    before = fingerprint()
    table.append(payments(2, [6]))
    assert fingerprint() == before != fingerprint("2026-01-02")
    table.delete("id = 1")
    assert fingerprint() != before


def test_shards_hold_each_row_once(empty):
    for day in (1, 2, 3):
        empty.append(payments(day, [*range(100 * day, 100 * day + 100), 0]))

    shards = [ids_in(opened(empty.source()), (index, 3)) for index in range(3)]

    assert sorted(np.concatenate(shards)) == [0, 0, 0, *range(100, 400)]
    assert min(map(len, shards)) > 70


def test_each_reading_gives_the_rows_in_the_same_order(empty):
    for day in range(1, 9):
        empty.append(payments(day, range(10_000 * day, 10_000 * (day + 1))))

    readings = [read_table(opened(empty.source()), columns=names)["id"] for names in [["id"], None] * 4]

    assert all(reading.equals(readings[0]) for reading in readings)


def test_the_first_rows_come_before_the_last_file_is_opened(tmp_path):
    table = Iceberg(tmp_path)
    for day in (1, 2, 3):
        table.append(payments(day, [day]))
    chunks = opened(table.source()).chunks(Selection(columns=("id",)))

    next(chunks)
    for file in tmp_path.rglob("*.parquet"):
        file.unlink()

    with pytest.raises(DataError, match="FileNotFoundError"):
        list(chunks)


def test_rows_in_a_deletion_vector_are_left_out_and_change_the_fingerprint(tmp_path):
    """deltalake writes no vectors, so this log follows Delta's protocol by hand."""
    pq.write_table(pa.table({"id": [0, 1, 2, 3]}), tmp_path / "part.parquet")
    (tmp_path / "_delta_log").mkdir()
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    schema = {"type": "struct", "fields": [{"name": "id", "type": "long", "nullable": True, "metadata": {}}]}
    file = {"path": "part.parquet", "partitionValues": {}, "dataChange": True, "modificationTime": 0}
    file |= {"size": (tmp_path / "part.parquet").stat().st_size, "stats": '{"numRecords": 4}'}
    described = {"id": str(uuid4()), "format": {"provider": "parquet", "options": {}}, "configuration": {}}
    described |= {"schemaString": json.dumps(schema), "partitionColumns": []}

    def commit(version, **actions):
        lines = [json.dumps({name: action}) for name, action in actions.items()]
        (tmp_path / "_delta_log" / f"{version:020}.json").write_text("\n".join(lines))

    commit(
        0, protocol={"minReaderVersion": 3, "minWriterVersion": 7, **features}, metaData=described, add=file
    )
    before = opened(DeltaTable(tmp_path)).fingerprint()
    # One 32-bit roaring bitmap, whose one array holds the rows 1 and 2.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 2)
    vector = tmp_path / "deleted.bin"
    vector.write_bytes(
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    deleted = {"storageType": "p", "pathOrInlineDv": vector.as_uri(), "offset": 1, "cardinality": 2}
    commit(1, remove=file, add=file | {"deletionVector": deleted | {"sizeInBytes": len(bitmap)}})

    source = opened(DeltaTable(tmp_path))
    assert ids_in(source) == [0, 3]
    assert source.fingerprint() != before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"filters": {"week": 1}}, DataError, "has no column 'week'. Its columns are 'id'"),
        ({"filters": {"day": "monday"}}, ConfigurationError, "'monday', but a value of type date32"),
        ({"filters": {"day": None}}, ConfigurationError, "For any other condition, use where"),
        ({"filters": "day = 1"}, ConfigurationError, "filters of target is a str"),
        ({"where": "week >"}, DataError, "Check its name, its snapshot and the conditions"),
    ],
)
def test_a_mistake_is_named_and_not_retried(table, options, error, message):
    with pytest.raises(error, match=message):
        ids_in(opened(table.source(**options)))


def test_what_does_not_exist_is_not_retried(table, tmp_path):
    later, absent = table.source(), table.source()
    vars(later).update(version=99, snapshot_id=99)
    vars(absent).update(path=tmp_path / "absent", table="risk.absent")
    for source in (later, absent):
        with pytest.raises(DataError, match="cannot be read"):
            ids_in(opened(source))


def test_a_connection_names_an_iceberg_catalog(tmp_path, monkeypatch):
    table = Iceberg(tmp_path)
    table.append(payments(1, [0]))
    monkeypatch.setenv(
        "AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "generic", "host": table.options["uri"]})
    )

    assert ids_in(opened(table.source(conn_id="lake", options=None))) == [0]


@pytest.mark.parametrize(
    ("connection", "uri"),
    [
        ("https://127.0.0.1:8181/api", "https://127.0.0.1:8181/api"),
        ('{"conn_type": "generic", "host": "http://127.0.0.1", "port": 8181}', "http://127.0.0.1:8181"),
        ('{"conn_type": "generic", "host": "thrift://127.0.0.1", "port": 9084}', "thrift://127.0.0.1:9084"),
    ],
)
def test_an_iceberg_catalog_s_address_has_the_connection_s_port(monkeypatch, connection, uri):
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", connection)
    with mock.patch("pyiceberg.catalog.load_catalog") as load_catalog:
        assert opened(IcebergTable("risk.payments", conn_id="lake")).table
    load_catalog.assert_called_once_with("default", uri=uri)


def upload_payments(s3, folder):
    Delta(folder).append(payments(1, [0, 1]))
    for file in folder.rglob("*.*"):
        s3.put(f"s3://tables/{file.relative_to(folder)}", file.read_bytes())


@pytest.fixture
def s3():
    from moto.s3.models import s3_backends

    with running_s3() as server:
        yield server
    s3_backends.reset()  # The buckets outlive the server.


@pytest.fixture
def signers(s3, tmp_path, monkeypatch):
    """The key and the token of each request for the uploaded payments, on a worker that has a token."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Server

    answer, seen = Server.__call__, set()

    def noting(server, request, respond):
        key = request["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0]
        seen.add((key, request.get("HTTP_X_AMZ_SECURITY_TOKEN")))
        return answer(server, request, respond)

    upload_payments(s3, tmp_path)
    for name in ("AWS_SESSION_TOKEN", "AWS_TOKEN", "AWS_SECURITY_TOKEN"):
        monkeypatch.setenv(name, "dummy-worker")
    monkeypatch.setattr(Server, "__call__", noting)
    return seen


def storage_path(url, **options):
    module = import_module("airflow.sdk" if AIRFLOW_VERSION >= (3, 0) else "airflow.io.path")
    return module.ObjectStoragePath(url, **options)


@pytest.mark.parametrize("conn_id", [None, "aws_default"])
@pytest.mark.parametrize("token", [None, "dummy-own-token"])
def test_own_keys_are_not_mixed_with_a_connection_s_or_the_worker_s(s3, signers, monkeypatch, conn_id, token):
    connection = json.loads(s3.airflow_connection())
    connection["extra"]["aws_session_token"] = "dummy-session"
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(connection))
    url, at = "s3://tables/payments", {"endpoint_url": s3.endpoint}
    options = {"AWS_ACCESS_KEY_ID": "dummy-own", "AWS_SECRET_ACCESS_KEY": "dummy-too", "token": token, **at}
    of_path = {"key": "dummy-own", "secret": "dummy-too", "token": token, "client_kwargs": at}

    for source in (
        DeltaTable(url, conn_id=conn_id, options=options),
        DeltaTable(storage_path(url, **of_path), conn_id=conn_id),
        Files(storage_path(f"{url}/day=2026-01-01", **of_path), conn_id=conn_id),
    ):
        assert opened(source).fingerprint()
        assert ids_in(opened(source)) == [0, 1]
        assert signers == {("dummy-own", token)}
    assert os.environ["AWS_SESSION_TOKEN"] == "dummy-worker"
    with pytest.raises(ConfigurationError, match="option 'profile', which deltalake"):
        opened(DeltaTable(storage_path(url, profile="other", **at)))


def test_a_connection_s_keys_are_not_mixed_with_the_worker_s_token(s3, signers, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", s3.airflow_connection())

    for source in (DeltaTable("s3://lake@tables/payments"), "s3://lake@tables/payments/day=2026-01-01"):
        assert ids_in(opened(source)) == [0, 1]
        assert signers == {(ACCESS_KEY, None)}


@pytest.mark.parametrize("reader", ["pyarrow.PyArrowFileIO", "fsspec.FsspecFileIO"])
def test_an_iceberg_table_s_keys_are_not_mixed_with_the_worker_s_token(s3, signers, tmp_path, reader):
    table = Iceberg(tmp_path)
    table.options |= {
        "warehouse": "s3://tables/iceberg",
        "py-io-impl": f"pyiceberg.io.{reader}",
        "s3.endpoint": s3.endpoint,
        "s3.region": REGION,
        "s3.access-key-id": "dummy-own",
        "s3.secret-access-key": "dummy-too",
    }
    table.append(payments(1, [0, 1]))
    signers.clear()

    assert ids_in(opened(table.source())) == [0, 1]
    assert signers == {("dummy-own", None)}


def test_a_connection_opens_a_delta_table_on_s3(tmp_path, monkeypatch):
    with running_s3() as s3:
        upload_payments(s3, tmp_path)
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", s3.airflow_connection())

        assert ids_in(opened(DeltaTable("s3://tables/payments", conn_id="lake"))) == [0, 1]
        with pytest.raises(DataError, match="cannot be read"):
            ids_in(opened(DeltaTable("s3://lake@tables/absent")))


def test_a_gate_reads_each_day_in_shards_and_its_labels(empty, fraud, run_dag):
    for day, share, seed in ((1, SHIFTED, 7), (1, SHIFTED, 8), (2, SOURCE, 9)):
        empty.append(pa.Table.from_pandas(draw(1000, share, seed).assign(day=date(2026, 1, day))))
    target = empty.source(filters={"day": "{{ ds }}"})
    labels = LateLabels(empty.source(where="day < '2026-01-01'"), batch="day")
    with new_dag() as dag:
        LabelShiftTaskGroup(**fraud.arguments(target=target, labels=labels, shards=2, promote=True))

    result = run_dag(dag)

    assert result.state == "success"
    assert sum(result.xcom(("score_shard", index))["rows"] for index in (0, 1)) == 2000
    assert (fraud.aliases["champion"], target.filters) == ("2", {"day": "{{ ds }}"})


def test_the_command_line_reads_a_delta_table(fraud, tmp_path):
    table = Delta(tmp_path)
    table.append(draw(2000, SHIFTED, 7).drop(columns=LABEL).assign(day=1))
    model = fraud.registry.model_folder("fraud", "1")

    answer = labelshift(
        f"check --holdout {fraud.holdout} --target {table.path} --label {LABEL} --model {model}"
    )

    assert "label_shift" in answer.out, answer.err
