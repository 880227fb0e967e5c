"""A batch's classes, segments and model comparison as tables, for the page, the task log and the approval."""

from dataclasses import dataclass

from airflow_labelshift.decision.promotion import PromotionCheck
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.reasons import METRIC_NAMES, WORDS
from airflow_labelshift.report.documents import Decision, Documents
from airflow_labelshift.report.formats import (
    batch_name,
    capitalised,
    class_name,
    number,
    percent,
    performance,
    plain,
    span,
)
from airflow_labelshift.report.mix import ClassRow, Mix

_DECISION_FIGURES = ("accuracy", "alert_rate", "precision", "recall")

Table = list[tuple[str, ...]]
"""Rows of cells, of which the first row is the heading."""

# As many as fit a phone.
_WEIGHTED_CLASSES = 4
_UNTESTED = {"segment_tiny": "too few rows", "segment_new": "new", "segment_gone": "absent"}


@dataclass(frozen=True)
class ComparisonTable:
    """`source` says where the figures come from. Without `has_decisions`, only the loss is known."""

    table: Table
    source: str
    has_decisions: bool


def compared_loss(comparison: PromotionCheck) -> str:
    """Name the loss of a comparison, which differs from the one that labels measure if it has an offset."""
    return METRIC_NAMES[comparison.metric] + WORDS["offset_removed"] * bool(comparison.offset)


def comparison_table(comparison: PromotionCheck) -> ComparisonTable:
    """Tabulate the serving model, the candidate and a constant answer, in the figures that were compared."""
    figures, has_decisions = comparison.figures, "serving_accuracy" in comparison.figures
    titles = {"loss": capitalised(compared_loss(comparison))}
    models = {"serving": "Serving", "candidate": "Candidate"}
    if has_decisions:
        titles |= {name: name.replace("_", " ").capitalize() for name in _DECISION_FIGURES}
        models["baseline"] = "Constant answer"
    where, source = "At the new class mix", "Estimated on the holdout, reweighted to the new mix."
    if comparison.basis == "labels":
        where, source = "On labelled rows", "Measured on labelled rows of recent batches."
        if not has_decisions:
            source = (
                "The labelled rows could not be scored by the candidate itself, so this is the loss of its "
                "weights on them."
            )
    rows = [
        (title, *(performance(name, figures.get(f"{model}_{name}")) for model in models))
        for name, title in titles.items()
    ]
    return ComparisonTable([(where, *models.values()), *rows], source, has_decisions)


def performance_names(metric: str) -> dict[str, str]:
    """Return the title of each figure that labels can measure."""
    names = {name: name for name in ("accuracy", "precision", "recall")}
    return {"loss": METRIC_NAMES[metric], **names, "auc": "AUC", "calibration_error": "calibration error"}


def measured_table(audit: Audit, decision: Decision) -> Table | None:
    """Tabulate what the labels measured, beside any estimates of that version which they do not overrule."""
    versions = {audit.serving_version, decision.serving_version} - {None}
    is_comparable = len(versions) < 2 and audit.outcome.is_usable and not audit.outcome.contradicts
    has_estimates = is_comparable and decision.figures.get("estimated_accuracy") is not None
    table: Table = [("", *["Estimated"] * has_estimates, "Measured")]
    for name, title in performance_names(decision.metric).items():
        if (value := audit.measured.get(name)) is not None:
            key = f"estimated_{name}"
            estimate = performance(name, decision.figures[key]) if key in decision.figures else ""
            table.append((capitalised(title), *[estimate] * has_estimates, performance(name, value)))
    return table if len(table) > 1 else None


def arriving_table(documents: Documents, row: ClassRow) -> Table | None:
    """Tabulate the batches whose labels are still coming, with the share of the class in `row`."""
    found = documents.history.arriving
    if found is None or not found.batches:
        return None
    table: Table = [("Batch", "Rows labelled", f"Known to be class {row.name}", "Expected in the end")]
    return table + [
        (
            batch_name(each.batch_id),
            percent(each.labelled),
            percent(each.so_far[row.index]),
            percent(each.expected[row.index]) if each.expected else "too early to say",
        )
        for each in found.batches
    ]


