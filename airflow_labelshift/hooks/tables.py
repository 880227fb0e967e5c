"""Open a Delta or Iceberg table with an Airflow connection."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.connections import required_connection, url_of
from airflow_labelshift.hooks.stores import Store, connection_of, locate, mask_secrets
from airflow_labelshift.sources import DeltaTable, IcebergTable

if TYPE_CHECKING:
    from airflow_labelshift.data import Readable

# deltalake takes either of two spellings of one option by chance, and passes over those of s3fs.
_S3_NAMES = {
    **dict.fromkeys(("access_key_id", "key"), "aws_access_key_id"),
    **dict.fromkeys(("secret_access_key", "secret"), "aws_secret_access_key"),
    **dict.fromkeys(("session_token", "token"), "aws_session_token"),
    **dict.fromkeys(("endpoint_url", "endpoint"), "aws_endpoint_url"),
    **dict.fromkeys(("region", "region_name"), "aws_region"),
    **dict.fromkeys(("skip_signature", "anon"), "aws_skip_signature"),
    "allow_http": "aws_allow_http",
}


def open_delta(table: DeltaTable, role: str) -> Readable:
    from airflow_labelshift.data.tables import DeltaSource

    _check(table, role)
    store, url = locate(table.path, table.conn_id, role)
    if store.scheme == "runs":
        raise ConfigurationError(f"{role} is a Delta table in an MLflow run. Give its folder or its URL.")
    options = _storage_options(store, table.options or {}, role)
    mask_secrets(options)
    return DeltaSource(table, url, options, _number("version", table.version, role))


def open_iceberg(table: IcebergTable, role: str) -> Readable:
    from airflow_labelshift.data.tables import IcebergSource

    _check(table, role)
    if not isinstance(table.table, str) or not table.table.strip():
        raise ConfigurationError(f"The Iceberg table of {role} is empty or not text. Give 'namespace.table'.")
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


def _storage_options(store: Store, given: Mapping[str, Any], role: str) -> dict[str, Any]:
    """deltalake has its own clients, which take credentials as text."""
    if not store.scheme.startswith("s3"):
        if store.conn_id is not None:
            raise ConfigurationError(
                f"{role} has the connection {store.conn_id!r}, but a Delta table takes one only on S3. Give "
                "deltalake's storage options in options, where a template can read the connection."
            )
        return {**store.options, **given}
    of_path = dict(store.options)
    of_path |= of_path.pop("client_kwargs", {})
    if unknown := [name for name in of_path if _s3_name(name) not in _S3_NAMES.values()]:
        raise ConfigurationError(
            f"The path of {role} has the option {unknown[0]!r}, which deltalake would pass over. Give its "
            "own storage options in options."
        )
    own = {_s3_name(name): value for name, value in {**of_path, **given}.items() if value is not None}
    has_own_keys = "aws_access_key_id" in own
    # The default connection's server is not that of other keys, and any connection's token would spoil them.
    options = _connection_options(store, role) if store.conn_id or not has_own_keys else {}
    if has_own_keys:
        options.pop("aws_session_token", None)
    options |= own
    is_plain = str(options.get("aws_endpoint_url")).startswith("http:")
    return ({"aws_allow_http": "true"} if is_plain else {}) | options


def _s3_name(name: str) -> str:
    return _S3_NAMES.get(name.lower().removeprefix("aws_"), name)


def _connection_options(store: Store, role: str) -> dict[str, Any]:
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
