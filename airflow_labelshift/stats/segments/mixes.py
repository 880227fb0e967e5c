"""Each segment's class mix in a batch, and the tests of whether its mix, share or calibration has moved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, ndtri

from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.arrays import Floats, Indices, Mask, group_sums, normalise_rows
from airflow_labelshift.stats.calibration import RIDGE, fit_factors
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import share_limits
from airflow_labelshift.stats.labelled import KeptRows, own_bias
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import Predictions, concatenate
from airflow_labelshift.stats.sample import ScoreSample, compress
from airflow_labelshift.stats.segments.profile import SegmentProfile, profile_of
from airflow_labelshift.stats.segments.rows import Segments, positions
from airflow_labelshift.stats.summary import BatchSummary, weighted_moments
from airflow_labelshift.stats.tables import tail_discount

# Below this gap between a class's rows and the others', a segment's scores are taken to say nothing of it.
_LEAST_GAP = 1e-3
# The usual least expected count for a chi-square test. Smaller segments count as one.
_LEAST_EXPECTED = 5
# A segment that would need more weight than this adds mostly noise, and the holdout stands in for it.
_MOST_WEIGHT = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentResult:
    """One segment of a batch. Per-class arrays follow the classes.

    Attributes
    ----------
    prevalence, prevalence_low, prevalence_high
        Its class mix, with an interval. Where it has no rows, they are the serving mix, 0 and 1.
    moved
        Whether its scores differ from those that the serving model is tuned to.
    source_prevalence, serving_prevalence
        Its mix when the base was deployed, and the one that the serving model is tuned to.
    is_apart
        Whether it was judged on its own, and not with the segments that move together.
    grounds
        The answer as a code with figures. `reason` has it in words.
    """

    name: Label
    rows: int
    holdout_rows: int
    prevalence: Floats
    prevalence_low: Floats
    prevalence_high: Floats
    moved: bool
    pvalue: float
    source_prevalence: Floats
    serving_prevalence: Floats
    is_apart: bool
    grounds: Reason

    @property
    def reason(self) -> str:
        return str(self.grounds)

    @property
    def covariance(self) -> Floats:
        """Of `prevalence`, as its interval implies. The shares sum to one, so their errors sum to zero."""
        k, errors = len(self.prevalence), (self.prevalence_high - self.prevalence_low) / (2 * ndtri(0.975))
        centring = np.eye(k) - 1 / k
        return np.asarray(centring * errors**2 @ centring * k / (k - 1))

    @property
    def move(self) -> float:
        """The largest change in the square root of a share, so that a rare class's doubling counts."""
        return float(np.abs(np.sqrt(self.prevalence) - np.sqrt(self.serving_prevalence)).max())


@dataclass(frozen=True, eq=False)
class Split:
    """The batch's mix less the source's, in two parts. A new segment counts under `from_shares`."""

    from_shares: Floats
    within_segments: Floats


def most_moved_first(results: Mapping[Label, SegmentResult]) -> list[SegmentResult]:
    return sorted(
        results.values(), key=lambda each: (not each.moved, -each.move if each.moved else each.pvalue)
    )


@dataclass(frozen=True, eq=False)
class Reference:
    """By segment: the mix and the mean indicators to expect, and the rows that those are known from."""

    mix: Floats
    mean: Floats
    rows: Floats


