"""Read CSV and its relatives as columns of text. Python's reader sets the rules; Arrow takes plain pieces."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow

from airflow_labelshift.data.listing import File
from airflow_labelshift.data.options import ReaderOptions
from airflow_labelshift.data.source import Chunk, Notation, Selection, fold
from airflow_labelshift.data.text import PIECE_CHARACTERS, next_piece, read_lines
from airflow_labelshift.data.values import with_gaps
from airflow_labelshift.errors import DataError

_HEAD_LINES = 200
_TAIL_ROWS = 1000
_ROWS_AT_ONCE = 500
_ROW = pa.list_(pa.string())
_NO_DELIMITER = "\x1f"
_BLANK = " \t\xa0\x1a"
_TOTAL = re.compile(r"(?i)total|sum|gesamt|mean|average|合計")
# A spreadsheet that splits on semicolons or tabs ignores our quotes, so a cell may begin after those too.
_START = r"(^|[;\t\r\n])"
# Text that has apostrophes there already gets one more, so that taking one off is always right.
_FORMULA = "('*[ \"]*[-=+@\uff0d\uff1d\uff0b\uff20])"

csv.field_size_limit(max(csv.field_size_limit(), PIECE_CHARACTERS))


def read_delimited(file: File, selection: Selection, options: ReaderOptions) -> Iterator[Chunk]:
    """Yield the selected columns of the rows below the header, without blank rows."""
    lines: Iterator[str] = islice(read_lines(file, options), options.skip, None)
    head = list(islice(lines, _HEAD_LINES))
    options, names, end = _find_header(head, file, selection, options)
    if selection.escaped:
        names = _unescaped(pa.array(names)).to_pylist()
    positions, notation = selection.match(names, file.place), Notation(options)
    # Spaces may be part of a category, so they go only where the heading shows that the column is padded.
    padded = {name for name, at in positions.items() if _is_padded(names[at]) and not _is_padded(name)}
    lines, done, tail = chain(head[end:], lines), options.skip + end, list[pa.Table]()
    while piece := next_piece(lines):
        rows, numbers, done = _parse(piece, lines, done, len(names), file, options)
        columns = {}
        for name, at in positions.items():
            cells = pc.utf8_trim_whitespace(rows[at]) if name in padded else rows[at]
            cells = with_gaps(cells, pa.array(["", *options.nullstr]))
            columns[name] = _unescaped(cells) if selection.escaped else cells
        if numbers:
            tail, last = [pa.concat_tables([*tail, rows])[-_TAIL_ROWS:]], numbers[-1]
            yield Chunk(pa.table(columns), file.place, 0, frozenset(columns), numbers, notation)
    if tail and (word := _word_of_totals_row(tail[0].to_pandas())):
        raise DataError(
            f"{file.place}, line {last:,} is a totals row ({word[:60]!r}), not data. Remove it. If it is "
            "data, move it up."
        )


def escape(text: str) -> str:
    """Keep a spreadsheet from running the text as a formula. `Selection.escaped` undoes it."""
    is_number = re.fullmatch(r"-[0-9.,]*[0-9]([eE][-+]?[0-9]+)?", text)
    return text if is_number else re.sub(_START + _FORMULA, r"\1'\2", text)


def _unescaped(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(texts, f"{_START}'{_FORMULA}", r"\1\2")


def _find_header(
    head: list[str], file: File, selection: Selection, options: ReaderOptions
) -> tuple[ReaderOptions, Sequence[str], int]:
    """The options with their delimiter, the first row with the most wanted names, and its last line."""
    wanted, quote = set(map(fold, selection.columns)), options.quote

    def likeness(cells: Sequence[str]) -> tuple[int, bool]:
        # A title fills one cell.
        return len(wanted.intersection(map(fold, cells))), sum(bool(cell.strip()) for cell in cells) > 1

    def attempt(delimiter: str) -> tuple[tuple[int, ...], str, Sequence[str], int]:
        # A space before a quoted heading moves inside the quotes, where it still shows a padded column.
        lines = [line.replace(f"{delimiter} {quote}", f"{delimiter}{quote} ") for line in head]
        records = _records(lines, (), replace(options, delim=delimiter), strict=False)
        rows = [(cells, end) for cells, _, end in records if cells]
        given = [(list(options.names), 0)] if options.names else []
        names, end = max(given or rows, key=lambda row: likeness(row[0]), default=([], 0))
        hits, is_several = likeness(names)
        fits = [len(cells) >= len(names) for cells, line in rows if line > end]
        # In one column of text, a few rows may hold any delimiter.
        is_table = is_several and (2 * sum(fits) > len(fits) or len(fits) + 1 >= len(rows))
        return (hits, sum(fits), len(names)) if is_table else (hits,), delimiter, names, end

    _, delimiter, names, end = max(map(attempt, options.delim or ",;\t|"), key=lambda found: found[0])
    if not names:
        raise DataError(f"{file.place} has no header row. Write the column names on its first line.")
    # pandas heads the columns of a bare array 0, 1, 2.
    numbers = [name for at, name in enumerate(names) if re.fullmatch(rf"(?!{at}$) *-?\d[\d.,e+-]*", name)]
    if selection.others and not options.names and 2 * len(numbers) > len(names):
        raise DataError(
            f"{file.place}, line {options.skip + end:,} holds numbers where the header should be. Add a "
            "header row, or set the reader option names."
        )
    # In a file of one column, a comma is a decimal comma.
    options = replace(options, delim=delimiter if len(names) > 1 or options.delim else _NO_DELIMITER)
    # Spreadsheets leave empty columns on the right.
    return options, names[: max(at for at, name in enumerate(names, 1) if name.strip() or at == 1)], end


def _is_padded(name: str) -> bool:
    return name != name.strip()


def _parse(
    piece: list[str], rest: Iterator[str], done: int, width: int, file: File, options: ReaderOptions
) -> tuple[pa.Table, Sequence[int], int]:
    """The piece's rows, the line of each, and the lines read by its end. `done` lines came before it."""
    if (table := _parse_with_arrow("".join(piece), width, options)) is not None:
        return table, range(done + 1, done + len(piece) + 1), done + len(piece)
    rows, batches, numbers, end = list[list[str]](), [], [], 0
    try:
        for cells, start, end in _records(piece, rest, options, strict=True):  # noqa: B007
            if not cells:
                continue
            if len(cells) < width or "".join(cells[width:]).strip(_BLANK):
                count = "fewer" if len(cells) < width else "more"
                raise DataError(
                    f"{file.place}, line {done + start:,} has {count} than the header's {width} columns. The "
                    "file may be truncated, the line may be a note, or a value that holds the delimiter may "
                    "lack quotes. Correct or remove the line."
                )
            rows.append(cells)
            numbers.append(done + start)
            if len(rows) == _ROWS_AT_ONCE:
                batches.append(pa.array(rows, _ROW))
                rows.clear()
    except csv.Error:
        raise DataError(
            f"{file.place}, line {done + end + 1:,}: a quoted value is not closed, or text follows its "
            "closing quote. The file may be truncated. If it quotes in another way, set the reader option "
            "quote or escape."
        ) from None
    lists = pa.chunked_array([*batches, pa.array(rows, _ROW)])
    return pa.table({str(at): pc.list_element(lists, at) for at in range(width)}), numbers, done + end


