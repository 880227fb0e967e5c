import bz2
import csv
import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_labelshift.data import delimited, open_files, text
from airflow_labelshift.errors import ConfigurationError, DataError
from tests.support.tables import read_table

CLEAN = "id,amount,city,code\n1,0.5,Köln,007\n2,1234.25,Oslo,101\n3,-7,NA,042\n"
SEMICOLONS = CLEAN.replace(",", ";")
EXPECTED = {"amount": [0.5, 1234.25, -7.0], "city": ["Köln", "Oslo", "NA"], "code": ["007", "101", "042"]}
TYPES = {"amount": "float", "city": "text", "code": "text"}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def read(tmp_path, content, *, name="batch.csv", columns=tuple(TYPES), types=TYPES, **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(open_files(path, options=options), columns=columns, types=types)


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("1234.25", '"1234,25"'),
    "thousands with commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "thousands with points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "exponents": CLEAN.replace("0.5", "5.000E-01").replace("1234.25", "1.23425E+03"),
    "typeset numbers": CLEAN.replace("-", "\N{MINUS SIGN}").replace("1234", "1\N{NO-BREAK SPACE}234"),
    "empty columns on the right": CLEAN.replace("\n", ",,,\n"),
    "spaces before quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Export of 3 May; all shops\n\n" + CLEAN,
    "title padded by a spreadsheet": "Export,,,\nMade on,3 May,,\n,,,\n" + CLEAN,
    "excel's sep line": "sep=;\n" + SEMICOLONS,
    "header in capitals": HEADER.upper() + "".join(ROWS),
    "spaces after delimiters": CLEAN.replace(",", ", "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "a trailing delimiter in one row": CLEAN.replace("101", "101,"),
    "a space before one quoted value": CLEAN.replace("Oslo", ' "Oslo"'),
    "quoted headings over padded values": '"id", "amount", "city", "code"\n'
    + "".join(ROWS).replace(",", ", "),
    "commas in a heading": SEMICOLONS.replace("id", "id, as in a, b, c or d"),
    "end-of-file mark": CLEAN + "\x1a",
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "other order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
    "an id like a comment": CLEAN.replace("\n2,", "\n#2,"),
    "apostrophes": CLEAN.replace("\n1,", "\n'1,").replace("\n3,", "\n3',"),
    "an inch mark": CLEAN.replace("\n2,", '\n2",'),
    "a line break in an unused cell": CLEAN.replace("\n2,", '\n"two\nlines",'),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert read(tmp_path, content).to_dict("list") == EXPECTED


@pytest.mark.parametrize(("name", "compress"), [("b.csv.gz", gzip.compress), ("B.CSV.BZ2", bz2.compress)])
def test_compressed_files(tmp_path, name, compress):
    assert read(tmp_path, compress(CLEAN.encode()), name=name).to_dict("list") == EXPECTED


WITH_OPTIONS = {
    "encoding": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "names": ("".join(ROWS), {"names": ["id", "amount", "city", "code"]}),
    "skip": ("amount,city,code\n" + CLEAN, {"skip": "1"}),
    "delim": (CLEAN.replace(",", "~"), {"delim": "~"}),
    "comment": (CLEAN + "# the end\n", {"comment": "#"}),
    "quote": (CLEAN.replace("\n2,", "\n'a,b',"), {"quote": "'"}),
    "thousands": (CLEAN.replace("1234", "1'234"), {"thousands": "'"}),
    "compression": (gzip.compress(CLEAN.encode()), {"compression": "gzip"}),
}


@pytest.mark.parametrize(("content", "options"), WITH_OPTIONS.values(), ids=WITH_OPTIONS)
def test_options_cover_what_cannot_be_guessed(tmp_path, content, options):
    assert read(tmp_path, content, **options).to_dict("list") == EXPECTED


REFUSED = {
    "text among numbers": (CLEAN.replace("-7", "seven"), r"batch.csv, line 4: column 'amount' holds 'seven'"),
    "lines are counted as an editor does": (
        "Title\n\n" + CLEAN.replace("\n2,", '\n\n,,,\n"a\nb",').replace("-7", "7%"),
        r"line 9: column 'amount' holds '7%'",
    ),
    "totals row": (CLEAN + "Total,1227.75,,\n", r"batch.csv, line 5 is a totals row \('Total'\)"),
    "subtotals": (CLEAN + "Subtotal,1,,\nGrand total,1,,\n", "line 6 is a totals row"),
    "note at the foot": (CLEAN + "3 rows exported\n", "line 5 has fewer than the header's 4 columns"),
    "cut inside a row": (CLEAN[:-8], "line 4 has fewer than the header's 4 columns"),
    "cut inside quotes": (CLEAN + '4,1,Oslo,"10', "line 5: a quoted value is not closed"),
    "a quote that swallows the rest": (
        CLEAN.replace("\n2,", '\n"2,'),
        "line 3: a quoted value is not closed",
    ),
    "one cell too many": (CLEAN.replace("Oslo", "Oslo,N"), "line 3 has more than the header's 4 columns"),
    "two cells too many": (CLEAN.replace("Oslo", "Oslo,N,E"), "line 3 has more than the header's 4 columns"),
    "the header again": (CLEAN + CLEAN, "line 5: column 'amount' holds 'amount'"),
    "both decimal marks": (SEMICOLONS.replace("1234.25", "12,25"), "line 3: column 'amount' holds '12,25'"),
    "comma or thousands": (HEADER + '1,"1,234",a,b\n', "'1,234', which may be a fraction or thousands"),
    "point or thousands": ("amount;city;code\n1.234;a;b\n", "'1.234', which may be .* decimal_separator"),
    "another encoding": (CLEAN.encode("cp1252"), "line 2: this is not text in the expected encoding"),
    "missing column": (
        CLEAN.replace("city", "town"),
        "no column 'city'. Its columns are 'id', 'amount', 'town'",
    ),
    "repeated column": (CLEAN.replace("id", "city"), r"'city' more than once \(columns 1 and 3\)"),
    "no header": ("".join(ROWS), "has no column 'amount'"),
    "no bytes": ("", r"is empty \(0 bytes\)"),
    "only blank lines": ("\n\n", r"is empty \(no text\)"),
    "only delimiters": (",,\n", "has no header row"),
    "a space after a quote": (CLEAN.replace("Oslo", ' "Oslo" '), "line 3: .* text follows its closing quote"),
    "two stray quotes": (CLEAN.replace("007", '"007').replace("101", '"101'), "line 2: a quoted value"),
    "zeros in place of the end": (CLEAN[:-2] + "\0" * 9, "line 4: this is not text"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("lost", [4, 30])
def test_a_truncated_gzip_is_refused(tmp_path, lost):
    with pytest.raises(DataError, match=r"b\.csv\.gz is truncated or damaged"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-lost], name="b.csv.gz")


@pytest.mark.parametrize(("separator", "value"), [(",", 1.234), (".", 1234.0)])
def test_the_option_settles_an_ambiguous_number(tmp_path, separator, value):
    frame = read(tmp_path, "amount;city;code\n1,234;a;b\n", decimal_separator=separator)
    assert frame["amount"].tolist() == [value]


def test_one_column_with_decimal_commas(tmp_path):
    assert read(tmp_path, "p\n0,25\n0,5\n1\n", columns=["p"])["p"].tolist() == [0.25, 0.5, 1.0]


def test_total_is_an_ordinary_value_where_other_rows_have_it(tmp_path):
    frame = read(tmp_path, "loss,amount\ntotal,1\npartial,2\ntotal,3\n", columns=["amount"])
    assert frame["amount"].tolist() == [1, 2, 3]


def test_a_row_with_gaps_in_every_needed_column_is_kept(tmp_path):
    frame = read(tmp_path, CLEAN + "4,N/A,,\n5,?,?,1\n", nullstr="?")
    assert frame.isna().sum().to_dict() == {"amount": 2, "city": 2, "code": 1}


def test_undeclared_columns_get_the_types_that_they_were_saved_from(tmp_path):
    saved = pd.DataFrame(
        {"n": [1, 2], "x": [0.1 + 0.2, 1e-30], "gap": [1, np.nan], "ok": [True, False], "code": ["007", "12"]}
    )
    frame = read(tmp_path, "A title\n" + saved.to_csv(), columns=None, types=None)
    pd.testing.assert_frame_equal(frame, saved, check_exact=True)


def test_text_among_undeclared_numbers_is_named_unless_the_column_is_declared_text(tmp_path):
    content = "size\n38\n40\nXL\n"
    with pytest.raises(DataError, match="line 4: column 'size' holds 'XL'"):
        read(tmp_path, content, columns=None, types=None)
    source = open_files(tmp_path / "batch.csv", options={"types": {"Size": "text"}})
    assert read_table(source)["size"].tolist() == ["38", "40", "XL"]


def test_without_wanted_names_a_first_row_of_data_is_not_taken_for_the_header(tmp_path):
    assert read(tmp_path, "0,1\n0.5,7\n", columns=None, types=None).to_dict("list") == {"0": [0.5], "1": [7]}
    with pytest.raises(DataError, match="line 1 holds numbers where the header should be"):
        read(tmp_path, "0.25,3\n0.5,7\n", columns=None, types=None)


@pytest.mark.parametrize(
    "lines",
    [
        "01/05/2024\n25/12/2024",
        "5/1/2024\n12/25/2024",
        "1.5.2024 00:00\n25.12.2024 00:00",
        "1 May 2024\n25 Dec 2024",
        "5/1/2024 12:00 AM\n12/25/2024 12:00 AM",
        "1 May 2024\n25 December 2024",
    ],
)
def test_dates_that_can_be_read_only_one_way_need_no_format(tmp_path, lines):
    table = read(tmp_path, f"day\n{lines}\n", columns=["day"], types={"day": "datetime"})
    assert table["day"].tolist() == [pd.Timestamp("2024-05-01"), pd.Timestamp("2024-12-25")]


@pytest.mark.parametrize("lines", ["25/12/2024\n12/26/2024", "25/12/24", "2024-13-01", "25 Dec"])
def test_dates_of_no_single_sure_format_are_refused(tmp_path, lines):
    with pytest.raises(DataError, match="dateformat"):
        read(tmp_path, f"day\n{lines}\n", columns=["day"], types={"day": "datetime"})


def test_dates_whose_day_and_month_could_swap_need_a_format(tmp_path):
    arguments = {"columns": ["day"], "types": {"day": "datetime"}}
    first_of_february = [pd.Timestamp("2024-02-01")]
    assert read(tmp_path, "day\n2024-02-01T01:00+01:00\n", **arguments)["day"].tolist() == first_of_february
    assert (
        read(tmp_path, "day\n01/02/2024\n", dateformat="%d/%m/%Y", **arguments)["day"].tolist()
        == first_of_february
    )
    with pytest.raises(DataError, match=r"line 2: column 'day' holds '01/02/2024'.*dateformat"):
        read(tmp_path, "day\n01/02/2024\n", **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore_errors": True}, "no reader option 'ignore_errors'"),
        ({"encoding": "klingon"}, "must be an encoding"),
        ({"skip": -1}, "must be a number of lines"),
        ({"types": {"a": "VARCHAR"}}, "must be a dict from column names to text"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigurationError, match=message):
        open_files("batch.csv", options=options)


def test_errors_count_lines_across_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 300)
    with pytest.raises(DataError, match="line 92: column 'amount' holds 'x'"):
        read(tmp_path, HEADER + "".join(ROWS) * 30 + "4,x,a,b\n")


def test_a_line_longer_than_a_piece_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 100)
    assert read(tmp_path, CLEAN + "4,1,a," + "x" * 1000)["code"][3] == "x" * 1000
    with pytest.raises(DataError, match="line 5 has fewer than the header's 4 columns"):
        read(tmp_path, CLEAN + "x" * 1000)


cells = st.text(alphabet="ab ,;\t\n\"'#é", min_size=1, max_size=6)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.tuples(st.floats(allow_nan=False), cells), max_size=12),
    delimiter=st.sampled_from(",;\t"),
)
def test_whatever_python_writes_is_read_back_wherever_it_is_cut(tmp_path_factory, rows, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("amount", "city"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_CHARACTERS", 60)
        folder = tmp_path_factory.mktemp("csv")
        frame = read(folder, buffer.getvalue(), columns=["amount", "city"], decimal_separator=".")
    assert list(frame.itertuples(index=False, name=None)) == rows


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(body=st.lists(st.sampled_from(["a", " ", ",", '"', "\n", ",b\n", '"c,\n""",']), max_size=10))
def test_arrow_and_python_read_any_text_alike(tmp_path_factory, body):
    folder = tmp_path_factory.mktemp("csv")

    def outcome():
        try:
            frame = read(folder, "city,code\nx,y\n" + "".join(body), columns=["city", "code"])
        except DataError as error:
            return str(error)
        return frame.fillna("").to_dict("list")

    with_arrow = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_parse_with_arrow", lambda *_: None)
        assert outcome() == with_arrow


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize("columns", [None, ["a"]])
def test_a_file_cut_anywhere_inside_a_quoted_row_is_refused(tmp_path, delimiter, columns):
    whole, last = f'a{delimiter}b\n"x"{delimiter}"y"\n', f'"one"{delimiter}"two,\nlines"'
    for kept in set(range(1, len(last))) - {len(f'"one"{delimiter.strip(" ")}'), len(f'"one"{delimiter}')}:
        with pytest.raises(DataError, match=r"line 3.*may be truncated"):
            read(tmp_path, whole + last[:kept], columns=columns)


def test_an_escape_or_a_comment_sign_counts_only_where_it_should(tmp_path):
    content = '# a "note\ncity,code\n"say \\"#1\\", \\\\",C:\\temp# why\n#x,y\n'
    frame = read(tmp_path, content, columns=["city", "code"], escape="\\", comment="#")
    assert frame.to_dict("list") == {"city": ['say "#1", \\'], "code": ["C:\\temp"]}


def test_a_long_cell_is_read_where_rows_differ_in_length(tmp_path):
    content = CLEAN.replace("Oslo", "x" * 200_000).replace("042", "042,")
    assert len(read(tmp_path, content)["city"][1]) == 200_000


@pytest.mark.parametrize("name", ["b.csv.gz", "b.csv.bz2", "b.csv.xz"])
def test_a_file_that_is_not_compressed_as_its_name_says_is_refused(tmp_path, name):
    with pytest.raises(DataError, match="is truncated or damaged"):
        read(tmp_path, CLEAN, name=name)


@pytest.mark.parametrize("odd", ["a; b", "a|b", "a\tb"])
def test_a_delimiter_inside_the_only_column_is_text(tmp_path, odd):
    for texts in (["one", odd, "two", "three"], ["one", odd]):
        frame = read(tmp_path, "\n".join(["text", *texts]), columns=None, types=None)
        assert frame["text"].tolist() == texts


@pytest.mark.parametrize("types", [None, {"a": "float", "b": "float"}])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "column", [("1.234", "2.345"), ("1,234", "2,345"), ("1.200", "15"), ("1,200", "15"), ("0.125", "1.234")]
)
def test_other_columns_never_give_a_number_another_value(tmp_path, types, delimiter, column):
    readings = set()
    for neighbour in ("1", "1,2", "1.2", "1.234,5", "1,234.5"):
        content = f"a{delimiter}b\n" + "".join(f'"{neighbour}"{delimiter}"{cell}"\n' for cell in column)
        try:
            readings.add(tuple(read(tmp_path, content, columns=["a", "b"], types=types)["b"]))
        except DataError as error:
            refusal = str(error)
            assert "may be a fraction or thousands" in refusal
    assert len(readings) == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n0.5,"1,234"\n', [1234]),
        ('a,b\n0.5,"0,25"\n', [0.25]),
        ('a,b\n1,"1,234,567"\n1,"1,200"\n', [1234567, 1200]),
        ("a;b\n0,5;1,234\n", [1.234]),
        ("a;b\n0.5;1.234\n", [1.234]),
        ("a;b\n0,5;1.200\n1;15\n", [1200, 15]),
        ("a\tb\n1\t1.234\n", [1.234]),
    ],
)
def test_a_number_that_could_be_thousands_gets_its_likely_reading(tmp_path, content, expected):
    assert read(tmp_path, content, columns=None, types=None)["b"].tolist() == expected


