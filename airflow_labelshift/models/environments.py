"""The Python that runs a model: one that the user names, or one built from the model's requirements.

It runs, as does the installer, without the worker's secrets and never for longer than the worker.
"""

import fcntl
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_labelshift.errors import ConfigurationError, ModelError
from airflow_labelshift.models.versions import read_description
from airflow_labelshift.sources import hide_credentials

log = logging.getLogger(__name__)

FROM_MODEL = "model"
CACHE_VARIABLE = "LABELSHIFT_CACHE"
_OLDEST_PYTHON = (3, 9)
_READY = "labelshift-ready"
# The installer must reach the package index, so it gets that index's settings and any password in them.
_INSTALLER_VARIABLES = ("UV_*", "*_PROXY", "*_proxy", "NETRC")
_PIP_SETTINGS = ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")
# These describe the worker's own environment.
_NOT_FOR_THE_MODEL = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_PYTHON", "UV_SYSTEM_PYTHON")
_WAYS_OUT = (
    "Correct the model's requirements.txt, or build an environment yourself and pass its Python as "
    "environment."
)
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


def interpreter_for(directory: Path, environment: str) -> Path:
    """The interpreter for the model in ``directory``, which is built if need be."""
    if environment == FROM_MODEL:
        return _built_for(directory)
    # Never resolved: a virtual environment's Python is a link that must be called by its own name.
    if (found := shutil.which(os.path.expanduser(environment))) is None:
        raise ConfigurationError(
            f"environment is {environment!r}, which is no program on this machine. Give the path of a "
            "Python interpreter, such as /opt/fraud/bin/python, or 'model' to build one from the model's "
            "requirements."
        )
    return Path(found).absolute()


def _cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _built_for(directory: Path) -> Path:
    python, extras = _python_version(directory), _extra_requirements(directory)
    cache = Path(os.environ.get(CACHE_VARIABLE) or _cache_root() / "airflow-labelshift").absolute()
    folder = cache / "environments" / f"python{python}-{_key(directory, extras)}"
    interpreter = folder / "bin" / "python"

    def is_ready() -> bool:
        # The link breaks when the Python that it was built on is removed.
        return (folder / _READY).exists() and interpreter.exists()

    if is_ready():
        return interpreter
    try:
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = folder.with_name(f"{folder.name}.lock").open("w")
    except OSError as error:
        raise ConfigurationError(
            f"The model's environment cannot be kept in {cache}: {error.strerror}. Set {CACHE_VARIABLE} to a "
            "folder that this user can write to."
        ) from None
    with lock:
        log.info("Building the model's environment in %s, unless another task is doing so.", folder)
        fcntl.flock(lock, fcntl.LOCK_EX)  # The system lets go of it if this process dies.
        if not is_ready():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                _build(directory, folder, python, extras)
                (folder / _READY).touch()
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return interpreter


def _python_version(directory: Path) -> str:
    saved = read_description(directory)["flavors"].get("python_function", {}).get("python_version")
    found = re.match(r"(\d+)\.(\d+)", str(saved))
    if found is None or (int(found[1]), int(found[2])) < _OLDEST_PYTHON:
        raise ModelError(
            f"The model was saved on Python {saved}, and its own environment must have 3.9 or later. Pass as "
            "environment the path of a later Python that can load it."
        )
    return found[0]


def _extra_requirements(directory: Path) -> list[str]:
    """What loading the model needs, and its requirements may take for granted."""
    if not (directory / "requirements.txt").is_file():
        raise ModelError(f"The model has no requirements.txt to build an environment from. {_WAYS_OUT}")
    listed = (directory / "requirements.txt").read_text(encoding="utf-8")
    version = str(read_description(directory).get("mlflow_version", ""))

    def lacks(name: str) -> bool:
        return not re.search(rf"(?im)^(wheels/)?{name}(?![a-z])", listed)

    extras = ["pandas"] * lacks("pandas") + [f"mlflow=={version}" if version else "mlflow"] * lacks("mlflow")
    # MLflow 2 imports pkg_resources, which later releases of setuptools have dropped.
    return extras + ["setuptools<81"] * (version.startswith(("1.", "2.")) and lacks("setuptools"))


def _key(directory: Path, extras: list[str]) -> str:
    files = [
        directory / "requirements.txt",
        directory / "constraints.txt",
        *sorted(directory.glob("wheels/*")),
    ]
    digest = hashlib.sha256(
        json.dumps([sys.platform, platform.machine(), platform.libc_ver(), extras]).encode()
    )
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:20]


def _build(directory: Path, folder: Path, python: str, extras: list[str]) -> None:
    _uv(
        ["venv", "--no-project", "--python", _base_python(python), folder],
        directory,
        f"Install Python {python} on this worker, or pass as environment a Python that can load the model.",
    )
    wanted = ["--requirements", "requirements.txt", *extras]
    _uv(["pip", "install", "--python", folder / "bin" / "python", *wanted], directory, _WAYS_OUT)


def _base_python(version: str) -> str:
    """uv searches the path and can download, but does not see versions that pyenv has not activated."""
    if version == f"{sys.version_info.major}.{sys.version_info.minor}":
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    return str(max(pyenv.glob(f"versions/{version}.*/bin/python"), default=version))


def _uv(arguments: list[str | Path], directory: Path, advice: str) -> None:
    from uv import find_uv_bin

    with TemporaryDirectory(prefix="labelshift-") as home:
        data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
        variables = {
            "UV_CACHE_DIR": str(_cache_root() / "uv"),
            "UV_PYTHON_INSTALL_DIR": str(data / "uv" / "python"),
            **{f"UV_{name}": value for name in _PIP_SETTINGS if (value := os.environ.get(f"PIP_{name}"))},
            **plain_variables(Path(home), also=_INSTALLER_VARIABLES),
        }
        variables = {name: value for name, value in variables.items() if name not in _NOT_FOR_THE_MODEL}
        # From the model's folder, to which the paths of its own wheels are relative.
        program = Program(
            [find_uv_bin(), "--quiet", *arguments], name="uv", variables=variables, folder=directory
        )
        try:
            if program.process.wait(timeout_seconds()) == 0:
                return
            fault = None
        except subprocess.TimeoutExpired:
            fault = f"did not finish within {timeout_seconds():g} seconds, the limit in {TIMEOUT_VARIABLE}."
        finally:
            program.stop()
    raise ModelError(f"The model's environment could not be built. {advice} uv {fault or program.ending()}")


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
