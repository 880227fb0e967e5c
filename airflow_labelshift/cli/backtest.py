"""`labelshift backtest`: a labelled history, period by period, through the gate."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from airflow_labelshift.cli.options import Inputs, paragraph, parse_reader_options, print_json, working
from airflow_labelshift.cli.reading import Calendar, measure, open_model, open_source
from airflow_labelshift.data import Readable
from airflow_labelshift.data.batch_rows import LabelledFrame
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import read_selection
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.gate.backtest import Backtest, Labelling, Period, Renewed, Retrain, replay
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.report.backtest import (
    backtest_lines,
    conclusion,
    find_decay,
    followed_class,
    track_records,
)
from airflow_labelshift.report.backtest_page import render_backtest
from airflow_labelshift.report.formats import plain
from airflow_labelshift.stats.arrays import Indices
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.candidates import Refit, refit_with_labels
from airflow_labelshift.steps.scoring import read_features, score_frame, score_labelled


def build_labelling(delay: int | None, count: int | None, promote: str, policy: Policy) -> Labelling | None:
    """From `--label-delay`, `--labels-per-period` and `--promote`. None if the gate gets no labels."""
    if promote not in ("always", "confirmed"):
        raise ConfigurationError(f"--promote is {promote!r}, but must be always or confirmed.")
    if delay is not None and delay < 1:
        raise ConfigurationError(
            f"--label-delay is {delay}, but must be 1 or more: a period is checked before its labels come."
        )
    if delay is not None and delay > policy.remembered:
        raise ConfigurationError(
            f"--label-delay is {delay}, but the gate remembers {policy.remembered} periods. Raise --horizon, "
            "or make the periods longer with --every."
        )
    if count is not None and count < 1:
        raise ConfigurationError(
            f"--labels-per-period is {count}, but must be 1 or more. Leave it out to use all the labels."
        )
    if delay or count:
        return Labelling(delay=delay or 1, per_period=count, confirms=promote == "confirmed")
    if promote == "confirmed":
        raise ConfigurationError(
            "--promote confirmed waits for labels, and the gate gets none. Add --label-delay N."
        )
    return None


def run_backtest(
    inputs: Inputs,
    *,
    history: str,
    train: str | None,
    calendar: Calendar,
    policy: Policy,
    labelling: Labelling | None,
    as_json: bool,
    plot: Path | None,
    report: Path | None,
) -> None:
    if train and (inputs.model is None or labelling is None):
        raise ConfigurationError(
            "--train refits the model on late labels, so it needs --model and --label-delay."
        )
    with working(log_first=True) as say, ExitStack() as stack:
        labelled, later = (
            open_source(path, inputs, say, not_features=(calendar.column,))
            for path in (inputs.holdout, history)
        )
        # Read apart from the features and before them, so that a mistake here costs no scoring.
        keys = _read_keys(later, calendar, inputs)
        divisions = calendar.divide(keys[calendar.column], min_rows=policy.min_rows)
        if labelling and labelling.delay >= len(divisions):
            raise ConfigurationError(
                f"With a delay of {labelling.delay}, no label would arrive within the history's "
                f"{len(divisions)} period(s). Shorten --label-delay, or replay more periods."
            )
        model = stack.enter_context(open_model(inputs.model, say, inputs.environment))
        holdout = measure(labelled, model, inputs)
        labels, predictions = score_labelled(later, model, holdout.measurement)
        if len(labels) != len(keys):
            raise DataError(f"{later.description} changed while it was read. Run again on a settled copy.")
        entities = None if inputs.entity is None else keys[inputs.entity].to_numpy()

        def periods() -> Iterator[Period]:
            for number, (name, rows) in enumerate(divisions, 1):
                say(f"Replaying period {number} of {len(divisions)}")
                yield Period(
                    name, labels[rows], predictions.take(rows), None if entities is None else entities[rows]
                )

        retrain = None
        if train and model:
            refit = Refit(train=open_source(train, inputs, say, not_features=(calendar.column,)))
            retrain = _retrainer(model, holdout, labelled, later, [rows for _, rows in divisions], refit)
        result = replay(holdout, periods(), policy=policy, labelling=labelling, retrain=retrain)
    _show(
        result,
        followed_class(result, holdout.measurement.positive),
        as_json=as_json,
        plot=plot,
        report=report,
    )


def _show(result: Backtest, followed: int, *, as_json: bool, plot: Path | None, report: Path | None) -> None:
    if plot is not None:
        from airflow_labelshift.report.backtest_page import draw_backtest

        draw_backtest(result, followed).savefig(plot)
    if report is not None:
        report.write_text(render_backtest(result, followed), encoding="utf-8")
    if as_json:
        totals = {name: getattr(result, name) for name in ("loss", "accuracy", "corrections", "segment_loss")}
        found = {"track_record": track_records(result), "decay": find_decay(result)}
        print_json({**vars(result), **totals, **found, "conclusion": conclusion(result)})
        return
    print(*backtest_lines(result, followed), "", sep="\n")
    print("Add --plot FILE.png to draw this." if plot is None else f"The plot is in {plot}")
    if report is not None:
        print(f"The report is in {report}")
    print(paragraph(plain(conclusion(result))))


def _retrainer(
    model: Scorer,
    holdout: Holdout,
    labelled: Readable,
    history: Readable,
    periods: Sequence[Indices],
    refit: Refit,
) -> Retrain:
    """Return what refits `model` as a DAG's renewal does. `periods` are each one's rows in the `history`."""
    measurement = holdout.measurement
    known, later = (read_features(each, model, measurement) for each in (labelled, history))

    def retrain(training: Mapping[int, Indices]) -> Renewed:
        taught = [periods[at][rows] for at, rows in training.items()]
        frames = [
            LabelledFrame(later.frame.iloc[rows], later.labels[rows], np.ones(len(rows)), len(rows))
            for rows in taught
        ]
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            refit_with_labels(
                model, folder, frames, holdout.source_prevalence, holdout=holdout, rows=labelled, refit=refit
            )
            with open_scorer(folder, model.environment) as renewed:
                on_holdout, on_history = (
                    replace(score_frame(renewed, each.frame, measurement), segments=each.segments)
                    for each in (known, later)
                )
        return lambda at: on_holdout if at is None else on_history.take(periods[at])

    return retrain


def _read_keys(source: Readable, calendar: Calendar, inputs: Inputs) -> pd.DataFrame:
    """Each row's period, and its entity."""
    as_times = calendar.every is not None or "dateformat" in parse_reader_options(inputs.options)
    types = {} if inputs.entity is None else {inputs.entity: "label"}
    types[calendar.column] = "clock" if as_times else "label"
    keys = read_selection(source, Selection(columns=tuple(types), types=types, complete=tuple(types)))
    if keys.empty:
        raise DataError(f"There are no rows in {source.description}. Give labelled rows to replay.")
    return keys
