"""Sources read as streams of batches."""

from airflow_labelshift.data.files import open_files
from airflow_labelshift.data.source import Readable
from airflow_labelshift.data.stream import read_table

__all__ = ["Readable", "open_files", "read_table"]
