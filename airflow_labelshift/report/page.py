"""The report: one HTML file that needs nothing else, and runs no script."""

from msgspec.structs import asdict

from airflow_labelshift.report import headline
from airflow_labelshift.report.axes import ratio_axis, share_axis
from airflow_labelshift.report.charts import ConfusionChart, fit_chart, history_chart
from airflow_labelshift.report.documents import Documents, Failure
from airflow_labelshift.report.formats import markdown_text, plain
from airflow_labelshift.report.segments import segment_table, split_sentence
from airflow_labelshift.report.tables import (
    class_rows,
    comparison_table,
    followed_rows,
    measured_table,
    most_moved,
    the_rest,
)
from airflow_labelshift.report.templating import templates
from airflow_labelshift.report.todo import needs_of

_DRAWN_CLASSES = 12
_LISTED_CLASSES = 300
_LISTED_SEGMENTS = 50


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
