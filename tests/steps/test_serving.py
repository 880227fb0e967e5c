"""Corrected models behind `mlflow models serve`, in an environment with neither Airflow nor this package."""

import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import Bench, draw
from tests.support.model_kinds import KINDS

pytestmark = pytest.mark.slow

SERVED = {
    "refit in skops": ("Nested Pipeline with ColumnTransformer", "retrain"),
    "adjusted estimator": ("RandomForestClassifier", "adjust"),
    "adjusted pyfunc": ("Model from code", "adjust"),
    "adjusted booster": ("LightGBM Booster", "adjust"),
}


def with_dependencies(*names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        key = canonicalize_name(wanted.name), frozenset(wanted.extras)
        if key not in found:
            found[key] = importlib.metadata.distribution(wanted.name)
            for needed in map(Requirement, found[key].requires or ()):
                extras = ("", *wanted.extras)
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                    waiting.append(needed)
    return found.values()


@pytest.fixture(scope="module")
def clean_environment(tmp_path_factory):
    """A virtual environment with only MLflow and the models' libraries, linked from this one."""
    root = tmp_path_factory.mktemp("serving") / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/*/site-packages")
    xgboost = importlib.metadata.packages_distributions()["xgboost"][0]
    for distribution in with_dependencies("mlflow", "skops", "lightgbm", xgboost):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    for command in ("mlflow", "uvicorn"):
        script = root / "bin" / command
        script.write_text(f'#!/bin/sh\nexec "{root}/bin/python" -m {command} "$@"\n')
        script.chmod(0o755)
    variables = {
        "PATH": f"{root}/bin{os.pathsep}{os.defpath}",
        "HOME": str(root),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "OMP_NUM_THREADS": "1",
    }
    for module in ("airflow", "airflow_labelshift"):
        attempt = subprocess.run(
            ["python", "-c", f"import {module}"], env=variables, cwd=root, capture_output=True
        )
        assert b"ModuleNotFoundError" in attempt.stderr
    return variables


@contextmanager
def serving(directory: Path, variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", directory, "--env-manager", "local", "--host", "127.0.0.1"]
    log = directory.parent / "server.log"
    with log.open("w") as output, requests.Session() as session:
        session.trust_env = False
        server = subprocess.Popen(
            [*command, "--port", str(port)],
            env=variables,
            cwd=directory.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + 600
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield lambda body: session.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.parametrize("case", SERVED)
def test_a_corrected_model_serves_without_this_package(case, clean_environment, tmp_path):
    name, correction = SERVED[case]
    kind = next(kind for kind in KINDS if kind.name == name)
    shares = [1 / kind.n_classes] * kind.n_classes
    train, holdout = (draw(900, shares, seed=seed, text=kind.text) for seed in (1, 2))
    kind.save(kind.fit(*train), tmp_path / "base", train[0])
    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, holdout)
    weights = {label: 0.3 + 2 * label for label in range(kind.n_classes)}
    candidate, _ = bench.refit(train, weights) if correction == "retrain" else bench.adjust(weights)
    rows = holdout[0][:100]

    with serving(candidate.directory, clean_environment) as ask:
        response = ask({"dataframe_records": rows.assign(extra=1).iloc[:, ::-1].to_dict("records")})
        incomplete = ask({"dataframe_records": rows.drop(columns="a").to_dict("records")})

    assert response.ok, response.text
    np.testing.assert_allclose(response.json()["predictions"], candidate.pyfunc.predict(rows))
    assert np.mean(response.json()["predictions"]) > bench.base.pyfunc.predict(rows).mean() + 0.1
    assert incomplete.status_code == 400
