"""The report: one HTML file that needs nothing else."""

from collections.abc import Mapping
from html import escape

from airflow_labelshift.report.tables import Document
from airflow_labelshift.report.text import summary_lines


def render_report(documents: Mapping[str, Document]) -> str:
    text = escape("\n".join(summary_lines(documents)))
    return f'<!doctype html><meta charset="utf-8"><title>Label shift</title><pre>{text}</pre>'
