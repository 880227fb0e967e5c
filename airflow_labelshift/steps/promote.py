"""Compare the candidate with the serving model, register it if it wins, and move the alias or say why not."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from msgspec import structs

from airflow_labelshift.correction.holdout_checks import check_unseen, count_shared, hash_features
from airflow_labelshift.correction.transforms import Transform, identity
from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource, Survey, total
from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.cutoffs import numbers_on
from airflow_labelshift.decision.judge import EvalSet
from airflow_labelshift.decision.promotion import (
    PromotionCheck,
    check_adjustment,
    check_by_transform,
    check_promotion,
    evidence_for,
)
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.errors import ConfigurationError, DataError, NoFilesError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.lifecycle import Status
from airflow_labelshift.gate.memory import Viewpoint
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.report.documents import Approval, Outcome, Progress, Segmented
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import concatenate
from airflow_labelshift.steps.audit import select_labelled
from airflow_labelshift.steps.candidates import predict_holdout
from airflow_labelshift.steps.labels import as_of, score_trial
from airflow_labelshift.steps.loading import load
from airflow_labelshift.steps.open_run import OpenRun, Plan
from airflow_labelshift.steps.record import Result, finish, read_documents
from airflow_labelshift.steps.scoring import hash_source
from airflow_labelshift.steps.serving import serving_in, serving_now
from airflow_labelshift.steps.snapshot import note_challenger
from airflow_labelshift.steps.status import commands_for
from airflow_labelshift.tracking import corrections
from airflow_labelshift.tracking.holdouts import HoldoutFile

log = logging.getLogger(__name__)

# The labelled rows that are searched for the holdout's. Of more, a sample is.
_SEARCHED_ROWS = 1_000_000
_OUTCOMES: dict[State, Outcome] = {
    State.LOST: "lost",
    State.CHALLENGER: "challenger",
    State.UNCONFIRMED: "challenger",
    State.PROMOTING: "challenger",
    State.DECLINED: "declined",
    State.PROMOTED: "promoted",
}


def challenge(run: OpenRun, *, holdout: Readable, labels: LateSource | None = None) -> Progress:
    """Take the run's candidate as far as the challenger's alias. Safe to repeat after any failure."""
    progress = run.progress()
    if progress.outcome is not None:
        return run.note_progress(progress)
    if (uri := progress.candidate_uri) is None:
        raise ConfigurationError(
            "This batch has no candidate to promote. Run this task after a retraining task, and pass "
            "candidate=<its model's URI> if that task is your own."
        )
    gate, measured, plan, view = run.gate, run.holdout, run.plan(), run.viewpoint(run.policy)
    asked, is_new = plan.candidate, progress.comparison is None
    comparison = progress.comparison or _check_candidate(
        run, progress, plan, view, rows=holdout, labels=labels
    )
    if is_new or run.run_id not in gate.standing.candidates:
        gate.propose(run.run_id, asked, measured.classes, view)
        run.log(metrics={f"comparison/{name}": value for name, value in comparison.figures.items()})
        progress = run.note_progress(progress, comparison=comparison)

    def register() -> str:
        if asked.confirms or (asked.is_base and run.base == run.base_version):
            return asked.confirms or run.base
        what = (
            "renewed"
            if asked.renewal
            else "unchanged"
            if asked.is_base
            else f"corrected at batch {run.batch_id}"
        )
        description = f"{run.base_uri}, {what}. {comparison.reason}"
        return corrections.register(
            run.session, run, uri, description=description, is_base=bool(asked.renewal)
        )

    why = because("compared", comparison=comparison.reason)
    if not comparison.wins:
        candidate = gate.lose(run.run_id, why, confirms=asked.confirms)
    elif run.is_dry:
        candidate = gate.move(run.run_id, State.WITHDRAWN, because("dry_run"))
    elif obstacle := gate.obstacle(run.run_id, measured, view, challenger_before=progress.challenger_before):
        candidate = gate.move(run.run_id, State.WITHDRAWN, obstacle)
    else:
        candidate = gate.enlist(run.run_id, why, register=register)
    return conclude(run, gate, progress, candidate)


def promote_model(run: OpenRun, *, promote: bool | str) -> Result:
    """Finish the run. `promote` is True, False, "confirmed", or "approval" for the recorded decision."""
    progress = run.progress()
    if progress.outcome == "challenger" and promote and run.watch.kind != "version":
        if promote == "approval" and progress.approval is None:
            raise ConfigurationError(
                "promote='approval', but nobody has been asked. Put an ApproveModelOperator before this task."
            )
        gate, approval = run.gate, progress.approval if promote == "approval" else None
        candidate, held_back = gate.standing.candidates.get(run.run_id), None
        by = (approval.by or "An approver") if approval else None
        why = because("compared", comparison=progress.comparison and progress.comparison.reason)
        if candidate and approval and approval.decision == "rejected":
            candidate = gate.move(run.run_id, State.DECLINED, because("declined", by=by), by=by)
        elif candidate and approval and approval.decision == "approved":
            candidate = gate.promote(run.run_id, why, over=run.model_version, by=by)
        elif candidate and not approval:
            candidate, held_back = gate.advance(
                run.run_id,
                why,
                over=run.model_version,
                policy=run.policy,
                alert_rates=progress.comparison.alert_rates if progress.comparison else None,
                waits_for_labels=promote == "confirmed",
            )
        progress = conclude(run, gate, progress, candidate, held_back=held_back)
    log.info("%s", progress.reason)
    serving = serving_now(run, serving_in(run.session, run), store=True)
    values = {"outcome": str(progress.outcome), "new_version": progress.version, "reason": progress.reason}
    return finish(run, read_documents(run.session, run.run_id), serving, values)


def awaits_decision(run: OpenRun, progress: Progress) -> bool:
    """Tell whether there is a challenger that could be served, and on which nobody has decided."""
    undecided = progress.approval is None or progress.approval.decision == "expired"
    return progress.outcome == "challenger" and run.watch.kind != "version" and undecided


def record_decision(run: OpenRun, approval: Approval) -> Progress:
    """Store who approved or rejected the challenger, and when."""
    run.write(provenance=structs.replace(run.provenance(), approval=approval))
    return run.note_progress(run.progress(), approval=approval)


def conclude(
    run: OpenRun, gate: Gate, progress: Progress, candidate: Status | None, *, held_back: Reason | None = None
) -> Progress:
    """Write down where the candidate stands. One that memory has let go of was superseded long ago."""
    watch, version = run.watch, candidate.version if candidate else progress.version
    outcome = _OUTCOMES.get(candidate.state, "superseded") if candidate else "superseded"
    then = candidate.last.why if candidate and candidate.last else because("not_challenger")
    awaits_labels = candidate is not None and candidate.state == State.UNCONFIRMED
    names = {"version": version, "alias": watch.alias_of("challenger")}
    if then.code == "dry_run":
        outcome = "dry_run"
    elif outcome == "promoted":
        names["alias"] = watch.alias_of("previous")
        then = because("promoted", **names, model_uri=run.model_uri, old=run.model_version)
    elif awaits_labels:
        then = because("awaits_labels", **names)
    elif outcome == "challenger":
        promote, decline = commands_for(run.session, run.gate_id).offered(
            "promote", "decline", version=version
        )
        code = "fixed_version" if watch.kind == "version" else "decide"
        why = held_back or because("expired" if progress.approval else "waits")
        how = because(code, **vars(watch), promote=promote, decline=decline)
        then = because(why.code, **why.figures, **names, how=how)
    comparison = progress.comparison.reason if progress.comparison else None
    reason = comparison if outcome == "lost" else str(because("outcome", comparison=comparison, next=then))
    note_challenger(run.session, run, gate, reason=reason if held_back else None)
    return run.note_progress(
        progress, outcome=outcome, version=version, reason=reason, awaits_labels=awaits_labels
    )


def _check_candidate(
    run: OpenRun,
    progress: Progress,
    plan: Plan,
    view: Viewpoint,
    *,
    rows: Readable,
    labels: LateSource | None,
) -> PromotionCheck:
    """Judge the model at `progress.candidate_uri` against the serving one. `rows` are the holdout's."""
    gate, holdout, policy = run.gate, run.holdout, run.policy
    candidate, fault = plan.candidate, progress.build.fault if progress.build else None
    is_external = progress.build is not None and progress.build.method == "external"
    segments = run.read("segments", Segmented).results if plan.segment else ()
    known = gate.recall(holdout, view).history.labelled if candidate.trial.batches else ()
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
    correction = gate.correction_of(run.model_version)
    over = correction.under(holdout).transform if correction else identity(len(holdout.classes))
    if not run.has_model:
        if candidate.trial.batches and not any(batch.rows for batch in judged):
            return gone
        return _check_numbers(candidate, over, evidence_for(candidate, holdout, judged, segments), policy)
    uris = [str(progress.candidate_uri), run.serving_uri, *[run.base_uri] * (not has_features)]
    with ExitStack() as stack:
        models = {uri: stack.enter_context(load(run, uri)) for uri in dict.fromkeys(uris)}
        built, serving = models[uris[0]], models[run.serving_uri]
        if labels and names and not labels.readable.logged:
            labels, survey = as_of(labels, run), run.store.book.survey
            # The base is known to be sound, so any labels may bring it back.
            if not candidate.is_base:
                trained = _seen_by(candidate, gate, survey) if is_external else []
                names = _without_shared(serving, holdout, rows, labels, names, trained, survey)
                judged = [batch for batch in judged if batch.key in names.values()]
        if labels and has_features:
            built.zones = serving.zones = run.read("holdout", HoldoutFile).zones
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
    evidence = evidence_for(candidate, holdout, judged, segments)
    return check_by_transform(candidate, over, evidence, policy, built=after, holdout_rows=read, fault=fault)


def _check_numbers(candidate: Candidate, over: Transform, rows: EvalSet, policy: Policy) -> PromotionCheck:
    """Judge a correction that has no model. Its reason gives the cut-off, since that is what changes."""
    check = check_adjustment(candidate, over, rows, policy)
    old, new = (numbers_on(rows.holdout, each).threshold for each in (over, candidate.transform or over))
    if not check.wins or old == new:
        return check
    return replace(check, reason=str(because("cut_off", comparison=check.reason, old=old, new=new)))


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
