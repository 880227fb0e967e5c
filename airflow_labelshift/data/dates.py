"""Tell how dates are written, where they can be read only one way."""

import pandas as pd

_NUMERIC_DAYS = [f"{mark.join(order)}{mark}%Y" for mark in "/.-" for order in (("%d", "%m"), ("%m", "%d"))]
_NAMED_DAYS = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_FORMATS = [day + time for day in _NUMERIC_DAYS + _NAMED_DAYS for time in _TIMES] + [
    "%b %Y",
    "%B %Y",
    "%m/%Y",
]


def only_format(dates: pd.Series) -> str | None:
    """The format, with the year last, of all these dates. None if none fits, or day and month could swap."""
    distinct = dates.dropna().drop_duplicates()
    # ISO dates, the usual kind, start with the year: trying each format on them would be wasted.
    if distinct.empty or distinct.iloc[0][:4].isdigit():
        return None
    fitting = [
        written for written in _FORMATS if _fits(distinct.head(1), written) and _fits(distinct, written)
    ]
    # "May" is both a month's name and its abbreviation.
    readings = {written.replace("%B", "%b") for written in fitting}
    return fitting[0] if len(readings) == 1 else None


def _fits(dates: pd.Series, dateformat: str) -> bool:
    return bool(pd.to_datetime(dates, format=dateformat, errors="coerce").notna().all())
