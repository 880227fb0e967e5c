"""Messages between the worker and a model's process, whose Python, NumPy and pandas may all differ.

Those libraries' own pickles do not cross versions, so arrays and tables are taken apart into bytes and plain
values. Reading calls nothing but the few names listed here.
"""

from __future__ import annotations

import datetime
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction.training import Rows
from airflow_labelshift.models.outputs import Layout

_PACKAGE = __name__.partition(".")[0]
_ALLOWED = {
    __name__: (
        *("Adjustment", "Refitting"),
        *("_array", "_objects", "_frame", "_categories", "_texts", "_zoned", "_path", "_same", "_instant"),
    ),
    f"{_PACKAGE}.correction.training": ("Rows",),
    f"{_PACKAGE}.models.outputs": ("Answer", "Layout"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
}


@dataclass(frozen=True)
class Adjustment:
    """A request to adjust a model. Everything is in the order of the model's score columns.

    ``labels`` spells each column's class as the model does. ``scores`` and ``chosen``, the column of each
    row's label, are the model's on ``sample``, whose rows may be made up. ``settings`` are the wrapper's:
    the ``transform`` as a dict, and the ``segment``'s column and position among the inputs.
    """

    settings: dict[str, Any]
    labels: list[Any]
    sample: pd.DataFrame
    is_made_up: bool
    scores: NDArray[np.float64]
    chosen: NDArray[np.intp] | None
    layout: Layout | None


@dataclass(frozen=True)
class Refitting:
    """A request to refit a model on ``rows``, whose labels are spelled as the model spells them.

    ``held_out`` are the holdout's features. With ``held_out_labels``, the refit must reproduce its base.
    """

    rows: Rows
    label: str
    held_out: pd.DataFrame
    held_out_labels: NDArray[Any] | None
    scored: bool | None
    train_fn: Callable[[Any, Any, Any], Any] | None
    allow_version_mismatch: bool


def send(stream: BinaryIO, message: Any) -> None:
    """Nothing is written unless all of the message can be."""
    buffer = io.BytesIO()
    _Writer(buffer, protocol=5).dump(message)
    stream.write(buffer.getbuffer())
    stream.flush()


def receive(stream: BinaryIO) -> Any:
    return _Reader(stream).load()


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return _frame, (list(value.columns), [_Column(column) for _, column in value.items()], len(value))
        if isinstance(value, _Column):
            return value.parts()
        if isinstance(value, np.ndarray):
            if value.dtype == object:
                return _objects, (value.ravel().tolist(), value.shape)
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return _array, (pickle.PickleBuffer(flat.data), value.dtype.str, value.shape)
        if isinstance(value, np.generic):
            return _same, (value.item(),)
        if isinstance(value, pd.Timestamp) or value is pd.NaT:
            return _instant, (value.isoformat(),)
        if value is pd.NA:
            return _same, (float("nan"),)
        return (_path, (str(value),)) if isinstance(value, PurePath) else NotImplemented


class _Column:
    def __init__(self, values: Any) -> None:
        self.values = values

    def parts(self) -> tuple[Any, tuple[Any, ...]]:
        values, dtype = self.values, self.values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            names = _Column(pd.Series(dtype.categories))
            return _categories, (values.cat.codes.to_numpy(), names, bool(dtype.ordered))
        if isinstance(dtype, pd.DatetimeTZDtype):
            zone = dtype.tz
            name = getattr(zone, "key", None) or getattr(zone, "zone", None)
            offset = zone.utcoffset(None) or datetime.timedelta()
            instants = values.dt.tz_convert("UTC").dt.tz_localize(None).to_numpy()
            return _zoned, (instants, name or datetime.timezone(offset))
        if isinstance(dtype, pd.StringDtype):  # Most text repeats, and each distinct value is sent once.
            codes, distinct = pd.factorize(values)
            return _texts, (codes, distinct.tolist())
        return _same, (values.to_numpy(),)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} cannot pass between the worker and the model")
        return super().find_class(module, name)


def _array(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    # A model may write into its input.
    return np.frombuffer(data if isinstance(data, bytearray) else bytearray(data), dtype).reshape(shape)


def _objects(values: list[Any], shape: tuple[int, ...]) -> Any:
    array = np.empty(len(values), dtype=object)
    for position, value in enumerate(values):  # In one assignment, lists of one length would become a matrix.
        array[position] = value
    return array.reshape(shape)


def _frame(names: list[Any], columns: list[Any], rows: int) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(names, columns)), index=pd.RangeIndex(rows))


def _categories(codes: Any, names: Any, ordered: bool) -> Any:
    return pd.Categorical.from_codes(codes, categories=pd.Index(names), ordered=ordered)


def _texts(codes: Any, distinct: list[str]) -> Any:
    return np.array([*distinct, None], dtype=object)[codes]  # As this pandas would read them from Parquet.


def _zoned(instants: Any, zone: Any) -> Any:
    return pd.Series(instants).dt.tz_localize("UTC").dt.tz_convert(zone).array


def _instant(text: str) -> Any:
    return pd.Timestamp(text)


def _path(text: str) -> Path:
    return Path(text)


def _same(value: Any) -> Any:
    return value
