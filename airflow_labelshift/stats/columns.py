"""The model's input columns as bounded counts, and the test of which of them moved.

No value that fewer than `LEAST_ROWS` rows share can be read from the counts. Under label shift every column
that predicts the class drifts, but is still a mixture of its classes' tables in the holdout. So a column has
moved only if that mixture does not explain it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from airflow_labelshift.stats.arrays import Floats, Indices, nonnegative_fit, pack, unpack
from airflow_labelshift.stats.tables import Tables, counted_rows

LEAST_ROWS = 20
# Of a column's slots, the first is for gaps, and the second for values that no other slot takes.
MISSING, OTHER, FIRST_VALUE = 0, 1, 2
# Enough to show the shape of a column, and few enough for a holdout of some hundred rows a class.
_RANGES, _COMMON_NUMBERS, _COMMON_TEXTS = 16, 16, 48
# A number that this share of the rows have has a slot to itself. Otherwise a flag that turned from 1 to 60
# would stay in the top range.
_COMMON_SHARE = 0.005
# Single precision must not move a common number out of its slot.
_TIGHT = 1e-6
_LONGEST_TEXT = 100
# A number is summed as lying at most this many times as far from the median as `LEAST_ROWS` others do.
_REACH = 10
_PREFIX, _FORMAT = "column_", 1
# The chance that any column of a batch is named under label shift.
_ALPHA = 0.01
# With enough rows every real column has moved a little. This is about a tenth of the rows changing between
# common values, or half a percent going to values that the holdout never had.
_LEAST_DIVERGENCE = 0.005
_ROUNDS = 6


@dataclass(frozen=True)
class Slots:
    """How one column's values are counted: numbers between `edges`, or else by `texts`."""

    name: str
    edges: tuple[float, ...] | None = None
    texts: tuple[str, ...] = ()

    @classmethod
    def of_numbers(cls, name: str, numbers: Floats) -> "Slots":
        values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        total = counts.sum()
        common = np.argsort(-counts, kind="stable")[:_COMMON_NUMBERS]
        common = common[counts[common] >= max(LEAST_ROWS, _COMMON_SHARE * total)]
        margins = _TIGHT * np.abs(values[common]) + 1e-30
        edges = {*(values[common] - margins), *(values[common] + margins)}
        reached = np.cumsum(np.where(np.isin(np.arange(len(values)), common), 0, counts))
        step = max(total / _RANGES, LEAST_ROWS)
        cuts = np.searchsorted(reached, np.arange(step, reached.max(initial=0) - LEAST_ROWS + 1, step))
        edges |= {_between(values[cut], values[cut + 1]) for cut in cuts if cut + 1 < len(values)}
        return cls(name, edges=tuple(sorted(map(float, edges))))

    @classmethod
    def of_texts(cls, name: str, counts: Mapping[str, int]) -> "Slots":
        common = [text for text, rows in counts.items() if rows >= LEAST_ROWS and len(text) <= _LONGEST_TEXT]
        return cls(name, texts=tuple(sorted(common, key=lambda text: (-counts[text], text))[:_COMMON_TEXTS]))

    def __len__(self) -> int:
        return FIRST_VALUE + (len(self.texts) if self.edges is None else len(self.edges) + 1)

    def of(self, numbers: Floats) -> Indices:
        """Each number's slot. NaN is a gap, and an infinity stands for anything else that is no number."""
        slots = FIRST_VALUE + np.searchsorted(self.edges or (), numbers)
        slots[np.isinf(numbers)], slots[np.isnan(numbers)] = OTHER, MISSING
        return slots

    def span(self, slot: int) -> tuple[float | None, float | None]:
        """The ends of a slot of numbers. They are equal for a common number, and None where it is open."""
        low, high = [None, *(self.edges or ()), None][slot - FIRST_VALUE : slot - FIRST_VALUE + 2]
        if low is not None and high is not None and high - low <= 3 * _TIGHT * abs(high) + 3e-30:
            return (low + high) / 2, (low + high) / 2
        return low, high


