"""Where database drivers differ beyond PEP 249: placeholders, quoting, streaming and kinds of error."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from airflow_labelshift.errors import ConfigurationError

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
    no_rows: str = "SELECT NULL FROM (SELECT 1 AS one) AS one WHERE 1 = 0"


_POSTGRES = Driver(no_rows="SELECT NULL::integer WHERE false")
_MYSQL = Driver(
    backslashes=True,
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
    "google.cloud.bigquery.dbapi": Driver(backslashes=True, line_comment="--|#"),
    "databricks.sql": Driver(backslashes=True),
}


def driver_of(connection: Any, conn_id: str) -> Driver:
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
