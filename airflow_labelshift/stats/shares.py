"""A batch's class shares from the labels of some of its rows, and the choice of rows to label.

Every row's chance of being labelled is known, so nothing is assumed about the model or the shift.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtr, ndtri

from airflow_labelshift.errors import DataError
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.holdout import Holdout

# A sample without a row of a class has not shown that there is none. Jeffreys' prior is priority half a row.
_UNSEEN_ROWS = 0.5
# Every row keeps this much of a uniform sample's chance, which bounds what a broken model can cost.
EVEN_SHARE = 0.8
# A pool this much larger than the sample leaves it nine tenths of the gain of stratifying the whole batch.
_POOL_FACTOR, _LEAST_POOL = 10, 10_000
# The usual power of a planned study.
_POWER = 0.8


@dataclass(frozen=True, eq=False)
class Shares:
    """Each class's share of one batch, with the variance that labelling only some rows gives it.

    `step` is how far one more row, of the weight that is typical of the sampled ones, could move
    a share.
    """

    prevalence: Floats
    variance: Floats
    step: float

    def limits(self, alpha: float) -> tuple[Floats, Floats]:
        """Limits that miss each share with a chance of `alpha` at most. They hold for rare classes too."""
        q = self.prevalence
        if not self.step:
            return q, q
        seen = np.maximum(self.variance - _UNSEEN_ROWS * self.step**2, 0)
        low = 1 - _upper_limit(1 - q, seen, self.step, alpha)
        return np.minimum(low, q), np.maximum(_upper_limit(q, seen, self.step, alpha), q)


def estimate_shares(
    labels: Indices, scores: Floats, weights: Floats, *, batch_mean: Floats | None, batch_rows: int | None
) -> Shares:
    """The weighted share of each label, corrected by how far the rows' scores lie from the batch's.

    `weights` are one over each row's chance of being labelled, on any scale. `batch_mean` and `batch_rows`
    are the mean score and the size of the whole batch, or None if unknown.
    """
    n, k = scores.shape
    if not n:
        raise DataError("There are no labelled rows, and a share needs one at least. Label some rows.")
    if batch_rows is not None and n >= batch_rows:
        return Shares(np.bincount(labels, minlength=k) / n, np.zeros(k), 0.0)
    parts = weights / weights.sum()
    noise = sampling_noise(parts, batch_rows)
    shares = np.bincount(labels, weights, minlength=k) / weights.sum()
    residuals = (labels[:, None] == np.arange(k)) - shares
    fitted = np.ones(k)
    if batch_mean is not None:
        mean = parts @ scores
        slopes = _slopes(residuals, scores - mean, noise)
        residuals -= slopes * (scores - mean)
        shares = np.maximum(shares + slopes * (batch_mean - mean), 0)
        fitted += slopes > 0
    step = float(np.sqrt(noise @ noise / noise.sum())) if noise.any() else 0.0
    variance = noise @ residuals**2 * n / np.maximum(n - fitted, 1) + _UNSEEN_ROWS * step**2
    return Shares(shares / shares.sum(), variance, step)


def sampling_noise(parts: Floats, batch_rows: int | None) -> Floats:
    """Return what each row's squared residual adds to the variance of a mean (Horvitz and Thompson).

    `parts` are the rows' shares of the batch. A row that was sure to be labelled adds nothing.
    """
    return parts**2 if batch_rows is None else parts * np.maximum(parts - 1 / max(batch_rows, 1), 0)


def _expected_shares(
    labels: Indices, scores: Floats, parts: Floats, chances: Floats, *, batch_rows: int
) -> Shares:
    """What `estimate_shares` would give on average, before any label is bought.

    Each of these labelled rows stands for the share `parts` of the batch, drawn with its one of `chances`.
    """
    shares = np.bincount(labels, parts, minlength=scores.shape[1]).astype(np.float64)
    residuals, centred = (labels[:, None] == np.arange(len(shares))) - shares, scores - parts @ scores
    noise = parts * (1 / chances - 1) / batch_rows
    residuals -= _slopes(residuals, centred, noise) * centred
    step = float(np.sqrt(noise @ (1 / chances) / batch_rows))
    return Shares(shares, noise @ residuals**2 + _UNSEEN_ROWS * step**2, step)


def _slopes(labels: Floats, scores: Floats, noise: Floats) -> Floats:
    """The weight of each class's score that leaves the least variance: 0 for a model that has broken.

    This is the power tuning of PPI++ (Angelopoulos, Duchi and Zrnic, 2023). Both arrays are centred.
    """
    spread = noise @ scores**2
    # Scores that are all equal differ from their mean by rounding alone.
    varies = spread > 1e-24 * noise.sum()
    return np.asarray(np.clip(noise @ (labels * scores) / np.where(varies, spread, np.inf), 0, 1))


def _upper_limit(share: Floats, variance: Floats, step: float, alpha: float) -> Floats:
    """A quantile of the beta with the moments that one more row of the class would give.

    With equal weights this is Clopper and Pearson's limit.
    """
    mean = np.minimum((share + step) / (1 + step), 1 - 1e-12)
    spread = (variance + step * (mean - share) ** 2 + (step * (1 - mean)) ** 2) / (1 + step) ** 2
    size = mean * (1 - mean) / np.maximum(spread, 1e-300)
    return np.where(share < 1, betaincinv(mean * size, (1 - mean) * size, 1 - alpha / 2), 1.0)


@dataclass(frozen=True, eq=False)
class Pool:
    """A priority sample (Duffield, Lund and Thorup, 2007): the rows with the least keys, in one pass.

    `threshold` is the least key that was left out. A row's chance of being here is its priority times that.
    """

    scores: Floats
    priority: Floats
    keys: Floats
    threshold: float = np.inf

    @classmethod
    def empty(cls, n_classes: int) -> "Pool":
        return cls(np.empty((0, n_classes)), np.empty(0), np.empty(0))


def _relative_chances(scores: Floats, batch_mean: Floats) -> Floats:
    """Return each row's relative chance, 1 on average: higher where its label is far from the batch's mix.

    Uncertainty sampling would miss the rows that the model is sure of, which hold most of a rare class.

    With scores s and their mean x, it is `0.8 + 0.2 (1 - 2 s.x + x.x) / (1 - x.x)`.
    """
    square = batch_mean @ batch_mean
    if square > 1 - 1e-9:  # All rows are surely of one class.
        return np.ones(len(scores))
    # The expected squared distance of a one-hot label from the mean, over its average.
    surprise = np.maximum(1 - 2 * scores @ batch_mean + square, 0) / (1 - square)
    return np.asarray(EVEN_SHARE + (1 - EVEN_SHARE) * surprise)


def add_to_pool(
    pool: Pool, scores: Floats, batch_mean: Floats, *, rows: int, rng: np.random.Generator
) -> tuple[Pool, Indices]:
    """Add a chunk. Return the new pool, and its rows' positions in the old pool followed by the chunk."""
    size, priority = max(_POOL_FACTOR * rows, _LEAST_POOL), _relative_chances(scores, batch_mean)
    keys = np.concatenate([pool.keys, rng.random(len(priority)) / priority])
    kept, threshold = np.arange(len(keys)), pool.threshold
    if len(keys) > size:
        order = np.argpartition(keys, size)
        kept, threshold = np.sort(order[:size]), min(threshold, float(keys[order[size]]))
    scores, priority = np.concatenate([pool.scores, scores]), np.concatenate([pool.priority, priority])
    return Pool(scores[kept], priority[kept], keys[kept], threshold), kept


