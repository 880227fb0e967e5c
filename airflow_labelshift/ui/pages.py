"""The overview, and each gate's history and reports. They change nothing.

Where to look for gates comes from Airflow's record of their tasks, never from a request.
"""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, wait
from hashlib import sha256
from html import escape
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models import TaskInstance
from airflow.models.renderedtifields import RenderedTaskInstanceFields as Rendered
from airflow.utils.session import create_session
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse
from msgspec import structs
from sqlalchemy import and_, select
from starlette.exceptions import HTTPException

from airflow_labelshift.errors import LabelShiftError, SecretsUnavailableError, TrackingUnavailableError
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.operators import FetchModelOperator
from airflow_labelshift.report.page import render_report
from airflow_labelshift.report.status import GateStatus, most_urgent_first
from airflow_labelshift.report.status_views import render_histories, render_message, render_overview
from airflow_labelshift.steps.status import read_gates, with_history
from airflow_labelshift.ui.plugin import PREFIX, airflow_root
from airflow_labelshift.ui.reader import PATIENCE, Reader, record_of

T = TypeVar("T")

_UNREADABLE = (LabelShiftError, TrackingUnavailableError, SecretsUnavailableError)
# In seconds. The overview has other gates to show, so it gives a slow MLflow less time than a DAG's tab does.
_OVERVIEW_PATIENCE = 5
_ROOT = airflow_root()

_readers: dict[str, Reader] = {}
_readers_lock = Lock()


def _reader(conn_id: str) -> Reader:
    with _readers_lock:
        if conn_id not in _readers or _readers[conn_id].has_ended:
            _readers[conn_id] = Reader()
        return _readers[conn_id]


def _ask(conn_id: str, read: Any, *arguments: Any, **options: Any) -> Future[Any]:
    try:
        endpoint = find_endpoint(conn_id)
    except _UNREADABLE as error:
        failed = Future[Any]()
        failed.set_exception(error)
        return failed
    return _reader(conn_id).submit(endpoint, read, *arguments, **options)


def _answer(asked: Future[T], seconds: float) -> T:
    try:
        return asked.result(seconds)
    except TimeoutError:
        asked.cancel()
        raise TrackingUnavailableError(
            "MLflow has not answered in time. Check it, and load the page again."
        ) from None


def _find_gates(
    dag_ids: Collection[str], seconds: float = PATIENCE
) -> tuple[list[tuple[str, GateStatus]], list[str]]:
    """Return the DAGs' gates, each with its connection's id, and the errors that hid any."""
    places, in_use = _places(dag_ids)
    asked = {
        conn_id: _ask(conn_id, read_gates, experiments={experiment for _, experiment in own})
        for conn_id, own in places.items()
    }
    # A new process first imports MLflow, which is no delay of the server's.
    wait([_readers[conn_id].started for conn_id in asked if conn_id in _readers])
    wait(asked.values(), seconds)
    found, problems = dict[str, tuple[str, GateStatus]](), []
    for conn_id, own in places.items():
        try:
            # An experiment can also hold the gates of DAGs that this user may not read.
            gates = [gate for gate in _answer(asked[conn_id], 0) if (gate.dag_id, gate.experiment) in own]
            found |= {gate.last_run.run_id: (conn_id, gate) for gate in gates}
        except _UNREADABLE as error:
            problems += [f"The gates of {', '.join(sorted(in_use[conn_id]))}: {error}"] * bool(
                in_use[conn_id]
            )
    return list(found.values()), problems


def _places(dag_ids: Collection[str]) -> tuple[dict[str, set[tuple[str, str]]], dict[str, set[str]]]:
    """Return by connection the DAGs and experiments of recent runs, and the DAGs that still use it."""
    keys = ("dag_id", "task_id", "run_id", "map_index")
    query = (
        select(Rendered.dag_id, Rendered.task_id, Rendered.map_index, Rendered.rendered_fields)
        .join(TaskInstance, and_(*(getattr(Rendered, key) == getattr(TaskInstance, key) for key in keys)))
        .where(TaskInstance.operator == FetchModelOperator.__name__, Rendered.dag_id.in_(dag_ids))
        .order_by(TaskInstance.start_date)
    )
    places, in_use, latest = defaultdict[str, set[tuple[str, str]]](set), defaultdict[str, set[str]](set), {}
    with create_session() as session:
        for dag_id, task_id, index, fields in session.execute(query):
            latest[dag_id, task_id, index] = conn_id = str(fields.get("mlflow_conn_id"))
            places[conn_id].add((dag_id, str(fields.get("experiment"))))
    for (dag_id, *_), conn_id in latest.items():
        in_use[conn_id].add(dag_id)
    return places, in_use


def _run_links(gate: GateStatus, run_id: str, dag_run_id: str | None) -> dict[str, str]:
    dag = f"dags/{quote(str(gate.dag_id), safe='')}"
    links = {"report": f"{_ROOT}{PREFIX}/{dag}/{quote(gate.key, safe='')}/runs/{run_id}"}
    return links | ({"dag_run": f"{_ROOT}/{dag}/runs/{quote(dag_run_id, safe='')}"} if dag_run_id else {})


