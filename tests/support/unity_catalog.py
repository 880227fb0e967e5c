"""A registry over SQLite with Unity Catalog's documented rules, behind MLflow's `databricks-uc` URI."""

import re
import shutil
from pathlib import Path
from uuid import uuid4

from mlflow.artifacts import download_artifacts
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.entities.model_registry.registered_model_search import RegisteredModelSearch
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.unity_catalog_models_artifact_repo import UnityCatalogModelsArtifactRepository
from mlflow.store.entities import PagedList
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore
from mlflow.tracking._model_registry.utils import _get_store_registry
from mlflow.utils._unity_catalog_oss_utils import parse_model_name


def _require(condition, message):
    if not condition:
        raise MlflowException.invalid_parameter_value(message)


class UnityCatalog(SqlAlchemyStore):
    """If `strictest`, it also refuses what older documents bar or none allows: such values, and hyphens."""

    def __init__(self, uri, storage, *, strictest):
        super().__init__(uri)
        self.tracking_uri, self.storage, self.strictest = uri, Path(storage), strictest

    def _check_tags(self, tags):
        for tag in tags or ():
            text = tag.key + tag.value if self.strictest else tag.key
            _require(not re.search(r"[.,=/:-]", text) and len(tag.value) <= 256, f"Invalid tag {tag.key}.")

    def _alias(self, alias):
        _require(not (self.strictest and "-" in alias), f"Invalid alias {alias}.")
        return alias.lower()

    def create_model_version(self, name, source, run_id=None, tags=None, *arguments, **options):
        self._check_tags(tags)
        _require(len(tags or ()) <= 50, "Too many tags.")
        files = download_artifacts(source, tracking_uri=self.tracking_uri)
        signature = Model.load(files).signature
        if signature is None or signature.outputs is None:
            raise MlflowException("All models in the Unity Catalog must be logged with a model signature.")
        copy = shutil.copytree(files, self.storage / uuid4().hex)
        created = super().create_model_version(name, str(copy), run_id, tags, *arguments, **options)
        return self.get_model_version(name, created.version)

    def get_model_version(self, name, version):
        found = super().get_model_version(name, version)
        found._source = self.get_model_version_download_uri(name, version)
        return found

    def get_model_version_download_uri(self, name, version):
        """A place that cannot be read without temporary credentials."""
        return str(self.storage / "locked" / name / str(version))

    def unlocked(self, name, version):
        return LocalArtifactRepository(super().get_model_version(name, version).source)

    def search_model_versions(self, filter_string=None, max_results=None, order_by=None, page_token=None):
        _require(order_by is None, "order_by is not supported.")
        name = parse_model_name(filter_string or "")
        found = super().search_model_versions(f"name = '{name}'", max_results, None, page_token)
        results = [
            ModelVersionSearch(each.name, str(each.version), each.creation_timestamp, run_id=each.run_id)
            for each in found
        ]
        return PagedList(results, found.token)

    def search_registered_models(self, filter_string=None, max_results=None, order_by=None, page_token=None):
        found = super().search_registered_models(None, max_results, None, page_token)
        return PagedList([RegisteredModelSearch(each.name) for each in found], found.token)

    def get_registered_model(self, name):
        found = super().get_registered_model(name)
        found.latest_versions = None
        return found

    def set_model_version_tag(self, name, version, tag):
        self._check_tags([tag])
        super().set_model_version_tag(name, version, tag)

    def set_registered_model_tag(self, name, tag):
        self._check_tags([tag])
        super().set_registered_model_tag(name, tag)

    def set_registered_model_alias(self, name, alias, version):
        super().set_registered_model_alias(name, self._alias(alias), version)

    def delete_registered_model_alias(self, name, alias):
        super().delete_registered_model_alias(name, self._alias(alias))

    def get_model_version_by_alias(self, name, alias):
        version = super().get_registered_model(name).aliases.get(self._alias(alias))
        if version is None:
            raise MlflowException(f"No alias {alias}.", RESOURCE_DOES_NOT_EXIST)
        return self.get_model_version(name, version)

    def transition_model_version_stage(self, *arguments, **options):
        raise MlflowException("Stages are unsupported for models in the Unity Catalog.")


def install(store, monkeypatch):
    """Return the store's URI. Only the call that fetches credentials for a version's files is replaced."""
    monkeypatch.setitem(_get_store_registry()._registry, "databricks-uc", lambda store_uri: store)
    monkeypatch.setattr(
        UnityCatalogModelsArtifactRepository,
        "_get_artifact_repo",
        lambda self, **_: store.unlocked(self.model_name, self.model_version),
    )
    return f"databricks-uc://{uuid4().hex}"  # MLflow caches a store by its URI
