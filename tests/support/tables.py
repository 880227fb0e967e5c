from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import read_selection


def read_table(source, *, columns=None, types=None, escaped=False):
    """The named columns of a source, or all of them."""
    selection = Selection(
        columns=tuple(columns or ()), others=columns is None, types=types or {}, escaped=escaped
    )
    return read_selection(source, selection)
