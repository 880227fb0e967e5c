"""`labelshift check`: one batch, one test, no memory."""

import json
from pathlib import Path

from airflow_labelshift.cli.options import Inputs
from airflow_labelshift.cli.reading import measure, open_model, open_source
from airflow_labelshift.cli.terminal import paragraph, working
from airflow_labelshift.gate.documents import describe
from airflow_labelshift.gate.memory import Memory
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.report.page import render_report
from airflow_labelshift.report.text import summary_lines
from airflow_labelshift.steps.scoring import summarize_batch

SCHEMA_VERSION = 1


def run_check(inputs: Inputs, *, target: str, policy: Policy, as_json: bool, report: Path | None) -> Action:
    with working() as say:
        labelled, batch = (open_source(path, inputs, say) for path in (inputs.holdout, target))
        with open_model(inputs.model, say) as model:
            holdout = measure(labelled, model, inputs)
            summary = summarize_batch(batch, model, holdout=holdout, label=inputs.label, entity=inputs.entity)
        assessment = Monitor.from_holdout(holdout, policy=policy).check_summary(summary)
    documents = describe(assessment, holdout, Memory())
    if report is not None:
        report.write_text(render_report(documents), encoding="utf-8")
    if as_json:
        answer = {
            "schema_version": SCHEMA_VERSION,
            **{key: documents["verdict"][key] for key in ("verdict", "action", "reason")},
            "sigma_min": documents["confusion"]["sigma_min"],
            "pvalue": documents["test"]["pvalue"],
            **documents["weights"],
            "figures": documents["verdict"]["figures"],
        }
        print(json.dumps(answer, allow_nan=False))
    else:
        verdict, reason, *table = summary_lines(documents)
        print(verdict, paragraph(reason), "", *table, sep="\n")
        if report is not None:
            print(f"The report is in {report}")
    return assessment.action
