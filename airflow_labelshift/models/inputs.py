"""Turning a table into the input that a model gets when it is served."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.types import DataType, Schema

from airflow_labelshift.correction.structure import first_readers, is_a, library_of
from airflow_labelshift.errors import DataError
from airflow_labelshift.internals import apply_signature
from airflow_labelshift.segment_keys import segment_key

_TYPE_NAMES = {
    DataType.string: "text",
    DataType.integer: "integer",
    DataType.long: "integer",
    DataType.float: "float",
    DataType.double: "float",
    DataType.boolean: "boolean",
    DataType.datetime: "clock",
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_FLAG_SPELLINGS = ((False, True), ("false", "true"), ("False", "True"), ("FALSE", "TRUE"))
_UNSEEN = "a category that no model has seen"
# A tree may ask for a category in only some rows.
_ROWS_OF_A_VALUE, _PROBED_ROWS = 100, 2000
_GRAPH_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(string)": "object"}


def input_columns(schema: Schema | None, raw: Any) -> list[str] | None:
    """The names of the model's features, from its signature or else from the estimator."""
    if schema is not None and schema.has_input_names():
        return [str(name) for name in schema.input_names()]
    return None if schema is not None and schema.is_tensor_spec() else _fitted_names(raw)


def input_types(schema: Schema | None) -> dict[str, str]:
    """The kind of value in each column that the signature names."""
    if schema is None or schema.is_tensor_spec() or not schema.has_input_names():
        return {}
    return {
        str(name): _TYPE_NAMES[kind]
        for name, kind in zip(schema.input_names(), schema.input_types())
        if isinstance(kind, DataType) and kind in _TYPE_NAMES
    }


def is_optional(spec: Any) -> bool:
    """MLflow 2.10 replaced `optional` with `required`."""
    return not spec.required if hasattr(spec, "required") else bool(getattr(spec, "optional", False))


def as_graph_input(frame: pd.DataFrame, session: Any) -> Any:
    """For an ONNX graph. Given a table, MLflow would flatten a matrix of probabilities to one column."""
    wanted = session.get_inputs()

    def tensor(part: pd.DataFrame, spec: Any) -> Any:
        values = part.to_numpy(dtype=_GRAPH_TYPES.get(spec.type))
        return values.ravel() if len(spec.shape) == 1 else values

    if len(wanted) == 1:
        return tensor(frame, wanted[0])
    named = select(frame, [spec.name for spec in wanted], [])
    return {spec.name: tensor(named[[spec.name]], spec) for spec in wanted}


def respells_names(raw: Any) -> bool:
    """Whether only LightGBM sees the columns as they are given."""
    return all(library_of(reader) == "lightgbm" for reader in first_readers(raw))


def already_fits(frame: pd.DataFrame, schema: Schema) -> bool:
    """Whether the frame has just the signature's columns, all numbers of the declared types."""
    if schema.is_tensor_spec() or list(frame.columns) != schema.input_names():
        return False
    return all(
        isinstance(kind, DataType) and found.kind in "biuf" and found == kind.to_numpy()
        for found, kind in zip(frame.dtypes, schema.input_types())
    )


def select(frame: pd.DataFrame, columns: list[str] | None, optional: list[str]) -> pd.DataFrame:
    """The model's columns, in the model's order."""
    if columns is None:
        return frame
    present = {str(name).replace(" ", "_"): name for name in frame.columns}
    present |= {str(name): name for name in frame.columns}
    if missing := [name for name in columns if name not in present and name not in optional]:
        raise DataError(
            f"The model needs the columns {missing}, but the data has only {list(frame.columns)}."
        )
    names = [name for name in columns if name in present]
    return frame[[present[name] for name in names]].set_axis(names, axis=1)


def cast(frame: pd.DataFrame, schema: Schema | None) -> Any:
    """Give each column the signature's type, as a model server does to a request."""
    if schema is None:
        return frame
    if schema.is_tensor_spec():
        return _as_tensors(frame, schema)
    if not schema.has_input_names():
        _check_width(frame, len(schema.inputs))
    names = schema.input_names() if schema.has_input_names() else frame.columns
    columns = {
        name: _cast_column(frame[str(name) if schema.has_input_names() else name], kind)
        for name, kind in zip(names, schema.input_types())
        if name in frame or str(name) in frame
    }
    return pd.DataFrame(columns, copy=False)


