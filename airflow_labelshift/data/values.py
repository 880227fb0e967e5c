"""Turn text into numbers, booleans and times, naming the first value that does not fit."""

import re
from collections.abc import Iterable
from typing import NoReturn

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.source import Chunk
from airflow_labelshift.errors import DataError

GAPS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"])
_TRUE = pa.array(["true", "t", "yes", "1", "1.0"])
_FALSE = pa.array(["false", "f", "no", "0", "0.0"])
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_NUMBER_IN_ANY_NOTATION = r"(?i)^[-+]?([\d.,]*\d[.,]?(e[-+]?\d+)?|inf|infinity)$"
_EITHER_WAY = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_LARGEST_EXACT_FLOAT = 2**53
_NUMERIC_DAYS = [f"{mark.join(order)}{mark}%Y" for mark in "/.-" for order in (("%d", "%m"), ("%m", "%d"))]
_NAMED_DAYS = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_MONTHS = ["%b %Y", "%B %Y", "%m/%Y"]
_FORMATS = [day + time for day in _NUMERIC_DAYS + _NAMED_DAYS for time in _TIMES] + _MONTHS


def infer_type(name: str, chunk: Chunk) -> str | None:
    """The type of a text column that nobody declared, or None if it has only gaps."""
    values = _cleaned(chunk.table[name]).drop_null()
    if len(values) == 0:
        return None
    if pc.all(pc.is_in(pc.ascii_lower(values), pa.array(["true", "false"]))).as_py():
        return "boolean"
    if holds_codes(values):
        return "text"
    numbers = pc.sum(pc.match_substring_regex(values, _NUMBER_IN_ANY_NOTATION)).as_py()
    # A column of mostly numbers counts as numeric, so that the odd text in it is reported.
    return "number" if 2 * numbers >= len(values) else "text"


def holds_codes(values: pa.ChunkedArray) -> bool:
    """Whether some value, such as 007, would lose a digit as a number."""
    return _first(pc.match_substring_regex(values, r"^\s*0\d+\s*$")) is not None


def learn_decimal_separator(chunk: Chunk, names: Iterable[str]) -> None:
    """Settle the file's decimal separator from the first of its numbers that can be read only one way."""
    notation = chunk.notation
    if notation.decimal_separator is None and notation.thousands in (".", ","):
        notation.decimal_separator = "," if notation.thousands == "." else "."
    if notation.decimal_separator is not None:
        return
    doubtful = None
    for name in names:
        values = _in_ascii(_cleaned(chunk.table[name]))
        either_way = pc.match_substring_regex(values, _EITHER_WAY)
        fraction = pc.match_substring_regex(values, r"^[-+]?([\d.]*,|[\d,]*\.)\d+([eE][-+]?\d+)?$")
        if (row := _first(pc.and_not(fraction, either_way))) is not None:
            text = values[row].as_py()
            notation.decimal_separator = "," if text.rfind(",") > text.rfind(".") else "."
            return
        if notation.expects_point:
            either_way = pc.and_(either_way, pc.match_substring(values, ","))
        if doubtful is None and (row := _first(either_way)) is not None:
            doubtful = name, row
    if doubtful is not None:
        _refuse(
            chunk,
            *doubtful,
            "which may be a fraction or thousands. Set the reader option decimal_separator to '.' or ','",
        )


def parse(name: str, kind: str, chunk: Chunk) -> pa.ChunkedArray:
    """Parse a text column as ``float``, ``integer``, ``number`` (either), ``boolean`` or ``datetime``."""
    values = _cleaned(chunk.table[name])
    if kind == "boolean":
        return _booleans(values, name, chunk)
    if kind in ("datetime", "clock"):
        return _times(values, name, chunk, as_written=kind == "clock")
    plain = _in_plain_notation(_in_ascii(values), name, chunk)
    if kind != "float" and pc.all(pc.match_substring_regex(plain, r"^-?\d{1,18}$")).as_py():
        return plain.cast(pa.int64())
    try:
        numbers = plain.cast(pa.float64())
    except pa.ArrowInvalid:
        _refuse_number(chunk, name, _first(pc.invert(pc.match_substring_regex(plain, _NUMBER))) or 0)
    return _whole_if_possible(numbers) if kind == "integer" else numbers


def _whole_if_possible(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    whole = pc.and_(
        pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), float(_LARGEST_EXACT_FLOAT))
    )
    return numbers.cast(pa.int64()) if pc.all(whole).as_py() else numbers


