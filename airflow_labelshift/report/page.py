"""A run's report: one HTML file that needs nothing else, and runs no script."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from heapq import nlargest
from math import sqrt

from msgspec.structs import asdict, replace

from airflow_labelshift.reasons import WORDS
from airflow_labelshift.report import headline, tables
from airflow_labelshift.report.charts import BatchShare, Chart, Line, history_chart, share_axis
from airflow_labelshift.report.documents import Documents, Failure, Fit, History
from airflow_labelshift.report.formats import (
    batch_name,
    is_reliable,
    is_web_address,
    markdown_text,
    percent,
    plain,
    source_name,
)
from airflow_labelshift.report.mix import ClassRow, Mix, mix_of
from airflow_labelshift.report.outlook import outlook_note, outlook_table
from airflow_labelshift.report.status import LINK_NAMES, GateStatus, Top
from airflow_labelshift.report.templating import render
from airflow_labelshift.report.view import top_of

_DRAWN_CLASSES = 12
_LISTED_CLASSES = 300
_LISTED_SEGMENTS = 50
_TABLE_CLASSES = 10
_GRID_CELLS = 2500
_SHADES = 8
_MISTAKES = 5
_FIT_CELLS = 14
_NAMED_COLUMNS, _NAMED_SEGMENTS = 2, 3
_NO_LABELS = WORDS["note_no_labels"].partition("{")[0]


def render_report(
    record: Documents | Failure,
    gate: GateStatus | None = None,
    *,
    links: dict[str, str] | None = None,
    about: dict[str, str | None] | None = None,
) -> str:
    """Return the HTML of a run's report, or without a `gate` that of a check.

    `links` are addresses by the keys of `LINK_NAMES`, which only a page that is made on request has. `about`
    names a check's model and data.
    """
    top = top_of(record, gate)
    named = {text: links[key] for key, text in LINK_NAMES.items() if links and key in links}
    if gate and top.instead and "report" in gate.links:
        named["Latest report"] = gate.links["report"]
    head = {"top": top, "banner": top.banner, "links": named}
    if isinstance(record, Failure):
        return render("failure.html", **head, failure=record)
    mix, history, audit, known = mix_of(record), record.history, record.audit, record.provenance
    comparison = record.outcome.comparison if record.outcome else None
    drawn, cells = mix.most_moved(_DRAWN_CLASSES), _fit_cells(record.fit)
    plotted = mix.followed if len(mix.rows) == 2 else drawn
    outlook = (
        None if mix.is_overruled and record.verdict.estimated_from == "scores" else record.verdict.outlook
    )
    target = known.data.get("target") if known else None
    return render(
        "report.html",
        **asdict(record),
        **head,
        about=about or {"Data": source_name(target.source) if target else None},
        points=_points(record, mix, top, None if top.instead else gate),
        check=gate.status_command if gate and not (links or top.instead) else None,
        notes=[
            note for note in (known.notes if known else ()) if not (audit and note.startswith(_NO_LABELS))
        ],
        reason=headline.lasting_reason(record.verdict),
        models=_model_names(record),
        mix=mix,
        rows=mix.rows,
        drawn=drawn,
        plotted=plotted,
        listed=mix.most_moved(_LISTED_CLASSES),
        shares=share_axis((row.before, row.share, row.high) for row in plotted),
        weight_table=tables.weight_table(record, mix, _LISTED_SEGMENTS),
        matrix=ConfusionChart(list(zip(*record.confusion.counts, strict=True))),
        cells=cells,
        cell_shares=share_axis(cell[1:] for cell in cells),
        timelines=[_history_chart(history, row, mix) for row in mix.followed if len(history.batches) > 1],
        comparison=comparison,
        outlook=outlook and (outlook_table(outlook), outlook_note(record)),
        compared=comparison and tables.comparison_table(comparison),
        measured=audit and tables.measured_table(audit, record.verdict),
        arriving=tables.arriving_table(record, mix.followed[0]),
        delays=_delay_chart(history, mix.rows),
        by_segment=tables.segment_table(record, mix, _LISTED_SEGMENTS),
        split=tables.split_sentence(record, mix),
    )


def describe_run(record: Documents | Failure, gate: GateStatus) -> str:
    """Return the top of the report in Markdown, which MLflow shows as the run's description."""
    top = top_of(record, gate)
    tasks = [f"You need to: {need.task}." for need in top.open_needs]
    calm = top.NOT_LATEST if top.instead else top.todo
    parts = [markdown_text(" ".join([f"{top.banner.title}.", *(tasks or [calm])]))]
    parts += [f"    {top.instead}"] * bool(top.instead)
    for need in top.open_needs:
        parts += [f"[Approval](<{plain(need.approval)}>)"] * is_web_address(need.approval or "")
        parts += [f"{markdown_text(caption)}\n\n    {command}" for caption, command in need.offers]
    if top.instead and "report" in gate.links:
        parts.append(f"[Latest report](<{plain(gate.links['report'])}>)")
    if isinstance(record, Documents):
        parts.append(markdown_text(mix_of(record).sentence))
    parts += [f"{top.STORED}\n\n    {gate.status_command}"] * (not top.instead)
    return "\n\n".join(parts)


