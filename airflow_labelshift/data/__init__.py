"""Sources read as streams of batches."""

from airflow_labelshift.data.files import open_files
from airflow_labelshift.data.source import Readable

__all__ = ["Readable", "open_files"]
