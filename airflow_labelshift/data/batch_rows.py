"""The rows of one batch with their labels so far, and a sample of them that fits in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from airflow_labelshift.stats.arrays import Floats, Indices, Mask
from airflow_labelshift.stats.labelled import PENDING

_ARRAYS = ("labels", "chances", "known_at", "repeats", "draws")


@dataclass(frozen=True, eq=False)
class LabelledFrame:
    """Rows of one batch: `count` were labelled, and each of these stands for `weights` rows."""

    features: pd.DataFrame
    labels: Indices
    weights: Floats
    count: int


@dataclass(frozen=True, eq=False)
class BatchRows:
    """Rows of one batch, some of whose `labels` may be `PENDING`.

    The source has `rows` of them, of which `count` are labelled, and each of these stands for `repeats`
    of those. `known_at` is in seconds since 1970, or NaN. `draws` decide which rows a sample keeps.
    """

    features: pd.DataFrame
    labels: Indices
    chances: Floats
    known_at: Floats
    repeats: Floats
    draws: Floats
    count: int
    rows: int

    @property
    def weights(self) -> Floats:
        """How many of the batch's rows each stands for. One that cannot be labelled stands for itself."""
        return self.repeats / np.where(self.chances > 0, self.chances, 1)

    def take(self, kept: Mask) -> "BatchRows":
        at = np.flatnonzero(kept)
        return replace(
            self, features=self.features.iloc[at], **{name: getattr(self, name)[at] for name in _ARRAYS}
        )

    def sampled(self, n_classes: int, limit: int | None) -> "BatchRows":
        """Return about `limit` rows, in which each class keeps its weight.

        Rare classes are kept whole for longest. Pending rows, and those that cannot be labelled, count as
        two more classes.
        """
        if not limit or len(self.labels) <= limit:
            return self
        strata = np.where(self.labels == PENDING, n_classes + (self.chances == 0), self.labels)
        totals = np.bincount(strata, weights := self.weights)
        quotas = np.maximum(limit * np.sqrt(totals) / np.sqrt(totals).sum(), 30)
        # A row's chance follows its weight, so that rows which were thinned before are not thinned twice.
        chances = weights * (quotas / np.maximum(totals, 1))[strata]
        drawn = (chances >= 1) | (self.draws * self.repeats < chances)
        rows, strata = self.take(drawn), strata[drawn]
        rows = replace(rows, repeats=rows.repeats / np.minimum(chances[drawn], 1))
        return replace(
            rows, repeats=rows.repeats * totals[strata] / np.bincount(strata, rows.weights)[strata]
        )

    def labelled(self, default: int | None = None) -> LabelledFrame:
        """Return the rows that have a label, given that silence has come to mean the class `default`."""
        labels = self.labels if default is None else np.where(self.labels == PENDING, default, self.labels)
        rows = replace(self, labels=labels).take((labels != PENDING) & (self.chances > 0))
        return LabelledFrame(rows.features, rows.labels, rows.weights, round(rows.repeats.sum()))

    def without_copies(self) -> "BatchRows":
        """Keep one row of those with the same draw, which are those with the same id."""
        kept = self.take(~pd.Index(self.draws).duplicated())
        if len(kept.labels) == len(self.labels):
            return self
        rows, count = kept.repeats.sum(), kept.repeats[kept.labels != PENDING].sum()
        return replace(kept, rows=round(rows), count=round(count))


def join_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """pandas turns categories that differ into plain objects, which a booster would refuse."""
    joined = pd.concat(frames, ignore_index=True)
    lost = [
        name for name, kind in frames[0].dtypes.items() if kind == "category" and joined[name].dtype != kind
    ]
    return joined.astype(dict.fromkeys(lost, "category"))


class Reservoir:
    """At most about `limit` rows, thinned as they come."""

    def __init__(self, n_classes: int, limit: int | None) -> None:
        self._n_classes, self._limit = n_classes, limit
        self._parts: list[BatchRows] = []

    def add(self, rows: BatchRows) -> None:
        self._parts.append(rows)
        if self._limit and sum(len(part.labels) for part in self._parts) > 2 * self._limit:
            self._parts = [self.rows()]

    def rows(self) -> BatchRows:
        parts = self._parts
        rows = BatchRows(
            join_frames([part.features for part in parts]),
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS},
            count=sum(part.count for part in parts),
            rows=sum(part.rows for part in parts),
        )
        return rows.sampled(self._n_classes, self._limit)
