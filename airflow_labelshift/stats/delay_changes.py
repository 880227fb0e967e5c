"""Whether the labels' delays have changed: from some batch on, or for all open batches at once.

Of a class's labels known by some age, a share came in the last step. That reverse-time hazard does not
depend on how many are still to come, so young batches can be compared with old ones, by a log-rank test
(Lagakos, Barraj and De Gruttola, 1988). A change of the class mix leaves it as it is.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.delays import LONGEST_LULL, MOST_CLASSES, Timeline

# Standard errors. Every run tries each class, and each batch as the first after a change.
_SURELY = 4
# The odds ratio of the hazard. A smaller change misstates a batch by less than batches differ anyway.
_MATERIAL = 1.5
# The median of a chi-square with one degree of freedom.
_MEDIAN_SQUARE = 0.455


@dataclass(frozen=True, eq=False)
class Changes:
    """How the delays have changed.

    Attributes
    ----------
    stretches
        The batches, divided where their labels began to come faster or slower. Empty if they never did.
    shortfalls
        By class: the last time at which its labels came as usual, if earlier batches have got too few since.
    surpluses
        The classes of which earlier batches have lately got too many.
    spread
        How far the speed varies from batch to batch, as a standard deviation of log odds.
    """

    stretches: list[Timeline]
    shortfalls: dict[int, float]
    surpluses: list[int]
    spread: float


def find_changes(timeline: Timeline) -> Changes:
    batches, now, step = timeline.batches, timeline.now, timeline.step
    sizes = np.sum([each.counts[-1, :, :-1].sum(axis=0) for each in batches], axis=0)
    classes = [at for at in np.argsort(-sizes)[:MOST_CLASSES].tolist() if at != timeline.silent]
    firsts, lasts = np.array([each.ages(now, step) for each in batches]).T
    # The labels known at an age, and those added by the next: by batch, age and class.
    tables = np.zeros((2, len(batches), lasts.max(), len(classes)))
    for at, batch in enumerate(batches):
        counts = batch.by_age(now, step)[..., classes].sum(axis=1)
        tables[:, at, firsts[at] : lasts[at]] = counts[:-1], np.maximum(np.diff(counts, axis=0), 0)
    starts = _changes_of_speed(tables)
    stretches = [timeline.of(batches[start:end]) for start, end in pairwise([0, *starts, None]) if starts]
    dispersion, spread = _dispersion(tables)
    errors = dict(zip(classes, _latest_deliveries(tables, firsts, lasts, dispersion).T, strict=True))
    return Changes(
        stretches,
        {at: now - step * (1 + each.argmin()) for at, each in errors.items() if each.min() < -_SURELY},
        [at for at, each in errors.items() if each.max() > _SURELY],
        float(spread.max()),
    )


def _changes_of_speed(tables: Floats) -> list[int]:
    """Return the position of each batch whose delays differ from those before it, by binary segmentation."""
    if tables.shape[1] < 2:
        return []
    earlier = tables.cumsum(axis=1)
    errors = _errors(earlier[:, -1:] - earlier[:, :-1], earlier[:, :-1], _dispersion(tables)[0])
    errors = np.abs(errors).max(axis=1)
    if errors.max() < _SURELY:
        return []
    at = int(errors.argmax()) + 1
    later = _changes_of_speed(tables[:, at:])
    return [*_changes_of_speed(tables[:, :at]), at, *(at + each for each in later)]


def _latest_deliveries(tables: Floats, firsts: Indices, lasts: Indices, of_batches: Floats) -> Floats:
    """Return by how many standard errors the open batches got more labels than usual.

    There is a row for the last step, for the last two and so on, and a column for each class. `of_batches` is
    the dispersion between the batches.
    """
    ages = tables.shape[2]
    if ages < 2:
        return np.zeros((1, tables.shape[3]))
    batch, age = np.nonzero(np.arange(ages) < lasts[:, None])
    by_delivery = np.zeros((2, ages, *tables.shape[2:]))
    for table, total in zip(tables, by_delivery, strict=True):
        np.add.at(total, (lasts[batch] - 1 - age, age), table[batch, age])
    steps = np.arange(1, min(ages, LONGEST_LULL + 1))
    is_since = lasts[:, None] - np.arange(ages) <= steps[:, None, None]
    was_open = (lasts - firsts >= steps[:, None])[..., None]
    own, other = (np.einsum("sba,tbac->tsac", is_in, tables) for is_in in (is_since & was_open, ~is_since))
    return _errors(own, other, np.maximum(_dispersion(by_delivery)[0], of_batches))


def _errors(own: Floats, other: Floats, dispersion: Floats) -> Floats:
    """Return by how many standard errors `own` has more late labels than `other`, or 0 if immaterial."""
    excess, variance, odds = _log_rank(own, other)
    return np.asarray(excess / np.sqrt(variance * dispersion) * (np.abs(odds) > np.log(_MATERIAL)))


def _dispersion(tables: Floats) -> tuple[Floats, Floats]:
    """Return by class how many times more each table differs from the next than by chance, as a variance.

    The second figure is the standard deviation of a table's log odds that would explain it.
    """
    excess, variance, _ = _log_rank(tables[:, 1:], tables[:, :-1])
    # Batches that were loaded in one go show no delays, and so cannot differ.
    told = [(each[each != 0], rows[each != 0]) for each, rows in zip(excess.T, variance.T, strict=True)]
    medians = [np.median([each**2 / rows, rows], axis=1) if len(each) else (0, 1) for each, rows in told]
    square, usual = np.array(medians).T
    times = np.maximum(square / _MEDIAN_SQUARE, 1)
    return times, np.sqrt((times - 1) / usual / 2)


def _log_rank(own: Floats, other: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the late labels beyond those expected, their variance and the Mantel-Haenszel log odds ratio."""
    (before, came), (other_before, other_came) = own, other
    rows = before + came + other_before + other_came + 1e-9
    more, fewer = ((a * b / rows).sum(axis=1) for a, b in ((came, other_before), (before, other_came)))
    margins = (before + came) * (other_before + other_came) * (before + other_before) * (came + other_came)
    return more - fewer, (margins / rows**3).sum(axis=1) + 1, np.log((more + 0.5) / (fewer + 0.5))
