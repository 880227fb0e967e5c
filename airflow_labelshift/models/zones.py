"""Times as a model must see them: on the clock that they have in the holdout, since it may read the hour.

A column's zone is recorded as text. That is its name or, if the times have only offsets, the names of all the
zones that have those, with spaces between. It is empty for times without a zone.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import pandas as pd

_OFFSET = r" ?(?:Z|[-+]\d\d(?::?\d\d)?)$"
# Their clocks change to and from UTC like no others, so a batch in UTC would pass for local time.
_UNUSUAL = re.compile("Antarctica/|Casablanca|El_Aaiun")

Offsets = Sequence[tuple[pd.Timestamp, pd.Timedelta]]


def clocks_and_offsets(values: pd.Series) -> tuple[pd.Series, pd.Series | None]:
    """Split zoned times, typed or ISO text, into local times and offsets. Other values have no offsets."""
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return values.dt.tz_localize(None), values.dt.tz_localize(None) - values.dt.tz_convert(None)
    is_text = pd.api.types.infer_dtype(values) == "string" and values.notna().any()
    if is_text and values.dropna().str.contains(r":\d\d(?:\.\d+)?" + _OFFSET).all():
        local = values.str.replace(_OFFSET, "", regex=True)
        with suppress(ValueError):
            clocks, instants = (pd.to_datetime(each, format="ISO8601", utc=True) for each in (local, values))
            return clocks.dt.tz_localize(None), clocks - instants
    return values, None


def zone_of(times: pd.Series) -> str:
    """Return the record of a column's zone. Offsets that no one zone has, such as customers', give UTC."""
    if (name := str(getattr(times.dtype, "tz", None))) in _zones():
        return name
    clocks, offsets = clocks_and_offsets(times)
    if offsets is None:
        return ""
    seen = _ends(clocks, offsets)
    fitting = [name for name in _zones() if "/" in name and _offsets_in(name, seen) == _own(seen)]
    return " ".join(name for name in fitting if not _UNUSUAL.search(name)) or "UTC"


def readings(times: pd.Series, zone: str) -> list[pd.Series]:
    """Return the times on the clock of a recorded `zone`: in each way that they could be, if that is open."""
    if str(getattr(times.dtype, "tz", "")) == zone and times.dtype.kind == "M":
        return [times]
    clocks, offsets = clocks_and_offsets(times)
    if offsets is None:  # They are on that clock already, or in UTC.
        is_open = zone and times.dtype.kind == "M"
        return [times, *(readings(times.dt.tz_localize("UTC"), zone) if is_open else ())]
    instants = clocks - offsets
    if not zone:
        return [clocks] if clocks.equals(instants) else [clocks, instants]
    seen = _ends(clocks, offsets)
    # The machine that made the record may list more zones than this one, as a Spark executor may lack some.
    listed = [name for name in zone.split() if name in _zones()] or zone.split()
    by_offsets = {_offsets_in(name, seen): name for name in reversed(listed)}
    names = [by_offsets[_own(seen)]] if _own(seen) in by_offsets else by_offsets.values()
    return [instants.dt.tz_localize("UTC").dt.tz_convert(name) for name in names]


@cache
def _zones() -> Mapping[str, ZoneInfo]:
    return {name: ZoneInfo(name) for name in sorted(available_timezones())}


def _ends(clocks: pd.Series, offsets: pd.Series) -> Offsets:
    """The first and the last instant of each offset in each month, which pin down the clocks' changes."""
    groups = (clocks - offsets).groupby([offsets, clocks.dt.year, clocks.dt.month])
    ends = [*groups.min().items(), *groups.max().items()]
    return [(time.tz_localize("UTC"), offset) for (offset, *_), time in ends]


def _own(seen: Offsets) -> tuple[object, ...]:
    return tuple(offset for _, offset in seen)


def _offsets_in(name: str, seen: Offsets) -> tuple[object, ...]:
    return tuple(time.to_pydatetime(warn=False).astimezone(ZoneInfo(name)).utcoffset() for time, _ in seen)
