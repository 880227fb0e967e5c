"""Axes, and `Chart`, which describes every drawing of figures over time. `marks.html` draws them as SVG."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import groupby
from math import ceil, floor, log10

from msgspec import Struct

from airflow_labelshift.report.formats import batch_name, in_words, percent, plain

Series = Sequence[float | None]

# A figure this many times smaller than the largest would be lost on a linear scale.
_DWARFED = 25
_SMALLEST_SHARE = 1e-5
# An axis goes this far above the figures that matter: one wide interval or wild loss would flatten them.
_HEADROOM = 1.5
# Two years of weeks. More marks could not be told apart.
_MOST_BATCHES = 106
# Each verdict has a shape of its own, so that none needs colour or a pointer.
_SHAPES = {"stable": "dot", "negligible": "square", "label_shift": "peak", "other_shift": "cross"}


@dataclass(frozen=True)
class Axis:
    ticks: tuple[float, ...]
    is_log: bool = False

    def at(self, value: float) -> float:
        """Return where `value` lies, from 0 to 100. A value beyond an end is drawn at that end."""
        start, end = self.ticks[0], self.ticks[-1]
        value = min(max(value, start), end)
        place = log10(value / start) / log10(end / start) if self.is_log else (value - start) / (end - start)
        return round(100 * place, 1)


def linear_axis(largest: float) -> Axis:
    """Return an axis from 0 to at least `largest`, in at most four round steps."""
    largest = max(largest, _SMALLEST_SHARE)
    unit = 10.0 ** floor(log10(largest / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if 4 * unit * factor >= largest - 1e-12)
    return Axis(tuple(step * index for index in range(ceil(largest / step - 1e-9) + 1)))


def share_axis(groups: Iterable[Iterable[float | None]]) -> Axis:
    """Return one axis for all the groups of shares, logarithmic if a group would otherwise not be seen."""
    known = [[share for share in group if share] for group in groups]
    tops = [max(group) for group in known if group] or [1.0]
    largest = min(max(tops), 1.0)
    if min(tops) * _DWARFED > largest:
        return linear_axis(largest)
    first, last = floor(log10(max(min(tops) / 3, _SMALLEST_SHARE))), ceil(log10(largest))
    first = max(min(first, last - 1), last - 4)
    return Axis(tuple(10.0**power for power in range(first, last + 1)), is_log=True)


@dataclass(frozen=True)
class Line:
    """`style` is a CSS class. A line of the style "aside" may leave the scale."""

    style: str
    label: str
    values: Series


@dataclass(frozen=True)
class Mark:
    """A shape at one position, with `title` as its tooltip. Without a `value` it stands above the chart."""

    shape: str
    label: str
    position: int
    value: float | None = None
    title: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Lines, marks and a band from `low` to `high`, over one position for each of `names`."""

    title: str
    names: Sequence[str]
    lines: Sequence[Line]
    marks: Sequence[Mark] = ()
    low: Series = ()
    high: Series = ()
    is_share: bool = False

    @cached_property
    def axis(self) -> Axis:
        values = [(value or 0.0, line.style) for line in self.lines for value in line.values]
        values += [(mark.value or 0.0, "main") for mark in self.marks]
        values += [(value or 0.0, "aside") for value in self.high]
        needed = max((value for value, style in values if style != "aside"), default=0.0)
        largest = min(max(values)[0], _HEADROOM * needed)
        return linear_axis(min(largest, 1.0) if self.is_share else largest)

    def x(self, position: int) -> float:
        """Return the distance from the left, in percent."""
        return round(100 * (position + 0.5) / len(self.names), 2)

    def y(self, value: float) -> float:
        """Return the distance from the top, in percent."""
        return round(100 - self.axis.at(value), 1)

    def path(self, values: Series) -> str:
        """Return a line as an SVG path. "h0" draws a dot where a figure has no neighbours."""
        return "".join(f"M{' '.join(points)}h0" for points in self._stretches(values))

    @property
    def band(self) -> str:
        edges = zip(self._stretches(self.low), self._stretches(self.high), strict=True)
        return "".join(f"M{' '.join([*below, *reversed(above)])}z" for below, above in edges)

    @property
    def labels(self) -> list[tuple[float, str, str]]:
        """The place, alignment and text of as many names as fit on a phone."""
        names, count = [plain(name, 16) for name in self.names], len(self.names)
        if count <= 3:
            return [(self.x(at), "middle", names[at]) for at in sorted({0, count - 1})]
        has_room = count > 4 and max(map(len, names)) <= 10
        middle = [(self.x(count // 2), "middle", names[count // 2])] if has_room else []
        return [(0.0, "start", names[0]), *middle, (100.0, "end", names[-1])]

    def _stretches(self, values: Series) -> list[list[str]]:
        """Return the SVG points of each unbroken run of known values."""
        points = ("" if value is None else f"{self.x(at)},{self.y(value)}" for at, value in enumerate(values))
        return [list(run) for is_known, run in groupby(points, key=bool) if is_known]


class BatchShare(Struct, frozen=True, kw_only=True):
    """One class's share of a batch by the scores, if they can tell it, and the share that labels gave."""

    batch_id: str
    batch_time: datetime | None = None
    verdict: str | None = None
    action: str | None = None
    share: float | None = None
    low: float | None = None
    high: float | None = None
    true_share: float | None = None


def history_chart(
    name: str, batches: Sequence[BatchShare], *, source: float | None = None, serving: str | None = None
) -> Chart:
    """Chart the class `name` over the latest batches.

    `source` is its share at the source, and `serving` the batch that the serving correction was made for.
    """
    batches, marks = batches[-_MOST_BATCHES:], []
    for at, batch in enumerate(batches):
        called, verdict = batch_name(batch.batch_id), str(batch.verdict)
        title = f"{called}: {'unknown' if batch.share is None else percent(batch.share)}, {in_words(verdict)}"
        label = in_words(verdict) + " (no reliable share)" * (batch.share is None)
        marks.append(Mark(_SHAPES.get(verdict, "hollow"), label, at, batch.share, title))
        if batch.true_share is not None:
            title = f"{called}: {percent(batch.true_share)} by the labels"
            marks.append(Mark("true", "share by the labels", at, batch.true_share, title))
        if batch.batch_id == serving:
            marks.append(Mark("serving", "origin of the serving correction", at))
        elif batch.action == "retrain":
            marks.append(Mark("asked", "correction asked for", at))
    return Chart(
        title=f"Class {name} by the scores alone, last {len(batches)} batches",
        names=_dates(batches),
        lines=[] if source is None else [Line("base", "source share", [source] * len(batches))],
        marks=marks,
        low=[batch.low for batch in batches],
        high=[batch.high for batch in batches],
        is_share=True,
    )


def _dates(batches: Sequence[BatchShare]) -> list[str]:
    """Name each batch by its date, with the time if they come over twice a day; undated ones by their ids."""
    times = [batch.batch_time for batch in batches if batch.batch_time]
    if len(times) < len(batches):
        return [batch_name(batch.batch_id) for batch in batches]
    is_frequent = times[-1] - times[0] < timedelta(days=len(times) - 1) / 2
    return [time.strftime("%Y-%m-%d %H:%M" if is_frequent else "%Y-%m-%d") for time in times]
