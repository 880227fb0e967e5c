"""Read JSON Lines: one object a line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec

from airflow_labelshift.data.listing import File
from airflow_labelshift.data.options import ReaderOptions
from airflow_labelshift.data.source import Chunk, Notation, Selection, chunk_of, fold
from airflow_labelshift.data.text import Piece, read_pieces
from airflow_labelshift.errors import DataError

_MENDED = {",": "", "nan": "NaN", "inf": "Infinity"}
_SLIP = r",(?=\s*[]}])|nan|inf"
# Strings are matched too, so that nothing inside one is touched.
_STRING_OR_SLIP = re.compile(rf'"(?:[^"\\]|\\.)*"|{_SLIP}')


def read_json_lines(file: File, selection: Selection, options: ReaderOptions) -> Iterator[Chunk]:
    notation = Notation(options.decimal_separator, options.thousands, options.dateformat)
    needed = {fold(name) for name in selection.columns}
    # A key that a row leaves out is a gap, so the columns are all the keys seen so far.
    keys: dict[str, None] = {}
    # Looking ahead tells a column that the first rows lack from an absent one.
    ahead = islice(read_pieces(file, options), 1, None)
    for piece in read_pieces(file, options):
        rows = _objects(piece, file)
        keys |= dict.fromkeys(chain.from_iterable(rows))
        while not needed <= set(map(fold, keys)) and (later := next(ahead, None)):
            keys |= dict.fromkeys(chain.from_iterable(_objects(later, file)))
        used = _used_keys(list(keys), selection, file)
        chunk = chunk_of({name: [row.get(key) for row in rows] for name, key in used.items()}, file.place, 0)
        del rows  # or they would be held while the next piece is parsed
        yield replace(chunk, locate=partial(_locate, piece), notation=notation)


def _used_keys(keys: list[str], selection: Selection, file: File) -> dict[str, str]:
    used = {name: keys[at] for name, at in selection.match(keys, file.place).items()}
    if not used:
        raise DataError(f"{file.place} holds only objects without features. Give each row its values.")
    by_fold = {fold(key): key for key in used.values()}
    for key in set(keys) - set(used.values()):
        if other := by_fold.get(fold(key)):
            raise DataError(f"{file.place} has both the keys {other!r} and {key!r}. Use one spelling.")
    return used


def _objects(piece: Piece, file: File) -> list[dict[str, Any]]:
    rows, decode = [], msgspec.json.Decoder(dict).decode
    for line in filter(str.strip, piece.text.split("\n")):
        try:
            rows.append(decode(line))
        except (msgspec.DecodeError, RecursionError):
            if isinstance(row := _leniently(line), str):
                raise DataError(
                    f"{file.place}, {_locate(piece, len(rows))} is not {row}. JSON Lines needs one complete "
                    "object on each line. The file may be truncated, or be plain JSON."
                ) from None
            rows.append(row)
    return rows


def _leniently(line: str) -> dict[str, Any] | str:
    """The object, or else what the line fails to be. Writers leave NaN, and a comma after the last item."""
    if re.search(_SLIP, line):
        line = _STRING_OR_SLIP.sub(lambda found: _MENDED.get(found[0], found[0]), line)
    try:
        row = json.loads(line)
        msgspec.json.encode(row)  # refuses half of a surrogate pair, which Arrow cannot hold
    except (ValueError, RecursionError):
        return "valid JSON"
    return row if isinstance(row, dict) else "an object"


def _locate(piece: Piece, row: int) -> str:
    filled = (number for number, line in enumerate(piece.lines(), piece.first_line) if line.strip())
    return f"line {next(islice(filled, row, None)):,}"
