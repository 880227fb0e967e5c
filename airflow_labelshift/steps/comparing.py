"""The promotion check of a run's candidate: read the rows of its trial, and score the models on them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from airflow_labelshift.correction.holdout_checks import check_unseen, count_shared, hash_features
from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource, Survey, total
from airflow_labelshift.decision.promotion import (
    PromotionCheck,
    check_by_transform,
    check_promotion,
    evidence_for,
)
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.errors import ConfigurationError, DataError, NoFilesError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Progress, Segmented
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import concatenate
from airflow_labelshift.steps.audit import select_labelled
from airflow_labelshift.steps.candidates import predict_holdout
from airflow_labelshift.steps.labels import as_of, score_trial
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.steps.record import Plan, viewpoint
from airflow_labelshift.steps.scoring import hash_source
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.documents import read_document
from airflow_labelshift.tracking.label_book import read_book
from airflow_labelshift.tracking.session import Session

# The labelled rows that are searched for the holdout's. Of more, a sample is.
_SEARCHED_ROWS = 1_000_000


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
    is_external = progress.build is not None and progress.build.method == "external"
    segments = read_document(session, run.run_id, "segments", Segmented).results if plan.segment else ()
    view = viewpoint(session, run, policy) if candidate.trial.batches else None
    known = gate.recall(holdout, view).history.labelled if view else ()
    judged = [batch for batch in known if batch.key in candidate.trial.batches]
    names = {spelling: batch.key for batch in judged for spelling in batch.spellings}
    # Labels that are still coming mislead as they stand. The gate's own rows allow for the pending ones.
    are_whole = candidate.renewal or all(batch.known == 1 for batch in judged)
    has_features = labels and names and are_whole and not labels.readable.logged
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
        if labels and names and not labels.readable.logged:
            labels, survey = as_of(labels, run), read_book(session, run).survey
            # The base is known to be sound, so any labels may bring it back.
            if not candidate.is_base:
                trained = _seen_by(candidate, gate, survey) if is_external else []
                names = _without_shared(serving, holdout, rows, labels, names, trained, survey)
                judged = [batch for batch in judged if batch.key in names.values()]
        if labels and has_features:
            if not (batches := score_trial(built, serving, holdout, labels, names, survey)):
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
    evidence = evidence_for(candidate, holdout, judged, segments)
    return check_by_transform(candidate, over, evidence, policy, built=after, holdout_rows=read, fault=fault)


def _seen_by(candidate: Candidate, gate: Gate, survey: Survey) -> list[str]:
    """Return the batches that a renewal may have been trained on, as the source spells them."""
    if (renewal := candidate.renewal) is None:
        return []
    later = {name for each in gate.store.labelled() if each.place > renewal.until for name in each.spellings}
    return [name for name in total(survey) if name not in later]


def _without_shared(
    model: Scorer,
    holdout: Holdout,
    rows: Readable,
    labels: LateSource,
    judged: Mapping[str, str],
    trained: Sequence[str],
    survey: Survey,
) -> dict[str, str]:
    """Return the `judged` batches that have no rows of the holdout. The `trained` ones must have none."""
    names = {**dict.fromkeys(trained, ""), **judged}
    selection, limit = select_labelled(labels, model, holdout), _SEARCHED_ROWS // len(set(names.values()))
    try:
        held, columns = hash_source(rows, model, holdout.measurement)
        frames = labels.read(selection, holdout.measurement, names, limit=limit, survey=survey)
    except DataError as error:
        if rows.logged or isinstance(error, NoFilesError):  # A log need not have the features.
            return dict(judged)
        raise
    hashed = {
        key: hash_features(frame.features, frame.labels, [name for name in columns if name in frame.features])
        for key, frame in frames.items()
    }
    if "" in hashed:
        check_unseen(held, hashed.pop(""), "the late labels")
    shared = {key for key, each in hashed.items() if count_shared(held, each)}
    if fresh := {name: key for name, key in judged.items() if key not in shared}:
        return fresh
    raise DataError(
        f"The candidate rests on labels, but every batch that it would be judged on ({show(sorted(shared))}) "
        "has rows of the holdout, so none is evidence of its own. Keep the holdout and the labels apart."
    )
