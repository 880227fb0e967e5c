"""A throwaway PostgreSQL server on loopback, from the system's package."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

USER = "labelshift"
PASSWORD = "postgres-test-password"
_SECONDS_TO_START = 180


@dataclass(frozen=True)
class Postgres:
    port: int

    def url(self, database="postgres", *, driver="psycopg2"):
        """A SQLAlchemy URL."""
        return f"postgresql+{driver}://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def airflow_connection(self, database="postgres", **changes):
        """The value of an AIRFLOW_CONN_... variable."""
        fields = {"conn_type": "postgres", "host": "127.0.0.1", "port": self.port, "schema": database}
        return json.dumps(fields | {"login": USER, "password": PASSWORD} | changes)

    def execute(self, statement, database="postgres"):
        """Run and commit one statement, such as CREATE DATABASE, and return its rows."""
        import psycopg

        options = {"user": USER, "password": PASSWORD, "dbname": database, "autocommit": True}
        with psycopg.connect(host="127.0.0.1", port=self.port, **options) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []


@contextmanager
def running_postgres():
    programs = _programs()
    # Not pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="labelshift-postgres-") as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        account = _account(folder)
        initdb = [programs / "initdb", "-D", "data", "-U", USER, "--pwfile=password", "--auth=scram-sha-256"]
        initdb += ["--no-sync", "--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=folder, **account)

        port = _free_port()
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, **account)
        try:
            _wait_until_ready(server, programs, port, folder / "log")
            yield Postgres(port)
        finally:
            server.send_signal(signal.SIGINT)  # SIGTERM would wait for the clients to leave
            server.wait(_SECONDS_TO_START)


def _programs():
    # Debian keeps the server's programs off the PATH.
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        raise RuntimeError("These tests need PostgreSQL's server. On Debian: apt-get install postgresql")
    return Path(initdb).resolve().parent


def _account(folder):
    """PostgreSQL refuses to run as root, so root hands the folder to another user."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in (folder, *folder.iterdir()):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_ready(server, programs, port, log):
    deadline = time.monotonic() + _SECONDS_TO_START
    ask = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", USER, "-d", "postgres"]
    while subprocess.run(ask, check=False).returncode:
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")
        time.sleep(0.1)
