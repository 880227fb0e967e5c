"""The gates' status and histories, as plain text for a terminal and as HTML pages."""

import re
from collections.abc import Iterator, Sequence

from airflow_labelshift.report.charts import Chart, history_chart
from airflow_labelshift.report.formats import aligned, capitalised, moment, plain
from airflow_labelshift.report.status import BARS, LINK_NAMES, GateStatus, summary
from airflow_labelshift.report.templating import Banner, render

_SHOWN_RUNS = 30
FIRST_STEP = (
    "To get one, add a LabelShiftTaskGroup to a DAG, unpause that DAG, and let it run. Its gate shows here "
    "once its first task has reached MLflow."
)


def overview_lines(gates: list[GateStatus]) -> Iterator[str]:
    """Yield the overview of all gates."""
    real = [gate for gate in gates if not gate.dry_run]
    yield f"{summary(real)}." + f" {FIRST_STEP} If one has run, check MLFLOW_TRACKING_URI." * (not gates)
    for gate in real:
        yield from ("", *_card(gate, {}))
    if dry := [plain(gate.gate_id) for gate in gates if gate.dry_run]:
        yield from ("", f"Left out, unless you name one: {', '.join(dry)}")


def gate_lines(gate: GateStatus) -> Iterator[str]:
    """Yield one gate's status and history."""
    is_new = gate.reason and all(need.reason != gate.reason for need in gate.top.needs)
    caveat = " Any shares in this reason are from the scores alone." * ("labels" in (gate.basis or ""))
    more = {
        "Why": f"{gate.reason}{caveat}" if is_new else None,
        "Data": gate.data,
        "Experiment": gate.experiment,
        "Report": gate.links.get("report"),
    }
    yield from _card(gate, more)
    changes = [(moment(each.at), plain(each.what), plain(each.by), plain(each.why)) for each in gate.changes]
    if changes:
        yield from ("", *aligned([("When", "What", "Who", "Why"), *changes], left=range(4)))
    heading, *runs = gate.run_table
    yield from ("", *aligned([heading, *runs[:_SHOWN_RUNS]], left=(0, 2, 3, 5, 6)))
    if len(runs) > _SHOWN_RUNS:
        yield f"... and {len(runs) - _SHOWN_RUNS} earlier runs, which --json and --report have."


def without_bars(text: str) -> str:
    """Leave out the bars of the recent batches, for a terminal that cannot draw them."""
    return re.sub(rf"\?*[{BARS}][{BARS}?]* ", "", text)


def _card(gate: GateStatus, more: dict[str, str | None]) -> Iterator[str]:
    yield f"{plain(gate.gate_id)}: {gate.state}. {plain(gate.top.banner.title)}."
    for need in gate.top.needs:
        if seen := need.acknowledged:
            yield f"  Acknowledged by {plain(seen.by)} at {moment(seen.at)}: {plain(seen.why)}"
        else:
            yield f"  You need to: {plain(need.task)}."
            yield from [f"    Approval: {plain(need.approval)}"] * bool(need.approval)
            yield from (f"    {plain(caption)}\n      {command}" for caption, command in need.offers)
        since = f"Since {moment(need.since)}. " if need.since else ""
        yield f"    {since}{plain(need.reason)}"
    facts = {**gate.facts, "Last run": moment(gate.last_run.at), **more}
    yield from aligned([(f"  {name}", plain(text)) for name, text in facts.items() if text], left=(0, 1))


def render_overview(gates: list[GateStatus], *, problems: Sequence[str] = ()) -> str:
    """Return the page of all gates. `problems` say why some may be missing."""
    real, dry = ([gate for gate in gates if gate.dry_run == is_dry] for is_dry in (False, True))
    if not gates and not problems:
        return render_message(summary(gates), FIRST_STEP)
    title = ", and ".join([summary(real)] * bool(real) + ["some gates cannot be read"] * bool(problems))
    banner = _banner(capitalised(title) or "Only dry runs", gates, is_whole=not problems)
    return _render("status.html", banner, gates=real, dry=dry, problems=problems)


def render_histories(gates: list[GateStatus], *, links: dict[str, str] | None = None) -> str:
    """Return the page of the gates' histories. `links` are addresses by their text."""
    charted = [(gate, _history_chart(gate)) for gate in gates]
    return _render("gate.html", _banner(summary(gates), gates), gates=charted, links=links)


def render_message(title: str, text: str) -> str:
    return _render("message.html", Banner("~", title, "neutral"), text=text)


def _history_chart(gate: GateStatus) -> Chart | None:
    assessed = [run for run in gate.history or () if run.verdict]
    return history_chart(gate.followed, assessed) if gate.followed and len(assessed) > 1 else None


def _banner(title: str, gates: list[GateStatus], *, is_whole: bool = True) -> Banner:
    is_well = is_whole and not any(gate.needs_attention for gate in gates)
    return Banner("=", title, "stable") if is_well else Banner("!", title, "other_shift")


def _render(template: str, banner: Banner, **values: object) -> str:
    return render(template, **values, banner=banner, link_names=LINK_NAMES)
