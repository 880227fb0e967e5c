"""Which segments have moved, and which of them must be judged apart from the rest."""

from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.decision.case import Case
from airflow_labelshift.decision.labels import fair
from airflow_labelshift.stats.arrays import Floats, Mask
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.segments.mixes import (
    Reference,
    SegmentMixes,
    bias_pvalues,
    shares_pvalue,
    standardised,
)
from airflow_labelshift.stats.segments.rows import Segments
from airflow_labelshift.stats.summary import BatchSummary

# The level at which the segments are taken to differ, in their moves or from their shares. A false finding
# raises no alarm, and costs only a noisier estimate.
_DIFFERENT = 0.01
# Once several segments have surely moved, the share of those named that may not have.
_FALSE_DISCOVERIES = 0.05
# By the noise in their estimates, this share of the rows may seem harmed by a move that all segments made.
_SEEM_HARMED = 0.1
# Segments whose share of the batch lies this far above that of the holdout do not speak for the others.
_MOST_OVERGROWN = 1 / 3
# Each run's tags hold records of the segments that were examined, of five figures a class.
_MOST_EXAMINED, _MOST_FIGURES = 24, 240
# Labels of these many batches can set a segment apart.
_RECENT_LABELS = 3


@dataclass(frozen=True, eq=False)
class Survey:
    """Arrays have a row for each of the batch's `segments`.

    `serving` is the mix that each is served for. `rest` is the batch without those that are `apart`, at
    its usual shares: the batch itself if that changes nothing. `shares_pvalue` is of "the shares are the
    holdout's, or those that a label shift makes of them".
    """

    segments: Segments
    mixes: SegmentMixes
    serving: Floats
    pvalues: Floats
    moved: Mask
    apart: Mask
    rest: BatchSummary | None
    shares_pvalue: float

    def most_urgent(self) -> list[int]:
        """The segments apart to examine, those with most at stake first. All that moved are among them."""
        stakes = self.mixes.rows * ((np.sqrt(self.mixes.prevalence) - np.sqrt(self.serving)) ** 2).sum(axis=1)
        order = np.lexsort((-stakes, ~self.moved))
        count = max(room(self.serving.shape[1]), (self.moved & self.apart).sum())
        return [int(at) for at in order if self.apart[at]][:count]


def survey(case: Case) -> Survey:
    """Test each segment at its part of `alpha / horizon`, and by Benjamini-Hochberg once two have moved."""
    summary, policy, history = case.summary, case.policy, case.history
    assert summary.segments is not None
    holdout, segments = case.holdout.rounded(summary.decimals), summary.segments.segments
    own = history.serving.reference.segments if history.serving else {}
    mixes = SegmentMixes.of(holdout, summary)
    # A segment's weights stay relative to its first source mix, whatever holdout has come since.
    sources = [
        own[key].source if key in own else usual
        for key, usual in zip(segments.keys, mixes.source, strict=True)
    ]
    mixes = replace(mixes, source=np.array(sources))
    weights = np.array([case.serving.of_segment(key).weights for key in segments.keys]).reshape(
        mixes.source.shape
    )

    pvalues = mixes.pvalues(_reference(case, mixes, segments, weights))
    is_testable = mixes.is_known & (mixes.effective_rows >= policy.min_rows)
    level = policy.alpha / policy.horizon / max(is_testable.sum(), 1)
    moved = is_testable & (pvalues < level)
    if moved.sum() > 1:
        from scipy.stats import false_discovery_control  # Slow to import, and seldom needed.

        # The alarm is sure. Found one by one at its level, the others would each take a promotion.
        moved[is_testable] = false_discovery_control(pvalues[is_testable]) < _FALSE_DISCOVERIES

    named = {*own, *(key for hold in history.holds for key in hold.transform.by_segment)}
    apart = np.array([key in named for key in segments.keys])
    can_differ = holdout.measurement.weights_by_segment
    apart |= _by_scores(mixes, weights, moved, mixes.is_known & ~apart, can_differ=can_differ)
    if not _speak_for_all(mixes, is_testable):
        apart |= is_testable
    if can_differ:
        apart |= _by_labels(case, segments, is_testable & ~apart, level)

    among, rest, shares = mixes.is_known & ~apart, None, 1.0
    if among.any():
        shift = mixes.common_weights(among)
        shares = shares_pvalue(holdout, mixes, shift)
        is_usual = shares >= _DIFFERENT and not apart.any()
        rest = summary if is_usual else standardised(holdout, summary, mixes, shift, among)
        shares = max(shares, shares_pvalue(holdout, mixes, np.ones_like(shift)))
    return Survey(
        segments, mixes, reweight_scores(mixes.source, weights), pvalues, moved, apart, rest, shares
    )


