"""Design effects: how much the variance grows when one entity, such as a customer, supplies many rows."""

import zlib
from typing import Any

import numpy as np

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices, group_sums, whitener
from airflow_labelshift.stats.classes import as_column, factorise
from airflow_labelshift.stats.predictions import Predictions

# Entities that share a bucket count as one, which leaves the variance unbiased and the state bounded.
_BUCKET_BITS = 12
BUCKETS = 1 << _BUCKET_BITS
_WHAT = "The entity ids"


def mix_bits(values: np.ndarray[Any, np.dtype[np.uint64]]) -> np.ndarray[Any, np.dtype[np.uint64]]:
    """A hash of 64-bit integers (SplitMix64's finaliser) that is the same in every process."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def entity_buckets(entity: Any, rows: int) -> Indices:
    """Hash each row's id to a bucket. 7, 7.0 and "7" share one, since files may type a column differently."""
    column = as_column(entity, what=_WHAT)
    if len(column) != rows:
        raise DataError(f"There are {len(column):,} entity ids for {rows:,} rows. Give one for each row.")
    if column.dtype.kind in "biu":
        keys = column.astype(np.uint64)
    else:
        values, inverse = factorise(column, what=_WHAT)
        keys = np.fromiter(map(_key, values), np.uint64, len(values))[inverse]
    return (mix_bits(keys) >> np.uint64(64 - _BUCKET_BITS)).astype(np.intp)


def bucket_sums(predictions: Predictions, buckets: Indices, weights: Floats | None = None) -> Floats:
    """Per bucket, the sums of the scores (one-hot, for labels), and in the last column the rows."""
    sums = predictions.sums_by(buckets, BUCKETS, weights)
    return np.column_stack([sums, np.bincount(buckets, weights, minlength=BUCKETS)])


def design_effects(sums: Floats, covariance: Floats) -> tuple[float, Floats]:
    """The cluster-robust variance of the mean score over the plain one: overall, and by class.

    Where directions differ, the overall figure is the mean of their ratios weighted by themselves.
    That is the scale of Rao and Scott's second-order correction, and keeps a chi-square test safe.
    """
    sums = sums[sums[:, -1] > 0]
    sizes, total = sums[:, -1:], sums[:, -1].sum()
    if len(sums) < 2:
        return max(float(total), 1.0), np.full(len(covariance), max(total, 1.0))
    # Leave-one-out residuals: a dominant entity pulls the mean towards itself and would hide its own effect.
    residuals = (sums[:, :-1] - sizes * sums[:, :-1].sum(axis=0) / total) / (1 - sizes / total)
    white = residuals @ whitener(covariance)
    ratios = white.T @ white / total
    overall = (ratios**2).sum() / np.trace(ratios) if np.trace(ratios) > 0 else 1.0
    by_class = (residuals**2).sum(axis=0) / total / np.maximum(np.diag(covariance), 1e-20)
    return float(np.clip(overall, 1, total)), np.clip(by_class, 1, total)


def within_class_effects(predictions: Predictions, labels: Indices, buckets: Indices) -> Floats:
    """The design effect of each class's mean score on a holdout."""
    k = predictions.n_classes
    shared, total = np.zeros((BUCKETS, k)), 0.0
    effects = np.ones(k)
    for label in range(k):
        rows = np.flatnonzero(labels == label)
        values = predictions.take(rows).scores_or_one_hot()
        used, groups, sizes = np.unique(buckets[rows], return_inverse=True, return_counts=True)
        residuals = values - values.mean(axis=0)
        independent = (residuals**2).sum()
        if len(used) == 1 or independent < 1e-20:
            # No spread to learn from, so take an entity's rows for copies.
            effects[label] = (sizes**2).sum() / len(rows)
            continue
        sums = group_sums(residuals, groups, len(used)) / (1 - sizes / len(rows))[:, None]
        effects[label] = (sums**2).sum() / independent
        shared[used] += sums
        total += independent
    # An entity with rows in several classes also ties their means together.
    across = (shared**2).sum() / total if total else 1.0
    return np.clip(np.maximum(effects, across), 1, np.bincount(labels, minlength=k))


def _key(value: Any) -> int:
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if len(text) <= 20 and text.removeprefix("-").isdecimal():
        return int(text) % (1 << 64)
    return zlib.crc32(text.encode(errors="backslashreplace"))
