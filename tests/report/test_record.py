"""The record of a change."""

from msgspec.structs import replace

from airflow_labelshift.report.record import _effect
from tests.support import reports


def test_without_a_forecast_the_loss_has_the_name_and_value_that_it_has_in_the_report():
    documents = reports.for_verdict("label_shift")
    losses = (documents.outcome.comparison.figures[f"{model}_loss"] for model in ("serving", "candidate"))

    section = _effect(replace(documents, verdict=replace(documents.verdict, outlook=None)))

    assert section.table[1] == ("Log-loss (offset removed)", *(f"{loss:.4f}" for loss in losses))
