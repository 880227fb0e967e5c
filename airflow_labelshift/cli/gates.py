"""`labelshift status`, and a person's answers to a gate."""

import getpass
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from airflow_labelshift.cli.options import paragraph, print_json
from airflow_labelshift.errors import ConfigurationError, CredentialsError, LabelShiftError
from airflow_labelshift.report.formats import plain
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.status_views import gate_lines, overview_lines
from airflow_labelshift.steps.status import gates_named, read_gates, with_history
from airflow_labelshift.tracking.batch_run import parse_model_uri
from airflow_labelshift.tracking.endpoint import Endpoint, address_of
from airflow_labelshift.tracking.runs import require_experiment
from airflow_labelshift.tracking.session import Session, configured_tracking_uri, connect

T = TypeVar("T")

# Every later run carries an answer in its tags for a while.
_LONGEST_NOTE, _LONGEST_NAME = 1000, 200


@dataclass(frozen=True)
class Named:
    """One gate, as a command line names it."""

    name: str
    experiment: str | None
    model_uri: str | None
    server: str | None

    @property
    def options(self) -> tuple[str, ...]:
        given = {"--experiment": self.experiment, "--model-uri": self.model_uri}
        return tuple(word for pair in given.items() if pair[1] for word in pair if word)

    def find(self, session: Session) -> GateStatus:
        gate, *others = _find(session, self.name, self.experiment, self.model_uri)
        if others:
            listed = "; ".join(
                f"{each.gate_id!r} on {each.model_uri!r} in {each.experiment!r}" for each in (gate, *others)
            )
            raise ConfigurationError(
                f"{self.name!r} could be any of {listed}. Give the gate's id, --model-uri or --experiment."
            )
        return gate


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


def run_status(
    name: str | None,
    *,
    experiment: str | None,
    model_uri: str | None,
    server: str | None,
    as_json: bool,
    report: Path | None,
) -> None:
    def read(session: Session) -> list[GateStatus]:
        found = _find(session, name, experiment, model_uri)
        found = [_with_numbers(session, gate) for gate in found] if as_json else found
        return found if name is None else [with_history(session, gate) for gate in found]

    gates = signed_in(server, read)
    if report is not None:
        from airflow_labelshift.report.status_views import render_histories, render_overview

        report.write_text((render_overview if name is None else render_histories)(gates), encoding="utf-8")
    if as_json:
        print_json({"gates": gates})
        return
    can_draw = (sys.stdout.encoding or "utf").lower().startswith("utf")
    if name is None:
        print(*overview_lines(gates, can_draw=can_draw), sep="\n")
    else:
        print(*("\n".join(gate_lines(gate, can_draw=can_draw)) for gate in gates), sep="\n\n")
    if report is not None:
        print(f"The page is in {report}")


def run_answer(
    verb: str,
    name: str,
    *,
    note: str | None,
    by: str | None,
    experiment: str | None,
    model_uri: str | None,
    server: str | None,
    **choice: str | None,
) -> None:
    from airflow_labelshift.steps import controls

    for option, text, most in (("--reason", note, _LONGEST_NOTE), ("--by", by, _LONGEST_NAME)):
        if text and len(text) > most:
            raise ConfigurationError(f"{option} has {len(text):,} characters. Shorten it to {most:,}.")
    gate = Named(name, experiment, model_uri, server)

    def give(session: Session) -> str:
        who = (
            by or session.endpoint.username or os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
        )
        answer = controls.Answer(session, gate.find(session), plain(who), note and plain(note), gate.options)
        return str(getattr(controls, verb.replace("-", "_"))(answer, **choice))

    print(paragraph(plain(signed_in(server, give))))


def _with_numbers(session: Session, gate: GateStatus) -> GateStatus:
    """Work out the serving correction where the alias has moved since the gate stored it."""
    if gate.serving_correction is None:
        from airflow_labelshift.steps.changes import export  # It imports what scoring needs.

        with suppress(LabelShiftError):  # The gate's state says what is amiss.
            return structs.replace(gate, serving_correction=export(session, gate))
    return gate


def _find(
    session: Session, name: str | None, experiment: str | None, model_uri: str | None
) -> list[GateStatus]:
    if experiment is not None:
        require_experiment(session, experiment)
    gates = read_gates(session, experiments=None if experiment is None else [experiment])
    uri = model_uri and parse_model_uri(model_uri).uri
    gates = [gate for gate in gates if uri in (None, gate.model_uri)]
    return gates if name is None else gates_named(gates, name)
