"""The model versions that the gate registered, and what became of each."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.memory import Anchor
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.documents import FOLDER, Document, decode, encode
from airflow_labelshift.tracking.gate_run import Batch, GateRun
from airflow_labelshift.tracking.model_files import logged_model_id, read_model_file, version_uri
from airflow_labelshift.tracking.names import Tag, tag_filter
from airflow_labelshift.tracking.runs import plain_tags
from airflow_labelshift.tracking.session import Session, all_pages, if_exists

_FILE = f"{FOLDER}/correction.json"


class State(StrEnum):
    """The `labelshift.state` of a version. One that is `promoted` but does not serve was rolled back."""

    CHALLENGER = "challenger"
    WITHDRAWN = "withdrawn"
    DECLINED = "declined"
    PROMOTED = "promoted"
    REPLACED = "replaced"


class Return(StrEnum):
    """The `labelshift.return` of a version: how going back from it to the base ended."""

    DONE = "done"
    DECLINED = "declined"
    ROLLED_BACK = "rolled_back"


def find_base(session: Session, name: str, version: str) -> str:
    """Return the version that `version` corrects, or `version` itself if the user registered it."""
    tags = registry.get_version(session, name, version).tags
    # A copy under another model name keeps our tags, which then speak of other versions.
    if Tag.BASE_VERSION not in tags or tags.get(Tag.MODEL_NAME) != name:
        return version
    base = str(tags[Tag.BASE_VERSION])
    if if_exists(session.client.get_model_version, name, base) is None:
        raise TrackingError(
            f"Version {version} of {name!r} is a correction of version {base}, which was deleted. The gate "
            "measures with that base and starts every correction from it. Register the original model, or a "
            "newly trained one, and point the watched alias at it."
        )
    return base


def write_correction(folder: Path, gate: GateRun, *, weights: Document, anchor: Anchor) -> None:
    """Put what a correction must remember into the model's own files, where it outlives the run."""
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    (folder / FOLDER).mkdir()
    document = {
        "model_name": gate.watch.name,
        "base_version": gate.base_version,
        "gate_id": gate.gate_id,
        "classes": weights["classes"],
        "weights": weights["correction_weights"],
        "anchor": anchor.to_dict(),
    }
    (folder / _FILE).write_bytes(encode(document))


def read_anchor(session: Session, gate: GateRun, version: str) -> Anchor | None:
    """Return the mix that a version was tuned to; None for the base."""
    if version == gate.base_version:
        return None
    return decode(
        read_model_file(session, version_uri(gate, version), _FILE),
        lambda document: Anchor.from_dict(document["anchor"]),
        where=f"{_FILE} of {gate.watch.name!r} version {version}",
        remedy=f"Restore the file, or delete that version and serve the base, version {gate.base_version}.",
    )


def registered_for(session: Session, batch: Batch) -> ModelVersion | None:
    """Return the version that was registered for this batch, by whichever attempt."""
    return min(_search(session, batch, Tag.RUN_KEY, batch.run_key), key=_number, default=None)


def register(session: Session, gate: GateRun, candidate_uri: str, *, description: str) -> str:
    """Register a logged candidate, and return its version."""
    model_id = logged_model_id(candidate_uri)
    tags = {
        Tag.RUN_KEY: gate.run_key,
        Tag.LINEAGE_KEY: gate.lineage_key,
        Tag.GATE_ID: gate.gate_id,
        Tag.BATCH_ID: gate.batch_id,
        Tag.MODEL_NAME: gate.watch.name,
        Tag.BASE_VERSION: gate.base_version,
        Tag.STATE: State.CHALLENGER,
    }
    created = session.client.create_model_version(
        gate.watch.name,
        session.client.get_logged_model(str(model_id)).artifact_location,
        run_id=gate.run_id,
        model_id=model_id,
        tags=plain_tags(tags),
        description=description,
    )
    # Some clients repeat a request whose reply was lost, and so register twice.
    first, *repeats = sorted(_search(session, gate, Tag.RUN_KEY, gate.run_key), key=_number) or [created]
    for repeat in repeats:
        if_exists(session.client.delete_model_version, repeat.name, str(repeat.version))
    return str(first.version)


def lineage(session: Session, gate: GateRun) -> dict[str, dict[str, str]]:
    """Return the tags of every correction of this base for this alias, by version."""
    versions = _search(session, gate, Tag.LINEAGE_KEY, gate.lineage_key)
    return {str(version.version): version.tags for version in versions}


def mark(session: Session, gate: GateRun, version: str, value: State | Return) -> None:
    """Record what became of a correction. The base is the user's, and never gets our tags."""
    if version != gate.base_version:
        tag = Tag.STATE if isinstance(value, State) else Tag.RETURN
        session.client.set_model_version_tag(gate.watch.name, version, tag.value, value.value)


def notice_moves(session: Session, gate: GateRun) -> None:
    """Bring the tags up to date with what a person, or a task that was killed, did to the alias."""
    tags = registry.get_version(session, gate.watch.name, gate.model_version).tags
    if tags.get(Tag.LINEAGE_KEY) == gate.lineage_key:
        if tags.get(Tag.STATE) != State.PROMOTED:
            mark(session, gate, gate.model_version, State.PROMOTED)
        if tags.get(Tag.RETURN) == Return.DONE:
            mark(session, gate, gate.model_version, Return.ROLLED_BACK)
    challenger = registry.challenger_version(session, gate.watch)
    if challenger == gate.model_version:
        registry.drop_challenger(session, gate.watch, challenger)
    elif challenger is not None:
        stale = registry.get_version(session, gate.watch.name, challenger).tags
        if stale.get(Tag.LINEAGE_KEY) not in (None, gate.lineage_key):
            withdraw(session, gate, challenger)


def withdraw(session: Session, gate: GateRun, version: str) -> None:
    mark(session, gate, version, State.WITHDRAWN)
    registry.drop_challenger(session, gate.watch, version)


def _search(session: Session, batch: Batch, tag: Tag, key: str) -> Iterator[ModelVersion]:
    found = all_pages(
        session.client.search_model_versions, filter_string=tag_filter(tag, key), max_results=200
    )
    return (version for version in found if version.name == batch.watch.name)


def _number(version: ModelVersion) -> int:
    return int(version.version)
