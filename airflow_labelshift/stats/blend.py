"""One estimate from several explanations of a batch, each trusted as far as it has proved right.

Shares are compared as the arcsine of their root, on which a rare class's errors count as much as any.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from airflow_labelshift.stats.arrays import Floats

# What a batch's error counts for against the next one's: in the weights, and in the interval, which needs
# a longer record to see the rare large miss.
_TRUST_RATE, _SPREAD_RATE = 0.8, 0.9
# Normal errors would make it a half. Those of neighbouring batches go together, and so tell less.
_SHARPNESS = 0.35
# One that stands apart from the others today may have just broken. It is charged as if half that gap were
# an error.
_APART = 0.25
# How much of the explanations' disagreement today counts as error that the record cannot know of.
_DISAGREEMENT = 0.5
# How far a share may go in one batch beyond all that labels and trusted explanations have shown: 20 points
# at a half. One or two errors leave Student's t so wide that it would otherwise rule nothing out.
_LONGEST_STEP = 0.2


@dataclass(frozen=True, eq=False)
class BestEstimate:
    """A batch's mix from all that is known, in the order of the classes.

    `trust` is the weight of each explanation: the mix moved, the population moved, the scores say nothing.
    """

    prevalence: Floats
    prevalence_low: Floats
    prevalence_high: Floats
    confidence_level: float
    trust: Floats


@dataclass(frozen=True, eq=False)
class Record:
    """By labelled batch, oldest first: what each explanation said, and the labels' shares and variance."""

    said: Floats
    truth: Floats
    variance: Floats
    delay: int = 1


def blend(
    today: Floats, record: Record, *, rows: float, confidence_level: float, trust: Floats | None = None
) -> BestEstimate:
    """`today` has a row for each explanation. `trust` overrules the weights that the record gives them.

    Its weight is `S^(-0.35 (N + 1))`, where S is its discounted sum of squared errors and N the sum of the
    discounts. The interval is Student's t on the blend's own past errors, and is a heuristic.
    """
    now, said, truth = _angle(today), _angle(record.said), _angle(record.truth)
    ages = np.arange(len(truth))[::-1]
    misses = ((said - truth[:, None]) ** 2).sum(axis=2)
    discounts = _TRUST_RATE**ages
    apart = ((now - np.median(now, axis=0)) ** 2).sum(axis=1)
    logs = -_SHARPNESS * (discounts.sum() + 1) * np.log(discounts @ misses + _APART * apart + 1e-12)
    earned = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    trust = earned if trust is None else trust
    centre, discounts = trust @ now, _SPREAD_RATE**ages
    # The first batches were forecast from less far back than today's is, and drift adds up with time.
    stretch = np.maximum(record.delay / np.maximum(np.arange(len(truth)), 1), 1)[:, None]
    errors = (trust @ said - truth) ** 2
    seen = discounts @ (errors + (stretch - 1) * np.maximum(errors - _of_labels(record), 0)) / discounts.sum()
    of_labels = discounts @ _of_labels(record) / discounts.sum()
    # A few labels cannot show that the error is far below their own.
    variance = np.maximum(seen - of_labels, of_labels / (discounts.sum() + 1))
    variance += _DISAGREEMENT * trust @ (now - centre) ** 2 + 1 / (8 * rows)
    margin = stdtrit(_degrees(discounts.sum(), record.delay), (1 + confidence_level) / 2) * np.sqrt(variance)
    shares = np.sin(centre) ** 2 / (np.sin(centre) ** 2).sum()
    shown = np.vstack([_angle(shares), truth, now[trust >= 1 / len(trust)]])
    reach = _LONGEST_STEP * np.sqrt(record.delay) + ndtri((1 + confidence_level) / 2) * np.sqrt(of_labels)
    ends = (
        np.maximum(shown[0] - margin, shown.min(axis=0) - reach),
        np.minimum(shown[0] + margin, shown.max(axis=0) + reach),
    )
    low, high = (np.sin(np.clip(end, 0, np.pi / 2)) ** 2 for end in ends)
    return BestEstimate(shares, low, high, confidence_level, trust)


def unanchored(shares: Floats, shown: Floats, *, batches: int, confidence_level: float) -> BestEstimate:
    """Return `shares` with the limits that `blend` never exceeds, for a mix that nothing vouches for.

    Those reach beyond the mixes `shown` by as far as a share may drift in so many `batches`.
    """
    angles, reach = _angle(shown), _LONGEST_STEP * np.sqrt(batches)
    ends = angles.min(axis=0) - reach, angles.max(axis=0) + reach
    low, high = (np.sin(np.clip(end, 0, np.pi / 2)) ** 2 for end in ends)
    return BestEstimate(shares, low, high, confidence_level, np.array([1.0, 0, 0]))


def widened(limits: Floats, record: Record, confidence_level: float) -> tuple[Floats, Floats]:
    """Return limits that also allow for the error which an estimator has shown beyond its own intervals.

    `limits`, and each batch of `record.said`, are an estimate with its lower and its upper limit.
    """
    (centre, low, high), said = _angle(limits), _angle(record.said)
    discounts, level = _SPREAD_RATE ** np.arange(len(said))[::-1], (1 + confidence_level) / 2
    stated = ((said[:, 2] - said[:, 1]) / 2 / ndtri(level)) ** 2 + _of_labels(record)
    excess = discounts @ ((said[:, 0] - _angle(record.truth)) ** 2 - stated) / discounts.sum()
    margin = stdtrit(_degrees(discounts.sum(), record.delay), level) * np.sqrt(np.maximum(excess, 0))
    ends = centre - np.hypot(centre - low, margin), centre + np.hypot(high - centre, margin)
    low, high = (np.sin(np.clip(end, 0, np.pi / 2)) ** 2 for end in ends)
    return np.where(margin > 0, low, limits[1]), np.where(margin > 0, high, limits[2])


def _of_labels(record: Record) -> Floats:
    """Return the variance of each batch's labelled shares, as angles."""
    smoothed = np.clip(record.truth, record.variance**0.5, 1 - record.variance**0.5)
    return np.asarray(record.variance / (4 * smoothed * (1 - smoothed) + 1e-12))


def _degrees(batches: float, delay: int) -> float:
    """With later labels, neighbouring errors share the drift in between, and so tell less."""
    return float(batches / max(min(delay, 2), np.sqrt(delay)) + 1)


def _angle(shares: Floats) -> Floats:
    return np.asarray(np.arcsin(np.sqrt(np.clip(shares, 0, 1))))
