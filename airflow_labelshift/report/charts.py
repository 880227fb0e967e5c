"""Axes, and the charts of figures over time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil, floor, log10

from airflow_labelshift.report.formats import plain

# A figure this many times smaller than the largest would be lost on a linear scale.
_DWARFED = 25
_SMALLEST_SHARE = 1e-5
# Two years of weeks. More marks could not be told apart.
_MOST_BATCHES = 106
# Each verdict has a shape of its own, so that none needs colour or a pointer.
MARKS = {
    "stable": "dot",
    "negligible": "square",
    "label_shift": "peak",
    "other_shift": "cross",
    "inconclusive": "hollow",
}


@dataclass(frozen=True)
class Axis:
    ticks: tuple[float, ...]
    is_log: bool = False

    def at(self, value: float) -> float:
        """Where `value` lies, from 0 to 100. One beyond an end is drawn at that end."""
        start, end = self.ticks[0], self.ticks[-1]
        value = min(max(value, start), end)
        place = log10(value / start) / log10(end / start) if self.is_log else (value - start) / (end - start)
        return round(100 * place, 1)


def linear_axis(largest: float) -> Axis:
    """From 0, in at most four round steps."""
    largest = max(largest, _SMALLEST_SHARE)
    unit = 10.0 ** floor(log10(largest / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if 4 * unit * factor >= largest - 1e-12)
    return Axis(tuple(step * index for index in range(ceil(largest / step - 1e-9) + 1)))


def share_axis(groups: Iterable[Iterable[float | None]]) -> Axis:
    """One scale for all the groups of shares; logarithmic if any group would otherwise not be seen."""
    known = [[share for share in group if share] for group in groups]
    tops = [max(group) for group in known if group] or [1.0]
    largest = min(max(tops), 1.0)
    if min(tops) * _DWARFED > largest:
        return linear_axis(largest)
    first, last = floor(log10(max(min(tops) / 3, _SMALLEST_SHARE))), ceil(log10(largest))
    first = max(min(first, last - 1), last - 4)
    return Axis(tuple(10.0**power for power in range(first, last + 1)), is_log=True)


def ratio_axis(ratios: Iterable[float | None]) -> Axis:
    """Logarithmic and centred on 1, so that halving and doubling look alike."""
    widest = max((max(ratio, 1 / ratio) for ratio in ratios if ratio), default=1.0)
    step = next((step for step in (2, 4) if widest <= step**2), 10)
    return Axis(tuple(float(step) ** power for power in range(-2, 3)), is_log=True)


@dataclass(frozen=True, kw_only=True)
class Point:
    """`correction` is "serving" or "asked" for a batch that led to one."""

    name: str
    time: datetime | None
    verdict: str
    correction: str | None
    share: float | None
    low: float | None
    high: float | None
    truth: float | None

    @property
    def mark(self) -> str:
        return MARKS.get(self.verdict, "hollow")


@dataclass(frozen=True)
class Timeline:
    name: str
    points: Sequence[Point]
    source: float | None
    axis: Axis

    @classmethod
    def of(cls, name: str, points: Sequence[Point], *, source: float | None = None) -> "Timeline":
        points = points[-_MOST_BATCHES:]
        shares = [source or 0.0, *(max(point.share or 0.0, point.truth or 0.0) for point in points)]
        # One batch of a few rows has an interval that would flatten all the others.
        highest = min(max(point.high or 0.0 for point in points), 1.5 * max(shares))
        return cls(name, points, source, linear_axis(min(max(highest, *shares), 1.0)))

    def x(self, position: int) -> float:
        """From 0 to 100."""
        return round(100 * (position + 0.5) / len(self.points), 1)

    @property
    def dates(self) -> list[tuple[float, str, str]]:
        """The place, anchor and text of the labels: as many as fit on a phone."""
        count = len(self.points)
        first, middle, last = (self.points[at] for at in (0, count // 2, -1))
        ends = (
            [(0.0, "start"), (100.0, "end")]
            if count > 3
            else [(self.x(at), "middle") for at in (0, count - 1)]
        )
        centre = []
        if not (first.time and middle.time and last.time):
            texts = [plain(point.name, 16) for point in (first, last)]
        elif last.time - first.time < timedelta(days=count - 1) / 2:
            texts = [f"{time:%Y-%m-%d %H:%M}" for time in (first.time, last.time)]
        else:
            texts = [f"{time:%Y-%m-%d}" for time in (first.time, last.time)]
            centre = [(self.x(count // 2), "middle", f"{middle.time:%Y-%m-%d}")] * (count > 4)
        return [(*ends[0], texts[0]), *centre, (*ends[1], texts[1])]
