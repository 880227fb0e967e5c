import gzip
import os
import re
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_labelshift.data import open_files
from airflow_labelshift.data.files import FileSource
from airflow_labelshift.data.listing import LocalFiles
from airflow_labelshift.data.source import Selection
from airflow_labelshift.errors import ConfigurationError, DataError
from tests.support.tables import read_table


def write(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        pd.DataFrame(columns).to_csv(path, index=False)
    elif path.suffix == ".jsonl":
        pd.DataFrame(columns).to_json(path, orient="records", lines=True)
    else:
        pq.write_table(pa.table(columns), path, row_group_size=row_group_size, compression="none")
    return path


def read(path, **options):
    return read_table(open_files(path), **options).to_dict("list")


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "day=*", "*/part-[0-9].parquet"])
def test_a_folder_or_glob_leaves_out_what_writers_add(tmp_path, pattern):
    write(tmp_path / "day=1" / "part-0.parquet", x=[1, 2])
    write(tmp_path / "day=2" / "part-0.parquet", X=[3])
    write(tmp_path / "_temporary" / "part-1.parquet", x=[99])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "day=1" / ".part-0.parquet.crc").touch()
    assert read(tmp_path / pattern) == {"x": [1, 2, 3]}
    assert read(tmp_path / pattern, columns=["x", "day"]) == {"x": [1, 2, 3], "day": [1, 1, 2]}


@pytest.mark.parametrize("hidden", [".day=1.old", "_day=1", "day=1/.hour=2"])
@pytest.mark.parametrize("pattern", ["", "**/*.csv"])
def test_a_hidden_partition_is_passed_over(tmp_path, hidden, pattern):
    write(tmp_path / "day=1" / "a.csv", x=[1])
    write(tmp_path / hidden / "a.csv", x=[99])
    assert read(tmp_path / pattern) == {"x": [1]}


def test_a_partition_column_may_start_with_an_underscore(tmp_path):
    write(tmp_path / "_day=1" / "a.parquet", x=[1])
    assert read(tmp_path, columns=["x", "_day"]) == {"x": [1], "_day": [1]}


@pytest.mark.parametrize("pattern", ["", "day=1", "day=1/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize("written_to", ["", "day=1"])
def test_a_folder_that_is_still_being_written_is_refused(tmp_path, pattern, written_to):
    write(tmp_path / "day=1" / "part-0.parquet", x=[1])
    (tmp_path / written_to / "_temporary" / "0").mkdir(parents=True)
    with pytest.raises(DataError, match="has a _temporary folder and no _SUCCESS"):
        read(tmp_path / pattern)
    (tmp_path / written_to / "_SUCCESS").touch()
    assert read(tmp_path / pattern) == {"x": [1]}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *(
            (name, [1, 2, 3])
            for name in ("a (1)", "a(2)", "a - Copy", "a - Copy (2)", "a copy 2", "Copy of a")
        ),
        *((name, [1, 2]) for name in ("a 2", "a-1", "a_backup", "a - Kopie", "a.old")),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*.csv"])
def test_a_second_copy_is_refused_unless_it_is_listed(tmp_path, name, rows, pattern):
    paths = [str(write(tmp_path / "a.csv", x=[1, 2])), str(write(tmp_path / f"{name}.csv", x=rows))]
    with pytest.raises(DataError, match=rf"{re.escape(name)}.csv looks like a copy of a.csv"):
        read(tmp_path / pattern)
    assert read_table(FileSource(LocalFiles(), paths))["x"].tolist() == [1, 2, *rows]


def test_a_file_beside_its_archive_is_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(write(tmp_path / "a.csv", x=[1]).read_bytes()))
    with pytest.raises(DataError, match="looks like a copy"):
        read(tmp_path)


def test_numbered_parts_are_no_copies(tmp_path):
    for name in ("p (1)", "p (2)", "part-1", "part-10", "day=1/a", "day=2/a"):
        write(tmp_path / f"{name}.csv", x=[1])
    assert read(tmp_path) == {"x": [1] * 6}


def test_a_name_that_looks_like_a_glob_or_sql_is_only_a_name(tmp_path):
    write(tmp_path / "it's 1.csv", x=[99])
    assert read(write(tmp_path / "it's [1].csv", x=[1])) == {"x": [1]}


def test_a_link_to_a_file_is_read(tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.parquet").symlink_to(write(tmp_path / "a.parquet", x=[1]))
    assert read(tmp_path / "links") == {"x": [1]}


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        (["a.csv"], "*.parquet", r"No file matches .*\*\.parquet"),
        (["a.csv"], "absent/b.csv", "No file matches .*absent/b.csv"),
        (["_SUCCESS"], "", "No file matches"),
        (["a.csv", "b.parquet"], "", "b.parquet is parquet, but .*a.csv is csv"),
        (["a.csv", "a.parquet"], "", "a.csv looks like a copy of a.parquet"),
        (["a.csv", "b.xlsx"], "", "b.xlsx does not say that it is Parquet, CSV or JSON Lines"),
        (["a.parquet", "_delta_log/0.json"], "", "is a Delta, Hudi or Iceberg table"),
    ],
)
def test_a_doubtful_listing_is_refused(tmp_path, names, pattern, message):
    for name in names:
        write(tmp_path / name, x=[1])
    with pytest.raises(DataError, match=message):
        read(tmp_path / pattern)


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    write(tmp_path / "open" / "a.parquet", x=[1])
    write(tmp_path / "locked" / "a.parquet", x=[2])
    scandir = os.scandir

    def as_another_user(path):  # file modes do not stop root
        if path.endswith("locked"):
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.raises(DataError, match="is not permitted"):
        read(tmp_path)


