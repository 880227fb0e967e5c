"""Each segment's class means and source mix on the holdout.

Scores are first put through the inverse of the whole holdout's class means. Column c of the result, the
indicator, then averages 1 on rows of class c and 0 on the others, so each class is a problem in one number.

If it averages a and b on those rows of a segment, a batch's mean x there gives the share `(x - b) / (a - b)`.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from airflow_labelshift.stats.arrays import Floats, Mask, group_sums, invert, normalise_rows
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.segments.rows import Segments

# The variance between segments over that within one. A few segments cannot pin it down, so all of these are
# weighed by their likelihood.
_RATIOS = np.geomspace(1e-5, 3, 12)[:, None, None]
# However alike the others are, any one segment may be a case of its own.
_ODD_SHARE, _ODD_RATIO = 0.03, 0.5
# Both variances are estimates, and their difference must not vanish by chance.
_LEAST_UNSHARED = 0.5
# A segment's variance gets half the say at this many rows, and the pooled variance the other half.
_VARIANCE_ROWS = 20
# No segment is taken to be without a class that its few rows merely failed to show.
_LEAST_OF_SOURCE = 0.02


@dataclass(frozen=True, eq=False)
class Shrunk:
    """By segment and column: the posterior mean, and the variance of its error."""

    mean: Floats
    error: Floats


def shrink(means: Floats, rows: Floats, variances: Floats, *, hint: Shrunk | None = None) -> Shrunk:
    """Shrink the segments' `means` towards each other, as far as they prove alike (empirical Bayes).

    All arrays are segments x columns. `variances` are those of one row, and a mean of no rows is ignored.
    `hint` is a steadier estimate from the same rows: the hypothesis that the means differ as its means do is
    weighed by its likelihood too.
    """
    scale = (rows * variances).sum(axis=0) / np.maximum(rows.sum(axis=0), 1e-300) + 1e-12
    noise = np.where(rows > 0, (variances + 1e-12) / np.maximum(rows, 1e-300), 1e30)
    # The first axis runs through the hypotheses.
    between, is_hinted = _RATIOS * scale, np.zeros_like(_RATIOS)
    if hint:
        between, is_hinted = np.concatenate([between, between]), np.concatenate([is_hinted, is_hinted + 1])
    shifts, shared = (is_hinted * hint.mean, is_hinted * hint.error) if hint else (is_hinted, is_hinted)
    noise = np.maximum(noise - shared, _LEAST_UNSHARED * noise)
    precision = 1 / (between + noise)
    total = precision.sum(axis=1, keepdims=True)
    centre = shifts + (precision * (means - shifts)).sum(axis=1, keepdims=True) / total

    spreads = np.stack([between, between + _ODD_RATIO * scale])
    shares = np.log([1 - _ODD_SHARE, _ODD_SHARE])[:, None, None, None]
    fits = shares - (np.log(spreads + noise) + (means - centre) ** 2 / (spreads + noise)) / 2
    evidence = np.logaddexp(*fits).sum(axis=1, keepdims=True) - np.log(total) / 2
    chances = softmax(fits, axis=0) * softmax(evidence, axis=0)

    own = spreads / (spreads + noise)
    drawn = centre + own * (means - centre)
    mean = (chances * drawn).sum(axis=(0, 1))
    errors = shared + own * noise + (1 - own) ** 2 / total + (drawn - mean) ** 2
    return Shrunk(mean, (chances * errors).sum(axis=(0, 1)))


@dataclass(frozen=True, eq=False)
class GroupMoments:
    """The indicators' moments on some rows of each segment. `third` is the pooled third central moment."""

    rows: Floats
    mean: Floats
    variance: Floats
    third: Floats
    shrunk: Shrunk


@dataclass(frozen=True, eq=False)
class SegmentProfile:
    """The holdout by segment. Arrays have a row for each, and a last one for any that the holdout lacks.

    `inside` is on the rows of the indicator's class, and `outside` on the others. `shares` and `source` are
    the segments' shares and class mixes, at the source mix. `spread[c, y]` is indicator c's variance in y.
    """

    segments: Segments
    inverse: Floats
    inside: GroupMoments
    outside: GroupMoments
    whole: GroupMoments
    spread: Floats
    shares: Floats
    source: Floats

    @property
    def is_typical(self) -> Mask:
        """Whether the whole holdout is likely nearer to a segment's class means than its own rows are."""
        far, noise = 0.0, 0.0
        for side, centre, share in ((self.inside, 1, self.source), (self.outside, 0, 1 - self.source)):
            far += (share**2 * ((side.shrunk.mean - centre) ** 2 + side.shrunk.error)).sum(axis=1)
            noise += (share**2 * side.variance / np.maximum(side.rows, 0.1)).sum(axis=1)
        return np.asarray(far <= noise)


