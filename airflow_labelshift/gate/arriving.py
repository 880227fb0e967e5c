"""What people are shown of labels that are still coming: how many have, and what they should come to."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.gate.pending import Feed
from airflow_labelshift.stats.arrays import listed

# As many as a table shows at a glance. They are spread over the batches that are still open.
_SHOWN_BATCHES = 12


class OpenBatch(Struct, frozen=True, kw_only=True):
    """A batch whose labels may still change. Lists follow the classes.

    Attributes
    ----------
    labelled
        The share of its rows that have a label, not counting one that only stands for silence.
    so_far
        The share of its rows that are known to be of each class.
    expected
        The mix once all are known, or None while too little is known to say.
    """

    batch_id: str
    labelled: float
    so_far: list[float]
    expected: list[float] | None


class Arriving(Struct, frozen=True, kw_only=True):
    """The open `batches`, oldest first, and the delay `curves`.

    A curve has the share of a class that is known after 0, 1, 2 and more batches. Its key is the class's
    position. Of many classes there are the slowest, the fastest and the commonest.
    """

    batches: list[OpenBatch]
    curves: dict[int, list[float]]


def arriving(feed: Feed, evidence: Sequence[Labelled]) -> Arriving | None:
    """Return the figures, or None if all labels come at once or have stopped."""
    delays, unfinished = feed.delays, [each for each in evidence if each.known < 1 and each.arrivals]
    if feed.silence or not (delays or unfinished):
        return None
    shown = np.unique(np.linspace(0, len(unfinished) - 1, min(len(unfinished), _SHOWN_BATCHES)).round())
    batches = [_open_batch(unfinished[int(at)], delays.silent if delays else None) for at in shown]
    if delays is None:
        return Arriving(batches=batches, curves={})
    curves, source = delays.curves, feed.holdout.source_prevalence
    by_speed = [int(at) for at in np.argsort(curves.sum(axis=0)) if at != delays.silent]
    drawn = dict.fromkeys([by_speed[0], by_speed[-1], max(by_speed, key=source.__getitem__)])
    return Arriving(batches=batches, curves={at: curves[:, at].round(4).tolist() for at in sorted(drawn)})


def _open_batch(batch: Labelled, silent: int | None) -> OpenBatch:
    assert batch.arrivals is not None
    counts = batch.arrivals.counts[-1].sum(axis=0)
    so_far = counts[:-1] / max(counts.sum(), 1) * (np.arange(len(counts) - 1) != silent)
    return OpenBatch(
        batch_id=batch.record.batch_id,
        labelled=float(so_far.sum()),
        so_far=so_far.tolist(),
        expected=listed(batch.prevalence) if batch.outcome.is_usable else None,
    )
