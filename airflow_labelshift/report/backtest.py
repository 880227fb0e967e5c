"""What a backtest's periods add up to, as figures, sentences and tables of plain text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from airflow_labelshift.decision.choice import DECAYED
from airflow_labelshift.gate.advice import Advice
from airflow_labelshift.gate.backtest import Backtest, PeriodResult
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.reasons import METRIC_NAMES
from airflow_labelshift.report.formats import (
    MISSING,
    NAME_LIMIT,
    aligned,
    class_name,
    counted,
    interval_name,
    number,
    percent,
    performance,
    plain,
)
from airflow_labelshift.report.tables import Table, performance_names
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import sort_labels
from airflow_labelshift.stats.gain import ONE_SIDED_95
from airflow_labelshift.stats.predictions import Measurement

# One bad period is an incident.
_LEAST_DECAYED = 2
# A sound period cancels this many bad ones, so a decay covers over two thirds of its periods.
_SOUND_WEIGHT = 2
STRATEGY_NAMES = {
    "gate": "this gate",
    "never": "never acting",
    "paper": "published recipe",
    "retuned": "retuned on the latest labels",
    "oracle": "knowing the last mix",
    "best": "best in hindsight",
}
# A smaller change of the loss is not called help or harm.
_NOTICEABLE = 0.001
_LISTED_SEGMENTS = 20
WORD_COLUMNS = ("period", "verdict", "action", "basis")
_WITH_LABELS = ("best", "action", "basis")
_MARKS = {
    "*": "corrected; the correction serves from the next period",
    "+": "a correction was built, and waits for labels to bear it out",
}


@dataclass(frozen=True)
class Decay:
    """The mean log-loss with the best weights from the period `since` on, and what the holdout gives."""

    since: str
    loss: float
    expected: float


@dataclass(frozen=True, eq=False)
class TrackRecord:
    """By class, over the `periods` that had an estimate: how many intervals held, and the mean error."""

    periods: int
    held: list[int]
    error: list[float]


def find_decay(result: Backtest) -> Decay | None:
    """Return the last stretch of periods whose loss no weights bring near the holdout's, if any."""
    known = [(period, best) for period in reversed(result.periods) if (best := period.with_best_weights)]
    figures = [(period.rows, best.loss, best.standard_error, best.expected) for period, best in known]
    rows, loss, error, expected = np.array(figures).T
    is_bad = loss > (1 + DECAYED) * expected
    credit = np.cumsum(np.where(is_bad, 1, -_SOUND_WEIGHT))
    length = int(credit.argmax()) + 1
    # A model that has recovered has not decayed, but the last period alone may be short or lucky.
    if credit.max() < _LEAST_DECAYED or not is_bad[:2].any():
        return None
    shares = rows[:length] / rows[:length].sum()
    decay = Decay(known[length - 1][0].name, float(shares @ loss[:length]), float(shares @ expected[:length]))
    surely = decay.loss - ONE_SIDED_95 * np.linalg.norm(shares * error[:length])
    return decay if surely > (1 + DECAYED) * decay.expected else None


def track_records(result: Backtest) -> dict[str, TrackRecord | None]:
    """Score the label-free `estimate` and the `best_estimate`. Each is None if no period had one."""
    return {
        "estimate": _track([(p.true_prevalence, p.prevalence, p.low, p.high) for p in result.periods]),
        "best_estimate": _track(
            [(p.true_prevalence, p.best_prevalence, p.best_low, p.best_high) for p in result.periods]
        ),
    }


def _track(periods: Sequence[tuple[Floats | None, ...]]) -> TrackRecord | None:
    known = [shares for shares in periods if all(each is not None for each in shares)]
    if not known:
        return None
    truth, estimate, low, high = np.array(known).transpose(1, 0, 2)
    held = (low - 1e-9 <= truth) & (truth <= high + 1e-9)
    return TrackRecord(len(known), held.sum(axis=0).tolist(), np.abs(estimate - truth).mean(axis=0).tolist())


