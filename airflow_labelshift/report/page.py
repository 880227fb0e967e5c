"""A run's report: one HTML file that needs nothing else, and runs no script."""

from dataclasses import dataclass
from datetime import datetime
from heapq import nlargest
from math import sqrt

from msgspec.structs import asdict, replace

from airflow_labelshift.report import headline
from airflow_labelshift.report.charts import Axis, Point, Timeline, ratio_axis, share_axis
from airflow_labelshift.report.documents import (
    Confusion,
    Documents,
    Failure,
    Fit,
    History,
    PastBatch,
    PerClass,
)
from airflow_labelshift.report.formats import batch_name, markdown_text, plain
from airflow_labelshift.report.tables import (
    ClassRow,
    class_rows,
    comparison_table,
    followed_rows,
    measured_table,
    most_moved,
    segment_table,
    split_sentence,
    the_rest,
)
from airflow_labelshift.report.templating import templates
from airflow_labelshift.report.todo import needs_of

_DRAWN_CLASSES = 12
_LISTED_CLASSES = 300
_LISTED_SEGMENTS = 50
_TABLE_CLASSES = 10
_GRID_CELLS = 2500
_SHADES = 8
_MISTAKES = 5
_FIT_CELLS = 14


def render_report(documents: Documents | Failure, *, links: dict[str, str] | None = None) -> str:
    """`links` lead to other pages, by their text."""
    top = {"needs": needs_of(documents), "links": links or {}}
    if isinstance(documents, Failure):
        return templates().get_template("failure.html").render(top, banner=headline.FAILED, failure=documents)
    history, outcome, rows = documents.history, documents.outcome, class_rows(documents.weights)
    drawn, followed = most_moved(rows, _DRAWN_CLASSES), followed_rows(rows, documents)
    comparison = outcome.comparison if outcome else None
    audit = documents.audit
    truth = audit.true_prevalence if audit else None
    return (
        templates()
        .get_template("report.html")
        .render(
            asdict(documents) | top,
            banner=headline.banner(documents),
            reliable=headline.is_reliable(documents.verdict.verdict),
            points=headline.key_points(documents, followed[0]),
            reason=headline.reason_of(documents),
            certainty=headline.certainty(documents),
            models=_model_names(documents),
            rows=rows,
            drawn=drawn,
            rest=the_rest(rows, drawn),
            listed=most_moved(rows, _LISTED_CLASSES),
            followed=followed,
            shares=share_axis((row.before, row.now, row.high, row.best_high) for row in drawn),
            ratios=ratio_axis(value for row in drawn for value in (row.weight, row.weight_high)),
            matrix=ConfusionChart.of(documents.confusion),
            mixture=fit_chart(documents.fit),
            timelines=[history_chart(history, row, truth) for row in followed if len(history.batches) > 1],
            comparison=comparison,
            compared=comparison and comparison_table(comparison),
            measured=audit and measured_table(audit, documents.verdict),
            truth=truth,
            by_segment=segment_table(documents, _LISTED_SEGMENTS),
            split=split_sentence(documents),
        )
    )


def describe_run(record: Documents | Failure) -> str:
    """The top of the report in Markdown, which MLflow shows as the run's description."""
    title = (headline.FAILED if isinstance(record, Failure) else headline.banner(record)).title
    needs = needs_of(record)
    tasks = [f"You need to: {need.task}." for need in needs] or ["Nothing to do."]
    commands = dict.fromkeys(f"    {command}" for need in needs for command in need.commands)
    return "\n\n".join([markdown_text(" ".join([f"{title}.", *tasks])), *commands])


def _model_names(documents: Documents) -> dict[str, str]:
    """What to call each model that a figure can describe."""
    names = {"base": "the base model", "serving": "the serving model", "candidate": "the candidate"}
    if (known := documents.provenance) is None:
        return names
    name, version = plain(known.model_name, 60), documents.outcome and documents.outcome.version
    return {
        "base": f"{plain(known.base_name or known.model_name, 60)} version {plain(known.base_version)}",
        "serving": f"{name} version {plain(documents.verdict.serving_version or known.model_version)}",
        "candidate": f"version {plain(version)}" if version else names["candidate"],
    }


@dataclass(frozen=True)
class ConfusionChart:
    """`shares[j][i]` is the share of class j's rows that are predicted as i: a row for each true class."""

    counts: list[list[int]]
    shares: list[list[float]]

    @classmethod
    def of(cls, document: Confusion) -> "ConfusionChart":
        counts = [list(column) for column in zip(*document.counts, strict=True)]
        totals = [sum(row) or 1 for row in counts]
        return cls(counts, [[n / total for n in row] for row, total in zip(counts, totals, strict=True)])

    @property
    def fits_a_table(self) -> bool:
        return len(self.counts) <= _TABLE_CLASSES

    def mistakes(self) -> list[tuple[float, int, int]]:
        """The share, true class and prediction of the commonest errors."""
        return nlargest(_MISTAKES, (cell for cell in self._filled() if cell[1] != cell[2]))

    def shaded_paths(self) -> dict[float, str]:
        """The fullest cells as unit squares, in one SVG path for each opacity."""
        paths: dict[float, list[str]] = {}
        for share, true, predicted in nlargest(_GRID_CELLS, self._filled()):
            opacity = max(round(_SHADES * sqrt(share)), 1) / _SHADES
            paths.setdefault(opacity, []).append(f"M{predicted} {true}h1v1h-1z")
        return {opacity: "".join(squares) for opacity, squares in paths.items()}

    def _filled(self) -> list[tuple[float, int, int]]:
        return [(share, j, i) for j, row in enumerate(self.shares) for i, share in enumerate(row) if share]


@dataclass(frozen=True)
class FitCell:
    name: str
    observed: float
    fitted: float

    @property
    def misfit(self) -> float:
        return abs(self.observed - self.fitted) / sqrt(self.observed + self.fitted + 1e-12)


@dataclass(frozen=True)
class FitChart:
    cells: list[FitCell]
    total: int
    axis: Axis


def fit_chart(fit: Fit) -> FitChart | None:
    """All the ranges of the scores in order, or those that fit worst. None where any batch would fit."""
    if not (fit.degrees and fit.cells and fit.observed and fit.fitted):
        return None
    cells = [
        FitCell(plain(name, 60), observed, fitted)
        for name, observed, fitted in zip(fit.cells, fit.observed, fit.fitted, strict=True)
    ]
    shown = cells if len(cells) <= _FIT_CELLS else nlargest(_FIT_CELLS, cells, key=lambda cell: cell.misfit)
    return FitChart(shown, len(cells), share_axis((cell.observed, cell.fitted) for cell in shown))


def history_chart(history: History, row: ClassRow, audited: PerClass = None) -> Timeline:
    """`audited` is the last batch's mix by its labels, which came after the history was written."""
    *earlier, last = history.batches

    def point(batch: PastBatch) -> Point:
        share, low, high, truth = (
            each[row.index] if each else None
            for each in (batch.prevalence, batch.low, batch.high, batch.true_prevalence)
        )
        asked = "asked" if batch.action == "retrain" else None
        return Point(
            name=batch_name(batch.batch_id),
            time=datetime.fromisoformat(batch.batch_time) if batch.batch_time else None,
            verdict=batch.verdict,
            correction="serving" if batch.batch_id == history.serving_batch_id else asked,
            share=share,
            low=low,
            high=high,
            truth=truth,
        )

    points = [point(batch) for batch in (*earlier, replace(last, true_prevalence=audited))]
    return Timeline.of(row.name, points, source=row.source)
