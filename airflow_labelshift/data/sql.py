"""The rows of a SQL query, fetched from a DB-API connection through a cursor that streams.

`Driver` holds where drivers differ beyond PEP 249: placeholders, quoting, streaming and kinds of error.
"""

import hashlib
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, chunk_of, chunk_rows
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import Sql, hide_credentials

log = logging.getLogger(__name__)

# Rows are Python objects until they are converted, which takes about ten times their size in Arrow.
_FETCH_FRACTION = 8
_SHORTEST_SECRET = 4
# The longest list that every database takes after IN.
_MOST_LISTED = 1000
# A column with more distinct values is not worth narrowing by.
_MOST_VALUES = 100_000
_SHARD_NAMES = ("shard_index", "shard_count")
_PLACEHOLDERS = {
    "qmark": "?",
    "format": "%s",
    "numeric": ":{number}",
    "named": ":{name}",
    "pyformat": "%({name})s",
}
# After a word or a bracket, a colon is a path or a slice, as in parse_json(x):score. After a colon, a cast.
_PARAMETER = (
    r"(?P<within>\b(?P<negated>(?i:not)\s+)?(?i:in)(?:(?P<bracket>\s*\(\s*)|\s+))?"
    r"""(?<![\w:)\]"`\\]):(?P<name>[^\W\d]\w*)"""
)
# Drivers share these names but no base class. The last four are Trino's and Google's.
_PASSING = {
    *("OperationalError", "InterfaceError", "OSError"),
    *("TrinoExternalError", "HttpError", "ServerError", "TooManyRequests"),
}
# A lock's time limit, a deadlock, a killed query or session, a shutdown, and the client's network errors.
_PASSING_IN_MYSQL = {1205, 1213, 1317, 1927, 1053, 2002, 2003, 2006, 2013, 2055}


def _passes(error: Exception) -> bool:
    causes = (error, *error.args[:1])  # BigQuery wraps the error of its API
    return any(kind.__name__ in _PASSING for cause in causes for kind in type(cause).__mro__)


@dataclass(frozen=True, kw_only=True)
class Driver:
    paramstyle: str = ""
    cursor: Callable[[Any], Any] = lambda connection: connection.cursor()
    """Opens a cursor that leaves unfetched rows on the server."""
    may_pass: Callable[[Exception], bool] = _passes
    """Whether a retry could succeed."""
    reads_percent: bool = True
    """Whether it reads ``%%`` as ``%``, if its placeholders begin with that sign."""
    backslashes: bool = False
    """Whether a backslash escapes a quote in a string."""
    line_comment: str = "--"
    quote: str = '"'
    """The mark around a column's name."""
    has_arrays: bool = False
    """Whether an empty list is PostgreSQL's empty array, which takes the type of any column."""


_POSTGRES = Driver(has_arrays=True)
_MYSQL = Driver(
    backslashes=True,
    quote="`",
    line_comment=r"--(?=\s)|#",
    # MySQL calls an unknown column an operational error too.
    may_pass=lambda error: bool(error.args) and error.args[0] in _PASSING_IN_MYSQL,
)
_DRIVERS = {
    # A cursor with a name lives on the server. Rows are tuples, whatever the connection's `cursor` extra.
    "psycopg": replace(
        _POSTGRES,
        cursor=lambda it: it.cursor("labelshift", row_factory=import_module("psycopg.rows").tuple_row),
    ),
    "psycopg2": replace(
        _POSTGRES,
        cursor=lambda it: it.cursor("labelshift", cursor_factory=import_module("psycopg2.extensions").cursor),
    ),
    "MySQLdb": replace(_MYSQL, cursor=lambda it: it.cursor(import_module("MySQLdb.cursors").SSCursor)),
    "pymysql": replace(_MYSQL, cursor=lambda it: it.cursor(import_module("pymysql.cursors").SSCursor)),
    "mysql.connector": replace(_MYSQL, cursor=lambda it: it.cursor(buffered=False), reads_percent=False),
    "pymssql": Driver(reads_percent=False),
    "sqlite3": Driver(may_pass=lambda error: "locked" in str(error)),
    "snowflake.connector": Driver(backslashes=True, line_comment="--|//"),
    "google.cloud.bigquery.dbapi": Driver(backslashes=True, line_comment="--|#", quote="`"),
    "databricks.sql": Driver(backslashes=True, quote="`"),
}


