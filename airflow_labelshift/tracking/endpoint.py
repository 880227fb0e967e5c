"""Where MLflow is and how to sign in. Needs only the standard library."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_HEADER = re.compile(
    r"(?i)auth|token|key|secret|pass|cookie|credential|signature|jwt|assertion|session"
)
# Under another name, a shorter value is taken for a word such as a team's name, which logs may show.
_SHORTEST_TOKEN = 20
_ENVIRONMENT = "MLflow's environment variables"
_WORKSPACE_HEADER = "x-mlflow-workspace"


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """An MLflow installation. Without a `tracking_uri`, MLflow's own settings apply."""

    tracking_uri: str | None = field(default=None, repr=False)
    registry_uri: str | None = field(default=None, repr=False)
    ui_url: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    origin: str = _ENVIRONMENT

    def request_headers(self) -> dict[str, str]:
        """Return what to add to each request."""
        headers = dict(self.headers)
        if self.username and self.password:
            pair = f"{self.username}:{self.password}".encode()
            headers["Authorization"] = f"Basic {b64encode(pair).decode()}"
        elif self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        return headers

    @property
    def named_server(self) -> str | None:
        """The server's address, unless it was left to MLflow's own settings."""
        return address_of(self.tracking_uri) if self.tracking_uri and self.origin != _ENVIRONMENT else None

    @property
    def workspace(self) -> str | None:
        return next(
            (value for name, value in self.headers.items() if name.lower() == _WORKSPACE_HEADER), None
        )

    def secrets(self) -> list[str]:
        """Return every spelling of the credentials, longest first."""
        found = [self.password, self.token]
        for name, value in self.request_headers().items():
            is_long = len(value) >= _SHORTEST_TOKEN and name.lower() != _WORKSPACE_HEADER
            found.append(value if is_long or _SECRET_HEADER.search(name) else None)
        for uri in (self.tracking_uri, self.registry_uri):
            found.append(uri and unquote(urlsplit(uri).password or ""))
        spellings = {spelling for text in found if text for spelling in (text, quote(text, safe=""))}
        return sorted(spellings, key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Return `text` without credentials."""
        text = without_credentials(text)
        for secret in self.secrets():
            text = text.replace(secret, "***")
        return text


def without_credentials(text: str) -> str:
    """Drop the `user:password@` from each URI in `text`."""
    return _USERINFO.sub("", text)


def address_of(uri: str) -> str:
    """Return the URI without credentials or query: enough to tell one server from another."""
    return without_credentials(uri).partition("?")[0].rstrip("/")


def is_http(uri: str) -> bool:
    return urlsplit(uri).scheme in ("http", "https")