def _between(low: float, high: float) -> float:
    """A number with few digits that lies strictly between two values, so that it is neither."""
    middle = low / 2 + high / 2
    short = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((each for each in short if low < each < high), middle)


@dataclass(frozen=True)
class Size:
    """The mean and spread of a column's numbers, and of the logarithms of those that are not 0."""

    mean: float
    spread: float
    log_mean: float | None
    log_spread: float | None

    @classmethod
    def of(cls, sums: Floats) -> "Size | None":
        plain, logs = (_mean_and_spread(*part) for part in (sums[:3], sums[3:]))
        return plain and cls(*plain, *(logs or (None, None)))


def _mean_and_spread(rows: float, total: float, squares: float) -> tuple[float, float] | None:
    if rows < LEAST_ROWS or not np.isfinite(squares):
        return None
    return float(total / rows), float(np.sqrt(max(squares / rows - (total / rows) ** 2, 0)))


def size_sums(numbers: Floats) -> Floats:
    """Return the count, sum and sum of squares of the finite numbers, and then of their logarithms."""
    finite = numbers[np.isfinite(numbers)]
    return np.array([*_clipped_sums(finite), *_clipped_sums(np.log(np.abs(finite[finite != 0])))])


def _clipped_sums(numbers: Floats) -> tuple[float, float, float]:
    """Return the count, sum and sum of squares, with outliers clipped so that the sums do not reveal them."""
    if len(numbers) < 2 * LEAST_ROWS:
        return 0.0, 0.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        middle = np.median(numbers)
        reach = _REACH * np.partition(np.abs(numbers - middle), -LEAST_ROWS)[-LEAST_ROWS]
        kept = numbers.clip(middle - reach, middle + reach)
        return float(len(kept)), kept.sum(), kept @ kept


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """The holdout's columns. `counts` has a row for each slot of each in turn, and a column for each class.

    `sums` has each column's `size_sums`. Of a long holdout, a sample of each class is counted.
    """

    slots: Sequence[Slots]
    counts: Floats
    sums: Floats

    @cached_property
    def parts(self) -> list[slice]:
        """Each column's rows of `counts`."""
        ends = np.cumsum([len(slots) for slots in self.slots])
        return [slice(end - len(slots), end) for slots, end in zip(self.slots, ends, strict=True)]

    def to_bytes(self) -> bytes:
        header = {"slots": [vars(slots) for slots in self.slots]}
        return pack(header, {"counts": self.counts.astype(np.uint32), "sums": self.sums}, version=_FORMAT)

    @classmethod
    def from_bytes(cls, data: bytes) -> "ColumnProfile":
        header, arrays = unpack(data, version=_FORMAT, what="profile of the columns")
        slots = [
            Slots(each["name"], None if each["edges"] is None else tuple(each["edges"]), tuple(each["texts"]))
            for each in header["slots"]
        ]
        return cls(slots, arrays["counts"].astype(np.float64), arrays["sums"])


@dataclass(frozen=True, eq=False)
class ColumnCounts:
    """A batch's rows in each slot of a profile, and each column's `size_sums`.

    A counted row may stand for several. `weights` is the sum of those numbers, and of their squares.
    """

    counts: Floats
    sums: Floats
    weights: Floats

    @property
    def effective_rows(self) -> float:
        return float(self.weights[0] ** 2 / self.weights[1])

    def __add__(self, other: "ColumnCounts") -> "ColumnCounts":
        return ColumnCounts(self.counts + other.counts, self.sums + other.sums, self.weights + other.weights)

    def to_arrays(self) -> dict[str, Floats]:
        return {_PREFIX + name: array for name, array in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats]) -> "ColumnCounts | None":
        own = {
            name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)
        }
        return cls(**own) if own else None


