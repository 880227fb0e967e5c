"""Rewrite a query's ``:name`` parameters as its driver's placeholders. No value enters the text."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_labelshift.data.drivers import Driver
from airflow_labelshift.errors import ConfigurationError

_PLACEHOLDERS = {
    "qmark": "?",
    "format": "%s",
    "numeric": ":{number}",
    "named": ":{name}",
    "pyformat": "%({name})s",
}
# After a word or a bracket, a colon is a path or a slice, as in parse_json(x):score. After a colon, a cast.
_PARAMETER = (
    r"(?P<within>\b(?i:in)(?:(?P<bracket>\s*\(\s*)|\s+))?"
    r"""(?<![\w:)\]"`\\]):(?P<name>[^\W\d]\w*)"""
)


def parameter_names(query: str, driver: Driver) -> list[str]:
    """Every name that could be a parameter, in either spelling."""
    found = [match["name"] for match in _tokens(driver).finditer(query) if match["name"]]
    return found + re.findall(r"%\((\w+)\)s", query)


def bind(query: str, parameters: Any, driver: Driver) -> tuple[Any, ...]:
    """The arguments of the cursor's ``execute``."""
    query = query.removeprefix("\ufeff")  # with which editors on Windows start a file
    query = query.rstrip().removesuffix(";")  # Trino and Oracle refuse one
    if not parameters:
        return (query,)
    # The driver's own placeholders, which Airflow's SQL operators use, work too.
    if not isinstance(parameters, Mapping):
        return query, tuple(parameters)
    if any(f"%({name})s" in query for name in parameters):
        return query, dict(parameters)
    if driver.paramstyle not in _PLACEHOLDERS:
        raise ConfigurationError(
            "This database's driver does not say how it marks parameters. Write its own placeholders in the "
            "query, and give parameters as a list."
        )
    return _bind_names(query, parameters, driver)


def _bind_names(query: str, parameters: Mapping[str, Any], driver: Driver) -> tuple[Any, ...]:
    bound: list[tuple[str, Any]] = []

    def placeholder(name: str, value: Any) -> str:
        bound.append((name, value))
        return _PLACEHOLDERS[driver.paramstyle].format(name=name, number=len(bound))

    def rewritten(match: re.Match[str]) -> str:
        name, within = match["name"], match["within"] or ""
        if name is None or name not in parameters:
            return match[0]
        is_list = isinstance(values := parameters[name], list | tuple | set)
        if not within or (match["bracket"] and not is_list):
            return within + placeholder(name, values)
        if not is_list:
            raise ConfigurationError(
                f"The parameter {name!r} follows IN, but is a {type(values).__name__}. Give it a list."
            )
        items = ", ".join(placeholder(f"{name}__{at}", value) for at, value in enumerate(values))
        items = items or driver.no_rows
        return within + (items if match["bracket"] else f"({items})")

    # A backslash before a colon keeps it from starting a parameter.
    def rewrite(text: str) -> str:
        return _tokens(driver).sub(rewritten, text).replace("\\:", ":")

    doubles = driver.reads_percent and driver.paramstyle.endswith("format")
    statement = rewrite(query.replace("%", "%%") if doubles else query)
    if not bound:
        return (rewrite(query),)
    by_name = driver.paramstyle in ("named", "pyformat")
    return statement, dict(bound) if by_name else tuple(value for _, value in bound)


def _tokens(driver: Driver) -> re.Pattern[str]:
    """Matches a parameter, or a whole string, quoted name or comment, so that none is looked for inside."""
    escaped = r"{0}(?:[^{0}\\]|\\.)*{0}"
    quoted = [(escaped if driver.backslashes else "{0}[^{0}]*{0}").format(mark) for mark in "'\""]
    skipped = [
        r"\b[eE]" + escaped.format("'"),
        *quoted,
        "`[^`]*`",
        r"(?<!\w)(?P<tag>\$\w*\$).*?(?P=tag)",
        rf"(?:{driver.line_comment})[^\n]*",
        r"/\*.*?\*/",
    ]
    return re.compile("|".join([*skipped, _PARAMETER]), re.DOTALL)
