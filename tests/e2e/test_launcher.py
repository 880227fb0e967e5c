"""How `make up` refuses to start, and how it ends when a service fails."""

import fcntl
import os
import runpy
import socket
import subprocess
import sys
from threading import Event

import psutil
import pytest

from tests.e2e.stack import DOCKER


def launch(folder, **variables):
    variables = {"STACK_DIR": str(folder), "STACK_AIRFLOW_PORT": "0", "STACK_MLFLOW_PORT": "0", **variables}
    return subprocess.run(
        [sys.executable, DOCKER / "up.py"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        result = launch(tmp_path, STACK_MLFLOW_PORT=str(other.getsockname()[1]))
    assert result.returncode == 1
    assert "Choose another with STACK_MLFLOW_PORT" in result.stderr


def test_a_second_stack_in_one_folder_is_refused(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = launch(tmp_path)
    assert result.returncode == 1
    assert "already running" in result.stderr


def test_a_service_that_fails_is_quoted_and_stops_the_others(tmp_path):
    processes = runpy.run_path(str(DOCKER / "processes.py"))
    service, options = processes["Service"], {"cwd": tmp_path}
    services = [
        service(
            name="server",
            command=["sh", "-c", "echo $$ > pid; exec sleep 600"],
            check=["test", "-s", "pid"],
            options=options,
        ),
        service(name="step", command=["sh", "-c", "echo no such table; exit 3"], after=frozenset({"server"})),
        service(name="later", command=["true"], after=frozenset({"step"})),
    ]

    with pytest.raises(processes["StackError"], match=r"(?s)step stopped with status 3.*no such table"):
        processes["run"](services, logs=tmp_path, stop=Event(), on_ready=pytest.fail)

    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not (tmp_path / "later.log").exists()
