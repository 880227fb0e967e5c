"""One spelling for a batch's id, however a file, a database or a caller wrote it."""

import re
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np

from airflow_labelshift.errors import DataError

# A float as Spark and Java write it, with all its digits. A spreadsheet's "2.02401E+07" has lost some.
_JAVA_FLOAT = re.compile(r"\d\.\d+E\d\d?")


def batch_key(batch_id: object) -> str:
    """Return the one spelling of a batch's id. A date or a time is an instant, in UTC by default."""
    time = as_instant(batch_id)
    return time.isoformat() if time else id_text(batch_id)


def id_text(batch_id: object) -> str:
    """Return a batch's id as text. A whole number, which may have been read as a float, is its digits."""
    if isinstance(batch_id, float | np.floating) and abs(np.spacing(batch_id)) > 1:
        raise DataError(
            f"The batch id {batch_id:.0f} was read as a {type(batch_id).__name__}, which cannot tell "
            "such long ids apart. Store the column as text or as whole numbers."
        )
    text = str(float(batch_id) if isinstance(batch_id, np.floating) else batch_id).strip()
    text = f"{Decimal(text):f}" if _JAVA_FLOAT.fullmatch(text) else text
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def as_instant(value: object) -> datetime | None:
    """Return the time that a date, a time or a batch's id names, or None if it names none."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    text = value.isoformat() if isinstance(value, date) else id_text(value).removesuffix(" UTC")
    text = re.sub(r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3", text)
    text += "-01" * bool(re.fullmatch(r"\d{4}-\d\d", text))
    try:
        time = datetime.fromisoformat(text) if not text.isdigit() or len(text) == 8 else None
    except ValueError:
        return None
    return time and (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))
