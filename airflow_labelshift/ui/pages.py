"""The overview, and each gate's history and latest report. They change nothing.

Where to look for gates comes from Airflow's record of their tasks, never from a request.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Annotated, Any
from urllib.parse import quote

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.models import TaskInstance
from airflow.models.renderedtifields import RenderedTaskInstanceFields as Rendered
from airflow.utils.session import create_session
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse
from sqlalchemy import and_, select
from starlette.exceptions import HTTPException

from airflow_labelshift.errors import LabelShiftError, TrackingUnavailableError
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.operators import FetchModelOperator
from airflow_labelshift.report.status import GateStatus, most_urgent_first
from airflow_labelshift.report.status_views import render_histories, render_message, render_overview
from airflow_labelshift.steps.status import read_gates, with_history
from airflow_labelshift.tracking.session import Session, connect

_UNREADABLE = (LabelShiftError, TrackingUnavailableError)

# A session keeps its credentials in the process's environment, and requests are served in threads.
_ONE_SESSION = Lock()


@contextmanager
def _session_on(conn_id: str) -> Iterator[Session]:
    with _ONE_SESSION, connect(find_endpoint(conn_id)) as session:
        yield session


def _find_gates(dag_ids: Collection[str]) -> tuple[list[tuple[str, GateStatus]], list[str]]:
    """Return the DAGs' gates, each with its connection's id, and the errors that hid any."""
    found, problems = {}, []
    for conn_id, places in _places(dag_ids).items():
        try:
            with _session_on(conn_id) as session:
                gates = read_gates(session, experiments={experiment for _, experiment in places})
        except _UNREADABLE as error:
            problems.append(f"The gates of {', '.join(sorted({dag_id for dag_id, _ in places}))}: {error}")
            continue
        for gate in gates:
            # An experiment can also hold the gates of DAGs that this user may not read.
            if (gate.dag_id, gate.experiment) in places:
                found[gate.last_run.run_id] = conn_id, gate
    return list(found.values()), problems


def _places(dag_ids: Collection[str]) -> dict[str, set[tuple[str, str]]]:
    """Return the DAGs and experiments by connection, from the rendered fields of the tasks' latest runs."""
    keys = ("dag_id", "task_id", "run_id", "map_index")
    query = (
        select(Rendered.dag_id, Rendered.rendered_fields)
        .join(TaskInstance, and_(*(getattr(Rendered, key) == getattr(TaskInstance, key) for key in keys)))
        .where(TaskInstance.operator == FetchModelOperator.__name__, Rendered.dag_id.in_(dag_ids))
    )
    places = defaultdict[str, set[tuple[str, str]]](set)
    with create_session() as session:
        for dag_id, fields in session.execute(query):
            places[str(fields.get("mlflow_conn_id"))].add((dag_id, str(fields.get("experiment"))))
    return places


_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'",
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
    found, problems = _find_gates(get_auth_manager().get_authorized_dag_ids(user=user))
    return _overview(found, problems, lambda gate: f"dags/{quote(str(gate.dag_id), safe='')}/{gate.key}")


@of_a_dag.get("/")
def gates_of_a_dag(dag_id: str) -> HTMLResponse:
    found, problems = _find_gates([dag_id])
    if not found and not problems:
        return _page(render_message("No gate has run in this DAG", "A gate shows here after its first run."))
    return _overview(found, problems, lambda gate: gate.key)


def _overview(
    found: list[tuple[str, GateStatus]], problems: list[str], folder: Callable[[GateStatus], str]
) -> HTMLResponse:
    def addresses(gate: GateStatus) -> dict[str, str]:
        return {"History": f"{folder(gate)}/", "Latest report": f"{folder(gate)}/report"}

    gates = most_urgent_first(gate for _, gate in found)
    return _page(render_overview(gates, addresses=addresses, problems=problems))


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
    with _session_on(conn_id) as session:
        gate = with_history(session, gate)
    links = {"All gates": "../../../"}
    return _page(render_histories([gate], addresses=lambda _: {"Latest report": "report"}, links=links))


@of_a_dag.get("/{key}/report")
def report(found: Found) -> HTMLResponse:
    from airflow_labelshift.report.page import render_report
    from airflow_labelshift.steps.record import read_record

    conn_id, gate = found
    with _session_on(conn_id) as session:
        record = read_record(session, gate.report_run_id)
    return _page(render_report(record, links={"All gates": "../../../", "History": "./"}))


def _explain(request: Request, error: Any) -> HTMLResponse:
    status = getattr(error, "status_code", 502)
    said = "This page cannot be shown", str(getattr(error, "detail", error))
    return _page(render_message(*_REFUSALS.get(status, said)), status)


def _page(html: str, status: int = 200) -> HTMLResponse:
    return HTMLResponse(html, status, _HEADERS)


app.include_router(of_a_dag)
for kind in (HTTPException, *_UNREADABLE):
    app.add_exception_handler(kind, _explain)
