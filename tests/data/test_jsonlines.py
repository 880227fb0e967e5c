import gzip

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.data import open_files, text
from airflow_labelshift.errors import DataError
from tests.support.tables import read_table

CLEAN = '{"n": 1, "x": 0.5, "a/b": "007", "ok": true}\n{"n": 2, "x": 3, "a/b": "12", "ok": false}\n'
EXPECTED = pd.DataFrame({"n": [1, 2], "x": [0.5, 3.0], "a/b": ["007", "12"], "ok": [True, False]})


def read(tmp_path, content, name="batch.jsonl", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(open_files(tmp_path / name), **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n  \r\n").encode("utf-8-sig"),
        CLEAN.replace('"x"', '" X "'),
        CLEAN.encode("utf-16"),
        CLEAN.replace("}", ', "unused": [-Infinity, NaN]}'),
        CLEAN.replace('{"n": 2, "x": 3,', '{"extra": {"x": [9]}, "x": 3, "n": 2,'),
    ],
)
def test_values_keep_their_json_types(tmp_path, content):
    pd.testing.assert_frame_equal(read(tmp_path, content, columns=list(EXPECTED)), EXPECTED)


def test_gzip_and_all_columns(tmp_path):
    pd.testing.assert_frame_equal(read(tmp_path, gzip.compress(CLEAN.encode()), "b.ndjson.gz"), EXPECTED)


def test_null_nan_and_an_absent_key_are_gaps_wherever_the_file_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 5)
    content = '{"id": 1}\n{"id": 2, "x": 1}\n{"id": 3, "x": null}\n{"id": 4, "x": NaN}\n{"id": 5}\n'
    np.testing.assert_array_equal(
        read(tmp_path, content, columns=["x"])["x"], [np.nan, 1, np.nan, np.nan, np.nan]
    )


def test_a_number_is_not_taken_for_a_time(tmp_path):
    with pytest.raises(DataError, match=r"line 1: column 'at' holds '1714521600000', but a time .* %Q"):
        read(tmp_path, '{"at": 1714521600000}\n', types={"at": "datetime"})


def test_lists_are_kept(tmp_path):
    assert np.stack(read(tmp_path, '{"p": [0.25, 0.75]}\n{"p": [1, 0]}\n')["p"]).tolist() == [
        [0.25, 0.75],
        [1, 0],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '\n{"n": 3, "x', "batch.jsonl, line 4 is not valid JSON"),
        (CLEAN.replace("}", ', "unused": [nan, -inf, NaN,], }'), "line 1 is not valid JSON"),
        ('{"t": "banana \\" inf,]",}', "line 1 is not valid JSON"),
        (CLEAN + "[1, 2]\n", "line 3 is not an object"),
        (CLEAN + "null\n", "line 3 is not an object"),
        ('[\n{"n": 1}\n]\n', "line 1 is not valid JSON.*plain JSON"),
        (CLEAN + '\n{"n": 3, "x": "many"}\n', "line 4: column 'x' holds 'many'"),
        (CLEAN + '{"n": 3, "X": 1}\n', "both the keys 'x' and 'X'"),
        (CLEAN + '{"n": 3, "x": "\\ud83d"}\n', "line 3 is not valid JSON"),
        ('{"n": 1}\n', "has no column 'x'"),
        ("{}\n", "has no column 'n', 'x'"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, columns=["n", "x"])
