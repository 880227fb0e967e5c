"""What the commands share: their options, how that text is read, and how they write to the terminal."""

import json
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Argument, Option

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import METRICS, Policy

Say = Callable[[str], None]
GATE_HELP = "The gate's id, or its model's name."
_SECONDS_BETWEEN_LINES = 5
# Every later run carries an answer in its tags for a while.
_LONGEST_REASON, _LONGEST_NAME = 1000, 200


def _text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


Segment = Annotated[str | None, _text("COL", "A column with each row's region, product or channel.")]
Target = Annotated[str, _text("FILE", "The unlabelled batch: a file, folder or glob.")]
Report = Annotated[Path | None, _text("FILE.html", "Also write it as one page.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The holdout, and how it and the other files are read and scored, as the user typed them."""

    holdout: Annotated[
        str, _text("FILE", "Labelled rows that the model was not trained on: a file, folder or glob.")
    ]
    label: Annotated[str, _text("COL", "The column of true labels.")]
    model: Annotated[
        str | None, _text("URI", "An MLflow model's folder, or a URI such as models:/name@champion.")
    ] = None
    environment: Annotated[
        str | None, _text("PYTHON", "Run the model in this Python, or with 'model' in one built for it.")
    ] = None
    scores: Annotated[
        str | None,
        _text(
            "COL,COL",
            "Instead of a model: the probability columns in the order of the sorted classes, or the positive "
            "class's alone.",
        ),
    ] = None
    prediction: Annotated[str | None, _text("COL", "Instead of a model: the column of predicted labels.")] = (
        None
    )
    classes: Annotated[
        str | None, _text("A,B", "The classes in the order of --scores, if that is not sorted.")
    ] = None
    threshold: Annotated[float | None, _text("P", "Where a binary model is cut in production.")] = None
    positive_class: Annotated[
        str | None,
        _text(
            "CLASS", "The class that --threshold and a single --scores column are for. By default the last."
        ),
    ] = None
    source_prevalence: Annotated[
        str | None,
        _text(
            "P,P",
            "For a rebalanced holdout: the shares that the model was deployed for, or the positive class's.",
        ),
    ] = None
    entity: Annotated[
        str | None, _text("COL", "A column of ids, where one customer or device has many rows.")
    ] = None
    format: Annotated[str | None, _text("NAME", "parquet, csv or jsonl, if the files' names do not say.")] = (
        None
    )
    options: Annotated[
        list[str] | None,
        _text("KEY=VALUE", "A reader option, such as delim=';'. Repeat it for more.", "--option"),
    ] = None
    # Only some commands have these, so each sets them itself.
    check_columns: bool | Sequence[str] = False
    segment: str | None = None

    def __post_init__(self) -> None:
        has_columns = self.scores is not None or self.prediction is not None
        if self.model is None and not has_columns:
            raise ConfigurationError(
                "Say where the predictions come from: --model URI, --scores COL,COL or --prediction COL."
            )
        if self.model is not None and has_columns:
            raise ConfigurationError(
                "--model makes predictions, and --scores and --prediction name ones already made. "
                "Use one way."
            )
        if self.label in (self.prediction, *(split(self.scores, "--scores") or ())):
            raise ConfigurationError(
                f"{self.label!r} is given as the true label and as the model's output. Name two columns."
            )


@dataclass(frozen=True, kw_only=True)
class Judging:
    """The options that make a `Policy`."""

    metric: Annotated[
        str | None, _text("NAME", f"The loss to lower: {', '.join(METRICS)}. By default {Policy.metric}.")
    ] = None
    costs: Annotated[
        str | None,
        _text("JSON", 'A cost or a column for each true and predicted class, such as [[0,5],["amount",0]].'),
    ] = None
    capacity: Annotated[int | None, _text("N", "The most rows of a batch that can be acted on.")] = None
    alpha: Annotated[float, Option(metavar="P", help="The chance of a false alarm.")] = Policy.alpha
    min_gain: Annotated[
        float, Option(metavar="SHARE", help="The share of the loss that a correction must save.")
    ] = Policy.min_gain

    def policy(self, **more: Any) -> Policy:
        try:
            costs = None if self.costs is None else json.loads(self.costs)
        except ValueError:
            raise ConfigurationError(
                f"--costs is {self.costs!r}, but must be JSON such as [[0,1],[20,0]], with any column's name "
                "in double quotes."
            ) from None
        metric = self.metric or (Policy.metric if self.costs is None else "cost")
        settings: dict[str, Any] = {**vars(self), "metric": metric, "costs": costs}
        return Policy(**settings, **more)


@dataclass(frozen=True, kw_only=True)
class Replaying:
    """A backtest's history, how its labels reach the gate, and what the gate may do."""

    history: Annotated[str, _text("FILE", "Labelled rows from after the holdout.")]
    period: Annotated[str, _text("COL", "The history's column of periods, dates or times.")]
    every: Annotated[str | None, _text("UNIT", "Group times by hour, day, week, month, quarter or year.")] = (
        None
    )
    start: Annotated[str | None, _text("PERIOD", "Leave out the periods before this.")] = None
    label_delay: Annotated[int | None, _text("N", "Give the gate each period's labels N periods later.")] = (
        None
    )
    labels_per_period: Annotated[
        int | None, _text("N", "Give it a random N of them, by default one period later.")
    ] = None
    known_at: Annotated[str | None, _text("COL", "When each label became known. The gate gets it then.")] = (
        None
    )
    default_label: Annotated[
        str | None, _text("LABEL", "With --known-at: the class of a row that gets no label.")
    ] = None
    promote: Annotated[
        str, Option(metavar="MODE", help="always, or confirmed: a correction waits for later labels.")
    ] = "always"
    train: Annotated[
        str | None, _text("FILE", "The model's training rows. With them, renewals are replayed.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where to look for gates."""

    experiment: Annotated[str | None, _text("NAME", "Look in this MLflow experiment alone.")] = None
    model_uri: Annotated[str | None, _text("URI", "Which gate, where several have one id.")] = None
    server: Annotated[
        str | None, _text("URL", "MLflow's address. By default MLFLOW_TRACKING_URI.", "--tracking-uri")
    ] = None


@dataclass(frozen=True, kw_only=True)
class Named(Place):
    """One gate, as a command line names it."""

    gate: Annotated[str, Argument(metavar="GATE", help=GATE_HELP)]

    @property
    def options(self) -> tuple[str, ...]:
        given = {"--experiment": self.experiment, "--model-uri": self.model_uri}
        return tuple(word for pair in given.items() if pair[1] for word in pair if word)


@dataclass(frozen=True, kw_only=True)
class Signed(Named):
    """A gate, who answers it, and why."""

    reason: Annotated[str | None, _text("TEXT", "Why, for the gate's history.", "--reason", "--why")] = None
    by: Annotated[str | None, _text("NAME", "Who answers. By default your user name.")] = None

    def __post_init__(self) -> None:
        for option, text, most in (
            ("--reason", self.reason, _LONGEST_REASON),
            ("--by", self.by, _LONGEST_NAME),
        ):
            if text and len(text) > most:
                raise ConfigurationError(f"{option} has {len(text):,} characters. Shorten it to {most:,}.")


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that its dataclass parameters declare, and pass each of those whole."""
    own = signature(command).parameters
    groups = {
        name: [
            each for each in signature(kind).parameters.values() if get_origin(each.annotation) is Annotated
        ]
        for name in own
        if is_dataclass(kind := own[name].annotation) and isinstance(kind, type)
    }

    @wraps(command)
    def run(**given: Any) -> None:
        made = {
            name: own[name].annotation(**{each.name: given.pop(each.name) for each in options})
            for name, options in groups.items()
        }
        command(**made, **given)

    spread = [each.replace(kind=each.KEYWORD_ONLY) for name in own for each in groups.get(name, [own[name]])]
    required_first = sorted(spread, key=lambda each: each.default is not each.empty)
    run.__signature__ = Signature(required_first)  # type: ignore[attr-defined]
    return run


def split(text: str | None, option: str) -> list[str] | None:
    if text is None:
        return None
    items = [item.strip() for item in text.split(",")]
    if not all(items) or len(set(items)) < len(items):
        raise ConfigurationError(f"{option} is {text!r}, but must be different names with commas between.")
    return items


def parse_shares(text: str | None) -> float | list[float] | None:
    if text is None:
        return None
    try:
        shares = [float(item) for item in text.split(",")]
    except ValueError:
        raise ConfigurationError(
            f"--source-prevalence is {text!r}, but must be shares such as 0.98,0.02, or one such as 0.02."
        ) from None
    return shares[0] if len(shares) == 1 else shares


def parse_reader_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    """`nullstr` may be repeated, and `types=COL:TYPE` too."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or (key == "types" and ":" not in value):
            raise ConfigurationError(
                f"--option is {pair!r}, but must be KEY=VALUE, such as delim=';' or types=postcode:text."
            )
        if key == "types":
            column, _, kind = value.rpartition(":")
            options.setdefault(key, {})[column] = kind
        elif key == "nullstr":
            options.setdefault(key, []).append(value)
        else:
            options[key] = value
    return options


def check_output(
    path: Path | None, option: str = "--report", suffixes: Sequence[str] = (".html", ".htm")
) -> None:
    """Refuse before the work is done. The suffix also keeps a slip from overwriting a data file."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise ConfigurationError(f"{option} is {str(path)!r}, but must be a {' or '.join(suffixes)} file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigurationError(
            f"{option} is in {str(path.parent)!r}, which is not a folder that you can write to. "
            "Create it, or choose another."
        )


@contextmanager
def working(*, log_first: bool = False) -> Iterator[Say]:
    """Yield a function that says what is happening: on a spinner, or in a log as a line now and then.

    Progress, and anything that a model prints, goes to standard error.
    """
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("")
            yield lambda text: progress.update(task, description=text)
        return
    due = time.monotonic() + (0 if log_first else _SECONDS_BETWEEN_LINES)

    def say(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(text, file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    with redirect_stdout(sys.stderr):
        yield say


def paragraph(text: str, *, indent: str = "") -> str:
    """Wrap for a terminal. In a file or a pipe a sentence stays on one line, where a search can find it."""
    if not sys.stdout.isatty():
        return indent + text
    width = min(shutil.get_terminal_size().columns, 110)
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def print_json(values: Mapping[str, Any]) -> None:
    """Strict JSON, in ASCII so that any terminal passes it on whole."""
    import msgspec

    strict = msgspec.json.encode({"schema_version": 1, **values}, enc_hook=lambda array: array.tolist())
    print(json.dumps(json.loads(strict)))
