"""From the command line's inputs to sources, a model, a measured holdout and a history's periods."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from airflow_labelshift.cli.options import Inputs, Say, parse_reader_options, parse_shares, split
from airflow_labelshift.data import Readable, open_files
from airflow_labelshift.data.source import Chunk, Selection, Shard
from airflow_labelshift.data.tables import DeltaSource
from airflow_labelshift.data.values import only_format
from airflow_labelshift.errors import ConfigurationError, DataError, ModelError
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.zones import clocks_and_offsets
from airflow_labelshift.policy import Policy
from airflow_labelshift.sources import DeltaTable, LoggedPredictions
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label, classes_from_text, match_labels, show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout

if TYPE_CHECKING:
    from airflow_labelshift.models.scorer import Scorer

_SUSPECT_ACCURACY_GAP = 0.15
_UNITS = {"hour": "h", "day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_DIGITS = re.compile(r"\d+")


class _Followed(Readable):
    """Files that report how far they have been read, and keep some columns from an unnamed model."""

    def __init__(self, files: Readable, say: Say, hidden: tuple[str, ...]) -> None:
        self.description = files.description
        self._files, self._say, self._hidden = files, say, hidden

    def chunks(self, selection: Selection, shard: Shard | None = None) -> Iterator[Chunk]:
        rows = 0
        for chunk in self._files.chunks(replace(selection, without=selection.without + self._hidden), shard):
            rows += chunk.table.num_rows
            self._say(f"Reading {self.description}: {rows:,} rows")
            yield chunk


def open_source(path: str, inputs: Inputs, say: Say, *, not_features: tuple[str, ...] = ()) -> Readable:
    files: Readable
    if os.path.isdir(os.path.join(path, "_delta_log")):
        files = DeltaSource(DeltaTable(path), path, {}, None)
    else:
        files = open_files(path, format=inputs.format, options=parse_reader_options(inputs.options))
    files.fingerprint()  # Lists the files, so that a wrong path is refused before a model is loaded.
    source = _Followed(files, say, not_features)
    if inputs.model is not None:
        return source
    scores = split(inputs.scores, "--scores")
    return source.with_logged(LoggedPredictions(path, scores=scores, prediction=inputs.prediction))


def measure(source: Readable, model: Scorer | None, inputs: Inputs, policy: Policy) -> Holdout:
    measurement = Measurement(
        label=inputs.label,
        classes=_classes(inputs.classes) or (),
        source_prevalence=parse_shares(inputs.source_prevalence),
        threshold=inputs.threshold,
        positive_class=inputs.positive_class,
        entity=inputs.entity,
        check_columns=inputs.check_columns,
        segment=inputs.segment,
        costs=policy.costs,
        cost_columns=policy.cost_columns,
        weights_by_segment=model is None,  # Whoever has the scores and the segment can apply any weights.
    )
    holdout = score_holdout(source, model, measurement)
    if inputs.scores is not None and holdout.predictions.scores is not None and inputs.classes is None:
        _check_order(holdout, holdout.predictions.scores)
    return holdout


def _check_order(holdout: Holdout, scores: Floats) -> None:
    """Nothing in a file says which class a column is for, and the wrong order makes every loss wrong."""
    shares = np.zeros_like(holdout.joint)
    np.add.at(shares, (scores.argmax(axis=1), holdout.labels), 1 / holdout.rows)
    columns, classes = linear_sum_assignment(shares, maximize=True)
    given, best = shares.trace(), shares[columns, classes].sum()
    # A score that is only too high throughout is still highest, on average, in its own class's rows.
    means = np.array([scores[holdout.labels == at].mean(axis=0) for at in columns])
    if best - given > _SUSPECT_ACCURACY_GAP and (means.argmax(axis=0) != columns).any():
        raise ConfigurationError(
            f"--scores is read as the probabilities of {show(holdout.classes)}, which gets {given:.0%} of "
            f"the holdout right. Read as {show([holdout.classes[at] for at in classes])}, it gets "
            f"{best:.0%}. Correct the columns' order, or name a single column's class with "
            "--positive-class. If it is right as it is, say so with --classes."
        )


@contextmanager
def open_model(uri: str | None, say: Say, environment: str | None = None) -> Iterator[Scorer | None]:
    """Load a folder where it lies, and any other URI through MLflow's own environment variables."""
    if uri is None:
        if environment is not None:
            raise ConfigurationError("--environment says where a model runs, so it needs --model.")
        yield None
        return
    say("Loading the model")
    with _load(uri, environment) as model:
        if (model.directory / "labelshift" / "correction.json").is_file():
            print(
                "Warning: This model is already a correction, but the batch is compared with the holdout's "
                "class mix, not with the one it was corrected for. Pass its base version to --model.",
                file=sys.stderr,
            )
        yield model


