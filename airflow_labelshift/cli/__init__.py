"""The `labelshift` command."""

from airflow_labelshift.cli.app import main

__all__ = ["main"]
