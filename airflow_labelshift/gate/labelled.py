"""The event of a batch's labels arriving, and how the batch that they belong to is known."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
from scipy.special import ndtri

from airflow_labelshift.errors import DataError
from airflow_labelshift.gate.events import BatchRecord, Numbers, Place
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.stats.labelled import KeptRows

# The batches whose rows are kept. With fewer, a weekly cycle in daily batches would pass for a drift.
KEPT_BATCHES = 24
# The chance of calling a fair sample unfair. Its labels are then lost, so this is small.
UNFAIR_ALPHA = 0.001
# A float as Spark and Java write it, with all its digits. A spreadsheet's "2.02401E+07" has lost some.
_JAVA_FLOAT = re.compile(r"\d\.\d+E\d\d?")


@dataclass(frozen=True, eq=False, kw_only=True)
class Labelled:
    """Labels of a batch arrived, or were revised. It replaces the batch's earlier event.

    Attributes
    ----------
    record
        The batch as the gate assessed it. Where it never did, `is_assessed` is False and the labelled rows
        stand for the batch.
    spellings, digest
        The batch's ids in the source of labels, none if an audit brought them; and a checksum of its rows.
    prevalence, variance
        The labels' estimate of the batch's mix.
    skew
        How far the rows' mean scores lie from the batch's, in standard errors. Empty if all are labelled.
    expected_loss
        The base's log-loss at that mix, were it label shift and corrected for.
    """

    record: BatchRecord
    is_assessed: bool
    place: Place
    classes: tuple[Label, ...]
    spellings: tuple[str, ...] = ()
    digest: str = ""
    count: int
    outcome: AuditOutcome
    prevalence: Numbers
    variance: Numbers
    skew: Numbers
    expected_loss: float
    rows: KeptRows | None

    @property
    def key(self) -> str:
        return batch_key(self.record.batch_id)

    def in_order_of(self, classes: Sequence[Label]) -> "Labelled | None":
        if self.classes == tuple(classes):
            return self
        if (order := order_by_name(self.classes, classes)) is None:
            return None
        figures = (self.prevalence, self.variance, self.skew)
        prevalence, variance, skew = (tuple(old[at] for at in order if old) for old in figures)
        moved = replace(self, prevalence=prevalence, variance=variance, skew=skew, classes=tuple(classes))
        return replace(
            moved, record=self.record.reordered(order), rows=self.rows and self.rows.reordered(order)
        )


def merged(events: Iterable[Labelled], *, batches: int) -> list[Labelled]:
    """The last event of each of the latest `batches`, oldest first. Only the newest keep their rows."""
    latest = sorted({event.key: event for event in events}.values(), key=lambda event: event.place)
    latest = latest[-max(batches, KEPT_BATCHES) :]
    kept = [event for event in latest if event.rows][-KEPT_BATCHES:]
    return [event if event in kept or not event.rows else replace(event, rows=None) for event in latest]


def fair(events: Sequence[Labelled]) -> list[Labelled]:
    """Those whose rows may stand for their batch.

    A way of choosing rows that is a little unfair passes on each batch alone, but not on all together, nor
    beside the last few, each of which counts half as much as the next.
    """
    doubted, total, spread = set(), 0.0, 0.0
    for event in (event for event in events if event.skew):
        total, spread = total / 2 + np.array(event.skew), spread / 4 + 1
        if np.abs(total).max() > skew_limit(len(event.skew)) * np.sqrt(spread):
            doubted.add(event.key)
    kept = [event for event in events if event.rows]
    # Those that failed narrowly count too, or the luckiest would be left to vouch for each other.
    partial = [event.skew for event in events[-KEPT_BATCHES:] if event.skew]
    skews = np.array([skew for skew in partial if np.abs(skew).max() < skew_limit(len(skew))])
    if len(skews) and np.abs(skews.sum(axis=0)).max() > skew_limit(skews.shape[1]) * np.sqrt(len(skews)):
        return [event for event in kept if not event.skew]
    return [event for event in kept if event.key not in doubted]


def lacks_a_class(shares: Floats, expected: Floats, rows: float) -> bool:
    """Whether a class is absent from rows that, by the `expected` mix, were all but sure to have one."""
    return bool(((shares == 0) & (rows * expected > -np.log(UNFAIR_ALPHA))).any())


def skew_limit(n_classes: int) -> float:
    return float(-ndtri(UNFAIR_ALPHA / 2 / (n_classes if n_classes > 2 else 1)))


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
