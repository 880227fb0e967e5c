"""A batch's classes, segments and model comparison as tables, for the page, the task log and the approval."""

from dataclasses import dataclass
from decimal import Decimal
from math import sqrt
from typing import Any

from airflow_labelshift.decision.promotion import PromotionCheck
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report.documents import Decision, Documents, Weights
from airflow_labelshift.report.formats import (
    MISSING,
    batch_name,
    class_name,
    interval_name,
    number,
    percent,
    performance,
    plain,
    span,
    whole_percents,
)

_DECISION_FIGURES = ("accuracy", "alert_rate", "precision", "recall")

Table = list[tuple[str, ...]]
"""Rows of cells, of which the first row is the heading."""

_FIELDS = {
    "source": "source_prevalence",
    "before": "serving_prevalence",
    "now": "prevalence",
    "low": "prevalence_low",
    "high": "prevalence_high",
    "weight": "weights",
    "weight_low": "weights_low",
    "weight_high": "weights_high",
    "best": "best_prevalence",
    "best_low": "best_prevalence_low",
    "best_high": "best_prevalence_high",
    "correction": "correction_weights",
}
_MIXES = ("source", "before", "now", "best")
_FOLLOWED_CLASSES = 3
_UNTESTED = {"segment_tiny": "too few rows", "segment_new": "new", "segment_gone": "absent"}


@dataclass(frozen=True, kw_only=True)
class ClassRow:
    """One class. `source` is the share that the base was deployed for, `before` the serving model's.

    `now` is from the scores alone, and `best` from the labels too, if there are any. `shown` has those four
    as text, each rounded together with the other classes'.
    """

    index: int
    name: str
    source: float
    before: float
    now: float | None
    low: float | None
    high: float | None
    weight: float | None
    weight_low: float | None
    weight_high: float | None
    best: float | None
    best_low: float | None
    best_high: float | None
    correction: float | None
    shown: dict[str, str]

    @property
    def move(self) -> float:
        """How far the share moved, between square roots, so that a rare class's doubling counts."""
        now = self.now if self.best is None else self.best
        return 0.0 if now is None else abs(sqrt(max(now, 0)) - sqrt(self.before))


def class_rows(weights: Weights) -> list[ClassRow]:
    unknown = [None] * len(weights.classes)
    columns: dict[str, Any] = {field: getattr(weights, key) or unknown for field, key in _FIELDS.items()}
    texts = {
        field: [MISSING] * len(unknown) if columns[field] is unknown else whole_percents(columns[field])
        for field in _MIXES
    }
    return [
        ClassRow(
            index=index,
            name=class_name(label),
            shown={field: column[index] for field, column in texts.items()},
            **{field: column[index] for field, column in columns.items()},
        )
        for index, label in enumerate(weights.classes)
    ]


def most_moved(rows: list[ClassRow], limit: int) -> list[ClassRow]:
    """Return all the rows in their order if at most `limit`, or else those that moved most, largest first."""
    return rows if len(rows) <= limit else sorted(rows, key=lambda row: -row.move)[:limit]


def followed_rows(rows: list[ClassRow], documents: Documents) -> list[ClassRow]:
    """Return the classes to follow: the positive one of two, or else those that moved most."""
    if len(rows) == 2:
        return [rows[documents.weights.classes.index(documents.confusion.positive_class)]]
    return sorted(rows, key=lambda row: -row.move)[:_FOLLOWED_CLASSES]


def the_rest(rows: list[ClassRow], shown: list[ClassRow]) -> dict[str, str]:
    """Return, for each mix, the total share of the classes that are not `shown`."""
    left_out = [row for row in rows if row.index not in {each.index for each in shown}]

    def total(texts: list[str]) -> str:
        return MISSING if MISSING in texts else f"{sum(Decimal(text[:-1]) for text in texts)}%"

    return {field: total([row.shown[field] for row in left_out]) for field in _MIXES if left_out}


@dataclass(frozen=True)
class ComparisonTable:
    """`source` says where the figures come from. Without `has_decisions`, only the loss is known."""

    table: Table
    source: str
    has_decisions: bool


def comparison_table(comparison: PromotionCheck) -> ComparisonTable:
    """Tabulate the serving model, the candidate and a constant answer, in the figures that were compared."""
    figures, has_decisions = comparison.figures, "serving_accuracy" in comparison.figures
    titles = {"loss": METRIC_NAMES[comparison.metric].capitalize()}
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
    """Tabulate what the labels measured, beside the estimates if those are of the same version and rows."""
    versions = {audit.serving_version, decision.serving_version} - {None}
    is_comparable = len(versions) < 2 and audit.outcome.is_usable
    has_estimates = is_comparable and decision.figures.get("estimated_accuracy") is not None
    table: Table = [("", *["Estimated"] * has_estimates, "Measured")]
    for name, title in performance_names(decision.metric).items():
        if (value := audit.measured.get(name)) is not None:
            key = f"estimated_{name}"
            estimate = performance(name, decision.figures[key]) if key in decision.figures else ""
            table.append(
                (title[0].upper() + title[1:], *[estimate] * has_estimates, performance(name, value))
            )
    return table if len(table) > 1 else None


def arriving_table(documents: Documents, row: ClassRow) -> Table | None:
    """Tabulate the batches whose labels are still coming, with the share of the class in `row`."""
    found = documents.history.arriving
    if found is None or not found.batches:
        return None
    table: Table = [("Batch", "Rows labelled", f"Class {row.name} so far", "Expected in the end")]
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
        f"class {row.name} in {batch_name(batch.batch_id)}: {percent(batch.so_far[row.index])} so far, {end}"
    )


def segment_table(documents: Documents, limit: int) -> Table | None:
    """Tabulate one class's share in the `limit` segments that moved most. None without segments."""
    if (found := documents.segments) is None:
        return None
    at = _followed(documents)
    labelled = documents.audit.segments if documents.audit else {}
    weights = found.weights if documents.verdict.action == "retrain" else {}
    interval = interval_name(
        documents.weights.confidence_level, is_label_free=not documents.weights.best_prevalence
    )
    heading = ("Segment", "Rows", "Before", "Now", interval, "Moved")
    table = [(*heading, *["Own weight"] * bool(weights), *["Labelled"] * bool(labelled))]
    for each in found.results[:limit]:
        key = str(each.name)
        is_tested = each.rows and each.holdout_rows and each.grounds.code != "segment_tiny"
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


def split_sentence(documents: Documents) -> str | None:
    """Say how much of one class's move came from the segments' sizes, and how much from within them."""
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
    """Return the class to show by segment: of more than two, the one that moved most in the first segment."""
    first = next(iter(documents.segments.results if documents.segments else ()), None)
    if first and first.moved and len(first.prevalence) > 2:
        return int(abs(first.prevalence**0.5 - first.serving_prevalence**0.5).argmax())
    return followed_rows(class_rows(documents.weights), documents)[0].index
