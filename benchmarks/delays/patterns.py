"""Ways in which labels may come. Each gives the delays of the batch at the position `at`.

Class 0 is the one that silence stands for, where pending labels are filled in.
"""

import numpy as np

# The batch at which a change begins. By then the gate has learnt the first delays.
CHANGE = 10
_MEDIANS, _AGES = np.array([0.7, 2, 1.5, 3, 2.5]), np.array([1, 5, 3, 7, 2])


def _log_normal(rng, labels, factor):
    return (factor * _MEDIANS[labels] * np.exp(0.7 * rng.normal(size=len(labels)))).astype(int)


def steady(rng, labels, at):
    return rng.geometric(np.where(labels, 0.5, 0.2)) - 1


def slowing(rng, labels, at):
    return _log_normal(rng, labels, 3 if at >= CHANGE else 1)


def speeding(rng, labels, at):
    return _log_normal(rng, labels, 1 if at >= CHANGE else 3)


def creeping(rng, labels, at):
    return _log_normal(rng, labels, 1.06**at)


def varying(rng, labels, at):
    """Each batch has a speed of its own."""
    return rng.geometric(np.where(labels, 1 / (1 + np.exp(0.5 * rng.normal())), 0.2)) - 1


def backlog(rng, labels, at):
    """For six batches four in five labels are held up, and then all of those come at once."""
    delays, end = steady(rng, labels, at), CHANGE + 6
    is_held = (at + delays >= CHANGE) & (at + delays < end) & (rng.random(len(labels)) < 0.8)
    return np.where(is_held, end - at, delays)


def weekly(rng, labels, at):
    """Labels are exported with every fifth batch."""
    delays = steady(rng, labels, at)
    return delays + -(at + delays + 1) % 5


def fixed(rng, labels, at):
    """Each class is known at an age of its own."""
    return _AGES[labels]


def lost(rng, labels, at):
    """Two in five labels of class 0 never come, and one in twenty of the others."""
    is_lost = rng.random(len(labels)) < np.where(labels, 0.05, 0.4)
    return np.where(is_lost, 10_000, rng.geometric(0.5, len(labels)) - 1)


PATTERNS = (steady, slowing, speeding, creeping, varying, backlog, weekly, fixed, lost)