@dataclass(frozen=True, eq=False)
class ColumnMove:
    """A column's share of each slot in the batch, and under the mix on which most columns agree.

    `divergence` is the triangular discrimination between the two, less its noise. It runs from 0 to 1, and
    counts a value that vanishes or appears for more than one that grows. `at_source` are the shares at
    the source mix.
    """

    slots: Slots
    observed: Floats
    expected: Floats
    at_source: Floats
    divergence: float
    pvalue: float
    usual: Size | None
    now: Size | None

    @property
    def distance(self) -> float:
        """The share of the rows that would have to change their value."""
        return float(np.abs(self.observed - self.expected).sum() / 2)


def find_moves(
    profile: ColumnProfile,
    batch: ColumnCounts,
    *,
    starts: Sequence[Floats],
    class_effects: Floats,
    batch_effect: float,
) -> list[ColumnMove]:
    """Return the columns that moved, the furthest first. The search begins at `starts`, the source first."""
    class_rows = profile.counts[profile.parts[0]].sum(axis=0)
    known, observed = class_rows / class_effects, batch.counts / batch.weights[0]
    rows = counted_rows(batch.effective_rows / batch_effect, known)
    # A class of few rows may have any value that the others have, and any class one that nobody had.
    smoothed = profile.counts + profile.counts.sum(axis=1, keepdims=True) / class_rows.sum() + 0.01
    used = (observed > 0) | profile.counts.any(axis=1)
    shares = profile.counts / class_rows
    columns = [
        Tables(shares[at], smoothed[at] / smoothed[at].sum(axis=0), observed[at], known, rows)
        for part in profile.parts
        for at in [part.start + np.flatnonzero(used[part])]
    ]
    mix = min((_robust_mix(columns, start) for start in starts), key=lambda found: found[1])[0]
    moves = []
    for at, (column, part) in enumerate(zip(columns, profile.parts, strict=True)):
        residuals, expected = column.residuals(mix), shares[part] @ mix
        pvalue = float(chdtrc(max(len(column.observed) - 1, 1), residuals.pearson))
        excess = (residuals.standardised**2 - 1) * residuals.errors**2
        divergence = float((excess / np.maximum(column.observed + column.tables @ mix, 1e-12)).sum() / 2)
        if pvalue < _ALPHA / len(columns) and divergence >= _LEAST_DIVERGENCE:
            sizes = Size.of(profile.sums[at]), Size.of(batch.sums[at])
            slot_shares = observed[part], expected, shares[part] @ starts[0]
            moves.append(ColumnMove(profile.slots[at], *slot_shares, divergence, pvalue, *sizes))
    return sorted(moves, key=lambda move: -move.divergence)


def _robust_mix(columns: Sequence[Tables], mix: Floats) -> tuple[Floats, float]:
    """Return the mix near `mix` that most columns fit, and its loss. A broken column biases the scores' mix.

    A column's loss is the logarithm of its statistic, so the worse it fits, the less weight it has.
    """
    tables, smoothed, observed = (
        np.concatenate([getattr(column, name) for column in columns])
        for name in ("tables", "smoothed", "observed")
    )
    owners = np.repeat(np.arange(len(columns)), [len(column.observed) for column in columns])
    cells, known, rows = np.bincount(owners), columns[0].class_rows, columns[0].rows
    for remaining in range(_ROUNDS, -1, -1):
        variances = (smoothed @ mix + observed) / 2 * (1 / rows + (mix**2 / known).sum())
        residuals = observed - tables @ mix
        dispersions = np.bincount(owners, residuals**2 / variances) / cells
        if remaining:
            scale = 1 / np.sqrt(variances * (1 + dispersions)[owners])
            solved = nonnegative_fit(tables * scale[:, None], observed * scale)
            mix = solved / solved.sum() if solved.any() else mix
    return mix, float(cells @ np.log1p(dispersions))
