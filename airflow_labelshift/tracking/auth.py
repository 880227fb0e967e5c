"""An MLflow auth plugin that signs requests with a connection's credentials.

MLflow's usual variables lose to `~/.mlflow/credentials` and `~/.netrc`, cannot carry extra headers, and
are inherited by every subprocess. MLflow imports this module as it starts, so it must stay light.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from airflow_labelshift.internals import auth_plugin

PROVIDER_NAME = "labelshift"

Signer = Callable[[Any], Any]

# Not a context variable, because MLflow transfers artifacts in worker threads.
_signers: list[tuple[Signer, Callable[[], Signer | None]]] = []


class ConnectionAuthProvider:
    """Found by MLflow through the `mlflow.request_auth_provider` entry point."""

    def get_name(self) -> str:
        return PROVIDER_NAME

    def get_auth(self) -> Signer | None:
        return _signers[-1][0] if _signers else None


@contextmanager
def signing(headers: Mapping[str, str], *, servers: Iterable[str]) -> Iterator[None]:
    """Add `headers` to MLflow's requests to `servers`, and to no other host.

    MLflow uses one plugin at a time. So unless the headers authenticate, the worker's own is called too.
    """
    hosts = {urlsplit(server).hostname for server in servers}
    own = _workers_own()
    authenticates = any(name.lower() == "authorization" for name in headers)

    def sign(request: Any) -> Any:
        if urlsplit(request.url).hostname in hosts:
            request.headers.update(headers)
            if authenticates:
                return request
        then = own()
        return then(request) if then else request

    _signers.append((sign, own))
    try:
        yield
    finally:
        _signers.remove((sign, own))


def _workers_own() -> Callable[[], Signer | None]:
    """Return a getter of the signer that MLflow would use without our session."""
    from mlflow.environment_variables import MLFLOW_TRACKING_AUTH, MLFLOW_TRACKING_AWS_SIGV4

    if (name := MLFLOW_TRACKING_AUTH.get()) == PROVIDER_NAME:  # a session inside another
        return _signers[-1][1] if _signers else lambda: None
    if MLFLOW_TRACKING_AWS_SIGV4.get():
        return lambda: import_module("requests_auth_aws_sigv4").AWSSigV4("execute-api")
    return lambda: auth_plugin(name) if name else None
