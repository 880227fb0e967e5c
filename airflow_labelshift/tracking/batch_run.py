"""The model that a gate watches, its run on one batch, and the tags and keys that name them in MLflow.

Tasks pass nothing but the run to each other. Renaming a tag or a key breaks what earlier releases wrote.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self

from airflow_labelshift.errors import ConfigurationError

_STAGES = ("Production", "Staging", "Archived")
# Ends the id of a dry run's gate, so that all that goes by the id is apart from the real gate's.
DRY_RUN = " (dry run)"
# The id of a base that only stands for logged scores.
NO_MODEL = "logged_scores"


class Tag(StrEnum):
    """Tags of runs and model versions.

    Events are JSON in `assessed` and `events`, split into numbered parts where they are long, so that a
    search reads the memory with no download. A corrected version has `state` and `return`, and the registered
    model `owner.<watched>` and `stand_in`. No decision reads `snapshot`, `latest`, `deeds` or `estimate`.
    """

    GATE_ID = "labelshift.gate_id"
    BATCH_ID = "labelshift.batch_id"
    BATCH_TIME = "labelshift.batch_time"
    DAG_ID = "labelshift.dag_id"
    DAG_RUN_ID = "labelshift.dag_run_id"
    MODEL_URI = "labelshift.model_uri"
    MODEL_NAME = "labelshift.model_name"
    MODEL_VERSION = "labelshift.model_version"
    BASE_VERSION = "labelshift.base_version"
    BASE_NAME = "labelshift.base_name"
    BASE_ID = "labelshift.base_id"
    FIRST_NAME = "labelshift.first_name"
    ENVIRONMENT = "labelshift.environment"
    OPENED_BY = "labelshift.opened_by"
    SCHEDULED = "labelshift.scheduled"
    VERDICT = "labelshift.verdict"
    ACTION = "labelshift.action"
    REASON = "labelshift.reason"
    OUTCOME = "labelshift.outcome"
    NEW_VERSION = "labelshift.new_version"
    HOLDOUT_CHANGED = "labelshift.holdout_changed"
    FAILED_TASK = "labelshift.failed_task"
    ERROR = "labelshift.error"
    AUDIT = "labelshift.audit"
    AUDITED_AT = "labelshift.audited_at"
    LAPSED = "labelshift.lapsed"
    SEALED = "labelshift.sealed"
    STATE = "labelshift.state"
    RETURN = "labelshift.return"
    OWNER = "labelshift.owner"
    SERVING = "labelshift.serving"
    STAND_IN = "labelshift.stand_in"
    # The event store.
    ASSESSED = "labelshift.assessed"
    EVENTS = "labelshift.events"
    SEQUENCE = "labelshift.sequence"
    LABELS_AT = "labelshift.labels_at"
    # Where a gate stands.
    SNAPSHOT = "labelshift.snapshot"
    LATEST = "labelshift.latest"
    CHANGES = "labelshift.deeds"
    ESTIMATE = "labelshift.estimate"
    # Digests to search by, since MLflow's filters cannot quote arbitrary text.
    RUN_KEY = "labelshift.key.run"
    GATE_KEY = "labelshift.key.gate"
    BATCH_KEY = "labelshift.key.batch"
    HISTORY_KEY = "labelshift.key.history"
    MEMORY_KEY = "labelshift.key.memory"
    MODEL_KEY = "labelshift.key.model"
    HOLDOUT_KEY = "labelshift.key.holdout"
    LABELS_KEY = "labelshift.key.labels"
    AUDITED_KEY = "labelshift.key.audited"
    LINEAGE_KEY = "labelshift.key.lineage"


PREFIX = "labelshift."
BATCH_TIMESTAMP = "batch_timestamp"


def digest(*parts: object) -> str:
    """Return a short hexadecimal name for JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def tag_filter(tag: Tag, key: str) -> str:
    """Return the search clause for a tag that holds a digest."""
    return f"tags.`{tag}` = '{key}'"


def class_keys(classes: Sequence[object]) -> list[str]:
    """Name each class for use in metric keys: as it is where MLflow allows, else by position."""
    names = [str(label) for label in classes]
    # Some databases compare keys without regard to case.
    distinct = len({name.casefold() for name in names}) == len(names)
    if distinct and all(re.fullmatch(r"[\w-]{1,100}", name) for name in names):
        return names
    return [f"{index}_{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:100]}" for index, name in enumerate(names)]


@dataclass(frozen=True)
class Watch:
    """A model name, and the alias, stage or fixed version that picks the serving one."""

    name: str
    kind: Literal["alias", "stage", "version"]
    value: str

    @property
    def uri(self) -> str:
        return f"models:/{self.name}{'@' if self.kind == 'alias' else '/'}{self.value}"

    @property
    def handle(self) -> str:
        """What `<watched>` stands for in the names of aliases and tags."""
        return {"alias": self.value, "stage": self.value.lower(), "version": f"v{self.value}"}[self.kind]

    def alias_of(self, role: str) -> str:
        return self.value if role == "serving" else f"{self.handle}-{role}"


