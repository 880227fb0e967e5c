"""Look a connection up. Airflow says "not found" when a secrets backend fails, so each is asked again."""

from typing import Any
from urllib.parse import urlsplit

from airflow_labelshift.compat import AirflowNotFoundException, BaseHook, connection_lookups
from airflow_labelshift.errors import ConfigurationError, SecretsUnavailableError
from airflow_labelshift.sources import hide_credentials


def find_connection(conn_id: str) -> Any | None:
    """Return the connection, or None if every secrets backend answers that it has none."""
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
