"""Corrected and renewed versions. One is known by its own files, whatever name it is registered under."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs, to_builtins

from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.renewal import RenewedBase
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.memory import SavedCorrection
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.batch_run import BatchRun, Tag
from airflow_labelshift.tracking.documents import FOLDER, decode, encode, read_file
from airflow_labelshift.tracking.model_files import (
    create_version,
    is_logged_by,
    read_model_files,
)
from airflow_labelshift.tracking.runs import plain_tags
from airflow_labelshift.tracking.session import Session, if_exists

FILE = f"{FOLDER}/correction.json"
_RENEWAL_FILE = f"{FOLDER}/renewal.json"
UNKNOWN_ID = "unknown"
_RECENT_VERSIONS = 3


class CorrectionFile(SavedCorrection, frozen=True, kw_only=True):
    """`correction.json`. The base was `base_version` of the registered model `model_name`.

    `method` and `cut` are those of its `Build`. The first release stored neither.
    """

    model_name: str
    base_version: str
    gate_id: str
    base_id: str | None = None
    method: str | None = None
    cut: tuple[Label, float] | None = None


class _Outcome(Struct):
    """The part of a run's `outcome.json` that says how its candidate was made."""

    build: Build | None = None


def write_correction(folder: Path, run: BatchRun, correction: SavedCorrection, build: Build) -> None:
    base = {"model_name": run.base_name, "base_version": run.base_version, "base_id": run.base_id}
    own = {"gate_id": run.gate_id, "method": build.method, "cut": build.cut}
    fields = to_builtins(correction, enc_hook=lambda array: array.tolist())
    # The weights are spelled out too, for programs that read the file.
    for key, each in correction.transform.by_segment.items():
        fields["anchor"]["segments"][key]["weights"] = each.weights
    _write(folder, FILE, {**fields, "weights": correction.transform.weights, **base, **own})


def write_renewal(folder: Path, renewed: RenewedBase) -> None:
    _write(folder, _RENEWAL_FILE, renewed)


def _write(folder: Path, name: str, record: Any) -> None:
    """A model is a correction or a renewal, so the file of the one that it was made from goes."""
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
    (folder / FOLDER).mkdir()
    (folder / name).write_bytes(encode(record))


def read_renewal(session: Session, run: BatchRun) -> RenewedBase | None:
    """Return how the run's base came about, or None if it is no renewal."""
    (content,) = read_model_files(session, run.base_uri, _RENEWAL_FILE)
    where, remedy = f"{_RENEWAL_FILE} of {run.base_uri}", "Restore it, or serve another version."
    return decode(content, RenewedBase, where=where, remedy=remedy) if content else None


def correction_in(folder: Path) -> CorrectionFile | None:
    """What a downloaded model says of itself. None for one that is no correction."""
    file = folder / FILE
    return decode(file.read_bytes(), CorrectionFile, where=f"The model's {FILE}") if file.is_file() else None


def with_base(session: Session, run: BatchRun) -> BatchRun:
    """Fill in the base of the pinned version: the version itself, unless it is a correction."""
    registry.get_version(session, run.watch.name, run.model_version)
    name, version, model_id, _ = _trace(session, run.watch.name, run.model_version)
    return replace(run, base_name=name, base_version=version, base_id=model_id)


def read_correction(session: Session, run: BatchRun, version: str) -> SavedCorrection | None:
    """None for the base, and for a version that was deleted."""
    if version == run.base or not version.isdigit():
        return None
    return relation_to_base(session, run, version)[1]


def relation_to_base(session: Session, run: BatchRun, version: str) -> tuple[bool, CorrectionFile | None]:
    """Whether a version is the run's base or comes from it, and the correction that it is, if any."""
    if not _exists(session, run.watch.name, version):
        return False, None
    name, base, model_id, own = _trace(session, run.watch.name, version)
    is_ours = f"models:/{name}/{base}" == run.base_uri or model_id == run.base_id != UNKNOWN_ID
    if own is None or own.method is not None:
        return is_ours, own
    made_in = registry.get_version(session, run.watch.name, version).run_id
    if made_in and if_exists(session.client.get_run, made_in):
        content = read_file(session, made_in, "outcome.json")
        build = content and decode(content, _Outcome, where=f"The outcome of MLflow run {made_in}").build
        own = structs.replace(own, method=build.method) if build else own
    return is_ours, own


