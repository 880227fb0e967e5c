"""Versions, aliases and stages of the watched model, within what Unity Catalog allows."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import unquote

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.events import Role
from airflow_labelshift.tracking.batch_run import Tag, Watch
from airflow_labelshift.tracking.endpoint import without_credentials
from airflow_labelshift.tracking.session import Session, all_pages, if_exists

T = TypeVar("T")

_ESCAPED = "escaped_"
# Up to this many, asking for each is quicker than listing a registry of unknown size.
_FEW = 5
_HIDDEN = ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED", "INVALID_PARAMETER_VALUE")


@dataclass(frozen=True, kw_only=True)
class Registered:
    """A registered model, as one request found it."""

    creation_timestamp: int
    tags: Mapping[str, str]
    aliases: Mapping[str, str]
    stages: Mapping[str, str]
    is_in_unity_catalog: bool

    @classmethod
    def of(cls, session: Session, model: RegisteredModel) -> Self:
        # A database that is used directly gives numbers where a server gives text.
        return cls(
            creation_timestamp=model.creation_timestamp,
            tags=model.tags,
            aliases={alias: str(version) for alias, version in model.aliases.items()},
            stages={found.current_stage: str(found.version) for found in model.latest_versions or ()},
            is_in_unity_catalog=session.is_unity_catalog,
        )

    def spelling_of(self, alias: str) -> str:
        """Return the alias as it is stored. Unity Catalog lowers its case, and may refuse its hyphens."""
        spellings = (alias.lower(), _plain(alias).lower()) if self.is_in_unity_catalog else ()
        return next((spelling for spelling in spellings if spelling in self.aliases), alias)


@dataclass(frozen=True)
class RegistryAlias:
    """The `Alias` of a gate in MLflow."""

    session: Session
    watch: Watch

    @property
    def name(self) -> str:
        return self.watch.handle

    def version(self, role: Role) -> str | None:
        return version_in(registered_model(self.session, self.watch.name), self.watch, role)

    def point(self, role: Role, version: str | None) -> None:
        client, watch = self.session.client, self.watch
        alias = watch.alias_of(role)
        if self.session.is_unity_catalog:
            model = registered_model(self.session, watch.name)
            alias = model.spelling_of(alias)
            if version == model.aliases.get(alias):
                return
        if version is None:
            client.delete_registered_model_alias(watch.name, alias)
        elif role != "serving" or watch.kind == "alias":
            spellings = (alias, _plain(alias)) if self.session.is_unity_catalog else (alias,)
            _first_accepted(lambda it: client.set_registered_model_alias(watch.name, it, version), *spellings)
        else:
            # Stages are deprecated, but the user chose them.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                client.transition_model_version_stage(
                    watch.name, version, watch.value, archive_existing_versions=True
                )

    def owner(self) -> str | None:
        return owner_in(registered_model(self.session, self.watch.name), self.watch)

    def claim(self, gate_id: str | None) -> None:
        client, name, key = self.session.client, self.watch.name, f"{Tag.OWNER}.{self.name}"
        if gate_id is None:
            for held in registered_model(self.session, name).tags.keys() & {key, _plain(key)}:
                client.delete_registered_model_tag(name, held)
        else:
            with_tags({key: gate_id}, lambda tags: client.set_registered_model_tag(name, *tags.popitem()))


def version_in(model: Registered, watch: Watch, role: Role) -> str | None:
    """Return the version that has the `role` for the watched alias, stage or version, if any."""
    if role != "serving" or watch.kind == "alias":
        return model.aliases.get(model.spelling_of(watch.alias_of(role)))
    if watch.kind == "version":
        return watch.value
    if model.is_in_unity_catalog:
        raise TrackingError(
            f"model_uri names the stage {watch.value}, but Unity Catalog has no stages. Give the serving "
            f"version an alias: 'models:/{watch.name}@champion'."
        )
    return model.stages.get(watch.value)


def owner_in(model: Registered, watch: Watch) -> str | None:
    """Return the id of the gate that owns the watched alias, if any."""
    return tag_of(model, f"{Tag.OWNER}.{watch.handle}")


def resolve(session: Session, watch: Watch) -> str:
    """Return the version that serves now, or say what is missing."""
    if (version := RegistryAlias(session, watch).version("serving")) is not None:
        return version
    if watch.kind == "stage":
        raise TrackingError(
            f"No version of the model {watch.name!r} is in the stage {watch.value}. Move one there, or "
            "correct model_uri."
        )
    aliases = ", ".join(sorted(registered_model(session, watch.name).aliases)) or "none"
    raise TrackingError(
        f"The model {watch.name!r} has no alias {watch.value!r} (its aliases: {aliases}). Set the alias on "
        "the version that serves, or correct model_uri."
    )


def registered_model(session: Session, name: str) -> Registered:
    model = if_exists(session.client.get_registered_model, name)
    if model is None:
        raise TrackingError(
            f"The registry at {without_credentials(str(session.endpoint.registry_uri))} has no model named "
            f"{name!r}. Register the model, or correct model_uri or {session.endpoint.origin}."
        )
    return Registered.of(session, model)


def get_version(session: Session, name: str, version: str) -> ModelVersion:
    found = if_exists(session.client.get_model_version, name, version)
    if found is None:
        raise TrackingError(
            f"The model {name!r} has no version {version}: it was deleted, or never existed. Point model_uri "
            "at a version that exists, and clear the gate from its first task."
        )
    return found


def list_versions(session: Session, name: str) -> list[ModelVersion]:
    """Return a model's versions, oldest first. Unity Catalog leaves their tags out."""
    # A filter has no escapes, so a name that cannot be quoted is looked for among all.
    quoted = "" if re.search(r"['\\]", name) else f"name = '{name}'"
    found = all_pages(session.client.search_model_versions, filter_string=quoted, max_results=1000)
    spellings = (name, name.lower()) if session.is_unity_catalog else (name,)
    return sorted((each for each in found if each.name in spellings), key=lambda each: int(each.version))


