"""MLflow on an Airflow connection."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from airflow_labelshift.compat import BaseHook, mask_secret
from airflow_labelshift.errors import ConfigurationError, LabelShiftError
from airflow_labelshift.hooks.connections import find_connection, url_of
from airflow_labelshift.provider_info import CONNECTION_FIELDS, FIELD_BEHAVIOUR
from airflow_labelshift.tracking.endpoint import Endpoint, is_http, without_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)


class MlflowHook(BaseHook):
    """
    Reach MLflow through an Airflow connection of type ``mlflow`` or ``http``.

    :param mlflow_conn_id: The connection. If the default one does not exist, MLflow's own environment
        variables apply.
    """

    conn_name_attr = "mlflow_conn_id"
    default_conn_name = "mlflow_default"
    conn_type = "mlflow"
    hook_name = "MLflow"

    def __init__(self, mlflow_conn_id: str = default_conn_name, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mlflow_conn_id = mlflow_conn_id

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return FIELD_BEHAVIOUR

    @contextmanager
    def get_conn(self) -> Iterator[MlflowClient]:
        """Yield a client. Its credentials hold inside the ``with`` block only."""
        from airflow_labelshift.tracking.session import connect

        with connect(find_endpoint(self.mlflow_conn_id)) as session:
            yield session.client

    def test_connection(self) -> tuple[bool, str]:
        """Check that tracking and registry both accept the credentials."""
        from airflow_labelshift.tracking.session import check_access, connect

        try:
            with connect(find_endpoint(self.mlflow_conn_id)) as session:
                check_access(session)
        except (LabelShiftError, ConnectionError) as error:
            return False, str(error)
        return True, "MLflow's tracking server and registry both answered."


def find_endpoint(conn_id: str) -> Endpoint:
    """Read a connection, and have Airflow mask its credentials in logs."""
    if (connection := find_connection(conn_id)) is None:
        if conn_id == MlflowHook.default_conn_name:
            log.info("There is no connection %r, so MLflow's own environment variables apply.", conn_id)
            return Endpoint()
        raise ConfigurationError(
            f"The Airflow connection {conn_id!r} does not exist. Create it, or correct mlflow_conn_id."
        )
    endpoint = _to_endpoint(connection)
    for secret in endpoint.secrets():
        mask_secret(secret)
    return endpoint


def _to_endpoint(connection: Any) -> Endpoint:
    extra = dict(connection.extra_dejson)
    options = {key: extra.pop(key, None) or None for key in CONNECTION_FIELDS}
    uri = _tracking_uri(connection)
    login, password = connection.login, connection.password
    if is_http(uri) and (parts := urlsplit(uri)).password:
        login, password = login or unquote(parts.username or ""), password or unquote(parts.password or "")
    is_token = login in (None, "", "token")
    if is_http(uri) and not is_token and not password:
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} has a user name but no password. Add the password, or "
            "leave both empty."
        )
    if password and not is_http(uri) and not is_http(options["registry_uri"] or ""):
        log.warning(
            "The password of the connection %r is not used: %s finds its own credentials.",
            connection.conn_id,
            uri.partition(":")[0],
        )
    # In an `http` connection every extra is a header; ours keeps them apart from its other options.
    headers = extra.pop("headers", None) or (extra if connection.conn_type in ("http", "https") else {})
    return Endpoint(
        tracking_uri=without_credentials(uri) if is_http(uri) else uri,
        registry_uri=options["registry_uri"],
        ui_url=options["ui_url"],
        username=None if is_token else login,
        password=None if is_token else password,
        token=password if is_token else None,
        headers={str(name): str(value) for name, value in headers.items()},
        origin=f"the Airflow connection {connection.conn_id!r}",
    )


def _tracking_uri(connection: Any) -> str:
    host = (connection.host or "").strip()
    if not host:
        raise ConfigurationError(
            f"The connection {connection.conn_id!r} has no host. Set it to MLflow's tracking URI, such as "
            "https://mlflow.example.com."
        )
    # Databricks' and SageMaker's tracking URIs have no "://". With a port, "databricks" is just a host.
    is_web = connection.port or connection.schema or connection.conn_type != MlflowHook.conn_type
    if re.match(r"arn:aws[\w-]*:", host) or (host == "databricks" and not is_web):
        return host
    return url_of(connection)
