"""The package can be installed without moving what Airflow's constraints files pin.

Those files are not on a package index, so the table holds their pins of the libraries that this package and
MLflow limit. Airflow 3.1 is covered by the environment that targets.mk builds for it.
"""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
PYTHON = {"2.11.0": "3.11", "3.3.1": "3.12"}
PINS = {
    "apache-airflow": ("2.11.0", "3.3.1"),
    "aiohttp": ("3.11.18", "3.14.3"),
    "alembic": ("1.15.2", "1.19.0"),
    "cachetools": ("5.5.2", "6.2.6"),
    "click": ("8.2.0", "8.4.2"),
    "cloudpickle": ("2.2.1", "3.1.1"),
    "cryptography": ("42.0.8", "50.0.0"),
    "docker": ("7.1.0", "7.2.0"),
    "fastapi": (None, "0.136.3"),
    "flask": ("2.2.5", "3.1.3"),
    "fsspec": ("2025.3.2", "2026.7.0"),
    "gitpython": ("3.1.44", "3.1.58"),
    "google-auth": ("2.40.1", "2.56.3"),
    "graphql-core": ("3.2.6", None),
    "gunicorn": ("23.0.0", "26.0.0"),
    "importlib-metadata": ("6.11.0", "8.9.0"),
    "jinja2": ("3.1.6", "3.1.6"),
    "numpy": ("1.26.4", "2.5.1"),
    "opentelemetry-api": ("1.27.0", "1.44.0"),
    "opentelemetry-proto": ("1.27.0", "1.44.0"),
    "opentelemetry-sdk": ("1.27.0", "1.44.0"),
    "packaging": ("25.0", "26.3"),
    "pandas": ("2.1.4", "3.0.5"),
    "protobuf": ("4.25.7", "6.33.6"),
    "pyarrow": ("16.1.0", "25.0.0"),
    "pydantic": ("2.11.4", "2.13.4"),
    "python-dotenv": ("1.1.0", "1.2.2"),
    "pyyaml": ("6.0.2", "6.0.3"),
    "requests": ("2.32.3", "2.34.2"),
    "rich": ("13.9.4", "14.3.4"),
    "scikit-learn": ("1.6.1", "1.9.0"),
    "scipy": ("1.15.3", "1.18.0"),
    "sqlalchemy": ("1.4.54", "2.0.51"),
    "sqlparse": ("0.5.3", "0.5.5"),
    "starlette": (None, "1.5.0"),
    "typer": (None, "0.27.1"),
    "typing-extensions": ("4.13.2", "4.16.0"),
    "uvicorn": (None, "0.52.1"),
}


@pytest.mark.parametrize("airflow", PYTHON)
def test_the_package_resolves_beside_airflows_pins(airflow):
    column = list(PYTHON).index(airflow)
    pins = [f"{name}=={versions[column]}" for name, versions in PINS.items() if versions[column]]
    command = [sys.executable, "-m", "uv", "pip", "compile", PROJECT, "--python-version", PYTHON[airflow]]

    result = subprocess.run(
        [*command, "--constraints", "-"], input="\n".join(pins), capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert f"\napache-airflow=={airflow}\n" in result.stdout