def _in_ascii(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Undo typography: the long minus sign, and no-break spaces between thousands."""
    if pc.all(pc.string_is_ascii(values)).as_py():
        return values
    values = pc.replace_substring(values, "\N{MINUS SIGN}", "-")
    return pc.replace_substring_regex(values, "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}](\\d{3})", r"\1")


def _in_plain_notation(values: pa.ChunkedArray, name: str, chunk: Chunk) -> pa.ChunkedArray:
    decimal = chunk.notation.decimal_separator or "."
    thousands = chunk.notation.thousands or ("." if decimal == "," else ",")
    has_groups = pc.match_substring(values, thousands)
    if _first(has_groups) is not None:
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+({re.escape(decimal)}\d*)?$"
        if (row := _first(pc.and_not(has_groups, pc.match_substring_regex(values, grouped)))) is not None:
            _refuse_number(chunk, name, row)
        values = pc.replace_substring(values, thousands, "")
    return values if decimal == "." else pc.replace_substring(values, decimal, ".")


def _booleans(values: pa.ChunkedArray, name: str, chunk: Chunk) -> pa.ChunkedArray:
    lower = pc.ascii_lower(values)
    true = pc.is_in(lower, _TRUE)
    if (row := _first(pc.and_not(values.is_valid(), pc.or_(true, pc.is_in(lower, _FALSE))))) is not None:
        _refuse(chunk, name, row, "but true or false is needed. Correct the value")
    return pc.if_else(values.is_valid(), true, None)


def _times(values: pa.ChunkedArray, name: str, chunk: Chunk, *, as_written: bool) -> pa.ChunkedArray:
    """In UTC, or ``as_written`` on the local clock, from which a model may take the hour."""
    text = values.to_pandas()
    given, learned = chunk.notation.dateformat, chunk.notation.learned_dateformats
    if not given and name not in learned and text.notna().any():
        learned[name] = only_format(text)
    dateformat = given or learned.get(name)
    if as_written and not dateformat and text.notna().any():
        text = text.str.replace(r"(:\d\d(?:\.\d+)?) ?[-+]\d\d(?::?\d\d)?$", r"\1", regex=True)
    times = pd.to_datetime(text, format=dateformat or "ISO8601", errors="coerce", utc=True)
    if (row := _first(pa.array(times.isna() & text.notna()))) is not None:
        needed = dateformat or "2024-12-31 23:59:59"
        _refuse(chunk, name, row, f"but a time like {needed} is needed. Set the reader option dateformat")
    return pa.chunked_array([pa.array(times.dt.tz_localize(None).dt.as_unit("us"))])


def _cleaned(values: pa.ChunkedArray) -> pa.ChunkedArray:
    values = pc.utf8_trim_whitespace(values)
    gaps = pc.is_in(values, GAPS)
    return pc.if_else(gaps, None, values) if pc.any(gaps).as_py() else values


def _first(mask: pa.ChunkedArray) -> int | None:
    row: int = pc.index(mask, True).as_py()
    return None if row < 0 else row


def _refuse_number(chunk: Chunk, name: str, row: int) -> NoReturn:
    example = f"1234{chunk.notation.decimal_separator or '.'}5"
    _refuse(
        chunk,
        name,
        row,
        f"but a number such as {example} is needed. Correct the value, or remove the row if it is not data. "
        "In a file, the reader option nullstr marks a value as missing, and types marks a column as text",
    )


def _refuse(chunk: Chunk, name: str, row: int, advice: str) -> NoReturn:
    value = chunk.table[name][row].as_py()
    raise DataError(f"{chunk.where(row)}: column {name!r} holds {value[:60]!r}, {advice}.")


def only_format(dates: pd.Series) -> str | None:
    """The format, with the year last, of all these dates. None if none fits, or day and month could swap."""
    distinct = dates.dropna().drop_duplicates()
    # ISO dates, the usual kind, start with the year: trying each format on them would be wasted.
    if distinct.empty or distinct.iloc[0][:4].isdigit():
        return None
    fitting = [
        written for written in _FORMATS if _fits(distinct.head(1), written) and _fits(distinct, written)
    ]
    # "May" is both a month's name and its abbreviation.
    readings = {written.replace("%B", "%b") for written in fitting}
    return fitting[0] if len(readings) == 1 else None


def _fits(dates: pd.Series, dateformat: str) -> bool:
    return bool(pd.to_datetime(dates, format=dateformat, errors="coerce").notna().all())
