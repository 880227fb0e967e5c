"""The model that a gate watches, and its run on one batch. Tasks pass nothing else to each other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.tracking.names import PREFIX, digest

_STAGES = ("Production", "Staging", "Archived")
# Ends the id of a dry run's gate, so that all that goes by the id is apart from the real gate's.
DRY_RUN = " (dry run)"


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
        return {**asdict(self), "model_name": self.watch.name}

    @classmethod
    def from_xcom(cls, values: object) -> BatchRun:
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
