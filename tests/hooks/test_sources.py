import json
from importlib import import_module

import pandas as pd
import pendulum
import pytest
from airflow.timetables.interval import CronDataIntervalTimetable

from airflow_labelshift import Files, LateLabels, LoggedPredictions, SparkTable, Sql
from airflow_labelshift.compat import AIRFLOW_VERSION, DAG
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.sources import open_labels, open_source
from airflow_labelshift.sources import for_rendering
from tests.support.tables import read_table


def read(source, **context):
    return read_table(open_source(source, role="target", context=context))["x"].tolist()


def test_every_way_to_name_local_files(tmp_path):
    first, second = tmp_path / "a.csv", tmp_path / "b.csv"
    first.write_text("x\n1\n")
    second.write_text("x\n2\n")
    assert read(first) == read(str(first)) == read(f"file://{first}") == [1]
    assert read([second, first, second]) == [2, 1]
    assert read(Files(first, options={"names": ["x"], "skip": 1})) == [1]


def test_a_callable_is_called_only_when_it_is_read():
    calls = []

    def load(ds):
        calls.append(ds)
        return pd.DataFrame({"x": [ds]})

    logged = LoggedPredictions(load, prediction="x", model_version=3)
    source = open_source(for_rendering(logged), role="target", context={"ds": "2024-05-01"})
    assert (source.logged.model_version, source.fingerprint(), calls) == (3, None, [])
    assert read_table(source)["x"].tolist() == calls == ["2024-05-01"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "target is empty"),
        (" ", "target is empty"),
        ([], "an empty list of paths"),
        (pd.DataFrame({"x": [1]}), "target is a DataFrame"),
        (["a.csv", "s3://bucket/b.csv"], "paths in several stores"),
        (Files("a.csv", conn_id="lake"), "the connection 'lake' but a local path"),
        ("s3://key:hunter2@bucket/a.csv", r"credentials in its URL, s3://\*\*\*@bucket/a.csv"),
        ("https://127.0.0.1/a.csv?sig=hunter2", "credentials in its URL"),
        ("nosuch://bucket/a.csv", "which no installed provider reads"),
        (Sql("", conn_id="db"), "query of target is empty"),
        (Sql("SELECT 1", conn_id="db", parameters="hunter2"), "parameters of target are a str"),
        (Sql("SELECT 1", conn_id="not_sql"), "type 'generic', for which no SQL hook"),
        (SparkTable(""), "Spark table of target is empty"),
        (SparkTable("events", filters="day = 1"), "filters of target is a str"),
        (LoggedPredictions("a.csv", scores=[0, 1]), "Give the names of columns"),
        (LoggedPredictions("a.csv", scores=[]), "names no column of predictions"),
    ],
)
def test_a_bad_description_is_refused_without_its_secrets(monkeypatch, source, message):
    monkeypatch.setenv("AIRFLOW_CONN_NOT_SQL", json.dumps({"conn_type": "generic", "password": "hunter2"}))
    with pytest.raises(ConfigurationError, match=message) as raised:
        open_source(source, role="target")
    assert "hunter2" not in str(raised.value)


def test_a_refit_cannot_use_logged_predictions():
    with pytest.raises(ConfigurationError, match="a refit needs features"):
        open_source(LoggedPredictions("a.csv", scores="p"), role="train")


@pytest.mark.versions
def test_an_attached_store_is_read():
    from fsspec.implementations.memory import MemoryFileSystem

    class Archive(MemoryFileSystem):
        protocol = "archive"
        _strip_protocol = classmethod(lambda cls, path: "/" + path.removeprefix("archive://").strip("/"))

    Archive().pipe("archive://days/a.csv", b"x\n1\n")
    attach = import_module("airflow.sdk.io" if AIRFLOW_VERSION >= (3, 0) else "airflow.io.store").attach
    attach("archive", conn_id="cold", fs=Archive())

    assert read("archive://cold@days/") == read(Files("archive://days/a.csv", conn_id="cold")) == [1]
    with pytest.raises(ConfigurationError, match="or attach its file system"):
        read("archive://other@days/")


@pytest.mark.versions
@pytest.mark.parametrize("schedule", ["@daily", None, CronDataIntervalTimetable("@daily", "Asia/Tokyo")])
def test_the_dates_of_labels_are_those_of_the_dags_calendar(schedule):
    start = pendulum.datetime(2026, 1, 1, tz="Asia/Tokyo" if schedule in ("@daily", None) else "UTC")
    context = {"dag": DAG("daily", schedule=schedule, start_date=start)}

    late = open_labels(LateLabels("labelled", batch="day"), context)

    assert str(late.zone) == "Asia/Tokyo"
