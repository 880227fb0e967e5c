"""A batch with segments as several cases: one for each segment that is apart, and one for the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import BatchRecord, Case, Correction, History, Labelled, Numbers
from airflow_labelshift.decision.labels import LabelHistory
from airflow_labelshift.decision.survey import Survey
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.arrays import Floats, Mask
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import some_of
from airflow_labelshift.stats.segments.mixes import one_segment
from airflow_labelshift.stats.segments.profile import segment_holdout

# Labels contradict a segment's estimate if they lie this many of their standard errors outside its interval.
_LABEL_ERRORS = 2


def case_of_the_rest(case: Case, found: Survey) -> Case | None:
    """Return the segments that move together, or None if they have too few rows."""
    if found.rest is None or (found.rest is not case.summary and found.rest.rows < case.policy.min_rows):
        return None
    history, common = case.history, case.serving.common
    apart = [key for key, is_apart in zip(found.segments.keys, found.apart, strict=True) if is_apart]

    def of_batch(batch: Labelled) -> Labelled:
        if not apart or not batch.rows:
            return batch
        segments = batch.rows.segments
        is_rest = segments.among(apart) < 0 if segments else np.zeros(len(batch.rows.labels), bool)
        return _part(batch, is_rest, case.holdout, batch.record.rest or batch.record)

    # A hold that would change only some segments says nothing of the rest.
    holds = (
        each for each in history.holds if not (each.transform.by_segment and each.transform.common == common)
    )
    serving = None if common.is_identity else history.serving
    own = History(
        serving=serving and structs.replace(serving, transform=common),
        before_move=tuple(past.rest or past for past in history.before_move),
        since_move=tuple(past.rest or past for past in history.since_move),
        holds=tuple(replace(each, transform=each.transform.common) for each in holds),
        labelled=tuple(map(of_batch, history.labelled)),
        delay=history.delay,
        barrier=history.barrier,
    )
    return replace(case, summary=found.rest, history=own)


def case_of_segment(case: Case, found: Survey, at: int, *, does_rest_fit: bool) -> Case | None:
    """Return the segment at that position, or None if the batch or the holdout has too few rows of it."""
    mixes, key, history = found.mixes, found.segments.keys[at], case.history
    if not mixes.is_known[at] or mixes.effective_rows[at] < case.policy.min_rows:
        return None
    if (holdout := segment_holdout(case.holdout, int(mixes.at[at]), mixes.source[at])) is None:
        return None

    def of_record(record: BatchRecord) -> BatchRecord:
        if own := next((each for each in record.segments if each.batch_id == key), None):
            return replace(own, batch_id=record.batch_id, batch_time=record.batch_time)
        # It was not apart then, and so had moved as the rest had.
        rest = record.rest or record
        if rest.prevalence is None:
            return rest
        mix = holdout.mix_of(np.maximum(rest.prevalence, 1e-6) / case.holdout.source_prevalence)
        low, high = (
            np.clip(mix + np.subtract(end, rest.prevalence), 0, 1) for end in (rest.low or 0, rest.high or 1)
        )
        return replace(rest, prevalence=_numbers(mix), low=_numbers(low), high=_numbers(high), fit_margin=0.0)

    can_differ = case.holdout.measurement.weights_by_segment
    labelled: Sequence[Labelled] = LabelHistory.of(case).batches if can_differ else ()
    # A fault that shows in the rest may be behind this segment's move too.
    limit = causes.NotAnInput() if not can_differ else None if does_rest_fit else causes.RestFitsPoorly()
    own = History(
        serving=_serving(case, key, holdout),
        before_move=tuple(map(of_record, history.before_move)),
        since_move=tuple(map(of_record, history.since_move)),
        holds=tuple(
            replace(each, transform=each.transform.of_segment(key))
            for each in history.holds
            if key in each.transform.by_segment or each.transform.is_identity
        ),
        labelled=tuple(
            replace(
                _part(batch, batch.rows.segments.among([key]) == 0, holdout, of_record(batch.record)),
                is_assessed=True,
            )
            for batch in labelled
            if batch.rows and batch.rows.segments and key in batch.rows.segments.keys
        ),
        delay=history.delay,
        barrier=history.barrier or limit,
    )
    summary = one_segment(case.summary, at)
    return replace(case, holdout=holdout, summary=summary, history=own, has_moved=bool(found.moved[at]))


def _serving(case: Case, key: str, holdout: Holdout) -> Correction | None:
    serving, transform = case.history.serving, case.serving.of_segment(key)
    if serving is None or transform.is_identity:
        return None
    if (own := serving.reference.segments.get(key)) and own.batch:
        return Correction(transform=transform, reference=own.batch)
    moments = replace(holdout, stated_prevalence=holdout.mix_of(np.array(transform.weights))).reference
    return Correction(transform=transform, reference=structs.replace(serving.reference, moments=moments))


def _part(batch: Labelled, kept: Mask, holdout: Holdout, record: BatchRecord) -> Labelled:
    """Return a labelled batch as if it had had only the `kept` rows, and `record` were its own."""
    assert batch.rows is not None
    if not kept.any():
        return replace(batch, rows=None)
    rows, k = some_of(batch.rows, kept, holdout), len(holdout.classes)
    shares, parts = np.bincount(rows.labels, rows.weights, k) / rows.size, rows.weights / rows.size
    variance = (shares + 0.5 / rows.size) * (1 - shares + 0.5 / rows.size) / rows.size
    margin = _LABEL_ERRORS * np.sqrt(variance)
    outcome = AuditOutcome.INCONCLUSIVE
    if record.low and record.high:
        if (shares + margin < record.low).any() or (shares - margin > record.high).any():
            outcome = AuditOutcome.ESTIMATE_MISSED
        elif (margin < np.subtract(record.high, record.low)).all():
            outcome = AuditOutcome.CONFIRMED
    if record.has_scores:
        mean = parts @ rows.scores
        spread = _numbers(parts @ (rows.scores - mean) ** 2)
        record = replace(
            record, rows=round(rows.size), effective_rows=rows.size, mean=_numbers(mean), variance=spread
        )
    return replace(
        batch,
        record=record,
        count=round(batch.count * rows.size / batch.rows.size),
        outcome=outcome,
        prevalence=_numbers(shares),
        variance=_numbers(variance * any(batch.variance)),
        expected_loss=holdout.log_loss_at(shares),
        rows=rows,
    )


def _numbers(values: Floats) -> Numbers:
    return tuple(values.tolist())
