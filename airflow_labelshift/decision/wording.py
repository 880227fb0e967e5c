"""A decision in words. Each cause has a sentence in `reasons`, whose gaps are filled here."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import structs

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.choice import Decision
from airflow_labelshift.decision.columns import name_columns
from airflow_labelshift.decision.diagnosis import Diagnosis, serving_mix
from airflow_labelshift.decision.labels import LabelHistory
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.reasons import Reason, because, gaps_in
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.segments.mixes import SegmentResult, most_moved_first

_NAMED_SEGMENTS = 3


def explain(decision: Decision) -> Reason:
    """Return the reason for a decision: its cause with the figures, and any obstacle."""
    cause, diagnosis = decision.cause, decision.diagnosis
    said, obstacle = _sentence(cause, decision), decision.obstacle and _sentence(decision.obstacle, decision)
    if isinstance(cause, causes.GivenUp):
        said = because("and_then", first=_sentence(causes.OtherShift(), decision), second=said)
    elif isinstance(cause, causes.Grounds):
        stake = (
            _filled("downside", decision, share=diagnosis.downside.share)
            if isinstance(cause, causes.MixMoved)
            else None
        )
        said = because("blocked" if obstacle else "due", finding=said, obstacle=obstacle, stake=stake)
    elif obstacle:
        said = because("besides", objection=said, obstacle=obstacle)
    return because("in_segment", segment=decision.segment, first=said) if decision.segment else said


def followed_class(holdout: Holdout, now: Floats, before: Floats) -> int:
    """Return the positive class of two, or else the one that moved most. A rare one's doubling counts."""
    moves = np.abs(np.sqrt(now) - np.sqrt(before))
    return holdout.measurement.positive if len(now) == 2 else int(moves.argmax())


def name_the_moved(results: Mapping[Label, SegmentResult], holdout: Holdout) -> Reason | None:
    moved, listed = [each for each in most_moved_first(results) if each.moved], None
    for each in reversed(moved[:_NAMED_SEGMENTS]):
        at = followed_class(holdout, each.prevalence, each.serving_prevalence)
        shares = {"before": float(each.serving_prevalence[at]), "now": float(each.prevalence[at])}
        first = because("segment_move", segment=str(each.name), label=holdout.classes[at], **shares)
        listed = because("listing", first=first, rest=listed) if listed else first
    return listed and because("moved_segments", count=len(moved), of=len(results), listed=listed)


def assumption(labels: LabelHistory) -> Reason | None:
    """Return a sentence on how far label shift has proved right on the labelled batches."""
    batches, case = labels.batches, labels.case
    if not batches:
        unfair = sum(
            each.outcome.is_usable or each.outcome == AuditOutcome.UNREPRESENTATIVE
            for each in case.history.labelled
        )
        is_used = case.summary.rows and not case.policy.is_paper
        return because("no_fair_labels", batches=unfair) if unfair and is_used else None
    errors = [
        np.abs(np.array(each.record.prevalence) - each.prevalence).max()
        for each in batches
        if each.record.prevalence
    ]
    usually = because("on_average", points=100 * np.mean(errors)) if errors[1:] else None
    unsettled = sum(batch.outcome == AuditOutcome.INCONCLUSIVE for batch in batches)
    return because(
        "assumption",
        batches=len(batches),
        held=sum(batch.outcome == AuditOutcome.CONFIRMED for batch in batches),
        failed=sum(batch.outcome.contradicts for batch in batches),
        unsettled=because("unsettled", batches=unsettled) if unsettled else None,
        error=because("usual_error", last=100 * errors[-1], usually=usually) if errors else None,
    )


def _sentence(cause: causes.Cause, decision: Decision) -> Reason:
    diagnosis, policy, gain = decision.diagnosis, decision.diagnosis.case.policy, decision.gain
    code, figures = cause.code, structs.asdict(cause)
    match cause:
        case causes.OtherShift():
            figures = _worst_cell(diagnosis)
        case causes.TooFewRows():
            batch = diagnosis.summary.moments
            entities = (
                because("few_entities", rows=int(batch.effective_rows))
                if batch.rows >= policy.min_rows
                else None
            )
            figures = {"rows": batch.rows, "entities": entities, "least": policy.min_rows}
        case causes.NeverPredicted(unseen, seen):
            in_batch = because("predicted_in_batch", classes=show(seen)) if seen else None
            figures = {
                "unseen": show(unseen),
                "classes": show(diagnosis.holdout.classes),
                "in_batch": in_batch,
            }
        case causes.NotWorthIt() if gain:
            code = (
                "no_gain"
                if gain.value <= 0
                else "small_gain"
                if gain.share < policy.min_gain
                else "unsure_gain"
            )
        case causes.CovariateShift(lead, least, owed):
            figures = {"lead": lead, "least": least + owed, "owed": because("shortfall") if owed else None}
        case causes.Held(state=state):
            code = f"hold_{state}"
    return _filled(code, decision, **figures)


