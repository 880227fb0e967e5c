"""Keep a run's report and provenance up to date as its tasks add to the record."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_labelshift.report.page import render_report
from airflow_labelshift.tracking.documents import Document, read_document, write_documents, write_files
from airflow_labelshift.tracking.session import Session

_SHOWN = ("confusion", "weights", "test", "verdict", "fit", "history", "outcome", "provenance")


def publish_report(session: Session, run_id: str, documents: Mapping[str, Document] | None = None) -> None:
    """Write `report.html` from the run's documents, reading those that are not given."""
    shown = dict(documents or {})
    shown.update({name: read_document(session, run_id, name) for name in _SHOWN if name not in shown})
    write_files(session, run_id, {"report.html": render_report(shown).encode()})


def amend_provenance(
    session: Session, run_id: str, *, train: Document | None = None, approval: Document | None = None
) -> None:
    provenance = read_document(session, run_id, "provenance")
    provenance["data"]["train"] = train or provenance["data"]["train"]
    provenance["approval"] = approval or provenance["approval"]
    write_documents(session, run_id, {"provenance": provenance})
