"""Make the run's candidate, a correction or a renewal, and log it without registering it."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import structs

from airflow_labelshift.correction.build import Build
from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.decision.batch_ids import as_instant, batch_key
from airflow_labelshift.decision.case import Place, Renewal, State
from airflow_labelshift.decision.labels import fair
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import (
    LEAST_ROWS,
    as_renewed,
    first_prevalence,
    renewed_base,
    unseen_trial,
)
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError
from airflow_labelshift.gate.memory import SavedCorrection
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Origin, Progress, Weights
from airflow_labelshift.steps.audit import select_labelled
from airflow_labelshift.steps.candidates import Refit, build_candidate, check_not_a_copy, refit_with_labels
from airflow_labelshift.steps.label_batches import Entry
from airflow_labelshift.steps.labels import as_of, take_in_labels
from airflow_labelshift.steps.loading import load
from airflow_labelshift.steps.open_run import OpenRun, Plan
from airflow_labelshift.tracking.corrections import (
    corrections_before,
    write_correction,
    write_renewal,
)
from airflow_labelshift.tracking.holdouts import HoldoutFile, load_holdout
from airflow_labelshift.tracking.model_files import downloaded, log_model
from airflow_labelshift.tracking.stand_in import stand_in_folder

log = logging.getLogger(__name__)


def correct_model(
    run: OpenRun,
    *,
    holdout: Readable,
    refit: Refit | None = None,
    labels: LateSource | None = None,
) -> Progress:
    """Refit the base with importance weights or, without `refit`, reweight its probabilities."""
    if run.is_sealed():
        return run.progress()
    plan = run.plan()
    if plan.candidate.renewal:
        return _renew(run, plan, holdout=holdout, refit=refit, labels=labels)
    if (correction := _asked_correction(run, plan)) is None:
        return _propose_version(run, plan)
    if not run.has_model:
        with stand_in_folder() as folder:
            return _propose(run, folder, correction, Build(method="adjust"))
    measured, file = load_holdout(run.session, run.run_id)
    measured = as_renewed(measured, run.renewal)
    with load(run) as base, TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        for uri in corrections_before(run.session, run):
            # One that no longer loads here cannot be compared, and must not stop its successor.
            with ExitStack() as stack:
                try:
                    earlier = stack.enter_context(load(run, uri))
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
            provenance = run.provenance()
            provenance.data["train"] = Origin(refit.train.description, refit.train.fingerprint())
            run.write(provenance=provenance)
        return _propose(run, folder, correction, build)


def adopt_model(run: OpenRun, *, candidate_uri: str) -> Progress:
    """Take a model that the user's own task trained as the run's candidate."""
    progress = run.progress()
    if run.is_sealed() or progress.candidate_uri == candidate_uri:
        return progress
    plan = run.plan()
    if plan.candidate.renewal:
        raise ConfigurationError(
            "The gate asks for a renewal, which ReweightedRetrainOperator builds. To judge a model that your "
            "own task retrains, pass renew=True to this task, and not to ShiftTestOperator."
        )
    if (correction := _asked_correction(run, plan)) is None:
        return _propose_version(run, plan)
    with downloaded(run.session, candidate_uri) as folder:
        build = Build(method="external", source=run.session.endpoint.redact(candidate_uri))
        return _propose(run, folder, correction, build)


def _asked_correction(run: OpenRun, plan: Plan) -> SavedCorrection | None:
    """Return the new correction that the run asks for, or None if it asks for a version that exists."""
    candidate = plan.candidate
    if candidate.transform is None or candidate.reference is None or candidate.confirms:
        return None
    found = run.read("weights", Weights)
    return SavedCorrection(
        classes=found.classes,
        transform=candidate.transform,
        reference=candidate.reference,
        source_prevalence=tuple(found.source_prevalence),
        segment=plan.segment,
    )


def _propose(run: OpenRun, folder: Path, correction: SavedCorrection, build: Build) -> Progress:
    # A refit has searched its training rows for the holdout's. No other candidate has.
    if build.training_rows is None and (why := run.read("holdout", HoldoutFile).unsearched):
        raise DataError(
            f"{why} Rows that the model was trained on would mislead the comparison. Mend train or leave it "
            "out of the task that measures the holdout, and clear that task."
        )
    write_correction(folder, run, correction, build)
    uri = log_model(run.session, run, folder)
    run.log(metrics={"effective_sample_size": build.effective_sample_size})
    log.info("The candidate is logged as %s. It is registered only if it beats the serving model.", uri)
    return run.restart(uri, build)


def _propose_version(run: OpenRun, plan: Plan) -> Progress:
    confirms = plan.candidate.confirms
    uri = f"models:/{run.watch.name}/{confirms}" if confirms else run.base_uri
    log.info("The candidate is %s, which exists already.", uri)
    return run.restart(uri, Build(method="challenger" if confirms else "base"))


def _renew(
    run: OpenRun, plan: Plan, *, holdout: Readable, refit: Refit | None, labels: LateSource | None
) -> Progress:
    """Refit the base on its training rows and the labelled ones, and log the result."""
    if refit is None or labels is None or labels.readable.logged:
        raise ConfigurationError(
            "A renewal trains on `train` and on labelled rows with their features. Follow "
            "ShiftTestOperator(renew=True) with ReweightedRetrainOperator(labels=...), whose labels are not "
            "LoggedPredictions."
        )
    measured, parent = run.holdout, run.renewal
    with load(run) as base, TemporaryDirectory() as scratch:
        names, folder = {each: each for each in plan.training}, Path(scratch, "model")
        selection = select_labelled(labels, base, measured)
        frames = list(as_of(labels, run).read(selection, measured.measurement, names).values())
        if not frames:
            raise DataError(
                f"{labels.readable.description} no longer has the labels that were taken in. Clear the gate "
                "from its test."
            )
        source = first_prevalence(measured, parent)
        build = refit_with_labels(base, folder, frames, source, holdout=measured, rows=holdout, refit=refit)
        for warning in build.warnings:
            log.warning("%s", warning)
        write_renewal(folder, renewed_base(plan.candidate, measured, parent, parent=run.base_uri))
        return run.restart(log_model(run.session, run, folder), replace(build, weights=None))


def offer_renewal(
    run: OpenRun, *, candidate_uri: str, labels: LateSource, trained_until: str | None
) -> Progress:
    """Take the user's retrained model as the run's candidate, or else one that has waited for new labels.

    A model that may have seen all the labels waits in its turn.
    """
    progress, source = run.progress(), run.session.endpoint.redact(candidate_uri)
    if run.is_sealed():
        log.info("This run has a winner already, so %s is not judged.", source)
        return progress
    gate, measured, policy, view = run.gate, run.holdout, run.policy, run.viewpoint(run.policy)
    entries, _ = take_in_labels(run, measured, labels, policy)
    evidence = gate.recall(measured, view).history.labelled
    batches = [batch for batch in fair(evidence) if batch.is_final]
    waiting = [
        each for each in gate.standing.renewals if each.state == State.BUILT and each.id != run.run_id
    ][-1:]
    older = waiting[0].proposal.renewal if waiting else None
    offered = Renewal(until=_until(entries, trained_until), rows=sum(batch.count for batch in batches))

    def candidate_of(renewal: Renewal) -> Candidate:
        unseen = [batch for batch in batches if batch.place > renewal.until and batch.spellings]
        return Candidate(basis="labels", trial=unseen_trial(unseen, policy), renewal=renewal)

    ready = next((each for each in (offered, older) if each and candidate_of(each).trial.batches), None)
    # One that has begun to gather unseen labels keeps its place, or daily retraining would never be judged.
    if ready or older is None or older.until >= offered.until:
        with downloaded(run.session, candidate_uri) as folder:
            write_renewal(
                folder, renewed_base(candidate_of(offered), measured, run.renewal, parent=run.base_uri)
            )
            logged = structs.replace(offered, uri=log_model(run.session, run, folder))
        if ready is not offered:
            gate.propose(f"{run.run_id} offered", candidate_of(logged), (), view)
        ready = logged if ready is offered else ready
        for each in waiting:
            if each.id != f"{run.run_id} offered" or ready is logged:
                gate.move(each.id, State.WITHDRAWN, because("taken_up" if ready is older else "newer"))
    if ready is None or ready.uri is None:
        return run.note_progress(
            progress, outcome="untried", reason=str(because("untried", least=LEAST_ROWS))
        )
    run.write(anchor=structs.replace(run.plan(), candidate=candidate_of(ready)))
    return run.restart(ready.uri, Build(method="external", source=None if ready is older else source))


def _until(entries: list[Entry], trained_until: str | None) -> Place:
    if trained_until is None:
        return entries[-1].place if entries else (3 * BEFORE_ALL_TIMES, 0)
    key, time = batch_key(trained_until), as_instant(trained_until)
    named = next((entry.place for entry in entries if key in (entry.key, *entry.spellings)), None)
    if found := named or (time and (time.timestamp(), 0)):
        return found
    raise ConfigurationError(
        f"trained_until is {trained_until!r}, which is neither a date nor a batch in the labels. Give the "
        "last batch whose labels the model was trained on."
    )