def _speak_for_all(mixes: SegmentMixes, some: Mask) -> bool:
    """Not if many of the others are absent or have shrunk, as when only one region's file has arrived."""
    now = mixes.rows[some].sum() / max(mixes.rows[mixes.is_known].sum(), 1)
    return bool(now - mixes.profile.shares[mixes.at] @ some <= _MOST_OVERGROWN)


def room(n_classes: int) -> int:
    """Return the number of segments whose records a batch can keep."""
    return int(np.clip(_MOST_FIGURES // n_classes, 2, _MOST_EXAMINED))


def _reference(case: Case, mixes: SegmentMixes, segments: Segments, weights: Floats) -> Reference:
    """Return each segment's own reference batch, or else the holdout at the mix that it was corrected for."""
    if case.history.serving is None:
        return mixes.expected(weights)
    serving, served_for = case.history.serving.reference, reweight_scores(mixes.source, weights)
    is_from_scores = serving.basis == "scores" and np.ptp(weights, axis=1) > 1e-9
    reference = mixes.expected(
        weights if serving.basis == "scores" else np.ones_like(weights),
        known_from=np.where(is_from_scores, serving.moments.effective_rows, np.inf).reshape(-1, 1),
    )
    for at, key in enumerate(segments.keys):
        batch = serving.segments[key].batch if key in serving.segments else None
        if batch and batch.moments.has_scores == case.summary.moments.has_scores:
            reference.mix[at], reference.rows[at] = served_for[at], batch.moments.effective_rows
            reference.mean[at] = mixes.profile.inverse @ batch.moments.mean
    return reference


def _by_scores(mixes: SegmentMixes, weights: Floats, moved: Mask, among: Mask, *, can_differ: bool) -> Mask:
    """Those that moved, unless one label shift explains all, or helps all and none can have its own."""
    moved, nobody = moved & among, np.zeros_like(moved)
    if not moved.any():
        return nobody
    shift = mixes.common_weights(among)
    differs = among & (mixes.pvalues(mixes.expected(shift)) < _DIFFERENT / among.sum())
    before, after = (reweight_scores(mixes.source, each) for each in (weights, shift))
    is_harmed = among & ((mixes.prevalence * np.log(after / before)).sum(axis=1) < 0)
    harms = (is_harmed & differs).any() or mixes.rows @ is_harmed > _SEEM_HARMED * (mixes.rows @ among)
    has_room = can_differ and moved.sum() <= room(len(shift))
    return moved if differs.any() and (harms or has_room) else nobody


def _by_labels(case: Case, segments: Segments, among: Mask, level: float) -> Mask:
    """Those whose labels show the serving model to be off, unless it is equally off in all."""
    batches = [batch.rows for batch in fair(case.history.labelled) if batch.rows and batch.rows.segments]
    if not batches or among.sum() < 2:
        return np.zeros_like(among)
    keys = [key for key, is_among in zip(segments.keys, among, strict=True) if is_among]
    of_none, of_common = bias_pvalues(
        case.holdout, batches[-_RECENT_LABELS:], keys, np.array(case.serving.weights)
    )
    found = np.zeros_like(among)
    found[among] = (of_none < level) & (of_common < _DIFFERENT / len(keys)).any()
    return found
