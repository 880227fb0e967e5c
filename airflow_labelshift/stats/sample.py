"""A bounded set of weighted rows that stands in for any number of scored rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.stats.arrays import Floats, Indices, blocks
from airflow_labelshift.stats.entities import mix_bits

_BINS = 4096
# Thinning a chunk adds noise, which at twice the final rate is at most half of the final thinning's.
_OVERSAMPLING = 2
# A two-class score lies in the bin arcsinh(LOGIT_STRETCH * logit) * BINS_PER_UNIT. The floor of 1e-30 keeps a
# logit under 70, and 7.1 is arcsinh(8 * 70).
LOGIT_STRETCH, BINS_PER_UNIT = 8, _BINS / 2 / 7.1


@dataclass(frozen=True, eq=False)
class ScoreSample:
    """Rows of scores, each with its predicted class and the number of rows that it stands for."""

    scores: Floats
    predicted: Indices
    weights: Floats

    def __len__(self) -> int:
        return len(self.weights)


def capacity(n_classes: int) -> int:
    """How many rows a summary keeps as they are."""
    return 2 * _BINS if n_classes == 2 else min(max(2_500_000 // n_classes, 25_000), 100_000)


def for_storage(sample: ScoreSample) -> tuple[ScoreSample, type]:
    """Return the sample thinned to the size that is stored, and the float type to store it in."""
    k = sample.scores.shape[1]
    if k == 2:
        return sample, np.float64
    size = min(max(1_000_000 // k, 25_000), 100_000)
    return (sample if len(sample) <= size else thin(sample, size)), np.float32


def join_samples(samples: Sequence[ScoreSample]) -> ScoreSample:
    if len(samples) == 1:
        return samples[0]
    return ScoreSample(
        np.concatenate([sample.scores for sample in samples]),
        np.concatenate([sample.predicted for sample in samples]),
        np.concatenate([sample.weights for sample in samples]),
    )


def compress(sample: ScoreSample, *, after: int | None = None) -> ScoreSample:
    """Reduce to at most `capacity` rows: a fine histogram for two classes, a stratified sample for more.

    For a chunk that comes `after` so many rows of a stream, keep only about twice its part of the final
    sample.
    """
    k = sample.scores.shape[1]
    if after is not None and k > 2:
        size = _OVERSAMPLING * capacity(k) * len(sample) // max(after + len(sample), 1)
        if size > len(sample) / 2:
            return sample
        order = np.argsort(_cells(sample.scores, sample.predicted), kind="stable")
        return _take(sample, *_spaced(sample, order, sample.predicted, size))
    if len(sample) <= capacity(k):
        return sample
    return _histogram(sample) if k == 2 else thin(sample, capacity(k))


def thin(sample: ScoreSample, size: int) -> ScoreSample:
    return _take(sample, *spaced_rows(sample, size))


def spaced_rows(sample: ScoreSample, size: int, groups: Indices | None = None) -> tuple[Indices, Floats]:
    """Choose about `size` rows, evenly spaced by confidence in each group and class, with their weights.

    But for a rare clash of hashes, the choice depends on neither the rows' order nor that of the classes.
    """
    order, strata = _by_confidence(sample), sample.predicted
    if groups is not None:
        order = order[np.argsort(groups[order], kind="stable")]
        strata = groups * sample.scores.shape[1] + strata
    return _spaced(sample, order, strata, size)


def _take(sample: ScoreSample, rows: Indices, weights: Floats) -> ScoreSample:
    return ScoreSample(sample.scores.take(rows, axis=0), sample.predicted[rows], weights)


def _spaced(sample: ScoreSample, order: Indices, strata: Indices, size: int) -> tuple[Indices, Floats]:
    lengths = np.bincount(strata)
    # Rare classes get more than their share, since their estimates rest on few rows.
    roots = np.sqrt(np.bincount(strata, sample.weights))
    quotas = np.maximum(size * roots / roots.sum(), 1).astype(np.intp)
    kept, weights, is_unweighted = [], [], (sample.weights == 1).all()
    for rows, quota in zip(np.split(order, np.cumsum(lengths)[:-1]), quotas, strict=True):
        if len(rows) <= quota:
            kept.append(rows)
            weights.append(sample.weights[rows])
            continue
        if is_unweighted:  # The same rows as below, without gathering every weight.
            step = len(rows) / quota
            hits = np.ceil((np.arange(quota) + 0.5) * step).astype(np.intp) - 1
        else:
            reached = np.cumsum(sample.weights.take(rows))
            step = reached[-1] / quota
            hits = np.searchsorted(reached, (np.arange(quota) + 0.5) * step)
        firsts = np.flatnonzero(np.diff(hits, prepend=-1))
        kept.append(rows[hits[firsts]])
        weights.append(np.diff(firsts, append=quota) * step)
    return np.concatenate(kept), np.concatenate(weights)


def _cells(scores: Floats, predicted: Indices) -> NDArray[np.unsignedinteger]:
    """Return each row's sort key: its predicted class, and in the last ten bits log(1 - confidence)."""
    n, k = scores.shape
    doubt = 1 + 1e-12 - scores.take(np.arange(0, n * k, k) + predicted)
    return np.asarray(predicted << 10 | doubt.view(np.int64) >> 48 & 0x3FF, np.min_scalar_type((k << 10) - 1))


def _by_confidence(sample: ScoreSample) -> Indices:
    """The rows in the order of their cells, and within a cell in that of a hash."""
    scores = np.ascontiguousarray(sample.scores)
    bits, (n, k) = scores.view(np.uint64), scores.shape
    # A column's salt comes from its own values, so it follows the column when the classes are reordered.
    salts = mix_bits(np.einsum("ij->j", bits)) | np.uint64(1)
    top, numbers = np.uint64((k - 1).bit_length() + 10), np.uint64((1 << n.bit_length()) - 1)
    # A key ends in its row's number, since NumPy sorts values three times as fast as it sorts positions.
    keys = np.arange(n, dtype=np.uint64)
    for block in blocks(n, k):
        keys[block] |= bits[block] @ salts >> top & ~numbers
        keys[block] |= _cells(scores[block], sample.predicted[block]).astype(np.uint64) << np.uint64(64) - top
    keys.sort()
    keys &= numbers
    return np.asarray(keys.view(np.int64))


def _histogram(sample: ScoreSample) -> ScoreSample:
    """The mean row in each bin of predicted class and logit. Bins are finest around even odds."""
    (negative, positive), bins = sample.scores.T, sample.predicted * _BINS + _BINS // 2
    for block in blocks(len(bins), 2):
        logits = np.log((positive[block] + 1e-30) / (negative[block] + 1e-30)).astype(np.float32)
        bins[block] += np.rint(np.arcsinh(LOGIT_STRETCH * logits) * np.float32(BINS_PER_UNIT)).astype(np.intp)
    weights = np.bincount(bins, sample.weights)
    used = np.flatnonzero(weights)
    sums = [np.bincount(bins, column * sample.weights)[used] for column in (negative, positive)]
    means = np.column_stack(sums) / weights[used, None]
    # A bin of equal rows keeps their exact value: rounding must not move tied scores across a cut.
    member = np.empty(len(weights), np.intp)
    member[bins] = np.arange(len(bins))
    examples = sample.scores[member[used]]
    tied = np.isclose(means, examples, rtol=1e-9, atol=0)
    return ScoreSample(np.where(tied, examples, means), used // _BINS, weights[used].astype(float))
