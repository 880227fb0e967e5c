"""How long each class takes to be known, and what that makes of the rows that are still pending.

The delay curves are the chain ladder of insurance: of the batches that have reached both of two ages, the
labels known at the first over those known at the second. What comes after the oldest age is unseen, so
there is a set of curves for each class that it might favour.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.gain import ONE_SIDED_95
from airflow_labelshift.stats.holdout import Holdout

# Delay depends on the row too, so each quartile of the score has curves of its own.
BINS = 4
# A quartile's curve is pulled towards its class's by this many rows, the least that show a curve at all.
_BIN_PRIOR = 20
# What a batch counts for against the next. Delays change slowly, and need many batches to be seen.
_DISCOUNT = 0.95
# Bounds the work, at over a year of daily batches.
_MOST_AGES = 400
# Real delays have heavier tails than a geometric decay, so this many times more or fewer labels may come.
_TAIL_DOUBT = 2
# Arrivals that have not slowed may go on for this many more of the spans in which they were counted.
_LONGEST_TAIL = 100
# Some outcomes come at once and the rest only weeks later, so this many ages without any show no end.
LONGEST_LULL = 24
# Labels may pause for this many batches, which covers a weekly export to a daily gate.
LONGEST_PAUSE = 8
# Pending rows are late, and not lost, up to this many times what the classes' tails can account for.
_LATE_OR_LOST = 4
# Where this many rows were expected, seeing none has a chance of 0.1%.
SURELY_SOME = 6.9
# Labels of a class have barely begun while they are under this share of what one batch usually has.
_BARELY_BEGUN = 0.1
# The classes whose unseen tails and changes of speed are explored. The rest are too small to matter.
MOST_CLASSES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrivals:
    """How a batch's labels grew. Times are on the gate's clock, on which the batch is at `origin`.

    Attributes
    ----------
    times, counts
        When the labels were looked at, and the rows then: by look, quartile and class, pending ones last.
    news
        When labels first came, and when they last changed. Empty while there are none.
    default
        The class that silence was said to mean.
    settled
        The age at which the batch was first said to have settled.
    """

    origin: float
    times: Floats
    counts: Floats
    news: tuple[float, ...] = ()
    default: int | None = None
    settled: float | None = None

    @property
    def has_changed(self) -> bool:
        return len(self.times) > 1 and bool(np.ptp(self.counts[..., :-1].sum(axis=1), axis=0).max() > 0.5)

    @property
    def pending(self) -> float:
        """The share of the rows that have no label by now."""
        return float(self.counts[-1, :, -1].sum() / max(self.counts[-1].sum(), 1))

    def ages(self, now: float, step: float) -> tuple[int, int]:
        """Return the batch's age at the first look and its age at `now`, up to the most that is counted."""
        first, last = (round((time - self.origin) / step) for time in (self.times[0], now))
        return max(first, 0), min(last, _MOST_AGES)

    def by_age(self, now: float, step: float) -> Floats:
        """Return the counts at each of those ages and all between. They grow evenly between two looks."""
        first, last = self.ages(now, step)
        times = self.origin + step * np.arange(first, last + 1.0)
        times[-1:] = now
        places = np.interp(times, self.times, np.arange(len(self.times)))
        below, part = places.astype(np.intp), (places % 1)[:, None, None]
        above = np.minimum(below + 1, len(self.times) - 1)
        return np.asarray(self.counts[below] * (1 - part) + self.counts[above] * part)

    def spread_like(self, table: Floats) -> "Arrivals":
        """Return them with each class's rows spread over the quartiles as they are in `table`."""
        parts = (table + 1e-12) / (table + 1e-12).sum(axis=0)
        return replace(self, counts=self.counts.sum(axis=1, keepdims=True) * parts)

    def reordered(self, order: list[int]) -> "Arrivals":
        default = None if self.default is None else order.index(self.default)
        return replace(self, counts=self.counts[..., [*order, len(order)]], default=default)


