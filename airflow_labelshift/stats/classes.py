"""Which classes there are, and which of them each label names."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.stats.arrays import Indices

Label = str | int | float | bool

MAX_CLASSES = 1024

# No leading zeros, signs or exponents: "007" and "1e3" are codes, not numbers.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_TRUTH = {"true": True, "false": False}
YES, NO = ("true", "t", "yes", "y", "on"), ("false", "f", "no", "n", "off")
_SHOWN = 10


def resolve_classes(y_true: Any, classes: Iterable[Any] | None = None) -> tuple[Label, ...]:
    """`classes` as plain Python values; by default the sorted labels of `y_true`."""
    if classes is not None:
        return _checked(classes)
    values, _ = distinct_labels(y_true, what="The holdout's labels")
    if len(values) < 2:
        raise DataError(
            f"The holdout's labels hold only {show(values)}. Use a holdout with rows of every class, "
            "and of two classes at least."
        )
    if all(isinstance(value, float) for value in values) and len(values) > 20 and _any_fractional(values):
        raise DataError(
            f"The holdout's labels are continuous ({show(values)}), as a regressor's are. "
            "Label shift needs a classifier, and a column of class labels."
        )
    return _checked(sort_labels(values))


def classes_from_text(texts: Iterable[str], *, may_be_numbers: bool = True) -> tuple[Label, ...]:
    """The classes behind labels read as text, in the order that a model trained on them would use.

    Of several spellings of a class, the first is kept.
    """
    spellings: dict[str, str] = {}
    for text in texts:
        spellings.setdefault(_fold(text), text.strip())
    parsed = [_parse(text) for text in spellings.values()]
    numbers = {value for value in parsed if value is not None}
    if None in parsed or not may_be_numbers:
        return tuple(sorted(spellings.values()))
    return tuple(sorted(numbers))


def encode_labels(labels: Any, classes: Sequence[Label], *, what: str) -> Indices:
    """The position in `classes` of each label. `what` names the labels in an error."""
    values, inverse = distinct_labels(labels, what=what)
    positions = match_labels(values, classes)
    unknown = [value for value, position in zip(values, positions, strict=True) if position < 0]
    if not unknown:
        return np.array(positions, dtype=np.intp)[inverse]
    if _any_fractional(unknown):
        raise DataError(
            f"{_sentence(what)} hold continuous values ({show(unknown)}), not the classes {show(classes)}. "
            "A regressor cannot be measured; a classifier's probabilities need one column per class."
        )
    raise DataError(
        f"{_sentence(what)} hold {show(sort_labels(unknown))}, but the classes are {show(classes)}. "
        "Use the same labels in the data and the model, and a holdout with rows of every class."
    )


def has_label(column: NDArray[Any]) -> NDArray[np.bool_]:
    if column.dtype.kind in "biuf":
        return np.asarray(column == column)
    return np.array([not is_missing(value) for value in column.tolist()], dtype=bool)


def positive_index(classes: Sequence[Label], positive_class: Label | None) -> int:
    """The position of the positive class: the last, unless one is named."""
    if positive_class is None:
        return len(classes) - 1
    (position,) = match_labels([_plain(positive_class)], classes)
    if position < 0:
        raise ConfigurationError(f"positive_class is {positive_class!r}; it must be one of {show(classes)}.")
    return position


def distinct_labels(labels: Any, *, what: str) -> tuple[list[Label], Indices]:
    """The distinct labels as plain values, and each row's position among them."""
    values, inverse = factorise(as_column(labels, what=what), what=what)
    if len(values) > 4 * MAX_CLASSES:  # Leaves room for several spellings of each class.
        raise DataError(
            f"{_sentence(what)} hold {len(values):,} distinct values ({show(values[:3])}, ...), and at most "
            f"{MAX_CLASSES:,} classes are supported. A regressor's output or an id cannot be measured; "
            "a classifier's probabilities need one column per class."
        )
    return [_plain(value) for value in values], inverse


