"""From a batch's labelled rows to the event that memory keeps of them."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from airflow_labelshift.decision.case import BatchRecord, Labelled, Place
from airflow_labelshift.decision.diagnosis import try_estimate
from airflow_labelshift.decision.labels import skew_limit
from airflow_labelshift.gate.audit import Audit, audit_sample, examine_sample
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, keep_rows
from airflow_labelshift.stats.summary import measure_moments, summarize

AUDIT_ALPHA = 0.01


def take_in(
    holdout: Holdout,
    rows: Labels,
    batch: BatchRecord,
    *,
    place: Place,
    policy: Policy,
    served: Labels | None = None,
    is_assessed: bool = True,
    alpha: float = AUDIT_ALPHA,
) -> tuple[Labelled, Audit]:
    """`rows` have the base's predictions, and `served` those of the version that served, if another did."""
    sample = examine_sample(holdout, rows, batch)
    audit = audit_sample(holdout, sample, served or rows, policy=policy, alpha=alpha)
    limit = skew_limit(len(holdout.classes))
    size = rows.effective_rows / sample.design_effect
    event = Labelled(
        record=batch,
        is_assessed=is_assessed,
        place=place,
        classes=holdout.classes,
        count=rows.count,
        outcome=audit.outcome,
        prevalence=tuple(sample.best_shares.prevalence.tolist()),
        variance=tuple(sample.best_shares.variance.tolist()),
        skew=() if sample.skew is None else tuple(np.clip(sample.skew, -limit, limit).tolist()),
        expected_loss=holdout.log_loss_at(sample.best_shares.prevalence),
        rows=keep_rows(holdout, rows, size=size) if sample.is_fair else None,
    )
    return event, audit


def stand_in(
    holdout: Holdout, rows: Labels, policy: Policy, *, batch_id: str, batch_time: datetime | None
) -> BatchRecord:
    """The record of a batch that was never assessed under this base, from its labelled rows alone."""
    ends = np.cumsum(rows.weights) / rows.weights.sum()
    # The estimators take unweighted rows, so each is repeated as often as its weight asks.
    even = rows.predictions.take(np.searchsorted(ends, (np.arange(len(ends)) + 0.5) / len(ends)))
    estimate = try_estimate(holdout, summarize(even), policy)
    moments = measure_moments(rows.predictions, rows.weights / rows.weights.mean())
    record = BatchRecord(
        batch_id,
        batch_time,
        Verdict.INCONCLUSIVE,
        Action.KEEP,
        rows.count,
        has_scores=moments.has_scores,
        mean=tuple(moments.mean.tolist()),
        variance=tuple(moments.covariance.diagonal().tolist()),
    )
    if estimate is None:
        return record
    figures = (estimate.prevalence, estimate.prevalence_low, estimate.prevalence_high)
    prevalence, low, high = (tuple(shares.tolist()) for shares in figures)
    return replace(record, prevalence=prevalence, low=low, high=high)