def quartiles(holdout: Holdout, scores: Floats) -> Indices:
    """Return the holdout's quartile in which each row's score for the commonest class lies."""
    common = int(holdout.source_prevalence.argmax())
    edges = holdout.derived(
        "quartiles",
        lambda: np.quantile(holdout.scores_of(holdout.predictions)[:, common], np.arange(1, BINS) / BINS),
    )
    # Kept rows are stored in single precision, and a tie must stay one.
    return np.searchsorted(edges.astype(np.float32), scores[:, common].astype(np.float32))


def count_rows(bins: Indices, labels: Indices, weights: Floats, n_classes: int) -> Floats:
    """Return the rows by quartile and class. A label of -1 or `n_classes` is pending, and comes last."""
    cells = bins * (n_classes + 1) + labels % (n_classes + 1)
    return np.bincount(cells, weights, BINS * (n_classes + 1)).reshape(BINS, -1).astype(np.float64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Delays:
    """The share of each class that is known by each age. An age is a number of `step`s.

    Attributes
    ----------
    ladder
        By age, quartile and class: the labels known, as a share of those known at the oldest age.
    reached
        By scenario and class: the share that is known at the oldest age.
    lost
        The share of the rows whose labels are not expected at all.
    rows
        By class, how many labels the curves rest on.
    silent
        The class that rows are given until another is known, if there is one.
    outlasts
        Whether labels went on changing in batches that were said to have settled.
    """

    step: float
    ladder: Floats
    reached: Floats
    lost: float
    rows: Floats
    silent: int | None
    outlasts: bool

    def known(self, age: float) -> Floats:
        """Return the share known at an age on the gate's clock, by scenario, quartile and class."""
        at = min(max(round(age / self.step), 0), len(self.ladder) - 1)
        return np.asarray(self.ladder[at] * self.reached[:, None] * (1 - self.lost))

    @property
    def curves(self) -> Floats:
        """By age and class, over all quartiles and scenarios."""
        return np.asarray(self.ladder.mean(axis=1) * self.reached.mean(axis=0) * (1 - self.lost))


@dataclass(frozen=True, eq=False)
class Timeline:
    """Some `batches`, oldest first, as of `now`. Their ages are counted in `step`s.

    `silent` is the class that rows are given until another is known, if there is one.
    """

    batches: Sequence[Arrivals]
    now: float
    step: float
    silent: int | None

    def of(self, batches: Sequence[Arrivals]) -> "Timeline":
        return replace(self, batches=batches)

    def at_deliveries(self) -> "Timeline":
        """Return it without the looks at times when no batch got a label.

        Between two weekly exports a batch has nothing, which does not tell how soon its labels are known.
        """
        steps, delivered = [np.round((each.times - self.now) / self.step) for each in self.batches], set()
        for each, own in zip(self.batches, steps, strict=True):
            labels = each.counts[..., :-1].sum(axis=1) @ (np.arange(each.counts.shape[2] - 1) != self.silent)
            delivered |= set(own[np.abs(np.diff(labels, prepend=0)) > 1e-6])
        kept = ([each in delivered for each in own] for own in steps)
        return self.of(
            [
                replace(each, times=each.times[is_kept], counts=each.counts[is_kept])
                if any(is_kept)
                else each
                for each, is_kept in zip(self.batches, kept, strict=True)
            ]
        )


def fit_delays(timeline: Timeline, source: Floats) -> Delays | None:
    """Return the curves, or None if the labels come all at once."""
    batches, now, step, silent = timeline.batches, timeline.now, timeline.step, timeline.silent
    if not batches or (silent is None and not any(each.has_changed for each in batches)):
        return None
    firsts, ages = zip(*(each.ages(now, step) for each in batches), strict=True)
    oldest, k = max(ages), len(source)
    before, after = np.zeros((2, oldest, BINS, k))
    for at, (batch, first, age) in enumerate(zip(batches, firsts, ages, strict=True)):
        counts = batch.by_age(now, step)[..., :k] * _DISCOUNT ** (len(batches) - 1 - at)
        before[first:age] += counts[:-1]
        after[first:age] += counts[1:]
    # Old batches alone reach the high ages, and their rows are no fewer for that.
    scale = _DISCOUNT ** -np.array([sum(age <= each for age in ages) for each in range(oldest)], float)
    before, after = (each * scale[:, None, None] * (np.arange(k) != silent) for each in (before, after))
    overall = _ratios(before.sum(axis=(1, 2)), after.sum(axis=(1, 2)), 1.0, 1e-9)
    by_class = _ratios(before.sum(axis=1), after.sum(axis=1), overall[:, None], 1)
    by_bin = _ratios(before, after, by_class[:, None], _BIN_PRIOR)

    first = min((first for first, age in zip(firsts, ages, strict=True) if first < age), default=oldest)
    rows = np.maximum(after.sum(axis=1).max(axis=0, initial=0), 1)
    came = np.maximum((after - before).sum(axis=1), 0)
    settled = [round(each.settled / step) for each in batches if each.settled is not None]
    table = batches[int(np.argmax(ages))].counts[-1].sum(axis=0)
    least, most, outlasts = _tails(_developed(by_class), came, first, min(settled, default=None))
    if oldest < min([LONGEST_LULL, *settled]):  # A pause after a class's first few labels is no end.
        is_awaited = (came.sum(axis=0) < 0.5) & (silent is not None)
        most = np.where(is_awaited | (rows < _BARELY_BEGUN * source * table.sum()), np.inf, most)
    reached, lost = _reached(table, least, most, source, silent)
    return Delays(
        step=step,
        ladder=_developed(by_bin),
        reached=reached,
        lost=lost,
        rows=rows,
        silent=silent,
        outlasts=outlasts,
    )


def silent_class(batches: Sequence[Arrivals]) -> int | None:
    """Return the stated default, or else the class whose rows have been turning into others."""
    if stated := [each.default for each in batches if each.default is not None]:
        return stated[-1]
    changes = [(each.counts[-1] - each.counts[0]).sum(axis=0) for each in batches]
    return turned_from(np.sum(changes, axis=0)) if changes else None


def turned_from(change: Floats) -> int | None:
    """Return the class that lost rows to another, given the change in each count and in the pending rows."""
    # Labels that are taken back turn into pending rows, and into no other class.
    return int(change[:-1].argmin()) if change[:-1].min() < -0.5 and change[:-1].max() > 0.5 else None


def _ratios(before: Floats, after: Floats, prior: Floats | float, rows: float) -> Floats:
    return np.asarray(np.minimum((before + rows * prior) / (after + rows), 1))


def _developed(ratios: Floats) -> Floats:
    return np.cumprod(np.concatenate([ratios, np.ones((1, *ratios.shape[1:]))])[::-1], axis=0)[::-1]


def _tails(curves: Floats, came: Floats, first: int, settled: int | None) -> tuple[Floats, Floats, bool]:
    """Return the least and the most that each class may yet grow by, and whether any grew after settling.

    The last third of the ages that were watched is compared with the third before it. `came` are the labels
    that were seen to arrive after each age.
    """
    oldest, span = len(curves) - 1, max((len(curves) - first) // 3, 1)
    if first >= oldest:
        return np.zeros(curves.shape[1]), np.full(curves.shape[1], np.inf), False
    start, middle = max(oldest - 2 * span, first), oldest - span
    earlier, latest = curves[middle] - curves[start], 1 - curves[middle]
    rate = latest / np.maximum(earlier, 1e-12)
    counts = np.array([came[start:middle].sum(axis=0), came[middle:].sum(axis=0)])
    noise = np.exp(ONE_SIDED_95 * np.sqrt((1 / (counts + 1)).sum(axis=0)))
    low, high = (np.minimum(each, 1 - 1 / _LONGEST_TAIL) for each in (rate / noise, rate * noise))
    # Arrivals may also end at once, at a deadline. So more are sure only as far as they are fading out.
    least = (
        np.minimum(latest, span * (1 - curves[-2]))
        * np.minimum(low / (1 - low), 2 * (1 - high))
        / _TAIL_DOUBT
    )
    most = latest * high / (1 - high) * _TAIL_DOUBT
    if settled is None or settled >= oldest:
        return least, most, False
    # The stated age is believed once the labels are seen to stop there, where some were due.
    since, due = came[settled:].sum(), came[max(2 * settled - oldest, 0) : settled].sum()
    has_stopped = since < 0.5 and due > SURELY_SOME
    return least * (not has_stopped), most * (not has_stopped), bool(since >= 0.5)


def _reached(
    table: Floats, least: Floats, most: Floats, source: Floats, silent: int | None
) -> tuple[Floats, float]:
    """Share the oldest batch's pending rows out among the classes, favouring each class in turn."""
    is_silent = np.arange(len(source)) == silent
    seen, pending = table[:-1] * ~is_silent, float(table[-1] + table[:-1] @ is_silent)
    is_unseen = is_silent | ((seen == 0) & ((source * table.sum() > SURELY_SOME) | (not seen.any())))
    seen = np.where(is_unseen, 0, np.maximum(seen, 0.5))
    most = np.where(is_unseen, pending, np.minimum(np.maximum(seen, 0.5) * most, pending))
    least = np.minimum(seen * least, most)
    if most.sum() < pending <= _LATE_OR_LOST * most.sum():
        most = most * pending / most.sum()
    late = min(pending, float(most.sum()))
    least = least * min(late / max(least.sum(), 1e-12), 1)
    room, spare = most - least, late - least.sum()
    scenarios = []
    for favoured in np.argsort(-room, kind="stable")[:MOST_CLASSES]:
        own = min(room[favoured], spare)
        extra = room * (spare - own) / max(room.sum() - room[favoured], 1e-12)
        extra[favoured] = own
        scenarios.append(seen / np.maximum(seen + least + extra, 1e-12))
    return np.array(scenarios), (pending - late) / max(float(table.sum()), 1.0)


def with_own_pace(known: Floats, table: Floats, expected: Floats) -> Floats:
    """Add to each scenario one in which all labels are as early or late as the commonest class's.

    Otherwise the rows by which that class is behind would count for a rare one, and multiply its share.
    """
    common = int(expected.argmax())
    due = expected[common] * known[..., common] @ table.sum(axis=1)
    is_told = due > SURELY_SOME
    paces = table[:, common].sum() / due[is_told]
    return np.concatenate([known, np.minimum(known[is_told] * paces[:, None, None], 1)])


def expected_pending(table: Floats, known: Floats, source: Floats) -> Floats:
    """Return how many of the pending rows belong to each class, by scenario, quartile and class.

    `table` is from `count_rows`, and `known` from `Delays.known`. This maximises the likelihood in which a
    row known to be of class c adds log q_c, and a pending one log sum_c q_c (1 - known_c). It takes nothing
    from the scores but their quartile, so a model that is overconfident or has drifted cannot mislead it.
    """
    # One imagined row shares out, as the source would, the rows of classes that have no labels yet.
    seen, pending = table[:, :-1] + source, table[:, -1:]
    waiting = np.maximum(1 - known, 1e-6)
    waiting = waiting / waiting.max(axis=2, keepdims=True)
    low, high = np.zeros((*waiting.shape[:2], 1)), np.ones((*waiting.shape[:2], 1))
    for _ in range(40):
        middle = (low + high) / 2
        expected = seen * middle * waiting / (1 - middle * waiting)
        is_over = expected.sum(axis=2, keepdims=True) > pending
        low, high = np.where(is_over, low, middle), np.where(is_over, middle, high)
    return np.asarray(expected * pending / expected.sum(axis=2, keepdims=True))


def information(shares: Floats, known: Floats) -> float:
    """Return the share of a whole batch's Fisher information on its mix that its labels so far hold.

    `known` is the share of each class that is known. That a row is still pending tells something too.
    """
    shares = np.clip(shares, 1e-9, 1 - 1e-9)
    others = np.clip((shares @ known - shares * known) / (1 - shares), 0, 1)
    spread = shares * (1 - shares)
    of_pending = spread * (known - others) ** 2 / max(1 - float(shares @ known), 1e-9)
    each = np.minimum(known * (1 - shares) + others * shares + of_pending, 1)
    return float(spread @ each / spread.sum())
