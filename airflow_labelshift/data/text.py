"""Decode a text file, and cut it into pieces of whole records, which bound memory at any size."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from gzip import BadGzipFile

from airflow_labelshift.data.listing import File
from airflow_labelshift.data.options import ReaderOptions
from airflow_labelshift.errors import DataError

PIECE_CHARACTERS = 16_000_000
LONGEST_RECORD = 2_000_000
_NOT_TEXT = (
    "this is not text in the expected encoding. Save the file as UTF-8, or set the reader option encoding "
    "(such as 'cp1252') or compression."
)


class EmptyFileError(DataError):
    """A file holds nothing but white space."""


@dataclass(frozen=True)
class Piece:
    text: str
    first_line: int

    def lines(self) -> Iterator[str]:
        """One at a time, and cut only at line feeds, unlike `str.splitlines`."""
        return (line[0] for line in re.finditer(r".*\n|.+", self.text))


def read_pieces(file: File, options: ReaderOptions, *, quote: str | None = None) -> Iterator[Piece]:
    """Yield the file's text with plain line ends, never cut inside a pair of ``quote``."""
    line, is_empty = 1, True
    try:
        with file.filesystem.open(file.path, compression=options.compression or file.compression) as handle:
            raw = io.BufferedReader(handle)
            is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            stream = io.TextIOWrapper(raw, encoding=options.encoding or ("utf-16" if is_utf16 else "utf-8"))
            while text := stream.read(PIECE_CHARACTERS):
                text += stream.readline(LONGEST_RECORD)
                text += _rest_of_record(stream, quote) if quote and text.count(quote) % 2 else ""
                _check(text, file, line)
                if (text := text.removeprefix("\ufeff")) and not text.isspace():
                    is_empty = False
                    yield Piece(text, line)
                line += text.count("\n")
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise DataError(f"{file.place}, at or after line {line:,}: {_NOT_TEXT}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        # bz2 has no error of its own. Any other OSError comes from the store, and a retry may pass.
        is_damage = isinstance(error, BadGzipFile) or str(error) == "Invalid data stream"
        if isinstance(error, OSError) and not is_damage:
            raise
        raise DataError(
            f"{file.place} is truncated or damaged at or after line {line:,} ({error}). Write it again."
        ) from None
    if is_empty:
        raise EmptyFileError


def _rest_of_record(stream: io.TextIOWrapper, quote: str) -> str:
    lines, size = [], 0
    # A lone quote inside a value, as in 5", never closes: the limit ends the search for its partner.
    while size < LONGEST_RECORD and (line := stream.readline(LONGEST_RECORD)):
        lines.append(line)
        size += len(line)
        if line.count(quote) % 2:
            break
    return "".join(lines)


def _check(text: str, file: File, first_line: int) -> None:
    # Zeros are valid UTF-8, but they are what a broken copy leaves in place of the rest of a file.
    if (zero := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, zero)
        raise DataError(f"{file.place}, line {line:,}: {_NOT_TEXT}")
    if len(text) >= PIECE_CHARACTERS + LONGEST_RECORD and not text.endswith("\n"):
        line = first_line + text.count("\n")
        raise DataError(
            f"{file.place}, line {line:,} is longer than {LONGEST_RECORD:,} characters. One row a line is "
            "needed."
        )
