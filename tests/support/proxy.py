"""A loopback proxy in front of a test's MLflow server, which sees each request and can drop it."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

_HOP_BY_HOP = {"connection", "content-encoding", "content-length", "host", "transfer-encoding"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def writes(self):
        return self.method != "GET" and not self.path.endswith("/search")


class Proxy(ThreadingHTTPServer):
    """`drops(request)` keeps a request from the server, and `loses(request)` its reply from the client."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.drops = self.loses = lambda request: False


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body)
        self.server.seen.append(request)
        if self.server.drops(request):
            return
        reply = requests.request(
            request.method,
            self.server.upstream + request.path,
            headers=_end_to_end(request.headers),
            data=body,
            allow_redirects=False,
            timeout=120,
        )
        if self.server.loses(request):
            return
        self.send_response(reply.status_code)
        for name, value in {**_end_to_end(reply.headers), "Content-Length": len(reply.content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *arguments):
        pass


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP}


@contextmanager
def proxying(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
