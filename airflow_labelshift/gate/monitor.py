"""The gate on arrays: `assess`, with its memory kept in this process."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from numbers import Real
from typing import Any, Literal

import numpy as np

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.decision import assess
from airflow_labelshift.gate.ledger import Ledger
from airflow_labelshift.gate.memory import Anchor, BatchRecord, Hold, in_utc
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, resolve_classes
from airflow_labelshift.stats.holdout import Holdout, measure_holdout
from airflow_labelshift.stats.losses import cost_matrix
from airflow_labelshift.stats.predictions import parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, summarize

__all__ = ["Assessment", "Monitor", "assess"]

_DEFAULT_POLICY = Policy()
_MAX_HOLDS = 32
_MAX_SEALED = 8


class Monitor:
    """Watches batches of a model's predictions, and says when a correction for label shift would help.

    Always give it the predictions of the base model, also after a correction.

    Parameters
    ----------
    y_true
        The labels of the holdout, on which the model was never trained.
    holdout
        n predicted labels, or an n x k array of probabilities whose columns follow `classes`.
    classes
        By default the sorted labels of `y_true`.
    policy
        When to act.
    source_prevalence
        The mix that the model was deployed for, if the holdout was rebalanced: {label: share}, shares in
        the order of `classes`, or the positive class's share.
    threshold, positive_class
        Where a binary model is cut. The positive class is by default the last.
    entity
        An id for each holdout row, where one entity has many rows. `check` takes the batch's.

    Examples
    --------
    >>> monitor = Monitor([0] * 500 + [1] * 500, [0] * 400 + [1] * 100 + [0] * 100 + [1] * 400)
    >>> assessment = monitor.check([0] * 260 + [1] * 740)
    >>> assessment.verdict.value, assessment.action.value
    ('label_shift', 'retrain')
    >>> monitor.adopt(assessment)
    >>> monitor.serving_prevalence.round(2).tolist()
    [0.1, 0.9]
    >>> monitor.check([0] * 250 + [1] * 750).verdict.value
    'stable'
    """

    def __init__(
        self,
        y_true: Any,
        holdout: Any,
        *,
        classes: Sequence[Label] | None = None,
        policy: Policy = _DEFAULT_POLICY,
        source_prevalence: Any = None,
        threshold: float | None = None,
        positive_class: Label | None = None,
        entity: Any = None,
    ) -> None:
        classes = resolve_classes(y_true, classes)
        measured = measure_holdout(
            y_true,
            parse_predictions(holdout, classes, threshold=threshold, positive_class=positive_class),
            classes=classes,
            source_prevalence=source_prevalence,
            entity=entity,
            threshold=threshold,
            positive_class=positive_class,
        )
        self._start(measured, policy)

    @classmethod
    def from_holdout(cls, holdout: Holdout, *, policy: Policy = _DEFAULT_POLICY) -> "Monitor":
        """For a holdout that is already measured."""
        monitor = cls.__new__(cls)
        monitor._start(holdout, policy)
        return monitor

    def _start(self, holdout: Holdout, policy: Policy) -> None:
        if not isinstance(policy, Policy):
            raise ConfigurationError(f"policy is {policy!r}; it must be a Policy, such as Policy.paper().")
        cost_matrix(policy.costs, len(holdout.classes))
        self.holdout, self.policy = holdout, policy
        self._ledger = Ledger(policy.remembered)
        self._serving: Anchor | None = None
        self._replaced: Anchor | None = None
        self._adopted: Assessment | None = None
        self._sealed: dict[str, Assessment] = {}
        self._holds: list[Hold] = []

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.holdout.classes

    @property
    def serving_prevalence(self) -> Floats:
        """The class mix that the serving model is tuned to, in the order of `classes`."""
        return np.array(self.holdout.source_prevalence if self._serving is None else self._serving.prevalence)

    @property
    def history(self) -> tuple[BatchRecord, ...]:
        """The remembered batches, oldest first."""
        return self._ledger.records

    def check(
        self, target: Any, *, batch_id: Any = None, batch_time: Any = None, entity: Any = None
    ) -> Assessment:
        """Assess a batch of predictions, and remember it.

        A `batch_id` that was seen before replaces that batch; if its correction was adopted, the recorded
        assessment is returned. A batch whose `batch_time` precedes another's sees only earlier batches and
        never asks for a correction. Without either, each call is the next batch.
        """
        holdout = self.holdout
        predictions = parse_predictions(
            target, holdout.classes, threshold=holdout.threshold, positive_class=holdout.positive_class
        )
        return self.check_summary(
            summarize(predictions, entity=entity), batch_id=batch_id, batch_time=batch_time
        )

    def check_summary(
        self, summary: BatchSummary, *, batch_id: Any = None, batch_time: Any = None
    ) -> Assessment:
        """`check`, for a batch that is already summarised."""
        name = self._ledger.next_id() if batch_id is None else str(batch_id)
        if name in self._sealed:
            return self._sealed[name]
        time = _as_time(batch_time)
        memory = replace(self._ledger.memory_of(name, time), serving=self._serving, holds=tuple(self._holds))
        assessment = assess(
            self.holdout, summary, policy=self.policy, memory=memory, batch_id=name, batch_time=time
        )
        self._ledger.enter(assessment.record)
        self._holds = [hold for hold in self._holds if hold not in assessment.lapsed]
        return assessment

    def adopt(self, assessment: Assessment) -> None:
        """Say that a correction for `assessment` now serves. Later batches are tested against its batch."""
        anchor = self._anchor_of(assessment)
        if assessment is self._adopted:
            return
        self._sealed[assessment.batch_id] = self._adopted = assessment
        self._sealed = dict(list(self._sealed.items())[-_MAX_SEALED:])
        self._holds = [hold for hold in self._holds if hold.kind != "waiting" and hold.anchor is not anchor]
        self._replaced, self._serving = self._serving, anchor
        self._ledger.restart()

    def hold(
        self, assessment: Assessment, *, because: Literal["waiting", "lost", "declined"] = "waiting"
    ) -> None:
        """Say that a correction for `assessment` was built but does not serve, and must not be built again.

        One that is "waiting" for a person, or that "lost" to the serving model, is forgotten when its mix
        has passed. One that a person "declined" is not.
        """
        if because not in ("waiting", "lost", "declined"):
            raise ConfigurationError(f"because is {because!r}; choose 'waiting', 'lost' or 'declined'.")
        self._add_hold(Hold(because, self._anchor_of(assessment), _name(assessment)))

    def roll_back(self) -> None:
        """Say that a person undid the last `adopt`. That mix is not corrected for again."""
        if self._adopted is None:
            raise ConfigurationError("There is no correction to roll back. Call roll_back once, after adopt.")
        self._add_hold(Hold("rolled_back", self._serving, _name(self._adopted)))
        self._serving, self._adopted = self._replaced, None
        self._ledger.restart()

    def _add_hold(self, hold: Hold) -> None:
        others = [other for other in self._holds if other.anchor is not hold.anchor]
        self._holds = [*others, hold][-_MAX_HOLDS:]

    def _anchor_of(self, assessment: Assessment) -> Anchor | None:
        if assessment.estimate is None:
            raise ConfigurationError(f"That assessment has no estimate to correct for. {assessment.reason}")
        if assessment.estimate.classes != self.classes:
            raise ConfigurationError(
                "That assessment is of other classes. Pass one from this monitor's check."
            )
        return assessment.anchor


def _name(assessment: Assessment) -> str:
    return "the base" if assessment.returns_to_base else f"the correction for batch {assessment.batch_id}"


def _as_time(value: Any) -> datetime | None:
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item() or value
    try:
        if isinstance(value, Real):
            return datetime.fromtimestamp(float(value), UTC)
        if isinstance(value, str | date):
            return in_utc(datetime.fromisoformat(value if isinstance(value, str) else value.isoformat()))
    except (ValueError, OverflowError, OSError):
        pass
    if value is None:
        return None
    raise ConfigurationError(
        f"batch_time is {value!r}; give a datetime, a date, ISO 8601 text or a number of seconds."
    )