def register(
    session: Session, run: BatchRun, candidate_uri: str, *, description: str, is_base: bool = False
) -> str:
    """Register the run's candidate, unless an earlier attempt did, and return its version."""
    name = run.watch.name
    tags = {
        Tag.RUN_KEY: run.run_key,
        Tag.LINEAGE_KEY: run.lineage_key,
        Tag.GATE_ID: run.gate_id,
        Tag.BATCH_ID: run.batch_id,
        Tag.STATE: State.WON.value,
    }
    tags |= {} if is_base else {Tag.MODEL_NAME: name, Tag.BASE_VERSION: run.base_version}
    versions = registered_by(session, run)
    if not versions:
        # A base that comes over from another registered model is still the user's, and gets no tags.
        created = registry.with_tags(
            plain_tags(tags) if is_logged_by(run, candidate_uri) else {},
            lambda tags: create_version(session, run, candidate_uri, tags=tags, description=description),
        )
        versions = registered_by(session, run) or [created]
    # Some clients repeat a request whose reply was lost, and so register twice.
    for repeat in versions[1:]:
        if_exists(session.client.delete_model_version, name, repeat)
    return versions[0]


def corrections_before(session: Session, run: BatchRun) -> list[str]:
    """Return the URIs of the corrections among the few versions that were registered just before the base."""
    name = run.base_name or run.watch.name
    numbers = [str(each.version) for each in registry.list_versions(session, name)]
    earlier = [number for number in numbers if int(number) < int(run.base_version)][-_RECENT_VERSIONS:]
    return [f"models:/{name}/{number}" for number in earlier if _registered_as(session, name, number)]


def registered_by(session: Session, run: BatchRun) -> list[str]:
    """Return the versions that the run has registered, oldest first, but for a stand-in for the base."""
    found = registry.list_versions(session, run.watch.name)
    return [
        str(each.version) for each in found if each.run_id == run.run_id and str(each.version) != run.base
    ]


def _trace(session: Session, name: str, version: str) -> tuple[str, str, str, CorrectionFile | None]:
    """The name, version and id of a version's base, and the correction that leads from there to it."""
    description, content = read_model_files(session, f"models:/{name}/{version}", "MLmodel", FILE)
    # A version that the gate registered must never pass for a base because its file was lost.
    if content is None and _registered_as(session, name, version) != name:
        return name, version, _model_id(description), None
    remedy = "Restore it, or delete that version and serve the base."
    own = decode(content, CorrectionFile, where=f"{FILE} of {name!r} version {version}", remedy=remedy)
    *base, under = _trace(session, _home_of_base(session, own, name, version), own.base_version)
    if under is not None:  # Format 1 took a copied correction for a base, and corrected it again.
        first = under.transform.reordered(order_by_name(under.classes, own.classes) or [])
        both = ClassWeights.of(np.multiply(own.transform.weights, first.weights))
        own = structs.replace(
            own, transform=both, source_prevalence=under.source_prevalence, method="compound"
        )
    return base[0], base[1], base[2], own


def _home_of_base(session: Session, correction: CorrectionFile, name: str, version: str) -> str:
    """The base is beside its correction after a renaming, and where it always was after copying."""
    base, first = correction.base_version, correction.model_name
    if correction.base_id:
        homes = [name, first]
    else:  # Renaming keeps a registered model's tags, and copying a version does not.
        tags = registry.registered_model(session, name).tags
        is_own = _registered_as(session, name, version) == first and not is_copy(session, name, version)
        is_renamed = is_own and any(key.startswith(Tag.OWNER) for key in tags)
        homes = [name if is_renamed else first]
    for home in dict.fromkeys(homes):
        if (home != name or int(base) < int(version)) and _exists(session, home, base):
            (description,) = read_model_files(session, f"models:/{home}/{base}", "MLmodel")
            if not correction.base_id or correction.base_id == _model_id(description):
                return home
    raise TrackingError(
        f"Version {version} of {name!r} is a correction of version {base} of {first!r}, which was deleted "
        "or renamed. The gate measures with that base and starts every correction from it. Register the "
        "original model, or a newly trained one, and point the watched alias at it."
    )


def _registered_as(session: Session, name: str, version: str) -> str | None:
    return registry.tag_of(registry.get_version(session, name, version), Tag.MODEL_NAME)


def is_copy(session: Session, name: str, version: str) -> bool:
    """`copy_model_version` gives a copy the address of its original as its source."""
    return bool(re.fullmatch(r"models:/[^/]+/\d+", registry.get_version(session, name, version).source or ""))


def _exists(session: Session, name: str, version: str) -> bool:
    return if_exists(session.client.get_model_version, name, version) is not None


def _model_id(description: bytes | None) -> str:
    """MLflow gives each saved model an id that survives copying."""
    found = re.search(rb"(?m)^model_uuid: *'?(\w+)", description or b"")
    return found[1].decode() if found else UNKNOWN_ID