def arriving_sentence(documents: Documents, row: ClassRow) -> str | None:
    """Say what the labels show so far, of the latest batch that can be told or else of the oldest."""
    found = documents.history.arriving
    if found is None or not found.batches:
        return None
    batch = next((each for each in reversed(found.batches) if each.expected), found.batches[0])
    end = f"{percent(batch.expected[row.index])} expected" if batch.expected else "too early to say more"
    return (
        f"class {row.name} in {batch_name(batch.batch_id)}: {percent(batch.so_far[row.index])} of its rows "
        f"so far, {end}"
    )


def weight_table(documents: Documents, mix: Mix, limit: int) -> Table | None:
    """Tabulate the weights that served this batch, and those of its correction. None if there are neither.

    There is a column for each of the few classes that moved most, and a row for each model and segment.
    """
    decision, weights, found, outcome = (
        documents.verdict,
        documents.weights,
        documents.segments,
        documents.outcome,
    )
    models = {}
    if weights.serving_weights and (
        len(set(weights.serving_weights)) > 1 or (found and found.serving_weights)
    ):
        name = f"Version {plain(decision.serving_version, 40)}" if documents.provenance else "Serving"
        models[name] = weights.serving_weights, found.serving_weights if found else {}
    is_users = outcome and outcome.build and outcome.build.method == "external"
    is_correction = decision.action == "retrain" and not (decision.renews or decision.returns_to_base)
    if is_correction and weights.correction_weights:
        name = f"Version {plain(outcome.version, 40)}" if outcome and outcome.version else "Correction"
        models["Asked for" if is_users else name] = weights.correction_weights, found.weights if found else {}
    shown = mix.most_moved(_WEIGHTED_CLASSES)
    table: Table = [("Model", *(f"Class {row.name}" for row in shown))]
    for name, (common, own) in models.items():
        parts = {f"{name}, in {class_name(key)}": each for key, each in list(own.items())[:limit]}
        parts[f"{name}, in other segments" if own else name] = tuple(common)
        table += [(title, *(number(each[row.index]) for row in shown)) for title, each in parts.items()]
    return table if models else None


def segment_table(documents: Documents, mix: Mix, limit: int) -> Table | None:
    """Tabulate one class's share in the `limit` segments that moved most. None without segments."""
    if (found := documents.segments) is None:
        return None
    row, labelled = _followed(documents, mix), documents.audit.segments if documents.audit else {}
    at, table = row.index, [("Segment", "Rows", "Tuned to", "Best estimate", "Interval", "Moved")]
    for each in found.results[:limit]:
        estimate = "unknown", ""
        if (own := labelled.get(str(each.name))) is not None:
            estimate = percent(own.prevalence[at]), f"{own.rows:,} labels"
        # A segment that was judged apart has had its own labels taken into account.
        elif each.rows and row.by_scores is not None and (each.is_apart or not mix.is_overruled):
            estimate = percent(each.prevalence[at]), span(each.prevalence_low[at], each.prevalence_high[at])
        tuned = percent(each.serving_prevalence[at]) if each.holdout_rows else ""
        is_tested = each.rows and each.holdout_rows and each.grounds.code != "segment_tiny"
        moved = ("yes" if each.moved else "no") if is_tested else _UNTESTED[each.grounds.code]
        table.append((class_name(each.name), f"{each.rows:,}", tuned, *estimate, moved))
    return list(table)


def split_sentence(documents: Documents, mix: Mix) -> str | None:
    """Say how much of one class's move came from the segments' sizes, and how much from within them."""
    if (found := documents.segments) is None:
        return None
    row = _followed(documents, mix)
    if row.by_scores is None or mix.is_overruled:
        return f"The shares are of class {row.name}."
    shares, within = (f"{100 * each[row.index]:+.1f}" for each in (found.from_shares, found.within_segments))
    return (
        f"By the scores, class {row.name} has moved since the source by {shares} points because the "
        f"segments' shares changed, and by {within} within segments."
    )


def moved_names(documents: Documents, limit: int) -> tuple[str, ...]:
    results = documents.segments.results if documents.segments else []
    return tuple(plain(each.name, 60) for each in results[:limit] if each.moved)


def _followed(documents: Documents, mix: Mix) -> ClassRow:
    """Return the class to show by segment: of more than two, the one that moved most in the first segment."""
    first = next(iter(documents.segments.results if documents.segments else ()), None)
    if first and first.moved and len(first.prevalence) > 2:
        return mix.rows[int(abs(first.prevalence**0.5 - first.serving_prevalence**0.5).argmax())]
    return mix.followed[0]
