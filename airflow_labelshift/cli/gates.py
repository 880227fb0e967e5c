"""`labelshift status`, and a person's answers to a gate."""

import getpass
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from airflow_labelshift.cli.options import Named, Place, Signed, paragraph, print_json
from airflow_labelshift.errors import ConfigurationError, CredentialsError, LabelShiftError
from airflow_labelshift.report.formats import plain
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.status_views import (
    gate_lines,
    overview_lines,
    render_histories,
    render_overview,
    without_bars,
)
from airflow_labelshift.steps.status import gates_named, read_gates, with_history
from airflow_labelshift.tracking.batch_run import parse_model_uri
from airflow_labelshift.tracking.endpoint import Endpoint, address_of
from airflow_labelshift.tracking.runs import require_experiment
from airflow_labelshift.tracking.session import Session, configured_tracking_uri, connect

T = TypeVar("T")


def signed_in(server: str | None, work: Callable[[Session], T]) -> T:
    """Do `work` on MLflow at `server`, or else where the shell points. In a terminal, ask for a password."""
    configured = configured_tracking_uri()
    is_configured = server is None or address_of(server) == address_of(configured or "")
    endpoint = Endpoint() if is_configured else Endpoint(tracking_uri=server, origin="your shell")
    if not is_configured and configured is None:  # Credentials that are meant for another server stay here.
        own = {
            name: os.environ.get(f"MLFLOW_TRACKING_{name.upper()}")
            for name in ("username", "password", "token")
        }
        endpoint = replace(endpoint, username=own["username"], password=own["password"], token=own["token"])
    try:
        with connect(endpoint) as session:
            return work(session)
    except CredentialsError as error:
        if not sys.stdin.isatty():
            raise CredentialsError(
                f"{error} Set MLFLOW_TRACKING_URI, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
                "or run this in a terminal, which asks for them."
            ) from None
    address = address_of(server or configured or "")
    print(f"User name for {plain(address)}: ", end="", file=sys.stderr, flush=True)
    asked = Endpoint(tracking_uri=address, username=input(), password=getpass.getpass(), origin="your answer")
    with connect(asked) as session:
        return work(session)


def run_status(place: Place, name: str | None, *, as_json: bool, report: Path | None) -> None:
    def read(session: Session) -> list[GateStatus]:
        found = _find(session, place, name)
        found = [_with_numbers(session, gate) for gate in found] if as_json else found
        return found if name is None else [with_history(session, gate) for gate in found]

    gates = signed_in(place.server, read)
    if report is not None:
        report.write_text((render_overview if name is None else render_histories)(gates), encoding="utf-8")
    if as_json:
        print_json({"gates": gates})
        return
    if name is None:
        text = "\n".join(overview_lines(gates))
    else:
        text = "\n\n".join("\n".join(gate_lines(gate)) for gate in gates)
    can_draw = (sys.stdout.encoding or "utf").lower().startswith("utf")
    print(text if can_draw else without_bars(text))
    if report is not None:
        print(f"The page is in {report}")


def run_answer(verb: str, signed: Signed, **choice: str | None) -> None:
    from airflow_labelshift.steps import controls

    def give(session: Session) -> str:
        user = session.endpoint.username or os.environ.get("MLFLOW_TRACKING_USERNAME")
        by, note = plain(signed.by or user or getpass.getuser()), signed.reason and plain(signed.reason)
        answer = controls.Answer(session, find_gate(session, signed), by, note, signed.options)
        return str(getattr(controls, verb.replace("-", "_"))(answer, **choice))

    print(paragraph(plain(signed_in(signed.server, give))))


def find_gate(session: Session, named: Named) -> GateStatus:
    gate, *others = _find(session, named, named.gate)
    if others:
        listed = "; ".join(
            f"{each.gate_id!r} on {each.model_uri!r} in {each.experiment!r}" for each in (gate, *others)
        )
        raise ConfigurationError(
            f"{named.gate!r} could be any of {listed}. Give the gate's id, --model-uri or --experiment."
        )
    return gate


def _with_numbers(session: Session, gate: GateStatus) -> GateStatus:
    """Work out the serving correction where the alias has moved since the gate stored it."""
    if gate.serving_correction is None:
        from airflow_labelshift.steps.changes import export  # It imports what scoring needs.

        with suppress(LabelShiftError):  # The gate's state says what is amiss.
            return structs.replace(gate, serving_correction=export(session, gate))
    return gate


def _find(session: Session, place: Place, name: str | None) -> list[GateStatus]:
    if (experiment := place.experiment) is not None:
        require_experiment(session, experiment)
    gates = read_gates(session, experiments=None if experiment is None else [experiment])
    uri = place.model_uri and parse_model_uri(place.model_uri).uri
    gates = [gate for gate in gates if uri in (None, gate.model_uri)]
    return gates if name is None else gates_named(gates, name)