def _driver_of(connection: Any, conn_id: str) -> Driver:
    """The driver is the outermost package around the connection's class that states a `paramstyle`."""
    for kind in type(connection).__mro__:
        parts = kind.__module__.lstrip("_").split(".")
        for name in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
            if isinstance(paramstyle := getattr(sys.modules.get(name), "paramstyle", None), str):
                return replace(_DRIVERS.get(name, Driver()), paramstyle=paramstyle)
    if hasattr(connection, "cursor"):
        return Driver()
    raise ConfigurationError(
        f"Connection {conn_id!r} gives a {type(connection).__name__}, but Sql needs a DB-API connection. "
        "Read the rows in a callable."
    )


@dataclass(frozen=True)
class _Around:
    """A query around the user's: for its columns, for a `column`'s values, or for the rows with `values`."""

    column: str | None = None
    values: Sequence[Any] | None = None

    def applied(self, arguments: tuple[Any, ...], driver: Driver) -> tuple[Any, ...]:
        """Return the arguments of ``execute``, given those of the user's query. No value enters the text."""
        inner, *bound = arguments
        style, mark = driver.paramstyle, driver.quote
        name = mark + (self.column or "").replace(mark, 2 * mark) + mark
        if driver.reads_percent and style.endswith("format") and (bound or self.values):
            name, inner = name.replace("%", "%%"), inner if bound else inner.replace("%", "%%")
        # On a line of its own, since the query may end in a comment.
        source = f"FROM (\n{inner}\n) labelshift_rows"
        if self.column and self.values is None:
            return f"SELECT DISTINCT {name} {source}", *bound
        if not self.values:
            return f"SELECT * {source} WHERE 1 = 0", *bound
        given = bound[0] if bound else {} if style in ("named", "pyformat") else ()
        ours = {f"labelshift_{at}": value for at, value in enumerate(self.values)}
        if isinstance(given, Mapping):
            written, given = _PLACEHOLDERS["named" if style == "named" else "pyformat"], {**given, **ours}
        else:
            by_position = {"pyformat": "format", "named": "numeric"}.get(style, style)
            written, given = _PLACEHOLDERS.get(by_position, "?"), (*given, *self.values)
        first = len(given) - len(ours) + 1
        listed = ", ".join(written.format(name=key, number=at) for at, key in enumerate(ours, first))
        return f"SELECT * {source} WHERE {name} IN ({listed})", given


