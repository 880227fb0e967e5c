"""Opening a model, and the `Scorer` of one that runs in another Python."""

import os
import pickle
import select
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NoReturn, cast

from airflow_labelshift import errors
from airflow_labelshift.errors import ConfigurationError, ModelError
from airflow_labelshift.models import child, wire
from airflow_labelshift.models.environments import (
    PASSED_VARIABLE,
    TIMEOUT_VARIABLE,
    Program,
    interpreter_for,
    plain_variables,
    timeout_seconds,
)
from airflow_labelshift.models.scorer import LocalScorer, Scorer
from airflow_labelshift.models.versions import ADVICE, HERE

# A later try may get past these.
_PASSING = {kind.__name__: kind for kind in (MemoryError, ConnectionError, TimeoutError)}


@contextmanager
def open_scorer(directory: Path, environment: str | None) -> Iterator[Scorer]:
    """Load a model in this process, or in the interpreter that ``environment`` names or asks for."""
    if environment is None:
        yield LocalScorer(directory)
    else:
        with closing(RemoteScorer(directory, environment)) as scorer:
            yield scorer


class RemoteScorer(Scorer):
    """``environment`` is the path of an interpreter, or "model". Close it to end the model's process."""

    def __init__(self, directory: Path, environment: str) -> None:
        self.directory, self.environment = Path(directory).absolute(), environment
        self._python, self._timeout = interpreter_for(self.directory, environment), timeout_seconds()
        self._task = "starting"
        resources = ExitStack()
        self._finalizer = weakref.finalize(self, resources.close)
        try:
            self._start(resources)
            described = self._exchange(None)
        except BaseException:
            self.close()
            raise
        for name in child.DESCRIBED:
            setattr(self, name, described[name])

    def close(self) -> None:
        self._finalizer()

    def _start(self, resources: ExitStack) -> None:
        home = Path(
            resources.enter_context(TemporaryDirectory(prefix="labelshift-", ignore_cleanup_errors=True))
        )
        passed = os.environ.get(PASSED_VARIABLE, "").replace(",", " ").split()
        variables = plain_variables(home, also=passed)
        variables["PATH"] = os.pathsep.join([str(self._python.parent), variables.get("PATH", os.defpath)])
        # A socket of their own, so that the model may print what it likes.
        self._socket, theirs = socket.socketpair()
        resources.enter_context(self._socket).settimeout(self._timeout)
        self._stream = cast(BinaryIO, self._socket.makefile("rwb"))
        resources.callback(_close, self._stream)
        # Isolated from the worker's PYTHONPATH, and unbuffered so that a crash loses no output.
        command = [str(self._python), "-I", "-u", child.__file__, str(theirs.fileno()), str(self.directory)]
        with theirs:
            try:
                self._program = Program(
                    command, name="model", variables=variables, folder=home, descriptors=[theirs.fileno()]
                )
            except OSError as error:
                raise ConfigurationError(
                    f"environment is {str(self._python)!r}, which cannot be run: {error.strerror}. Give the "
                    "path of a Python interpreter."
                ) from None
        resources.callback(self._program.stop)

    def _ask(self, task: str, method: str, *arguments: Any) -> Any:
        if not self._finalizer.alive:
            raise ModelError(f"The model's process ({self._python}) has ended. Load the model again.")
        self._task = task
        return self._exchange((method, arguments))

    def _exchange(self, request: Any) -> Any:
        try:
            if request is not None:
                wire.send(self._stream, request)
            self._wait()
            kind, result = wire.receive(self._stream)
        except TimeoutError:
            self.close()
            raise ModelError(
                f"The model's process ({self._python}) gave no answer for {self._timeout:g} seconds while "
                f"{self._task}, and was stopped. If it needs longer, raise {TIMEOUT_VARIABLE}."
                f"{self._program.last_words()}"
            ) from None
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self._ended(error)
        except BaseException:  # Such as Airflow's own timeout. A later call would get this one's answer.
            self.close()
            raise
        if kind is not None:
            self._raise(kind, result)
        return result

    def _wait(self) -> None:
        """A process that the model forked may hold the socket open after the model has died."""
        deadline, waiting = time.monotonic() + self._timeout, select.poll()
        waiting.register(self._socket, select.POLLIN)
        while not waiting.poll(200):
            if self._program.process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError

    def _ended(self, error: Exception) -> NoReturn:
        with suppress(Exception):
            self._program.process.wait(5)
        has_ended = self._program.process.returncode is not None
        self.close()
        advice = " It must be Python 3.9 or later, with MLflow, pandas and the model's requirements."
        raise ModelError(
            f"The model's process ({self._python}) failed while "
            f"{self._task}.{advice * (self._task == 'starting')} It "
            + (self._program.ending() if has_ended else f"sent what cannot be read: {error}.")
        ) from None

    def _raise(self, kind: str, message: str) -> NoReturn:
        advice = (
            "Give that environment the versions in the model's requirements.txt, and pin any that it "
            "leaves open."
        )
        message = message.replace(HERE, f"its environment ({self._python})").replace(ADVICE, advice)
        message = message.replace("Pass train_fn, or use", "Use").replace(", or pass train_fn", "")
        known = getattr(errors, kind, None)
        if isinstance(known, type) and issubclass(known, errors.LabelShiftError):
            raise known(message)
        if kind in _PASSING:
            raise _PASSING[kind](message)
        raise ModelError(f"The model's process ({self._python}) failed while {self._task}: {kind}: {message}")


def _close(stream: BinaryIO) -> None:
    with suppress(OSError):  # It would flush what a dead process never read.
        stream.close()
