"""A client for one MLflow installation, which leaves no global state behind and explains MLflow's errors."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import Any, TypeVar
from urllib.parse import quote

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException, RestException
from requests import RequestException
from sqlalchemy.exc import DBAPIError, OperationalError

from airflow_labelshift.errors import CredentialsError, TrackingError, TrackingUnavailableError
from airflow_labelshift.tracking.auth import PROVIDER_NAME, signing
from airflow_labelshift.tracking.endpoint import Endpoint, is_http, without_credentials

T = TypeVar("T")

# MLflow's own defaults keep a task silent for four minutes when the server is down.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_CREDENTIALS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_PASSING = {
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "REQUEST_LIMIT_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "TEMPORARILY_UNAVAILABLE",
}
_CODE_OF_STATUS = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 501: "NOT_IMPLEMENTED"}


@dataclass(frozen=True)
class Session:
    """An open connection to MLflow."""

    client: MlflowClient
    endpoint: Endpoint

    @property
    def ui_url(self) -> str | None:
        """Where a browser finds MLflow; None for a database that is used directly."""
        server, address = self.client.tracking_uri, (self.endpoint.ui_url or "").strip()
        if address and "://" not in address:
            address = f"{'https' if server.startswith('https:') else 'http'}://{address.lstrip('/')}"
        address = address or server
        return without_credentials(address).rstrip("/") if is_http(address) else None

    @property
    def ui_query(self) -> str:
        """What ends the address of a page, so that it opens in the right workspace."""
        workspace = self.endpoint.workspace or os.environ.get("MLFLOW_WORKSPACE", "").strip()
        return f"?workspace={quote(workspace, safe='')}" if workspace else ""

    @property
    def is_unity_catalog(self) -> bool:
        return (self.endpoint.registry_uri or "").partition(":")[0] == "databricks-uc"


@contextmanager
def connect(endpoint: Endpoint) -> Iterator[Session]:
    """Open a session. Inside it, MLflow's errors become ours, with a fix and without credentials."""
    tracking_uri = endpoint.tracking_uri or configured_tracking_uri()
    if tracking_uri is None:
        raise TrackingError(
            "No MLflow server is configured. In Airflow, create the connection 'mlflow_default' or name "
            "another with mlflow_conn_id; otherwise set MLFLOW_TRACKING_URI."
        )
    if endpoint.tracking_uri is None:
        resolved = replace(endpoint, tracking_uri=tracking_uri, registry_uri=mlflow.get_registry_uri())
    else:
        # As in MLflow, the registry of a Databricks workspace is its Unity Catalog.
        beside = re.sub(r"^databricks(?=$|://)", "databricks-uc", tracking_uri)
        resolved = replace(endpoint, registry_uri=endpoint.registry_uri or beside)
    servers = (tracking_uri, resolved.registry_uri or tracking_uri)
    variables: dict[str, str | None] = {key: os.environ.get(key, value) for key, value in _DEFAULTS.items()}
    if endpoint.tracking_uri is not None:
        variables.update(_variables_of(resolved))
    with (
        signing(endpoint.request_headers(), servers=servers),
        _environment(variables),
        _fluent_api_at(*servers),
    ):
        try:
            yield Session(MlflowClient(*servers), resolved)
        except (MlflowException, RequestException, OperationalError) as error:
            if not _came_from_session(error):
                raise
            raise _explain(error, resolved) from None


def if_exists(get: Callable[..., T], *args: Any) -> T | None:
    """Call a getter of the client, and return None where MLflow has no such thing."""
    try:
        return get(*args)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
            raise
        return None


