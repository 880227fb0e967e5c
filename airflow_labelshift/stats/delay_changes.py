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
    """

    stretches: list[Timeline]
    shortfalls: dict[int, float]
    surpluses: list[int]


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
    errors = dict(zip(classes, _latest_deliveries(tables, firsts, lasts).T, strict=True))
    return Changes(
        stretches,
        {at: now - step * (1 + each.argmin()) for at, each in errors.items() if each.min() < -_SURELY},
        [at for at, each in errors.items() if each.max() > _SURELY],
    )


def _changes_of_speed(tables: Floats) -> list[int]:
    """Return the position of each batch whose delays differ from those before it, by binary segmentation."""
    if tables.shape[1] < 2:
        return []
    earlier = tables.cumsum(axis=1)
    errors = np.abs(_errors(earlier[:, -1:] - earlier[:, :-1], earlier[:, :-1], tables)).max(axis=1)
    if errors.max() < _SURELY:
        return []
    at = int(errors.argmax()) + 1
    return [
        *_changes_of_speed(tables[:, :at]),
        at,
        *(at + each for each in _changes_of_speed(tables[:, at:])),
    ]


def _latest_deliveries(tables: Floats, firsts: Indices, lasts: Indices) -> Floats:
    """Return `_errors` of what the last one, two and more steps brought the batches open before them."""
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
    return _errors(own, other, by_delivery)


def _errors(own: Floats, other: Floats, in_turn: Floats) -> Floats:
    """Return by how many standard errors `own` has more late labels than `other`, where that is material.

    Labels come in clumps, so the error is scaled by how far the neighbours of `in_turn` differ.
    """
    (excess, odds), (steps, _) = _log_rank(own, other), _log_rank(in_turn[:, 1:], in_turn[:, :-1])
    dispersion = np.maximum(np.median(steps**2, axis=0) / _MEDIAN_SQUARE, 1)
    return np.asarray(excess / np.sqrt(dispersion) * (np.abs(odds) > np.log(_MATERIAL)))


def _log_rank(own: Floats, other: Floats) -> tuple[Floats, Floats]:
    """Return the test's statistic and the Mantel-Haenszel log odds ratio, both over all ages."""
    (before, came), (other_before, other_came) = own, other
    rows = before + came + other_before + other_came + 1e-9
    more, fewer = ((a * b / rows).sum(axis=1) for a, b in ((came, other_before), (before, other_came)))
    margins = (before + came) * (other_before + other_came) * (before + other_before) * (came + other_came)
    return (more - fewer) / np.sqrt((margins / rows**3).sum(axis=1) + 1), np.log((more + 0.5) / (fewer + 0.5))
