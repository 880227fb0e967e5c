"""The gate's memory as one segment sees it, and as the rest do."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from airflow_labelshift.gate.events import BatchRecord, Numbers
from airflow_labelshift.gate.labelled import Labelled
from airflow_labelshift.gate.memory import Anchor, Hold, Memory
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.arrays import Floats, Mask
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import some_of

# Labels contradict a segment's estimate if they lie this many of their standard errors outside its interval.
_LABEL_ERRORS = 2


def is_neutral(weights: Sequence[float] | Floats) -> bool:
    return bool(np.ptp(np.log(weights)) < 1e-9)


def for_the_rest(memory: Memory, holdout: Holdout, common: Floats, apart: Collection[str]) -> Memory:
    def of_batch(batch: Labelled) -> Labelled:
        record, segments = batch.record.rest or batch.record, batch.rows and batch.rows.segments
        if not apart or not batch.rows:
            return batch
        is_rest = segments.among(list(apart)) < 0 if segments else np.zeros(len(batch.rows.labels), bool)
        return _part(batch, is_rest, holdout, record)

    return replace(
        memory,
        serving=None if is_neutral(common) else memory.serving,
        history=tuple(past.rest or past for past in memory.history),
        earlier=tuple(past.rest or past for past in memory.earlier),
        holds=tuple(
            hold
            for hold in memory.holds
            if not (hold.candidate.proposal.segments and is_neutral(hold.weights / common))
        ),
        labelled=tuple(map(of_batch, memory.labelled)),
    )


def for_a_segment(
    memory: Memory, key: str, own: Holdout, weights: Floats, *, source: Floats, labelled: Sequence[Labelled]
) -> Memory:
    """`own` stands for the segment, `weights` serve it, and `source` is the whole holdout's mix."""

    def of_record(record: BatchRecord) -> BatchRecord:
        if found := next((each for each in record.segments if each.batch_id == key), None):
            return replace(found, batch_id=record.batch_id, batch_time=record.batch_time)
        # It was not apart then, and so had moved as the rest had.
        rest = record.rest or record
        if rest.prevalence is None:
            return rest
        mix = own.mix_of(np.maximum(rest.prevalence, 1e-6) / source)
        low, high = (
            _numbers(np.clip(mix + np.subtract(end, rest.prevalence), 0, 1))
            for end in (rest.low or 0, rest.high or 1)
        )
        return replace(rest, prevalence=_numbers(mix), low=low, high=high, rival_margin=0.0)

    return replace(
        memory,
        serving=_serving(memory, key, own, weights),
        history=tuple(map(of_record, memory.history)),
        earlier=tuple(map(of_record, memory.earlier)),
        holds=tuple(filter(None, (_hold(hold, key) for hold in memory.holds))),
        labelled=tuple(
            _part(batch, batch.rows.segments.among([key]) == 0, own, of_record(batch.record))
            for batch in labelled
            if batch.rows and batch.rows.segments and key in batch.rows.segments.keys
        ),
    )


def _serving(memory: Memory, key: str, own: Holdout, weights: Floats) -> Anchor | None:
    if memory.serving is None or is_neutral(weights):
        return None
    mix, known = own.mix_of(weights), memory.serving.segments.get(key)
    if known and known.anchor:
        return replace(known.anchor, prevalence=mix)
    moments = replace(own, stated_prevalence=mix).reference
    return replace(memory.serving, prevalence=mix, moments=moments, segments={})


def _hold(hold: Hold, key: str) -> Hold | None:
    """A candidate that takes a segment's weights away is, to that segment, a return to the base."""
    candidate = hold.candidate
    if candidate.is_return:
        return hold
    if (weights := hold.segments.get(key)) is None:
        return None
    if is_neutral(weights):
        candidate = replace(candidate, proposal=structs.replace(candidate.proposal, weights=None))
    return Hold(candidate, weights)


def _part(batch: Labelled, kept: Mask, holdout: Holdout, record: BatchRecord) -> Labelled:
    """As if the batch had had only those rows, and `record` were its own."""
    assert batch.rows is not None
    if not kept.any():
        return replace(batch, rows=None)
    rows, k = some_of(batch.rows, kept, holdout), len(holdout.classes)
    shares, parts = np.bincount(rows.labels, rows.weights, k) / rows.size, rows.weights / rows.size
    variance = (shares + 0.5 / rows.size) * (1 - shares + 0.5 / rows.size) / rows.size
    margin = _LABEL_ERRORS * np.sqrt(variance)
    outcome = AuditOutcome.INCONCLUSIVE
    if record.low and record.high:
        is_missed = (shares + margin < record.low).any() or (shares - margin > record.high).any()
        is_precise = (margin < np.subtract(record.high, record.low)).all()
        outcome = (
            AuditOutcome.ESTIMATE_MISSED if is_missed else AuditOutcome.CONFIRMED if is_precise else outcome
        )
    mean = parts @ rows.scores
    scores = {"mean": _numbers(mean), "variance": _numbers(parts @ (rows.scores - mean) ** 2)}
    return replace(
        batch,
        record=replace(
            record,
            rows=round(rows.size),
            effective_rows=rows.size,
            mean=scores["mean"],
            variance=scores["variance"],
        )
        if record.has_scores
        else record,
        count=round(batch.count * rows.size / batch.rows.size),
        outcome=outcome,
        prevalence=_numbers(shares),
        variance=_numbers(variance * any(batch.variance)),
        expected_loss=holdout.log_loss_at(shares),
        rows=rows,
    )


def _numbers(values: Floats) -> Numbers:
    return tuple(values.tolist())
