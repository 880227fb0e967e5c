"""Compare the candidate with the serving model, and register it if it wins."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from airflow_labelshift.data import Readable
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import Policy, Verdict
from airflow_labelshift.steps.candidates import judge_candidate
from airflow_labelshift.steps.correct import class_weights
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.tracking import corrections, registry
from airflow_labelshift.tracking.documents import Document, read_document, read_object
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.history import latest_later_run, read_target
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.model_files import version_uri
from airflow_labelshift.tracking.names import Outcome, Tag
from airflow_labelshift.tracking.outcomes import Progress, read_progress, write_progress
from airflow_labelshift.tracking.runs import log_values
from airflow_labelshift.tracking.session import Session


def challenge(session: Session, gate: GateRun, *, holdout: Readable) -> Progress:
    """Take the run's candidate as far as the challenger's alias. Safe to repeat after any failure."""
    progress = read_progress(session, gate)
    if progress.outcome is not None:
        return write_progress(session, gate, progress)
    if progress.candidate_uri is None:
        raise ConfigurationError(
            "This batch has no candidate to promote. Run this task after a retraining task, and pass "
            "candidate=<its model's URI> if that task is your own."
        )
    comparison = progress.comparison
    if comparison is None:
        comparison = _compare(session, gate, progress.candidate_uri, holdout)
        figures = {f"comparison/{name}": value for name, value in comparison["figures"].items()}
        log_values(session, gate.run_id, metrics=figures)
        progress = write_progress(session, gate, replace(progress, comparison=comparison))
    if not comparison["wins"]:
        return write_progress(
            session, gate, replace(progress, outcome=Outcome.LOST, reason=comparison["reason"])
        )
    return write_progress(session, gate, _register(session, gate, progress, why=comparison["reason"]))


def alias_moved(session: Session, gate: GateRun) -> str | None:
    """Say so if the watched alias is no longer where `fetch_model` found it."""
    now = registry.serving_version(session, gate.watch)
    if now == gate.model_version:
        return None
    return (
        f"{gate.model_uri} moved from version {gate.model_version} to {now or 'none'} during this run, and "
        "was left there. The next batch is assessed against what serves then."
    )


def _compare(session: Session, gate: GateRun, candidate_uri: str, source: Readable) -> Document:
    holdout, file = load_holdout(session, gate.run_id)
    anchor = read_target(session, gate.run_id)
    weights = read_document(session, gate.run_id, "weights")
    policy = read_object(session, gate.run_id, "provenance", lambda found: Policy.from_dict(found["policy"]))
    with ExitStack() as stack:
        comparison = judge_candidate(
            candidate=stack.enter_context(loaded(session, candidate_uri)),
            serving=stack.enter_context(loaded(session, version_uri(gate, gate.model_version))),
            holdout_source=source,
            holdout=holdout,
            label=file.label,
            entity=file.entity,
            prevalence=weights["prevalence"] if anchor is None else anchor.prevalence,
            covariance=None if anchor is None else anchor.covariance,
            policy=policy,
            weights=class_weights(session, gate),
            check_odds=anchor is not None,
        )
    return {**comparison.to_dict(), "wins": bool(comparison.wins), "reason": comparison.reason}


def _register(session: Session, gate: GateRun, progress: Progress, *, why: str) -> Progress:
    if progress.candidate_uri == version_uri(gate, gate.base_version):
        version: str | None = gate.base_version
    else:
        registered = corrections.registered_for(session, gate)
        if registered is not None and registered.run_id != gate.run_id:
            reason = (
                f"Version {registered.version} was already registered for this batch, by MLflow run "
                f"{registered.run_id}, so nothing more was."
            )
            return replace(progress, outcome=Outcome.SUPERSEDED, reason=reason)
        version = None if registered is None else str(registered.version)
    if obstacle := _obstacle(session, gate, expected_challengers=(None, progress.challenger_before, version)):
        return replace(progress, outcome=Outcome.SUPERSEDED, reason=obstacle)
    registry.claim(session, gate.watch, gate.gate_id)
    if version is None:
        description = (
            f"Version {gate.base_version} corrected for the class mix of batch {gate.batch_id}. {why}"
        )
        version = corrections.register(session, gate, str(progress.candidate_uri), description=description)
    if progress.challenger_before not in (None, version):
        corrections.withdraw(session, gate, str(progress.challenger_before))
    registry.set_challenger(session, gate.watch, version)
    reason = f"{why} Version {version} has the alias {gate.watch.challenger_alias!r}. {_how_to_serve(gate)}"
    return replace(progress, version=version, outcome=Outcome.CHALLENGER, reason=reason)


def _obstacle(session: Session, gate: GateRun, *, expected_challengers: tuple[str | None, ...]) -> str | None:
    """Say what happened since the batch was assessed that makes its correction out of date."""
    if moved := alias_moved(session, gate):
        return moved
    if owner := registry.other_owner(session, gate.watch, gate.gate_id):
        return f"The gate {owner!r} owns {gate.model_uri}, so this one only reports."
    if (challenger := registry.challenger_version(session, gate.watch)) not in expected_challengers:
        return f"Version {challenger} became the challenger during this run, and was left as such."
    later = latest_later_run(session, gate)
    # A later batch that shows the shift too is no reason to stop, or a slow refit would never land.
    if later is not None and later.data.tags.get(Tag.VERDICT) != Verdict.LABEL_SHIFT:
        return (
            f"The later batch {later.data.tags[Tag.BATCH_ID]!r} has been assessed since, and does not call "
            "for a correction."
        )
    return None


def _how_to_serve(gate: GateRun) -> str:
    watch = gate.watch
    if watch.kind == "version":
        return (
            f"The gate watches the fixed version {watch.value}, so promotion has nothing to move: change the "
            f"version that you serve and model_uri, or watch an alias, as in 'models:/{watch.name}@champion'."
        )
    return f"To serve it, move the {watch.kind} {watch.value!r} to it."
