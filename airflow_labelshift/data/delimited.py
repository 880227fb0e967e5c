"""Read CSV and its relatives as text columns.

Arrow parses the rows. It neither counts lines nor takes rows of unequal length, so Python's slower reader
finds the header, reads a piece that Arrow cannot, and names the line of a fault.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow

from airflow_labelshift.data.listing import File
from airflow_labelshift.data.options import ReaderOptions
from airflow_labelshift.data.quoting import quotes_are_closed, standardize
from airflow_labelshift.data.source import Chunk, Notation, Selection, fold
from airflow_labelshift.data.text import Piece, read_pieces
from airflow_labelshift.data.totals import ROWS_COMPARED, refuse_totals_row
from airflow_labelshift.errors import DataError

_HEAD_LINES = 200
_DELIMITERS = ",;\t|"
_UNUSED_DELIMITER = "\x1f"
_BLANK = " \t\xa0\x1a"
_ROWS_AT_ONCE = 500

# By default a cell may have 131,072 characters. Here the size of a piece bounds it.
csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    options: ReaderOptions
    names: Sequence[str] = ()
    lines: int = 0
    """Lines up to the first row of data."""


def read_delimited(file: File, selection: Selection, options: ReaderOptions) -> Iterator[Chunk]:
    pieces = read_pieces(file, options, quote=options.quote)
    first = _without_lines(next(pieces), options.skip)
    layout = _find_header(first, file, selection, options)
    positions = selection.match(layout.names, file.place)
    notation = Notation(options.decimal_separator, options.thousands, options.dateformat, layout.delimiter)
    tail: list[pa.Table] = []
    for raw in chain([_without_lines(first, layout.lines)], pieces):
        piece = replace(raw, text=standardize(raw.text, layout.delimiter, options))
        if (rows := _parse(piece, file, layout)).num_rows == 0:
            continue
        columns = {name: _cells(rows[at], name, layout.names[at], options) for name, at in positions.items()}
        locate = partial(_locate, piece, layout)
        chunk = Chunk(pa.table(columns), file.place, locate, frozenset(columns), notation)
        tail = [pa.concat_tables([*tail, rows])[-ROWS_COMPARED:]]
        yield chunk
    if tail:
        refuse_totals_row(tail[0], chunk)


def _find_header(piece: Piece, file: File, selection: Selection, options: ReaderOptions) -> _Layout:
    """The first row with the most wanted names, under the delimiter that fits it and the rows best."""
    head = "".join(islice(piece.lines(), _HEAD_LINES))
    wanted = {fold(name) for name in selection.columns}

    def likeness(cells: Sequence[str]) -> tuple[int, bool]:
        # A title fills one cell.
        return len(wanted.intersection(map(fold, cells))), sum(bool(cell.strip()) for cell in cells) > 1

    def attempt(delimiter: str) -> tuple[tuple[int, ...], str, Sequence[str], int]:
        # A space before a quoted heading moves inside the quotes, where it still shows a padded column.
        padded = head.replace(f"{delimiter} {options.quote}", f"{delimiter}{options.quote} ")
        text = Piece(standardize(padded, delimiter, options), 1)
        rows = [(cells, end) for cells, _, end in _records(text, _Layout(delimiter, options))]
        given = [(list(options.names), 0)] if options.names else []
        names, end = max(given or rows, key=lambda row: likeness(row[0]), default=([], 0))
        hits, is_several = likeness(names)
        fits = [len(cells) >= len(names) for cells, line in rows if line > end]
        # In one column of text, a few rows may hold any delimiter.
        is_table = is_several and (2 * sum(fits) > len(fits) or len(fits) + 1 >= len(rows))
        return (hits, sum(fits), len(names)) if is_table else (hits,), delimiter, names, end

    _, delimiter, names, end = max(map(attempt, options.delim or _DELIMITERS), key=lambda found: found[0])
    if not names:
        raise DataError(f"{file.place} has no header row. Write the column names on its first line.")
    if len(names) == 1 and not options.delim:
        delimiter = _UNUSED_DELIMITER  # so any comma below is a decimal comma
    if options.names:
        return _Layout(delimiter, options, names)
    # Spreadsheets leave empty columns on the right.
    names = names[: max(at for at, name in enumerate(names, 1) if name.strip() or at == 1)]
    if selection.others and _looks_like_data(names):
        raise DataError(
            f"{file.place}, line {piece.first_line + end - 1:,} holds numbers where the header should be. "
            "Add a header row, or set the reader option names."
        )
    return _Layout(delimiter, options, names, end)


def _looks_like_data(names: Sequence[str]) -> bool:
    numbers = [name.strip() for name in names if re.fullmatch(r"\s*-?\d[\d.,e+-]*\s*", name)]
    # pandas heads the columns of a bare array 0, 1, 2.
    return 2 * len(numbers) > len(names) and numbers != [str(number) for number in range(len(numbers))]


def _parse(piece: Piece, file: File, layout: _Layout) -> pa.Table:
    """The header's columns, without the blank rows."""
    width = len(layout.names)
    rows = _parse_with_arrow(piece, layout)
    if rows is None or not all(pc.all(_is_blank(cells)).as_py() for cells in rows.columns[width:]):
        records = _checked_records(piece, file, layout)
        batches = iter(lambda: list(islice(records, _ROWS_AT_ONCE)), [])
        lists = pa.chunked_array(batches, pa.list_(pa.string()))
        return pa.table({str(at): pc.list_element(lists, at) for at in range(width)})
    rows, blank = rows.select(range(width)), True
    for cells in rows.columns:
        if not pc.any(blank := pc.and_(blank, _is_blank(cells))).as_py():
            return rows
    return rows.filter(pc.invert(blank))


