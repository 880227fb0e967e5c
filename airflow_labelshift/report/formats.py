"""Figures and names as a person reads them. A figure that could not be computed is shown as "n/a"."""

import re
from collections.abc import Callable, Container, Sequence
from datetime import UTC, datetime
from math import floor, log10

MISSING = "n/a"
NAME_LIMIT = 40
# Written as 0, since no figure is shown with an exponent.
_NEGLIGIBLE = 1e-7


def percent(share: float | None) -> str:
    """Format a share with one decimal, or more near 0 and 1, so that a rare class keeps two digits."""
    if share is None:
        return MISSING
    return f"{share if _decimals(share) else abs(share):.{_decimals(share)}%}"


def whole_percents(shares: Sequence[float], exact: int | None = None) -> list[str]:
    """Format a mix so that it adds up to 100%. Shares nearest to a tie are rounded the other way.

    The share at the position `exact` never is, since it is also quoted by itself.
    """
    total = sum(shares) or 1.0
    decimals = max(_decimals(share / total) for share in shares)
    scaled = [share / total * 10 ** (decimals + 2) for share in shares]
    units = [int(f"{100 * share / total:.{decimals}f}".replace(".", "")) for share in shares]
    step = 1 if (lacking := round(sum(scaled)) - sum(units)) > 0 else -1
    order = sorted(range(len(units)), key=lambda at: (at == exact, step * (units[at] - scaled[at])))
    for at in order[: abs(lacking)]:
        units[at] += step
    return [f"{each / 10**decimals:.{decimals}f}%" for each in units]


def _decimals(share: float) -> int:
    gap = min(abs(share), abs(1 - share))
    return 0 if gap < 5e-7 else max(1, min(-1 - floor(log10(gap)), 4))


def number(value: float | None, digits: int = 3) -> str:
    """Format to `digits` significant digits. Trailing zeros stay, so that a column lines up."""
    if value is None:
        return MISSING
    if abs(value) < _NEGLIGIBLE or abs(value) >= 10 ** (digits - 1) - 0.5:
        return f"{value:z,.0f}"
    return f"{value:.{digits - 1 - floor(log10(abs(float(f'{value:.{digits}g}'))))}f}"


def performance(name: str, value: float | None) -> str:
    """Format the figure called `name`: "loss", "auc", or any other, which is a share."""
    if value is not None and name == "auc":
        return f"{value:.3f}"
    return number(value, 4) if name == "loss" else percent(value)


def counted(count: float, noun: str = "row") -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def pvalue(value: float | None) -> str:
    if value is None:
        return MISSING
    return "< 0.0001" if value < 1e-4 else f"{value:.2g}"


def p_equals(value: float | None) -> str:
    text = pvalue(value)
    return f"p {text}" if text.startswith("<") else f"p = {text}"


def tested(method: str) -> str:
    """Return what a test for shift compares."""
    return "mean score" if method == "score" else "mix of predictions"


def span(low: float | None, high: float | None, show: Callable[[float], str] = percent) -> str:
    return MISSING if low is None or high is None else f"{show(low)} to {show(high)}"


def interval_name(confidence_level: float) -> str:
    return f"{100 * confidence_level:g}% interval"


def is_reliable(verdict: str | None) -> bool:
    """Return whether the estimate from the scores may be shown without a warning under this verdict."""
    return verdict not in ("other_shift", "inconclusive")


def plain(text: object, limit: int = 2000) -> str:
    """Escape control characters, and cut text over `limit` in the middle: names often differ at the end."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
    if len(line) <= limit:
        return line
    tail = (limit - 3) // 2
    return f"{line[: limit - 3 - tail]}...{line[-tail:]}"


def in_words(code: str | None) -> str:
    """Return a verdict, an outcome or a like code as it is read."""
    return plain(code or "").replace("_", " ")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def class_name(label: object) -> str:
    return plain(label, NAME_LIMIT)


def batch_name(batch_id: str) -> str:
    """Shorten a batch's id for display. A logical date at midnight loses its time."""
    return plain(batch_id.removesuffix("T00:00:00+00:00"), 32)


def source_name(source: str) -> str:
    """Shorten a long path to its end, which is what tells one batch from another."""
    parts = source.rstrip("/").split("/")
    return plain(source if " " in source or len(parts) <= 5 else "/".join(["...", *parts[-3:]]), 200)


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if time else MISSING


def is_web_address(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def markdown_text(text: str) -> str:
    """Escape Markdown, and break up what it would turn into a link: reasons hold users' class names."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&#!$])", r"\\\1", plain(text))
    return re.sub(r"(?i)(:(?=//)|www(?=\.)|@)", "\\1\N{WORD JOINER}", escaped)


def aligned(table: Sequence[Sequence[str]], *, left: Container[int] = (0,)) -> list[str]:
    """Return a table as padded lines. The columns in `left` are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[index]) if index in left else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in table
    ]
