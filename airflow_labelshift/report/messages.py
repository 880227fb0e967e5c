"""A batch or a gate as a message: for a task log or terminal, an approval request, or a notifier."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from html import escape
from typing import Any
from urllib.parse import quote

from airflow_labelshift.decision.promotion import PromotionCheck
from airflow_labelshift.gate.snapshot import Snapshot
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import (
    aligned,
    counted,
    is_web_address,
    markdown_text,
    number,
    p_equals,
    plain,
    tested,
)
from airflow_labelshift.report.mix import mix_of
from airflow_labelshift.report.needs import Commands, offers
from airflow_labelshift.report.status import LINK_NAMES, GateStatus
from airflow_labelshift.report.tables import comparison_table, segment_table, split_sentence, weight_table
from airflow_labelshift.report.templating import render

_SHOWN_CLASSES = _SHOWN_SEGMENTS = 12
_DECISIONS_NOTE = (
    " The alert rate is the share of rows predicted as the positive class (by default the last), which "
    "precision and recall are for."
)
# The event of each need that is told. Airflow itself tells of a failure.
_EVENTS = {"not_owner": "investigate"} | {
    kind: kind for kind in ("investigate", "challenger", "contradicted")
}
# The events and the outcome of each kind of news.
_NEWS = {
    "promoted": (("promoted",), "version {} was promoted"),
    "returned": (("withdrawn", "promoted"), "the base, version {}, serves again"),
    "withdrawn": (("withdrawn",), "the challenger, version {}, was withdrawn"),
}


def summary_lines(documents: Documents) -> list[str]:
    """Return the verdict, its reason, the classes that moved most and the figures, as plain text."""
    verdict, confusion, mix = documents.verdict, documents.confusion, mix_of(documents)
    shown, before, share = mix.most_moved(_SHOWN_CLASSES), mix.shown("before"), mix.shown("share")
    basis = ", which rests on labels" * (verdict.basis == "labels")
    lines = [f"Verdict: {verdict.verdict} (action: {verdict.action}{basis})", plain(verdict.reason)]
    if table := weight_table(documents, mix, _SHOWN_SEGMENTS):
        lines += [*aligned([("weights", *table[0][1:]), *table[1:]]), ""]
    heading = "class", "tuned to", "best estimate", mix.level + " if label shift" * mix.is_label_free
    lines += aligned(
        [heading, *((row.name, before[row.index], share[row.index], row.interval) for row in shown)]
    )
    if len(shown) < len(mix.rows):
        lines.append(f"... and {len(mix.rows) - len(shown)} more classes, which moved no more than these")
    if table := segment_table(documents, mix, _SHOWN_SEGMENTS):
        lines += [f"{split_sentence(documents, mix)} By segment:", *aligned(table)]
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
    moved = f"{p_equals(test.pvalue)} in a test that the {tested(test.method)} is unchanged"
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
    if report and is_web_address(report):
        parts.append(f"[Open the report]({quote(report, safe='%/:?#&=@[]+,;')})")
    return "\n\n".join(parts)


@dataclass(frozen=True, kw_only=True)
class Notice:
    """A message for the notifiers of `events`, its own event first. Each is told once per `episode`.

    Templates find it under `labelshift`. `subject` is one line. `text`, `html`, `markdown` and `slack` are
    the whole message, escaped for that form. Its parts are `event`, `outcome`, `reason`, `estimate`, `task`,
    `commands`, `captions`, `links`, `gate_id`, `model_name` and `model_uri`, which are not escaped.
    """

    events: tuple[str, ...]
    episode: str
    gate_id: str
    model_name: str
    model_uri: str
    outcome: str
    reason: str
    estimate: str
    task: str | None
    commands: tuple[str, ...]
    captions: tuple[str, ...]
    links: dict[str, str]

    def for_templates(self) -> dict[str, Any]:
        """Return what a notifier's templates see: the fields, and the message escaped for each format."""
        subject = f"{plain(self.model_name, 100)}: {plain(self.outcome, 200)}"
        todo = f"You need to: {plain(self.task)}." if self.task else "Nothing to do."
        paragraphs = [f"{subject}.", f"The gate is {plain(self.gate_id)}.", plain(self.reason)]
        paragraphs += [f"Latest batch: {plain(self.estimate)}"] * bool(self.estimate) + [todo]
        links = {text: self.links[name] for name, text in LINK_NAMES.items() if name in self.links}
        answers = offers(self.commands, self.captions, is_second="approval" in self.links)
        lines = [
            *paragraphs,
            *map("\n".join, answers),
            *(f"{text}: {plain(url)}" for text, url in links.items()),
        ]
        markdown = [
            *map(markdown_text, paragraphs),
            *(f"{markdown_text(caption)}\n\n    {command}" for caption, command in answers),
            *(f"[{text}](<{plain(url)}>)" for text, url in links.items()),
        ]
        return {
            **{name: value for name, value in asdict(self).items() if name != "events"},
            "event": self.events[0],
            "subject": subject,
            "text": "\n".join(lines),
            "slack": escape("\n".join(lines), quote=False),
            "markdown": "\n\n".join(markdown),
            "html": render("notice.html", paragraphs=paragraphs, answers=answers, links=links),
        }


def notices(
    gate: GateStatus,
    snapshot: Snapshot,
    commands: Commands,
    links: Callable[[str, str | None], dict[str, str]],
) -> Iterator[tuple[str, Notice]]:
    """Yield a notice of each open need and each piece of news, by kind. `links` takes a run and a version."""
    names: dict[str, Any] = {
        name: getattr(gate, name) for name in ("gate_id", "model_name", "model_uri", "estimate")
    }
    needs = [need for need in gate.open_needs if need.kind in _EVENTS]
    for need in needs:
        is_worse = need.kind == "investigate" and snapshot.call and snapshot.call.level > 1
        version = gate.challenger_version if need.kind == "challenger" else gate.serving_version
        approval = {"approval": need.approval} if need.approval and is_web_address(need.approval) else {}
        notice = Notice(
            **names,
            events=(_EVENTS[need.kind],),
            # The base can be the challenger many times.
            episode=f"{need.episode} {need.since}",
            outcome="the problem has worsened" if is_worse else need.outcome,
            reason=need.reason,
            task=need.task,
            commands=need.commands,
            captions=need.captions,
            links=approval | links(need.run_id or gate.report_run_id, version),
        )
        yield need.kind, notice
    for kind, news in snapshot.news.items():
        if kind != "withdrawn" and news.version != gate.serving_version:  # It has been undone since.
            continue
        # Good news must not say that there is nothing to do while something is.
        answers = dict(zip(needs[0].commands, needs[0].captions, strict=True)) if needs else {}
        answers |= {} if kind == "withdrawn" else commands.offered("roll-back", version=news.version)
        events, outcome = _NEWS[kind]
        notice = Notice(
            **names,
            events=events,
            episode=str(news.at),
            outcome=outcome.format(news.version),
            reason=news.reason,
            task=needs[0].task if needs else None,
            commands=tuple(answers),
            captions=tuple(answers.values()),
            links=links(news.run_id, news.version),
        )
        yield kind, notice