def _parse_with_arrow(piece: Piece, layout: _Layout) -> pa.Table | None:
    delimiter, quote = layout.delimiter, layout.options.quote
    if not (delimiter + quote).isascii() or not quotes_are_closed(piece.text, delimiter, quote):
        return None
    # Some writers end each row with a delimiter, but not the header.
    first, _, _ = next(_records(piece, layout), ([], 0, 0))
    names = [str(at) for at in range(max(len(first), len(layout.names)))]
    content, blanks = piece.text.encode(), _BLANK + delimiter
    try:
        return arrow.read_csv(
            pa.BufferReader(content),
            arrow.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            arrow.ParseOptions(
                delimiter=delimiter,
                quote_char=quote,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
            ),
            arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None


def _is_blank(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.equal(pc.utf8_trim(cells, _BLANK), "")


def _checked_records(piece: Piece, file: File, layout: _Layout) -> Iterator[list[str]]:
    width, line = len(layout.names), piece.first_line
    try:
        for cells, start, end in _records(piece, layout, strict=True):
            if len(cells) < width:
                raise DataError(
                    f"{file.place}, line {start:,} has fewer than the header's {width} columns. The file may "
                    "be truncated, or the line may be a note or a total. Complete or remove it, or set the "
                    "reader option comment."
                )
            if len(cells) > width and "".join(cells[width:]).strip(_BLANK):
                raise DataError(
                    f"{file.place}, line {start:,} has more than the header's {width} columns. Quote any "
                    "value that holds the delimiter."
                )
            yield cells
            line = end + 1
    except csv.Error:
        raise DataError(
            f"{file.place}, line {line:,}: a quoted value is not closed, or text follows its closing quote. "
            "The file may be truncated. If it quotes in another way, set the reader option quote or escape."
        ) from None


def _cells(cells: pa.ChunkedArray, name: str, heading: str, options: ReaderOptions) -> pa.ChunkedArray:
    # Spaces may be part of a category, so they go only where the heading shows that the column is padded.
    if heading != heading.strip() and name == name.strip():
        cells = pc.utf8_trim_whitespace(cells)
    gaps = pc.is_in(cells, pa.array(["", *options.nullstr]))
    return pc.if_else(gaps, None, cells) if pc.any(gaps).as_py() else cells


def _locate(piece: Piece, layout: _Layout, row: int) -> str:
    _, line, _ = next(islice(_records(piece, layout), row, None))
    return f"line {line:,}"


def _records(piece: Piece, layout: _Layout, *, strict: bool = False) -> Iterator[tuple[list[str], int, int]]:
    """The cells and the first and last line of each record that is not blank."""
    start, quote = piece.first_line, layout.options.quote
    reader = csv.reader(piece.lines(), delimiter=layout.delimiter, quotechar=quote, strict=strict)
    for cells in reader:
        end = piece.first_line + reader.line_num - 1
        if "".join(cells).strip(_BLANK):
            yield cells, start, end
        start = end + 1


def _without_lines(piece: Piece, count: int) -> Piece:
    return Piece("".join(piece.text.split("\n", count)[count:]), piece.first_line + count)