@dataclass(frozen=True, eq=False)
class SegmentMixes:
    """The mixes of a batch's segments. Arrays have a row for each, and `at` is its row in the profile."""

    profile: SegmentProfile
    at: Indices
    rows: Floats
    effective_rows: Floats
    indicators: Floats
    source: Floats

    @classmethod
    def of(cls, holdout: Holdout, summary: BatchSummary) -> "SegmentMixes":
        totals = summary.segments
        assert totals is not None
        has_scores = totals.sums is not None and holdout.predictions.scores is not None
        profile = profile_of(holdout if has_scores else holdout.hard())
        at, rows = positions(totals.segments.keys, profile.segments.keys), totals.rows
        sums = totals.sums if totals.sums is not None and has_scores else totals.counts
        means = sums / np.maximum(rows, 1)[:, None]
        effective = rows / summary.moments.design_effect
        return cls(profile, at, rows, effective, means @ profile.inverse.T, profile.source[at])

    @property
    def is_known(self) -> Mask:
        """Whether both the holdout and the batch have rows of it."""
        return np.asarray((self.profile.shares[self.at] > 0) & (self.rows > 0))

    @cached_property
    def gap(self) -> Floats:
        inside, outside = (side.shrunk.mean[self.at] for side in (self.profile.inside, self.profile.outside))
        return np.asarray(np.maximum(inside - outside, _LEAST_GAP))

    @cached_property
    def unbounded(self) -> Floats:
        """The mixes before clipping to 0 and 1. Their errors cancel in a sum over many small segments."""
        return np.asarray((self.indicators - self.profile.outside.shrunk.mean[self.at]) / self.gap)

    @cached_property
    def prevalence(self) -> Floats:
        return normalise_rows(np.clip(self.unbounded, 0, 1) + 1e-9 * self.source)

    def limits(self, confidence_level: float) -> tuple[Floats, Floats]:
        inside, outside = self._row_variances
        rows = np.maximum(self.effective_rows, 1e-9)[:, None]
        scale = ndtri((1 + confidence_level) / 2) ** 2 / self.gap**2
        at_zero = outside / rows + self.profile.outside.shrunk.error[self.at]
        at_one = inside / rows + self.profile.inside.shrunk.error[self.at]
        between = (inside + outside + self.gap**2) / rows
        return share_limits(self.prevalence, scale * at_zero, scale * between, scale * at_one)

    def overall(self) -> Floats:
        """The batch's mix, as the sum of its segments'."""
        is_seen = (self.gap > _LEAST_GAP).all(axis=1, keepdims=True)
        mix = np.maximum(self.rows @ np.where(is_seen, np.clip(self.unbounded, -1, 2), self.source), 1e-9)
        return np.asarray(mix / mix.sum())

    def common_weights(self, among: Mask) -> Floats:
        """The one label shift that, within each of these segments, gives their joint mix."""
        rows = self.rows * among
        mix = np.maximum(rows @ np.clip(self.unbounded, -1, 2), 1e-6 * rows.sum())
        return fit_factors(self.source, rows / rows.sum(), mix / mix.sum(), rows=rows.sum())

    def expected(self, weights: Floats, *, known_from: Floats | float = np.inf) -> Reference:
        """The holdout's segments after a label shift by `weights`, which were estimated on so many rows."""
        mix, source, whole = reweight_scores(self.source, weights), self.source, self.profile.whole
        # A rare class's weight magnifies the error in its source share.
        slope = mix * (1 - mix) / np.maximum(source * (1 - source), 1e-300)
        stretch = np.maximum(slope**2 * self._variance_at(source) / self._variance_at(mix), 1)
        rows = 1 / (stretch / np.maximum(whole.rows[self.at], 1e-9) + 1 / known_from)
        return Reference(mix, whole.mean[self.at] + self.gap * (mix - source), rows)

    def pvalues(self, reference: Reference) -> Floats:
        """Return each segment's p-value for "its mean scores are the reference's", allowing for skew."""
        n, m = reference.rows, np.maximum(self.effective_rows, 1e-9)[:, None]
        gaps, k = self.indicators - reference.mean, self.source.shape[1]
        pooled = np.clip(reference.mix + gaps / self.gap * m / (n + m), 0, 1)
        # The larger, since a segment that happens to lack a rare class also understates its own spread.
        variance = np.maximum(self._variance_at(pooled), self._variance_at(reference.mix))
        inside, outside = self._row_variances
        third = pooled * self.profile.inside.third + (1 - pooled) * self.profile.outside.third
        third += pooled * (1 - pooled) * self.gap * (3 * (inside - outside) + (1 - 2 * pooled) * self.gap**2)
        skew = gaps * (n - m) / (n + m) * third / variance**2
        statistic = gaps**2 / variance / (1 / n + 1 / m) * tail_discount(skew)
        pvalues = np.minimum(chdtrc(1, statistic.max(axis=1)) * (k if k > 2 else 1), 1)
        return np.where(self.is_known, pvalues, 1.0)

    @cached_property
    def _row_variances(self) -> tuple[Floats, Floats]:
        """One row's variance inside each class, and outside it, where it grows with the confused classes."""
        profile = self.profile
        others = profile.spread * (1 - np.eye(len(profile.spread)))
        now, usual = (
            (mix @ others.T + 1e-12) / (1 - mix + 1e-12)
            for mix in (self.prevalence * 0.99 + 0.01 * self.source, self.source)
        )
        growth = np.maximum(now / usual, 1)
        return profile.inside.variance[self.at], profile.outside.variance[self.at] * growth

    def _variance_at(self, mix: Floats) -> Floats:
        inside, outside = self._row_variances
        return np.asarray(mix * inside + (1 - mix) * outside + mix * (1 - mix) * self.gap**2 + 1e-12)


def shares_pvalue(holdout: Holdout, mixes: SegmentMixes, weights: Floats) -> float:
    """Return the p-value for "the segments' shares are those that a label shift by `weights` gives"."""
    rows = holdout.row_weights(holdout.mix_of(weights))
    size, effect = len(mixes.profile.shares), holdout.design_effect
    n, m = 1 / (rows @ rows) / effect, mixes.effective_rows.sum()
    usual = np.bincount(mixes.profile.segments.codes, rows, size)
    now = np.bincount(mixes.at % size, mixes.effective_rows, size) / m
    is_large = (n * usual + m * now) / (n + m) * min(n, m) >= _LEAST_EXPECTED
    usual, now = (np.append(each[is_large], each[~is_large].sum()) for each in (usual, now))
    pooled = (n * usual + m * now) / (n + m)
    statistic = ((now - usual)[pooled > 0] ** 2 / pooled[pooled > 0]).sum() / (1 / n + 1 / m)
    return float(chdtrc(max(np.count_nonzero(pooled) - 1, 1), statistic))


