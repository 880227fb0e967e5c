"""Each segment's class mix in a batch, and the test of whether it has moved."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, ndtri

from airflow_labelshift.stats.arrays import Floats, Indices, Mask, normalise_rows
from airflow_labelshift.stats.calibration import fit_factors
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.intervals import share_limits
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.segments.profile import SegmentProfile, profile_of
from airflow_labelshift.stats.segments.rows import positions
from airflow_labelshift.stats.summary import BatchSummary
from airflow_labelshift.stats.tables import tail_discount

# Below this gap between a class's rows and the others', a segment's scores are taken to say nothing of it.
_LEAST_GAP = 1e-3


@dataclass(frozen=True, eq=False)
class Reference:
    """By segment: the mix and the mean indicators to expect, and the rows that those are known from."""

    mix: Floats
    mean: Floats
    rows: Floats


@dataclass(frozen=True, eq=False)
class SegmentMixes:
    """Arrays have a row for each of the batch's segments. `at` is its row in the profile."""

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
        means = (totals.sums if totals.sums is not None and has_scores else totals.counts) / np.maximum(
            rows, 1
        )[:, None]
        effective = rows / summary.moments.design_effect
        return cls(profile, at, rows, effective, means @ profile.inverse.T, profile.source[at])

    @property
    def is_known(self) -> Mask:
        """Whether both the holdout and the batch have rows of it."""
        return np.asarray((self.profile.shares[self.at] > 0) & (self.rows > 0))

    @cached_property
    def gap(self) -> Floats:
        inside, outside = (
            side.borrowed.mean[self.at] for side in (self.profile.inside, self.profile.outside)
        )
        return np.asarray(np.maximum(inside - outside, _LEAST_GAP))

    @cached_property
    def unbounded(self) -> Floats:
        """Unlike `prevalence`, these errors cancel in a sum over many small segments."""
        return np.asarray((self.indicators - self.profile.outside.borrowed.mean[self.at]) / self.gap)

    @cached_property
    def prevalence(self) -> Floats:
        return normalise_rows(np.clip(self.unbounded, 0, 1) + 1e-9 * self.source)

    def limits(self, confidence_level: float) -> tuple[Floats, Floats]:
        inside, outside = self._row_variances
        rows, scale = (
            np.maximum(self.effective_rows, 1e-9)[:, None],
            ndtri((1 + confidence_level) / 2) ** 2 / self.gap**2,
        )
        at_zero = outside / rows + self.profile.outside.borrowed.error[self.at]
        at_one = inside / rows + self.profile.inside.borrowed.error[self.at]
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
        """Of "this segment's mean scores are the reference's", allowing for the skew of a rare class."""
        n, m = reference.rows, np.maximum(self.effective_rows, 1e-9)[:, None]
        gaps, k = self.indicators - reference.mean, self.source.shape[1]
        pooled = np.clip(reference.mix + gaps / self.gap * m / (n + m), 0, 1)
        # The larger, since a segment that happens to lack a rare class also understates its own spread.
        variance = np.maximum(self._variance_at(pooled), self._variance_at(reference.mix))
        inside, outside = self._row_variances
        third = pooled * self.profile.inside.third + (1 - pooled) * self.profile.outside.third
        third += pooled * (1 - pooled) * self.gap * (3 * (inside - outside) + (1 - 2 * pooled) * self.gap**2)
        statistic = (
            gaps**2
            / variance
            / (1 / n + 1 / m)
            * tail_discount(gaps * (n - m) / (n + m) * third / variance**2)
        )
        pvalues = np.minimum(chdtrc(1, statistic.max(axis=1)) * (k if k > 2 else 1), 1)
        return np.where(self.is_known, pvalues, 1.0)

    @cached_property
    def _row_variances(self) -> tuple[Floats, Floats]:
        """Inside and outside each class. Outside, it grows when a class that is confused with it does."""
        profile = self.profile
        others = profile.spread * (1 - np.eye(len(profile.spread)))
        now, usual = (
            (mix @ others.T + 1e-12) / (1 - mix + 1e-12)
            for mix in (self.prevalence * 0.99 + 0.01 * self.source, self.source)
        )
        return profile.inside.variance[self.at], profile.outside.variance[self.at] * np.maximum(
            now / usual, 1
        )

    def _variance_at(self, mix: Floats) -> Floats:
        inside, outside = self._row_variances
        return np.asarray(mix * inside + (1 - mix) * outside + mix * (1 - mix) * self.gap**2 + 1e-12)