def _linked(gate: GateStatus) -> GateStatus:
    """Add the links inside Airflow. An approval's comes from MLflow, so only a path in this DAG is used."""

    def approval(address: str | None) -> str | None:
        parts = urlsplit(address or "")
        is_own = parts.path.startswith(f"/dags/{gate.dag_id}/runs/") and ".." not in parts.path.split("/")
        return f"{_ROOT}{parts.path}?{parts.query}" if is_own else None

    links = gate.links | _run_links(gate, gate.report_run_id, gate.last_run.dag_run_id)
    links["history"] = f"{links['report'].rpartition('/runs/')[0]}/"
    history = [
        structs.replace(
            run,
            links=_run_links(gate, run.run_id, run.dag_run_id)
            | {k: v for k, v in run.links.items() if k == "run"},
        )
        for run in gate.history or ()
    ]
    needs = [structs.replace(need, approval=approval(need.approval)) for need in gate.attention]
    return structs.replace(gate, links=links, history=history, attention=needs)


_SCRIPT = Path(__file__).with_name("frame.js").read_text()
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'; "
    f"script-src 'sha256-{b64encode(sha256(_SCRIPT.encode()).digest()).decode()}'",
    "Cache-Control": "no-store",
}
_REFUSALS = {
    401: ("Sign in first", "Sign in to Airflow, and load this page again."),
    403: ("You may not read this", "Ask for permission to read this DAG, or sign in again."),
}

app = FastAPI(openapi_url=None)
of_a_dag = APIRouter(prefix="/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET"))])


@app.get("/")
def overview(user: GetUserDep) -> HTMLResponse:
    return _overview(*_find_gates(get_auth_manager().get_authorized_dag_ids(user=user), _OVERVIEW_PATIENCE))


@of_a_dag.get("/")
def gates_of_a_dag(dag_id: str) -> HTMLResponse:
    return _overview(*_find_gates([dag_id]))


def _overview(found: list[tuple[str, GateStatus]], problems: list[str]) -> HTMLResponse:
    return _page(render_overview(most_urgent_first(_linked(gate) for _, gate in found), problems=problems))


def _gate(dag_id: str, key: str) -> tuple[str, GateStatus]:
    """Return the gate with that key among those of the DAG, which the user may read, or raise."""
    found, problems = _find_gates([dag_id])
    matches = [(conn_id, gate) for conn_id, gate in found if gate.key == key]
    if not matches:
        raise HTTPException(502 if problems else 404, " ".join(problems) or "This DAG has no such gate.")
    return max(matches, key=lambda match: match[1].last_run.at)


Found = Annotated[tuple[str, GateStatus], Depends(_gate)]


@of_a_dag.get("/{key}/")
def history(found: Found) -> HTMLResponse:
    conn_id, gate = found
    gate = _linked(_answer(_ask(conn_id, with_history, gate), PATIENCE))
    del gate.links["history"]
    return _page(render_histories([gate], links={"All gates": f"{_ROOT}{PREFIX}/"}))


@of_a_dag.get("/{key}/report")
def latest_report(found: Found) -> HTMLResponse:
    return report(found, found[1].report_run_id)


@of_a_dag.get("/{key}/runs/{run_id}")
def report(found: Found, run_id: str) -> HTMLResponse:
    conn_id, gate = found
    known = _answer(_ask(conn_id, record_of, gate, run_id), PATIENCE) if run_id.isalnum() else None
    if known is None:
        raise HTTPException(404, "This gate has no such run.")
    (record, dag_run_id), gate = known, _linked(gate)
    links = {"overview": f"{_ROOT}{PREFIX}/", "history": gate.links["history"]}
    links |= {
        name: address for name, address in _run_links(gate, run_id, dag_run_id).items() if name != "report"
    }
    links |= {"run": gate.links["run"].replace(gate.report_run_id, run_id)} if "run" in gate.links else {}
    return _page(render_report(record, gate, links=links))


def _explain(request: Request, error: Any) -> HTMLResponse:
    status = getattr(error, "status_code", 502)
    said = "This page cannot be shown", str(getattr(error, "detail", error))
    return _page(render_message(*_REFUSALS.get(status, said)), status)


def _page(html: str, status: int = 200) -> HTMLResponse:
    """Put the frame's script in place of the page's own policy. The header's allows that script alone."""
    script = f'<script data-root="{escape(_ROOT)}{PREFIX}/">{_SCRIPT}</script>'
    html = re.sub('<meta http-equiv="Content-Security-Policy".*>', lambda _: script, html, count=1)
    return HTMLResponse(html, status, _HEADERS)


app.include_router(of_a_dag)
for kind in (HTTPException, *_UNREADABLE):
    app.add_exception_handler(kind, _explain)