def test_a_point_beside_decimal_commas_is_refused(tmp_path):
    for content in (
        'a,b\n"1,2",1.234\n',
        "a\tb\n0,5\t1.234\n",
        "a;b\n0,5;1.234\n",
        'a,b\n"0,5",1.200\n1,15\n',
    ):
        with pytest.raises(DataError, match=r"column 'b' holds .* may be a fraction or thousands"):
            read(tmp_path, content, columns=None, types=None)


def test_a_signature_of_whole_numbers_makes_a_point_thousands(tmp_path):
    frame = read(tmp_path, "a;b\n0,5;1.234\n", columns=["a", "b"], types={"b": "integer"})
    assert frame["b"].tolist() == [1234]


@pytest.mark.parametrize(
    "values",
    [
        ["10.0.0.1", "10.0.0.2"],
        ["192.168.100.200", "10.100.100.101"],
        ["25.12.2024", "26.12.2024"],
    ],
)
def test_what_only_resembles_numbers_is_text(tmp_path, values):
    content = "a;b\n" + "".join(f"1;{value}\n" for value in values)
    assert read(tmp_path, content, columns=None, types=None)["b"].tolist() == values


@pytest.mark.parametrize("odd", ["3+", "<5", "12b", "10-20", "1,2,3", "1.3.1", "(7)", "#DIV/0!"])
def test_an_odd_value_among_numbers_is_refused_unless_the_column_is_declared_text(tmp_path, odd):
    content = f"a;b\n1;0\n1;1\n1;2\n1;{odd}\n"
    for types in (None, {"b": "float"}):
        with pytest.raises(
            DataError, match=rf"line 5: column 'b' holds '{re.escape(odd)}', but a number.*types"
        ):
            read(tmp_path, content, columns=None, types=types)
    assert read(tmp_path, content, columns=None, types={"b": "text"})["b"].tolist() == ["0", "1", "2", odd]


