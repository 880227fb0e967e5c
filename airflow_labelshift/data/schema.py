"""Give each column one type for a whole source."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_labelshift.data.ids import as_ids
from airflow_labelshift.data.source import Chunk, fold, show_names
from airflow_labelshift.data.values import infer_type, learn_decimal_separators, parse
from airflow_labelshift.errors import DataError

_NUMERIC = ("float", "integer", "number")
_PARSED = (*_NUMERIC, "boolean", "datetime", "clock")


class Schema:
    """The types seen so far. They only ever widen, as an integer column does at its first gap or fraction."""

    def __init__(self, declared: Mapping[str, str], *, with_gaps: Collection[str] = ()) -> None:
        self.widened: set[str] = set()
        """Columns whose type differs from the one that earlier chunks were given."""
        self.untyped: set[str] = set()
        self._declared = {name for name, kind in declared.items() if kind != "category"}
        self._categories = declared.keys() - self._declared
        self._kinds: dict[str, str | None] = {name: declared[name] for name in self._declared}
        self._with_gaps = with_gaps
        self._types: dict[str, pa.DataType] = {}
        self._names: list[str] = []
        self._first_place = ""

    def conform(self, chunk: Chunk) -> pa.Table:
        """The chunk in the columns, order and types of those before it."""
        self.untyped |= chunk.untyped
        names = self.match_columns(chunk)
        table = pa.table(
            {
                name: _plain(chunk.table[own], is_id=self._kinds.get(name) == "id")
                for name, own in names.items()
            }
        )
        untyped = frozenset(name for name, own in names.items() if own in chunk.untyped)
        chunk = replace(chunk, table=table, untyped=untyped)

        kinds = {name: self._kind(name, chunk) for name in names}
        texts = [name for name in names if _is_text(table[name].type)]
        learn_decimal_separators(chunk, {name: kinds[name] for name in texts if kinds[name] in _NUMERIC})
        return pa.table(
            {name: self._settle(name, _as_kind(name, kinds[name], chunk), chunk) for name in names}
        )

    def match_columns(self, chunk: Chunk) -> dict[str, str]:
        """Map the first chunk's column names to this one's."""
        found = chunk.table.column_names
        if not self._names:
            self._names, self._first_place = found, chunk.place
        if set(found) == set(self._names):
            return {name: name for name in self._names}
        by_fold = {fold(name): name for name in found}
        if len(found) != len(self._names) or by_fold.keys() != set(map(fold, self._names)):
            raise DataError(
                f"{chunk.place} has the columns {show_names(found)}, but {self._first_place} has "
                f"{show_names(self._names)}. Give every part the same columns."
            )
        return {name: by_fold[fold(name)] for name in self._names}

    def _kind(self, name: str, chunk: Chunk) -> str | None:
        for given, stated in chunk.notation.options.types.items():
            if fold(given) == fold(name) and self._kinds.get(name) != "id":
                return "clock" if (stated, self._kinds.get(name)) == ("datetime", "clock") else stated
        so_far = self._kinds.get(name)
        if name in self._declared or name not in chunk.untyped or so_far == "text":
            return so_far
        kind = self._kinds[name] = infer_type(name, chunk, so_far, is_category=name in self._categories)
        if so_far not in (None, kind) or (kind == "text" and self._types.get(name) == pa.int64()):
            self._kinds[name], self._types[name] = "text", pa.string()
            self.widened.add(name)
        return self._kinds[name]

    def _settle(self, name: str, values: pa.ChunkedArray, chunk: Chunk) -> pa.ChunkedArray:
        before = self._types.get(name)
        settled = values.type if before is None else _wider(before, values.type)
        is_id = self._kinds.get(name) == "id"
        if settled is None and is_id:
            settled = pa.string()
        if settled is None:
            raise DataError(
                f"{chunk.where(0)}: from here column {name!r} is of type {values.type}, but it is {before} "
                f"at the start of {self._first_place}. Give it one type throughout."
            )
        has_gaps = values.null_count or before == pa.null() or name in self._with_gaps
        if has_gaps and not is_id and (pa.types.is_integer(settled) or pa.types.is_boolean(settled)):
            settled = pa.float64()  # as pandas must, to hold NaN
        if before is not None and settled != before:
            self.widened.add(name)
        self._types[name] = settled
        return values if values.type == settled else values.cast(settled, safe=False)


def _as_kind(name: str, kind: str | None, chunk: Chunk) -> pa.ChunkedArray:
    values = chunk.table[name]
    if kind == "id":
        stated = {fold(given): each for given, each in chunk.notation.options.types.items()}
        is_untyped = name in chunk.untyped and stated.get(fold(name)) != "text"
        return as_ids(values, is_untyped=is_untyped, what=f"Column {name!r} of {chunk.place}")
    if kind in _PARSED and _is_text(values.type):
        return parse(name, kind, chunk)
    if kind in ("datetime", "clock") and (
        pa.types.is_integer(values.type)
        or pa.types.is_floating(values.type)
        or pa.types.is_dictionary(values.type)
    ):
        # A number is a time only as its text would be: pandas would take it for nanoseconds.
        return parse(name, kind, replace(chunk, table=pa.table({name: values.cast(pa.string())})))
    if kind == "label" and name in chunk.untyped:
        return pc.replace_substring_regex(values, r"^\s*(-?\d+),0\s*$", r"\1.0")
    if kind is None and name in chunk.untyped:
        return pa.chunked_array([pa.nulls(len(values))])
    if kind == "float" and (pa.types.is_integer(values.type) or pa.types.is_null(values.type)):
        return values.cast(pa.float64(), safe=False)
    if kind == "text" and (pa.types.is_integer(values.type) or pa.types.is_null(values.type)):
        return values.cast(pa.string())
    return values


def _plain(values: pa.ChunkedArray, *, is_id: bool) -> pa.ChunkedArray:
    """Remove the differences between writers that mean nothing to a model."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        text = pa.string() if _is_text(kind.value_type) else kind.value_type
        return values.cast(pa.dictionary(pa.int32(), text, kind.ordered))
    if pa.types.is_decimal(kind):
        if kind.scale == 0:  # Snowflake's and Oracle's integers. As floats, long ids would lose digits.
            with suppress(pa.ArrowInvalid):
                return values.cast(pa.int64())
        if is_id:
            return values
        return values.cast(pa.string()).cast(pa.float64())  # the direct cast can be off in the last digit
    return values.cast(pa.string()) if _is_text(kind) else values


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second:
        return first
    pair = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)]
    if pa.null() in (first, second):
        return second if first == pa.null() else first
    if pa.bool_() in pair and pa.float64() in pair:
        return pa.float64()
    if all(pa.types.is_timestamp(kind) and kind.tz for kind in pair):
        # A driver may give each chunk the offset of its first row.
        pair[1] = pa.timestamp(pair[1].unit, pair[0].tz)
    try:
        schemas = [pa.schema([("column", kind)]) for kind in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())
