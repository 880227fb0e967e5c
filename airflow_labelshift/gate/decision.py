"""The decision, as a pure function of the holdout, the batch and the memory."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.columns import changed_columns, name_columns
from airflow_labelshift.gate.evidence import MAX_EVIDENCE
from airflow_labelshift.gate.findings import Fitting, choose_reference, examine, try_estimate
from airflow_labelshift.gate.forecast import serving_performance, tuned_mix
from airflow_labelshift.gate.holds import lapsed_holds
from airflow_labelshift.gate.label_rules import with_labels
from airflow_labelshift.gate.memory import Anchor, Memory
from airflow_labelshift.gate.paper import paper_estimate, paper_rule
from airflow_labelshift.gate.rules import broken, rule, too_few_rows, too_weak
from airflow_labelshift.policy import Policy, Verdict
from airflow_labelshift.stats.detect import compare_moments
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.losses import cost_matrix
from airflow_labelshift.stats.summary import BatchSummary, Moments


def assess(
    holdout: Holdout,
    summary: BatchSummary,
    *,
    policy: Policy,
    memory: Memory,
    batch_id: str,
    batch_time: datetime | None,
    evidence: float | None = None,
) -> Assessment:
    """`evidence` that the scores have moved is worked out here, unless it is given."""
    assessment = _from_scores(holdout, summary, policy, memory, batch_id, batch_time, evidence)
    return (
        with_labels(assessment, holdout, summary) if memory.labelled and not policy.is_paper else assessment
    )


def _from_scores(
    holdout: Holdout,
    summary: BatchSummary,
    policy: Policy,
    memory: Memory,
    batch_id: str,
    batch_time: datetime | None,
    evidence: float | None,
) -> Assessment:
    cost_matrix(policy.costs, len(holdout.classes))
    if policy.is_paper and summary.rows >= policy.min_rows:
        figures = _by_the_paper(holdout, summary, policy, memory)
    else:
        # Scores that were logged with few decimals are comparable only with others that were.
        summary = summary.rounded(holdout.decimals)
        figures = _by_the_rules(holdout.rounded(summary.decimals), summary, policy, memory, evidence)
    assessment = Assessment(
        batch_id=batch_id,
        batch_time=batch_time,
        classes=holdout.classes,
        moments=summary.moments,
        policy=policy,
        memory=memory,
        finding=figures["grounds"].code,
        **figures,
    )
    return _with_correction(assessment, holdout, checksum=holdout.rounded(summary.decimals).checksum)


def _by_the_paper(holdout: Holdout, summary: BatchSummary, policy: Policy, memory: Memory) -> dict[str, Any]:
    test = compare_moments(holdout.reference, summary.moments, method="ks")
    estimate, evidence = paper_estimate(holdout, summary, policy), 1 / max(test.pvalue, 1 / MAX_EVIDENCE)
    ruling = paper_rule(holdout, estimate, test, policy, memory)
    return vars(ruling) | {"estimate": estimate, "test": test, "evidence": evidence, "tells_the_mix": True}


def _by_the_rules(
    holdout: Holdout, summary: BatchSummary, policy: Policy, memory: Memory, evidence: float | None
) -> dict[str, Any]:
    estimate, moments = try_estimate(holdout, summary, policy), summary.moments
    if moments.effective_rows < policy.min_rows:
        return vars(too_few_rows(moments, policy)) | _untested(holdout, moments, estimate, policy, memory)
    columns = changed_columns(holdout, summary, estimate.prevalence if estimate else None)
    if estimate is None or estimate.separation < policy.min_separation:
        ruling, figures = too_weak(holdout, moments, policy, memory), {}
        # A model that cannot measure the mix can still show a fault.
        if holdout.predictions.scores is not None and moments.has_scores:
            fitting = Fitting.of(holdout, summary)
            figures = vars(fitting)
            if fitting.is_broken(policy, has_moved=False):
                ruling = broken(holdout, fitting, memory, name_columns(columns), widened=False)
        return (
            vars(ruling)
            | figures
            | _untested(holdout, moments, estimate, policy, memory)
            | {"columns": columns}
        )
    found = examine(holdout, summary, estimate, policy=policy, memory=memory, evidence=evidence)
    ruling = rule(found, name_columns(columns))
    return {
        **vars(ruling),
        **vars(found.fitting),
        **{name: getattr(found, name) for name in ("estimate", "test", "evidence", "is_anchored")},
        "widening": found.fitting.widening,
        "columns": columns,
        "tells_the_mix": not found.is_broken,
        "lapsed": lapsed_holds(found, ruling.verdict),
    }


def _untested(
    holdout: Holdout, moments: Moments, estimate: ShiftEstimate | None, policy: Policy, memory: Memory
) -> dict[str, Any]:
    """The figures of a batch that does not count towards the schedule's evidence."""
    reference = choose_reference(holdout, memory, moments, None, policy)
    return {
        "estimate": estimate,
        "test": compare_moments(reference, moments) if moments.rows else None,
        "is_anchored": memory.serving is not None and reference is memory.serving.moments,
    }


def _with_correction(assessment: Assessment, holdout: Holdout, *, checksum: str) -> Assessment:
    """Add what follows from the estimate: the correction for it, and the serving model's expected figures."""
    estimate, policy, source = assessment.estimate, assessment.policy, holdout.source_prevalence
    if estimate is None:
        return assessment
    prevalence, serving = estimate.prevalence / estimate.prevalence.sum(), assessment.memory.serving
    if assessment.verdict not in (Verdict.OTHER_SHIFT, Verdict.INCONCLUSIVE):
        tuned_to = serving.prevalence if serving else None
        assessment = replace(
            assessment, serving=serving_performance(holdout, policy, serving=tuned_to, prevalence=prevalence)
        )
    if assessment.returns_to_base:
        return replace(assessment, correction_weights=source / source)
    mix = prevalence if policy.is_paper else tuned_mix(prevalence, estimate.prevalence_high, source)
    anchor = Anchor(
        mix,
        estimate.covariance,
        assessment.moments,
        assessment.batch_id,
        assessment.batch_time,
        checksum,
    )
    return replace(
        assessment, anchor=anchor, correction_weights=estimate.weights if policy.is_paper else mix / source
    )
