"""The loss that one model saves against another on the same rows, with its standard error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.stats.arrays import Floats, Indices

ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Gain:
    """The loss that a candidate saves against the serving model."""

    value: float
    standard_error: float
    serving_loss: float

    @property
    def candidate_loss(self) -> float:
        return self.serving_loss - self.value

    @property
    def low(self) -> float:
        """The one-sided 95% lower bound."""
        return self.value - ONE_SIDED_95 * self.standard_error

    @property
    def high(self) -> float:
        return self.value + ONE_SIDED_95 * self.standard_error

    @property
    def share(self) -> float:
        """The gain as a share of the serving model's loss."""
        return self.value / self.serving_loss if self.serving_loss > 0 else 0.0


def mean_gain(gains: Sequence[Gain], shares: Sequence[float]) -> Gain:
    """Return the gain over independent groups of rows, each of which counts for its share."""
    values, errors, losses = np.array(
        [(each.value, each.standard_error, each.serving_loss) for each in gains]
    ).T
    parts = np.array(shares) / sum(shares)
    return Gain(float(parts @ values), float(np.linalg.norm(parts * errors)), float(parts @ losses))


def class_means(values: Floats, labels: Indices, n_classes: int) -> Floats:
    """Return the mean of `values` in each class, and 0 for a class with no rows."""
    counts = np.maximum(np.bincount(labels, minlength=n_classes), 1)
    return np.asarray(np.bincount(labels, weights=values, minlength=n_classes) / counts, dtype=np.float64)


def expected_gain(before: Floats, after: Floats, labels: Indices, *, prevalence: Floats) -> Gain:
    """Compare two models' row losses, with the rows reweighted to the class mix `prevalence`."""
    n_classes, saved = len(prevalence), before - after
    means = class_means(saved, labels, n_classes)
    degrees = np.maximum(np.bincount(labels, minlength=n_classes) - 1, 1)
    variance = prevalence**2 @ (class_means((saved - means[labels]) ** 2, labels, n_classes) / degrees)
    loss = prevalence @ class_means(before, labels, n_classes)
    return Gain(float(prevalence @ means), float(np.sqrt(variance)), float(loss))


def gain_at_mix(
    before: Floats,
    after: Floats,
    labels: Indices,
    posteriors: Floats,
    *,
    prevalence: Floats,
    covariance: Floats | None = None,
    design_effect: float = 1.0,
) -> Gain:
    """Return `expected_gain` from n x k losses by label, averaged with the gain that `posteriors` imply.

    A good model errs on few holdout rows, and the labels alone cannot show that even a large shift is worth
    correcting. The posteriors use every row. They may be wrong, so they never turn a loss into a gain, and
    move it by at most one standard error. The error counts the rows' noise and, through `covariance`, that of
    the mix.
    """
    rows, k = np.arange(len(labels)), len(prevalence)
    counted = expected_gain(before[rows, labels], after[rows, labels], labels, prevalence=prevalence)
    saved = before - after
    shares = posteriors / np.maximum(posteriors.sum(axis=0), 1e-300)
    implied = np.einsum("ij,ij->j", shares, saved)
    labelled = class_means(saved[rows, labels], labels, k)
    influence = (shares * (saved - implied)) @ prevalence
    influence += (saved[rows, labels] - labelled[labels]) * prevalence[labels] / np.bincount(labels)[labels]
    means = (implied + labelled) / 2
    variance = design_effect * (influence @ influence) / 4
    if covariance is not None:
        variance += max(float(means @ covariance @ means), 0.0)
    pull = np.clip(prevalence @ means - counted.value, -counted.standard_error, counted.standard_error)
    value = counted.value + float(pull)
    return Gain(
        value if counted.value >= 0 else min(value, 0.0), float(np.sqrt(variance)), counted.serving_loss
    )


def gain_on_labels(
    before: Floats, after: Floats, labels: Indices, posteriors: Floats, weights: Floats
) -> Gain:
    """Return the gain from n x k losses by label, on rows whose `weights` sum to their independent number.

    Labels that happen to hold no row of a rare class all agree, and would seem sure. So the variance is at
    least the one that `posteriors` imply.
    """
    size, table, rows = weights.sum(), before - after, np.arange(len(labels))
    saved = table[rows, labels]
    mean = weights @ saved / size
    implied = (posteriors * (table - (posteriors * table).sum(axis=1, keepdims=True)) ** 2).sum(axis=1)
    variance = max(weights @ (saved - mean) ** 2 / max(size - 1, 0.5), weights @ implied / size)
    return Gain(float(mean), float(np.sqrt(variance / size)), float(weights @ before[rows, labels] / size))
