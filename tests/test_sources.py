from functools import partial

import pytest

from airflow_labelshift import Files, LoggedPredictions, SparkTable, Sql
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.sources import for_rendering


def load(token):
    raise AssertionError("describing a source must not read it")


@pytest.mark.parametrize(
    "source",
    [
        Files("s3://key:hunter2@bucket/a.csv"),
        Files(["https://host/a.csv?sig=hunter2&x=1"]),
        Files("s3://key:hun/ter@hunter2@bucket/a.csv"),
        Sql("SELECT decrypt(x, 'hunter2')", conn_id="db", parameters={"key": "hunter2"}),
        SparkTable(
            "events", filters={"key": "hunter2"}, config={"spark.hadoop.fs.s3a.secret.key": "hunter2"}
        ),
        LoggedPredictions("s3://key:hunter2@bucket/a.csv", scores="p"),
        LoggedPredictions(["s3://key:hunter2@bucket/a.csv"], scores="p"),
        LoggedPredictions(partial(load, "hunter2"), scores="p"),
    ],
)
def test_what_airflow_stores_and_shows_holds_no_secret_or_address(source):
    assert "hunter2" not in repr(source)
    assert " at 0x" not in repr(source)


def test_a_glob_and_a_connection_in_a_url_stay_visible():
    assert (
        repr(Files("s3://lake@bucket/2024-??/day=1/*.csv")) == "Files(s3://lake@bucket/2024-??/day=1/*.csv)"
    )


def test_rendering_a_copy_leaves_the_description_for_the_next_run():
    original = LoggedPredictions(Files("{{ ds }}.csv"), scores="p")
    for_rendering(original).source.path = "2024-05-01.csv"
    assert original.source.path == "{{ ds }}.csv"


def test_logged_predictions_need_a_column_and_a_plain_source():
    with pytest.raises(ConfigurationError, match="names no column"):
        LoggedPredictions("a.csv")
    with pytest.raises(ConfigurationError, match="holds another"):
        LoggedPredictions(LoggedPredictions("a.csv", scores="p"), scores="p")
