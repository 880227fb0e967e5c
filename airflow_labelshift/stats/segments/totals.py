"""A batch by segment: exact sums, and a bounded random sample of each one's rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from airflow_labelshift.stats.arrays import Floats, group_sums
from airflow_labelshift.stats.predictions import Predictions, concatenate
from airflow_labelshift.stats.segments.rows import Segments, join_segments

# The sample shows whether a class mix fits a segment, and for that the holdout's rows are the limit.
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_SAMPLE = 100_000, 1_000_000, 10_000


@dataclass(frozen=True, eq=False)
class SegmentTotals:
    """`counts` and `sums` are of predicted classes and of scores, a row for each of the sample's names.

    Each row drew a uniform `turn`, and `sample` has those whose turn came early in their segment.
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
        counts, segments = (
            arrays["segment_counts"],
            Segments(tuple(names), arrays["segment_codes"].astype(np.intp)),
        )
        sample = Predictions(
            arrays["segment_predicted"].astype(np.intp),
            arrays.get("segment_scores"),
            counts.shape[1],
            segments,
        )
        return cls(counts, arrays.get("segment_sums"), sample, arrays["segment_turns"])


def total_by_segment(predictions: Predictions) -> SegmentTotals:
    segments, scores, k = predictions.segments, predictions.scores, predictions.n_classes
    assert segments is not None
    size = len(segments.names)
    counts = np.bincount(segments.codes * k + predictions.predicted, minlength=size * k).reshape(size, k)
    sums = None if scores is None else group_sums(scores, segments.codes, size)
    # Seeded by the rows themselves, so that a rerun draws the same ones and another chunk does not.
    turns = np.random.default_rng(counts.ravel()[:64]).random(len(predictions))
    return _thinned(counts.astype(np.float64), sums, predictions, turns)


def _thinned(counts: Floats, sums: Floats | None, sample: Predictions, turns: Floats) -> SegmentTotals:
    """Small segments stay whole, and the others share the rest of the room equally."""
    assert sample.segments is not None
    rows, room = counts.sum(axis=1), np.clip(_SAMPLE_CELLS // sample.n_classes, _LEAST_SAMPLE, _SAMPLE_ROWS)
    ordered = np.sort(rows)
    level = ((room - np.cumsum(ordered) + ordered) / np.arange(len(rows), 0, -1)).max(initial=0)
    kept = np.flatnonzero(turns < (level / np.maximum(rows, 1))[sample.segments.codes])
    return SegmentTotals(counts, sums, sample.take(kept), turns[kept])
