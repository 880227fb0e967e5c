"""The whole loop on a real MLflow 2 server, which has no logged models."""

import json
from pathlib import Path

import pytest

from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import run_gate
from tests.support.mlflow_server import running_server
from tests.support.registry import Registry

PYTHON = Path(__file__).parents[2] / ".venv-mlflow-2" / "bin" / "python"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="run by `make test-slow`")]


class OldRegistry(Registry):
    """Registers and reads a model as MLflow 2's client does."""

    def store(self, folder, experiment_id):
        run_id = self.client.create_run(experiment_id).info.run_id
        with self._as_default():
            self.client.log_artifacts(run_id, str(folder), "model")
        return {"source": f"runs:/{run_id}/model", "run_id": run_id}


def test_a_correction_is_logged_in_its_run_promoted_and_undone(tmp_path, monkeypatch, run_dag):
    monkeypatch.chdir(tmp_path)
    with running_server(tmp_path, python=str(PYTHON)) as url:
        monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", json.dumps({"conn_type": "mlflow", "host": url}))
        fraud = Fraud(OldRegistry(url, tmp_path))

        assert run_dag(gate_dag(fraud, fraud.batch(SHIFTED), promote=True, gate_id="gate")).state == "success"

        (run,) = fraud.registry.runs()
        version = fraud.registry.client.get_model_version("fraud", "2")
        assert version.source.startswith(f"runs:/{run.info.run_id}/candidate-")
        assert version.tags["labelshift.state"] == "promoted"
        assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
        assert fraud.true_loss("2", SHIFTED) < 0.85 * fraud.true_loss("1", SHIFTED)

        assert run_gate(fraud, SHIFTED, 2).answer == ("stable", "keep")
        assert run_gate(fraud, SOURCE, 3).result["outcome"] == "promoted"
        assert fraud.aliases["champion"] == "1"
