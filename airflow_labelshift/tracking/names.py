"""The tags and metric keys that are stored in MLflow. Renaming one breaks what earlier releases wrote."""

import hashlib
import json
import re
from collections.abc import Sequence
from enum import StrEnum


class Tag(StrEnum):
    """Tags of runs and model versions."""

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
    # The event store.
    ASSESSED = "labelshift.assessed"
    EVENTS = "labelshift.events"
    SEQUENCE = "labelshift.sequence"
    LABELS_AT = "labelshift.labels_at"
    # Where a gate stands.
    SNAPSHOT = "labelshift.snapshot"
    LATEST = "labelshift.latest"
    CHANGES = "labelshift.deeds"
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