def as_array(values: Any) -> NDArray[Any]:
    """Convert to an array, keeping the types of a list's mixed values: NumPy would turn NaN into "nan"."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(
            "The rows have unequal lengths. Give one label, or one probability per class, for each row; "
            "multi-label models are not supported."
        ) from error
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        return np.asarray(values, dtype=object)
    return array


def as_column(values: Any, *, what: str) -> NDArray[Any]:
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise DataError(
            f"{_sentence(what)} have shape {array.shape}, but one value per row is needed. "
            "Multi-label and one-hot targets are not supported."
        )
    return array


def factorise(column: NDArray[Any], *, what: str, may_be_missing: bool = False) -> tuple[list[Any], Indices]:
    """The distinct values and each row's position among them."""
    if column.dtype.kind in "biufmM":
        unique = np.unique(column)
        values, inverse = unique.tolist(), np.searchsorted(unique, column)
    else:
        values, inverse = _factorise_objects(column.tolist(), what)
    missing = np.array([is_missing(value) for value in values], dtype=bool)
    if missing.any() and not may_be_missing:
        raise DataError(
            f"{_sentence(what)} are missing in {missing[inverse].sum():,} of {len(column):,} rows. "
            "Fill them in, or leave those rows out."
        )
    return values, inverse


def sort_labels(values: Iterable[Label]) -> list[Label]:
    return sorted(values, key=lambda value: (isinstance(value, str), value))


def show(values: Sequence[Any]) -> str:
    """A short list of labels for a message."""
    more = f" and {len(values) - _SHOWN:,} more" if len(values) > _SHOWN else ""
    return f"[{', '.join(repr(value)[:60] for value in values[:_SHOWN])}]{more}"


def _factorise_objects(rows: list[Any], what: str) -> tuple[list[Any], Indices]:
    try:
        positions = {value: position for position, value in enumerate(dict.fromkeys(rows))}
    except TypeError as error:
        raise DataError(
            f"{_sentence(what)} hold collections, but one value per row is needed. "
            "Multi-label models are not supported."
        ) from error
    return list(positions), np.fromiter(map(positions.__getitem__, rows), np.intp, len(rows))


def _checked(classes: Iterable[Any]) -> tuple[Label, ...]:
    if isinstance(classes, str | set | frozenset) or not isinstance(classes, Iterable):
        raise ConfigurationError(f"classes is {classes!r}; it must be a list, in the order of the columns.")
    plain = tuple(_plain(value) for value in classes)
    if len(plain) > MAX_CLASSES:
        raise DataError(
            f"There are {len(plain):,} classes, and at most {MAX_CLASSES:,} are supported. "
            "Group the classes, or check that the label is not a regressor's target or an id."
        )
    if len(set(plain)) < max(len(plain), 2):
        raise ConfigurationError(f"The classes are {show(plain)}; two or more are needed, none repeated.")
    return plain


def match_labels(values: Sequence[Label], classes: Sequence[Label]) -> list[int]:
    """Each value's position among the classes, or -1: exactly, else by a spelling that fits only one."""
    exact = {label: position for position, label in enumerate(classes)}
    if all(value in exact for value in values):
        return [exact[value] for value in values]
    loose: dict[Label, int] = {}
    for position, label in enumerate(classes):
        key = _loose_key(label)
        loose[key] = -1 if key in loose else position
    # Where the classes are a yes and a no, any spelling of those names them.
    sides = [1 if key in YES else 0 if key in NO else key for key in loose]
    if len(classes) == 2 and set(sides) == {0, 1}:
        for side, words in enumerate((NO, YES)):
            loose |= dict.fromkeys((side, *words), sides.index(side))
    return [exact.get(value, loose.get(_loose_key(value), -1)) for value in values]


def order_by_name(stored: Sequence[Label], classes: Sequence[Label]) -> list[int] | None:
    """For each of `classes`, its position among `stored`. None if they are not the same classes."""
    order = match_labels(classes, stored)
    return order if sorted(order) == list(range(len(stored))) else None


def _loose_key(label: Label) -> Label:
    """Return a key that all spellings of a label share, such as " Yes" and "yes", or "1.0" and 1."""
    if not isinstance(label, str):
        return label
    number = _parse(label)
    return _fold(label) if number is None else number


def _parse(text: str) -> int | float | bool | None:
    folded = _fold(text)
    if not _NUMBER.fullmatch(folded):
        return _TRUTH.get(folded)
    whole, _, fraction = folded.partition(".")
    return float(folded) if fraction.strip("0") else int(whole)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _plain(value: Any) -> Label:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, Decimal):
        value = float(value)
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise DataError(f"{value!r} cannot be a class label. Use text, whole or finite numbers, or booleans.")


def is_missing(value: Any) -> bool:
    # pandas' NA has no truth value, and this layer does not import pandas.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _any_fractional(values: Sequence[Label]) -> bool:
    return any(isinstance(value, float) and not value.is_integer() for value in values)


def _sentence(what: str) -> str:
    return what[:1].upper() + what[1:]
