"""The Python that runs a model: one that the user names, or one built from the model's requirements."""

import fcntl
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_labelshift.errors import ConfigurationError, ModelError
from airflow_labelshift.models.description import read_description
from airflow_labelshift.models.processes import TIMEOUT_VARIABLE, Program, plain_variables, timeout_seconds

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
