import sqlite3
from contextlib import closing

import pytest

from airflow_labelshift import Sql
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.sql import Driver, SqlSource, bind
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
        Sql(text, conn_id="db", parameters=parameters), lambda: sqlite3.connect(path)
    )


@pytest.mark.parametrize(
    ("condition", "parameters", "ids"),
    [
        ("day = :day", {"day": "mon"}, [1, 2]),
        ("day = :day", {"day": INJECTION}, [3]),
        ("day IN :days", {"days": ["mon", "tue"]}, [1, 2, 4]),
        ("day IN (:days)", {"days": ["mon", "tue"]}, [1, 2, 4]),
        ("day IN( :day ) OR id IN (:n, 1)", {"day": "tue", "n": 2}, [1, 2, 4]),
        ("day = ?", ["tue"], [4]),
        ("day LIKE 't%' OR day = ' :x'", None, [4]),
        ("day = :day", {"day": "sun"}, []),
        ("day IN :days OR day = :day;", {"days": [], "day": "tue"}, [4]),
        ("day NOT IN :days", {"days": []}, [1, 2, 3, 4]),
        ("day = :day -- see :ticket, or it's :day\n OR day = ' :day' /* :x */", {"day": "tue"}, [4]),
    ],
)
def test_parameters_are_bound(query, condition, parameters, ids):
    assert (
        read_table(query(f"SELECT * FROM rows WHERE {condition}", parameters), columns=["ID"])["ID"].tolist()
        == ids
    )


def test_a_query_from_a_file_may_start_with_a_byte_order_mark():
    assert bind("\ufeffSELECT 1;\r\n", None, Driver()) == ("SELECT 1",)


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


@pytest.mark.parametrize(
    ("paramstyle", "statement", "values"),
    [
        ("qmark", "a % 2 = ? AND b IN (?, ?) OR c = ?", (1, "x", "y", 1)),
        ("format", "a %% 2 = %s AND b IN (%s, %s) OR c = %s", (1, "x", "y", 1)),
        ("numeric", "a % 2 = :1 AND b IN (:2, :3) OR c = :4", (1, "x", "y", 1)),
        ("named", "a % 2 = :n AND b IN (:s__0, :s__1) OR c = :n", {"n": 1, "s__0": "x", "s__1": "y"}),
        (
            "pyformat",
            "a %% 2 = %(n)s AND b IN (%(s__0)s, %(s__1)s) OR c = %(n)s",
            {"n": 1, "s__0": "x", "s__1": "y"},
        ),
    ],
)
def test_each_style_of_placeholder(paramstyle, statement, values):
    parameters = {"n": 1, "s": ["x", "y"], "unused": 2}
    bound = bind("a % 2 = :n AND b IN :s OR c = :n", parameters, Driver(paramstyle=paramstyle))
    assert bound == (statement, values)


@pytest.mark.parametrize(
    ("text", "backslashes"),
    [
        ("parse_json(x):day, x:day, x['k']:day, \"x\":day, x::day, :other", False),
        (r"'C:\' || ' :day'", False),
        (r"'it\'s :day'", True),
        (r"E'it\'s :day'", False),
        ("$$ :day $$ || $a$ $$ :day $a$", False),
        ('"a :day", `b :day`', False),
    ],
)
def test_a_colon_that_is_no_parameter_stays(text, backslashes):
    driver = Driver(paramstyle="qmark", backslashes=backslashes)
    assert bind(f"{text}, :day::date, 'x'", {"day": 1}, driver) == (f"{text}, ?::date, 'x'", (1,))


def test_in_needs_a_list(query):
    with pytest.raises(ConfigurationError, match="'days' follows IN, but is a str"):
        read_table(query("SELECT * FROM rows WHERE day IN :days", {"days": "mon"}))
