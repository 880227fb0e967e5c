"""Sources, models and runs by their OpenLineage names. Only Airflow's OpenLineage provider calls this."""

import os
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from airflow_labelshift.hooks.connections import required_connection, sql_hook
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.hooks.stores import is_path, locate
from airflow_labelshift.sources import (
    DeltaTable,
    Files,
    IcebergTable,
    LateLabels,
    LoggedPredictions,
    SparkTable,
    Sql,
)
from airflow_labelshift.tracking.endpoint import address_of
from airflow_labelshift.tracking.session import configured_tracking_uri

_READ = ("holdout", "target", "train", "labels", "labelled")

Name = tuple[str, str]
"""A namespace, and a name in it."""


def operator_lineage(arguments: Mapping[str, Any], added: Mapping[str, Any]) -> Any:
    """From a task's rendered arguments, and what it added to the gate's value."""
    gate = {**arguments, **arguments.get("gate", {}), **added}
    server = find_endpoint(gate["mlflow_conn_id"]).tracking_uri or configured_tracking_uri() or ""
    mlflow = "mlflow://" + re.sub(r"^[\w+-]+://", "", address_of(server))
    inputs = [name for role in _READ for name in _names(arguments.get(role), mlflow)]
    outputs = list(_names(arguments.get("destination"), mlflow))
    if "run_id" in gate:
        inputs.append((mlflow, f"models/{gate['model_name']}/{gate['model_version']}"))
        outputs.append((mlflow, f"runs/{gate['run_id']}"))
    if added.get("new_version"):
        outputs.append((mlflow, f"models/{gate['model_name']}/{added['new_version']}"))
    dataset = import_module("openlineage.client.event_v2").Dataset
    return import_module("airflow.providers.openlineage.extractors").OperatorLineage(
        inputs=[dataset(*name) for name in dict.fromkeys(inputs)],
        outputs=[dataset(*name) for name in dict.fromkeys(outputs)],
    )


def _names(source: Any, mlflow: str) -> Iterator[Name]:
    """None for a callable, whose origin only it knows."""
    if isinstance(source, LoggedPredictions | LateLabels):
        yield from _names([source.source, getattr(source, "rows", None)], mlflow)
    elif isinstance(source, Files | DeltaTable):
        yield from _names(source.path, mlflow)
    elif isinstance(source, list | tuple):
        yield from (name for path in source for name in _names(path, mlflow))
    elif isinstance(source, Sql):
        yield from _tables(source)
    elif isinstance(source, IcebergTable):
        yield f"iceberg://{source.catalog}", source.table
    elif isinstance(source, SparkTable):
        yield "spark", source.table
    elif is_path(source):
        yield _path(source, mlflow)


def _path(path: Any, mlflow: str) -> Name:
    """A glob is named by the folder in which it starts."""
    store, url = locate(path, None, "A source")
    url = re.sub(r"[^/]*[*?\[].*", "", url).rstrip("/")
    if store.scheme == "runs":
        return mlflow, "runs/" + url.removeprefix("runs:").lstrip("/")
    if not store.scheme:
        return "file", os.path.abspath(url)
    bucket, _, key = url.partition("://")[2].partition("/")
    scheme = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}.get(store.scheme, store.scheme)
    return f"{scheme}://{bucket}", key or "/"


def _tables(sql: Sql) -> Iterator[Name]:
    """The tables that the query names, as the database's own operators would report them."""
    connection = required_connection(sql.conn_id, "A source")
    hook = sql_hook(connection, "A source")
    if (database := hook.get_openlineage_database_info(connection)) is None:
        return
    parser = import_module("airflow.providers.openlineage.sqlparser").SQLParser(
        hook.get_openlineage_database_dialect(connection), hook.get_openlineage_default_schema()
    )
    found = parser.generate_openlineage_metadata_from_sql(sql.query, hook, database, use_connection=False)
    yield from ((table.namespace, table.name) for table in found.inputs)