class SqlSource(Readable):
    def __init__(self, sql: Sql, connect: Callable[[], Any], *, secrets: Sequence[str] = ()) -> None:
        # The query's text may hold anything, so only its hash is shown.
        digest = hashlib.sha256(sql.query.encode()).hexdigest()[:8]
        self.description = f"query {digest} on connection {sql.conn_id!r}"
        self._sql = sql
        self._connect = connect
        self._secrets = secrets
        self._around: _Around | None = None

    def narrowed(self, column: str, wanted: Callable[[Any], bool]) -> Readable:
        """Ask the database for the column's values, and bind those that are wanted in its own types."""
        try:
            with self._cursor(_Around()) as cursor:
                cursor.fetchall()
                names = [each[0] for each in cursor.description]
            name = names[Selection(columns=(column,)).match(names, self.description)[column]]
            with self._cursor(_Around(name)) as cursor:
                found = [row[0] for row in cursor.fetchmany(_MOST_VALUES) if row[0] is not None]
        except DataError as error:  # Not every statement can be a subquery. Any other fault will recur.
            log.info("The %s cannot be narrowed, so all of it is read. %s", self.description, error)
            return self
        values, narrow = [value for value in found if wanted(value)], copy(self)
        if len(values) < len(found) < _MOST_VALUES - 1 and len(values) <= _MOST_LISTED:
            narrow._around = _Around(name, values)
        return narrow

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        with self._cursor(self._around, shard or (0, 1)) as cursor:
            yield from self._fetch(cursor, selection)

    def _open(self) -> Any:
        try:
            return self._connect()
        except ImportError as error:
            raise ConfigurationError(
                f"Connection {self._sql.conn_id!r} lacks its driver: {self._reason(error)}. Install it."
            ) from None
        except Exception as error:  # hooks and drivers share no class of error
            raise ConnectionError(f"Connection {self._sql.conn_id!r} failed: {self._reason(error)}") from None

    @contextmanager
    def _cursor(self, around: _Around | None, shard: Shard = (0, 1)) -> Iterator[Any]:
        """Run the query, by itself or inside another, on a connection of its own."""
        connection = self._open()
        try:
            driver = _driver_of(connection, self._sql.conn_id)
            parameters = self._parameters(driver, shard)
            try:
                cursor, arguments = driver.cursor(connection), bind(self._sql.query, parameters, driver)
                cursor.execute(*(around.applied(arguments, driver) if around else arguments))
                yield cursor
            except LabelShiftError:
                raise
            except Exception as error:
                raise self._failure(error, driver, parameters) from None
        finally:
            # Never committed. The cursor is left open, since MySQL's would first fetch all that remains.
            with suppress(Exception):
                connection.close()

    def _failure(self, error: Exception, driver: Driver, parameters: Any) -> Exception:
        message = f"The {self.description} failed: {self._reason(error)}"
        if driver.may_pass(error):
            return ConnectionError(message)
        given = parameters if isinstance(parameters, Mapping) else ()
        unbound = [name for name in _parameter_names(self._sql.query, driver) if name not in given]
        hint = f". If it has a parameter {unbound[0]!r}, give that a value." if unbound else ""
        return DataError(message.removesuffix("." if hint else "") + hint)

    def _fetch(self, cursor: Any, selection: Selection) -> Iterator[Chunk]:
        # psycopg2 knows the columns of a cursor on the server only once it has fetched.
        rows = list(cursor.fetchmany(1)) if cursor.description or getattr(cursor, "name", None) else []
        if not cursor.description:
            raise DataError(f"The {self.description} returns no table. A SELECT statement is needed.")
        names = [column[0] for column in cursor.description]
        positions = selection.match(names, f"The {self.description}")
        size, rows_before = max(1, chunk_rows(len(names)) // _FETCH_FRACTION), 0
        while rows := [*rows, *cursor.fetchmany(size)]:
            columns = {name: [row[at] for row in rows] for name, at in positions.items()}
            yield chunk_of(columns, self.description, rows_before=rows_before)
            rows_before, rows = rows_before + len(rows), []

    def _parameters(self, driver: Driver, shard: Shard) -> Any:
        parameters = self._sql.parameters
        is_sharded = set(_SHARD_NAMES) <= set(_parameter_names(self._sql.query, driver))
        if is_sharded and isinstance(parameters, Mapping | None):
            return {**(parameters or {}), **dict(zip(_SHARD_NAMES, shard, strict=True))}
        if shard[1] > 1:
            raise ConfigurationError(
                f"Every shard would read all of the {self.description}. Add a condition such as "
                "'abs(id) % :shard_count = :shard_index', or do without shards."
            )
        return parameters

    def _reason(self, error: Exception) -> str:
        """The driver's first line, which leaves out the statement, without passwords and bound values."""
        reason = hide_credentials(str(error).strip().partition("\n")[0]) or type(error).__name__
        parameters = self._sql.parameters or ()
        values = list(parameters.values() if isinstance(parameters, Mapping) else parameters)
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        values += re.findall(r"'([^']*)'", self._sql.query)
        hidden = [value for value in values if isinstance(value, str) and len(value) >= _SHORTEST_SECRET]
        for secret in sorted([*hidden, *filter(None, self._secrets)], key=len, reverse=True):
            reason = reason.replace(secret, "***")
        return reason


def _parameter_names(query: str, driver: Driver) -> list[str]:
    """Every name that could be a parameter, in either spelling."""
    found = [match["name"] for match in _tokens(driver).finditer(query) if match["name"]]
    return found + re.findall(r"%\((\w+)\)s", query)


def bind(query: str, parameters: Any, driver: Driver) -> tuple[Any, ...]:
    """The arguments of ``execute``, with each ``:name`` as a placeholder. No value enters the text."""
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
        if not items and driver.has_arrays:
            return ("<> ALL" if match["negated"] else "= ANY") + ("('{}'" if match["bracket"] else "('{}')")
        items = items or "SELECT NULL FROM (SELECT 1 AS one) AS one WHERE 1 = 0"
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
