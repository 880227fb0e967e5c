"""Models that were saved by another Python, with older libraries than the worker's."""

import os
import subprocess
import sys
from pathlib import Path

OLD_SKLEARN = ("3.10", "mlflow-skinny==2.9.2", "scikit-learn==1.3.2", "numpy==1.26.4", "pandas==2.1.4")
OLD_LIGHTGBM = (
    *("3.9", "mlflow-skinny==2.16.2", "lightgbm==4.1.0", "scikit-learn==1.4.2"),
    *("numpy==1.26.4", "pandas==2.2.3"),
)
_SAVE = """
import sys
import mlflow, mlflow.sklearn, mlflow.lightgbm, pandas as pd
from mlflow.models import infer_signature

X = pd.read_csv(sys.argv[1])
y = X.pop(X.columns[-1])
{fit}
mlflow.{flavor}.save_model(model, sys.argv[2], signature=infer_signature(X), pip_requirements=sys.argv[3:])
"""
BOOSTED_PIPELINE = _SAVE.format(
    flavor="sklearn",
    fit="""
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

trees = HistGradientBoostingClassifier(max_iter=40, max_depth=2, random_state=0)
model = make_pipeline(make_column_transformer((StandardScaler(), list(X))), trees).fit(X, y)
""",
)
LIGHTGBM = _SAVE.format(
    flavor="lightgbm",
    fit="""
from lightgbm import LGBMClassifier

model = LGBMClassifier(n_estimators=40, num_leaves=4, verbose=-1).fit(X, y)
""",
)
_LOAD = """
import sys
import mlflow.pyfunc, pandas as pd

print(mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_csv(sys.argv[2])).mean())
"""


def create(folder, version, *requirements):
    """A virtual environment, made as a user would make it. Returns its Python."""
    installed = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    uv, python = [sys.executable, "-m", "uv", "--quiet"], folder / "bin" / "python"
    subprocess.run(
        [*uv, "venv", "--no-project", "--python", max(installed, default=version), folder], check=True
    )
    subprocess.run([*uv, "pip", "install", "--python", python, "setuptools<81", *requirements], check=True)
    return python


def save(python, script, rows, folder, requirements):
    """`rows` have the label last."""
    rows.to_csv(folder.with_suffix(".csv"), index=False)
    _run(python, script, folder.with_suffix(".csv"), folder, *requirements)
    return folder


def share_flagged(python, folder, rows):
    """By the model as its own MLflow loads it, where this package is not installed."""
    rows.to_csv(folder.with_suffix(".csv"), index=False)
    return float(_run(python, _LOAD, folder, folder.with_suffix(".csv")).splitlines()[-1])


def _run(python, script, *arguments):
    done = subprocess.run(
        [python, "-I", "-c", script, *arguments], capture_output=True, text=True, env=os.environ
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
