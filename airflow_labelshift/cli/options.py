"""The options that `check` and `backtest` share, and how their text is read."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.policy import METRICS, Policy


def _text(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help, show_default=False)


Holdout = Annotated[
    str,
    _text("--holdout", "FILE", "Labelled rows that the model was not trained on: a file, folder or glob."),
]
Label = Annotated[str, _text("--label", "COL", "The column of true labels.")]
Model = Annotated[
    str | None, _text("--model", "URI", "An MLflow model's folder, or a URI such as models:/name@champion.")
]
Environment = Annotated[
    str | None,
    _text("--environment", "PYTHON", "Run the model in this Python, or with 'model' in one built for it."),
]
Scores = Annotated[
    str | None,
    _text(
        "--scores",
        "COL,COL",
        "Instead of a model: the probability columns in the order of the sorted classes, or the positive "
        "class's alone.",
    ),
]
Prediction = Annotated[
    str | None, _text("--prediction", "COL", "Instead of a model: the column of predicted labels.")
]
Classes = Annotated[
    str | None, _text("--classes", "A,B", "The classes in the order of --scores, if that is not sorted.")
]
Threshold = Annotated[float | None, _text("--threshold", "P", "Where a binary model is cut in production.")]
PositiveClass = Annotated[
    str | None,
    _text(
        "--positive-class",
        "CLASS",
        "The class that --threshold and a single --scores column are for. By default the last.",
    ),
]
SourcePrevalence = Annotated[
    str | None,
    _text(
        "--source-prevalence",
        "P,P",
        "For a rebalanced holdout: the shares that the model was deployed for, or the positive class's.",
    ),
]
Entity = Annotated[
    str | None, _text("--entity", "COL", "A column of ids, where one customer or device has many rows.")
]
Segment = Annotated[
    str | None, _text("--segment", "COL", "A column with each row's region, product or channel.")
]
Metric = Annotated[
    str | None,
    _text("--metric", "NAME", f"The loss to lower: {', '.join(METRICS)}. By default {Policy.metric}."),
]
Costs = Annotated[
    str | None, _text("--costs", "JSON", "A cost for each true and predicted class, such as [[0,1],[20,0]].")
]
Alpha = Annotated[float, Option(metavar="P", help="The chance of a false alarm.")]
MinGain = Annotated[float, Option(metavar="SHARE", help="The share of the loss that a correction must save.")]
Format = Annotated[
    str | None, _text("--format", "NAME", "parquet, csv or jsonl, if the files' names do not say.")
]
ReaderOptions = Annotated[
    list[str] | None,
    _text("--option", "KEY=VALUE", "A reader option, such as delim=';'. Repeat it for more."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The holdout, and how it and the other files are read and scored, as the user typed them."""

    holdout: str
    label: str
    model: str | None
    environment: str | None = None
    scores: str | None
    prediction: str | None
    classes: str | None
    threshold: float | None
    positive_class: str | None
    source_prevalence: str | None
    entity: str | None
    format: str | None
    options: Sequence[str] | None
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


def build_policy(*, metric: str | None, costs: str | None, **settings: Any) -> Policy:
    try:
        matrix = None if costs is None else json.loads(costs)
    except ValueError:
        raise ConfigurationError(f"--costs is {costs!r}, but must be JSON such as [[0,1],[20,0]].") from None
    return Policy(metric=metric or (Policy.metric if costs is None else "cost"), costs=matrix, **settings)


def check_output(path: Path | None, option: str, suffixes: Sequence[str]) -> None:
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