@contextmanager
def _load(uri: str, environment: str | None) -> Iterator[Scorer]:
    address = urlsplit(uri)
    if address.scheme in ("", "file"):
        folder = Path(url2pathname(address.path) if address.scheme else uri).expanduser()
        if not (folder / "MLmodel").is_file():
            raise ModelError(
                f"--model is {uri!r}, which is not a folder with an MLmodel file. Save the model there with "
                "MLflow, as in mlflow.sklearn.save_model(model, folder), or give a URI such as "
                "models:/name@champion."
            )
        with open_scorer(folder, environment) as model:
            yield model
        return
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise ConfigurationError(
            "--model is a URI, but MLFLOW_TRACKING_URI does not say where MLflow is. Set it, to an address "
            "such as http://127.0.0.1:5000 or sqlite:///mlflow.db, or give the model's folder."
        )
    from airflow_labelshift.steps.loading import loaded
    from airflow_labelshift.tracking.endpoint import Endpoint
    from airflow_labelshift.tracking.session import connect

    with connect(Endpoint()) as session, loaded(session, uri, environment) as model:
        yield model


def _classes(text: str | None) -> list[Label] | None:
    """In the order given, with "0" and "1" as the numbers that a file's labels would become."""
    names = split(text, "--classes")
    if names is None:
        return None
    typed = classes_from_text(names)
    return [typed[position] for position in match_labels(names, typed)]


@dataclass(frozen=True, kw_only=True)
class Calendar:
    """The column that dates each row, the unit to group it by, and the first period to replay."""

    column: str
    every: str | None = None
    start: str | None = None

    def __post_init__(self) -> None:
        if self.every not in (None, *_UNITS):
            raise ConfigurationError(f"--every is {self.every!r}, but must be one of {', '.join(_UNITS)}.")

    def divide(self, values: pd.Series, *, min_rows: int) -> list[tuple[str, Indices]]:
        """Each period's name and the positions of its rows, oldest first."""
        codes, distinct = pd.factorize(self._grouped(values))
        if len(values) < min_rows * len(distinct):
            raise DataError(
                f"Column {self.column!r} divides {len(values):,} rows into {len(distinct):,} periods, but "
                f"the gate needs {min_rows} rows in each. Make them longer, as with --every week."
            )
        names = [_name(value) for value in distinct]
        is_text = all(isinstance(value, str) for value in distinct)
        keys = self._keys_of_text(names) if is_text else list(distinct)
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        rank_of_row = np.array([ranks[key] for key in keys])[codes]
        rows = np.split(np.argsort(rank_of_row, kind="stable"), np.cumsum(np.bincount(rank_of_row))[:-1])
        return self._from_start([(names[codes[positions[0]]], positions) for positions in rows])

    def _grouped(self, values: pd.Series) -> pd.Series:
        """The start of each row's period on its own clock, with the offset if that tells two hours apart."""
        clocks, offsets = clocks_and_offsets(values)
        if self.every is not None:
            if not pd.api.types.is_datetime64_any_dtype(clocks):
                raise DataError(
                    f"--every needs dates or times, but column {self.column!r} holds values such as "
                    f"{show(values[:1].tolist())}. Leave --every out, and each value is a period."
                )
            clocks = clocks.dt.to_period(_UNITS[self.every]).dt.start_time
        if offsets is None or not (self.every is None or (self.every == "hour" and offsets.nunique() > 1)):
            return clocks
        codes, pairs = pd.MultiIndex.from_arrays([clocks, offsets]).factorize()
        return pd.Series([clock.tz_localize(timezone(offset)) for clock, offset in pairs], dtype=object)[
            codes
        ]

    def _keys_of_text(self, names: list[str]) -> list[Any]:
        """Text has a sure order if it is a number, counts up like "week 3", or can be only one date."""
        numbers = [_DIGITS.findall(name) for name in names]
        one_pattern = len({_DIGITS.sub("0", name) for name in names}) == 1
        if one_pattern and all(len(found) <= 1 or len(found[0]) in (4, 8) for found in numbers):
            sign = -1 if names[0].startswith("-") else 1
            return [tuple(sign * int(digits) for digits in found) for found in numbers]
        if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names):
            return [float(name) for name in names]
        if dateformat := only_format(pd.Series(names)):
            return list(pd.to_datetime(names, format=dateformat, utc=True))
        raise DataError(
            f"The periods in column {self.column!r}, such as {show(names[:3])}, have no sure order in time. "
            "Write them as numbers or with the year first, or say how they are written, as with "
            "--option dateformat=%d/%m/%Y."
        )

    def _from_start(self, periods: list[tuple[str, Indices]]) -> list[tuple[str, Indices]]:
        names = [name for name, _ in periods]
        if self.start is None:
            return periods
        if self.start not in names:
            raise ConfigurationError(
                f"--start is {self.start!r}, which is not one of the periods: {show(names)}. Name one."
            )
        return periods[names.index(self.start) :]


def _name(value: Any) -> str:
    if isinstance(value, pd.Timestamp):
        return str(value.date() if value == value.normalize() else value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
