"""MLflow's errors as ours: whether a retry can help, and what to change."""

import re

from mlflow.exceptions import MlflowException, RestException
from requests import RequestException
from sqlalchemy.exc import DBAPIError

from airflow_labelshift.errors import TrackingError, TrackingUnavailableError
from airflow_labelshift.tracking.endpoint import Endpoint, without_credentials

_PASSING = {
    "ABORTED",
    "DEADLINE_EXCEEDED",
    "REQUEST_LIMIT_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "TEMPORARILY_UNAVAILABLE",
}
_CODE_OF_STATUS = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 501: "NOT_IMPLEMENTED"}


def explain(error: Exception, endpoint: Endpoint) -> Exception:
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
        return TrackingError(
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
    """MLflow's code. It gives `INTERNAL_ERROR` to whatever has no other, so that one is looked into."""
    if isinstance(error, MlflowException) and error.error_code != "INTERNAL_ERROR":
        return str(error.error_code)
    if (status := _status(error)) in _CODE_OF_STATUS:
        return _CODE_OF_STATUS[status]
    may_pass = status in (408, 429) or status >= 500 if status else _is_outage(error)
    return "TEMPORARILY_UNAVAILABLE" if may_pass else "BAD_REQUEST"


def _status(error: Exception) -> int:
    """Of the HTTP reply, or 0. Artifact uploads raise the HTTP library's errors; the rest only quote it."""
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
