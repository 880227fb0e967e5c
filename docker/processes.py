"""Start services in order, and stop them with everything that they started."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import psutil

SECONDS_TO_START = 900
SECONDS_TO_STOP = 30


class StackError(Exception):
    """Something that the person who starts the stack has to put right."""


@dataclass(frozen=True, kw_only=True)
class Service:
    """With a `check` it runs until it is stopped; without, it is a step that must succeed."""

    name: str
    command: Sequence[str]
    check: Sequence[str] | None = None
    after: frozenset[str] = frozenset()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `subprocess.Popen`, for the command and the check."""


def run(services: Sequence[Service], *, logs: Path, stop: Event, on_ready: Callable[[], None]) -> None:
    """Run the services until `stop` is set or one of them fails."""
    started: dict[str, psutil.Popen] = {}
    waiting = list(services)
    deadline = time.monotonic() + SECONDS_TO_START
    try:
        while not stop.wait(1):
            for service in services:
                _raise_if_failed(service, started.get(service.name), logs)
            if not waiting:
                continue
            waiting = _advance(waiting, started, logs)
            if not waiting:
                on_ready()
            elif time.monotonic() > deadline:
                names = ", ".join(service.name for service in waiting)
                raise StackError(f"Not ready after {SECONDS_TO_START} s: {names}. The logs are in {logs}")
    finally:
        for process in reversed(started.values()):
            _stop(process)


def _advance(waiting: list[Service], started: dict[str, psutil.Popen], logs: Path) -> list[Service]:
    """Start whatever can start, and return the services that are not ready yet."""
    waiting = [s for s in waiting if s.name not in started or not _is_ready(s, started[s.name])]
    for service in waiting:
        if service.name not in started and service.after.isdisjoint(other.name for other in waiting):
            print(f"Starting {service.name}", flush=True)
            with (logs / f"{service.name}.log").open("w") as log:
                # In a session of its own, so that Ctrl-C reaches only us and the order of stopping is ours.
                started[service.name] = psutil.Popen(
                    service.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **service.options,
                )
    return waiting


def _is_ready(service: Service, process: psutil.Popen) -> bool:
    if service.check is None:
        return process.poll() == 0
    return subprocess.run(service.check, capture_output=True, **service.options).returncode == 0


def _raise_if_failed(service: Service, process: psutil.Popen | None, logs: Path) -> None:
    status = None if process is None else process.poll()
    if status is not None and (status != 0 or service.check is not None):
        log = logs / f"{service.name}.log"
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise StackError(f"{service.name} stopped with status {status}. {log} ends with:\n{ending}")


def _stop(process: psutil.Popen) -> None:
    """Ask the main process to stop. Kill what is left afterwards, also in other sessions, as tasks are."""
    if process.poll() == 0:
        return
    family = []
    with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        process.wait(SECONDS_TO_STOP)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
