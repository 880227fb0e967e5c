"""Scales for the report's charts."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, floor, log10

# A figure this many times smaller than the largest would be lost on a linear scale.
_DWARFED = 25
_SMALLEST_SHARE = 1e-5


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
