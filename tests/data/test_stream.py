import logging

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.data import open_files, source, stream, text
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import scan, to_frame
from airflow_labelshift.errors import DataError
from tests.support.tables import read_table

EVERYTHING = Selection(others=True)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(source, "_MAX_ROWS", 20)
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 300)


def frames_of(readable):
    return scan(readable, EVERYTHING, lambda tables: [to_frame(table) for table in tables])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_what_only_the_last_row_shows_sets_the_type_of_every_chunk(tmp_path, suffix):
    rows = [{"whole": 1, "gap": 1, "fraction": 1, "late": None, "flag": True, "code": "12"}] * 39
    rows.append({"whole": 2, "gap": None, "fraction": 0.5, "late": "text", "flag": None, "code": "007"})
    saved, path = pd.DataFrame(rows, dtype=object), tmp_path / f"rows{suffix}"
    path.write_text(
        saved.to_csv(index=False) if suffix == ".csv" else saved.to_json(orient="records", lines=True)
    )

    frames = frames_of(open_files(path))
    assert len(frames) > 1
    expected = pd.DataFrame(rows).astype({"flag": float})
    assert all(frame.dtypes.equals(expected.dtypes) for frame in frames)
    pd.testing.assert_frame_equal(pd.concat(frames, ignore_index=True), expected)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_late_category_among_numbers_needs_the_column_declared_text(tmp_path, suffix):
    saved, path = pd.DataFrame({"children": [1] * 200 + ["3+", 2], "x": 1}), tmp_path / f"rows{suffix}"
    path.write_text(
        saved.to_csv(index=False) if suffix == ".csv" else saved.to_json(orient="records", lines=True)
    )
    with pytest.raises(DataError, match=r"line 20[12]: column 'children' holds '3\+'"):
        read_table(open_files(path))
    declared = open_files(path, options={"types": {"children": "text"}})
    assert read_table(declared)["children"].tolist() == ["1"] * 200 + ["3+", "2"]


def test_parquet_files_of_days_with_and_without_gaps_agree(tmp_path):
    pd.DataFrame({"n": np.arange(30, dtype="int32")}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"n": [np.nan, 1]}).to_parquet(tmp_path / "2.parquet")
    assert {str(frame["n"].dtype) for frame in frames_of(open_files(tmp_path))} == {"float64"}


def test_a_used_up_iterator_is_not_taken_for_a_smaller_batch():
    parts = iter([pd.DataFrame({"n": range(30)}), pd.DataFrame({"n": [0.5]})])
    with pytest.raises(DataError, match="type of 'n' changes part-way"):
        frames_of(CallableSource(lambda: parts))


def test_large_tables_are_cut_and_small_ones_joined():
    def parts():
        yield pd.DataFrame({"n": range(50)})
        yield from (pd.DataFrame({"n": [n]}) for n in range(50, 62))

    frames = frames_of(CallableSource(parts))
    assert [len(frame) for frame in frames] == [20, 20, 10, 5, 5, 2]
    assert pd.concat(frames)["n"].tolist() == list(range(62))


def test_categories_that_differ_between_parts_are_united():
    parts = [pd.DataFrame({"city": pd.Categorical([city])}) for city in ("Oslo", "Rome")]
    cities = read_table(CallableSource(lambda: parts))["city"]
    assert cities.tolist() == cities.cat.categories.tolist() == ["Oslo", "Rome"]


def test_progress_is_logged(caplog, monkeypatch):
    monkeypatch.setattr(stream, "_SECONDS_BETWEEN_REPORTS", 0)

    def days():
        return [pd.DataFrame({"n": range(20)})] * 2

    with caplog.at_level(logging.INFO, logger=stream.log.name):
        frames_of(CallableSource(days))
    assert caplog.messages[0] == "Read 20 rows of the result of days() so far"
    assert caplog.messages[-1] == "Read all 40 rows of the result of days()"
