"""From a table's columns to counts: the holdout's profile, and a batch's counts in its slots."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api import types

from airflow_labelshift.data.source import fold
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.columns import (
    FIRST_VALUE,
    LEAST_ROWS,
    MISSING,
    OTHER,
    ColumnCounts,
    ColumnProfile,
    Slots,
    size_sums,
)

MOST_COLUMNS = 1_000
# Columns times classes, which bounds the stored profile.
_MOST_TABLES = 20_000
# What the sample of the holdout may hold. Each class gets an equal part of the rows.
_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 10_000_000
# Of a longer chunk this many rows are counted. More would add time and no power, which the holdout limits.
_COUNTED_ROWS = 16_384
_SEED = 0
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}")


class HoldoutSample:
    """A random sample of each label's rows, of a size that does not grow with the holdout."""

    def __init__(self) -> None:
        self._random, self._seen = np.random.default_rng(_SEED), 0
        self._features = self._rows = pd.DataFrame()

    def add(self, features: pd.DataFrame, labels: pd.Series) -> None:
        features = features.iloc[:, :MOST_COLUMNS].set_axis(range(self._seen, self._seen + len(features)))
        rows = pd.DataFrame({"label": labels.to_numpy(), "turn": self._random.random(len(features))})
        rows = rows.set_axis(features.index)
        if self._seen:
            rows, features = pd.concat([self._rows, rows]), pd.concat([self._features, features])
        self._seen += len(labels)
        budget = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(features.shape[1], 1))
        if len(rows) > budget:
            each = max(budget // rows["label"].nunique(), LEAST_ROWS)
            rows = rows.sort_values("turn").groupby("label", sort=False, observed=True).head(each)
        self._rows, self._features = rows, features.loc[rows.index]

    def profile(self, labels: Indices, n_classes: int) -> ColumnProfile | None:
        """`labels` are the class positions of all the rows that were added."""
        features, kept = self._features.iloc[:, : _MOST_TABLES // n_classes], labels[self._features.index]
        if features.columns.empty:
            return None
        # A class that the sample thinned must count for its true share in a column's usual size.
        ratios = np.bincount(labels, minlength=n_classes) / np.bincount(kept, minlength=n_classes)
        is_typical = self._random.random(len(kept)) < (ratios / ratios.max())[kept]
        slots, counts, sums = [], [], []
        for name, column in features.items():
            slots.append(_slots_for(str(name), column))
            positions, numbers = _locate(slots[-1], column)
            table = np.bincount(positions * n_classes + kept, minlength=len(slots[-1]) * n_classes)
            counts.append(table.reshape(-1, n_classes))
            sums.append(size_sums(numbers[is_typical]))
        return ColumnProfile(slots, np.concatenate(counts).astype(np.float64), np.array(sums))


def count_columns(profile: ColumnProfile, frame: pd.DataFrame) -> ColumnCounts:
    """A column that the frame lacks is missing in every row."""
    rows = len(frame)
    if rows > _COUNTED_ROWS:
        frame = frame.take(np.sort(np.random.default_rng(_SEED).choice(rows, _COUNTED_ROWS, replace=False)))
    names = {fold(str(name)): name for name in frame} | {str(name): name for name in frame}
    counts, sums, weight = [], [], rows / max(len(frame), 1)
    for slots in profile.slots:
        name = names.get(slots.name, names.get(fold(slots.name)))
        column = pd.Series(np.full(len(frame), np.nan)) if name is None else frame[name]
        positions, numbers = _locate(slots, column)
        counts.append(np.bincount(positions, minlength=len(slots)))
        sums.append(size_sums(numbers))
    return ColumnCounts(
        np.concatenate(counts, dtype=np.float64) * weight,
        np.array(sums) * weight,
        np.array([rows, rows * weight]),
    )


def _slots_for(name: str, column: pd.Series) -> Slots:
    """A time or a running number always moves on, so only its gaps are counted."""
    kind = types.infer_dtype(column.cat.categories if column.dtype == "category" else column)
    if kind in ("floating", "integer", "mixed-integer-float", "decimal", "boolean"):
        numbers = _numbers(column.sort_index())
        return (
            Slots(name)
            if (numbers[1:] > numbers[:-1]).all() and kind == "integer"
            else Slots.of_numbers(name, numbers)
        )
    if kind not in ("string", "mixed-integer"):
        return Slots(name)
    codes, texts = _texts(column)
    if all(_DATE.match(text) for text in texts if text.strip()):
        return Slots(name)
    counts = pd.Series(np.bincount(codes[codes >= 0], minlength=len(texts))).groupby(list(texts)).sum()
    return Slots.of_texts(name, {str(text): rows for text, rows in counts.items() if str(text).strip()})


def _locate(slots: Slots, column: pd.Series) -> tuple[Indices, Floats]:
    """Each row's slot, and its number if the column is one of numbers."""
    if slots.edges is not None:
        numbers = _numbers(column)
        return slots.of(numbers), numbers
    none = np.full(len(column), np.nan)
    if not slots.texts and types.infer_dtype(column) != "string":
        return np.where(column.isna(), MISSING, OTHER), none
    codes, texts = _texts(column)
    spell = str.title if column.dtype == bool else str  # The text true is read from a CSV as True.
    known = {spell(text): slot for slot, text in enumerate(slots.texts, FIRST_VALUE)}
    # A gap has the code -1, and so takes the last entry.
    by_code = [*(known.get(text, OTHER) if text.strip() else MISSING for text in texts), MISSING]
    return np.array(by_code)[codes], none


def _numbers(column: pd.Series) -> Floats:
    """NaN for a gap, and infinity for any other value that is no number."""
    if types.is_numeric_dtype(column):
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isnan(numbers) & column.notna().to_numpy(), np.inf, numbers)


def _texts(column: pd.Series) -> tuple[Indices, Sequence[str]]:
    if column.dtype == object and types.infer_dtype(column) != "string":  # A list cannot be hashed.
        column = column.map(lambda value: value if types.is_scalar(value) else str(value))
    codes, values = pd.factorize(column)
    # Codes of digits turn into floats in a file that has gaps among them.
    return codes, [str(value).removesuffix(".0" * isinstance(value, float)) for value in values]
