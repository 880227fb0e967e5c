"""Array types, sums over long arrays, linear solvers, and the file format of stored arrays."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from airflow_labelshift.errors import DataError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_BLOCK_CELLS = 1 << 16
_MIN_BLOCK_ROWS = 1024
# Above this, single precision and block pivoting are used. At 1,000 classes each saves a sixth of a check.
FEW_CLASSES = 100
_PIVOTS, _LEAST_PIVOT = 30, 1e-4


def finite(value: float | None) -> float | None:
    """Return the value as a float, or None if it is None, NaN or infinite."""
    return float(value) if value is not None and np.isfinite(value) else None


def listed(values: Any) -> list[float] | None:
    return None if values is None else np.asarray(values, dtype=np.float64).tolist()


def blocks(rows: int, columns: int) -> Iterator[slice]:
    """Yield slices of rows that fit the processor's cache. Long arrays take half the time this way."""
    step = max(_BLOCK_CELLS // columns, _MIN_BLOCK_ROWS)
    return (slice(start, start + step) for start in range(0, rows, step))


def row_sums(values: Floats) -> Floats:
    # Several times faster than `sum(axis=1)` on short rows.
    return np.asarray(np.einsum("ij->i", values))


def column_sums(values: Floats) -> Floats:
    # Several times faster than `sum(axis=0)` on short rows.
    return np.ones(len(values)) @ values


def row_argmax(values: Floats) -> Indices:
    """Return `values.argmax(axis=1)`. Up to ten columns, NumPy's own takes up to three times as long."""
    rows, k = values.shape
    if k == 2:
        return (values[:, 1] > values[:, 0]).astype(np.intp)
    if k > 10:
        return np.asarray(values.argmax(axis=1), np.intp)
    found, countdown = np.empty(rows, np.intp), np.arange(k, 0, -1, dtype=np.uint8)[:, None]
    for block in blocks(rows, k):
        columns = np.ascontiguousarray(values[block].T)
        found[block] = k - (~(columns < columns.max(axis=0)) * countdown).max(axis=0)
    return found


def normalise_rows(values: Floats) -> Floats:
    """Scale each row to sum to one, in place."""
    values *= (1 / row_sums(values))[:, None]
    return values


def group_sums(values: Floats, groups: Indices, n_groups: int) -> Floats:
    """The sum of the rows in each group, one group to a row."""
    rows = len(groups)
    members = scipy.sparse.csc_array((np.ones(rows), groups, np.arange(rows + 1)), shape=(n_groups, rows))
    members.check_format()  # Or a group out of range would be written past the result.
    return np.asarray(members @ values)


def central_sums(values: Floats, centre: Floats, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """Return the weighted sums of the rows' outer products and of their cubes, around `centre`."""
    rows, k = values.shape
    products, cubes, centres = np.zeros((k, k)), np.zeros(k), None
    for block in blocks(rows, k):
        part = values[block]
        # Broadcasting along short rows is several times slower than subtracting a whole block.
        centres = np.tile(centre, (len(part), 1)) if centres is None else centres[: len(part)]
        centred = part - centres
        scaled = centred if weights is None else centred * np.sqrt(weights[block, None])
        products += scaled.T @ scaled
        powers = np.square(scaled)
        powers *= centred
        cubes += column_sums(powers)
    return products, cubes


def whitener(covariance: Floats) -> Floats:
    """Columns that turn class scores into uncorrelated contrasts of unit variance.

    Scores sum to one, so only contrasts vary; those that are constant up to rounding are left out.
    """
    centred = covariance - covariance.mean(axis=0)
    variances, directions = np.linalg.eigh(centred - centred.mean(axis=1, keepdims=True))
    varies = variances > max(variances[-1] * 1e-11, 1e-22)
    return np.asarray(directions[:, varies] / np.sqrt(variances[varies]))


def pack(header: Mapping[str, Any], arrays: Mapping[str, Any], *, version: int) -> bytes:
    """A JSON header and the arrays that are not None, as an npz file without pickles."""
    text = json.dumps({**header, "schema_version": version}, allow_nan=False)
    present = {name: array for name, array in arrays.items() if array is not None}
    buffer = io.BytesIO()
    np.savez(buffer, header=np.frombuffer(text.encode(), np.uint8), **present)
    return buffer.getvalue()


def unpack(data: bytes, *, version: int, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the header and the arrays that `pack` stored. `what` names the file in an error."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").tobytes())
        found = header["schema_version"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"The stored {what} is damaged. Run the task that wrote it again.") from error
    if found != version:
        raise DataError(
            f"The stored {what} has format {found}, and this release reads format {version}. "
            "Use the same release of airflow-labelshift on every worker."
        )
    return header, arrays


def rough_precision(n_classes: int) -> type:
    """Return the float type for figures that have sampling noise anyway: single for many classes."""
    return np.float32 if n_classes > FEW_CLASSES else np.float64


def rough_product(left: Floats, right: Floats | None = None) -> Floats:
    """`left @ right` in `rough_precision`. By default `right` is the transpose, at half the cost."""
    if rough_precision(len(left) if right is None else right.shape[1]) is np.float32:
        # The tiny term keeps products above the subnormal numbers, on which some processors crawl.
        left = np.add(left, 1e-18, dtype=np.float32)
        right = None if right is None else np.add(right, 1e-18, dtype=np.float32)
    return np.asarray(left @ (left.T if right is None else right), np.float64)


def invert(means: Floats) -> Floats:
    """Return the inverse, with a vast value in each singular direction, where a pseudo-inverse has 0."""
    left, values, right = np.linalg.svd(means)
    return np.asarray((right.T / np.maximum(values, 1e-12)) @ left.T)


def nonnegative_fit(matrix: Floats, target: Floats) -> Floats:
    """Return the least-squares solution of `matrix @ x = target` that has no entry below zero."""
    unknowns = matrix.shape[1]
    solved = _by_pivoting(matrix.T @ matrix, target @ matrix) if unknowns > FEW_CLASSES else None
    if solved is not None:
        return solved
    return np.asarray(scipy.optimize.nnls(matrix, target, maxiter=30 * unknowns)[0])


def _by_pivoting(gram: Floats, moments: Floats) -> Floats | None:
    """Solve the normal equations for x >= 0 by block principal pivoting (Judice and Pires).

    It moves all wrong unknowns at once, where SciPy moves one at a time. Return None if it does not converge,
    or if the columns are too alike for the normal equations.
    """
    is_free = np.ones(len(gram), bool)
    for _ in range(_PIVOTS):
        part = gram[np.ix_(is_free, is_free)]
        try:
            factor = scipy.linalg.cho_factor(part, check_finite=False)
        except np.linalg.LinAlgError:
            return None
        if (np.diag(factor[0]) < _LEAST_PIVOT * np.sqrt(np.diag(part))).any():
            return None
        solved = np.zeros(len(gram))
        solved[is_free] = scipy.linalg.cho_solve(factor, moments[is_free], check_finite=False)
        is_wrong = np.where(is_free, solved < 0, gram @ solved < moments)
        if not is_wrong.any():
            return solved
        is_free ^= is_wrong
    return None
