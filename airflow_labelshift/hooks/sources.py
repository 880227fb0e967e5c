"""Open a source description with Airflow's connections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.connections import required_connection
from airflow_labelshift.hooks.databases import connector
from airflow_labelshift.hooks.stores import is_path, is_run_path, mask_secrets, resolve
from airflow_labelshift.hooks.tables import open_delta, open_iceberg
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

    if isinstance(source, LoggedPredictions):
        _check_logged(source, role)
        return open_source(source.source, role=role, context=context).with_logged(source)
    if isinstance(source, Sql):
        return _open_sql(source, role)
    if isinstance(source, DeltaTable):
        return open_delta(source, role)
    if isinstance(source, IcebergTable):
        return open_iceberg(source, role)
    if isinstance(source, SparkTable):
        return _open_spark(source, role)
    if isinstance(source, Deferred) or callable(source):
        return CallableSource(source.function if isinstance(source, Deferred) else source, context)
    return _open_files(source if isinstance(source, Files) else Files(source), role)


def open_labels(labels: LateLabels | None, context: Mapping[str, Any] | None = None) -> LateSource | None:
    from airflow_labelshift.data.late import LateSource

    if labels is None:
        return None
    if not (isinstance(labels.batch, str) and labels.batch.strip()) or not isinstance(
        labels.sampling_probability, str | None
    ):
        raise ConfigurationError(
            f"LateLabels has batch={labels.batch!r} and "
            f"sampling_probability={labels.sampling_probability!r}. Give the names of columns."
        )
    readable = open_source(labels.source, role="labels", context=context)
    return LateSource(readable, labels.batch, labels.sampling_probability, labels.settled_after)


def open_destination(destination: Location | Files, *, role: str) -> tuple[Any, str]:
    """The file system and the path of one file that is to be written."""
    files = destination if isinstance(destination, Files) else Files(destination)
    if not is_path(files.path):
        raise ConfigurationError(f"{role} is a {type(files.path).__name__}. Give the path of one file.")
    if is_run_path(str(files.path)):
        raise ConfigurationError(f"{role} is in an MLflow run, where no rows are written. Give another path.")
    if files.format or files.options:
        raise ConfigurationError(f"{role} has a format or options. Leave them out: its suffix is its format.")
    filesystem, (path,) = resolve(files, role)
    return filesystem, path


def _open_files(files: Files, role: str) -> Readable:
    from airflow_labelshift.data.files import FileSource

    return FileSource(*resolve(files, role), format=files.format, options=files.options)


def _open_sql(sql: Sql, role: str) -> Readable:
    from airflow_labelshift.data.sql import SqlSource

    if not isinstance(sql.query, str) or not sql.query.strip():
        raise ConfigurationError(f"The query of {role} is empty or not text. Give one SELECT statement.")
    if not isinstance(sql.parameters, Mapping | list | tuple | None):
        raise ConfigurationError(
            f"The parameters of {role} are a {type(sql.parameters).__name__}. Give a dict of names and "
            "values."
        )
    connection = required_connection(sql.conn_id, role)
    return SqlSource(sql, connector(connection, role), secrets=[connection.password])


def _open_spark(table: SparkTable, role: str) -> Readable:
    from airflow_labelshift.data.spark import open_spark_table

    if not isinstance(table.table, str) or not table.table.strip():
        raise ConfigurationError(f"The Spark table of {role} is empty or not text. Give the table's name.")
    for name, value in (("filters", table.filters), ("config", table.config)):
        if not isinstance(value, Mapping | None):
            raise ConfigurationError(f"{name} of {role} is a {type(value).__name__}. Give a dict.")
    mask_secrets(table.config)
    return open_spark_table(table)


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
