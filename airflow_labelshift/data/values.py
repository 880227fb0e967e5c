"""Turn text into numbers, booleans and times, naming the first value that does not fit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.source import Chunk
from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.classes import NO, YES

GAPS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N"])
_TRUE, _FALSE = pa.array([*YES, "1", "1.0"]), pa.array([*NO, "0", "0.0"])
_OTHER_MARK = {".": ",", ",": "."}
_UNTELLING = r"^([^.,]*|[-+]?[1-9]\d{0,2}[.,]\d{3})$"
# As numbers or booleans, other categories would lose their spelling: +44, 1.50, NA, or true beside TRUE.
_PLAIN_CATEGORIES = (r"0|-?[1-9]\d{0,17}", "true|false", "True|False", "TRUE|FALSE")
_LARGEST_EXACT_FLOAT = 2**53
_ZONED_TIME = r":\d\d(?:\.\d+)? ?(?:Z|[-+]\d\d(?::?\d\d)?)$"
_EPOCH_UNITS = {"%s": 1, "%Q": 1000}
_NUMERIC_DAYS = [f"{mark.join(order)}{mark}%Y" for mark in "/.-" for order in (("%d", "%m"), ("%m", "%d"))]
_NAMED_DAYS = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_MONTHS = ["%b %Y", "%B %Y", "%m/%Y"]
_FORMATS = [day + time for day in _NUMERIC_DAYS + _NAMED_DAYS for time in _TIMES] + _MONTHS


def infer_type(name: str, chunk: Chunk, so_far: str | None, *, is_category: bool) -> str | None:
    """The type of a text column that nobody declared, or None while it has only gaps."""
    if is_category and not any(_all(chunk.table[name], f"^({each})$") for each in _PLAIN_CATEGORIES):
        return "text"
    values = _in_ascii(_cleaned(chunk.table[name]))
    if len(filled := values.drop_null()) == 0:
        return so_far
    if _all(filled, "(?i)^(true|false)$"):
        return "boolean"
    # As numbers, 007 would lose digits, and 10.100.200.100 would be ten billion.
    if _any(filled, r"^0\d+$") or _all(filled, r"^\d+(\.\d+){3}$"):
        return "text"
    either = "|".join(_number_pattern(mark, chunk.notation.options.thousands) for mark in _OTHER_MARK)
    others = pc.sum(pc.invert(pc.match_substring_regex(filled, either))).as_py()
    # Among numbers, a value such as 3+ or #DIV/0! may be a category or a fault, so parsing will refuse it.
    return "text" if so_far != "number" and 2 * others > len(filled) else "number"


def learn_decimal_separators(chunk: Chunk, kinds: Mapping[str, str | None]) -> None:
    """Settle each column's separator from the options, or from its first number that reads only one way.

    A column that has only numbers such as 1.234 is refused, unless its likely reading agrees with the rest.
    """
    options, learned = chunk.notation.options, chunk.notation.learned_separators
    if given := options.decimal_separator or _OTHER_MARK.get(options.thousands or ""):
        learned |= dict.fromkeys(kinds, given)
    doubtful = []
    for name in [name for name in kinds if name not in learned]:
        values = _in_ascii(_cleaned(chunk.table[name]))
        if (row := _first_other(values, _UNTELLING)) is not None:
            is_comma = re.match(_number_pattern(",", options.thousands), values[row].as_py())
            learned[name] = "," if is_comma else "."
        elif (row := _first_other(values, "^[^.,]*$")) is not None:
            doubtful.append((name, row, values))
    # Writers of JSON, and those that put commas between values, write fractions with a point.
    has_points = options.delim in (None, ",")
    shown = set(learned.values())
    for name, row, values in doubtful:
        mark = values[row].as_py()[-4]
        # No writer puts 15 beside 1.200 and means a fraction.
        is_whole = kinds[name] == "integer" or (_any(values, r"^\d+$") and _any(values, r"[.,]\d\d0$"))
        learned[name] = "." if has_points else _OTHER_MARK[mark] if is_whole else mark
        is_usual = learned[name] == mark == "." and options.delim != ";" and not shown
        if shown != {learned[name]} and not is_usual:
            advice = "Set the reader option decimal_separator to '.' or ','"
            raise _refusal(chunk, name, row, f"which may be a fraction or thousands. {advice}")


def parse(name: str, kind: str, chunk: Chunk) -> pa.ChunkedArray:
    """Parse a text column as ``float``, ``integer``, ``number`` (either), ``boolean`` or ``datetime``."""
    values = _cleaned(chunk.table[name])
    if kind == "boolean":
        return _booleans(values, name, chunk)
    if kind in ("datetime", "clock"):
        return _times(values, name, chunk, as_written=kind == "clock")
    # A flag that the model takes as a number may have been exported as words.
    if kind != "number" and values.null_count < len(values) and _all(values, f"(?i)^({'|'.join(YES + NO)})$"):
        return _booleans(values, name, chunk).cast(pa.float64() if kind == "float" else pa.int64())
    numbers = _numbers(_in_ascii(values), name, chunk, may_be_whole=kind != "float")
    return _whole_if_possible(numbers) if kind == "integer" and numbers.type != pa.int64() else numbers


def _numbers(values: pa.ChunkedArray, name: str, chunk: Chunk, *, may_be_whole: bool) -> pa.ChunkedArray:
    decimal = chunk.notation.learned_separators.get(name, ".")
    thousands = chunk.notation.options.thousands or _OTHER_MARK[decimal]
    has_groups = pc.any(pc.match_substring(values, thousands)).as_py()
    pattern = _number_pattern(decimal, thousands)
    if not has_groups or _all(values, pattern):
        plain = pc.replace_substring(values, thousands, "") if has_groups else values
        plain = plain if decimal == "." else pc.replace_substring(plain, decimal, ".")
        is_whole = may_be_whole and plain.null_count < len(plain) and _all(plain, r"^-?\d{1,18}$")
        with suppress(pa.ArrowInvalid):
            return plain.cast(pa.int64() if is_whole else pa.float64())
    raise _refusal(
        chunk,
        name,
        _first_other(values, pattern) or 0,
        f"but a number such as 1234{decimal}5 is needed. Correct the value, or remove the row if it is not "
        "data. In a file, the reader option nullstr marks a value as missing, and types a column as text",
    )


def _number_pattern(decimal: str, thousands: str | None) -> str:
    point, group = re.escape(decimal), re.escape(thousands or _OTHER_MARK[decimal])
    plain = rf"(\d+({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    return rf"^[-+]?({plain}|[1-9]\d{{0,2}}({group}\d{{3}})+({point}\d*)?|(?i:inf|infinity|nan))$"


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
        raise _refusal(chunk, name, row, "but true or false is needed. Correct the value")
    return pc.if_else(values.is_valid(), true, None)


def _times(values: pa.ChunkedArray, name: str, chunk: Chunk, *, as_written: bool) -> pa.ChunkedArray:
    """In UTC. With ``as_written``, times keep a zone that they have: offsets as ISO text, for the hour."""
    text = values.to_pandas()
    given, learned = chunk.notation.options.dateformat, chunk.notation.learned_dateformats
    if name not in learned and len(first := values.drop_null()[:100]):
        # A format is given for a whole file, in which other columns may need none.
        is_iso = _instants(_as_iso(first).to_pandas(), None).notna().all()
        is_other = is_iso and _instants(first.to_pandas(), given).isna().all()
        learned[name] = None if is_other else given or only_format(text)
    if not (dateformat := learned.get(name, given)):
        values = _as_iso(values)
        text = values.to_pandas()
    times = _instants(text, dateformat)
    if (row := _first(pa.array(times.isna() & text.notna()))) is not None:
        raise _refusal(
            chunk,
            name,
            row,
            f"but a time like {dateformat or '2024-12-31 23:59:59'} is needed. For files, set the reader "
            "option dateformat, to %s for seconds since 1970 or %Q for milliseconds. Otherwise store times",
        )
    if not dateformat:
        _refuse_mixed_zones(values, name, chunk)
        if as_written and _any(values, r":\d\d(\.\d+)? ?[-+]\d\d"):
            return values
    elif as_written and "%z" in dateformat:
        as_iso = text.map(lambda time: str(datetime.strptime(time, dateformat)), na_action="ignore")
        return pa.chunked_array([pa.array(as_iso, pa.string(), from_pandas=True)])
    is_utc = as_written and (dateformat in _EPOCH_UNITS or _any(values, _ZONED_TIME))
    return pa.chunked_array([pa.array((times if is_utc else times.dt.tz_localize(None)).dt.as_unit("us"))])


def _as_iso(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite what pandas does not read: BigQuery's UTC, a date that a gap made a float, and a week."""
    if not _any(first := values.drop_null()[:1], r" UTC$|^\d{8}\.0$|^\d{4}-W\d\d$"):
        return values
    if _any(first, "W"):
        mondays = pd.to_datetime(values.to_pandas() + "-1", format="%G-W%V-%u", errors="coerce")
        return pc.coalesce(pa.array(mondays).cast(pa.date32()).cast(pa.string()), values)
    return pc.replace_substring_regex(pc.replace_substring(values, " UTC", "Z"), r"^(\d{8})\.0$", r"\1")


