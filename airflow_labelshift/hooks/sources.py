"""Open a source description with Airflow's connections."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_labelshift.compat import schedule_zone
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.connections import connect_to_database, required_connection, sql_hook, url_of
from airflow_labelshift.hooks.stores import delta_options, is_path, locate, mask_secrets, resolve
from airflow_labelshift.sources import (
    Deferred,
    DeltaTable,
    Files,
    IcebergTable,
    LateLabels,
    Location,
    LoggedPredictions,
    Source,
    SparkTable,
    Sql,
)

if TYPE_CHECKING:
    from airflow_labelshift.data import Readable
    from airflow_labelshift.data.late import LateSource


def open_source(source: Source, *, role: str, context: Mapping[str, Any] | None = None) -> Readable:
    """Check a rendered description and resolve its connection. No row is read yet.

    :param role: The argument that held it, for messages.
    :param context: The task's context, from which a callable gets the values that it names.
    """
    from airflow_labelshift.data.callables import CallableSource
    from airflow_labelshift.data.files import FileSource

    if isinstance(source, LoggedPredictions):
        _check_logged(source, role)
        return open_source(source.source, role=role, context=context).with_logged(source)
    if isinstance(source, Sql):
        return _open_sql(source, role)
    if isinstance(source, DeltaTable):
        return _open_delta(source, role)
    if isinstance(source, IcebergTable):
        return _open_iceberg(source, role)
    if isinstance(source, SparkTable):
        return _open_spark(source, role)
    if isinstance(source, Deferred) or callable(source):
        return CallableSource(source.function if isinstance(source, Deferred) else source, context)
    files = source if isinstance(source, Files) else Files(source)
    return FileSource(*resolve(files, role), format=files.format, options=files.options)


def open_labels(labels: LateLabels | None, context: Mapping[str, Any] | None = None) -> LateSource | None:
    from airflow_labelshift.data.late import LateSource

    if labels is None:
        return None
    columns = {name: getattr(labels, name) for name in ("id", "known_at", "sampling_probability")}
    columns = {"batch": labels.batch} | {name: value for name, value in columns.items() if value is not None}
    for name, value in columns.items():
        if not (isinstance(value, str) and value.strip()):
            raise ConfigurationError(f"LateLabels has {name}={value!r}. Give the name of a column.")
    if len(set(columns.values())) < len(columns):
        raise ConfigurationError(f"LateLabels has one column for two purposes: {columns}. Name one for each.")
    source = open_source(labels.source, role="labels", context=context)
    rows = None if labels.rows is None else open_source(labels.rows, role="rows of labels", context=context)
    return LateSource(
        rows or source,
        labels.batch,
        labels.sampling_probability,
        labels.settled_after,
        outcomes=rows and source,
        id=labels.id,
        known_at=labels.known_at,
        default_label=labels.default_label,
        zone=schedule_zone(context["dag"]) if context and "dag" in context else UTC,
    )


def open_destination(destination: Location | Files, *, role: str) -> tuple[Any, str]:
    """The file system and the path of one file that is to be written."""
    files = destination if isinstance(destination, Files) else Files(destination)
    if not is_path(files.path):
        raise ConfigurationError(f"{role} is a {type(files.path).__name__}. Give the path of one file.")
    if str(files.path).startswith("runs:/"):
        raise ConfigurationError(f"{role} is in an MLflow run, where no rows are written. Give another path.")
    if files.format or files.options:
        raise ConfigurationError(f"{role} has a format or options. Leave them out: its suffix is its format.")
    filesystem, (path,) = resolve(files, role)
    return filesystem, path


def _open_sql(sql: Sql, role: str) -> Readable:
    from airflow_labelshift.data.sql import SqlSource

    _check_text(sql.query, "query", role, "one SELECT statement")
    if not isinstance(sql.parameters, Mapping | list | tuple | None):
        raise ConfigurationError(
            f"The parameters of {role} are a {type(sql.parameters).__name__}. Give a dict of names and "
            "values."
        )
    connection = required_connection(sql.conn_id, role)
    sql_hook(connection, role)  # A connection of the wrong type is refused before any model is loaded.
    return SqlSource(sql, partial(connect_to_database, connection, role), secrets=[connection.password])


def _open_spark(table: SparkTable, role: str) -> Readable:
    from airflow_labelshift.data.spark import open_spark_table

    _check_text(table.table, "Spark table", role, "the table's name")
    _check_table(table, role)
    mask_secrets(table.config)
    return open_spark_table(table)


def _open_delta(table: DeltaTable, role: str) -> Readable:
    from airflow_labelshift.data.tables import DeltaSource

    _check_table(table, role)
    store, url = locate(table.path, table.conn_id, role)
    if store.scheme == "runs":
        raise ConfigurationError(f"{role} is a Delta table in an MLflow run. Give its folder or its URL.")
    options = delta_options(store, table.options or {}, role)
    mask_secrets(options)
    return DeltaSource(table, url, options, _number("version", table.version, role))


def _open_iceberg(table: IcebergTable, role: str) -> Readable:
    from airflow_labelshift.data.tables import IcebergSource

    _check_table(table, role)
    _check_text(table.table, "Iceberg table", role, "'namespace.table'")
    properties: dict[str, Any] = {}
    if table.conn_id is not None:
        connection = required_connection(table.conn_id, role)
        credential = ":".join(filter(None, (connection.login, connection.password)))
        uri = connection.host and url_of(connection)
        properties = {"uri": uri, "credential" if connection.login else "token": credential}
        properties = {name: value for name, value in properties.items() if value} | connection.extra_dejson
    properties |= table.options or {}
    mask_secrets(properties)
    return IcebergSource(table, properties, _number("snapshot_id", table.snapshot_id, role))


def _check_table(table: DeltaTable | IcebergTable | SparkTable, role: str) -> None:
    for name in ("filters", "options", "config"):
        if not isinstance(value := getattr(table, name, None), Mapping | None):
            raise ConfigurationError(f"{name} of {role} is a {type(value).__name__}. Give a dict.")
    if (where := getattr(table, "where", None)) is not None:
        _check_text(where, "argument where", role, "a condition such as 'amount > 0'")


def _check_text(value: object, name: str, role: str, needed: str) -> None:
    if not isinstance(value, str) or not value.strip():
        raise ConfigurationError(f"The {name} of {role} is empty or not text. Give {needed}.")


def _number(name: str, value: object, role: str) -> int | None:
    """A template renders a number as text."""
    if value is not None and not str(value).strip().removeprefix("-").isdecimal():
        raise ConfigurationError(f"{name} of {role} is {value!r}, but must be a whole number.")
    return None if value is None else int(str(value))


def _check_logged(logged: LoggedPredictions, role: str) -> None:
    if role == "train":
        raise ConfigurationError(
            "train is LoggedPredictions, but a refit needs features. Pass the source itself."
        )
    scores = logged.scores.values() if isinstance(logged.scores, Mapping) else logged.scores
    names = [scores] if isinstance(scores, str) else [] if scores is None else scores
    if not hasattr(names, "__iter__") or not all(isinstance(name, str) and name for name in names):
        raise ConfigurationError(f"scores of {role} is {logged.scores!r}. Give the names of columns.")
    if not isinstance(logged.prediction, str | None) or not (names or logged.prediction):
        raise ConfigurationError(
            f"{role} names no column of predictions. Give scores= or prediction= a name."
        )
