"""The forecast of a batch's alerts, misses and cost, as a table and the note that goes under it."""

from collections.abc import Callable

from airflow_labelshift.decision.outlook import Figure, Outlook
from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import MISSING, counted, percent, span


def outlook_table(
    outlook: Outlook, names: tuple[str, str] = ("Serving", "Candidate")
) -> list[tuple[str, ...]]:
    models = list(filter(None, (outlook.serving, outlook.candidate)))
    table = [("In a batch", *names[: len(models)])]
    for title, name in (
        ("Alerts", "alerts"),
        ("Precision", "precision"),
        ("Missed", "missed"),
        ("Cost", "cost"),
    ):
        figures = [getattr(each, name) for each in models]
        if any(figures):
            table.append(
                (title, *(_cell(each, percent if name == "precision" else _rounded) for each in figures))
            )
    return table


def outlook_note(documents: Documents) -> str:
    """Say what the forecast is of, and what it rests on."""
    outlook, positive = documents.verdict.outlook, documents.confusion.positive_class
    assert outlook is not None
    flagged = documents.confusion.classes[-1] if positive is None else positive
    note = f"Expected of a batch of {counted(outlook.rows)} like this one, with "
    note += f"{documents.weights.confidence_level:.0%} intervals. "
    note += f"An alert is a row predicted as class {flagged}. "
    if outlook.capacity:
        note += f"The {outlook.capacity:,} with the highest scores are acted on, and no others. "
    if documents.verdict.estimated_from == "labels":
        return note + "All but the alerts are measured on the latest labelled rows."
    return note + "All but the alerts assume that only the class mix has changed."


def _cell(figure: Figure | None, show: Callable[[float], str]) -> str:
    return f"{show(figure.value)} ({span(figure.low, figure.high, show)})" if figure else MISSING


def _rounded(total: float) -> str:
    return f"{float(f'{total:.3g}'):,.{0 if total >= 10 else 1}f}"
