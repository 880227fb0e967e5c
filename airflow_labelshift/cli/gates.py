"""`labelshift status`, and a person's answers to a gate."""

import getpass
import os
import sys
from pathlib import Path

from airflow_labelshift.cli.options import paragraph, print_json
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.report.formats import plain
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.report.status_views import gate_lines, overview_lines
from airflow_labelshift.steps.status import gates_named, read_gates, with_history
from airflow_labelshift.tracking.batch_run import parse_model_uri
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.runs import require_experiment
from airflow_labelshift.tracking.session import Session, connect

# Every later run carries an answer in its tags for a while.
_LONGEST_NOTE, _LONGEST_NAME = 1000, 200


def run_status(
    name: str | None, *, experiment: str | None, model_uri: str | None, as_json: bool, report: Path | None
) -> None:
    with connect(Endpoint()) as session:
        gates = _find(session, name, experiment, model_uri)
        if name is not None:
            gates = [with_history(session, gate) for gate in gates]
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
    **version: str | None,
) -> None:
    from airflow_labelshift.steps import controls

    by = by or os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    for option, text, most in (("--reason", note, _LONGEST_NOTE), ("--by", by, _LONGEST_NAME)):
        if text and len(text) > most:
            raise ConfigurationError(f"{option} has {len(text):,} characters. Shorten it to {most:,}.")
    given = {"--experiment": experiment, "--model-uri": model_uri}
    options = tuple(word for pair in given.items() if pair[1] for word in pair if word)
    with connect(Endpoint()) as session:
        gate, *others = _find(session, name, experiment, model_uri)
        if others:
            listed = "; ".join(
                f"{each.gate_id!r} on {each.model_uri!r} in {each.experiment!r}" for each in (gate, *others)
            )
            raise ConfigurationError(
                f"{name!r} could be any of {listed}. Give the gate's id, --model-uri or --experiment."
            )
        answer = controls.Answer(session, gate, plain(by), note and plain(note), options)
        print(paragraph(plain(getattr(controls, verb.replace("-", "_"))(answer, **version))))


def _find(
    session: Session, name: str | None, experiment: str | None, model_uri: str | None
) -> list[GateStatus]:
    if experiment is not None:
        require_experiment(session, experiment)
    gates = read_gates(session, experiments=None if experiment is None else [experiment])
    uri = model_uri and parse_model_uri(model_uri).uri
    gates = [gate for gate in gates if uri in (None, gate.model_uri)]
    return gates if name is None else gates_named(gates, name)
