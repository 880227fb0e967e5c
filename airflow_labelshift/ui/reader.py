"""Reads MLflow for the pages, in one process for each connection.

A session keeps its credentials in its process's environment, so the API server could hold only one at a time,
and an MLflow that hangs would hold up every page.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from airflow_labelshift.errors import LabelShiftError, TrackingError, TrackingUnavailableError
from airflow_labelshift.report.documents import Documents, Failure
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.steps.record import read_record
from airflow_labelshift.tracking.batch_run import Tag
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.session import Session, connect, if_exists

T = TypeVar("T")

# The longest that a page waits. A request gives up by then too, so that the process is free for the next.
PATIENCE = 20
_SETTINGS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(PATIENCE), "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


class Reader:
    """One process, which answers in turn and ends with the API server. `started` is done once it is ready."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, **_SETTINGS}
        )
        self._turns = ThreadPoolExecutor(1)
        self.started = self._turns.submit(self._exchange)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def submit(
        self, endpoint: Endpoint, read: Callable[..., T], *arguments: Any, **options: Any
    ) -> Future[T]:
        """Have the process call `read` with a session on `endpoint`, and with the other arguments."""
        return self._turns.submit(self._exchange, (endpoint, read, arguments, options))

    def _exchange(self, request: object = None) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        try:
            if request is not None:
                requests.write(pickle.dumps(request))
                requests.flush()
            reply = pickle.load(replies)
        except (EOFError, OSError):
            raise TrackingUnavailableError(
                "The process that reads MLflow has stopped. The API server's log says why."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def serve() -> None:
    """Answer requests on the standard streams until they are closed."""
    with os.fdopen(os.dup(1), "wb") as replies, suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        os.dup2(2, 1)  # Whatever a library prints must not pass for a reply.
        reply: object = None
        while True:
            replies.write(pickle.dumps(reply))
            replies.flush()
            endpoint, read, arguments, options = pickle.load(sys.stdin.buffer)
            try:
                with connect(endpoint) as session:
                    reply = read(session, *arguments, **options)
            except (LabelShiftError, TrackingUnavailableError) as error:
                reply = error


def record_of(
    session: Session, gate: GateStatus, run_id: str
) -> tuple[Documents | Failure, str | None] | None:
    """Return a run's record and the id of its DAG run, or None if it is no run of this gate."""
    run = if_exists(session.client.get_run, run_id)
    if run is None or (run.info.experiment_id, run.data.tags.get(Tag.GATE_KEY)) != (
        gate.experiment_id,
        gate.key,
    ):
        return None
    if Tag.VERDICT not in run.data.tags and run.info.status != "FAILED":
        raise TrackingError("This batch has not been assessed yet. Its report comes with its verdict.")
    return read_record(session, run_id), run.data.tags.get(Tag.DAG_RUN_ID)
