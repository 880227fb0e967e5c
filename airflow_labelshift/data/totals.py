"""Tell a totals row at the foot of a table from data, by its figures and its shape, in any language."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa

from airflow_labelshift.data.source import Chunk
from airflow_labelshift.data.values import OTHER_MARK, grouped_digits
from airflow_labelshift.errors import DataError

ROWS_COMPARED = 1000
# A spreadsheet adds figures up before it rounds them.
_TOLERANCE = 1e-3


def refuse_totals_row(rows: pa.Table, chunk: Chunk) -> None:
    """`rows` are a file's last, in all columns and as text. They end where `chunk` does."""
    last = [cells[-1].as_py().strip() for cells in rows.columns]
    at, word = next(((at, cell) for at, cell in enumerate(last) if cell), (0, ""))
    if rows.num_rows < 2 or not re.match(r"[^\W\d]+\b", word) or rows[at][-1] in rows[at][:-1]:
        return
    above = [[cell.strip() for cell in cells[:-1].to_pylist()] for cells in rows.columns]
    # The row just above may be a subtotal.
    data = [cells[:-1] or cells for cells in above]
    is_among_numbers = all(cell[:1].isdigit() for cell in data[at])
    gaps = sum(not cell and all(cells) for cell, cells in zip(last, data, strict=True))
    # A sheet that was saved before its formulas were worked out has the word alone.
    is_bare = gaps > 1 and sum(map(bool, last)) == 1
    sums = (_sign_of_sum(cell, cells, mark) for cell, cells in zip(last, above, strict=True) for mark in ".,")
    # Data shows any one of these signs now and then.
    if is_bare or is_among_numbers + bool(gaps) + max(sums) >= 2:
        raise DataError(
            f"{chunk.where(chunk.table.num_rows - 1)} is a totals row ({word[:60]!r}), not data. Remove it. "
            "If it is data, move it up."
        )


def _sign_of_sum(cell: str, above: Sequence[str], decimal: str) -> int:
    """2 if the cell can hardly be anything but the column's sum, 1 if it is so perhaps by chance, else 0."""
    if not (total := _number(cell, decimal)):
        return 0
    terms = [term for text in above if (term := _number(text, decimal))]
    sizes = list(map(abs, terms))
    if len(above) + 1 == ROWS_COMPARED:  # The sum has earlier rows too, so it can only be called too large.
        if 2 * len(terms) > len(above) and abs(total) >= sum(sizes):
            return 2
        return int(abs(total) > 2 * max(sizes, default=math.inf))
    if len(terms) < 2 or not math.isclose(total, sum(terms), rel_tol=_TOLERANCE):
        return 0
    return 2 if len(terms) > 2 and abs(total) > max(sizes) else 1


def _number(text: str, decimal: str) -> float:
    mark, text = OTHER_MARK[decimal], "".join(text.split())
    # Without its mark, a fraction with many digits would pass for a huge number.
    if re.match(rf"[-+]?{grouped_digits(mark)}(?!\d)", text):
        text = text.replace(mark, "")
    try:
        number = 0.0 if mark in text else float(text.replace(",", "."))
    except ValueError:
        return 0.0
    return number if math.isfinite(number) else 0.0
