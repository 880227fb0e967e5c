"""A batch's result as a message: for a task log or terminal, an approval request, or a notifier."""

from dataclasses import asdict, dataclass
from html import escape
from typing import Any
from urllib.parse import quote

from airflow_labelshift.decision.promotion import PromotionCheck
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import (
    aligned,
    counted,
    interval_name,
    markdown_text,
    number,
    p_equals,
    plain,
    span,
)
from airflow_labelshift.report.tables import (
    class_rows,
    comparison_table,
    most_moved,
    segment_table,
    split_sentence,
)
from airflow_labelshift.report.templating import render

_SHOWN_CLASSES = _SHOWN_SEGMENTS = 12
_DECISIONS_NOTE = (
    " The alert rate is the share of rows predicted as the positive class (by default the last), which "
    "precision and recall are for."
)
_LINK_NAMES = {
    "approval": "Approval",
    "report": "Report",
    "run": "MLflow run",
    "model_version": "Model version",
}


def summary_lines(documents: Documents) -> list[str]:
    """Return the verdict, its reason, the classes that moved most and the figures, as plain text."""
    verdict, weights, confusion = documents.verdict, documents.weights, documents.confusion
    rows = class_rows(weights)
    shown = most_moved(rows, _SHOWN_CLASSES)
    interval = interval_name(weights.confidence_level)
    columns = [
        ("class", *(row.name for row in shown)),
        ("before", *(row.shown["before"] for row in shown)),
        ("by scores" if weights.best_prevalence else "now", *(row.shown["now"] for row in shown)),
        (
            interval_name(weights.confidence_level, is_label_free=True),
            *(span(row.low, row.high) for row in shown),
        ),
    ]
    if weights.best_prevalence:
        columns.append(("best estimate", *(row.shown["best"] for row in shown)))
        columns.append((interval, *(span(row.best_low, row.best_high) for row in shown)))
    if verdict.has_learnt_weights:
        columns.append(("weight from labels", *(number(row.correction) for row in shown)))
    elif verdict.basis == "scores":
        columns.append(("weight", *(number(row.weight) for row in shown)))
    basis = ", which rests on labels" * (verdict.basis == "labels")
    lines = [f"Verdict: {verdict.verdict} (action: {verdict.action}{basis})", plain(verdict.reason)]
    lines += aligned(list(zip(*columns, strict=True)))
    if len(shown) < len(rows):
        lines.append(f"... and {len(rows) - len(shown)} more classes, which moved no more than these")
    if table := segment_table(documents, _SHOWN_SEGMENTS):
        lines += [f"{split_sentence(documents)} By segment:", *aligned(table)]
    lines += [f"Changed: {plain(column.description)}" for column in documents.fit.columns or ()]
    lines.append(
        f"batch {counted(verdict.figures['rows'] or 0)}, holdout {counted(confusion.rows)}, "
        f"sigma_min {number(confusion.sigma_min)}; {_tests(documents)}"
    )
    return lines


def _tests(documents: Documents) -> str:
    """Say each p-value and its test. A fault can leave the mean score alone, so it gets only the fit's."""
    test, fit = documents.test, documents.fit
    if not test.method:
        return "not tested"
    what = "mean score" if test.method == "score" else "mix of predictions"
    moved = f"{p_equals(test.pvalue)} in a test that the {what} is unchanged"
    if fit.pvalue is None:
        return moved
    fits = f"{p_equals(fit.pvalue)} in a test that some class mix fits the scores"
    return fits if documents.verdict.verdict == "other_shift" else f"{moved}, and {fits}"


def approval_request(*, reason: str, comparison: PromotionCheck | None, report: str | None) -> str:
    """Return, in Markdown, why the gate acted, both models' figures, and a link to the `report`."""
    parts = [markdown_text(reason)]
    if comparison:
        compared = comparison_table(comparison)
        heading, *rows = (row[:3] for row in compared.table)
        parts += [
            markdown_text(comparison.reason),
            "\n".join(f"| {' | '.join(row)} |" for row in (heading, (":--", "--:", "--:"), *rows)),
            compared.source + _DECISIONS_NOTE * compared.has_decisions,
        ]
    if report and report.lower().startswith(("http://", "https://")):
        parts.append(f"[Open the report]({quote(report, safe='%/:?#&=@[]+,;')})")
    return "\n\n".join(parts)


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A message for the notifiers of `events`, its own event first. Each is told once per `episode`."""

    events: tuple[str, ...]
    episode: str
    gate_id: str
    model_name: str
    model_uri: str
    outcome: str
    reason: str
    task: str | None
    commands: tuple[str, ...]
    links: dict[str, str]

    def for_templates(self, **more_links: str) -> dict[str, Any]:
        """Return what a notifier's templates see: the fields, and the message escaped for each format."""
        subject = f"{plain(self.model_name, 100)}: {plain(self.outcome, 200)}"
        todo = f"You need to: {plain(self.task)}." if self.task else "Nothing to do."
        if self.commands and not self.task:
            todo += " To undo it:"
        paragraphs = [f"{subject}.", f"The gate is {plain(self.gate_id)}.", plain(self.reason), todo]
        addresses = self.links | more_links
        links = {text: addresses[name] for name, text in _LINK_NAMES.items() if name in addresses}
        lines = [*paragraphs, *self.commands, *(f"{text}: {plain(url)}" for text, url in links.items())]
        markdown = [
            *map(markdown_text, paragraphs),
            *(f"    {command}" for command in self.commands),
            *(f"[{text}](<{plain(url)}>)" for text, url in links.items()),
        ]
        fields = {name: value for name, value in asdict(self).items() if name != "events"}
        return {
            **fields,
            "links": addresses,
            "event": self.events[0],
            "subject": subject,
            "text": "\n".join(lines),
            "slack": escape("\n".join(lines), quote=False),
            "markdown": "\n\n".join(markdown),
            "html": render("notice.html", paragraphs=paragraphs, commands=self.commands, links=links),
        }
