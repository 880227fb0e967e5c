"""Open a Delta or Iceberg table with an Airflow connection."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.connections import required_connection
from airflow_labelshift.hooks.stores import Store, connection_of, locate, mask_secrets
from airflow_labelshift.sources import DeltaTable, IcebergTable

if TYPE_CHECKING:
    from airflow_labelshift.data import Readable


def open_delta(table: DeltaTable, role: str) -> Readable:
    from airflow_labelshift.data.delta import DeltaSource

    _check(table, role)
    store, url = locate(table.path, table.conn_id, role)
    if store.scheme == "runs":
        raise ConfigurationError(f"{role} is a Delta table in an MLflow run. Give its folder or its URL.")
    options = {**_storage_options(store, role), **store.options, **(table.options or {})}
    mask_secrets(options)
    return DeltaSource(table, url, options, _number("version", table.version, role))


def open_iceberg(table: IcebergTable, role: str) -> Readable:
    from airflow_labelshift.data.iceberg import IcebergSource

    _check(table, role)
    if not isinstance(table.table, str) or not table.table.strip():
        raise ConfigurationError(f"The Iceberg table of {role} is empty or not text. Give 'namespace.table'.")
    properties: dict[str, Any] = {}
    if table.conn_id is not None:
        connection = required_connection(table.conn_id, role)
        credential = ":".join(filter(None, (connection.login, connection.password)))
        properties = {"uri": connection.host, "credential" if connection.login else "token": credential}
        properties = {name: value for name, value in properties.items() if value} | connection.extra_dejson
    properties |= table.options or {}
    mask_secrets(properties)
    return IcebergSource(table, properties, _number("snapshot_id", table.snapshot_id, role))


def _storage_options(store: Store, role: str) -> dict[str, Any]:
    """deltalake has its own clients, which take credentials as text."""
    if not store.scheme.startswith("s3"):
        if store.conn_id is not None:
            raise ConfigurationError(
                f"{role} has the connection {store.conn_id!r}, but a Delta table takes one only on S3. Give "
                "deltalake's storage options in options, where a template can read the connection."
            )
        return {}
    if (connection := connection_of(store, role)) is None:
        return {}
    try:
        hook = import_module("airflow.providers.amazon.aws.hooks.s3").S3Hook(connection.conn_id)
    except ImportError:
        raise ConfigurationError(
            f"{role} is read with the connection {connection.conn_id!r}. Install "
            "apache-airflow-providers-amazon."
        ) from None
    session, endpoint = hook.get_session(), hook.conn_config.get_service_endpoint_url("s3")
    keys = (found := session.get_credentials()) and found.get_frozen_credentials()
    options = {
        "aws_access_key_id": keys and keys.access_key,
        "aws_secret_access_key": keys and keys.secret_key,
        "aws_session_token": keys and keys.token,
        "aws_region": session.region_name,
        "aws_endpoint_url": endpoint,
        "aws_allow_http": endpoint and endpoint.startswith("http:") and "true",
    }
    return {name: value for name, value in options.items() if value}


def _check(table: DeltaTable | IcebergTable, role: str) -> None:
    for name, value in (("filters", table.filters), ("options", table.options)):
        if not isinstance(value, Mapping | None):
            raise ConfigurationError(f"{name} of {role} is a {type(value).__name__}. Give a dict.")
    if table.where is not None and not (isinstance(table.where, str) and table.where.strip()):
        raise ConfigurationError(
            f"where of {role} is {table.where!r}. Give a condition such as 'amount > 0'."
        )


def _number(name: str, value: object, role: str) -> int | None:
    """A template renders a number as text."""
    if value is not None and not str(value).strip().removeprefix("-").isdecimal():
        raise ConfigurationError(f"{name} of {role} is {value!r}, but must be a whole number.")
    return None if value is None else int(str(value))