def tag_version(session: Session, name: str, version: str, tag: Tag, value: str) -> None:
    write = session.client.set_model_version_tag
    with_tags({tag: value}, lambda tags: if_exists(write, name, version, *tags.popitem()))


def with_tags(tags: Mapping[Any, str], write: Callable[[dict[str, str]], T]) -> T:
    """Write tags to the registry. If it refuses punctuation, spell their keys, then their values, without."""
    return _first_accepted(
        write,
        {str(key): value for key, value in tags.items()},
        {_plain(key): value for key, value in tags.items()},
        {_plain(key): _escaped(value) for key, value in tags.items()},
    )


def tag_of(tagged: ModelVersion | Registered, key: str) -> str | None:
    if value := tagged.tags.get(key):
        return str(value)
    value = tagged.tags.get(_plain(key))
    return unquote(value.removeprefix(_ESCAPED)) if value and value.startswith(_ESCAPED) else value


def _first_accepted(write: Callable[[Any], T], *spellings: Any) -> T:
    for spelling in spellings[:-1]:
        try:
            return write(spelling)
        except MlflowException as error:
            if error.error_code not in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
                raise
    return write(spellings[-1])


def _plain(key: str) -> str:
    return re.sub(r"\W", "_", key)


def _escaped(value: str) -> str:
    escaped = re.sub(r"[.,=/:%-]", lambda mark: f"%{ord(mark[0]):02X}", value)
    return value if escaped == value else _ESCAPED + escaped


class DryAlias(RegistryAlias):
    """The alias in a dry run: it writes nothing, and shows no challenger or owner to stop a comparison."""

    def version(self, role: Role) -> str | None:
        return None if role == "challenger" else super().version(role)

    def point(self, role: Role, version: str | None) -> None:
        pass

    def owner(self) -> str | None:
        return None

    def claim(self, gate_id: str | None) -> None:
        pass


def watched_models(session: Session, names: Collection[str]) -> dict[str, Registered]:
    """Return, in few requests, those of the named models that exist and that the user may read."""
    found: dict[str, RegisteredModel] = {}
    if len(names) > _FEW and not session.is_unity_catalog:
        listed = all_pages(session.client.search_registered_models, max_results=1000)
        # Some registries leave aliases and tags out of a listing.
        found = {model.name: model for model in listed if model.name in names and model.aliases}
    for name in set(names) - set(found):
        try:
            found[name] = session.client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code not in _HIDDEN:
                raise
    return {name: Registered.of(session, model) for name, model in found.items()}
