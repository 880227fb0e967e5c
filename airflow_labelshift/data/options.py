"""Reader options for files."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from airflow_labelshift.data.listing import COMPRESSION_BY_SUFFIX
from airflow_labelshift.errors import ConfigurationError

_TYPES = ("text", "integer", "float", "boolean", "datetime")
_CHARACTERS = ("delim", "quote", "escape", "comment", "thousands")


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """Only options that cannot lose a row without a word: there is no ``ignore_errors``."""

    delim: str | None = None
    quote: str = '"'
    escape: str | None = None
    comment: str | None = None
    skip: int = 0
    names: Sequence[str] | None = None
    nullstr: Sequence[str] = ()
    encoding: str | None = None
    compression: str | None = None
    decimal_separator: str | None = None
    thousands: str | None = None
    dateformat: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)


def parse_options(options: Mapping[str, Any] | None) -> ReaderOptions:
    if not isinstance(options, Mapping | None):
        raise ConfigurationError(f"Reader options must be a dict, not a {type(options).__name__}.")
    given = dict(options or {})
    known = [option.name for option in fields(ReaderOptions)]
    if unknown := [name for name in given if name not in known]:
        raise ConfigurationError(f"There is no reader option {unknown[0]!r}. Use {', '.join(known)}.")
    # Templates and the command line give every value as text.
    if isinstance(given.get("nullstr"), str):
        given["nullstr"] = [given["nullstr"]]
    if isinstance(given.get("names"), str):
        given["names"] = given["names"].split(",")
    if str(given.get("skip")).isdecimal():
        given["skip"] = int(given["skip"])
    if given.get("delim") == r"\t":
        given["delim"] = "\t"
    for name, value in given.items():
        if needed := _unmet(name, value):
            raise ConfigurationError(f"The reader option {name} is {value!r}, but must be {needed}.")
    return ReaderOptions(**given)


def _unmet(name: str, value: Any) -> str | None:
    is_text = isinstance(value, str)
    is_texts = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    is_types = isinstance(value, Mapping) and all(kind in _TYPES for kind in value.values())
    compressions = list(COMPRESSION_BY_SUFFIX.values())
    rules = dict.fromkeys(_CHARACTERS, (is_text and len(value) == 1, "one character")) | {
        "skip": (isinstance(value, int) and value >= 0, "a number of lines"),
        "names": (is_texts, "a list of column names"),
        "nullstr": (is_texts, "a text or a list of texts"),
        "encoding": (name == "encoding" and _is_encoding(value), "an encoding such as 'cp1252'"),
        "compression": (value in compressions, f"one of {', '.join(compressions)}"),
        "decimal_separator": (value in (".", ","), "'.' or ','"),
        "dateformat": (is_text and "%" in value, "a format such as '%d/%m/%Y'"),
        "types": (is_types, f"a dict from column names to {', '.join(_TYPES)}"),
    }
    is_met, needed = rules[name]
    return None if is_met else needed


def _is_encoding(name: Any) -> bool:
    try:
        codecs.lookup(name)
    except (LookupError, TypeError):
        return False
    return True
