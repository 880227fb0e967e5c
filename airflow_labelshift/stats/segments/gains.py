"""What a candidate saves in each segment, and which segments it clearly harms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.gain import Gain
from airflow_labelshift.stats.segments.mixes import SegmentResult
from airflow_labelshift.stats.segments.rows import Segments

# The chance of finding harm in any segment where there is none.
_ALPHA = 0.05
# With enough rows any refit harms some segment. Under this share of its loss, that is no harm.
_LEAST_HARM = 0.005
# A few rows that agree are not sure, so each mean's variance starts from this many at the pooled one.
_POOLED_ROWS = 5
_INTERVAL_ERRORS = 2 * 1.96


@dataclass(frozen=True, eq=False)
class SegmentGains:
    """The loss saved in each of `names`, the variance of that figure, and the serving model's loss."""

    names: Sequence[Label]
    value: Floats
    variance: Floats
    serving_loss: Floats

    def with_rest(self, rest: Gain, shares: Floats) -> Gain:
        """`shares` are those of the other rows, and then of each segment."""
        value, variance, loss = (
            np.append(*pair)
            for pair in (
                (rest.value, self.value),
                (rest.standard_error**2, self.variance),
                (rest.serving_loss, self.serving_loss),
            )
        )
        return Gain(float(shares @ value), float(np.sqrt(shares**2 @ variance)), float(shares @ loss))

    def harms(self) -> dict[Label, float]:
        """The segments whose loss surely rises, each with the share by which it does, the worst first."""
        limit = self.value - ndtri(_ALPHA / max(len(self.names), 1)) * np.sqrt(self.variance)
        shares = np.where(limit < 0, -self.value / np.maximum(self.serving_loss, 1e-12), 0)
        return {self.names[at]: float(shares[at]) for at in np.argsort(-shares) if shares[at] > _LEAST_HARM}


def gains_at_mixes(
    results: Sequence[SegmentResult], segments: Segments, labels: Indices, before: Floats, after: Floats
) -> SegmentGains:
    """From two models' losses on holdout rows, with each segment reweighted to its mix in the batch."""
    size, k = len(results), len(results[0].prevalence)
    # Rows of other segments fall in a last group, and still count towards each class's pooled figures.
    cells = segments.among([str(each.name) for each in results]) % (size + 1) * k + labels
    rows = np.bincount(cells, minlength=(size + 1) * k).reshape(-1, k)

    def means(values: Floats, pooled_rows: float) -> Floats:
        sums = np.bincount(cells, values, rows.size).reshape(-1, k)
        pooled = sums.sum(axis=0) / np.maximum(rows.sum(axis=0), 1)
        return np.asarray((sums + pooled_rows * pooled) / (rows + pooled_rows))

    saved = means(before - after, 1e-9)
    # A segment that the holdout lacks has the pooled figures, which rest on all rows.
    behind = np.where(rows.any(axis=1, keepdims=True), rows, rows.sum(axis=0))
    noise = means((before - after - saved.ravel()[cells]) ** 2, _POOLED_ROWS) / np.maximum(behind - 1, 1)
    mix = np.array([each.prevalence for each in results])
    errors = np.array([each.prevalence_high - each.prevalence_low for each in results]) / _INTERVAL_ERRORS
    of_mix = ((saved - saved.mean(axis=1, keepdims=True))[:size] * errors) ** 2 * k / (k - 1)
    value, variance, loss = (
        each.sum(axis=1)
        for each in (mix * saved[:size], mix**2 * noise[:size] + of_mix, mix * means(before, 1e-9)[:size])
    )
    return SegmentGains([each.name for each in results], value, variance, loss)


def gains_on_labels(
    segments: Segments, weights: Floats, before: Floats, after: Floats, *, worth: float
) -> SegmentGains:
    """From two models' losses on labelled rows, which together are `worth` so many independent ones."""

    def total(values: Floats) -> Floats:
        return np.bincount(segments.codes, values, len(segments.names)).astype(np.float64)

    mass = np.maximum(total(weights), 1e-300)
    value, rows = total(weights * (before - after)) / mass, worth * mass / weights.sum()
    squares = weights * (before - after - value[segments.codes]) ** 2
    spread = (rows * total(squares) / mass + _POOLED_ROWS * squares.sum() / weights.sum()) / (
        rows + _POOLED_ROWS
    )
    return SegmentGains(
        segments.names, value, spread / np.maximum(rows, 1e-9), total(weights * before) / mass
    )
