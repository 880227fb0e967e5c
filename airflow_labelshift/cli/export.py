"""`labelshift export` and `labelshift record`."""

import sys
from pathlib import Path

from msgspec import structs

from airflow_labelshift.cli.gates import find_gate, signed_in
from airflow_labelshift.cli.options import Named, print_json, split
from airflow_labelshift.report.record import record_lines, render_record
from airflow_labelshift.report.sql import as_sql
from airflow_labelshift.steps.changes import export, read_change


def run_export(gate: Named, *, as_json: bool, scores: str | None) -> None:
    serving = signed_in(gate.server, lambda session: export(session, find_gate(session, gate)))
    if not serving.is_exact:
        print(
            f"Version {serving.version} was refitted, so it does not decide every row as these numbers do "
            f"on the scores of version {serving.base_version}. With correction='adjust' it would.",
            file=sys.stderr,
        )
    if as_json:
        print_json(structs.asdict(serving))
    else:
        print(as_sql(serving, split(scores, "--scores")))


def run_record(gate: Named, *, version: str | None, report: Path | None) -> None:
    change = signed_in(
        gate.server, lambda session: read_change(session, find_gate(session, gate), version, *gate.options)
    )
    print(*record_lines(change), sep="\n")
    if report is not None:
        report.write_text(render_record(change), encoding="utf-8")
        print(f"\nThe page is in {report}")
