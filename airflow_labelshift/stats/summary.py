"""A batch reduced to a bounded summary that merges with others, in any process."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import (
    Floats,
    Indices,
    central_sums,
    column_sums,
    group_sums,
    pack,
    unpack,
)
from airflow_labelshift.stats.columns import ColumnCounts
from airflow_labelshift.stats.costs import size_counts
from airflow_labelshift.stats.entities import bucket_sums, design_effects, entity_buckets
from airflow_labelshift.stats.predictions import Predictions, concatenate, count_decimals
from airflow_labelshift.stats.sample import ScoreSample, capacity, compress, for_storage, join_samples
from airflow_labelshift.stats.segments.rows import Segments, join_segments, segment_name

_FORMAT = 1
_SCORE_MOMENTS = ("score_sums", "covariance", "third")
# The sample shows whether a class mix fits a segment, and for that the holdout's rows are the limit.
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_SAMPLE = 100_000, 1_000_000, 10_000


@dataclass(frozen=True, eq=False)
class Moments:
    """What is stored of a batch: enough to test a later batch against it.

    `counts` are the rows predicted as each class, fractional for a reweighted holdout. Without
    probabilities, `score_sums` is None and `mean` and `covariance` are those of one-hot predictions.
    The variance of `mean` is `covariance / effective_rows`. `third` is each score's third central moment.
    """

    rows: int
    counts: Floats
    score_sums: Floats | None
    covariance: Floats
    third: Floats
    design_effect: float = 1.0

    @classmethod
    def of_counts(cls, rows: int, counts: Floats, design_effect: float = 1.0) -> "Moments":
        shares = counts / max(rows, 1)
        covariance = np.diag(shares) - np.outer(shares, shares)
        third = shares * (1 - shares) * (1 - 2 * shares)
        return cls(rows, counts, None, covariance, third, design_effect)

    @property
    def n_classes(self) -> int:
        return len(self.counts)

    @property
    def has_scores(self) -> bool:
        return self.score_sums is not None

    @property
    def mean(self) -> Floats:
        return (self.counts if self.score_sums is None else self.score_sums) / max(self.rows, 1)

    @property
    def effective_rows(self) -> float:
        """The effective sample size: the rows over their design effect."""
        return self.rows / self.design_effect

    def hard(self) -> "Moments":
        """The moments of the predicted classes alone."""
        return Moments.of_counts(self.rows, self.counts, self.design_effect)

    def reordered(self, order: list[int]) -> "Moments":
        sums = None if self.score_sums is None else self.score_sums[order]
        covariance = self.covariance[np.ix_(order, order)]
        return Moments(self.rows, self.counts[order], sums, covariance, self.third[order], self.design_effect)


@dataclass(frozen=True, eq=False)
class BatchSummary:
    """A batch's exact moments, and a bounded stand-in for its rows.

    `sample` has weighted rows whose weights sum to `rows`, or is None without probabilities. `decimals` are
    those to which the probabilities were rounded, if they were. `costs` are the `size_counts` of each cost
    column.
    """

    _totals: Moments
    sample: ScoreSample | None
    _entity_sums: Floats | None
    decimals: int | None = None
    columns: ColumnCounts | None = None
    segments: "SegmentTotals | None" = None
    costs: dict[str, dict[int, float]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self._totals.rows

    @cached_property
    def moments(self) -> Moments:
        return replace(self._totals, design_effect=self._effects[0])

    @property
    def class_effects(self) -> Floats:
        """The design effect that applies to each class's share."""
        return np.maximum(*self._effects)

    @property
    def is_sampled(self) -> bool:
        """Whether `sample` has sampling noise of its own: a histogram, or all of the rows, has none."""
        return self.sample is not None and self._totals.n_classes > 2 and len(self.sample) < self.rows

    @cached_property
    def _effects(self) -> tuple[float, Floats]:
        if self._entity_sums is None:
            return 1.0, np.ones(self._totals.n_classes)
        return design_effects(self._entity_sums, self._totals.covariance)

    def pooled(self, groups: Indices) -> "BatchSummary":
        """Return the summary with the classes that share a number in `groups` merged."""
        joins, totals, sample = np.eye(groups.max() + 1)[groups], self._totals, self.sample
        sums = self._entity_sums
        sums = None if sums is None else np.column_stack([sums[:, :-1] @ joins, sums[:, -1]])
        if sample is None or totals.score_sums is None:
            return BatchSummary(Moments.of_counts(self.rows, totals.counts @ joins), None, sums)
        sample = ScoreSample(sample.scores @ joins, groups[sample.predicted], sample.weights)
        # Third moments do not add up, so a pool's comes from the sample.
        third = central_sums(sample.scores, totals.mean @ joins, sample.weights)[1] / self.rows
        third = np.where(joins.sum(axis=0) == 1, totals.third @ joins, third)
        covariance = joins.T @ totals.covariance @ joins
        moments = Moments(self.rows, totals.counts @ joins, totals.score_sums @ joins, covariance, third)
        return BatchSummary(moments, sample, sums)

    def rounded(self, decimals: int | None) -> "BatchSummary":
        """Return the summary with its probabilities rounded to `decimals`, to match a logged holdout."""
        sample = self.sample
        if decimals is None or sample is None or not self.rows or (self.decimals or np.inf) <= decimals:
            return self
        sample = replace(sample, scores=sample.scores.round(decimals))
        rows = Predictions(sample.predicted, sample.scores, self._totals.n_classes)
        moments = replace(weighted_moments(rows, sample.weights, rows=self.rows), counts=self._totals.counts)
        segments = self.segments and self.segments.rounded(decimals)
        return replace(self, _totals=moments, sample=sample, decimals=decimals, segments=segments)

    def to_bytes(self) -> bytes:
        totals, sample = self._totals, self.sample
        arrays: dict[str, Any] = {"counts": totals.counts, "entity_sums": self._entity_sums}
        if sample is not None:
            sample, precision = for_storage(sample)
            arrays |= {name: getattr(totals, name) for name in _SCORE_MOMENTS}
            arrays |= {"scores": sample.scores.astype(precision), "weights": sample.weights.astype(precision)}
            arrays["predicted"] = sample.predicted.astype(np.uint16)
        arrays |= self.columns.to_arrays() if self.columns else {}
        header: dict[str, Any] = {"rows": self.rows, "decimals": self.decimals, "costs": self.costs}
        if self.segments:
            header["segments"] = self.segments.segments.names
            arrays |= self.segments.to_arrays()
        return pack(header, arrays, version=_FORMAT)

    @classmethod
    def from_bytes(cls, data: bytes) -> "BatchSummary":
        header, arrays = unpack(data, version=_FORMAT, what="batch summary")
        rows, sample = header["rows"], None
        if "scores" in arrays:
            weights = arrays["weights"].astype(np.float64)
            weights *= rows / max(weights.sum(), 1)  # Undoes the rounding of their total.
            sample = ScoreSample(
                arrays["scores"].astype(np.float64), arrays["predicted"].astype(np.intp), weights
            )
            moments = Moments(rows, arrays["counts"], *(arrays[name] for name in _SCORE_MOMENTS))
        else:
            moments = Moments.of_counts(rows, arrays["counts"])
        columns = ColumnCounts.from_arrays(arrays)
        segments = SegmentTotals.from_arrays(header["segments"], arrays) if "segments" in header else None
        costs = {name: {int(at): own[at] for at in own} for name, own in header.get("costs", {}).items()}
        return cls(
            moments, sample, arrays.get("entity_sums"), header.get("decimals"), columns, segments, costs
        )