def _parse_with_arrow(text: str, width: int, options: ReaderOptions) -> pa.Table | None:
    """None unless each line is one whole row: Arrow counts no lines, and lets an open quote swallow rows."""
    d, q = (rf"\x{{{ord(mark):x}}}" for mark in (options.delim or ",", options.quote))
    cell = rf"(?:{q}(?:[^{q}\n]|{q}{q})*{q}|[^{q}{d}\n]*)"
    is_quoted_well = options.quote not in text or _matches(text, rf"^{cell}(?:[{d}\n]{cell})*$")
    has_blank_row = _matches(text, rf"(?:^|\n)(?:[{_BLANK}{d}{q}]+$|[{_BLANK}{d}{q}]*\n)")
    if options.comment or options.escape or has_blank_row or not is_quoted_well:
        return None
    names, content = list(map(str, range(width))), text.encode()
    try:
        return arrow.read_csv(
            pa.BufferReader(content),
            arrow.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            arrow.ParseOptions(delimiter=options.delim, quote_char=options.quote),
            arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except ValueError:  # rows of another length, or a delimiter beyond ASCII
        return None


def _matches(text: str, pattern: str) -> bool:
    return bool(pc.match_substring_regex(text, pattern).as_py())


def _records(
    piece: Iterable[str], rest: Iterable[str], options: ReaderOptions, *, strict: bool
) -> Iterator[tuple[list[str], int, int]]:
    """Each record's cells, none if it is blank or a comment, and its first and last line in the piece.

    A quoted value that is open at the end of the piece runs on into `rest`.
    """
    delimiter, quote, own, end = options.delim or ",", options.quote, iter(piece), 0
    escape = None if options.escape == quote else options.escape
    q, e, c = (re.escape(mark or "\0") for mark in (quote, escape, options.comment))
    for first in own:
        if options.comment:
            first = re.sub(f"^((?:[^{q}{c}]|{q}(?:{e}.|[^{q}])*+{q})*+){c}.*", r"\1", first)
        lines: Iterable[str] = chain([first], own, rest)
        if escape:  # Python would also drop one that escapes nothing, as in C:\temp or \N.
            lines = (re.sub(f"({e}[{e}{q}])|({e})", r"\1\2\2", line) for line in lines)
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quotechar=quote,
            escapechar=escape,
            # A quote opens a value only at its start, but some writers put a space before it.
            skipinitialspace=any(part.endswith(f"{delimiter} ") for part in first.split(quote)[:-1:2]),
            strict=strict,
        )
        cells, start, end = next(reader, []), end + 1, end + reader.line_num
        yield cells if "".join(cells).strip(_BLANK) else [], start, end


def _word_of_totals_row(rows: pd.DataFrame) -> str | None:
    """The word that starts the last row, if that row sums up the others. All cells are text."""
    above, last = rows.iloc[:-1], rows.iloc[-1].str.strip(_BLANK)
    column, word = next(iter(last[last != ""].items()))
    if above.empty or not re.match(r"[^\W\d]+\b", word) or (above[column].str.strip() == word).any():
        return None
    numbers = rows.replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce").astype(float)
    terms, total = numbers.iloc[:-1], numbers.iloc[-1]
    # In a longer file the sum has earlier rows too. A spreadsheet adds figures up before it rounds them.
    most = float("inf") if len(rows) == _TAIL_ROWS else 1.001
    is_filled = (terms.abs() > 0).sum() > max(2, len(terms) / 2)
    is_sum = is_filled & (total / terms.abs().sum()).between(0.999, most)
    data = above.iloc[: max(1, len(above) - 1)]  # The row just above may be a subtotal.
    is_among_numbers = data[column].str.match(r"\s*\d").all()
    has_gap = ((last == "") & (data != "").all()).any()
    # Data shows any one of the weaker signs now and then.
    signs = [_TOTAL.search(word), is_among_numbers, has_gap]
    return word if is_sum.any() or sum(map(bool, signs)) > 1 else None
