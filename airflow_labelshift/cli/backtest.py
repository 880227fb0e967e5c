"""`labelshift backtest`: a labelled history, period by period, through the gate."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.cli.arrivals import arrivals, read_times
from airflow_labelshift.cli.options import (
    Inputs,
    Replaying,
    paragraph,
    parse_reader_options,
    print_json,
    working,
)
from airflow_labelshift.cli.reading import Calendar, measure, open_model, open_source
from airflow_labelshift.correction.holdout_checks import check_unseen
from airflow_labelshift.data import Readable
from airflow_labelshift.data.batch_rows import LabelledFrame
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.stream import read_selection
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.gate.advice import Advice, Settings, advise
from airflow_labelshift.gate.backtest import Backtest, replay
from airflow_labelshift.gate.player import Labelling, Period, Renewed, Retrain
from airflow_labelshift.gate.store import OPEN_BATCHES
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.report.backtest import (
    advice_lines,
    backtest_lines,
    conclusion,
    find_decay,
    followed_class,
    track_records,
)
from airflow_labelshift.report.backtest_page import draw_backtest, render_backtest
from airflow_labelshift.report.formats import plain
from airflow_labelshift.stats.arrays import Indices
from airflow_labelshift.stats.classes import as_column, encode_labels
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.candidates import Refit, refit_with_labels
from airflow_labelshift.steps.scoring import hash_source, read_features, score_frame, score_labelled
from airflow_labelshift.tracking.endpoint import without_credentials


def _labelling(replaying: Replaying, policy: Policy) -> Labelling | None:
    """Return how the gate gets labels, or None if it gets none."""
    delay, count, promote = replaying.label_delay, replaying.labels_per_period, replaying.promote
    is_dated = bool(replaying.known_at)
    if promote not in ("always", "confirmed"):
        raise ConfigurationError(f"--promote is {promote!r}, but must be always or confirmed.")
    if delay is not None and delay < 1:
        raise ConfigurationError(
            f"--label-delay is {delay}, but must be 1 or more: a period is checked before its labels come."
        )
    if delay is not None and delay > (most := max(policy.remembered, OPEN_BATCHES)):
        raise ConfigurationError(
            f"--label-delay is {delay}, but the gate remembers {most} periods. Raise --horizon, or make the "
            "periods longer with --every."
        )
    if count is not None and count < 1:
        raise ConfigurationError(
            f"--labels-per-period is {count}, but must be 1 or more. Leave it out to use all the labels."
        )
    if delay or count or is_dated:
        return Labelling(
            delay=delay or 1, per_period=count, confirms=promote == "confirmed", is_dated=is_dated
        )
    if promote == "confirmed":
        raise ConfigurationError(
            "--promote confirmed waits for labels, and the gate gets none. Add --label-delay N."
        )
    return None


def run_backtest(
    inputs: Inputs,
    replaying: Replaying,
    policy: Policy,
    *,
    as_json: bool,
    plot: Path | None,
    report: Path | None,
) -> None:
    result, advice, holdout, subject = _replay(inputs, replaying, policy)
    lines = advice_lines(advice, policy, holdout.measurement)
    followed = followed_class(result, holdout.measurement.positive)
    if plot is not None:
        draw_backtest(result, followed).savefig(plot)
    if report is not None:
        report.write_text(render_backtest(result, followed, advice, lines, subject), encoding="utf-8")
    if as_json:
        print_json(_as_json(result, followed, advice, lines))
        return
    print(*backtest_lines(result, followed), "", sep="\n")
    print("Add --plot FILE.png to draw this." if plot is None else f"The plot is in {plot}")
    if report is not None:
        print(f"The report is in {report}")
    print(paragraph(plain(conclusion(result))), "", paragraph(plain(advice.reason)), sep="\n")
    print("The arguments for LabelShiftTaskGroup:", *(f"    {plain(line)}" for line in lines), sep="\n")


def _replay(inputs: Inputs, replaying: Replaying, policy: Policy) -> tuple[Backtest, Advice, Holdout, str]:
    """Return the result, the advice, the holdout, and a sentence on what was replayed."""
    calendar = Calendar(column=replaying.period, every=replaying.every, start=replaying.start)
    labelling, train = _labelling(replaying, policy), replaying.train
    known_at, default_label = replaying.known_at, replaying.default_label
    if train and (inputs.model is None or labelling is None):
        raise ConfigurationError(
            "--train refits the model on late labels, so it needs --model and --label-delay."
        )
    if default_label is not None and known_at is None:
        raise ConfigurationError(
            "--default-label needs --known-at, to tell a row that got no label from one that may yet get it."
        )
    aside = (calendar.column, *filter(None, [known_at]))
    with ExitStack() as stack, ExitStack() as reading:
        say = reading.enter_context(working())
        labelled, later = (
            open_source(path, inputs, say, not_features=aside) for path in (inputs.holdout, replaying.history)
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
        holdout = measure(labelled, model, inputs, policy)
        labels, predictions = score_labelled(later, model, holdout.measurement, may_be_pending=True)
        if len(labels) != len(keys):
            raise DataError(f"{later.description} changed while it was read. Run again on a settled copy.")
        entities = None if inputs.entity is None else keys[inputs.entity].to_numpy()

        waits, is_open = None, np.zeros(len(divisions), bool)
        if known_at and labelling:
            default = None if default_label is None else _position(default_label, holdout)
            times = read_times(later, calendar.column, known_at, keys[calendar.column])
            labels, waits, is_open = arrivals(
                labels, *times, [rows for _, rows in divisions], default, known_at
            )
            labelling = replace(labelling, default=None if default is None else holdout.classes[default])

        def periods() -> Iterator[Period]:
            for number, (name, rows) in enumerate(divisions, 1):
                say(f"Replaying period {number} of {len(divisions)}")
                yield Period(
                    name,
                    labels[rows],
                    predictions.take(rows),
                    None if entities is None else entities[rows],
                    None if waits is None else waits[rows],
                    is_open[number - 1],
                )

        retrain = None
        if train and model:
            refit = Refit(train=open_source(train, inputs, say, not_features=aside))
            held, columns = hash_source(labelled, model, holdout.measurement)
            trained, _ = hash_source(refit.train, model, holdout.measurement, columns=columns)
            check_unseen(held, trained, refit.train.description)
            retrain = _retrainer(
                model, holdout, labelled, later, [rows for _, rows in divisions], labels, refit
            )
        reading.close()
        say = stack.enter_context(working(log_first=True))

        def replay_with(settings: Settings) -> Backtest:
            return replay(
                holdout,
                periods(),
                policy=replace(policy, min_gain=settings.min_gain),
                labelling=labelling and replace(labelling, confirms=settings.promote == "confirmed"),
                retrain=retrain if settings.renew else None,
            )

        promote = "confirmed" if labelling and labelling.confirms else True
        result = replay_with(
            given := Settings(promote=promote, min_gain=policy.min_gain, renew=bool(retrain))
        )
        advice = advise(result, given, replay_with)
    scorer = without_credentials(inputs.model or f"the logged {inputs.scores or inputs.prediction}")
    subject = (
        f"{later.description}, from {divisions[0][0]} to {divisions[-1][0]}, scored by {scorer}, against "
        f"{labelled.description}. Replayed on {datetime.now(UTC):%Y-%m-%d}."
    )
    return result, advice, holdout, subject


def _as_json(result: Backtest, followed: int, advice: Advice, lines: Sequence[str]) -> dict[str, Any]:
    return {
        **vars(result),
        **{name: getattr(result, name) for name in ("loss", "accuracy", "corrections", "segment_loss")},
        "pooled": {name: result.pooled(name, followed) for name in ("gate", "never")},
        "track_record": track_records(result),
        "decay": find_decay(result),
        "conclusion": conclusion(result),
        "advice": {**vars(advice), "lines": lines},
    }


def _retrainer(
    model: Scorer,
    holdout: Holdout,
    labelled: Readable,
    history: Readable,
    periods: Sequence[Indices],
    labels: Indices,
    refit: Refit,
) -> Retrain:
    """Return what refits `model` as a DAG's renewal does. `periods` are each one's rows in the `history`."""
    measurement = holdout.measurement
    known = read_features(labelled, model, measurement)
    later = read_features(history, model, measurement, may_be_pending=True)

    def retrain(training: Mapping[int, Indices]) -> Renewed:
        taught = [periods[at][rows] for at, rows in training.items()]
        frames = [
            LabelledFrame(later.frame.iloc[rows], labels[rows], np.ones(len(rows)), len(rows))
            for rows in taught
        ]
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            refit_with_labels(
                model, folder, frames, holdout.source_prevalence, holdout=holdout, rows=labelled, refit=refit
            )
            with open_scorer(folder, model.environment) as renewed:
                on_holdout, on_history = (
                    each.with_rows(score_frame(renewed, each.frame, measurement), measurement)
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


def _position(label: str, holdout: Holdout) -> int:
    return int(encode_labels(as_column([label], what=""), holdout.classes, what="--default-label")[0])