def _instants(text: pd.Series, dateformat: str | None) -> pd.Series:
    if dateformat not in _EPOCH_UNITS:
        return pd.to_datetime(text, format=dateformat or "ISO8601", errors="coerce", utc=True)
    seconds = pd.to_numeric(text, errors="coerce") / _EPOCH_UNITS[dateformat]
    # Beyond these years, 1973 to 2255, the numbers are in another unit.
    return pd.to_datetime((seconds.where(seconds.between(1e8, 9e9)) * 1e6).round(), unit="us", utc=True)


def _refuse_mixed_zones(values: pa.ChunkedArray, name: str, chunk: Chunk) -> None:
    zoned = pc.match_substring_regex(values, _ZONED_TIME)
    if zoned.null_count < len(zoned):
        has_zone = chunk.notation.learned_zones.setdefault(name, zoned.drop_null()[0].as_py())
        if (row := _first(pc.not_equal(zoned, has_zone))) is not None:
            found = "a zone" if has_zone else "none"
            raise _refusal(chunk, name, row, f"but the times above have {found}. Give a zone to all or none")


def with_gaps(values: pa.ChunkedArray, words: pa.Array) -> pa.ChunkedArray:
    """The texts with a gap in place of each of the words."""
    gaps = pc.is_in(values, words)
    return pc.if_else(gaps, None, values) if pc.any(gaps).as_py() else values


def _cleaned(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return with_gaps(pc.utf8_trim_whitespace(values), GAPS)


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


def _refusal(chunk: Chunk, name: str, row: int, advice: str) -> DataError:
    value = chunk.table[name][row].as_py()
    return DataError(f"{chunk.where(row)}: column {name!r} holds {value[:60]!r}, {advice}.")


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
