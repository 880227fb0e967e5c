"""A backtest's charts: in one HTML file in the style of a run's report, or as a picture for `--plot`."""

from collections.abc import Sequence
from math import ceil
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np

from airflow_labelshift.gate.advice import Advice
from airflow_labelshift.gate.backtest import Backtest
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report import backtest as words
from airflow_labelshift.report.charts import Chart, Line, Mark, Series
from airflow_labelshift.report.formats import class_name, plain
from airflow_labelshift.report.templating import Banner, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Over two years of days. The charts have every period.
_LISTED_PERIODS = 1000
# The page's styles of line and mark, as Matplotlib's format strings.
_FORMATS = {"main": "C0.-", "truth": "k.:", "aside": "C3--", "asked": "kx", "serving": "kv"}


def render_backtest(
    result: Backtest, followed: int, advice: Advice, lines: Sequence[str], subject: str
) -> str:
    """Return the page. It shows the share of the class at `followed`, and `lines` for the DAG.

    `subject` says which data and model were replayed.
    """
    periods, measured = words.period_table(result, followed), words.measured_table(result)
    return render(
        "backtest.html",
        result=result,
        words=words,
        banner=_banner(result, advice),
        advice=advice,
        lines=lines,
        subject=subject,
        followed=followed,
        charts=_charts(result, followed),
        periods=[periods[0], *periods[1:][-_LISTED_PERIODS:]],
        measured=[measured[0], *measured[1:][-_LISTED_PERIODS:]],
    )


def draw_backtest(result: Backtest, followed: int) -> "Figure":
    """Return the page's charts of shares and losses as a figure that can be saved as PNG, SVG or PDF."""
    from matplotlib.figure import Figure

    figure, charts = Figure(figsize=(10, 6.5), dpi=120, layout="constrained"), _charts(result, followed)
    figure.suptitle(fill(words.conclusion(result), 115), fontsize=10, x=0.01, ha="left", parse_math=False)
    for axes, chart in zip(figure.subplots(2, sharex=True), (charts["share"], charts["loss"]), strict=True):
        for line in chart.lines:
            axes.plot(np.array(line.values, float), _FORMATS[line.style], label=line.label)
        for shape, label in {mark.shape: mark.label for mark in chart.marks}.items():
            places = [mark.position for mark in chart.marks if mark.shape == shape]
            axes.plot(places, [chart.axis.ticks[-1]] * len(places), _FORMATS[shape], label=label)
        axes.fill_between(range(len(chart.low)), *np.array([chart.low, chart.high], float), alpha=0.15)
        axes.set_ylabel(chart.title, parse_math=False)
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    ticks = range(0, len(chart.names), ceil(len(chart.names) / 12))
    axes.set_xticks(ticks, [chart.names[at] for at in ticks], rotation=30, ha="right", parse_math=False)
    return figure


def _banner(result: Backtest, advice: Advice) -> Banner:
    title = "Adopt the gate" if advice.adopt else "Monitor only"
    if words.find_decay(result):
        return Banner("!", f"{title}, and train the model afresh: it has decayed", "other_shift")
    return Banner("\N{CHECK MARK}" if advice.adopt else "=", title, "stable")


def _charts(result: Backtest, followed: int) -> dict[str, Chart]:
    periods, names = result.periods, [plain(period.name, 20) for period in result.periods]

    def share(field: str) -> Series:
        mixes = (getattr(period, field) for period in periods)
        return [None if mix is None else float(mix[followed]) for mix in mixes]

    corrections = [
        Mark("serving" if period.basis == "labels" else "asked", f"correction from {period.basis}", at)
        for at, period in enumerate(periods)
        if period.promoted
    ]
    losses = [
        Line(style, words.STRATEGY_NAMES[name], [period.loss.get(name) for period in periods])
        for style, name in (("aside", "paper"), ("truth", "never"), ("main", "gate"))
    ]
    shares = [Line("aside", "from the scores alone", share("prevalence"))] if result.labelling else []
    shares += [
        Line("truth", "true share", share("true_prevalence")),
        Line("main", "best estimate" if result.labelling else "estimate", share("best_prevalence")),
    ]
    best = [period.with_best_weights for period in periods]
    decay = [
        Line("truth", "what the holdout gives", [each.expected if each else None for each in best]),
        Line("main", "with the period's best weights", [each.loss if each else None for each in best]),
    ]
    metric = METRIC_NAMES[result.metric].capitalize()
    return {
        "loss": Chart(title=metric, names=names, lines=losses, marks=corrections),
        "decay": Chart(title="Log-loss", names=names, lines=decay),
        "share": Chart(
            title=f"Share of class {class_name(result.classes[followed])}",
            names=names,
            lines=shares,
            marks=corrections,
            low=share("best_low"),
            high=share("best_high"),
            is_share=True,
        ),
    }