def parse_model_uri(uri: object) -> Watch:
    """Read `models:/name@alias`, `models:/name/3` or `models:/name/Production`."""
    text = uri.strip() if isinstance(uri, str) else ""
    if match := re.fullmatch(r"models:/([^/]+)@([\w-]+)", text):
        watch = Watch(match[1], "alias", match[2])
    elif match := re.fullmatch(r"models:/([^/]+)/(\d+)", text):
        watch = Watch(match[1], "version", str(int(match[2])))
    elif match := re.fullmatch(rf"models:/([^/]+)/((?i:{'|'.join(_STAGES)}|latest))", text):
        watch = Watch(match[1], "stage", match[2].capitalize())
    else:
        raise ConfigurationError(
            f"model_uri is {uri!r}, but must name a registered model as 'models:/name@alias', "
            "'models:/name/3' or 'models:/name/Production'."
        )
    if watch.value.lower() == "latest":
        raise ConfigurationError(
            f"model_uri is {uri!r}, but a challenger would become 'latest' as soon as it was registered, "
            f"without being promoted. Give the serving version an alias: 'models:/{watch.name}@champion'."
        )
    return watch


def stand_in_for(gate_id: str) -> Watch:
    """Return the registry entry in which a gate with no model keeps its corrections."""
    return Watch(re.sub(r"[/:@]", "-", gate_id), "alias", "champion")


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A batch as a gate names it, before anything is known about the model.

    It carries the settings that every task needs: where the model runs, and how it would be corrected.
    """

    gate_id: str
    batch_id: str
    batch_time: str
    model_uri: str
    environment: str | None = None
    correction: str | None = None
    allow_version_mismatch: bool = False

    @property
    def watch(self) -> Watch:
        return parse_model_uri(self.model_uri)

    @property
    def is_dry(self) -> bool:
        return self.gate_id.endswith(DRY_RUN)

    @property
    def scope(self) -> tuple[str, ...]:
        """An extra part of the keys that gates share, so that a dry run shares none."""
        return (self.gate_id,) if self.is_dry else ()

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.batch_time)

    @property
    def gate_key(self) -> str:
        # With the URI, a group that is mapped over two aliases of one model keeps two histories.
        return digest(self.gate_id, self.model_uri)

    @property
    def run_key(self) -> str:
        return digest(self.gate_key, self.batch_id)


@dataclass(frozen=True, kw_only=True)
class BatchRun(Batch):
    """A batch with its MLflow run, and the versions that were pinned for it.

    The base is `base_version` of the registered model `base_name`, and `base_id` tells it from any other
    model that had that place. `first_name` is the watched model's before any renaming. Format 1 had none.
    """

    experiment_id: str
    run_id: str
    model_version: str
    base_version: str
    base_name: str | None = None
    base_id: str | None = None
    first_name: str | None = None

    @property
    def base(self) -> str:
        """The base's version if it is under the watched model, and otherwise its URI."""
        return self.base_version if self.base_name in (None, self.watch.name) else self.base_uri

    @property
    def has_model(self) -> bool:
        """False if the model is served elsewhere, and the gate knows only its logged scores."""
        return self.base_id != NO_MODEL

    @property
    def base_uri(self) -> str:
        return f"models:/{self.base_name or self.watch.name}/{self.base_version}"

    @property
    def serving_uri(self) -> str:
        return f"models:/{self.watch.name}/{self.model_version}"

    @property
    def memory_key(self) -> str:
        """The key of the events, which all gates and aliases of one base share."""
        return digest(self.first_name, self.base_version, self.base_id, *self.scope)

    @property
    def history_key(self) -> str:
        return digest(digest(self.gate_id, self._first_uri), self.base)

    @property
    def lineage_key(self) -> str:
        """The key that the corrections of one base for one alias share."""
        return digest(self._first_uri, self.base)

    @property
    def _first_uri(self) -> str:
        return replace(self.watch, name=self.first_name or self.watch.name).uri

    def to_xcom(self) -> dict[str, Any]:
        pinned = {field.name: getattr(self, field.name) for field in fields(BatchRun)}
        return {**pinned, "model_name": self.watch.name}

    @classmethod
    def from_xcom(cls, values: object) -> Self:
        needed = [field.name for field in fields(cls) if field.default is MISSING]
        if not isinstance(values, Mapping) or not all(name in values for name in needed):
            raise ConfigurationError(
                f"gate is {values!r:.200}, but must be the output of the gate's previous task. Pass that "
                "task, as in gate=fetch_model, and run it first."
            )
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    @classmethod
    def from_tags(cls, run: Any) -> BatchRun:
        """Rebuild it from the tags of an MLflow run whose versions have been pinned."""
        tags = {key.removeprefix(PREFIX): value for key, value in run.data.tags.items() if value}
        return cls.from_xcom({**tags, "experiment_id": run.info.experiment_id, "run_id": run.info.run_id})
