"""Row ids as people store them: as whole numbers, as text, or as the floats that a gap turned them into."""

import unicodedata
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_labelshift.decision.batch_ids import id_text
from airflow_labelshift.errors import DataError

_WHOLE = r"^-?(\d{1,18}|[0-8]\d{18}|9[01]\d{17}|92[01]\d{16}|922[0-2]\d{15})$"
_GROUPED = r"^[1-9]\d{0,2}([.,' \x{a0}\x{202f}]\d{3})+$"
_UUID = r"^[[:xdigit:]]{8}(-?[[:xdigit:]]{4}){3}-?[[:xdigit:]]{12}$"
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
# Enough ids to show every kind of character that they have.
_SAMPLE = 100
_EXACT_UP_TO = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}


def as_ids(values: pa.ChunkedArray, *, is_untyped: bool, what: str) -> pa.ChunkedArray:
    """Return the ids as whole numbers if they were stored as such, or else as text without padding.

    `is_untyped` text, as that of a CSV file, counts as numbers unless that would lose a leading zero.
    """
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if values.type in _EXACT_UP_TO:
        if (pc.max(pc.abs(values)).as_py() or 0) >= _EXACT_UP_TO[values.type]:
            raise _digits_lost(what, f"{pc.max(values).as_py():.0f}")
        values = pc.if_else(pc.is_nan(values), None, values)
    if values.type in _EXACT_UP_TO or pa.types.is_integer(values.type) or pa.types.is_null(values.type):
        try:
            return values.cast(pa.int64())
        except pa.ArrowInvalid:  # fractions, or hashes of 64 bits
            pass
    if isinstance(values.type, pa.BaseExtensionType):  # a database's UUIDs
        values = pa.chunked_array([[each and str(each) for each in values.to_pylist()]], pa.string())
    try:
        texts = _unpadded(values.cast(pa.string()), what)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise DataError(f"{what} is of type {values.type}. Store ids as text or as whole numbers.") from None
    if pc.any(is_blank := pc.equal(pc.binary_length(texts), 0)).as_py():  # Rows without one are no copies.
        texts = pc.if_else(is_blank, None, texts)
    is_number = is_untyped and _all(texts[:100], _WHOLE) and _all(texts, _WHOLE)
    return texts.cast(pa.int64()) if is_number and _all(texts, r"^-?([1-9]|0$)") else texts


def comparable(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the rows' ids as `as_ids` does. They have another type only if the model reads them too."""
    return ids if ids.type in (pa.int64(), pa.string()) else as_ids(ids, is_untyped=False, what="The id")


def as_numbers(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the ids for a match with whole numbers: "007" is 7, and "A7" is a gap."""
    if ids.type == pa.int64():
        return ids
    if pc.any(grouped := pc.match_substring_regex(ids, _GROUPED)).as_py():
        ids = pc.if_else(grouped, pc.replace_substring_regex(ids, r"\D", ""), ids)
    ids = pc.replace_substring_regex(ids, r"^0+(\d)", r"\1")
    return pc.if_else(pc.match_substring_regex(ids, _WHOLE), ids, None).cast(pa.int64())


def are_uuids(ids: pa.ChunkedArray) -> bool:
    return ids.type == pa.string() and _all(ids, _UUID)


def as_uuids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the ids in one of the several spellings that databases give a UUID."""
    return pc.replace_substring(pc.ascii_lower(ids), "-", "")


def spread(ids: pa.ChunkedArray) -> list[object]:
    """Return a sample of the ids that has the first and the last."""
    return list(ids.take(np.linspace(0, len(ids) - 1, min(len(ids), _SAMPLE)).astype(np.intp)).to_pylist())


def spelled_alike(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    """Tell whether two samples of ids have one prefix, the same kinds of character and about one length."""

    def form(ids: Sequence[object]) -> tuple[str, set[str], int]:
        texts = list(map(str, ids))
        kinds = {unicodedata.category(each) if each.isalnum() else each for each in set("".join(texts))}
        shared = (set(column) for column in zip(*texts, strict=False))
        prefix = takewhile(lambda column: len(column) == 1 and not min(column).isdigit(), shared)
        return "".join(map(min, prefix)), kinds, max(map(len, texts))

    (*own, length), (*other, other_length) = form(ours), form(theirs)
    return own == other and abs(length - other_length) <= 1


def in_order(value: object) -> tuple[int, str]:
    """Return a key by which ids that count up are sorted as they were given out, be they numbers or text."""
    return len(str(value)), str(value)


def hash_ids(ids: pa.ChunkedArray) -> NDArray[np.uint64]:
    """Return Fibonacci hashes of ids that are numbers or text. Arrow offers none, and pandas' are slow."""
    if ids.type == pa.int64():
        return np.asarray(ids.fill_null(0).to_numpy().view(np.uint64) * _GOLDEN_RATIO)
    return np.concatenate([np.zeros(0, np.uint64), *(_hash_texts(part) for part in ids.chunks if len(part))])


def _hash_texts(texts: pa.Array) -> NDArray[np.uint64]:
    """Hash each text eight bytes at a time, straight from Arrow's buffers."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.intp)
    content = bytes(memoryview(data or b"")[bounds[0] : bounds[-1]]) + bytes(8)
    words = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    starts, lengths, hashes = bounds[:-1] - bounds[0], np.diff(bounds), np.zeros(len(texts), np.uint64)
    for done in range(0, lengths.max(), 8):
        at = slice(None) if lengths.min() > done else np.flatnonzero(lengths > done)
        word = words[starts[at] + done] & _FIRST_BYTES[np.minimum(lengths[at] - done, 8)]
        mixed = (hashes[at] ^ word) * _GOLDEN_RATIO
        hashes[at] = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO
    return hashes


def _unpadded(texts: pa.ChunkedArray, what: str) -> pa.ChunkedArray:
    # Most ids have none of these bytes, and a search of the buffers is far quicker than one of each id.
    content = b"".join(part.buffers()[2] or b"" for part in texts.chunks)
    if not any(mark in content for mark in b"., \t\xa0+"):
        return texts
    texts = pc.utf8_trim_whitespace(texts)
    if len(rounded := texts.filter(pc.match_substring_regex(texts, r"^\d([.,]\d+)?[eE]\+\d\d$"))):
        raise _digits_lost(what, rounded[0].as_py())
    if pc.any(pc.match_substring_regex(texts, r"^\d\.\d+E\d\d?$")).as_py():  # as Spark writes a float
        texts = pa.chunked_array([[each and id_text(each) for each in texts.to_pylist()]], pa.string())
    # Three zeros after a short number may be its thousands.
    return pc.replace_substring_regex(texts, r"^(-?\d+)[.,](0|00|0{4,})$|^(\d{4,})\.000$", r"\1\3")


def _all(texts: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())


def _digits_lost(what: str, example: str) -> DataError:
    return DataError(
        f"{what} holds ids such as {example}, which have lost digits as floating-point numbers. Export the "
        "column again, as text or as whole numbers."
    )