def summarize(
    predictions: Predictions,
    *,
    entity: Any = None,
    columns: ColumnCounts | None = None,
    after: int | None = None,
) -> BatchSummary:
    """Summarise a batch or a chunk of one. `entity` holds an id per row, where rows are not independent.

    A chunk that says how many rows it comes `after` is cheaper, but bounded only once it has been merged.
    """
    rows, scores = len(predictions), predictions.scores
    sums = None if entity is None else bucket_sums(predictions, entity_buckets(entity, rows))
    sample = decimals = None
    if scores is not None:
        sample = compress(ScoreSample(scores, predictions.predicted, np.ones(rows)), after=after)
        decimals = count_decimals(scores)
    segments = _total_by_segment(predictions) if predictions.segments and rows else None
    costs = {name: size_counts(values) for name, values in predictions.columns.items()}
    return BatchSummary(measure_moments(predictions), sample, sums, decimals, columns, segments, costs)


def measure_moments(predictions: Predictions, weights: Floats | None = None) -> Moments:
    """The moments of independent rows. Weights, if any, average one."""
    rows, scores = len(predictions), predictions.scores
    counts = np.bincount(predictions.predicted, weights, predictions.n_classes).astype(np.float64)
    if scores is None:
        return Moments.of_counts(rows, counts)
    sums = column_sums(scores) if weights is None else weights @ scores
    size = max(rows, 1)
    second, third = (total / size for total in central_sums(scores, sums / size, weights))
    return Moments(rows, counts, sums, second, third)


