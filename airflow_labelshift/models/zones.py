"""Times that a text file gives with offsets, put back in a zone."""

from __future__ import annotations

from datetime import timezone
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import pandas as pd

_OFFSET = r"(?<=\d) ?[-+]\d\d(?::?\d\d)?$"


def with_zones(frame: pd.DataFrame, types: dict[str, str]) -> pd.DataFrame:
    texts = [
        name
        for name in frame
        if types.get(str(name)) == "clock" and pd.api.types.infer_dtype(frame[name]) == "string"
    ]
    return frame.assign(**{name: _zoned(frame[name]) for name in texts}) if texts else frame


def _zoned(texts: pd.Series) -> pd.Series:
    """Any zone that has those offsets gives the same instants and the same hours. With none, it is UTC."""
    if not texts.str.contains(r":\d\d(?:\.\d+)?" + _OFFSET, na=False).any():
        return texts
    clocks = texts.str.replace(_OFFSET + "|Z$", "", regex=True)
    instants, local = (
        pd.to_datetime(each, format="ISO8601", utc=True, errors="coerce") for each in (texts, clocks)
    )
    if (local.isna() != texts.isna()).any():
        return texts
    offsets = (local - instants).dropna()
    if offsets.nunique() == 1:
        return instants.dt.tz_convert(timezone(offsets.iloc[0].to_pytimedelta()))
    # The first and the last time of each offset in each month pin the changes of the clocks down.
    ends = instants.dropna().groupby([offsets, instants.dropna().dt.strftime("%Y-%m")]).agg(["min", "max"])
    seen = tuple((time, offset) for (offset, _), times in ends.iterrows() for time in times)
    return instants.dt.tz_convert(_zone_with(seen))


@lru_cache(maxsize=8)
def _zone_with(seen: tuple[tuple[Any, Any], ...]) -> str:
    for name in sorted(available_timezones()):
        if "/" in name and all(
            time.astimezone(ZoneInfo(name)).utcoffset() == offset for time, offset in seen
        ):
            return name
    return "UTC"
