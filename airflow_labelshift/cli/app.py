"""The commands. Each imports its work when it runs, so that `--help` answers at once."""

import sys
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from airflow_labelshift.cli import options as shared
from airflow_labelshift.cli.options import (
    GATE_HELP,
    Inputs,
    Judging,
    Named,
    Place,
    Replaying,
    Signed,
    check_output,
    grouped,
)
from airflow_labelshift.errors import ConfigurationError, LabelShiftError
from airflow_labelshift.imports import importing_mlflow
from airflow_labelshift.policy import Action, Policy

EXIT_CODES = {Action.KEEP: 0, Action.RETRAIN: 3, Action.INVESTIGATE: 4}


app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name may not fit the terminal's encoding.
    try:
        app(prog_name="labelshift")
    except (LabelShiftError, OSError) as error:
        hint = " Give a reader option as --option NAME=VALUE." if "reader option" in str(error) else ""
        print(f"Error: {error}{hint}", file=sys.stderr)
        sys.exit(1)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("airflow-labelshift"))
        raise Exit


@app.callback()
def labelshift(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find out whether a classifier's class mix has moved, and whether correcting for it would help."""


@app.command()
@grouped
def check(
    inputs: Inputs,
    judging: Judging,
    target: shared.Target,
    as_json: shared.Json = False,
    report: shared.Report = None,
    columns: Annotated[
        str | None, Option(metavar="COL,COL", help="The inputs to compare. By default the model's.")
    ] = None,
    no_columns: Annotated[bool, Option("--no-columns", help="Look at no input column.")] = False,
    segment: shared.Segment = None,
) -> None:
    """Test one unlabelled batch against a holdout.

    Exits with 0 to keep the model, 3 on label shift, 4 to investigate, and 1 or 2 on an error.
    """
    check_columns = not no_columns and (shared.split(columns, "--columns") or True)
    inputs = replace(inputs, segment=segment, check_columns=check_columns)
    policy = judging.policy(horizon=1)
    check_output(report)

    from airflow_labelshift.cli.batch import run_check

    raise Exit(EXIT_CODES[run_check(inputs, target=target, policy=policy, as_json=as_json, report=report)])


@app.command()
@grouped
def backtest(
    inputs: Inputs,
    replaying: Replaying,
    judging: Judging,
    as_json: shared.Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw it: PNG, SVG or PDF.")] = None,
    report: shared.Report = None,
    segment: shared.Segment = None,
    horizon: Annotated[int, Option(metavar="N", help="The periods that share alpha.")] = Policy.horizon,
    max_alert_rate: Annotated[
        float | None, Option(metavar="SHARE", help="A correction that would flag more rows does not serve.")
    ] = None,
) -> None:
    """Replay a labelled history: would the gate have helped?

    The gate sees each period without its labels, and a correction serves from the next period. With
    --known-at, --label-delay or --labels-per-period, it learns from the labels of earlier periods.
    """
    inputs = replace(inputs, segment=segment)
    policy = judging.policy(horizon=horizon, max_alert_rate=max_alert_rate)
    check_output(plot, "--plot", (".png", ".svg", ".pdf"))
    check_output(report)

    from airflow_labelshift.cli.backtest import run_backtest

    run_backtest(inputs, replaying, policy, as_json=as_json, plot=plot, report=report)


@app.command()
@grouped
def sample(
    inputs: Inputs,
    target: shared.Target,
    output: Annotated[Path, Option(metavar="FILE", help="Where to write: .csv, .parquet or .jsonl.")],
    rows: Annotated[int, Option(metavar="N", min=1, help="How many rows to draw.")] = 200,
    batch_id: Annotated[
        str | None,
        Option(metavar="ID", help="The batch, as its gate names it. By default the target's name."),
    ] = None,
    batch_column: Annotated[str, Option(metavar="COL", help="The column to write that id in.")] = "batch",
    as_json: shared.Json = False,
) -> None:
    """Draw the rows of a batch that are most worth labelling.

    It also says how many labels would settle whether the mix has moved.
    """
    check_output(output, "--output", (".csv", ".parquet", ".jsonl"))

    from airflow_labelshift.cli.batch import run_sample

    run_sample(
        inputs,
        target=target,
        output=output,
        rows=rows,
        batch_id=batch_id,
        batch_column=batch_column,
        as_json=as_json,
    )


@app.command()
def demo(
    folder: Annotated[
        Path, Option("--dir", metavar="DIR", help="Where to write. A second run replaces the first.")
    ] = Path("labelshift-demo"),
) -> None:
    """Watch the gate work on embedded Airflow and MLflow.

    It needs no server and no configuration, and writes only under DIR.
    """
    from airflow_labelshift.cli.demo import run_demo

    run_demo(folder)


@app.command()
@grouped
def status(
    place: Place,
    gate: Annotated[str | None, Argument(metavar="[GATE]", help=GATE_HELP)] = None,
    as_json: shared.Json = False,
    report: shared.Report = None,
) -> None:
    """Show every gate, those that need a person first.

    With a gate's name, show its history and every move of its alias.
    """
    check_output(report)

    with importing_mlflow():
        from airflow_labelshift.cli.gates import run_status

        run_status(place, gate, as_json=as_json, report=report)


@app.command()
@grouped
def export(
    named: Named,
    format: Annotated[str, Option(metavar="NAME", help="json, or sql for one expression.")] = "json",
    scores: Annotated[
        str | None,
        Option(
            metavar="COL,COL", help="For sql: the column of the positive class's raw score, or each class's."
        ),
    ] = None,
) -> None:
    """Print the serving correction as numbers: its weights, and its cut-off on the base's raw scores."""
    if format not in ("json", "sql"):
        raise ConfigurationError(f"--format is {format!r}, but must be json or sql.")

    from airflow_labelshift.cli.export import run_export

    run_export(named, as_json=format == "json", scores=scores)


@app.command()
@grouped
def record(
    named: Named,
    version: Annotated[
        str | None, Option(metavar="N", help="The change to this version. By default the latest change.")
    ] = None,
    report: shared.Report = None,
) -> None:
    """Print the record of a change, for a reviewer: its evidence, its effect and who approved it."""
    check_output(report)

    from airflow_labelshift.cli.export import run_record

    run_record(named, version=version, report=report)


def _answer(verb: str, signed: Signed, **choice: str | None) -> None:
    from airflow_labelshift.cli.gates import run_answer

    run_answer(verb, signed, **choice)


def _add_decision(name: str, description: str) -> None:
    @app.command(name, help=description)
    @grouped
    def decide(
        signed: Signed,
        version: Annotated[
            str | None, Option(metavar="N", help="Do nothing unless it is this version.")
        ] = None,
    ) -> None:
        _answer(name, signed, version=version)


_add_decision("promote", "Serve the challenger that waits.")
_add_decision("decline", "Turn the challenger down, so that its mix is not proposed again.")
_add_decision("roll-back", "Undo the last promotion.")


@app.command()
@grouped
def acknowledge(
    signed: Signed,
    kind: Annotated[
        str | None, Option(metavar="NAME", help="Which problem. By default the most pressing.")
    ] = None,
) -> None:
    """Say that one problem is known, until it worsens or ends."""
    _answer("acknowledge", signed, kind=kind)


@app.command()
@grouped
def reset(signed: Signed) -> None:
    """Start the gate's memory afresh, and take over an alias that another gate owns."""
    _answer("reset", signed)
