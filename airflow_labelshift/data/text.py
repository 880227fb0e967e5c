"""Read a text file as lines, and JSON Lines as columns."""

import codecs
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile
from itertools import chain
from typing import Any

import msgspec

from airflow_labelshift.data.listing import File
from airflow_labelshift.data.options import ReaderOptions
from airflow_labelshift.data.source import Chunk, Notation, Selection, chunk_of, fold
from airflow_labelshift.errors import DataError

PIECE_CHARACTERS = 16_000_000


class EmptyFileError(DataError):
    """A file holds nothing but white space."""


def read_lines(file: File, options: ReaderOptions) -> Iterator[str]:
    """Yield the file's lines, decompressed and decoded, with plain line ends."""
    done, is_empty = 0, True
    try:
        with file.filesystem.open(file.path, compression=options.compression or file.compression) as handle:
            raw = io.BufferedReader(handle)
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            for line in io.TextIOWrapper(raw, options.encoding or ("utf-16" if is_utf16 else "utf-8")):
                if "\0" in line:  # Valid UTF-8, but what a broken copy leaves in place of the rest.
                    raise UnicodeError
                line = line.removeprefix("\ufeff")
                done, is_empty = done + 1, is_empty and not line.strip()
                yield line
    except UnicodeError as error:
        done += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise DataError(
            f"{file.place}, line {done + 1:,}: this is not text in the expected encoding. Save the file as "
            "UTF-8, or set the reader option encoding (such as 'cp1252') or compression."
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        # bz2 has no error of its own. Any other OSError comes from the store, and a retry may pass.
        is_damage = isinstance(error, BadGzipFile) or str(error) == "Invalid data stream"
        if isinstance(error, OSError) and not is_damage:
            raise
        raise DataError(
            f"{file.place} is truncated or damaged after line {done:,} ({error}). Write it again."
        ) from None
    if is_empty:
        raise EmptyFileError


def next_piece(lines: Iterator[str]) -> list[str]:
    """Take as many lines as are parsed at once, which bounds memory at any size of file."""
    piece, size = [], 0
    for line in lines:
        piece.append(line)
        if (size := size + len(line)) >= PIECE_CHARACTERS:
            break
    return piece


def read_json_lines(file: File, selection: Selection, options: ReaderOptions) -> Iterator[Chunk]:
    """Yield the selected keys of a file with one object a line. A key that a row leaves out is a gap."""
    notation, needed = Notation(options), set(map(fold, selection.columns))
    keys: dict[str, None] = {}
    # Looking ahead tells a column that the first rows lack from an absent one.
    ahead = _objects(file, options)
    for rows in _objects(file, options):
        keys |= dict.fromkeys(chain.from_iterable(rows.values()))
        while not needed <= set(map(fold, keys)) and (later := next(ahead, None)):
            keys |= dict.fromkeys(chain.from_iterable(later.values()))
        used = _used_keys(list(keys), selection, file)
        columns = {name: [row.get(key) for row in rows.values()] for name, key in used.items()}
        chunk = chunk_of(columns, file.place, lines=list(rows), notation=notation)
        rows.clear()  # or they would be held while the next piece is parsed
        yield chunk


def _used_keys(keys: list[str], selection: Selection, file: File) -> dict[str, str]:
    used = {name: keys[at] for name, at in selection.match(keys, file.place).items()}
    if not used:
        raise DataError(f"{file.place} holds only objects without features. Give each row its values.")
    by_fold = {fold(key): key for key in used.values()}
    for key in set(keys) - set(used.values()):
        if other := by_fold.get(fold(key)):
            raise DataError(f"{file.place} has both the keys {other!r} and {key!r}. Use one spelling.")
    return used


def _objects(file: File, options: ReaderOptions) -> Iterator[dict[int, dict[str, Any]]]:
    """The objects of each piece, by their line."""
    lines, start = read_lines(file, options), 1
    while piece := next_piece(lines):
        if rows := {at: _object(line, file, at) for at, line in enumerate(piece, start) if line.strip()}:
            yield rows
        start += len(piece)


def _object(line: str, file: File, number: int) -> dict[str, Any]:
    try:
        try:
            row = msgspec.json.decode(line)
        except msgspec.DecodeError:
            row = json.loads(line)  # which is slower, but reads the NaN that Python writes
            msgspec.json.encode(row)  # refuses half of a surrogate pair, which Arrow cannot hold
        if isinstance(row, dict):
            return row
        needed = "an object"
    except (ValueError, RecursionError):
        needed = "valid JSON"
    raise DataError(
        f"{file.place}, line {number:,} is not {needed}. JSON Lines needs one complete object on each line. "
        "The file may be truncated, or be plain JSON."
    )