def draw_from_pool(pool: Pool, *, rows: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """Positions in the pool, spread evenly over the scores, and each one's chance out of the whole batch.

    They come in random order, so that a file that is filled in only from the top is still a fair sample.
    """
    pooled = np.minimum(pool.priority * pool.threshold, 1)
    chances = _capped(pool.priority / pooled, np.ones(len(pooled)), rows)
    order = np.lexsort((pool.scores.max(axis=1), pool.scores.argmax(axis=1)))
    is_sure = chances[order] >= 1
    sure, rest = order[is_sure], order[~is_sure]
    drawn = rest[_spread(chances[rest], min(rows, len(order)) - len(sure), rng)]
    chosen = rng.permutation(np.concatenate([sure, drawn]))
    return chosen, (pooled * chances)[chosen]


@dataclass(frozen=True, eq=False)
class Forecast:
    """The intervals that labels would give, for a batch with the shares `mix` under label shift."""

    holdout: Holdout
    mix: Floats
    batch_rows: int
    trusts_scores: bool

    def shares(self, rows: int) -> Shares:
        k = len(self.mix)
        if rows >= self.batch_rows:
            return Shares(self.mix, np.zeros(k), 0.0)
        if not self.trusts_scores:
            # The worst case: the scores say nothing, and the rows that matter have the least chance.
            chances = np.full(k, EVEN_SHARE * rows / self.batch_rows)
            return _expected_shares(
                np.arange(k), np.zeros((k, k)), self.mix, chances, batch_rows=self.batch_rows
            )
        scores, parts = self.holdout.predictions.scores_or_one_hot(), self.holdout.row_weights(self.mix)
        chances = _capped(_relative_chances(scores, parts @ scores), parts * self.batch_rows, rows)
        return _expected_shares(self.holdout.labels, scores, parts, chances, batch_rows=self.batch_rows)

    def labels_to_tell(self, other: Floats, *, alpha: float) -> tuple[int, int]:
        """Return the class whose interval would first exclude the mix `other`, and the labels needed."""
        # The interval must clear `other` even when the sample leans towards it.
        strict = 2 * float(ndtr(ndtri(alpha / 2) - ndtri(_POWER)))

        def clearance(rows: int) -> Floats:
            low, high = self.shares(rows).limits(strict)
            return np.maximum(low - other, other - high)

        needed = 1 + bisect_left(range(1, self.batch_rows), True, key=lambda rows: clearance(rows).max() > 0)
        return int(clearance(needed).argmax()), needed


def _capped(priority: Floats, counts: Floats, rows: int) -> Floats:
    """Chances in proportion to `priority`, but 1 at most, that draw `rows` from `counts` rows of each."""
    is_sure = np.full(len(priority), rows >= counts.sum())
    while not is_sure.all():
        chances = priority * (rows - counts[is_sure].sum()) / (counts @ (priority * ~is_sure))
        if not (over := (chances > 1 - 1e-9) & ~is_sure).any():
            return np.where(is_sure, 1.0, chances)
        is_sure |= over
    return np.ones(len(priority))


def _spread(chances: Floats, rows: int, rng: np.random.Generator) -> Indices:
    """One row from each unit of the running sum of `chances` (Deville's systematic sampling).

    With one random start for all units, as in plain systematic sampling, an unlucky order could do harm.
    """
    ends = np.cumsum(chances).tolist()
    chosen: list[int] = []
    for unit, (first, second) in enumerate(rng.random((rows, 2)).tolist()):
        # The row that straddles the unit's start is owed the rest of its chance, unless it is drawn already.
        edge = bisect_right(ends, unit)
        before, after = unit - (ends[edge - 1] if edge else 0.0), ends[edge] - unit
        if chosen[-1:] != [edge] and first * (1 - before) < after:
            chosen.append(edge)
        else:
            chosen.append(min(bisect_right(ends, ends[edge] + second * (1 - after)), len(ends) - 1))
    return np.array(chosen, dtype=np.intp)
