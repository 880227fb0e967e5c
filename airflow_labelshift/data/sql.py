"""The rows of a SQL query, fetched from a DB-API connection through a cursor that streams."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from airflow_labelshift.data.binding import bind, parameter_names
from airflow_labelshift.data.drivers import Driver, driver_of
from airflow_labelshift.data.source import Chunk, Readable, Selection, Shard, chunk_of, chunk_rows
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.sources import Sql, hide_credentials

# Rows are Python objects until they are converted, which takes about ten times their size in Arrow.
_FETCH_FRACTION = 8
_SHORTEST_SECRET = 4
_SHARD_NAMES = ("shard_index", "shard_count")


class SqlSource(Readable):
    def __init__(self, sql: Sql, connect: Callable[[], Any], *, secrets: Sequence[str] = ()) -> None:
        # The query's text may hold anything, so only its hash is shown.
        digest = hashlib.sha256(sql.query.encode()).hexdigest()[:8]
        self.description = f"query {digest} on connection {sql.conn_id!r}"
        self._sql = sql
        self._connect = connect
        self._secrets = secrets

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        connection = self._open()
        try:
            yield from self._query(connection, selection, shard or (0, 1))
        finally:
            # Never committed. The cursor is left open, since MySQL's would first fetch all that remains.
            with suppress(Exception):
                connection.close()

    def _open(self) -> Any:
        try:
            return self._connect()
        except ImportError as error:
            raise ConfigurationError(
                f"Connection {self._sql.conn_id!r} lacks its driver: {self._reason(error)}. Install it."
            ) from None
        except Exception as error:  # hooks and drivers share no class of error
            raise ConnectionError(f"Connection {self._sql.conn_id!r} failed: {self._reason(error)}") from None

    def _query(self, connection: Any, selection: Selection, shard: Shard) -> Iterator[Chunk]:
        driver = driver_of(connection, self._sql.conn_id)
        parameters = self._parameters(driver, shard)
        try:
            cursor = driver.cursor(connection)
            cursor.execute(*bind(self._sql.query, parameters, driver))
            yield from self._fetch(cursor, selection)
        except LabelShiftError:
            raise
        except Exception as error:
            message = f"The {self.description} failed: {self._reason(error)}"
            if driver.may_pass(error):
                raise ConnectionError(message) from None
            given = parameters if isinstance(parameters, Mapping) else ()
            unbound = [name for name in parameter_names(self._sql.query, driver) if name not in given]
            hint = f". If it has a parameter {unbound[0]!r}, give that a value." if unbound else ""
            raise DataError(message.removesuffix("." if hint else "") + hint) from None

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
            yield chunk_of(columns, self.description, rows_before)
            rows_before, rows = rows_before + len(rows), []

    def _parameters(self, driver: Driver, shard: Shard) -> Any:
        parameters = self._sql.parameters
        is_sharded = set(_SHARD_NAMES) <= set(parameter_names(self._sql.query, driver))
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