def standardised(
    holdout: Holdout, summary: BatchSummary, mixes: SegmentMixes, weights: Floats, among: Mask
) -> BatchSummary | None:
    """Return the segments `among` as one batch, at the shares that a label shift by `weights` gives them.

    Label shift itself moves the shares, towards the segments where the growing class is common. The other
    segments are filled in from the holdout. None if no row of the batch is left.
    """
    assert summary.segments is not None
    sample, codes = summary.segments.sample, summary.segments.segments.codes
    known, known_codes = holdout.row_weights(holdout.mix_of(weights)), mixes.profile.segments.codes
    wanted = np.bincount(known_codes, known, len(mixes.profile.shares))[mixes.at]
    sampled = np.bincount(codes, minlength=len(wanted))
    is_used = among & (sampled > 0) & (wanted * mixes.rows.sum() <= _MOST_WEIGHT * mixes.rows)
    if not is_used.any():
        return None
    rows, filled = np.flatnonzero(is_used[codes]), np.flatnonzero(~np.isin(known_codes, mixes.at[is_used]))
    own = (wanted / np.maximum(sampled, 1))[codes[rows]]
    # The gate takes the whole holdout for its reference, but only these segments' part of it is one.
    noise = own @ own / own.sum() ** 2 * summary.moments.design_effect
    noise += (1 / own.sum() - 1) / holdout.reference.effective_rows
    parts = [replace(each, segments=None) for each in (sample.take(rows), holdout.predictions.take(filled))]
    if any(part.scores is None for part in parts):
        parts = [replace(part, scores=None) for part in parts]
    return _summary_of(concatenate(parts), np.concatenate([own, known[filled]]), 1 / noise, like=summary)


def one_segment(summary: BatchSummary, at: int) -> BatchSummary:
    assert summary.segments is not None
    rows = summary.segments.sample.take(np.flatnonzero(summary.segments.segments.codes == at))
    worth = len(rows) / summary.moments.design_effect
    return replace(_summary_of(rows, np.ones(len(rows)), worth, like=summary), columns=None)


def _summary_of(rows: Predictions, weights: Floats, worth: float, *, like: BatchSummary) -> BatchSummary:
    """Summarise weighted rows as a batch whose effective sample size is `worth`."""
    size, sample = max(round(worth), 1), None
    if rows.scores is not None:
        sample = compress(ScoreSample(rows.scores, rows.predicted, weights * size / weights.sum()))
    return BatchSummary(weighted_moments(rows, weights, rows=size), sample, None, like.decimals, like.columns)


def bias_pvalues(
    holdout: Holdout, batches: Sequence[KeptRows], keys: Sequence[str], weights: Floats
) -> tuple[Floats, Floats]:
    """Test on labelled rows whether the base times `weights` is biased in each of the segments `keys`.

    Return the p-values for "no bias here" and for "the same bias as in all". A bias is one Newton step in
    each class's log odds, less the base's own on the holdout.
    """
    k, offset = len(weights), np.exp(own_bias(holdout))

    def totals(segments: Segments | None, chances: Floats, labels: Indices, sizes: Floats) -> Floats:
        assert segments is not None
        groups, seen = segments.among(keys) % (len(keys) + 1), labels[:, None] == np.arange(k)
        # The labels' own spread counts too, or a few rows of a class that was thought rare would seem sure.
        terms = (seen - chances, (chances * (1 - chances) + (seen - chances) ** 2) / 2)
        return np.array([group_sums(each * sizes[:, None], groups, len(keys) + 1)[:-1] for each in terms])

    residual, information = sum(
        (
            totals(rows.segments, reweight_scores(rows.scores, offset * weights), rows.labels, rows.weights)
            for rows in batches
        ),
        start=np.zeros((2, len(keys), k)),
    )
    bias, variance = residual / (information + RIDGE), 1 / (information + RIDGE)
    if not holdout.is_of_renewal:
        sizes = holdout.row_weights(holdout.source_prevalence) * holdout.reference.effective_rows
        scores = reweight_scores(holdout.scores_of(holdout.predictions), offset)
        residual, information = totals(holdout.predictions.segments, scores, holdout.labels, sizes)
        bias, variance = bias - residual / (information + RIDGE), variance + 1 / (information + RIDGE)
    common = (bias / variance).sum(axis=0) / (1 / variance).sum(axis=0)
    of_none, of_common = (
        chdtrc(1, ((bias - centre) ** 2 / variance).max(axis=1)) * (k if k > 2 else 1)
        for centre in (0, common)
    )
    return of_none, of_common
