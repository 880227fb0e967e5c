"""Make the run's candidate, and log it without registering it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from airflow_labelshift.data import Readable
from airflow_labelshift.gate.memory import Anchor
from airflow_labelshift.steps.candidates import Built, adjust_candidate, refit_candidate
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.steps.publish import amend_provenance
from airflow_labelshift.tracking.corrections import write_correction
from airflow_labelshift.tracking.documents import Document, read_document
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.history import read_target
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.model_files import download_model, log_model, version_uri
from airflow_labelshift.tracking.outcomes import Progress, is_sealed, read_progress, write_progress
from airflow_labelshift.tracking.runs import forget_outcome, log_values
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def retrain_model(
    session: Session,
    gate: GateRun,
    *,
    train: Readable,
    holdout: Readable,
    sample_weight: str | None = None,
    train_fn: Callable[..., Any] | None = None,
    allow_version_mismatch: bool = False,
) -> Progress:
    """Refit the base with importance weights."""

    def refit(*args: Any, **shared: Any) -> Built:
        built = refit_candidate(
            *args,
            **shared,
            train=train,
            sample_weight=sample_weight,
            train_fn=train_fn,
            allow_version_mismatch=allow_version_mismatch,
        )
        amend_provenance(
            session, gate.run_id, train={"source": train.description, "fingerprint": train.fingerprint()}
        )
        return built

    return _correct(session, gate, refit, holdout)


def adjust_model(session: Session, gate: GateRun, *, holdout: Readable) -> Progress:
    """Wrap the base so that its probabilities are reweighted."""
    return _correct(session, gate, adjust_candidate, holdout)


def adopt_model(session: Session, gate: GateRun, *, candidate_uri: str) -> Progress:
    """Take a model that the user's own task trained as the run's candidate."""
    progress = read_progress(session, gate)
    if is_sealed(session, gate) or progress.candidate_uri == candidate_uri:
        return progress
    if (anchor := read_target(session, gate.run_id)) is None:
        return _propose_base(session, gate)
    with TemporaryDirectory() as scratch:
        folder = download_model(session, candidate_uri, Path(scratch, "model"))
        source = session.endpoint.redact(candidate_uri)
        return _propose(session, gate, folder, anchor, {"method": "external", "source": source})


def class_weights(session: Session, gate: GateRun) -> dict[Any, float]:
    """Return the weights that the run's correction applies, by label."""
    weights = read_document(session, gate.run_id, "weights")
    return dict(zip(weights["classes"], weights["correction_weights"], strict=True))


def _correct(session: Session, gate: GateRun, build: Callable[..., Built], source: Readable) -> Progress:
    if is_sealed(session, gate):
        return read_progress(session, gate)
    if (anchor := read_target(session, gate.run_id)) is None:
        return _propose_base(session, gate)
    holdout, file = load_holdout(session, gate.run_id)
    weights = class_weights(session, gate)
    with loaded(session, version_uri(gate, gate.base_version)) as base, TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        built = build(
            base,
            folder,
            holdout_source=source,
            holdout=holdout,
            label=file.label,
            entity=file.entity,
            weights=weights,
        )
        for warning in built.warnings:
            log.warning("%s", warning)
        return _propose(session, gate, folder, anchor, {**built.details, "warnings": list(built.warnings)})


def _propose(session: Session, gate: GateRun, folder: Path, anchor: Anchor, build: Document) -> Progress:
    write_correction(folder, gate, weights=read_document(session, gate.run_id, "weights"), anchor=anchor)
    uri = log_model(session, gate, folder)
    log_values(session, gate.run_id, metrics={"effective_sample_size": build.get("effective_sample_size")})
    log.info("The candidate is logged as %s. It is registered only if it beats the serving model.", uri)
    return _restart(session, gate, uri, build)


def _propose_base(session: Session, gate: GateRun) -> Progress:
    log.info("The mix is back at the source's, so the candidate is the base, version %s.", gate.base_version)
    return _restart(session, gate, version_uri(gate, gate.base_version), {"method": "base"})


def _restart(session: Session, gate: GateRun, uri: str, build: Document) -> Progress:
    """Forget what became of any earlier candidate of this run."""
    forget_outcome(session, gate.run_id)
    blank = Progress(challenger_before=read_progress(session, gate).challenger_before)
    return write_progress(session, gate, replace(blank, candidate_uri=uri, build=build))
