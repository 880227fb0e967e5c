"""Outcomes joined to rows by id."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_labelshift import Sql
from airflow_labelshift.data import open_files
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.data.ids import hash_ids
from airflow_labelshift.data.late import LateSource, total
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.sql import SqlSource
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.predictions import Measurement

MEASUREMENT = Measurement((0, 1), label="fraud")
SELECTION = Selection(columns=("id", "day", "x"), types={"id": "id", "day": "label"})
LONG = 2**60
UUIDS = [UUID(int=2**127 + 0xABC * number) for number in range(3)]


def table(**columns):
    return CallableSource(lambda: pd.DataFrame(columns))


def arrow(**columns):
    return CallableSource(lambda: pa.table(columns))


def csv(folder, name, text):
    (folder / name).write_text(text)
    return open_files(folder / name)


def joined(rows, outcomes, **options):
    return LateSource(rows, "day", outcomes=outcomes, id="id", **options)


def labels_of(late, **options):
    return late.read_all(SELECTION, MEASUREMENT, {"a": "a"}, **options)["a"].labels.tolist()


def rows_with(ids):
    return table(id=ids, day="a", x=1.0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([5, 7, 9], [7]),
        ([5, 7, 9], ["7", "A9"]),
        ([5, 7, 9], [" 7 "]),
        ([5, 7, 9], ["007"]),
        ([5, 7, 9], ["7.0"]),
        ([5, 7, 9], [7.0, np.nan]),
        ([5, 7, 9], [Decimal("7.00")]),
        ([5, 7000, 9], ["7,000"]),
        ([5, 12345678, 9], ["1.2345678E7"]),
        ([5.0, 7.0, np.nan], [7]),
        (["005", "007", "x"], [7]),
        (["7", "007", "07"], ["007"]),
        (["a7", "A7", "NULL"], ["A7", "NULL"]),
        (pd.Categorical(["5", "7", "9"]), np.array([7], np.uint8)),
        (pd.array([LONG, LONG + 1, None], "Int64"), [str(LONG + 1)]),
        (np.array([5, 2**63 + 1, 2**63], np.uint64), [Decimal(2**63 + 1)]),
        (UUIDS, [str(UUIDS[1]).upper()]),
        ([each.hex for each in UUIDS], [UUIDS[1]]),
    ],
)
def test_ids_match_however_they_are_stored(ours, theirs):
    assert labels_of(joined(rows_with(ours), table(id=theirs, fraud=1))) == [-1, 1, -1]


def test_a_spreadsheet_may_have_dropped_the_leading_zeros_of_either_side(tmp_path):
    outcomes = csv(tmp_path, "outcomes.csv", "ID;Fraud\n7;1\n;0\n")
    rows = csv(tmp_path, "rows.csv", "id,day,x\n5,a,1\n7,a,1\n9,a,1\n")

    assert labels_of(joined(rows_with(["005", "007", "009"]), outcomes)) == [-1, 1, -1]
    assert labels_of(joined(rows, table(id=["007"], fraud=1))) == [-1, 1, -1]


def test_ids_that_turn_to_text_part_way_still_match():
    parts = [pd.DataFrame({"id": ids, "day": "a", "x": 1.0}) for ids in ([5, 7], ["B9", "C1"])]

    assert labels_of(joined(CallableSource(lambda: parts), table(id=["7", "B9"], fraud=[1, 0]))) == [
        -1,
        1,
        0,
        -1,
    ]


@pytest.mark.parametrize("ids", [[float(LONG)], np.array([2**24 + 2], np.float32), ["1.15292E+18"]])
def test_ids_that_have_lost_digits_are_refused(ids):
    with pytest.raises(DataError, match=r"'id' .* have lost digits"):
        labels_of(joined(rows_with([LONG]), table(id=ids, fraud=1)))


@pytest.mark.parametrize(
    ("day", "labels"), [(1, [-1, -1, -1]), (2, [0, 1, -1]), (3, [1, 1, -1]), (9, [1, -1, 0])]
)
def test_the_latest_outcome_known_by_then_wins(tmp_path, day, labels):
    lines = ["1,1,2026-01-03", "1,0,2026-01-02", "2,,2026-01-05", "2,1,2026-01-02", "3,0,2026-01-04"]
    outcomes = csv(tmp_path, "outcomes.csv", "\n".join(["id,fraud,at", *lines]))
    now = datetime(2026, 1, day, tzinfo=UTC).timestamp()

    assert labels_of(joined(rows_with([1, 2, 3]), outcomes, known_at="at", now=now)) == labels


@pytest.mark.parametrize(
    "known_at",
    [
        "2026-01-02T01:00:00+01:00",
        pd.Timestamp("2026-01-02 09:00", tz="Asia/Tokyo"),
        datetime(2026, 1, 2).date(),
        20260102,
        "20260102.0",
        "2026-01-02 00:00:00 UTC",
        pd.Categorical(["2026-01-02"]),
    ],
)
def test_the_time_of_an_outcome_is_read_in_any_type(known_at):
    late = joined(rows_with([1]), table(id=[1], fraud=1, at=known_at), known_at="at")

    assert late.known_outcomes(MEASUREMENT).known_at.tolist() == [
        datetime(2026, 1, 2, tzinfo=UTC).timestamp()
    ]


def test_what_is_amiss_with_the_ids_is_counted():
    late = joined(rows_with([1, 2, 2, 3]), table(id=[1, 1, 2, 2, 8, None], fraud=[0, 1, 1, 1, 1, 1]))

    outcomes, count = late.known_outcomes(MEASUREMENT), total(late.survey(SELECTION, MEASUREMENT, {}))["a"]

    assert (len(outcomes), outcomes.superseded, outcomes.disputed, outcomes.without_id) == (3, 2, 1, 1)
    assert (count.rows, count.labelled, count.repeated) == (4, 3, 1)
    assert labels_of(late) == [1, 1, -1]


def test_rows_with_a_blank_id_are_no_copies_of_each_other():
    assert labels_of(joined(rows_with(["a", "", " ", ""]), table(id=["a"], fraud=1))) == [1, -1, -1, -1]


def test_an_id_that_has_a_row_and_an_outcome_in_each_batch_is_refused():
    ids = np.tile(np.arange(20), 2)
    monthly, twice = (table(id=ids, day=np.repeat(days, 20), x=1.0) for days in (["a", "b"], ["a", "a"]))
    differing, alike = table(id=ids, fraud=np.repeat([0, 1], 20)), table(id=ids, fraud=1)

    with pytest.raises(DataError, match="20 values of 'id' have rows in several batches"):
        joined(monthly, differing).survey(SELECTION, MEASUREMENT, {})
    for late in (joined(monthly, alike), joined(twice, differing)):
        assert sum(each.repeated for each in total(late.survey(SELECTION, MEASUREMENT, {})).values()) == 20


def test_a_sample_of_a_large_batch_keeps_its_totals_and_mostly_its_rows():
    ids = np.arange(300_000)
    rows = arrow(id=ids, day=pa.repeat("a", len(ids)), x=ids * 1.0, chance=(ids % 10 > 0) * 1.0)
    selection = replace(SELECTION, columns=(*SELECTION.columns, "chance"))

    first, second = (
        joined(rows, table(id=ids[1:until:100], fraud=1), chance="chance").read_all(
            selection, MEASUREMENT, {"a": "a"}, limit=20_000
        )["a"]
        for until in (200_000, 220_000)
    )

    assert (first.rows, first.count, len(first.labels)) == (300_000, 2000, pytest.approx(20_000, rel=0.05))
    assert first.repeats[first.labels == 1].sum() == pytest.approx(2000)
    assert first.repeats[first.chances == 0].sum() == pytest.approx(30_000)
    assert second.features["id"].isin(first.features["id"]).mean() > 0.95


def test_a_chance_above_one_is_refused():
    rows = table(id=[1, 2], day="a", x=1.0, chance=[1, 2])
    selection = replace(SELECTION, columns=(*SELECTION.columns, "chance"))

    with pytest.raises(DataError, match=r"'chance' .* is 2"):
        joined(rows, table(id=[2], fraud=1), chance="chance").read_all(selection, MEASUREMENT, {"a": "a"})


HOSTILE = "x' OR '1'='1 \\ 100% :day ?"


@pytest.fixture
def database(tmp_path):
    """Opens a query, and lists the ids of the rows that are fetched."""
    path, fetched = tmp_path / "rows.db", []
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute('CREATE TABLE scored (id, "The ""day"" %", x)')
        connection.executemany(
            "INSERT INTO scored VALUES (?, ?, ?)", [(1, "a", 1), (2, HOSTILE, 2), (3, "c", 3)]
        )

    class Counting(SqlSource):
        def chunks(self, *arguments):
            for chunk in super().chunks(*arguments):
                fetched.extend(chunk.table["id"].to_pylist())
                yield chunk

    def opened(text, parameters=None):
        return Counting(Sql(text, conn_id="db", parameters=parameters), lambda: sqlite3.connect(path))

    return opened, fetched


@pytest.mark.parametrize(
    ("query", "parameters", "read"),
    [
        ("SELECT * FROM scored; ", None, [2]),
        ("SELECT * FROM scored WHERE x < :most ORDER BY x -- all", {"most": 9}, [2]),
        ("WITH few AS (SELECT * FROM scored WHERE x < ?) SELECT * FROM few", [9], [2]),
        ("SELECT * FROM scored; -- no subquery ends so", None, [1, 2, 3]),
    ],
)
def test_a_query_is_read_only_for_the_batches_that_are_open(database, query, parameters, read):
    (opened, fetched), day = database, 'the "day" %'
    selection = Selection(columns=("id", day, "x"), types={"id": "id"})

    def late(ids):
        return LateSource(opened(query, parameters), day, outcomes=table(id=ids, fraud=1), id="id")

    before = late([1]).survey(selection, MEASUREMENT, {})
    fetched.clear()
    after = total(late([1, 2]).survey(selection, MEASUREMENT, before, closed={"a", "c"}))

    assert fetched == read
    assert {name: count.labelled for name, count in after.items()} == {"a": 1, HOSTILE: 1, "c": 0}
    fetched.clear()
    assert late([2]).read_all(selection, MEASUREMENT, {HOSTILE: "b"})["b"].labels.tolist() == [1]
    assert fetched == read


def test_a_file_of_closed_batches_is_not_read_when_the_outcomes_change(tmp_path, caplog):
    for number, day in enumerate("ab"):
        csv(tmp_path, f"{day}.csv", f"id,day,x\n{number},{day},1\n")
    before = joined(open_files(tmp_path), table(id=[0], fraud=1)).survey(SELECTION, MEASUREMENT, {})

    caplog.clear()
    with caplog.at_level("INFO", "airflow_labelshift"):
        late = joined(open_files(tmp_path), table(id=[0, 1], fraud=1))
        after = total(late.survey(SELECTION, MEASUREMENT, before, closed={"a"}))

    assert ("a.csv" in caplog.text, "b.csv" in caplog.text) == (False, True)
    assert [after[day].labelled for day in "ab"] == [1, 1]


def test_texts_hash_alike_wherever_they_lie_and_apart_from_each_other():
    texts = ["", "é", *(f"{'x' * (number % 30)}{number}" for number in range(100_000))]

    hashes = hash_ids(pa.chunked_array([texts]))

    assert len(set(hashes)) == len(texts)
    assert (hash_ids(pa.chunked_array([pa.array(texts[::-1])[5:]])) == hashes[::-1][5:]).all()
