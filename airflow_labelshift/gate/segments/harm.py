"""What a change of the common weights would do to each segment, before any model is built."""

from collections.abc import Sequence

import numpy as np

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.memory import Memory
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import own_bias
from airflow_labelshift.stats.losses import reweight_scores, row_losses
from airflow_labelshift.stats.segments.gains import SegmentGains, gains_at_mixes, gains_on_labels
from airflow_labelshift.stats.segments.mixes import SegmentResult
from airflow_labelshift.stats.segments.rows import join_segments


def harmed_segments(
    holdout: Holdout, due: Assessment, common: Floats, results: Sequence[SegmentResult], memory: Memory
) -> dict[Label, float]:
    """Those of `results` whose loss would grow if `due`'s weights replaced `common`, with the share."""
    assert due.correction_weights is not None
    policy, weights = due.policy, (common, due.correction_weights)
    if due.basis == "scores":
        return _expected_gains(holdout, policy, weights, results).harms()
    judged = [
        batch.rows
        for batch in memory.labelled
        if batch.key in due.trial and batch.rows and batch.rows.segments
    ]
    if not judged:
        return {}
    scores, labels, sizes = (
        np.concatenate([getattr(rows, name) for rows in judged]) for name in ("scores", "labels", "weights")
    )
    segments = join_segments([rows.segments for rows in judged if rows.segments])
    losses = _losses(holdout, policy, weights, scores, labels)
    harms = gains_on_labels(segments, sizes, *losses, worth=sizes.sum()).harms()
    return {name: share for name, share in harms.items() if str(name) in {str(each.name) for each in results}}


def is_base_better(
    holdout: Holdout, policy: Policy, common: Floats, results: Sequence[SegmentResult]
) -> bool:
    """Than the `common` weights, over all of the batch's segments."""
    gains = _expected_gains(holdout, policy, (common, np.ones_like(common)), results)
    rows = np.array([0, *(each.rows for each in results)])
    return gains.with_rest(Gain(0, 0, 0), rows / rows.sum()).low > 0


def _expected_gains(
    holdout: Holdout, policy: Policy, weights: tuple[Floats, Floats], results: Sequence[SegmentResult]
) -> SegmentGains:
    assert holdout.predictions.segments is not None
    losses = _losses(holdout, policy, weights, holdout.scores_of(holdout.predictions), holdout.labels)
    return gains_at_mixes(results, holdout.predictions.segments, holdout.labels, *losses)


def _losses(
    holdout: Holdout, policy: Policy, weights: tuple[Floats, Floats], scores: Floats, labels: Indices
) -> list[Floats]:
    # A cut or a cost was chosen for the scores as they are.
    offset = 1 if policy.judges_decisions else np.exp(own_bias(holdout))
    tuned = (reweight_scores(scores, offset * each) for each in weights)
    return [row_losses(each, labels, holdout.measurement, policy) for each in tuned]
