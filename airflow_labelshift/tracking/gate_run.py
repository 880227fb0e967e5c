"""What identifies one gate's work on one batch. It is all that tasks pass to each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from typing import Any

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.tracking.names import digest
from airflow_labelshift.tracking.watch import Watch, parse_model_uri


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A batch as a gate names it, before anything is known about the model."""

    gate_id: str
    batch_id: str
    batch_time: str
    model_uri: str

    @property
    def watch(self) -> Watch:
        return parse_model_uri(self.model_uri)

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
class GateRun(Batch):
    """A batch with its MLflow run, and the model versions that were pinned for it."""

    experiment_id: str
    run_id: str
    model_version: str
    base_version: str

    @property
    def history_key(self) -> str:
        return digest(self.gate_key, self.base_version)

    @property
    def lineage_key(self) -> str:
        """Shared by the corrections of one base for one alias, so a rollback outlives a renamed gate."""
        return digest(self.model_uri, self.base_version)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "model_name": self.watch.name}

    @classmethod
    def from_dict(cls, values: object) -> GateRun:
        names = [field.name for field in fields(cls)]
        if not isinstance(values, Mapping) or not all(name in values for name in names):
            raise ConfigurationError(
                f"gate is {values!r:.200}, but must be the output of the gate's previous task. Pass that "
                "task, as in gate=fetch_model, and run it first."
            )
        return cls(**{name: values[name] for name in names})