def conclusion(result: Backtest) -> str:
    """Say whether the gate would have helped, and whether the model has decayed."""
    made, metric, change = result.corrections["gate"], METRIC_NAMES[result.metric], result.change()
    text = "The gate would have made no correction, so it would neither have helped nor harmed"
    if made:
        text = f"The gate would have {effect(result)}: with {counted(made, 'correction')}, "
        text += f"the {metric} is {_against_never(change)}"
    text += f". Under the published recipe the {metric} is {_against_never(result.change('paper'))}."
    if asked := sum(period.action == Action.INVESTIGATE for period in result.periods):
        text += f" The gate asked for a person in {asked} of {len(result.periods)} periods."
    if decay := find_decay(result):
        text += (
            f" The model itself has decayed: from period {plain(decay.since, NAME_LIMIT)} on, even with the "
            f"best weights its log-loss is {number(decay.loss)}, where the holdout gives "
            f"{number(decay.expected)}. No correction can mend that, so train it on recent labels."
        )
    return text


def advice_lines(advice: Advice, policy: Policy, measurement: Measurement) -> list[str]:
    """Return the advised arguments of the task group, as lines of Python."""
    advised = {**policy.to_dict(), "min_gain": advice.settings.min_gain}.items()
    own = ", ".join(f"{name}={value!r}" for name, value in advised if value != getattr(Policy, name))
    given = {
        name: getattr(measurement, name) for name in ("threshold", "positive_class", "segment", "entity")
    }
    given |= {"source_prevalence": measurement.source_prevalence, "renew": advice.settings.renew or None}
    is_sorted = list(measurement.classes) == list(sort_labels(measurement.classes))
    # Costs follow the order of the classes, so it must not be left to chance.
    given["classes"] = list(measurement.classes) if policy.costs or not is_sorted else None
    lines = [f"promote={advice.settings.promote!r},", *[f"policy=Policy({own}),"] * bool(own)]
    return lines + [f"{name}={value!r}," for name, value in given.items() if value is not None]


def effect(result: Backtest) -> str:
    """Return "helped", "done harm" or "made no difference"."""
    change = result.change()
    return "made no difference" if abs(change) < _NOTICEABLE else "helped" if change < 0 else "done harm"


def _against_never(change: float) -> str:
    if not change:
        return "the same as when never acting"
    return f"{percent(abs(change))} {'higher' if change > 0 else 'lower'} than when never acting"


def followed_class(result: Backtest, positive: int) -> int:
    """Return the position of the class to show: the positive one of two, or the one that moved most."""
    if len(result.classes) == 2:
        return positive
    truth = [period.true_prevalence for period in result.periods if period.true_prevalence is not None]
    return int(np.abs(np.sqrt(truth) - np.sqrt(result.source_prevalence)).mean(axis=0).argmax())


def backtest_lines(result: Backtest, followed: int) -> list[str]:
    """Return the text for a terminal: the periods, the strategies and, with labels, what they showed."""
    periods = period_table(result, followed)
    words = [at for at, name in enumerate(periods[0]) if name in WORD_COLUMNS]
    lines = [period_caption(result, followed), *([setting(result)] if result.labelling else []), ""]
    lines += [*aligned(periods, left=words), *footnotes(result), "", *aligned(strategy_table(result))]
    if segments := segment_table(result):
        lines += ["", *aligned(segments)]
    if result.labelling:
        lines += [
            "",
            *aligned(estimate_table(result, followed)),
            "",
            *aligned(performance_table(result, followed)),
        ]
    return lines


def segment_table(result: Backtest) -> Table | None:
    """Tabulate the segments whose loss the gate changed most, then those that moved most often."""
    moves = Counter(str(name) for period in result.periods for name in period.moved_segments)
    losses = result.segment_loss
    changes = {
        key: each["gate"] / each["never"] - 1 if each["never"] else 0.0 for key, each in losses.items()
    }
    rows = [
        (
            class_name(key),
            *(f"{count:,}" for count in (losses[key]["rows"], moves[key])),
            *(number(losses[key][name], 4) for name in ("never", "gate")),
            f"{changes[key]:+.1%}",
        )
        for key in sorted(losses, key=lambda key: (-abs(changes[key]), -moves[key]))[:_LISTED_SEGMENTS]
    ]
    return (
        [("segment", "rows", "periods moved", "never acting", "this gate", "change"), *rows] if rows else None
    )


def setting(result: Backtest) -> str:
    """Say which labels the gate had, and when."""
    if (labelling := result.labelling) is None:
        return "The gate saw no labels."
    which = "all the labels"
    if count := labelling.per_period:
        which = f"a random sample of up to {counted(count, 'label')}"
    text = f"The gate got {which} of each period, {counted(labelling.delay, 'period')} late"
    if labelling.is_dated:
        text += ", counting from when a label became known"
    return text + (", and a correction waited for labels to bear it out." if labelling.confirms else ".")


