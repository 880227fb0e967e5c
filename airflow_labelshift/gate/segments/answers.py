"""Each segment's answer, and the batch's mix as their sum."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.segments.survey import Survey
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import weight_interval
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.segments.mixes import SegmentResult, Split, most_moved_first
from airflow_labelshift.stats.segments.rows import OwnWeights

_NAMED = 3


def segment_results(
    holdout: Holdout, found: Survey, examined: Mapping[int, Assessment], own: OwnWeights, policy: Policy
) -> dict[Label, SegmentResult]:
    """The batch's segments, and then those of the holdout that it lacks."""
    mixes, profile, serving, k = found.mixes, found.mixes.profile, found.serving, len(holdout.classes)
    known_rows = np.bincount(profile.segments.codes, minlength=len(profile.shares))
    low, high = mixes.limits(policy.confidence_level)
    results = []
    for at in np.flatnonzero(mixes.rows).tolist():
        code = "segment_moved" if found.moved[at] else "segment_quiet"
        code = "segment_tiny" if mixes.effective_rows[at] < policy.min_rows else code
        mix, grounds = (mixes.prevalence[at], low[at], high[at]), None
        if judged := examined.get(at):
            grounds, best = judged.grounds, judged.best_estimate
            if best and best is not judged.estimate:
                mix = best.prevalence, best.prevalence_low, best.prevalence_high
        results.append(
            SegmentResult(
                name=found.segments.names[at],
                rows=int(mixes.rows[at]),
                holdout_rows=int(known_rows[mixes.at[at]]),
                prevalence=mix[0],
                prevalence_low=mix[1],
                prevalence_high=mix[2],
                moved=bool(found.moved[at]),
                pvalue=float(found.pvalues[at]),
                source_prevalence=mixes.source[at],
                serving_prevalence=serving[at],
                is_apart=bool(found.apart[at]),
                grounds=grounds
                or because(code if mixes.is_known[at] else "segment_new", least=policy.min_rows),
            )
        )
    for at in np.setdiff1d(np.flatnonzero(known_rows), mixes.at[mixes.rows > 0]).tolist():
        source, key = profile.source[at], profile.segments.keys[at]
        (tuned,) = reweight_scores(source[None], np.array(own.get(key, found.common)))
        results.append(
            SegmentResult(
                name=profile.segments.names[at],
                rows=0,
                holdout_rows=int(known_rows[at]),
                prevalence=tuned,
                prevalence_low=np.zeros(k),
                prevalence_high=np.ones(k),
                moved=False,
                pvalue=1.0,
                source_prevalence=source,
                serving_prevalence=tuned,
                is_apart=key in own,
                grounds=because("segment_gone"),
            )
        )
    # True and 1 are one key, and the segment that has rows must be the one that stays.
    return dict(reversed({each.name: each for each in reversed(results)}.items()))


def split_of(holdout: Holdout, found: Survey) -> Split:
    mixes = found.mixes
    before = np.where(mixes.is_known[:, None], mixes.source, mixes.prevalence)
    at_new_shares = mixes.rows @ before / mixes.rows.sum()
    return Split(at_new_shares - holdout.source_prevalence, mixes.overall() - at_new_shares)


def summed(estimate: ShiftEstimate, holdout: Holdout, found: Survey) -> ShiftEstimate:
    """A class's scores differ between segments, so the plain estimate is off once shares or mixes part."""
    mixes, level = found.mixes, estimate.confidence_level
    mix, (low, high) = mixes.overall(), mixes.limits(level)
    of_segments = np.sqrt((mixes.rows / mixes.rows.sum()) ** 2 @ ((high - low) / 2) ** 2)
    margin = np.maximum(of_segments, (estimate.prevalence_high - estimate.prevalence_low) / 2)
    low, high = np.maximum(mix - margin, 0), np.minimum(mix + margin, 1)
    weights_low, weights_high = weight_interval(holdout, mix, low, high, level)
    return replace(
        estimate,
        prevalence=mix,
        prevalence_low=low,
        prevalence_high=high,
        weights=mix / holdout.source_prevalence,
        weights_low=weights_low,
        weights_high=weights_high,
    )


def name_the_moved(results: Mapping[Label, SegmentResult], holdout: Holdout) -> Reason | None:
    moved = [each for each in most_moved_first(results) if each.moved]
    listed = None
    for each in reversed(moved[:_NAMED]):
        at = followed_class(holdout, each.prevalence, each.serving_prevalence)
        shares = {"before": float(each.serving_prevalence[at]), "now": float(each.prevalence[at])}
        first = because("segment_move", segment=str(each.name), label=holdout.classes[at], **shares)
        listed = because("listing", first=first, rest=listed) if listed else first
    return listed and because("moved_segments", count=len(moved), of=len(results), listed=listed)


def followed_class(holdout: Holdout, now: Floats, before: Floats) -> int:
    """The positive one of two, or else the one that moved most."""
    moves = np.abs(np.sqrt(now) - np.sqrt(before))
    return holdout.measurement.positive if len(now) == 2 else int(moves.argmax())
