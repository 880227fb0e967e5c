"""Programs that run for a model: without the worker's secrets, and never for longer than the worker."""

import logging
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.sources import hide_credentials

log = logging.getLogger(__name__)

TIMEOUT_VARIABLE, PASSED_VARIABLE = "LABELSHIFT_MODEL_TIMEOUT", "LABELSHIFT_MODEL_VARIABLES"
_DEFAULT_TIMEOUT = 3600
# What programs need to find libraries, devices and certificates. None of them is a secret.
_HARMLESS = (
    *("PATH", "LANG", "LC_*", "TZ", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "JAVA_HOME"),
    *("*_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "CUDA_HOME", "CUDA_VISIBLE_DEVICES"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "KERAS_BACKEND"),
    # The worker's word on which formats may be loaded holds for the model's process too.
    *("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "MLFLOW_ALLOW_MODEL_CODE_EXECUTION"),
)
_SHOWN_LINES, _LOGGED_LINES, _LONGEST_LINE = 15, 1000, 2000


def timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise ConfigurationError(f"{TIMEOUT_VARIABLE} is {text!r}, but must be a number of seconds above 0.")


def plain_variables(home: Path, also: Sequence[str] = ()) -> dict[str, str]:
    """The worker's harmless variables, those that match ``also``, and a home with no keys in it."""
    patterns = (*_HARMLESS, *also)
    kept = {
        name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)
    }
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    } | kept


class Program:
    """A running program, whose output goes to the log.

    It shares a process group with a shell that waits on a pipe from this process, and then kills the group.
    The pipe closes however this process ends, so neither the program nor any child of it is left behind.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        name: str,
        variables: Mapping[str, str],
        folder: Path,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name, self._last_lines = name, deque[str](maxlen=_SHOWN_LINES)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            process_group=0,
        )
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=variables,
                cwd=folder,
                pass_fds=descriptors,
                process_group=self._guard.pid,
            )
        except BaseException:
            self._guard.communicate()
            raise
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def stop(self) -> None:
        """End the program and all that it started."""
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self.process.kill()  # In case it has left the group.
        self.process.wait()
        self._listener.join(timeout=5)

    def ending(self) -> str:
        """How a stopped program ended, with the last that it printed."""
        code = self.process.returncode
        if code >= 0:
            return f"exited with status {code}.{self.last_words()}"
        hint = ", as when memory runs out" if -code == signal.SIGKILL else ""
        return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}.{self.last_words()}"

    def last_words(self) -> str:
        return (
            "".join([" Its last output was:", *(f"\n  {line}" for line in self._last_lines)])
            if self._last_lines
            else ""
        )

    def _listen(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for count, raw in enumerate(iter(lambda: output.readline(_LONGEST_LINE), b"")):
                if line := hide_credentials(raw.decode(errors="replace").rstrip()):
                    self._last_lines.append(line)
                if count == _LOGGED_LINES:
                    log.info("%s: further output is left out.", self._name)
                elif line and count < _LOGGED_LINES:
                    log.info("%s: %s", self._name, line)
