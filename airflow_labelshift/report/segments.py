"""A batch's segments as a table, those that moved most first."""

from airflow_labelshift.report.documents import Documents
from airflow_labelshift.report.formats import class_name, number, percent, plain, span
from airflow_labelshift.report.tables import Table, class_rows, followed_rows


def segment_table(documents: Documents, limit: int) -> Table | None:
    """Of the class that the report follows."""
    if (found := documents.segments) is None:
        return None
    at = _followed(documents)
    labelled = documents.audit.segments if documents.audit else {}
    weights = found.weights if documents.verdict.action == "retrain" else {}
    heading = [
        "Segment",
        "Rows",
        "Before",
        "Now",
        f"{100 * documents.weights.confidence_level:g}% interval",
        "Moved",
    ]
    table = [(*heading, *["Own weight"] * bool(weights), *["Labelled"] * bool(labelled))]
    for each in found.results[:limit]:
        key, is_tested = (
            str(each.name),
            each.rows and each.holdout_rows and each.grounds.code != "segment_tiny",
        )
        cells = [
            class_name(each.name),
            f"{each.rows:,}",
            percent(each.serving_prevalence[at]) if each.holdout_rows else "",
            percent(each.prevalence[at]) if each.rows else "",
            span(each.prevalence_low[at], each.prevalence_high[at]) if each.rows else "",
            ("yes" if each.moved else "no") if is_tested else _UNTESTED[each.grounds.code],
        ]
        cells += [number(weights[key][at]) if key in weights else ""] * bool(weights)
        cells += [percent(labelled[key].prevalence[at]) if key in labelled else ""] * bool(labelled)
        table.append(tuple(cells))
    return table


_UNTESTED = {"segment_tiny": "too few rows", "segment_new": "new", "segment_gone": "absent"}


def split_sentence(documents: Documents) -> str | None:
    if (found := documents.segments) is None:
        return None
    at = _followed(documents)
    shares, within = (f"{100 * each[at]:+.1f}" for each in (found.from_shares, found.within_segments))
    return (
        f"Since the source, class {class_name(documents.weights.classes[at])} has moved by {shares} points "
        f"because the segments' shares changed, and by {within} within segments."
    )


def moved_names(documents: Documents, limit: int) -> tuple[str, ...]:
    results = documents.segments.results if documents.segments else []
    return tuple(plain(each.name, 60) for each in results[:limit] if each.moved)


def _followed(documents: Documents) -> int:
    """Of more than two classes, the one that moved most in the segment that did."""
    first = next(iter(documents.segments.results if documents.segments else ()), None)
    if first and first.moved and len(first.prevalence) > 2:
        return int(abs(first.prevalence**0.5 - first.serving_prevalence**0.5).argmax())
    return followed_rows(class_rows(documents.weights), documents)[0].index
