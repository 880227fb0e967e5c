"""Connect to a database as its Airflow hook does. A hook's SQLAlchemy engine drops settings such as TLS."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from airflow_labelshift.compat import AirflowNotFoundException
from airflow_labelshift.errors import ConfigurationError

# The default hook of these types runs jobs, not queries.
_SQL_HOOKS = {
    "databricks": ("databricks.hooks.databricks_sql", "DatabricksSqlHook"),
    "google_cloud_platform": ("google.cloud.hooks.bigquery", "BigQueryHook"),
}


def connector(connection: Any, role: str) -> Callable[[], Any]:
    """Return a function that opens a new DB-API connection."""
    sql_hook(connection, role)  # A connection of the wrong type is refused before any model is loaded.
    # Some hooks keep their connection, which the last reading has closed.
    return partial(_connect, connection, role)


def sql_hook(connection: Any, role: str) -> Any:
    try:
        if connection.conn_type in _SQL_HOOKS:
            module, name = _SQL_HOOKS[connection.conn_type]
            hook_class = getattr(import_module(f"airflow.providers.{module}"), name)
            return hook_class(**{hook_class.conn_name_attr: connection.conn_id})
        hook = connection.get_hook()
        cause = None if hasattr(hook, "get_records") else type(hook).__name__
    except AirflowNotFoundException:
        raise ConnectionError(
            f"The Airflow connection {connection.conn_id!r} was found and then lost. Check the secrets "
            "backend; a retry is safe."
        ) from None
    except Exception as error:  # Airflow raises its base exception for a type that no provider claims
        cause = type(error).__name__
    if cause is None:
        return hook
    raise ConfigurationError(
        f"Connection {connection.conn_id!r} of {role} has the type {connection.conn_type!r}, for which no "
        f"SQL hook could be made ({cause}). Use a database connection, and install its provider."
    )


def _connect(connection: Any, role: str) -> Any:
    hook = sql_hook(connection, role)
    if hook.conn_type == "gcpbigquery":
        return _connect_to_bigquery(hook)
    opened = hook.get_conn()
    if connection.conn_type == "snowflake":  # which alone would commit each statement
        hook.set_autocommit(opened, False)
    return opened


def _connect_to_bigquery(hook: Any) -> Any:
    """The hook's own cursor pastes values into the query, so its client gets Google's cursor."""
    bigquery = import_module("google.cloud.bigquery")
    location = hook.location if isinstance(hook.location, str) else None
    client = hook.get_client(project_id=hook.project_id, location=location or None)
    settings = dict(getattr(hook, "api_resource_configs", None) or {})
    settings["query"] = {"priority": getattr(hook, "priority", "INTERACTIVE"), **settings.get("query", {})}
    settings["labels"] = {**(getattr(hook, "labels", None) or {}), **settings.get("labels", {})}
    client.default_query_job_config = bigquery.QueryJobConfig.from_api_repr(settings)
    # The storage API needs a permission that the hook does not.
    return import_module("google.cloud.bigquery.dbapi").connect(client, prefer_bqstorage_client=False)
