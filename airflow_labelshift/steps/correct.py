"""Make the run's candidate, and log it without registering it."""

import logging
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from airflow_labelshift.correction.build import Build
from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.decision.renewal import as_renewed
from airflow_labelshift.errors import ConfigurationError, LabelShiftError
from airflow_labelshift.gate.memory import SavedCorrection
from airflow_labelshift.report.documents import Origin, Progress, Weights
from airflow_labelshift.steps.candidates import Refit, build_candidate, check_not_a_copy
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.steps.record import (
    Plan,
    is_sealed,
    read_plan,
    read_progress,
    read_provenance,
    restart,
    upgraded,
)
from airflow_labelshift.steps.renew import build_renewal
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.corrections import corrections_before, read_renewal, write_correction
from airflow_labelshift.tracking.documents import read_document, write_documents
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.model_files import download_model, log_model
from airflow_labelshift.tracking.runs import log_values
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def correct_model(
    session: Session,
    run: BatchRun,
    *,
    holdout: Readable,
    refit: Refit | None = None,
    labels: LateSource | None = None,
) -> Progress:
    """Refit the base with importance weights or, without `refit`, reweight its probabilities."""
    if is_sealed(session, run.run_id):
        return read_progress(session, run)
    plan = read_plan(session, run)
    if plan.candidate.renewal:
        return restart(
            session, run, *build_renewal(session, run, plan, holdout=holdout, refit=refit, labels=labels)
        )
    if (correction := _asked_correction(session, run, plan)) is None:
        return _propose_version(session, run, plan)
    measured, file = load_holdout(session, run.run_id)
    measured = as_renewed(measured, read_renewal(session, run))
    with loaded(session, run.base_uri, run.environment) as base, TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        for uri in corrections_before(session, run):
            # One that no longer loads here cannot be compared, and must not stop its successor.
            with ExitStack() as stack:
                try:
                    earlier = stack.enter_context(loaded(session, uri, run.environment))
                except LabelShiftError:
                    continue
                check_not_a_copy(base, earlier, measured, holdout, uri)
        build = build_candidate(
            base,
            folder,
            correction.transform,
            holdout=measured,
            rows=holdout,
            refit=refit,
            states_order=file.states_order,
        )
        for warning in filter(None, (*build.warnings, build.fault)):
            log.warning("%s", warning)
        if refit is not None:
            provenance = read_provenance(session, run)
            provenance.data["train"] = Origin(refit.train.description, refit.train.fingerprint())
            write_documents(session, run.run_id, provenance=provenance)
        return _propose(session, run, folder, correction, build)


def adopt_model(session: Session, run: BatchRun, *, candidate_uri: str) -> Progress:
    """Take a model that the user's own task trained as the run's candidate."""
    progress = read_progress(session, run)
    if is_sealed(session, run.run_id) or progress.candidate_uri == candidate_uri:
        return progress
    plan = read_plan(session, run)
    if plan.candidate.renewal:
        raise ConfigurationError(
            "The gate asks for a renewal, which ReweightedRetrainOperator builds. To judge a model that your "
            "own task retrains, pass renew=True to this task, and not to ShiftTestOperator."
        )
    if (correction := _asked_correction(session, run, plan)) is None:
        return _propose_version(session, run, plan)
    with TemporaryDirectory() as scratch:
        folder = download_model(session, candidate_uri, Path(scratch, "model"))
        build = Build(method="external", source=session.endpoint.redact(candidate_uri))
        return _propose(session, run, folder, correction, build)


def _asked_correction(session: Session, run: BatchRun, plan: Plan) -> SavedCorrection | None:
    """Return the new correction that the run asks for, or None if it asks for a version that exists."""
    candidate = plan.candidate
    if candidate.transform is None or candidate.reference is None or candidate.confirms:
        return None
    found = read_document(session, run.run_id, "weights", Weights)
    return SavedCorrection(
        classes=found.classes,
        transform=candidate.transform,
        reference=candidate.reference,
        source_prevalence=tuple(found.source_prevalence),
        segment=plan.segment,
    )


def _propose(
    session: Session, run: BatchRun, folder: Path, correction: SavedCorrection, build: Build
) -> Progress:
    write_correction(folder, upgraded(session, run), correction, build)
    uri = log_model(session, run, folder)
    log_values(session, run.run_id, metrics={"effective_sample_size": build.effective_sample_size})
    log.info("The candidate is logged as %s. It is registered only if it beats the serving model.", uri)
    return restart(session, run, uri, build)


def _propose_version(session: Session, run: BatchRun, plan: Plan) -> Progress:
    confirms = plan.candidate.confirms
    uri = f"models:/{run.watch.name}/{confirms}" if confirms else run.base_uri
    log.info("The candidate is %s, which exists already.", uri)
    return restart(session, run, uri, Build(method="challenger" if confirms else "base"))
