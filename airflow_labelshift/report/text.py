"""An assessment as a few lines of plain text, for a task log or a terminal."""

from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import aligned, number, p_equals, plain, row_count, span
from airflow_labelshift.report.segments import segment_table, split_sentence
from airflow_labelshift.report.tables import class_rows, most_moved

_SHOWN_CLASSES = _SHOWN_SEGMENTS = 12


def summary_lines(documents: Documents) -> list[str]:
    """The verdict, its reason, the classes that moved most, and the figures behind them."""
    verdict, weights, confusion = documents.verdict, documents.weights, documents.confusion
    rows = class_rows(weights)
    shown = most_moved(rows, _SHOWN_CLASSES)
    interval = f"{weights.confidence_level * 100:g}% interval"
    columns = [
        ("class", *(row.name for row in shown)),
        ("before", *(row.shown["before"] for row in shown)),
        ("by scores" if weights.best_prevalence else "now", *(row.shown["now"] for row in shown)),
        (interval, *(span(row.low, row.high) for row in shown)),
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
        f"batch {row_count(verdict.figures['rows'] or 0)}, holdout {row_count(confusion.rows)}, "
        f"sigma_min {number(confusion.sigma_min)}; {_tests(documents)}"
    )
    return lines


def _tests(documents: Documents) -> str:
    """Each p-value with its question. A fault can leave the mean score alone, so it gets only the fit."""
    test, fit = documents.test, documents.fit
    if not test.method:
        return "not tested"
    what = "mean score" if test.method == "score" else "mix of predictions"
    moved = f"{p_equals(test.pvalue)} in a test that the {what} is unchanged"
    if fit.pvalue is None:
        return moved
    fits = f"{p_equals(fit.pvalue)} in a test that some class mix fits the scores"
    return fits if documents.verdict.verdict == "other_shift" else f"{moved}, and {fits}"
