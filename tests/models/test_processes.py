"""A model in a process of its own: what crosses over, what does not, and how it ends."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.errors import ConfigurationError, DataError, ModelError
from airflow_labelshift.models import environments, wire
from airflow_labelshift.models.environments import interpreter_for
from airflow_labelshift.models.remote import RemoteScorer
from tests.support.classifiers import draw, save_sklearn
from tests.support.model_kinds import nested_pipeline

OBEDIENT = """
import json, os, subprocess, sys, time
import mlflow.pyfunc

print("loading", flush=True)


class Obedient(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        exec(model_input["order"][0])
        return [0.25] * len(model_input)


mlflow.models.set_model(Obedient())
"""
PYTHON = sys.version.split()[0]
FORKS = "open({file!r}, 'w').write(f'{{os.getpid()}} {{subprocess.Popen([\"sleep\", \"300\"]).pid}}')"


@pytest.fixture(scope="module")
def obedient(tmp_path_factory):
    """A model that runs the code in its first row."""
    folder = tmp_path_factory.mktemp("obedient")
    (folder / "code.py").write_text(OBEDIENT)
    mlflow.pyfunc.save_model(
        folder / "model", python_model=str(folder / "code.py"), pip_requirements=["mlflow"]
    )
    return folder / "model"


def order(model, code):
    return model.predict(pd.DataFrame({"order": [code]})).scores.tolist()


def assert_ended(file):
    def is_running(pid):
        state = subprocess.run(
            ["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True
        ).stdout.strip()
        return bool(state) and not state.startswith("Z")

    pids, deadline = file.read_text().split(), time.monotonic() + 20
    assert len(pids) == 2
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_it_answers_as_in_the_workers_process(tmp_path):
    X, y = draw(600, [0.5, 0.3, 0.2], seed=1, text=True, classes=["b", "é", "a"])
    local = save_sklearn(nested_pipeline(X, y), tmp_path / "model", X)
    with closing(RemoteScorer(local.directory, sys.executable)) as remote:
        assert (remote.columns, remote.classes, remote.types) == (local.columns, local.classes, local.types)
        for frame in (X, X.astype({"shop": "category"}), X[:1]):
            np.testing.assert_array_equal(remote.predict(frame).scores, local.predict(frame).scores)
            np.testing.assert_array_equal(remote.predict(frame).labels, local.predict(frame).labels)
        with pytest.raises(DataError, match=r"needs the columns \['a'\]"):
            remote.predict(X.drop(columns="a"))
        assert len(remote.predict(X).scores) == 600


def test_every_kind_of_column_crosses_unchanged():
    times = pd.to_datetime(["2026-03-08 01:30", None, "2026-03-08 03:30"])
    frame = pd.DataFrame(
        {
            "small": np.array([1, 2, 3], np.int8),
            "single": np.array([0.1, np.nan, 3], np.float32),
            "flag": [True, False, True],
            "naive": times,
            "zoned": times.tz_localize("America/New_York"),
            "grade": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
            "text": ["a", np.nan, "é"],
            "money": [Decimal("1.10"), None, Decimal(3)],
            "vector": [[1, 2], [3, 4], [5, 6]],
        }
    )
    wire.send(stream := BytesIO(), frame)
    pd.testing.assert_frame_equal(wire.receive(BytesIO(stream.getvalue())), frame)


def test_an_answer_cannot_make_the_worker_call_anything():
    wire.send(stream := BytesIO(), os.getcwd)
    with pytest.raises(Exception, match="cannot pass between the worker and the model"):
        wire.receive(BytesIO(stream.getvalue()))


def test_it_may_print_and_gets_no_credentials(obedient, tmp_path, monkeypatch, caplog):
    secrets = ("AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "AIRFLOW_CONN_LAKE", "PYTHONPATH")
    for name in (*secrets, "FEATURE_FLAGS"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("LABELSHIFT_MODEL_VARIABLES", "FEATURE_*")
    seen = tmp_path / "seen.json"

    with caplog.at_level("INFO"), closing(RemoteScorer(obedient, sys.executable)) as model:
        assert order(model, "print('hello'); os.write(1, bytes(range(256)) * 4000); sys.stdin.read()") == [
            0.25
        ]
        order(model, f"json.dump(dict(os.environ), open({str(seen)!r}, 'w'))")

    variables = json.loads(seen.read_text())
    assert [name for name, value in variables.items() if "hunter2" in value] == ["FEATURE_FLAGS"]
    assert variables["HOME"] != str(Path.home())
    assert "model: hello" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "print('out of luck'); os.abort()",
            r"(?s)failed while scoring. It was ended by signal 6.*out of luck",
        ),
        ("time.sleep(300)", "gave no answer for 2 seconds while scoring.*LABELSHIFT_MODEL_TIMEOUT"),
    ],
    ids=["crash", "hang"],
)
def test_a_crash_or_a_hang_is_named_and_leaves_no_process(obedient, tmp_path, fault, message):
    model = RemoteScorer(obedient, sys.executable)
    model._timeout = 2  # Set only now, since a busy machine takes longer than that to start it.
    with pytest.raises(ModelError, match=message):
        order(model, f"{FORKS.format(file=str(tmp_path / 'pids'))}; {fault}")
    assert_ended(tmp_path / "pids")


def test_a_worker_that_is_killed_takes_the_model_with_it(obedient, tmp_path):
    code = FORKS.format(file=str(tmp_path / "pids")) + "; os.kill(os.getppid(), 9); time.sleep(300)"
    worker = (
        "import sys, pandas; from airflow_labelshift.models.remote import RemoteScorer; "
        "RemoteScorer(sys.argv[1], sys.executable).predict(pandas.DataFrame({'order': sys.argv[2:]}))"
    )
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    assert (
        subprocess.run([sys.executable, "-c", worker, obedient, code], env=variables).returncode
        == -signal.SIGKILL
    )
    assert_ended(tmp_path / "pids")


def test_an_interpreter_that_is_none_or_lacks_mlflow_is_named(obedient, tmp_path):
    with pytest.raises(ConfigurationError, match="which is no program on this machine"):
        RemoteScorer(obedient, str(tmp_path / "python"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(ModelError, match=r"(?s)with MLflow, pandas and.*No module named"):
        RemoteScorer(obedient, str(tmp_path / "bare" / "bin" / "python"))


@pytest.fixture
def requiring(tmp_path, monkeypatch):
    """`requiring(*lines)` is a model's folder. Its wheels are empty, so that no index is needed."""
    monkeypatch.setenv("LABELSHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    (wheels := tmp_path / "model" / "wheels").mkdir(parents=True)
    for name in ("mlflow", "pandas"):
        with ZipFile(wheels / f"{name}-3.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                f"{name}-3.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 3.0\n"
            )
            wheel.writestr(f"{name}-3.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-3.0.dist-info/RECORD", "")

    def write(*lines, python=PYTHON):
        own = [f"wheels/{wheel.name}" for wheel in sorted(wheels.iterdir())]
        (wheels.parent / "requirements.txt").write_text("\n".join([*own, *lines]))
        (wheels.parent / "MLmodel").write_text(
            f"flavors:\n  python_function:\n    python_version: {python}\n"
        )
        return wheels.parent

    return write


def test_tasks_that_build_at_once_share_one_build(requiring, monkeypatch):
    builds, build, model = [], environments._build, requiring()
    monkeypatch.setattr(environments, "_build", lambda *arguments: builds.append(build(*arguments)))

    with ThreadPoolExecutor(4) as pool:
        (python,) = set(pool.map(lambda _: interpreter_for(model, "model"), range(4)))

    assert len(builds) == 1
    assert list(python.parents[1].glob("lib/*/site-packages/mlflow-3.0.dist-info"))
    assert interpreter_for(requiring("# another"), "model") != python


def test_a_build_that_fails_or_was_cut_short_is_never_used(requiring, tmp_path):
    with pytest.raises(ModelError, match=r"(?s)could not be built.*requirements.txt.*no-such-library"):
        interpreter_for(requiring("no-such-library==1.0"), "model")
    assert not any(path.is_dir() for path in tmp_path.glob("cache/environments/*"))

    folder = interpreter_for(requiring(), "model").parents[1]
    (folder / "labelshift-ready").unlink()
    (folder / "debris").touch()
    assert interpreter_for(requiring(), "model").exists()
    assert not (folder / "debris").exists()


def test_a_python_before_3_9_is_refused(requiring):
    with pytest.raises(ModelError, match=r"saved on Python 3.8.18.*3.9 or later"):
        interpreter_for(requiring(python="3.8.18"), "model")
