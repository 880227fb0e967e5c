"""`labelshift check` and `labelshift sample`: one batch, assessed with no memory of others."""

from dataclasses import asdict
from pathlib import Path

from msgspec import structs, to_builtins

from airflow_labelshift.cli.options import Inputs, paragraph, print_json, working
from airflow_labelshift.cli.reading import measure, open_model, open_source
from airflow_labelshift.data.listing import LocalFiles
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.report.documents import describe
from airflow_labelshift.report.messages import summary_lines
from airflow_labelshift.report.page import render_report
from airflow_labelshift.steps.request import Order, request_labels
from airflow_labelshift.steps.scoring import summarize_batch


def run_check(inputs: Inputs, *, target: str, policy: Policy, as_json: bool, report: Path | None) -> Action:
    with working() as say:
        labelled, batch = (open_source(path, inputs, say) for path in (inputs.holdout, target))
        with open_model(inputs.model, say, inputs.environment) as model:
            holdout = measure(labelled, model, inputs, policy)
            summary = summarize_batch(batch, model, holdout.measurement, columns=holdout.columns)
        assessment = Monitor.from_holdout(holdout, policy=policy).check_summary(summary)
    documents = describe(assessment)
    if report is not None:
        logged = inputs.scores or inputs.prediction
        about = {
            "Model": inputs.model or f"the predictions in {logged}",
            "Data": target,
            "Holdout": inputs.holdout,
        }
        report.write_text(render_report(documents, about=dict(about)), encoding="utf-8")
    if as_json:
        answer = {"verdict": assessment.verdict, "action": assessment.action, "reason": assessment.reason}
        figures = {"sigma_min": holdout.sigma_min, "pvalue": documents.test.pvalue}
        details = {"figures": documents.verdict.figures, "columns": to_builtins(documents.fit.columns)}
        if found := documents.segments:
            results = to_builtins(found.results, enc_hook=lambda array: array.tolist())
            details |= {
                "segments": {
                    str(each["name"]): each | {"reason": result.reason}
                    for each, result in zip(results, found.results, strict=True)
                },
                "split": {"from_shares": found.from_shares, "within_segments": found.within_segments},
                "segment_weights": found.weights,
            }
        print_json({**answer, **figures, **structs.asdict(documents.weights), **details})
    else:
        verdict, reason, *table = summary_lines(documents)
        print(verdict, paragraph(reason), "", *table, sep="\n")
        if report is not None:
            print(f"The report is in {report}")
    return assessment.action


def run_sample(
    inputs: Inputs,
    *,
    target: str,
    output: Path,
    rows: int,
    batch_id: str | None,
    batch_column: str,
    as_json: bool,
) -> None:
    order = Order(
        destination=Destination(LocalFiles(), str(output)),
        rows=rows,
        batch_id=(batch_id or "").strip() or Path(target).absolute().stem,
        batch_column=batch_column,
        label=inputs.label,
    )
    policy = Policy(horizon=1)
    with working() as say:
        labelled, batch = (open_source(path, inputs, say) for path in (inputs.holdout, target))
        with open_model(inputs.model, say, inputs.environment) as model:
            holdout = measure(labelled, model, inputs, policy)
            summary = summarize_batch(batch, model, holdout.measurement)
            assessment = Monitor.from_holdout(holdout, policy=policy).check_summary(summary)
            mix = describe(assessment).weights
            request = request_labels(batch, model, order, holdout=holdout, batch=assessment.record, mix=mix)
    if request.already_labelled:
        raise ConfigurationError(request.reason)
    if as_json:
        print_json({"verdict": assessment.verdict, "batch_id": order.batch_id, **asdict(request)})
    else:
        print(
            f"Verdict: {assessment.verdict}, for batch {order.batch_id!r}",
            paragraph(request.reason),
            sep="\n",
        )
