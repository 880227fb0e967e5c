"""The decision, as a pure function of the holdout, the batch and the memory."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from airflow_labelshift.errors import DataError
from airflow_labelshift.gate import reasons
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.evidence import MAX_EVIDENCE
from airflow_labelshift.gate.findings import examine, reference_moments, try_estimate
from airflow_labelshift.gate.memory import Anchor, BatchRecord, Memory, in_utc
from airflow_labelshift.gate.outlook import serving_outlook, tuned_mix
from airflow_labelshift.gate.paper import paper_estimate, paper_rule
from airflow_labelshift.gate.rules import lapsed_holds, rule
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.detect import compare_moments
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import cost_matrix
from airflow_labelshift.stats.summary import BatchSummary

_Answer = partial[Assessment]


def assess(
    holdout: Holdout,
    summary: BatchSummary,
    *,
    policy: Policy,
    memory: Memory,
    batch_id: str,
    batch_time: datetime | None,
) -> Assessment:
    """Assess one batch. The caller keeps `record` in the history of later batches."""
    _check_classes(holdout, summary, policy, memory)
    answer = partial(
        Assessment, batch_id=batch_id, batch_time=batch_time, moments=summary.moments, policy=policy
    )
    if policy.is_paper and summary.rows >= policy.min_rows:
        assessment = _by_paper(answer, holdout, summary, policy)
    else:
        assessment = _by_gate(answer, holdout, summary, policy, _without_stale(memory, batch_id))
    assessment = _with_correction(assessment, holdout, memory)
    if memory.owner is None:
        return assessment
    if assessment.action != Action.RETRAIN:
        return replace(assessment, lapsed=())
    finding = assessment.reason.rpartition(", so ")[0] or assessment.reason.removesuffix(".")
    reason = f"{finding}, but {reasons.only_reports(memory.owner)}."
    return replace(assessment, action=Action.KEEP, reason=reason, lapsed=())


def _by_gate(
    answer: _Answer, holdout: Holdout, summary: BatchSummary, policy: Policy, memory: Memory
) -> Assessment:
    moments, estimate = summary.moments, try_estimate(holdout, summary, policy)
    if moments.effective_rows < policy.min_rows:
        reason = reasons.too_few_rows(moments, policy)
    elif estimate is None or estimate.separation < policy.min_separation:
        soft = moments.has_scores and policy.estimator != "bbse"
        reason = reasons.inseparable(holdout if soft else holdout.hard(), moments, policy)
    else:
        found = examine(holdout, summary, estimate, policy=policy, memory=memory)
        ruling = rule(found)
        return answer(
            **vars(ruling),
            estimate=found.estimate,
            test=found.test,
            evidence=found.evidence,
            fit=found.fit,
            widening=found.widening,
            lapsed=lapsed_holds(found, ruling.verdict),
        )
    test = compare_moments(reference_moments(holdout, memory), moments) if summary.rows else None
    return answer(
        verdict=Verdict.INCONCLUSIVE, action=Action.INVESTIGATE, reason=reason, estimate=estimate, test=test
    )


def _by_paper(answer: _Answer, holdout: Holdout, summary: BatchSummary, policy: Policy) -> Assessment:
    test = compare_moments(holdout.reference, summary.moments, method="ks")
    estimate = paper_estimate(holdout, summary, policy)
    ruling = paper_rule(holdout, estimate, test, policy)
    return answer(
        **vars(ruling), estimate=estimate, test=test, evidence=1 / max(test.pvalue, 1 / MAX_EVIDENCE)
    )


def _with_correction(assessment: Assessment, holdout: Holdout, memory: Memory) -> Assessment:
    """Add what follows from the estimate: the correction for it, and the serving model's outlook."""
    estimate, policy, source = assessment.estimate, assessment.policy, holdout.source_prevalence
    if estimate is None:
        return assessment
    prevalence = estimate.prevalence / estimate.prevalence.sum()
    if assessment.verdict not in (Verdict.OTHER_SHIFT, Verdict.INCONCLUSIVE):
        serving = None if memory.serving is None else memory.serving.prevalence
        assessment = replace(
            assessment, serving=serving_outlook(holdout, policy, serving=serving, prevalence=prevalence)
        )
    if assessment.returns_to_base:
        return replace(assessment, correction_weights=source / source)
    mix = prevalence if policy.is_paper else tuned_mix(prevalence, estimate.prevalence_high, source)
    anchor = Anchor(mix, estimate.covariance, assessment.moments, assessment.batch_id, assessment.batch_time)
    return replace(
        assessment, anchor=anchor, correction_weights=estimate.weights if policy.is_paper else mix / source
    )


def _without_stale(memory: Memory, batch_id: str) -> Memory:
    """A batch counts once, and one from before the anchor says nothing of what has happened since."""
    anchor = memory.serving
    history: list[BatchRecord] = []
    earlier = [past for past in memory.earlier if past.batch_id != batch_id]
    for past in memory.history:
        if past.batch_id == batch_id:
            continue
        precedes = anchor is not None and (
            past.batch_id == anchor.batch_id or _is_before(past.batch_time, anchor.batch_time)
        )
        (earlier if precedes else history).append(past)
    return replace(memory, history=tuple(history), earlier=tuple(earlier))


def _is_before(first: datetime | None, second: datetime | None) -> bool:
    return first is not None and second is not None and in_utc(first) < in_utc(second)


def _check_classes(holdout: Holdout, summary: BatchSummary, policy: Policy, memory: Memory) -> None:
    k = len(holdout.classes)
    cost_matrix(policy.costs, k)
    sizes = {summary.moments.n_classes, *(len(past.mean) for past in memory.past if past.mean)}
    sizes |= {
        len(anchor.prevalence) for anchor in (memory.serving, *(h.anchor for h in memory.holds)) if anchor
    }
    if sizes != {k}:
        raise DataError(
            f"The holdout has {k} classes, but the batch or the gate's history has {min(sizes - {k})}. "
            "Score all of them with the same model, and register a model with other classes as a new version."
        )
