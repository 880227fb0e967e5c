import sqlite3
from contextlib import closing

import pytest
import sqlalchemy

from airflow_labelshift import Sql
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.sql import SqlSource
from airflow_labelshift.errors import ConfigurationError, DataError
from tests.support.tables import read_table

INJECTION = "x' OR '1'='1"


@pytest.fixture
def query(tmp_path):
    path = tmp_path / "rows.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE rows (id INTEGER, day TEXT, amount REAL)")
        rows = [(1, "mon", 0.5), (2, "mon", None), (3, INJECTION, 2), (4, "tue", "lots")]
        database.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows)
    return lambda text, parameters=None: SqlSource(
        Sql(text, conn_id="db", parameters=parameters), lambda: sqlalchemy.create_engine(f"sqlite:///{path}")
    )


@pytest.mark.parametrize(
    ("condition", "parameters", "ids"),
    [
        ("day = :day", {"day": "mon"}, [1, 2]),
        ("day = :day", {"day": INJECTION}, [3]),
        ("day IN :days", {"days": ["mon", "tue"]}, [1, 2, 4]),
        ("day = ?", ["tue"], [4]),
        ("day LIKE 't%' OR day = ' :x'", None, [4]),
        ("day = :day", {"day": "sun"}, []),
    ],
)
def test_parameters_are_bound(query, condition, parameters, ids):
    assert (
        read_table(query(f"SELECT * FROM rows WHERE {condition}", parameters), columns=["ID"])["ID"].tolist()
        == ids
    )


def test_a_query_shards_by_its_own_condition(query):
    source = query("SELECT id FROM rows WHERE id % :shard_count = :shard_index")
    selection = Selection(columns=("id",))
    assert [chunk.table["id"].to_pylist() for chunk in source.chunks(selection, (1, 2))] == [[1, 3]]
    assert read_table(source)["id"].tolist() == [1, 2, 3, 4]
    with pytest.raises(ConfigurationError, match="Every shard would read all"):
        list(query("SELECT id FROM rows").chunks(selection, (1, 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SELECT amount FROM rows", "on connection 'db', row 4: column 'amount' holds 'lots'"),
        ("SELECT id FROM rows WHERE 0", "has no column 'amount'"),
        ("SELECT amount, amount FROM rows", "more than once"),
        ("SELECT * FROM absent", "failed: no such table: absent"),
        ("DELETE FROM rows", "returns no table"),
    ],
)
def test_bad_queries_are_explained_and_change_nothing(query, text, message):
    with pytest.raises(DataError, match=message):
        read_table(query(text), columns=["amount"])
    assert len(read_table(query("SELECT id FROM rows"))) == 4
