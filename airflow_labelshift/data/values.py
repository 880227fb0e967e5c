"""Turn text into numbers, booleans and times, naming the first value that does not fit."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.source import Chunk
from airflow_labelshift.errors import DataError

log = logging.getLogger(__name__)

GAPS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"])
_TRUE = pa.array(["true", "t", "yes", "1", "1.0"])
_FALSE = pa.array(["false", "f", "no", "0", "0.0"])
OTHER_MARK = {".": ",", ",": "."}
_SAY_WHICH = "Set the reader option decimal_separator to '.' or ','"
_UNTELLING = r"^([^.,]*|[-+]?[1-9]\d{0,2}[.,]\d{3})$"
_LARGEST_EXACT_FLOAT = 2**53
_NUMERIC_DAYS = [f"{mark.join(order)}{mark}%Y" for mark in "/.-" for order in (("%d", "%m"), ("%m", "%d"))]
_NAMED_DAYS = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_MONTHS = ["%b %Y", "%B %Y", "%m/%Y"]
_FORMATS = [day + time for day in _NUMERIC_DAYS + _NAMED_DAYS for time in _TIMES] + _MONTHS


def infer_type(name: str, chunk: Chunk, so_far: str | None) -> str | None:
    """The type of a text column that nobody declared, or None while it has only gaps."""
    values = _in_ascii(_cleaned(chunk.table[name]))
    if len(filled := values.drop_null()) == 0:
        return so_far
    if _all(filled, "(?i)^(true|false)$"):
        return "boolean"
    # As numbers, 007 would lose digits, and 10.100.200.100 would be ten billion.
    if _any(filled, r"^0\d+$") or _all(filled, r"^\d+(\.\d+){3}$"):
        return "text"
    either = "|".join(_number_pattern(mark, chunk.notation.thousands) for mark in OTHER_MARK)
    is_other = pc.invert(pc.match_substring_regex(values, either))
    if so_far != "number" and 2 * pc.sum(is_other).as_py() > len(filled):
        return "text"
    # Among numbers, 3+ or 12b is a category. A bare word, ? or #DIV/0! is a fault, which parsing will name.
    if not _any(values.filter(is_other), r"^([^#].*)?\d"):
        return "number"
    advice = "If it holds numbers, correct the value and set the reader option types"
    log.warning("%s, so it is read as text. %s.", _finding(chunk, name, _first(is_other) or 0), advice)
    return "text"


def learn_decimal_separators(chunk: Chunk, kinds: Mapping[str, str | None]) -> None:
    """Settle each column's separator from the first of its own numbers that can be read only one way.

    A column that has only numbers such as 1.234 gets its likely reading or is refused. Other columns can
    vouch for that reading or cast doubt on it, but never give it another.
    """
    notation, learned = chunk.notation, chunk.notation.learned_separators
    if given := notation.decimal_separator or OTHER_MARK.get(notation.thousands or ""):
        learned |= dict.fromkeys(kinds, given)
    doubtful = []
    for name in [name for name in kinds if name not in learned]:
        values = _in_ascii(_cleaned(chunk.table[name]))
        if (row := _first_other(values, _UNTELLING)) is not None:
            is_comma = re.match(_number_pattern(",", notation.thousands), values[row].as_py())
            learned[name] = "," if is_comma else "."
        elif (row := _first_other(values, "^[^.,]*$")) is not None:
            doubtful.append((name, row, values))
    shown = set(learned.values())
    for name, row, values in doubtful:
        mark = values[row].as_py()[-4]
        # No writer puts 15 beside 1.200 and means a fraction.
        is_whole = kinds[name] == "integer" or (_any(values, r"^\d+$") and _any(values, r"[.,]\d\d0$"))
        if notation.delimiter == ",":
            likely, stands_alone = ".", not (is_whole and "," in shown)
        else:
            likely, stands_alone = (
                OTHER_MARK[mark] if is_whole else mark,
                notation.delimiter != ";" and not shown,
            )
        if shown != {likely} and not (stands_alone and likely == mark == "."):
            _refuse(chunk, name, row, f"which may be a fraction or thousands. {_SAY_WHICH}")
        if shown == {OTHER_MARK[likely]}:
            log.warning("%s, which is read as a fraction. %s.", _finding(chunk, name, row), _SAY_WHICH)
        learned[name] = likely


def parse(name: str, kind: str, chunk: Chunk) -> pa.ChunkedArray:
    """Parse a text column as ``float``, ``integer``, ``number`` (either), ``boolean`` or ``datetime``."""
    values = _cleaned(chunk.table[name])
    if kind == "boolean":
        return _booleans(values, name, chunk)
    if kind in ("datetime", "clock"):
        return _times(values, name, chunk, as_written=kind == "clock")
    numbers = _numbers(_in_ascii(values), name, chunk, may_be_whole=kind != "float")
    return _whole_if_possible(numbers) if kind == "integer" and numbers.type != pa.int64() else numbers


def _numbers(values: pa.ChunkedArray, name: str, chunk: Chunk, *, may_be_whole: bool) -> pa.ChunkedArray:
    decimal = chunk.notation.learned_separators.get(name, ".")
    thousands = chunk.notation.thousands or OTHER_MARK[decimal]
    has_groups = pc.any(pc.match_substring(values, thousands)).as_py()
    pattern = _number_pattern(decimal, thousands)
    if not has_groups or _all(values, pattern):
        plain = pc.replace_substring(values, thousands, "") if has_groups else values
        plain = plain if decimal == "." else pc.replace_substring(plain, decimal, ".")
        is_whole = may_be_whole and plain.null_count < len(plain) and _all(plain, r"^-?\d{1,18}$")
        with suppress(pa.ArrowInvalid):
            return plain.cast(pa.int64() if is_whole else pa.float64())
    raise DataError(
        f"{_finding(chunk, name, _first_other(values, pattern) or 0)}, but a number such as 1234{decimal}5 "
        "is needed. Correct the value, or remove the row if it is not data. In a file, the reader option "
        "nullstr marks a value as missing, and types marks a column as text."
    )


def grouped_digits(mark: str) -> str:
    """The pattern of a whole number with `mark` between its thousands."""
    return rf"[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+"


def _number_pattern(decimal: str, thousands: str | None) -> str:
    point = re.escape(decimal)
    digits = rf"(\d+|{grouped_digits(thousands or OTHER_MARK[decimal])})({point}\d*)?|{point}\d+"
    return rf"^[-+]?(({digits})([eE][-+]?\d+)?|(?i:inf|infinity|nan))$"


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


def _booleans(values: pa.ChunkedArray, name: str, chunk: Chunk) -> pa.ChunkedArray:
    lower = pc.ascii_lower(values)
    true = pc.is_in(lower, _TRUE)
    if (row := _first(pc.and_not(values.is_valid(), pc.or_(true, pc.is_in(lower, _FALSE))))) is not None:
        _refuse(chunk, name, row, "but true or false is needed. Correct the value")
    return pc.if_else(values.is_valid(), true, None)


def _times(values: pa.ChunkedArray, name: str, chunk: Chunk, *, as_written: bool) -> pa.ChunkedArray:
    """In UTC. ``as_written`` leaves times with offsets as text, since a model may need their local hour."""
    text = values.to_pandas()
    given, learned = chunk.notation.dateformat, chunk.notation.learned_dateformats
    if not given and name not in learned and text.notna().any():
        learned[name] = only_format(text)
    dateformat = given or learned.get(name)
    times = pd.to_datetime(text, format=dateformat or "ISO8601", errors="coerce", utc=True)
    if (row := _first(pa.array(times.isna() & text.notna()))) is not None:
        needed = dateformat or "2024-12-31 23:59:59"
        _refuse(chunk, name, row, f"but a time like {needed} is needed. Set the reader option dateformat")
    if (
        as_written
        and not dateformat
        and pc.any(pc.match_substring_regex(values, r":\d\d(\.\d+)? ?[-+]\d\d")).as_py()
    ):
        return values
    return pa.chunked_array([pa.array(times.dt.tz_localize(None).dt.as_unit("us"))])


def _cleaned(values: pa.ChunkedArray) -> pa.ChunkedArray:
    values = pc.utf8_trim_whitespace(values)
    gaps = pc.is_in(values, GAPS)
    return pc.if_else(gaps, None, values) if pc.any(gaps).as_py() else values


def _first(mask: pa.ChunkedArray) -> int | None:
    row: int = pc.index(mask, True).as_py()
    return None if row < 0 else row


def _first_other(values: pa.ChunkedArray, pattern: str) -> int | None:
    """The first row that does not match. The first rows usually have one, if any row does."""
    row = _first(pc.invert(pc.match_substring_regex(values[:100], pattern)))
    return _first(pc.invert(pc.match_substring_regex(values, pattern))) if row is None else row


def _all(values: pa.ChunkedArray, pattern: str) -> bool:
    return _first_other(values, pattern) is None


def _any(values: pa.ChunkedArray, pattern: str) -> bool:
    return _first(pc.match_substring_regex(values, pattern)) is not None


def _finding(chunk: Chunk, name: str, row: int) -> str:
    return f"{chunk.where(row)}: column {name!r} holds {chunk.table[name][row].as_py()[:60]!r}"


def _refuse(chunk: Chunk, name: str, row: int, advice: str) -> NoReturn:
    raise DataError(f"{_finding(chunk, name, row)}, {advice}.")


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