def _points(documents: Documents, mix: Mix, top: Top, gate: GateStatus | None) -> list[tuple[str, str]]:
    """Return the name and text of each point under the heading. A `gate` adds how it stands now."""
    audit, decision, row = documents.audit, documents.verdict, mix.followed[0]
    *earlier, own = documents.history.batches
    labelled = [
        f"Class {row.name} was {percent(each.true_prevalence[row.index])} of batch "
        f"{batch_name(each.batch_id)}."
        for each in earlier
        if each.true_prevalence
    ]
    cautions = [*headline.compared_cautions(documents).values(), gate.caution if gate else None]
    cautions.append(headline.measured_caution(audit, own.batch_id, decision.metric) if audit else None)
    happened = headline.headline(documents)
    points = [
        ("The error", documents.failure and documents.failure.error),
        ("This batch", happened != top.banner.title and f"{happened}."),
        (
            "What changed",
            "; ".join(each.description for each in (documents.fit.columns or [])[:_NAMED_COLUMNS]),
        ),
        ("Moved most", ", ".join(tables.moved_names(documents, _NAMED_SEGMENTS))),
        ("Best estimate", mix.sentence),
        ("Its labels", audit.reason) if audit else ("Latest labels", labelled[-1] if labelled else None),
        ("What was done", headline.what_was_done(decision, documents.outcome)),
        ("Serving", gate and gate.serving_text),
        *(("Caution", text) for text in dict.fromkeys(cautions)),
    ]
    return [(name, text) for name, text in points if isinstance(text, str) and text]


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


def _history_chart(history: History, row: ClassRow, mix: Mix) -> Chart:
    """The last batch's labels came after the history was written, so they are taken from the `mix`."""
    batches = []
    for batch in history.batches:
        # Classes are pooled by the holdout, and so in every batch alike.
        can_tell = is_reliable(batch.verdict) and not (mix.is_pooled and row.by_scores is None)
        share, low, high = (
            each[row.index] if each and can_tell else None
            for each in (batch.prevalence, batch.low, batch.high)
        )
        batches.append(
            BatchShare(
                batch_id=batch.batch_id,
                batch_time=datetime.fromisoformat(batch.batch_time) if batch.batch_time else None,
                verdict=batch.verdict,
                action=batch.action,
                share=share,
                low=low,
                high=high,
                true_share=batch.true_prevalence[row.index] if batch.true_prevalence else None,
            )
        )
    batches[-1] = replace(batches[-1], true_share=None if "scores" in mix.basis else row.share)
    return history_chart(row.name, batches, source=row.source, serving=history.serving_batch_id)
