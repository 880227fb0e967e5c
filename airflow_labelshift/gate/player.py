"""Plays past periods to a `Monitor`, and does with each answer what a DAG would."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.decision.promotion import PromotionCheck, check_adjustment, evidence_for
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.gate.store import OPEN_BATCHES
from airflow_labelshift.policy import Action
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.labelled import PENDING, Labels
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.summary import summarize

# Fixed, so that two backtests of one history differ only by their settings.
_SAMPLE_SEED = 0


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """How labels reach the gate: `delay` periods late, and all of them or a random `per_period`.

    With `confirms`, a correction waits until labels that it was not fitted to bear it out. `default` is the
    class that the gate is told a row has if no label comes. With `is_dated`, the periods have `waits`.
    """

    delay: int = 1
    per_period: int | None = None
    confirms: bool = False
    default: Label | None = None
    is_dated: bool = False

    def drawn(self, at: int, size: int) -> Indices:
        """Return the rows that get labels, in the period at that position."""
        if self.per_period is None or self.per_period >= size:
            return np.arange(size)
        return np.random.default_rng([_SAMPLE_SEED, at + 1]).choice(size, self.per_period, replace=False)


@dataclass(frozen=True, eq=False)
class Period:
    """One batch of the history, with the base's predictions.

    Attributes
    ----------
    labels
        Positions in the classes, or `PENDING` where none has come to this day.
    waits
        For each row, how many later periods had begun before its label was known.
    is_open
        Whether it is too young to judge a model on, even if nearly every row has a label.
    """

    name: str
    labels: Indices
    predictions: Predictions
    entity: Any = None
    waits: Floats | None = None
    is_open: bool = False


class Renewed(Protocol):
    """A model that was trained afresh."""

    def __call__(self, period: int | None) -> Predictions:
        """Return its predictions on the period at that position, or with None on the holdout."""


Retrain = Callable[[Mapping[int, Indices]], Renewed]
"""Trains a model afresh, given the labelled rows of each period by its position."""


def check_answer(
    monitor: Monitor, answer: Assessment, labelled: dict[str, Labels] | None = None
) -> PromotionCheck:
    """Return the promotion check of an adjusted base, on the `labelled` rows or else the gate's own."""
    holdout, candidate = monitor.holdout, answer.candidate
    assert candidate is not None
    rows = evidence_for(
        candidate, holdout, labelled or answer.case.history.labelled, list(answer.segments.values())
    )
    return check_adjustment(candidate, answer.case.serving, rows, monitor.policy)


@dataclass
class Player:
    """Does with each period what a DAG would. It holds only the periods whose labels may still be needed.

    `labelled` are each period's rows that get labels, and `known` those whose labels are known or implied.
    """

    monitor: Monitor
    labelling: Labelling | None = None
    retrain: Retrain | None = None
    renewed: Renewed | None = None
    recent: dict[int, Period] = field(default_factory=dict)
    labelled: dict[int, Indices] = field(default_factory=dict)
    known: dict[int, Indices] = field(default_factory=dict)

    def play(self, at: int, period: Period) -> tuple[Predictions, Assessment, bool]:
        """Return what served the period, the gate's answer, and whether its candidate was promoted."""
        base = self.renewed(at) if self.renewed else period.predictions
        as_served, labelling = self.monitor.as_served(base), self.labelling
        if labelling:
            self.recent[at] = replace(period, predictions=base)
            self.recent.pop(
                at - labelling.delay - (KEPT_BATCHES if period.waits is None else OPEN_BATCHES), None
            )
            for each in self.recent:
                self._teach(each, at - each - labelling.delay, labelling)
        answer = self.monitor.check_summary(
            summarize(base, entity=period.entity), batch_id=_name(at), batch_time=at
        )
        if answer.action != Action.RETRAIN or answer.candidate is None:
            return as_served, answer, False
        if answer.candidate.renewal:
            return as_served, answer, self._renew(answer, answer.candidate.training)
        tried = [each for each in self.recent if _name(each) in answer.candidate.trial.batches]
        is_whole = all(
            each.known == 1 for each in answer.case.history.labelled if each.key in map(_name, tried)
        )
        rows = {_name(each): self._rows(each) for each in tried if is_whole}
        if not (check := check_answer(self.monitor, answer, rows)).wins:
            self.monitor.hold(answer, because="lost")
            return as_served, answer, False
        waits = bool(labelling and labelling.confirms)
        return (
            as_served,
            answer,
            self.monitor.advance(answer, alert_rates=check.alert_rates, waits_for_labels=waits),
        )

    def _teach(self, at: int, age: int, labelling: Labelling) -> None:
        """Give the monitor what is known of a period `age` periods after its first labels, if it is new."""
        period = self.recent[at]
        size, waits = (
            len(period.labels),
            np.zeros(len(period.labels)) if period.waits is None else period.waits,
        )
        if age < 0 or not size or (age and not (waits == age).any()):
            return
        rows = self.labelled[at] = labelling.drawn(at, size)
        labels = np.where(waits[rows] <= age, period.labels[rows], PENDING)
        predictions, classes = (
            period.predictions.take(rows),
            np.array([*self.monitor.classes, None], dtype=object),
        )
        is_implied = (labelling.default is not None) & (classes[period.labels[rows]] == labelling.default)
        self.known[at] = rows[(labels != PENDING) | is_implied]
        segments = predictions.segments
        segment = None if segments is None else np.array(segments.names, dtype=object)[segments.codes]
        self.monitor.learn(
            _name(at),
            classes[labels],
            self._raw(predictions),
            segment=segment,
            columns=predictions.columns,
            default_label=labelling.default,
        )

    def _renew(self, answer: Assessment, training: tuple[str, ...]) -> bool:
        assert self.retrain is not None
        model = self.retrain({at: self.known[at] for at in self.labelled if _name(at) in training})
        later = {at: model(at) for at in self.recent if _name(at) not in training}
        batches = {
            _name(at): self._raw(each.take(self.labelled[at]))
            for at, each in later.items()
            if at in self.labelled
        }
        if not self.monitor.renew(answer, self._raw(model(None)), batches):
            return False
        self.renewed = model
        self.recent = {at: replace(self.recent[at], predictions=each) for at, each in later.items()}
        return True

    def _rows(self, at: int) -> Labels:
        period, rows = self.recent[at], self.known[at]
        return Labels(period.labels[rows], period.predictions.take(rows), np.ones(len(rows)), len(rows))

    def _raw(self, predictions: Predictions) -> Any:
        scores = predictions.scores
        return (
            np.array(self.monitor.classes, dtype=object)[predictions.predicted] if scores is None else scores
        )


def _name(at: int) -> str:
    """A period's own name will not do, since two may share one."""
    return f"period {at + 1}"
