"""Test the unlabelled batch and record the result."""

import logging
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from msgspec import structs

from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.judge import Margin
from airflow_labelshift.decision.proposers import Candidate, at_todays_mix
from airflow_labelshift.decision.renewal import Renewable
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.report.documents import Documents, Origin, Progress, Provenance, describe
from airflow_labelshift.report.messages import summary_lines
from airflow_labelshift.steps.audit import LATE_ROWS
from airflow_labelshift.steps.label_batches import Entry
from airflow_labelshift.steps.labels import take_in_labels
from airflow_labelshift.steps.loading import check_before_promising, check_log, scorer_for
from airflow_labelshift.steps.measure import merge_shards
from airflow_labelshift.steps.open_run import OpenRun, Plan
from airflow_labelshift.steps.predictors import columns_by_class
from airflow_labelshift.steps.record import Result, finish, read_documents
from airflow_labelshift.steps.scoring import summarize_batch
from airflow_labelshift.steps.serving import note_serving, serving_in, serving_now
from airflow_labelshift.steps.snapshot import note_batch
from airflow_labelshift.tracking import runs
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, Tag, class_keys
from airflow_labelshift.tracking.holdouts import HoldoutFile, load_holdout
from airflow_labelshift.tracking.recovery import RecordFile

log = logging.getLogger(__name__)

# Sampling alone seldom moves a share of the holdout by this factor.
_ANOTHER_MIX = 1.5
_PACKAGES = (
    "airflow-labelshift",
    "apache-airflow",
    "mlflow-skinny",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
)


def assess_batch(
    run: OpenRun,
    *,
    target: Readable,
    policy: Policy,
    shards: Iterable[Mapping[str, Any]] | None = None,
    labels: LateSource | None = None,
    renew: bool = False,
) -> Result:
    """Assess the batch, unless the run has changed the registry, and publish its result."""
    if run.is_sealed():
        documents = read_documents(run.session, run.run_id)
        serving = serving_now(run, serving_in(run.session, run), store=True)
    else:
        holdout, file = load_holdout(run.session, run.run_id, with_columns=True)
        gate, holdout = run.gate, run.under_source(holdout, fix=True)
        if shards is not None:
            summary = merge_shards(run, shards, target=target, file=file)
        else:
            with scorer_for(run, target, zones=file.zones) as base:
                summary = summarize_batch(target, base, holdout.measurement, columns=holdout.columns)
        of_log = check_log(run, target, holdout, summary)
        entries, notes = take_in_labels(run, holdout, labels, policy)
        renewable = Renewable({each.key: each.place for each in entries}, run.renewal) if renew else None
        assessment = gate.assess(holdout, summary, policy, run.viewpoint(policy), renewable=renewable)
        documents = structs.replace(
            describe(assessment),
            outcome=Progress(challenger_before=gate.alias.version("challenger")),
            provenance=_provenance(run, assessment, file, target, notes + of_log),
        )
        plan = _plan(assessment, entries)
        if assessment.action == Action.RETRAIN:
            check_before_promising(run, plan.candidate, holdout)
        _store(run, assessment, documents, plan)
        logged = target.logged
        serving = note_serving(
            run,
            holdout,
            score_columns=columns_by_class(logged, holdout.measurement) if logged else (),
            are_logged_raw=logged is None or logged.model_version is None,
        )
        # After the files, since this is what makes later runs count the batch.
        gate.enter(assessment)
        note_batch(run.session, run, gate, assessment, documents)
    for line in summary_lines(documents):
        log.info("%s", line)
    return finish(run, documents, serving, documents.to_xcom())


def _waiting(gate: Gate, assessment: Assessment) -> str | None:
    """The challenger that will still wait for a person after this batch."""
    if assessment.memory.later or assessment.memory.owner:
        return None
    ended = {hold.id for hold in (*assessment.lapsed, *assessment.refuted)}
    waiting = (each.address for each in gate.standing.within(State.CHALLENGER) if each.id not in ended)
    return next(waiting, None)


def _plan(assessment: Assessment, entries: Sequence[Entry]) -> Plan:
    """A batch with no estimate has no correction, and any task that is run for one offers the base."""
    base = Candidate(
        basis="scores", trial=at_todays_mix(assessment.diagnosis, Margin()), transform=assessment.case.base
    )
    candidate = assessment.candidate or base
    return Plan(
        candidate=candidate,
        training=tuple(
            name for entry in entries if entry.key in candidate.training for name in entry.spellings
        ),
        segment=assessment.case.holdout.measurement.segment if assessment.segments else None,
    )


def _notes(run: OpenRun, assessment: Assessment, file: HoldoutFile, notes: list[Reason]) -> list[str]:
    memory, holdout = assessment.memory, assessment.case.holdout
    source = holdout.source_prevalence
    at = int(np.abs(np.log(source / holdout.shares)).argmax())
    if holdout.is_source_inherited and not 1 / _ANOTHER_MIX < source[at] / holdout.shares[at] < _ANOTHER_MIX:
        notes.append(
            because("note_source", label=holdout.classes[at], held=holdout.shares[at], source=source[at])
        )
    if deleted := run.store.deleted:
        notes.append(because("note_deleted", runs=len(deleted), run_id=deleted[0]))
    for batch in [
        each for each in memory.history.labelled if each.count > (1 + LATE_ROWS) * each.record.rows
    ][-1:]:
        notes.append(
            because(
                "note_repeated", batch_id=batch.record.batch_id, labels=batch.count, rows=batch.record.rows
            )
        )
    for later in memory.later[-1:]:
        notes.append(
            because("note_old", later=later.batch_id, time=str(later.batch_time), way_out=because("redate"))
        )
    notes += [because("note_classes")] * memory.classes_changed + [because("note_holdout")] * file.changed
    notes += [because("text", text=file.unsearched)] * bool(file.unsearched)
    for note in notes:
        log.warning("%s", note)
    return list(map(str, notes))


def _provenance(
    run: OpenRun, assessment: Assessment, file: HoldoutFile, target: Readable, notes: list[Reason]
) -> Provenance:
    return Provenance(
        **{name: value for name, value in run.to_xcom().items() if name in Provenance.__struct_fields__},
        policy=assessment.policy,
        packages={"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        data={
            "holdout": Origin(file.source, file.fingerprint or file.sha256),
            "target": Origin(target.description, target.fingerprint()),
            "train": None,
        },
        notes=_notes(run, assessment, file, notes),
        owner=assessment.memory.owner,
        waiting=_waiting(run.gate, assessment),
    )


def _store(run: OpenRun, assessment: Assessment, documents: Documents, plan: Plan) -> None:
    weights = documents.weights
    metrics = {**documents.verdict.figures, BATCH_TIMESTAMP: run.time.timestamp()}
    for prefix, values in (
        ("weight", weights.weights),
        ("prevalence", weights.prevalence),
        ("best_prevalence", weights.best_prevalence),
    ):
        metrics.update(
            zip((f"{prefix}/{key}" for key in class_keys(weights.classes)), values or (), strict=False)
        )
    runs.forget_outcome(run.session, run.run_id)
    run.write(
        **{name: document for name, document in structs.asdict(documents).items() if document},
        record=RecordFile(assessment.record, assessment.memory.version),
        summary=assessment.diagnosis.summary.moments,
        anchor=plan,
    )
    tags = {Tag.VERDICT: assessment.verdict, Tag.ACTION: assessment.action, Tag.REASON: assessment.reason}
    run.log(metrics=runs.replacing(run.session, run.run_id, metrics, of_audit=False), tags=tags)
