"""Look an Airflow connection up, and open the database that it names."""

from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from airflow_labelshift.compat import AirflowNotFoundException, BaseHook, connection_lookups
from airflow_labelshift.errors import ConfigurationError, SecretsUnavailableError
from airflow_labelshift.sources import hide_credentials

# The default hook of these types runs jobs, not queries.
_SQL_HOOKS = {
    "databricks": ("databricks.hooks.databricks_sql", "DatabricksSqlHook"),
    "google_cloud_platform": ("google.cloud.hooks.bigquery", "BigQueryHook"),
}


def find_connection(conn_id: str) -> Any | None:
    """Return the connection, or None if every secrets backend answers that it has none.

    Airflow says "not found" when a backend fails, so each is asked again.
    """
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        pass
    for backend, look_up in connection_lookups():
        try:
            if look_up(conn_id):
                return BaseHook.get_connection(conn_id)  # which also masks its secrets
        except Exception as error:  # Its text is left out, since it may quote the secret.
            raise SecretsUnavailableError(
                f"The Airflow connection {hide_credentials(str(conn_id))!r} could not be looked up: "
                f"{backend} failed with {type(error).__name__}. Check that secrets backend, and that it "
                "holds the connection in a valid form; a retry is safe."
            ) from None
    return None


def required_connection(conn_id: str, role: str) -> Any:
    if (connection := find_connection(conn_id)) is None:
        raise ConfigurationError(
            f"{role} needs the Airflow connection {hide_credentials(str(conn_id))!r}, which does not exist. "
            "Create it, or correct conn_id."
        )
    return connection


def url_of(connection: Any) -> str:
    """Join the address from the fields, which a form, JSON and a URI each fill differently."""
    host, schema = str(connection.host).strip(), connection.schema or ""
    scheme = "https" if connection.conn_type == "https" else "http"
    if schema in ("http", "https"):
        scheme, schema = schema, ""
    parts = urlsplit(host if "://" in host else f"{scheme}://{host}")
    if parts.scheme not in ("http", "https", "thrift"):
        return host
    if connection.port and not parts.port:
        parts = parts._replace(netloc=f"{parts.netloc}:{connection.port}")
    return f"{parts.geturl().rstrip('/')}/{schema.strip('/')}".rstrip("/")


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


def connect_to_database(connection: Any, role: str) -> Any:
    """Open a DB-API connection as the hook does. Its SQLAlchemy engine would drop settings such as TLS."""
    hook = sql_hook(connection, role)  # A new one, since some keep a connection that has been closed.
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