def weighted_moments(predictions: Predictions, weights: Floats, *, rows: int) -> Moments:
    """Return the moments of a batch of `rows` rows that is distributed as the weighted predictions are."""
    found, scale = measure_moments(predictions, weights / weights.mean()), rows / len(predictions)
    sums = None if found.score_sums is None else found.score_sums * scale
    return replace(found, rows=rows, counts=found.counts * scale, score_sums=sums)


def merge_summaries(summaries: Iterable[BatchSummary]) -> BatchSummary:
    """The summary of all the rows, holding only a few of the parts in memory at a time."""
    merged: BatchSummary | None = None
    waiting: list[ScoreSample] = []
    for part in summaries:
        merged = part if merged is None or not merged.rows else _add(merged, part)
        if part.rows and part.sample is not None:
            waiting.append(part.sample)
        if len(waiting) > 1 and sum(map(len, waiting)) > _merge_buffer(merged._totals.n_classes):
            waiting = [compress(join_samples(waiting))]
    if merged is None:
        raise DataError("There are no summaries to merge. Check that the batch has a file or a shard.")
    return replace(merged, sample=compress(join_samples(waiting))) if waiting else merged


def _merge_buffer(n_classes: int) -> int:
    """Return how many sampled rows to gather before thinning them, since each thinning adds noise."""
    return max(capacity(n_classes), 200_000 if n_classes == 2 else 12_000_000 // max(n_classes, 10))


def _add(left: BatchSummary, right: BatchSummary) -> BatchSummary:
    """The sum of the exact parts; the caller joins the samples."""
    if not right.rows:
        return left
    a, b = left._totals, right._totals
    kinds = {(s._totals.n_classes, s._totals.has_scores, s._entity_sums is None) for s in (left, right)}
    if len(kinds) > 1:
        raise DataError(
            "The parts of the batch differ in their classes, probabilities or entity ids. "
            "Score every part with the same model and settings."
        )
    rows, counts = a.rows + b.rows, a.counts + b.counts
    if a.score_sums is None or b.score_sums is None:
        totals = Moments.of_counts(rows, counts)
    else:
        sums, share = a.score_sums + b.score_sums, a.rows / rows
        totals = Moments(rows, counts, sums, pool_covariance(a, b, share), pool_third(a, b, share))
    ours, theirs = left._entity_sums, right._entity_sums
    entities = None if ours is None or theirs is None else ours + theirs
    decimals = left.decimals and right.decimals and max(left.decimals, right.decimals)
    columns = left.columns and right.columns and left.columns + right.columns
    segments = left.segments and right.segments and left.segments + right.segments
    costs = {
        name: {at: own.get(at, 0) + right.costs[name].get(at, 0) for at in own | right.costs[name]}
        for name, own in left.costs.items()
    }
    return BatchSummary(totals, None, entities, decimals, columns, segments, costs)


def pool_covariance(a: Moments, b: Moments, share: float) -> Floats:
    """The covariance of a mixture in which `a` has the given share."""
    gap = a.mean - b.mean
    return share * a.covariance + (1 - share) * b.covariance + share * (1 - share) * np.outer(gap, gap)


def pool_third(a: Moments, b: Moments, share: float) -> Floats:
    """The third central moments of that mixture."""
    gap, spreads = a.mean - b.mean, np.diag(a.covariance) - np.diag(b.covariance)
    between = share * (1 - share) * gap * (3 * spreads + (1 - 2 * share) * gap**2)
    return np.asarray(share * a.third + (1 - share) * b.third + between)


@dataclass(frozen=True, eq=False)
class SegmentTotals:
    """A batch by segment: exact `counts` of predicted classes, `sums` of scores, and a bounded sample.

    `turns` has a uniform random number for each sampled row. Each segment keeps the rows with the least.
    """

    counts: Floats
    sums: Floats | None
    sample: Predictions
    turns: Floats

    @property
    def segments(self) -> Segments:
        assert self.sample.segments is not None
        return self.sample.segments

    @property
    def rows(self) -> Floats:
        return np.asarray(self.counts.sum(axis=1))

    def __add__(self, other: "SegmentTotals") -> "SegmentTotals":
        names = join_segments(
            [replace(each.segments, codes=np.arange(len(each.counts))) for each in (self, other)]
        )

        def added(first: Floats, second: Floats) -> Floats:
            return group_sums(np.vstack([first, second]), names.codes, len(names.names))

        sums = None if self.sums is None or other.sums is None else added(self.sums, other.sums)
        sample, turns = concatenate([self.sample, other.sample]), np.concatenate([self.turns, other.turns])
        return _thinned(added(self.counts, other.counts), sums, sample, turns)

    def rounded(self, decimals: int) -> "SegmentTotals":
        scores, codes = self.sample.scores, self.segments.codes
        assert scores is not None
        assert self.sums is not None
        scale = self.rows / np.maximum(np.bincount(codes, minlength=len(self.counts)), 1)
        moves = group_sums(scores.round(decimals) - scores, codes, len(scale)) * scale[:, None]
        return replace(
            self, sums=self.sums + moves, sample=replace(self.sample, scores=scores.round(decimals))
        )

    def to_arrays(self) -> dict[str, Any]:
        return {
            "segment_counts": self.counts,
            "segment_sums": self.sums,
            "segment_scores": self.sample.scores,
            "segment_predicted": self.sample.predicted.astype(np.uint16),
            "segment_codes": self.segments.codes.astype(np.uint16),
            "segment_turns": self.turns,
        }

    @classmethod
    def from_arrays(cls, names: list[Any], arrays: dict[str, Any]) -> "SegmentTotals":
        counts, predicted = arrays["segment_counts"], arrays["segment_predicted"].astype(np.intp)
        segments = Segments(tuple(map(segment_name, names)), arrays["segment_codes"].astype(np.intp))
        sample = Predictions(predicted, arrays.get("segment_scores"), counts.shape[1], segments)
        return cls(counts, arrays.get("segment_sums"), sample, arrays["segment_turns"])


def _total_by_segment(predictions: Predictions) -> SegmentTotals:
    segments, scores, k = predictions.segments, predictions.scores, predictions.n_classes
    assert segments is not None
    size = len(segments.names)
    counts = np.bincount(segments.codes * k + predictions.predicted, minlength=size * k).reshape(size, k)
    sums = None if scores is None else group_sums(scores, segments.codes, size)
    # Seeded by the rows themselves, so that a rerun draws the same ones and another chunk does not.
    turns = np.random.default_rng(counts.ravel()[:64]).random(len(predictions))
    return _thinned(counts.astype(np.float64), sums, predictions, turns)


def _thinned(counts: Floats, sums: Floats | None, sample: Predictions, turns: Floats) -> SegmentTotals:
    """Bound the sample. Small segments keep all their rows, and the others get equal parts of the rest."""
    assert sample.segments is not None
    rows, room = counts.sum(axis=1), np.clip(_SAMPLE_CELLS // sample.n_classes, _LEAST_SAMPLE, _SAMPLE_ROWS)
    ordered = np.sort(rows)
    level = ((room - np.cumsum(ordered) + ordered) / np.arange(len(rows), 0, -1)).max(initial=0)
    kept = np.flatnonzero(turns < (level / np.maximum(rows, 1))[sample.segments.codes])
    return SegmentTotals(counts, sums, sample.take(kept), turns[kept])
