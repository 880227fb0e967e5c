"""What a team would write in place of the gate: retune the cut-off on the latest settled labels."""

import numpy as np


def best_cutoff(scores, labels, weights, ratio):
    """The cut-off with the least cost, where a miss costs `ratio` false alerts."""
    order = np.argsort(-scores, kind="stable")
    ranked, saved = scores[order], np.cumsum((weights * np.where(labels, ratio, -1))[order])
    # A cut-off cannot part equal scores.
    ends = np.flatnonzero(np.diff(ranked, append=-1))
    last = ends[saved[ends].argmax()]
    if saved[last] <= 0:
        return np.inf
    return 0.0 if last == len(ranked) - 1 else (ranked[last] + ranked[last + 1]) / 2


def cutoffs(stream, ratio, *, start, discount):
    """Yield the cut-off for each batch. A batch counts for `discount` times the next, once it has settled.

    It is taken to have settled when 95% of the labels have come, and the script is then given them all.
    """
    holdout, *batches = stream
    settles = np.quantile(np.concatenate([each.delays for each in batches]), 0.95)
    for now in range(len(batches)):
        # As for the gate, the cut-off was set when the batch before this one was checked.
        settled = [each for at, each in enumerate(batches[:now]) if at + settles < now - 1]
        if not settled:
            yield start
            continue
        used = [holdout, *settled][-30:]
        weights = [np.full(len(each.labels), discount**age) for age, each in enumerate(reversed(used))]
        scores, labels = zip(*((each.scores[:, 1], each.labels) for each in reversed(used)), strict=True)
        yield best_cutoff(np.concatenate(scores), np.concatenate(labels), np.concatenate(weights), ratio)