def _filled(code: str, decision: Decision, **figures: object) -> Reason:
    """Return a sentence with its gaps filled by `figures`, or else by the clauses that sentences share."""
    gaps = gaps_in(code)
    shared = {name: _CLAUSES[name](decision) for name in gaps if name not in figures}
    return because(code, **{name: value for name, value in figures.items() if name in gaps}, **shared)


def _worst_cell(diagnosis: Diagnosis) -> dict[str, object]:
    fit, history = diagnosis.fit, diagnosis.case.history
    assert fit is not None
    worst = int(((fit.observed - fit.fitted) / np.sqrt(fit.observed + fit.fitted + 1e-12)).argmax())
    return {
        "pvalue": fit.pvalue,
        "again": because("again") if any(each.is_broken for each in history.batches[-1:]) else None,
        "cell": fit.cells.names(diagnosis.holdout.classes)[worst],
        "observed": fit.observed[worst],
        "fitted": fit.fitted[worst],
        "widened": because("and_widened", factor=diagnosis.widening) if diagnosis.widening > 1 else None,
        "serving": because("correction_in_doubt") if history.serving else None,
    }


def _move(decision: Decision) -> Reason:
    diagnosis, estimate, before = (
        decision.diagnosis,
        decision.diagnosis.estimate,
        serving_mix(decision.diagnosis.case),
    )
    assert estimate is not None
    at = followed_class(diagnosis.holdout, estimate.prevalence, before)
    low, high = diagnosis.labels.limits_of(estimate)
    assumes = because("as_labels_showed" if high[at] > estimate.prevalence_high[at] else "if_label_shift")
    shares = {"now": estimate.prevalence[at], "low": low[at], "high": high[at], "assumes": assumes}
    return _filled("move", decision, label=estimate.classes[at], before=before[at], **shares)


def _evidence(decision: Decision) -> Reason:
    diagnosis, policy = decision.diagnosis, decision.diagnosis.case.policy
    if policy.horizon == 1:
        return _filled("one_test", decision)
    return because("evidence", evidence=diagnosis.evidence, alarm=1 / policy.alpha)


def _widened(decision: Decision) -> Reason | None:
    fit, factor = decision.diagnosis.fit, decision.diagnosis.widening
    return because("widened", factor=factor, pvalue=fit.pvalue) if fit and factor > 1 else None


def _pools(decision: Decision) -> Reason | None:
    pools: Sequence[Sequence[Label]] = (
        decision.diagnosis.estimate.pooled if decision.diagnosis.estimate else ()
    )
    more = because("more_pools", count=len(pools) - 1) if pools[1:] else None
    return because("pools", classes=show(max(pools, key=len)), more=more) if pools else None


_CLAUSES: dict[str, Callable[[Decision], object]] = {
    "move": _move,
    "figures": _evidence,
    "widened": _widened,
    "pools": _pools,
    "saving": lambda decision: decision.gain and _filled("saving", decision, share=decision.gain.share),
    "since": lambda decision: because(
        "last_correction" if decision.diagnosis.is_against_reference else "holdout"
    ),
    "columns": lambda decision: name_columns(decision.diagnosis.columns),
    "labels": lambda decision: decision.diagnosis.downside.labels,
    "distance": lambda decision: decision.diagnosis.fit and decision.diagnosis.fit.distance,
    "pvalue": lambda decision: decision.diagnosis.test and decision.diagnosis.test.pvalue,
    "way_out": lambda _: because("redate"),
    **{
        name: lambda decision, name=name: getattr(decision.diagnosis.case.policy, name)
        for name in ("metric", "alpha", "delta", "min_gain", "min_separation")
    },
}
