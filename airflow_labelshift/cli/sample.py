"""`labelshift sample`: the rows of one batch that are most worth labelling."""

from dataclasses import asdict
from pathlib import Path

from airflow_labelshift.cli.options import Inputs
from airflow_labelshift.cli.reading import measure, open_model, open_source
from airflow_labelshift.cli.terminal import paragraph, print_json, working
from airflow_labelshift.data.listing import LocalFiles
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Policy
from airflow_labelshift.report.documents import describe
from airflow_labelshift.steps.request import Order, request_labels
from airflow_labelshift.steps.scoring import summarize_batch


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
    with working() as say:
        labelled, batch = (open_source(path, inputs, say) for path in (inputs.holdout, target))
        with open_model(inputs.model, say, inputs.environment) as model:
            holdout = measure(labelled, model, inputs)
            summary = summarize_batch(batch, model, holdout.measurement)
            assessment = Monitor.from_holdout(holdout, policy=Policy(horizon=1)).check_summary(summary)
            mix = describe(assessment, holdout).weights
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
