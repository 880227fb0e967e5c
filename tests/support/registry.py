"""A real MLflow as a user fills and reads it, without the product's help."""

import json
import os
import shutil
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch
from urllib.parse import urlsplit

import mlflow
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.models import Model, infer_signature

EXPERIMENT = "fraud-label-shift"


def create_database(folder):
    path = folder / "mlflow.db"
    client = MlflowClient(f"sqlite:///{path}", f"sqlite:///{path}")
    client.search_registered_models()
    return path


class Registry:
    def __init__(self, uri, folder, *, experiment=EXPERIMENT):
        self.uri, self.folder, self.experiment = uri, Path(folder), experiment
        self.client = MlflowClient(uri, uri)

    def register(self, name, model, features, *, alias="champion", model_uuid=None):
        """Register a scikit-learn model, and return its version."""
        saved = self.scratch() / "model"
        mlflow.sklearn.save_model(
            model,
            saved,
            mlflow_model=Model(model_uuid=model_uuid) if model_uuid else None,
            signature=infer_signature(features, model.predict(features[:5])),
            serialization_format="cloudpickle",
            pip_requirements=mlflow.sklearn.get_default_pip_requirements(include_cloudpickle=True),
        )
        return self.register_folder(name, saved, alias=alias)

    def register_folder(self, name, saved, *, alias="champion"):
        found = self.client.get_experiment_by_name("training")
        stored = self.store(
            saved, found.experiment_id if found else self.client.create_experiment("training")
        )
        if name not in {known.name for known in self.client.search_registered_models()}:
            self.client.create_registered_model(name)
        version = self.client.create_model_version(name, **stored)
        if alias:
            self.client.set_registered_model_alias(name, alias, version.version)
        return str(version.version)

    def store(self, folder, experiment_id):
        """Upload a model, and return the arguments that register it."""
        logged = self.client.create_logged_model(experiment_id, name="model")
        with self._as_default():
            self.client.log_model_artifacts(logged.model_id, str(folder))
        self.client.finalize_logged_model(logged.model_id, "READY")
        return {"source": logged.artifact_location, "model_id": logged.model_id}

    def aliases(self, name):
        return {
            alias: str(version) for alias, version in self.client.get_registered_model(name).aliases.items()
        }

    def versions(self, name):
        found = self.client.search_model_versions()
        return sorted((str(version.version) for version in found if version.name == name), key=int)

    def model_folder(self, name, version):
        uri = self.client.get_model_version_download_uri(name, version)
        with self._as_default():
            return Path(download_artifacts(uri, dst_path=str(self.scratch()), tracking_uri=self.uri))

    def load(self, name, version):
        return mlflow.sklearn.load_model(str(self.model_folder(name, version)))

    def runs(self):
        """The gate's runs, oldest first."""
        experiment = self.client.get_experiment_by_name(self.experiment)
        found = self.client.search_runs([experiment.experiment_id], order_by=["start_time ASC"])
        return [run for run in found if "labelshift.gate_id" in run.data.tags]

    def file(self, run, name):
        with self._as_default():
            return Path(
                self.client.download_artifacts(run.info.run_id, f"labelshift/{name}", str(self.scratch()))
            )

    def document(self, run, name):
        return json.loads(self.file(run, f"{name}.json").read_text(), parse_constant=_refuse)

    def purge(self, run_id):
        """What `mlflow runs delete` and then `mlflow gc` do."""
        folder = urlsplit(self.client.get_run(run_id).info.artifact_uri).path
        self.client.delete_run(run_id)
        shutil.rmtree(folder, ignore_errors=True)
        self.client._tracking_client.store._hard_delete_run(run_id)

    def scratch(self):
        return Path(mkdtemp(dir=self.folder))

    def _as_default(self):
        """MLflow 3.1 looks for artifacts on the default server, whatever the client's."""
        return patch.dict(os.environ, MLFLOW_TRACKING_URI=self.uri)


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")
