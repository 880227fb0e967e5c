"""A real MLflow server on loopback."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import requests

ADMIN = "admin"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until_logged(text, server, log, *, name, seconds):
    deadline = time.monotonic() + seconds
    while text not in log.read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{name} did not start:\n{log.read_text()[-3000:]}")
        time.sleep(0.1)


@contextmanager
def running_server(folder, *, port=None, password=None, environment=None, python=sys.executable):
    """Yield the server's address. With a `password`, it asks for that of the user `admin`."""
    url = f"http://127.0.0.1:{port or free_port()}"
    command = [
        *(python, "-m", "mlflow", "server", "--workers", "1"),
        *("--host", "127.0.0.1", "--port", url.rpartition(":")[2]),
        *("--backend-store-uri", f"sqlite:///{folder}/server.db"),
        *("--artifacts-destination", str(folder / "artifacts")),
    ]
    variables = {
        **os.environ,
        "PATH": os.path.dirname(python) + os.pathsep + os.environ["PATH"],
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        **(environment or {}),
    }
    if password is not None:
        command += ["--app-name", "basic-auth"]
        variables |= _auth_settings(folder, password)
    log = folder / "server.log"
    with log.open("a") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        _wait_until_healthy(url, server, log)
        yield url
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _auth_settings(folder, password):
    config = folder / "auth.ini"
    config.write_text(
        "[mlflow]\ndefault_permission = READ\n"
        f"database_uri = sqlite:///{folder}/auth.db\nadmin_username = {ADMIN}\nadmin_password = {password}\n"
        "authorization_function = mlflow.server.auth:authenticate_request_basic_auth\n"
    )
    return {"MLFLOW_AUTH_CONFIG_PATH": str(config), "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex()}


def _wait_until_healthy(url, server, log):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if requests.get(f"{url}/health", timeout=10).ok:
                return
        except requests.RequestException:
            pass
        time.sleep(0.3)
    raise RuntimeError(f"The MLflow server did not start:\n{log.read_text()[-3000:]}")
