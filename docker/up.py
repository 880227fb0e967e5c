"""Run the services of compose.yaml without Docker, on loopback, until Ctrl-C.

STACK_DIR, STACK_AIRFLOW_PORT and STACK_MLFLOW_PORT choose the folder and the two web interfaces' ports.
"""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event

import databases
import yaml
from processes import Service, StackError, run

HERE = Path(__file__).resolve().parent
LOOPBACK = "127.0.0.1"
DEFAULT_PORTS = {"STACK_AIRFLOW_PORT": "8080", "STACK_MLFLOW_PORT": "5000"}
WELCOME = """
Airflow  http://127.0.0.1:{STACK_AIRFLOW_PORT}  as admin, with AIRFLOW_ADMIN_PASSWORD
MLflow   http://127.0.0.1:{STACK_MLFLOW_PORT}  as admin, with MLFLOW_ADMIN_PASSWORD
The passwords are in {STACK_DIR}/secrets.env, and the logs in {STACK_DIR}/logs.
Ready. Unpause the DAG chargebacks to see outcomes confirm a correction; Ctrl-C stops everything."""


def main() -> None:
    stop = Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    folder = Path(os.environ.get("STACK_DIR", HERE / "state")).resolve()
    with _claimed(folder):
        postgres_port, redis_port, web_ports = _ports()
        secrets = _secrets(folder / "secrets.env")
        addresses = {
            "STACK_DIR": str(folder),
            "STACK_POSTGRES": f"{LOOPBACK}:{postgres_port}",
            "STACK_REDIS": f"{LOOPBACK}:{redis_port}",
            **dict.fromkeys(("STACK_BIND", "STACK_AIRFLOW_HOST", "STACK_MLFLOW_HOST"), LOOPBACK),
            **web_ports,
        }
        services = [
            databases.postgres(
                folder / "postgres", port=postgres_port, password=secrets["POSTGRES_PASSWORD"]
            ),
            databases.redis(folder / "redis", port=redis_port, password=secrets["REDIS_PASSWORD"]),
            *_built_services(addresses | secrets),
        ]
        welcome = WELCOME.format(**addresses)
        run(services, logs=folder / "logs", stop=stop, on_ready=lambda: print(welcome, flush=True))


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    for part in ("logs", "home"):
        (folder / part).mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StackError(f"The stack is already running in {folder}.") from None
        yield


def _ports() -> tuple[int, int, dict[str, str]]:
    """Pick ports for the databases, and make sure that a health check cannot reach someone else's server."""
    with ExitStack() as held:

        def reserve(port: int) -> int:
            return int(held.enter_context(socket.create_server((LOOPBACK, port))).getsockname()[1])

        web_ports = {name: os.environ.get(name, default) for name, default in DEFAULT_PORTS.items()}
        for name, port in web_ports.items():
            try:
                web_ports[name] = str(reserve(int(port)))
            except (OSError, OverflowError, ValueError):
                raise StackError(f"{port!r} is not a free port. Choose another with {name}.") from None
        return reserve(0), reserve(0), web_ports


def _secrets(file: Path) -> dict[str, str]:
    subprocess.run(["bash", HERE / "make-secrets.sh", file], check=True)
    return dict(line.split("=", 1) for line in file.read_text().split())


def _built_services(values: Mapping[str, str]) -> Iterator[Service]:
    """Yield the services that run in our image. As in a container, none sees the caller's variables."""
    image = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": f"{values['STACK_DIR']}/home",
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(HERE.parent),
    }
    for name, service in yaml.safe_load((HERE / "compose.yaml").read_text())["services"].items():
        if "build" in service:
            variables = {variable: values[variable] for variable in service["environment"]}
            yield Service(
                name=name,
                command=service["command"],
                check=service["healthcheck"]["test"][1:] if "healthcheck" in service else None,
                after=frozenset(service["depends_on"]),
                options={"cwd": HERE.parent, "env": image | variables},
            )


if __name__ == "__main__":
    try:
        main()
    except StackError as error:
        sys.exit(str(error))