TOTALS = {
    "in any language": "id,amount,city\n1,5,a\n2,7,b\n合計,12,\n",
    "with every cell filled": "shop,amount\na,1\nb,2.5\nc,4\nAll shops,7.5\n",
    "of a column that is not read": "shop,amount,n\na,1,2\nb,,3\nc,4,6\nTotal,,11\n",
    "with decimal commas": "id;shop;amount\n1;a;1.000,5\n2;b;2,5\n3;c;1\n;Summe;1.004\n",
    "without its figures": "shop,amount,n\na,1,2\nb,2,3\nc,4,6\nTotal,,\n",
    "of rounded figures": "shop,amount\na,10.33\nb,10.33\nc,10.33\nTotal,31\n",
    "by its name and a gap": "loss,amount,note\npartial,1,a\nnone,2,b\nminor,4,c\nTotal,9,\n",
    "of averages": "id,amount,city\n1,5,a\n2,7,b\nMean,6,\n",
    "below more rows than are compared": "shop,amount\n" + "a,2.5\n" * 1500 + "Total,3750\n",
    "of many figures that cancel": "shop,amount,city\n" + "a,2.5,x\nb,-2.25,y\n" * 750 + "Total,187.5,\n",
    "of many rare events": "shop,amount,city\n" + ("a,0,x\n" * 9 + "b,1,y\n") * 150 + "Total,150,\n",
}


