"""Reader options for files."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from airflow_labelshift.errors import ConfigurationError

_Character = Annotated[str, msgspec.Meta(min_length=1, max_length=1)]
_Format = Annotated[str, msgspec.Meta(pattern="^(%[sQ]|[^%]*(%[aAbBcdfGHIjmMpSuUVwWxXyYzZ%][^%]*)+)$")]
_NEEDED = {
    **dict.fromkeys(("delim", "quote", "escape", "comment", "thousands"), "one character"),
    "skip": "a number of lines",
    "names": "a list of column names",
    "nullstr": "a text or a list of texts",
    "encoding": "an encoding such as 'cp1252'",
    "compression": "one of gzip, bz2, xz",
    "decimal_separator": "'.' or ','",
    "dateformat": "a format such as '%d/%m/%Y', or '%s' for seconds since 1970",
    "types": "a dict from column names to text, integer, float, boolean, datetime",
}


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """What the `options` of `Files` may hold. None can lose a row silently, so there is no `ignore_errors`.

    Attributes
    ----------
    delim, quote, escape, comment
        One character each.
    skip, names
        The lines to pass over, and the columns of a file with no header.
    nullstr
        Further spellings of a missing value.
    encoding, compression
        Such as "cp1252"; and "gzip", "bz2" or "xz" where the file's name does not say.
    decimal_separator, thousands, dateformat
        Such as ",", "." and "%d/%m/%Y". "%s" reads seconds since 1970, and "%Q" milliseconds.
    types
        `{column: type}`, with "text", "integer", "float", "boolean" or "datetime".
    """

    delim: _Character | None = None
    quote: _Character = '"'
    escape: _Character | None = None
    comment: _Character | None = None
    skip: Annotated[int, msgspec.Meta(ge=0)] = 0
    names: Sequence[str] | None = None
    nullstr: Sequence[str] = ()
    encoding: str | None = None
    compression: Literal["gzip", "bz2", "xz"] | None = None
    decimal_separator: Literal[".", ","] | None = None
    thousands: _Character | None = None
    dateformat: _Format | None = None
    types: Mapping[str, Literal["text", "integer", "float", "boolean", "datetime"]] = field(
        default_factory=dict
    )


def parse_options(options: Mapping[str, Any] | None) -> ReaderOptions:
    """Check the user's options. Templates and the command line give every value as text."""
    if not isinstance(options, Mapping | None):
        raise ConfigurationError(f"Reader options must be a dict, not a {type(options).__name__}.")
    checked = {}
    for name, value in (options or {}).items():
        if name not in _NEEDED:
            raise ConfigurationError(f"There is no reader option {name!r}. Use {', '.join(_NEEDED)}.")
        if isinstance(value, str):
            from_text = {"nullstr": [value], "names": value.split(","), "delim": value.replace(r"\t", "\t")}
            value = from_text.get(name, value)
        try:
            checked[name] = getattr(msgspec.convert({name: value}, ReaderOptions, strict=False), name)
            codecs.lookup(checked.get("encoding") or "utf-8")
        except (msgspec.ValidationError, LookupError):
            raise ConfigurationError(
                f"The reader option {name} is {value!r}, but must be {_NEEDED[name]}."
            ) from None
    return ReaderOptions(**checked)
