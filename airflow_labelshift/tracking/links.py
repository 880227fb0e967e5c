"""Addresses of pages in MLflow's web interface."""

from __future__ import annotations

from urllib.parse import quote

from airflow_labelshift.tracking.documents import FOLDER
from airflow_labelshift.tracking.gate_run import GateRun
from airflow_labelshift.tracking.session import Session


def page_links(session: Session, gate: GateRun, *, version: str | None = None) -> dict[str, str]:
    """Return the run's, the report's and a model version's address; nothing where there is no server."""
    if session.ui_url is None:
        return {}
    run = f"{session.ui_url}/#/experiments/{gate.experiment_id}/runs/{gate.run_id}"
    model = f"{session.ui_url}/#/models/{quote(gate.watch.name, safe='')}"
    return {
        "run": run,
        "report": f"{run}/artifacts/{FOLDER}/report.html",
        "model_version": f"{model}/versions/{version or gate.model_version}",
    }