def test_a_link_to_a_folder_is_not_passed_over(tmp_path):
    write(tmp_path / "batch" / "a.parquet", x=[1])
    (tmp_path / "batch" / "more").symlink_to(write(tmp_path / "other" / "a.parquet", x=[2]).parent)
    with pytest.raises(DataError, match="more is a link to a folder"):
        read(tmp_path / "batch")


def test_the_format_can_be_stated(tmp_path):
    path = write(tmp_path / "000000_0", x=[1])
    assert read_table(open_files(path, format="parquet"))["x"].tolist() == [1]
    with pytest.raises(ConfigurationError, match="'orc', but must be one of parquet, csv, jsonl"):
        open_files(path, format="orc")


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_files_whose_columns_differ_are_named(tmp_path, suffix):
    write(tmp_path / f"a{suffix}", x=[1], y=[2])
    write(tmp_path / f"b{suffix}", x=[1], z=[2])
    assert read(tmp_path, columns=["x"]) == {"x": [1, 1]}
    with pytest.raises(DataError, match=f"b{suffix} has no column 'y'"):
        read(tmp_path, columns=["x", "y"])
    with pytest.raises(DataError, match=f"b{suffix} has the columns 'x', 'z', but .*a{suffix} has 'x', 'y'"):
        read(tmp_path)


def test_files_whose_types_differ_are_named(tmp_path):
    write(tmp_path / "a.parquet", x=[1])
    write(tmp_path / "b.parquet", x=["one"])
    with pytest.raises(
        DataError, match=r"b.parquet, row 1: .* 'x' is of type string, but it is int64 .*a.parquet"
    ):
        read(tmp_path)
    with pytest.raises(DataError, match=r"b.parquet, row 1: column 'x' holds 'one'"):
        read(tmp_path, types={"x": "float"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"0.{suffix}", b"") for suffix in ("parquet", "csv", "jsonl")),
        *((f"0.{suffix}", b"\xef\xbb\xbf \r\n") for suffix in ("csv", "jsonl")),
        *((f"0.{suffix}.gz", gzip.compress(b"", mtime=0)) for suffix in ("csv", "jsonl")),
    ],
)
def test_an_empty_file_is_refused_in_every_format_unless_its_writer_finished(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    write(tmp_path / f"1.{name.split('.')[1]}", x=[1])
    with pytest.raises(DataError, match=f"{name} is empty"):
        read(tmp_path)
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path) == {"x": [1]}
    # A shard without a file of its own still learns the columns.
    (chunk,) = open_files(tmp_path).chunks(Selection(others=True), (2, 3))
    assert (chunk.table.column_names, chunk.table.num_rows) == (["x"], 0)


def test_a_truncated_parquet_file_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", x=range(100))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"a\.parquet is truncated, damaged or not Parquet"):
        read(tmp_path)


def test_a_column_that_is_not_needed_is_not_read(tmp_path):
    path = write(tmp_path / "a.parquet", junk=range(100), x=range(100))
    with path.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 50)
    assert read(path, columns=["x"]) == {"x": list(range(100))}
    with pytest.raises(DataError, match="damaged"):
        read(path, columns=["junk"])


def test_parquet_keeps_its_types_and_drops_the_pandas_index(tmp_path):
    saved = pd.DataFrame(
        {"size": pd.Categorical(["S", "L"], ["S", "L"], ordered=True), "x": pd.array([0.5, 2], "float32")},
        index=[7, 3],
    )
    saved.assign(price=[Decimal("0.10"), Decimal("19.99")]).to_parquet(tmp_path / "a.parquet")
    expected = saved.assign(price=[0.1, 19.99]).reset_index(drop=True)
    pd.testing.assert_frame_equal(read_table(open_files(tmp_path)), expected, check_exact=True)


@pytest.mark.parametrize(
    ("n_files", "group_size", "suffix"),
    [(1, 2, ".parquet"), (6, None, ".parquet"), (24, 2, ".parquet"), (3, None, ".csv")],
)
def test_shards_share_the_rows_evenly_and_take_each_once(tmp_path, n_files, group_size, suffix):
    for number in range(n_files):
        write(tmp_path / f"{number}{suffix}", group_size, x=range(12 * number, 12 * number + 12))
    source, selection = open_files(tmp_path), Selection(columns=("x",))
    shards = [
        [int(x) for chunk in source.chunks(selection, (index, 3)) for x in chunk.table["x"].to_pylist()]
        for index in range(3)
    ]
    assert sorted(x for shard in shards for x in shard) == list(range(12 * n_files))
    assert [len(shard) for shard in shards] == [4 * n_files] * 3


def test_the_fingerprint_follows_the_files_and_how_they_are_read(tmp_path):
    path = write(tmp_path / "a.csv", x=[1])
    source = open_files(tmp_path)
    seen = [source.fingerprint()]
    assert open_files(tmp_path).fingerprint() == seen[0]
    seen.append(open_files(tmp_path, options={"skip": 1}).fingerprint())
    later = path.stat().st_mtime + 1
    os.utime(write(path, x=[2]), (later, later))
    seen.append(source.fingerprint())
    write(tmp_path / "b.csv", x=[2])
    assert len({*seen, source.fingerprint()}) == 4
