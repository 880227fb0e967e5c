"""Start the stack as `make up` does, and talk to it over HTTP alone."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from tests.support.mlflow_server import free_port

DOCKER = Path(__file__).parents[2] / "docker"
PATIENCE = 900


class Stack:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "launcher.log"
        ports = {"STACK_AIRFLOW_PORT": str(free_port()), "STACK_MLFLOW_PORT": str(free_port())}
        self.airflow_url, self.mlflow_url = (f"http://127.0.0.1:{port}" for port in ports.values())
        with self.output.open("w") as output:
            self.launcher = psutil.Popen(
                [sys.executable, DOCKER / "up.py"],
                env={**os.environ, **ports, "STACK_DIR": str(folder)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def secrets(self):
        return read_variables(self.folder / "secrets.env")

    def wait_for(self, what, find):
        """Return the first true result of `find`."""
        deadline = time.monotonic() + PATIENCE
        while not (found := find()):
            assert self.launcher.poll() is None, self.output.read_text()
            assert time.monotonic() < deadline, f"Waited {PATIENCE} s for {what}."
            time.sleep(2)
        return found

    def airflow(self, user):
        login = {"username": user, "password": self.secrets[f"AIRFLOW_{user.upper()}_PASSWORD"]}
        token = Api(self.airflow_url).send("POST", "auth/token", **login)["access_token"]
        return Api(f"{self.airflow_url}/api/v2", headers={"Authorization": f"Bearer {token}"})

    def mlflow(self):
        return Api(f"{self.mlflow_url}/api/2.0", auth=("admin", self.secrets["MLFLOW_ADMIN_PASSWORD"]))

    def listening_addresses(self):
        addresses = set()
        for process in self.launcher.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                addresses |= {link.laddr for link in process.net_connections() if link.status == "LISTEN"}
        return addresses

    def interrupt(self):
        """Press Ctrl-C, and return the launcher's status and the processes that outlived it."""
        family = self.launcher.children(recursive=True)
        self.launcher.send_signal(signal.SIGINT)
        status = self.launcher.wait(PATIENCE)
        _, left = psutil.wait_procs(family, timeout=10)
        return status, [process.cmdline() for process in left if process.status() != psutil.STATUS_ZOMBIE]


class Api:
    def __init__(self, url, **options):
        self.url, self.options = url, options

    def request(self, method, path, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, f"{self.url}/{path}", timeout=120, **self.options, **arguments)

    def get(self, path, /, **params):
        return _json(self.request("GET", path, params=params))

    def send(self, method, path, /, **body):
        return _json(self.request(method, path, json=body))


def _json(response):
    assert response.ok, f"{response.request.method} {response.url}: {response.status_code} {response.text}"
    return response.json()


def read_variables(file):
    return dict(line.split("=", 1) for line in file.read_text().split())


@contextmanager
def running_stack(folder):
    stack = Stack(folder)
    try:
        stack.wait_for("the stack to start", lambda: "Ready." in stack.output.read_text())
        yield stack
    finally:
        if stack.launcher.poll() is None:
            stack.interrupt()
