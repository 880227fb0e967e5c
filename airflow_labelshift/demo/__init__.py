"""The gate on embedded Airflow and MLflow: the folder and environment of its process, and its results."""

import fcntl
import os
import shutil
import site
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from airflow_labelshift.errors import ConfigurationError

_MARKER = ".labelshift-demo"
_PARTS = ("airflow", "data", "home", "mlflow", "reports", "tmp")
# They mean something in a database URL, a glob, a template or Airflow's configuration.
_UNSAFE = set("?#%*[]{}$\\")
_FOREIGN = ("AIRFLOW", "MLFLOW", "DATABRICKS", "OPENLINEAGE", "OTEL_", "XDG_", "MPLCONFIGDIR")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a folder that is new, empty or the demo's own, with an earlier run's results removed."""
    if unsafe := sorted(_UNSAFE & set(str(folder))):
        raise ConfigurationError(
            f"The path {folder} holds {' '.join(unsafe)}, which Airflow or MLflow would misread. "
            "Choose another with --dir."
        )
    if folder.exists() and not (folder / _MARKER).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigurationError(
            f"{folder} exists and is not the demo's, so it was left alone. Choose a new or empty folder "
            "with --dir."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _MARKER).open("w") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigurationError(
                f"Another demo is running in {folder}. Wait for it, or choose another folder with --dir."
            ) from None
        for part in (folder / name for name in _PARTS):
            if part.exists():
                shutil.rmtree(part)
            part.mkdir()
        yield


def tracking_uri(folder: Path) -> str:
    return f"sqlite:///{folder / 'mlflow' / 'mlflow.db'}"


def environment(folder: Path) -> dict[str, str]:
    """Return this process's variables, less any that could lead the demo to the user's Airflow or MLflow."""
    kept = {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith(_FOREIGN)}
    # The demo runs in its folder with a home of its own, and must still find the same packages.
    if paths := kept.get("PYTHONPATH"):
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return kept | {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(folder / "home"),
        "TMPDIR": str(folder / "tmp"),
        "AIRFLOW_HOME": str(folder / "airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "False",
        "MLFLOW_TRACKING_URI": tracking_uri(folder),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_UV_AUTO_DETECT": "false",
        "DO_NOT_TRACK": "true",
        # The data is small, and thread pools only slow it down on a busy machine.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """One batch's result. The losses are true log-losses of the versions that served before and after."""

    name: str
    story: str
    true_share: float
    estimated_share: float
    best_share: float
    pvalue: float | None
    sigma_min: float
    verdict: str
    reason: str
    branch: str
    version_before: str
    version_after: str
    loss_before: float
    loss_after: float
