"""The gates' status and histories, as plain text for a terminal and as HTML pages."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from airflow_labelshift.report.charts import Chart, history_chart
from airflow_labelshift.report.formats import aligned, batch_name, moment, plain
from airflow_labelshift.report.status import TITLES, GateStatus, summary
from airflow_labelshift.report.templating import Banner, render

_BARS = "".join(map(chr, range(0x2581, 0x2589)))
_SHOWN_RUNS = 30


def overview_lines(gates: list[GateStatus], *, can_draw: bool) -> Iterator[str]:
    """Yield the overview of all gates. `can_draw` says that the terminal can show a trend's bars."""
    real = [gate for gate in gates if not gate.dry_run]
    yield f"{summary(real)}."
    for gate in real:
        if gate.needs_attention:
            yield from ("", f"{plain(gate.gate_id)} ({plain(gate.model_uri)})", *_needs(gate))
    table = [("Gate", "State", "Serving", "Verdict", "Last run")] + [
        (
            plain(gate.gate_id),
            gate.state,
            gate.serving_text,
            plain(gate.verdict or "none"),
            moment(gate.last_run.at),
        )
        for gate in real
    ]
    heading, *rows = aligned(table, left=range(5))
    yield from ("", heading) if real else ()
    for gate, row in zip(real, rows, strict=True):
        yield from (
            row,
            f"  mix: {gate.mix_text}; trend: {_trend(gate, can_draw)}; {plain(gate.measured_text)}",
        )
    if dry := [plain(gate.gate_id) for gate in gates if gate.dry_run]:
        yield from ("", f"Left out, unless you name one: {', '.join(dry)}")


def gate_lines(gate: GateStatus, *, can_draw: bool) -> Iterator[str]:
    """Yield one gate's status and history. `can_draw` is as for `overview_lines`."""
    yield f"{plain(gate.gate_id)}: {gate.state}"
    yield from _needs(gate)
    facts = [
        ("Model", f"{gate.model_uri}, {gate.serving_text}"),
        ("Experiment", gate.experiment),
        ("Last run", f"{moment(gate.last_run.at)}, {gate.last_run.status.lower()}"),
        ("Last batch", gate.batch_id and f"{batch_name(gate.batch_id)}: {gate.verdict}. {gate.reason}"),
        ("Mix", gate.mix_text),
        ("Trend", _trend(gate, can_draw)),
        ("Measured", gate.measured_text),
        ("Still coming", gate.arriving),
        ("Report", gate.links.get("report")),
    ]
    yield from ("", *aligned([(name, plain(text)) for name, text in facts if text], left=(0, 1)))
    changes = [(moment(each.at), plain(each.what), plain(each.by), plain(each.why)) for each in gate.changes]
    if changes:
        yield from ("", *aligned([("When", "What", "Who", "Why"), *changes], left=range(4)))
    heading, *runs = gate.run_table
    yield from ("", *aligned([heading, *runs[:_SHOWN_RUNS]], left=(0, 2, 3, 6)))
    if len(runs) > _SHOWN_RUNS:
        yield f"... and {len(runs) - _SHOWN_RUNS} earlier runs, which --json and --report have."


def _needs(gate: GateStatus) -> Iterator[str]:
    for need in gate.attention:
        yield f"  {TITLES[need.kind]}{f' since {moment(need.since)}' if need.since else ''}."
        if seen := need.acknowledged:
            yield f"    Acknowledged by {plain(seen.by)} at {moment(seen.at)}: {plain(seen.why)}"
        elif gate.needs_attention:
            yield f"    You need to: {plain(need.task)}."
            yield from (f"      {command}" for command in need.commands)
        if need.reason:
            yield f"    Why: {plain(need.reason)}"


def _trend(gate: GateStatus, can_draw: bool) -> str:
    heights = gate.trend_heights if can_draw else []
    bars = "".join("?" if height is None else _BARS[round(height * (len(_BARS) - 1))] for height in heights)
    return f"{bars} {gate.trend_text}".strip()


Addresses = Callable[[GateStatus], dict[str, str]]
"""A gate's links, by their text."""


def _in_mlflow(gate: GateStatus) -> dict[str, str]:
    names = {"report": "Latest report", "model_version": "Serving version"}
    return {text: gate.links[name] for name, text in names.items() if name in gate.links}


def render_overview(
    gates: list[GateStatus], *, addresses: Addresses = _in_mlflow, problems: Sequence[str] = ()
) -> str:
    """Return the page of all gates. `problems` say why some may be missing."""
    real, dry = ([gate for gate in gates if gate.dry_run == is_dry] for is_dry in (False, True))
    title = "Some gates cannot be read" if problems else summary(real)
    banner = _banner(title, is_well=not problems and not any(gate.needs_attention for gate in real))
    return _render("status.html", banner, addresses=addresses, gates=real, dry=dry, problems=problems)


def render_histories(
    gates: list[GateStatus], *, addresses: Addresses = _in_mlflow, links: dict[str, str] | None = None
) -> str:
    title = gates[0].state if len(gates) == 1 else summary(gates)
    banner = _banner(title, is_well=not any(gate.needs_attention for gate in gates))
    charted = [(gate, _history_chart(gate)) for gate in gates]
    return _render("gate.html", banner, addresses=addresses, gates=charted, links=links)


def render_message(title: str, text: str) -> str:
    return _render("message.html", Banner("?", title, "inconclusive"), text=text)


def _history_chart(gate: GateStatus) -> Chart | None:
    assessed = [run for run in gate.history or () if run.verdict]
    return history_chart(gate.followed, assessed) if gate.followed and len(assessed) > 1 else None


def _banner(title: str, *, is_well: bool) -> Banner:
    return Banner("=", title, "stable") if is_well else Banner("!", title, "other_shift")


def _render(template: str, banner: Banner, **values: object) -> str:
    return render(template, **values, banner=banner, titles=TITLES, now=datetime.now(UTC))
