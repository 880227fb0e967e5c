import csv
import re
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_labelshift.data import open_files
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.data.delimited import escape
from airflow_labelshift.data.listing import LocalFiles
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import scan, stack
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.errors import ConfigurationError, DataError
from tests.support.tables import read_table

TEXTS = [
    "=1+1",
    "@united",
    "-",
    "+44 20",
    "-2+3",
    " =A1",
    "\t=A1",
    "a;=A1",
    "a\n- b",
    "'=x",
    "'-5",
    "it's",
    "é",
]


def written(path, table, exact=()):
    Destination(LocalFiles(), str(path)).write(table, exact=exact)
    return open_files(path)


def test_no_cell_or_header_of_a_csv_file_can_be_taken_for_a_formula(tmp_path):
    written(tmp_path / "out.csv", pa.table({"=text": TEXTS, "list": [[text] for text in TEXTS]}))

    content = (tmp_path / "out.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    for delimiter in ",;\t":
        rows = csv.reader(content.decode("utf-8-sig").splitlines(), delimiter=delimiter)
        assert not [cell for row in rows for cell in row if re.match(r"\s*[-=+@]", cell)]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_what_is_written_reads_back_as_it_was(tmp_path, suffix):
    n, noon = len(TEXTS), datetime(2026, 1, 2, 12, tzinfo=UTC)
    numbers = [-1e-7, -0.1 - 0.2, float("-inf"), *range(n - 4), float("nan")]
    table = pa.table({"@text": TEXTS, "x": numbers, "n": [-3] * n, "ok": [True] * n, "at": [noon] * n})

    source = written(tmp_path / "new" / f"out.{suffix}", table)

    for columns in (None, table.column_names):
        frame = read_table(source, columns=columns, escaped=True, types={"at": "datetime"})
        assert frame["@text"].tolist() == TEXTS
        assert frame["x"].tolist()[:-1] == numbers[:-1]
        assert frame["x"].isna().iloc[-1]
        assert (frame["n"][0], frame["ok"][0], frame["at"][0].hour) == (-3, True, 12)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [f"out.{suffix}"]
    with pytest.raises(DataError, match="has no column '=absent'"):
        read_table(source, columns=["x", "=absent"], escaped=True)


def test_a_negative_number_that_was_read_as_text_is_left_a_number():
    assert [escape(text) for text in ("-5", "-1,5", "-2e-3")] == ["-5", "-1,5", "-2e-3"]


@settings(deadline=None)
@given(text=st.text("'\"=-+@;\t\n 5a\uff1d", min_size=1, max_size=8))
def test_any_escaped_text_is_restored(tmp_path_factory, text):
    source = written(tmp_path_factory.mktemp("csv") / "out.csv", pa.table({"id": [1], "text": [text]}))

    (chunk,) = source.chunks(Selection(columns=("id", "text"), escaped=True))

    assert chunk.table["text"].to_pylist() == [text]


def test_an_input_that_text_cannot_hold_is_refused_and_any_other_column_is_kept(tmp_path):
    table = pa.table({"scores": [[0.5, 0.5]], "key": [b"\x01\xff"]})

    assert read_table(written(tmp_path / "out.csv", table)).iloc[0].tolist() == ["[0.5, 0.5]", "01ff"]
    for name, suffix in (("scores", "csv"), ("key", "jsonl")):
        with pytest.raises(ConfigurationError, match=rf"'{name}' is of type .* Name a \.parquet file"):
            written(tmp_path / f"refused.{suffix}", table, exact=[name])


def test_whole_rows_stay_together_when_types_change_part_way():
    long = 2**60 + 1
    parts = [
        pa.table({"id": [long, None] * 20_000, "x": range(40_000), "code": [1] * 40_000}),
        pa.table({"X": [0.5], "id": [long + 2], "code": ["a"]}),
    ]

    table = scan(
        CallableSource(lambda: parts),
        Selection(columns=("x",)),
        lambda stream: stack([rows for _, rows in stream.whole_rows()]),
        whole=True,
    )

    assert table.take([39_998, 39_999, 40_000]).to_pydict() == {
        "id": [long, None, long + 2],
        "x": [39_998, 39_999, 0.5],
        "code": ["1", "1", "a"],
    }
