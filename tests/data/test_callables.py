from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import scan
from airflow_labelshift.errors import ConfigurationError, DataError
from tests.support.tables import read_table

ROWS = {"Code ": ["007", "12"], "x": [0.5, 2.0], "unused": [1, 2]}
RESULTS = {
    "pandas": lambda: pd.DataFrame(ROWS),
    "pandas with an index": lambda: pd.DataFrame(ROWS).set_index("x"),
    "polars": lambda: pl.DataFrame(ROWS),
    "lazy polars": lambda: pl.LazyFrame(ROWS),
    "arrow table": lambda: pa.table(ROWS),
    "arrow batch": lambda: pa.record_batch(ROWS),
    "arrow stream": lambda: pa.table(ROWS).to_reader(max_chunksize=1),
    "several kinds": lambda: iter([pd.DataFrame(ROWS)[:1], pd.DataFrame(), pl.DataFrame(ROWS)[1:]]),
}


@pytest.mark.parametrize("function", RESULTS.values(), ids=RESULTS)
def test_every_kind_of_table_gives_the_same_frame(function):
    frame = read_table(CallableSource(function), columns=["code", "x"])
    pd.testing.assert_frame_equal(frame, pd.DataFrame({"code": ["007", "12"], "x": [0.5, 2.0]}))


def test_polars_categories_are_kept():
    frame = read_table(CallableSource(lambda: pl.DataFrame({"c": ["b", "a"]}, schema={"c": pl.Categorical})))
    assert frame["c"].dtype == "category"
    assert frame["c"].tolist() == ["b", "a"]


def test_a_generator_is_called_once_and_read_as_it_goes():
    made = []

    def parts():
        for number in range(3):
            made.append(number)
            yield pa.table({"x": np.zeros(50_000)})

    source = CallableSource(parts)
    assert made == []
    assert scan(source.started(), Selection(others=True), lambda tables: [len(made) for _ in tables]) == [
        1,
        2,
        3,
    ]


def test_a_function_gets_the_context_values_that_it_names():
    def load(token, ds, run_id, limit=5):
        return pd.DataFrame({"got": [token, ds, run_id, str(limit)]})

    context = {"ds": "2024-05-01", "run_id": "manual", "ti": object()}
    source = CallableSource(partial(load, "hunter2", run_id="mine"), context)
    assert read_table(source)["got"].tolist() == ["hunter2", "2024-05-01", "mine", "5"]
    assert source.description == "the result of load()"
    assert read_table(CallableSource(lambda **all: pd.DataFrame({"got": list(all)}), context))[
        "got"
    ].tolist() == list(context)
    with pytest.raises(ConfigurationError, match="needs the argument 'ds', which this run's context lacks"):
        read_table(CallableSource(lambda ds: None, {}))


def test_only_a_function_that_knows_of_shards_can_be_sharded():
    def rows(function):
        tables = scan(CallableSource(function).started(), Selection(others=True), list, shard=(1, 3))
        return tables[0]["x"].to_pylist()

    assert rows(lambda shard_index, shard_count: pa.table({"x": range(shard_index, 8, shard_count)})) == [
        1,
        4,
        7,
    ]
    with pytest.raises(ConfigurationError, match="Every shard would read all"):
        rows(lambda: pa.table({"x": range(8)}))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "Found a NoneType as the result of"),
        ("a.csv", "Found a str"),
        (np.zeros((2, 2)), "Found a ndarray"),
        (pd.Series([1]), "Found a Series"),
        (pl.Series([1]), "Found a Series"),
        (pa.chunked_array([[1]]), "Found a ChunkedArray"),
        ([pd.DataFrame({"x": [1]}), {"x": 1}], "Found a dict as table 2"),
        (pd.DataFrame({"x": [1, 2.5, "?"]}), r"row 3: column 'x' holds '\?'"),
        ([pd.DataFrame({"x": [1]}), pd.DataFrame({"x": ["a"]})], "table 2 .* 'x' is of type string"),
    ],
)
def test_bad_results(result, message):
    with pytest.raises(DataError, match=message):
        read_table(CallableSource(lambda: result))
