import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Airflow reads its settings when it is first imported, so each test process gets a home before that.
AIRFLOW_HOME = Path(tempfile.mkdtemp(prefix="labelshift-airflow-"))
atexit.register(shutil.rmtree, AIRFLOW_HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("AIRFLOW", "MLFLOW_"))]:
    del os.environ[name]
os.environ.update(
    AIRFLOW_HOME=str(AIRFLOW_HOME),
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    # Tests run in parallel processes, where library thread pools only fight each other.
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)

pytest_plugins = ["tests.support.fixtures"]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if {"run_dag", "empty_mlflow_database", "mlflow_server", "through_registry"} & set(item.fixturenames):
            item.add_marker("integration")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data sets, which is not part of the repository."""
    folder = Path(os.environ.get("LABELSHIFT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set LABELSHIFT_DATA to their folder")
    return folder