def period_caption(result: Backtest, followed: int) -> str:
    return (
        f"Share of class {class_name(result.classes[followed])} "
        f"({percent(result.source_prevalence[followed])} at the source), and {METRIC_NAMES[result.metric]} "
        "by strategy"
    )


def period_table(result: Backtest, followed: int) -> Table:
    rows = [_period_row(period, followed) for period in result.periods]
    names = tuple(name for name in rows[0] if result.labelling or name not in _WITH_LABELS)
    return [names, *(tuple(row[name] for name in names) for row in rows)]


def footnotes(result: Backtest) -> list[str]:
    marks = {_mark(period) for period in result.periods}
    notes = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks]
    if pending := sum(bool(period.rows and not period.loss) for period in result.periods):
        notes.append(f"The totals leave out {counted(pending, 'period')} whose labels are still to come.")
    return notes


def strategy_table(result: Backtest) -> Table:
    table: Table = [("strategy", METRIC_NAMES[result.metric], "change", "accuracy", "corrections")]
    for name, title in STRATEGY_NAMES.items():
        if name == "retuned" and not result.labelling:
            continue
        made = str({"never": 0, **result.corrections}.get(name, ""))
        change = "" if name == "never" else f"{result.change(name):+.1%}"
        table.append((title, f"{result.loss[name]:.4f}", change, percent(result.accuracy[name]), made))
    return table


def estimate_table(result: Backtest, followed: int) -> Table:
    """Tabulate how near the estimates of one class's share came to the truth."""
    table: Table = [("estimate", "mean error", f"{interval_name(result.confidence_level)} held")]
    records = track_records(result)
    shown = {"from the scores alone": records["estimate"]}
    if result.labelling:
        shown["best, with the labels"] = records["best_estimate"]
    for title, record in shown.items():
        error = _points(record.error[followed]) if record else MISSING
        table.append((title, error, f"{record.held[followed]} of {record.periods}" if record else MISSING))
    return table


def performance_table(result: Backtest, followed: int) -> Table:
    """Tabulate each figure over all rows for what served and for the base, and the estimate's mean error."""
    periods, rows = result.periods, np.array([period.rows for period in result.periods])

    def mean(values: Floats) -> float | None:
        known = ~np.isnan(values) & (rows > 0)
        return float(np.average(values[known], weights=rows[known])) if known.any() else None

    table: Table = [("measured", STRATEGY_NAMES["gate"], STRATEGY_NAMES["never"], "estimate off by")]
    for name, title in performance_names(result.metric).items():
        figures = [[each.get(name) for each in (p.measured, p.base_measured, p.estimated)] for p in periods]
        gate, never, estimated = np.array(figures, float).T
        miss = mean(np.abs(estimated - gate))
        off = "" if miss is None else performance(name, miss) if name == "loss" else _points(miss)
        overall = (
            result.pooled(strategy, followed).get(name, mean(values))
            for strategy, values in (("gate", gate), ("never", never))
        )
        table.append((title, *(performance(name, each) for each in overall), off))
    return table


def measured_table(result: Backtest) -> Table:
    """Tabulate how the version that served did in each period."""
    names = performance_names(result.metric)
    return [("period", *names.values())] + [
        (plain(period.name, NAME_LIMIT), *(performance(name, period.measured.get(name)) for name in names))
        for period in result.periods
    ]


def _period_row(period: PeriodResult, followed: int) -> dict[str, str]:
    def share(shares: Floats | None) -> str:
        return percent(None if shares is None else shares[followed])

    return {
        "period": plain(period.name, NAME_LIMIT),
        "rows": f"{period.rows:,}",
        "true": share(period.true_prevalence),
        "estimate": share(period.prevalence),
        "best": share(period.best_prevalence),
        "verdict": f"{period.verdict} {_mark(period)}".rstrip(),
        "action": period.action,
        "basis": period.basis,
        **{name: f"{period.loss[name]:.4f}" if period.loss else "" for name in ("gate", "never", "paper")},
    }


def _mark(period: PeriodResult) -> str:
    return "*" if period.promoted else "+" if period.action == Action.RETRAIN else ""


def _points(share: float) -> str:
    return f"{percent(share).removesuffix('%')} points"