def enforce(data: Any, metadata: Model) -> Any:
    try:
        return apply_signature(data, metadata)
    except MlflowException as error:
        raise DataError(f"The data does not fit the model's signature: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """An error's message, without the feature rows that MLflow quotes in it."""
    text = str(error)
    return text.rpartition("'. Error: ")[2] if text.startswith("Failed to enforce schema") else text


def as_fitted(data: Any, raw: Any) -> Any:
    """Match what the estimator saw in training: a table or a bare array."""
    if not isinstance(data, pd.DataFrame) or raw is None:
        return data
    if _fitted_names(raw) is not None:
        return data
    if width := getattr(raw, "n_features_in_", None):
        _check_width(data, width)
    numeric = all(dtype.kind in "biuf" for dtype in data.dtypes)
    return data.to_numpy() if width and numeric else data


def with_known_gaps(data: pd.DataFrame, gaps: list[Any]) -> pd.DataFrame:
    """Missing text is None or NaN, by the version of pandas and the file's format. An encoder knows one."""
    if len(gaps) != 1:
        return data
    texts = [
        name
        for name, column in data.items()
        if pd.api.types.infer_dtype(column) in ("string", "boolean") and column.hasnans
    ]
    data = data.copy(deep=False)
    for name in texts:
        data[name] = data[name].astype(object).where(data[name].notna(), gaps[0])
    return data


def as_known_categories(frame: pd.DataFrame, categories: dict[str, list[Any]]) -> pd.DataFrame:
    """Give each column the type of the categories that the model knows, for which 7 is not "7"."""
    changed = {}
    for name in categories.keys() & set(frame.columns):
        known = [each for each in categories[name] if not pd.isna(each)]
        try:
            codes, found = pd.factorize(frame[name])
        except (TypeError, NotImplementedError):
            raise DataError(
                f"Column {name!r} holds lists or objects, but the model takes categories."
            ) from None
        if len(found) and known and _kind(found) != _kind(known):
            gap = None if any(each is None for each in categories[name]) else np.nan
            values = np.array([*_matched(list(found), known, name), gap], dtype=object)
            column = pd.Series(values[codes], index=frame.index, dtype=object)
            changed[name] = column if (codes < 0).any() else column.infer_objects()
    return frame.assign(**changed) if changed else frame


def _kind(values: Any) -> str:
    return str(pd.api.types.infer_dtype(list(values)))


def _matched(found: list[Any], known: list[Any], name: str) -> list[Any]:
    """The known category that each value spells, or else the value as a new one of their type."""
    by_key: dict[Any, list[Any]] = {}
    for each in known:
        by_key.setdefault(_category_key(each), []).append(each)
    are_text, matched = any(isinstance(each, str) for each in known), []
    for value, key in zip(found, map(_category_key, found)):
        same = [value] if value in by_key.get(key, ()) and isinstance(value, str) else by_key.get(key, [])
        if len(same) > 1 or (not same and isinstance(key, str) and not are_text):
            held = "text that is no number" if isinstance(value, str) else "numbers"
            raise DataError(
                f"Column {name!r} holds {held}, but the model knows its categories as {_kind(known)} values, "
                "and they cannot be matched. Store the column as it was in training."
            )
        matched.append(same[0] if same else str(key) if are_text else key)
    return matched


def _category_key(value: Any) -> Any:
    """The number, time or else text that a value stands for, so that 1.0, "01" and True have one key."""
    text = segment_key(value)
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    with suppress(ValueError):
        return pd.Timestamp(text) if re.match(r"\d{4}-\d\d-\d\d", text) else text
    return text


def in_known_spelling(frame: pd.DataFrame, name: Any, ask: Callable[[pd.DataFrame], Any]) -> pd.DataFrame:
    """Respell a column, "true" as True or "07" as 7, if the model knows only the other spelling.

    CatBoost lists no categories, but it knows those that ``ask`` scores otherwise than an unseen one.
    """
    column = frame[name]
    if pd.api.types.infer_dtype(column) not in ("string", "boolean", "categorical"):
        return frame
    found = pd.Series(column.dropna().unique(), dtype=object)
    texts = found.astype(str).str.strip().str.lower().set_axis(found)
    flags, codes = (texts[texts.str.fullmatch(each)] for each in ("true|false", r"[-+]?\d+(\.0*)?"))
    spellings: list[dict[Any, Any]] = [
        {value: each[text == "true"] for value, text in flags.items()} for each in _FLAG_SPELLINGS
    ]
    spellings.append({value: int(text.partition(".")[0]) for value, text in codes.items()})

    def with_values(rows: pd.DataFrame, values: Any) -> pd.DataFrame:
        rows = rows.copy(deep=False)
        rows[name] = values
        return rows

    for spelling in spellings:
        # To CatBoost, 7 is "7", but True is not "True".
        changed = [old for old, new in spelling.items() if old != (str(new) if type(new) is int else new)]
        if not changed:
            continue
        rows = frame[column.isin(changed)].groupby(name, observed=True).head(_ROWS_OF_A_VALUE)[:_PROBED_ROWS]
        tried = (_UNSEEN, rows[name], [spelling[value] for value in rows[name]])
        try:
            unseen, as_it_is, respelled = (ask(with_values(rows, values)) for values in tried)
        except Exception:  # The column is not one of its categories.
            return frame
        if np.array_equal(as_it_is, unseen) and not np.array_equal(respelled, unseen):
            if len(set(spelling.values())) < len(spelling):
                raise DataError(
                    f"Column {name!r} spells a category in several ways, such as {changed[0]!r}, and "
                    "CatBoost does not show whether it learnt them as one. Spell them alike, or log the "
                    "model with a signature."
                )
            return with_values(frame, column.astype(object).map(dict(zip(found, found)) | spelling))
    return frame


def may_be_documents(data: Any, raw: Any) -> bool:
    """Whether the data is one column of text, for an estimator that records no table from its training."""
    if not isinstance(data, pd.DataFrame) or data.shape[1] != 1 or data.dtypes.iloc[0].kind != "O":
        return False
    return raw is not None and _fitted_names(raw) is None and not getattr(raw, "n_features_in_", None)


def lossy_columns(frame: pd.DataFrame) -> tuple[list[Any], list[Any]]:
    """The columns of zoned times and of categories, which no signature can record."""
    zoned, categories = (
        [name for name, dtype in frame.dtypes.items() if isinstance(dtype, kind)]
        for kind in (pd.DatetimeTZDtype, pd.CategoricalDtype)
    )
    return zoned, categories


def with_stored(data: pd.DataFrame, stored: pd.DataFrame, names: list[Any]) -> pd.DataFrame:
    """``data`` with those columns as they were before any cast."""
    restored = data.copy(deep=False)
    for name in data.columns:
        if (own := name if name in names else str(name)) in names:
            restored[name] = stored[own].array
    return restored


def _fitted_names(raw: Any) -> list[str] | None:
    """A wrapper may have no names, or copy those that LightGBM respelled, so its parts go first."""
    readers = sorted(first_readers(raw), key=lambda reader: library_of(reader) == "lightgbm")
    return _own_names(readers[0]) or _own_names(raw)


def _own_names(raw: Any) -> list[str] | None:
    if is_a(raw, "Booster"):
        names = raw.feature_name() if library_of(raw) == "lightgbm" else raw.feature_names
    else:
        names = getattr(raw, "feature_names_in_", getattr(raw, "feature_names_", None))
    if names is None or not len(names):
        return None
    names = [str(name) for name in names]
    # LightGBM and CatBoost invent names for the columns of a bare array.
    invented = any(names == [f"{prefix}{i}" for i in range(len(names))] for prefix in ("Column_", ""))
    return None if invented else names


def _check_width(frame: pd.DataFrame, width: int) -> None:
    if frame.shape[1] != width:
        raise DataError(
            f"The model takes {width} unnamed features, but the data has {frame.shape[1]} columns: "
            f"{list(frame.columns)[:20]}. Supply just the features, in their training order, or log the "
            "model with a signature that names them."
        )


def _as_tensors(frame: pd.DataFrame, schema: Schema) -> Any:
    def tensor(values: Any, spec: Any) -> Any:
        try:
            if values.dtype == object and np.ndim(values.flat[0]):
                values = np.stack(list(values.ravel()))
            return values.astype(spec.type).reshape(len(frame), *spec.shape[1:])
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The model takes a tensor {spec}, which the columns {list(frame.columns)[:20]} do not "
                f"make: {error}. Supply just the features, in their training order."
            ) from None

    if schema.has_input_names():
        return {spec.name: tensor(frame[spec.name].to_numpy(), spec) for spec in schema.inputs}
    return tensor(frame.to_numpy(), schema.inputs[0])


