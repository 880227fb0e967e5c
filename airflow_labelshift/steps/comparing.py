"""The promotion check of a run's candidate: read the rows of its trial, and score the models on them."""

from contextlib import ExitStack

from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.decision.promotion import (
    PromotionCheck,
    check_by_transform,
    check_promotion,
    evidence_for,
)
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Progress, Segmented
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import concatenate
from airflow_labelshift.steps.candidates import predict_holdout
from airflow_labelshift.steps.labels import score_trial
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.steps.record import Plan
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.documents import read_document
from airflow_labelshift.tracking.label_book import read_book
from airflow_labelshift.tracking.session import Session


def check_candidate(
    session: Session,
    run: BatchRun,
    gate: Gate,
    progress: Progress,
    plan: Plan,
    *,
    holdout: Holdout,
    rows: Readable,
    labels: LateSource | None,
    policy: Policy,
) -> PromotionCheck:
    """Judge the model at `progress.candidate_uri` against the serving one. `rows` are the holdout's."""
    candidate, fault = plan.candidate, progress.build.fault if progress.build else None
    segments = read_document(session, run.run_id, "segments", Segmented).results if plan.segment else ()
    judged = (
        [batch for batch in gate.store.labelled() if batch.key in candidate.trial.batches]
        if candidate.trial.batches
        else []
    )
    names = {spelling: batch.key for batch in judged for spelling in batch.spellings}
    has_features = labels and names and not labels.readable.logged
    if candidate.renewal and not has_features:
        raise ConfigurationError(
            "A renewed model is judged on labelled rows with their features, and this task finds none. Pass "
            "it the same labels=LateLabels(...) as the gate's test."
        )
    gone = PromotionCheck(False, str(because("labels_gone")), policy.metric, {}, basis="labels")
    uris = [str(progress.candidate_uri), run.serving_uri, *[run.base_uri] * (not has_features)]
    with ExitStack() as stack:
        models = {
            uri: stack.enter_context(loaded(session, uri, run.environment)) for uri in dict.fromkeys(uris)
        }
        built, serving = models[uris[0]], models[run.serving_uri]
        if labels and has_features:
            if not (
                batches := score_trial(built, serving, holdout, labels, names, read_book(session, run).survey)
            ):
                return gone
            evidence = evidence_for(
                candidate, holdout, {key: each for key, (each, _) in batches.items()}, segments
            )
            after = concatenate(each for _, each in batches.values())
            return check_promotion(candidate, after, evidence.predictions, evidence, policy, fault=fault)
        read, before, after = predict_holdout(models[run.base_uri], serving, built, holdout, rows)
    if not candidate.trial.batches:
        evidence = evidence_for(candidate, holdout, (), segments, holdout_rows=read)
        return check_promotion(candidate, after, before, evidence, policy, fault=fault)
    if not any(batch.rows for batch in judged):
        return gone
    correction = gate.correction_of(run.model_version)
    over = correction.under(holdout).transform if correction else None
    evidence = evidence_for(
        candidate,
        holdout,
        [each for batch in judged if (each := batch.in_order_of(holdout.classes))],
        segments,
    )
    return check_by_transform(candidate, over, evidence, policy, built=after, holdout_rows=read, fault=fault)
