"""Paths turned into file systems, with Airflow's connections and attached stores."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from airflow_labelshift.compat import attached_store, mask_secret, object_storage
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.hooks.connections import find_connection, required_connection
from airflow_labelshift.sources import Files, hide_credentials

log = logging.getLogger(__name__)

# Where a path names no connection, the provider's default one applies if it exists.
_DEFAULT_CONNECTIONS = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "aws_default"),
    **dict.fromkeys(("gs", "gcs"), "google_cloud_default"),
    **dict.fromkeys(("abfs", "abfss", "adl"), "wasb_default"),
}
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
_SECRET_WORDS = ("password", "secret", "token", "key", "credential", "remote", "sas")


@dataclass(frozen=True)
class Store:
    """Where a path leads. A local one has no scheme."""

    scheme: str = ""
    conn_id: str | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    may_be_attached: bool = field(default=False, compare=False)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or _is_storage_path(value)


def resolve(files: Files, role: str) -> tuple[Any, list[str]]:
    """The file system of the paths, and the paths without their connection."""
    paths = list(files.path) if isinstance(files.path, list | tuple) else [files.path]
    locations = [locate(path, files.conn_id, role) for path in paths]
    if not locations or any(store != locations[0][0] for store, _ in locations):
        found = "paths in several stores or connections" if locations else "an empty list of paths"
        raise ConfigurationError(f"{role} is {found}. Give one or more paths in the same store.")
    return _filesystem(locations[0][0], role), [path for _, path in locations]


def locate(path: object, conn_id: str | None, role: str) -> tuple[Store, str]:
    """Split ``s3://connection@bucket/key`` into its store and ``s3://bucket/key``."""
    if not is_path(path) or not str(path).strip():
        found = "empty" if is_path(path) or path is None else f"a {type(path).__name__}"
        raise ConfigurationError(
            f"{role} is {found}. Give a path, Files, Sql, DeltaTable, IcebergTable, SparkTable, "
            "LoggedPredictions, or a function that returns a table. If it is a template or another task's "
            "output, check what that produced."
        )
    text = str(path)
    if hide_credentials(text) != text:
        raise ConfigurationError(
            f"{role} has credentials in its URL, {hide_credentials(text)}. Put them in an Airflow connection "
            "and pass Files(..., conn_id=...)."
        )
    if text.startswith("runs:/"):
        if conn_id:
            raise ConfigurationError(
                f"{role} has the connection {conn_id!r}, but runs:/ is read from the gate's own MLflow. "
                "Leave conn_id out."
            )
        return Store("runs"), text
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        if conn_id:
            raise ConfigurationError(
                f"{role} has the connection {conn_id!r} but a local path. Begin it with a scheme such as "
                "s3://."
            )
        return Store(), text
    host, slash, key = rest.partition("/")
    named, _, bucket = host.rpartition("@")
    if scheme in ("file", "local"):
        return Store(), bucket + slash + key
    if scheme.startswith("abfs") and "." in bucket:  # Azure's own container@account.host
        named, bucket = "", host
    options = dict(getattr(path, "storage_options", {}))
    own = options.pop("conn_id", None) or getattr(path, "conn_id", None)
    mask_secrets(options)
    store = Store(scheme, conn_id or own or named or None, options, _is_storage_path(path))
    return store, f"{scheme}://{bucket}{slash}{key}"


def connection_of(store: Store, role: str) -> Any | None:
    """The store's connection, or the provider's default one, or None for the worker's own credentials."""
    if store.conn_id is not None:
        # Providers take a missing connection as leave to use the worker's own credentials.
        return required_connection(store.conn_id, role)
    default = _DEFAULT_CONNECTIONS.get(store.scheme)
    connection = find_connection(default) if default else None
    if default and connection is None:
        log.info("There is no connection %r, so %s is read with the worker's own credentials.", default, role)
    return connection


def mask_secrets(settings: Any) -> None:
    for key, value in (settings or {}).items():
        if isinstance(value, str) and any(word in str(key).lower() for word in _SECRET_WORDS):
            mask_secret(value)


def _filesystem(store: Store, role: str) -> Any:
    from airflow_labelshift.data.listing import LocalFiles

    if not store.scheme:
        return LocalFiles()
    if store.scheme == "runs":
        from airflow_labelshift.tracking.run_files import RunFiles

        return RunFiles()
    try:
        filesystem = _attached(store) or _new_filesystem(store, role)
    except ImportError as error:
        raise ConfigurationError(f"{role} cannot be read from {store.scheme}://. {error}") from None
    if not store.options:
        return filesystem
    # Not through `get_fs`: Amazon's provider takes options for those of botocore, which has no endpoint.
    return type(filesystem)(*filesystem.storage_args, **{**filesystem.storage_options, **store.options})


def _attached(store: Store) -> Any | None:
    # Airflow also attaches a store for any connection that a path names, even one that it cannot find.
    if object_storage().has_fs(store.scheme) and (
        store.conn_id or store.options or not store.may_be_attached
    ):
        return None
    return attached_store("-".join(filter(None, (store.scheme, store.conn_id))))


def _new_filesystem(store: Store, role: str) -> Any:
    import fsspec

    storage = object_storage()
    if store.options and store.conn_id is None and store.scheme in fsspec.available_protocols():
        return fsspec.filesystem(store.scheme, **store.options)  # as the path itself would
    if not storage.has_fs(store.scheme):
        raise ConfigurationError(
            f"{role} begins with {store.scheme}://, which no installed provider reads. Install that store's "
            "provider, such as apache-airflow-providers-amazon[s3fs], or attach its file system. For a "
            "database, use Sql."
        )
    connection = connection_of(store, role)
    return storage.get_fs(store.scheme, connection and connection.conn_id)


def _is_storage_path(value: object) -> bool:
    return any(kind.__name__ == "ObjectStoragePath" for kind in type(value).__mro__)


def delta_options(store: Store, given: Mapping[str, Any], role: str) -> dict[str, Any]:
    """deltalake's storage options for the store. It has its own clients, which take credentials as text."""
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
