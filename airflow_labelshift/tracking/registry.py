"""Versions, aliases and stages of the watched model."""

from __future__ import annotations

import warnings

from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.tracking.endpoint import without_credentials
from airflow_labelshift.tracking.names import Tag
from airflow_labelshift.tracking.session import Session, if_exists
from airflow_labelshift.tracking.watch import Watch


def resolve(session: Session, watch: Watch) -> str:
    """Return the version that serves now, or say what is missing."""
    if (version := serving_version(session, watch)) is not None:
        return version
    if watch.kind == "stage":
        raise TrackingError(
            f"No version of the model {watch.name!r} is in the stage {watch.value}. Move one there, or "
            "correct model_uri."
        )
    aliases = ", ".join(sorted(_registered_model(session, watch.name).aliases)) or "none"
    raise TrackingError(
        f"The model {watch.name!r} has no alias {watch.value!r} (its aliases: {aliases}). Set the alias on "
        "the version that serves, or correct model_uri."
    )


def serving_version(session: Session, watch: Watch) -> str | None:
    model = _registered_model(session, watch.name)
    if watch.kind == "version":
        return watch.value
    if watch.kind == "alias":
        return _aliased(model, watch.value)
    staged = (str(found.version) for found in model.latest_versions if found.current_stage == watch.value)
    return next(staged, None)


def challenger_version(session: Session, watch: Watch) -> str | None:
    return _aliased(_registered_model(session, watch.name), watch.challenger_alias)


def get_version(session: Session, name: str, version: str) -> ModelVersion:
    found = if_exists(session.client.get_model_version, name, version)
    if found is None:
        raise TrackingError(
            f"The model {name!r} has no version {version}: it was deleted, or never existed. Point model_uri "
            "at a version that exists, and clear the gate from its first task."
        )
    return found


def set_challenger(session: Session, watch: Watch, version: str) -> None:
    session.client.set_registered_model_alias(watch.name, watch.challenger_alias, version)


def drop_challenger(session: Session, watch: Watch, version: str) -> None:
    """Remove the challenger's alias, unless it has since gone to another version."""
    if challenger_version(session, watch) == version:
        session.client.delete_registered_model_alias(watch.name, watch.challenger_alias)


def set_previous(session: Session, watch: Watch, version: str) -> None:
    session.client.set_registered_model_alias(watch.name, watch.previous_alias, version)


def serve(session: Session, watch: Watch, version: str) -> None:
    """Move the watched alias or stage to `version`."""
    if watch.kind == "alias":
        session.client.set_registered_model_alias(watch.name, watch.value, version)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Stages are deprecated, but the user chose them.
        session.client.transition_model_version_stage(
            watch.name, version, watch.value, archive_existing_versions=True
        )


def owner_tag(watch: Watch) -> str:
    return f"{Tag.OWNER}.{watch.handle}"


def other_owner(session: Session, watch: Watch, gate_id: str) -> str | None:
    """Return the gate that owns the alias, if it is not this one."""
    owner = _registered_model(session, watch.name).tags.get(owner_tag(watch))
    return None if owner in (None, gate_id) else str(owner)


def claim(session: Session, watch: Watch, gate_id: str) -> None:
    session.client.set_registered_model_tag(watch.name, owner_tag(watch), gate_id)


def _registered_model(session: Session, name: str) -> RegisteredModel:
    model = if_exists(session.client.get_registered_model, name)
    if model is None:
        raise TrackingError(
            f"The registry at {without_credentials(str(session.endpoint.registry_uri))} has no model named "
            f"{name!r}. Register the model, or correct model_uri or {session.endpoint.origin}."
        )
    return model


def _aliased(model: RegisteredModel, alias: str) -> str | None:
    # A database that is used directly gives numbers where a server gives text.
    return str(model.aliases[alias]) if alias in model.aliases else None
