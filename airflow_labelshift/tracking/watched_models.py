"""The registered models of many gates, in few requests."""

from collections.abc import Collection

from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from airflow_labelshift.tracking.registry import Registered
from airflow_labelshift.tracking.session import Session, all_pages

# Up to this many, asking for each is quicker than listing a registry of unknown size.
_FEW = 5


def watched_models(session: Session, names: Collection[str]) -> dict[str, Registered]:
    """Those that exist, and that the user may read."""
    found: dict[str, RegisteredModel] = {}
    if len(names) > _FEW and not session.is_unity_catalog:
        listed = all_pages(session.client.search_registered_models, max_results=1000)
        # Some registries leave aliases and tags out of a listing.
        found = {model.name: model for model in listed if model.name in names and model.aliases}
    for name in set(names) - set(found):
        try:
            found[name] = session.client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code not in (
                "RESOURCE_DOES_NOT_EXIST",
                "PERMISSION_DENIED",
                "INVALID_PARAMETER_VALUE",
            ):
                raise
    return {name: Registered.of(session, model) for name, model in found.items()}
