"""A backtest as one HTML file that needs nothing else, in the style of a run's report."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from airflow_labelshift.gate.backtest import Backtest
from airflow_labelshift.report import backtest as words
from airflow_labelshift.report.backtest import find_decay
from airflow_labelshift.report.charts import Axis, linear_axis
from airflow_labelshift.report.formats import NAME_LIMIT, class_name, performance, plain
from airflow_labelshift.report.tables import Table, performance_names
from airflow_labelshift.report.templating import Banner, templates

Series = Sequence[float | None]
# Over two years of days. The charts have every period.
_LISTED_PERIODS = 1000
# An axis goes this far above the lines that matter: one wide interval or wild loss would flatten them.
_HEADROOM = 1.5
_LOOKS = {
    "helped": ("\N{CHECK MARK}", "stable"),
    "made no difference": ("=", "stable"),
    "done harm": ("!", "other_shift"),
}


@dataclass(frozen=True)
class LineChart:
    """SVG paths in a square of 100, each under the name of its style."""

    axis: Axis
    lines: dict[str, str]
    band: str = ""


def render_backtest(result: Backtest, followed: int) -> str:
    periods, table = result.periods, words.period_table(result, followed)
    places = _places(len(periods))
    return (
        templates()
        .get_template("backtest.html")
        .render(
            result=result,
            banner=_banner(result),
            conclusion=words.conclusion(result),
            setting=words.setting(result),
            followed=class_name(result.classes[followed]),
            shares=_share_chart(result, followed),
            losses=_loss_chart(result),
            decay=_decay_chart(result),
            corrections=[(x, each.basis) for x, each in zip(places, periods, strict=True) if each.promoted],
            strategies=words.strategy_table(result),
            segments=words.segment_table(result),
            estimates=words.estimate_table(result, followed),
            performance=words.performance_table(result),
            caption=words.period_caption(result, followed),
            periods=[table[0], *table[1:][-_LISTED_PERIODS:]],
            measured=_measured_periods(result),
            word_columns=words.WORD_COLUMNS,
            footnotes=words.footnotes(result),
        )
    )


def _banner(result: Backtest) -> Banner:
    effect = words.effect(result)
    sign, tone = _LOOKS[effect]
    if find_decay(result):
        link = "but" if effect == "helped" else "and"
        return Banner("!", f"The gate would have {effect}, {link} the model has decayed", "other_shift")
    return Banner(sign, f"The gate would have {effect}", tone)


def _measured_periods(result: Backtest) -> Table:
    names = performance_names(result.metric)
    return [("period", *names.values())] + [
        (plain(period.name, NAME_LIMIT), *(performance(name, period.measured.get(name)) for name in names))
        for period in result.periods[-_LISTED_PERIODS:]
    ]


def _share_chart(result: Backtest, followed: int) -> LineChart:
    def series(name: str) -> Series:
        columns = (getattr(period, name) for period in result.periods)
        return [None if column is None else float(column[followed]) for column in columns]

    lines = {"truth": series("true_prevalence"), "main": series("best_prevalence")}
    low, high, aside = series("best_low"), series("best_high"), series("prevalence")
    axis = _axis(list(lines.values()), [high, aside])
    if result.labelling:
        lines = {"aside": aside, **lines}
    outlines = zip(_stretches(low, axis), _stretches(high, axis), strict=True)
    band = "".join(f"M{' '.join([*below, *reversed(above)])}z" for below, above in outlines)
    return _chart(lines, axis, band)


def _loss_chart(result: Backtest) -> LineChart:
    gate, never, paper = ([p.loss.get(name) for p in result.periods] for name in ("gate", "never", "paper"))
    return _chart({"aside": paper, "truth": never, "main": gate}, _axis([gate, never], [paper]))


def _decay_chart(result: Backtest) -> LineChart:
    known = [period.with_best_weights for period in result.periods]
    lines: dict[str, Series] = {
        "truth": [best.expected if best else None for best in known],
        "main": [best.loss if best else None for best in known],
    }
    return _chart(lines, _axis(list(lines.values()), []))


def _axis(whole: Sequence[Series], cut: Sequence[Series]) -> Axis:
    needed, wanted = (max((v or 0.0 for line in lines for v in line), default=0.0) for lines in (whole, cut))
    return linear_axis(max(needed, min(wanted, _HEADROOM * needed)))


def _chart(lines: dict[str, Series], axis: Axis, band: str = "") -> LineChart:
    # "h0" draws a dot where a stretch is a single period.
    paths = {
        style: "".join(f"M{' '.join(points)}h0" for points in _stretches(line, axis))
        for style, line in lines.items()
    }
    return LineChart(axis, paths, band)


def _stretches(line: Series, axis: Axis) -> list[list[str]]:
    """The points of each run of periods that have the figure."""
    points = (
        "" if value is None else f"{x:g},{100 - axis.at(value):.1f}"
        for x, value in zip(_places(len(line)), line, strict=True)
    )
    return [list(run) for is_known, run in groupby(points, key=bool) if is_known]


def _places(count: int) -> list[float]:
    return [round(100 * (position + 0.5) / count, 2) for position in range(count)]