@pytest.mark.parametrize("content", TOTALS.values(), ids=TOTALS)
@pytest.mark.parametrize("is_alone_in_its_piece", [False, True])
def test_a_totals_row_is_known_by_its_figures(tmp_path, monkeypatch, content, is_alone_in_its_piece):
    if is_alone_in_its_piece:
        monkeypatch.setattr(text, "PIECE_CHARACTERS", content.rindex("\n", 0, -1))
    with pytest.raises(DataError, match=f"line {content.count(chr(10)):,} is a totals row"):
        read(tmp_path, content, columns=["amount"])


@pytest.mark.parametrize(
    "content",
    [
        "op,amount\nadd,1\nmul,2\nsum,3\n",
        "loss,amount,note\npartial,1,a\nnone,2,b\nminor,4,c\nTotal,9,d\n",
        "name,amount\nann,1\nbo,-1\ncy,1\ndi,1\n",
        "id,amount\nc1,1\nc2,2\nc3,3\nc4,6\n",
        "word,amount\n" + "a,2.5\n" * 1500 + "sum,90\n",
        "name,amount\n" + "ann,41.5\n" * 1500 + "bo,37.41923076923077\n",
        "name;amount\n" + "ann;41,5\n" * 1500 + "bo;0,30000000000000004\n",
    ],
    ids=range(7),
)
def test_a_last_row_that_only_resembles_a_total_is_data(tmp_path, content):
    assert len(read(tmp_path, content, columns=["amount"])) == content.count("\n") - 1