def _cast_column(values: pd.Series, kind: Any) -> pd.Series:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(np.asarray(values), index=values.index, name=values.name)
    name = _TYPE_NAMES.get(kind) if isinstance(kind, DataType) else None
    if name is None or values.dtype == kind.to_numpy():
        return values
    if name == "text":
        # A column with no values at all is read as numbers.
        return values.astype(object) if values.dtype.kind == "f" and values.isna().all() else values
    if name == "integer" and (gaps := int(values.isna().sum())):
        raise DataError(
            f"Column {values.name!r} has {gaps} missing values, but the model's signature declares it as "
            f"{kind.name}, so serving refuses such rows too. Fill the gaps, or declare it as double."
        )
    if name == "boolean" and values.isna().any():
        flags = _convert(values.fillna(False if values.dtype == object else 0), kind, exact=True)
        return flags.astype(object).where(values.notna(), None)
    return _convert(values, kind, exact=name in ("integer", "boolean"))


def _convert(values: pd.Series, kind: DataType, *, exact: bool) -> pd.Series:
    try:
        if kind == DataType.datetime:
            return pd.to_datetime(values, utc=True).dt.tz_localize(None)
        numbers = pd.to_numeric(values)
        converted = numbers.astype(kind.to_numpy())
        if not exact or (converted == numbers).all():
            return converted
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"Column {values.name!r} holds {values.dtype} values that are not all of the type {kind.name}, "
        "which the model's signature declares. Convert the column, or correct the signature."
    )