def all_pages(search: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    """Yield a search's results, asking for each page only when it is needed."""
    token = None
    while True:
        page = search(**arguments, page_token=token)
        yield from page
        if not (token := page.token):
            return


def check_access(session: Session) -> None:
    """Raise unless tracking and registry both answer. `/health` would pass with wrong credentials."""
    session.client.search_experiments(max_results=1)
    session.client.search_registered_models(max_results=1)


def configured_tracking_uri() -> str | None:
    # Left to itself, MLflow would start an empty database in the working directory.
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None


def _variables_of(endpoint: Endpoint) -> dict[str, str | None]:
    """Return the variables to set: parts of MLflow, and users' training functions, ignore our client."""
    variables: dict[str, str | None] = dict.fromkeys(_CREDENTIALS)
    variables.update(MLFLOW_TRACKING_URI=endpoint.tracking_uri, MLFLOW_REGISTRY_URI=endpoint.registry_uri)
    if endpoint.request_headers():
        variables.update(MLFLOW_TRACKING_AUTH=PROVIDER_NAME, MLFLOW_TRACKING_AWS_SIGV4=None)
    return variables


@contextmanager
def _fluent_api_at(tracking_uri: str, registry_uri: str) -> Iterator[None]:
    """Set MLflow's global URIs for the block, since an earlier `set_tracking_uri` beats the environment."""
    with ExitStack() as undo:
        for uri, current, assign in (
            (tracking_uri, mlflow.get_tracking_uri, mlflow.set_tracking_uri),
            (registry_uri, mlflow.get_registry_uri, mlflow.set_registry_uri),
        ):
            if (before := current()) != uri:
                assign(uri)
                undo.callback(assign, before)
        yield


@contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in variables}
    _assign(variables)
    try:
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for key, value in variables.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def _came_from_session(error: Exception) -> bool:
    """Tell an error of our own MLflow calls from one of a user's data callable or `train_fn`."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    ours = [name for name in modules if name.startswith("airflow_labelshift.")]
    is_ours = ours[-1].startswith(("airflow_labelshift.tracking.", "airflow_labelshift.hooks.mlflow"))
    return is_ours and any(name.startswith("mlflow.") for name in modules)


def _explain(error: Exception, endpoint: Endpoint) -> Exception:
    """Return MLflow's error as ours, which says whether a retry can help and what to change."""
    addresses = dict.fromkeys(filter(None, (endpoint.tracking_uri, endpoint.registry_uri)))
    server = without_credentials(f"MLflow at {' or '.join(addresses)}")
    said = " ".join(endpoint.redact(str(error)).split())[:500]
    code = error_code(error)
    if "Invalid Host header" in said:
        return TrackingError(
            f"{server} refuses that host name. Add it to MLFLOW_SERVER_ALLOWED_HOSTS on the server."
        )
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return TrackingError(
            f"{server} has a certificate that this worker does not trust. Name its authority's file in "
            f"MLFLOW_TRACKING_SERVER_CERT_PATH, or correct the address in {endpoint.origin}."
        )
    if code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED"):
        return CredentialsError(
            f"{server} refused the credentials. Correct the user name and password, or the token, in "
            f"{endpoint.origin}."
        )
    if code == "PERMISSION_DENIED":
        return TrackingError(
            f"{server} denied a request. The user in {endpoint.origin} needs to manage the experiment and "
            f"the registered model, and to read the experiment that holds the model's files. It said: {said}"
        )
    if code == "ENDPOINT_NOT_FOUND":
        return TrackingError(
            f"{server} lacks a part of MLflow's API. Check the address and its path in {endpoint.origin}. "
            f"It said: {said[:200]}"
        )
    if code in _PASSING:
        return TrackingUnavailableError(
            f"{server} could not be reached, or failed. Check that it is running and that the address in "
            f"{endpoint.origin} is right; a retry is safe. The cause: {said}"
        )
    return TrackingError(f"{server} refused a request: {said}")


def error_code(error: Exception) -> str:
    """Return MLflow's error code. Its catch-all, `INTERNAL_ERROR`, is replaced by one for the cause."""
    if isinstance(error, MlflowException) and error.error_code != "INTERNAL_ERROR":
        return str(error.error_code)
    if (status := _status(error)) in _CODE_OF_STATUS:
        return _CODE_OF_STATUS[status]
    may_pass = status in (408, 429) or status >= 500 if status else _is_outage(error)
    return "TEMPORARILY_UNAVAILABLE" if may_pass else "BAD_REQUEST"


def _status(error: Exception) -> int:
    """Return the HTTP status, or 0. Artifact uploads raise the HTTP library's errors; others quote it."""
    quoted = re.search(r"error code (\d{3}) !=|\b(\d{3}) (?:Client|Server) Error", str(error))
    status = getattr(getattr(error, "response", None), "status_code", None)
    return int(status or (quoted[1] or quoted[2] if quoted else 0))


def _is_outage(error: BaseException | None) -> bool:
    """Whether the server, the network or the database failed, rather than a check in the client."""
    if error is None:
        return False
    is_remote = isinstance(
        error, RestException | RequestException | ConnectionError | TimeoutError | DBAPIError
    )
    # The errors of a transfer's threads survive only as text.
    return (
        is_remote
        or "failures occurred while" in str(error)
        or _is_outage(error.__cause__ or error.__context__)
    )