def profile_of(holdout: Holdout) -> SegmentProfile:
    return holdout.derived("segments", lambda: _measure(holdout))


def segment_holdout(holdout: Holdout, at: int, source: Floats) -> Holdout | None:
    """Return a segment's holdout: all rows if it is typical, else its own, or None if they lack a class."""
    profile = profile_of(holdout)
    rows = np.arange(holdout.rows) if profile.is_typical[at] else np.flatnonzero(profile.segments.codes == at)
    if np.bincount(holdout.labels[rows], minlength=len(source)).min() < 2:
        return None
    buckets = holdout.entity_buckets
    return holdout.derived(
        ("segment", at, source.tobytes()),
        lambda: replace(
            holdout,
            labels=holdout.labels[rows],
            predictions=replace(holdout.predictions.take(rows), segments=None),
            stated_prevalence=source,
            entity_buckets=None if buckets is None else buckets[rows],
            # A renewal has learnt what came after the holdout, which no longer shows its offset.
            first_offset=holdout.offset if holdout.is_of_renewal else None,
            columns=None,
        ),
    )


def _measure(holdout: Holdout) -> SegmentProfile:
    predictions, labels, k = holdout.predictions, holdout.labels, len(holdout.classes)
    segments = predictions.segments
    assert segments is not None
    values = predictions.scores_or_one_hot()
    inverse = invert((group_sums(values, labels, k) / holdout.class_rows[:, None]).T)
    indicators, is_own = values @ inverse.T, labels[:, None] == np.arange(k)
    weights = holdout.row_weights(holdout.source_prevalence)[:, None]
    effect = holdout.design_effect

    def side(values: Floats, counted: Floats, hint: Shrunk | None = None) -> GroupMoments:
        return _group_moments(values, counted, segments, effect, hint)

    everywhere = np.broadcast_to(weights, indicators.shape)
    # A model that knows the segment has its mix nearly right, and the labels need only mend the rest.
    posteriors = holdout.posteriors_at(holdout.source_prevalence)
    expected, missed = (side(each, everywhere) for each in (posteriors, is_own - posteriors))
    source = np.where(expected.rows > 0, expected.mean, holdout.source_prevalence) + missed.shrunk.mean
    return SegmentProfile(
        segments=segments,
        inverse=inverse,
        # The calibration implies a class's mean from all of a segment's rows, however few are of that class.
        inside=side(indicators, weights * is_own, side(indicators, weights * posteriors).shrunk),
        outside=side(indicators, weights * ~is_own),
        whole=side(indicators, everywhere),
        spread=(group_sums((indicators - is_own) ** 2, labels, k) / holdout.class_rows[:, None]).T,
        shares=np.bincount(segments.codes, weights[:, 0], len(segments.names) + 1).astype(np.float64),
        source=normalise_rows(np.maximum(source, _LEAST_OF_SOURCE * holdout.source_prevalence)),
    )


def _group_moments(
    values: Floats, weights: Floats, segments: Segments, design_effect: float, hint: Shrunk | None
) -> GroupMoments:
    def total(terms: Floats) -> Floats:
        return group_sums(terms, segments.codes, len(segments.names) + 1)

    mass = total(weights)
    rows = mass**2 / np.maximum(total(weights**2), 1e-300)
    mean = total(weights * values) / np.maximum(mass, 1e-300)
    centred = values - mean[segments.codes]
    scatter = rows * total(weights * centred**2) / np.maximum(mass, 1e-300)
    degrees = np.maximum(rows - 1, 0)
    overall = values - (weights * values).sum(axis=0) / mass.sum(axis=0)
    # One more row at the overall spread, for where no segment has two.
    pooled = (scatter.sum(axis=0) + (weights * overall**2).sum(axis=0) / mass.sum(axis=0)) / (
        degrees.sum(axis=0) + 1
    )
    variance = (scatter + _VARIANCE_ROWS * pooled) / (degrees + _VARIANCE_ROWS)
    third = (weights * centred**3).sum(axis=0) / mass.sum(axis=0)
    return GroupMoments(
        rows / design_effect, mean, variance, third, shrink(mean, rows / design_effect, variance, hint=hint)
    )
