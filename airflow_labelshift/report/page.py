"""A run's report: one HTML file that needs nothing else, and runs no script."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from heapq import nlargest
from math import sqrt

from msgspec.structs import asdict, replace

from airflow_labelshift.report import headline
from airflow_labelshift.report.charts import BatchShare, Chart, Line, history_chart, ratio_axis, share_axis
from airflow_labelshift.report.documents import (
    Documents,
    Failure,
    Fit,
    History,
    PerClass,
)
from airflow_labelshift.report.formats import is_reliable, markdown_text, plain
from airflow_labelshift.report.tables import (
    ClassRow,
    arriving_table,
    class_rows,
    comparison_table,
    followed_rows,
    measured_table,
    most_moved,
    segment_table,
    split_sentence,
    the_rest,
)
from airflow_labelshift.report.templating import render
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
    """Return the report's HTML. `links` maps the text of each link at its top to an address."""
    top = {"needs": needs_of(documents), "links": links or {}}
    if isinstance(documents, Failure):
        return render("failure.html", **top, banner=headline.FAILED, failure=documents)
    history, outcome, rows = documents.history, documents.outcome, class_rows(documents.weights)
    drawn, followed = most_moved(rows, _DRAWN_CLASSES), followed_rows(rows, documents)
    comparison = outcome.comparison if outcome else None
    audit, cells = documents.audit, _fit_cells(documents.fit)
    truth = audit.true_prevalence if audit else None
    return render(
        "report.html",
        **asdict(documents),
        **top,
        banner=headline.banner(documents),
        reliable=is_reliable(documents.verdict.verdict),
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
        matrix=ConfusionChart(list(zip(*documents.confusion.counts, strict=True))),
        cells=cells,
        cell_shares=share_axis(cell[1:] for cell in cells),
        timelines=[_history_chart(history, row, truth) for row in followed if len(history.batches) > 1],
        comparison=comparison,
        compared=comparison and comparison_table(comparison),
        measured=audit and measured_table(audit, documents.verdict),
        truth=truth,
        arriving=arriving_table(documents, followed[0]),
        delays=_delay_chart(history, rows),
        by_segment=segment_table(documents, _LISTED_SEGMENTS),
        split=split_sentence(documents),
    )


def describe_run(record: Documents | Failure) -> str:
    """Return the top of the report in Markdown, which MLflow shows as the run's description."""
    title = (headline.FAILED if isinstance(record, Failure) else headline.banner(record)).title
    needs = needs_of(record)
    tasks = [f"You need to: {need.task}." for need in needs] or ["Nothing to do."]
    commands = dict.fromkeys(f"    {command}" for need in needs for command in need.commands)
    return "\n\n".join([markdown_text(" ".join([f"{title}.", *tasks])), *commands])


def _model_names(documents: Documents) -> dict[str, str]:
    """Return what to call the base, the serving model and the candidate."""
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
    """`counts[j][i]` counts the rows of class j that are predicted as i. Each row of `shares` sums to 1."""

    counts: list[tuple[int, ...]]

    @cached_property
    def shares(self) -> list[list[float]]:
        totals = [sum(row) or 1 for row in self.counts]
        return [[count / total for count in row] for row, total in zip(self.counts, totals, strict=True)]

    @property
    def fits_a_table(self) -> bool:
        return len(self.counts) <= _TABLE_CLASSES

    def mistakes(self) -> list[tuple[float, int, int]]:
        """Return the share, true class and prediction of the commonest errors."""
        return nlargest(_MISTAKES, (cell for cell in self._filled() if cell[1] != cell[2]))

    def shaded_paths(self) -> dict[float, str]:
        """Return the fullest cells as unit squares, in one SVG path for each opacity."""
        paths: dict[float, list[str]] = {}
        for share, true, predicted in nlargest(_GRID_CELLS, self._filled()):
            opacity = max(round(_SHADES * sqrt(share)), 1) / _SHADES
            paths.setdefault(opacity, []).append(f"M{predicted} {true}h1v1h-1z")
        return {opacity: "".join(squares) for opacity, squares in paths.items()}

    def _filled(self) -> list[tuple[float, int, int]]:
        return [(share, j, i) for j, row in enumerate(self.shares) for i, share in enumerate(row) if share]


def _fit_cells(fit: Fit) -> list[tuple[str, float, float]]:
    """Return the name, observed share and fitted share of each range of the scores, or of the worst fitted.

    The list is empty where any batch would fit.
    """
    if not (fit.degrees and fit.cells and fit.observed and fit.fitted):
        return []
    cells = list(zip(fit.cells, fit.observed, fit.fitted, strict=True))
    if len(cells) <= _FIT_CELLS:
        return cells
    return nlargest(_FIT_CELLS, cells, key=lambda c: abs(c[1] - c[2]) / sqrt(c[1] + c[2] + 1e-12))


def _delay_chart(history: History, rows: list[ClassRow]) -> Chart | None:
    curves = history.arriving.curves if history.arriving else {}
    styles = zip(("main", "truth", "aside"), curves.items(), strict=False)
    lines = [Line(style, f"class {rows[at].name}", curve) for style, (at, curve) in styles]
    if not lines or len(lines[0].values) < 2:
        return None
    names = [str(age) for age in range(len(lines[0].values))]
    return Chart(
        title="Share of each class that is known, by batches since", names=names, lines=lines, is_share=True
    )


def _history_chart(history: History, row: ClassRow, audited: PerClass) -> Chart:
    """`audited` is the last batch's mix by its labels, which came after the history was written."""
    *earlier, last = history.batches
    batches = [
        BatchShare(
            batch_id=batch.batch_id,
            batch_time=datetime.fromisoformat(batch.batch_time) if batch.batch_time else None,
            verdict=batch.verdict,
            action=batch.action,
            share=batch.prevalence[row.index] if batch.prevalence else None,
            low=batch.low[row.index] if batch.low else None,
            high=batch.high[row.index] if batch.high else None,
            true_share=batch.true_prevalence[row.index] if batch.true_prevalence else None,
        )
        for batch in (*earlier, replace(last, true_prevalence=audited))
    ]
    return history_chart(row.name, batches, source=row.source, serving=history.serving_batch_id)
