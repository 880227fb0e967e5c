"""A gate on arrays, with its events and its alias kept in this process."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from typing import Any, Literal

import numpy as np

from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit, require_no_more_rows
from airflow_labelshift.gate.events import Assessed, BatchRecord, State
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.intake import stand_in, take_in
from airflow_labelshift.gate.labelled import as_instant, batch_key
from airflow_labelshift.gate.lifecycle import REFUSED
from airflow_labelshift.gate.memory import BEFORE_ALL_TIMES, Correction, Viewpoint
from airflow_labelshift.gate.store import ProcessAlias, ProcessStore
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because as reason
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, resolve_classes
from airflow_labelshift.stats.holdout import Holdout, holdout_from_arrays
from airflow_labelshift.stats.labelled import labels_from_arrays
from airflow_labelshift.stats.losses import cost_matrix, floored_weights
from airflow_labelshift.stats.predictions import Measurement, Predictions, parse_predictions
from airflow_labelshift.stats.segments.rows import weights_by_row
from airflow_labelshift.stats.summary import BatchSummary, summarize

_DEFAULT_POLICY = Policy()
_BASE = "base"
_MAX_SEALED = 8


class Monitor:
    """Watches batches of a model's predictions, and says when a correction for label shift would help.

    Always give it the predictions of the base model, also after a correction.

    Parameters
    ----------
    y_true
        The labels of the holdout, on which the model was never trained.
    holdout
        n predicted labels, or an n x k array of probabilities whose columns follow `classes`. Of two
        classes, the positive one's probabilities will do.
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
    segment
        Each holdout row's region, product or channel. `check` and `learn` take theirs.
    weights_by_segment
        Whether you can give a segment the weights in `Assessment.segment_weights`, in place of the others'.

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
        segment: Any = None,
        weights_by_segment: bool = True,
    ) -> None:
        measurement = Measurement(
            resolve_classes(y_true, classes),
            threshold=threshold,
            positive_class=positive_class,
            source_prevalence=source_prevalence,
            weights_by_segment=weights_by_segment,
        )
        self._start(holdout_from_arrays(y_true, holdout, measurement, entity=entity, segment=segment), policy)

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
        self._corrections: dict[str, Correction] = {}
        self._sealed: dict[str, Assessment] = {}
        self._adopted: Assessment | None = None
        self._unnamed = self._unnamed_history = self._proposed = 0
        self._gate = Gate(
            gate_id="monitor",
            base=_BASE,
            alias=ProcessAlias("serving", {"serving": _BASE}),
            store=ProcessStore(policy.remembered),
            correction_of=self._correction_of,
        )
        self._gate.notice(_BASE)

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.holdout.classes

    @property
    def serving_prevalence(self) -> Floats:
        """The class mix that the serving model is tuned to, in the order of `classes`."""
        correction = self._correction_of(self._version)
        return (
            self.holdout.mix_of(np.array(correction.weights))
            if correction
            else self.holdout.source_prevalence.copy()
        )

    def as_served(self, predictions: Predictions, version: str | None = None) -> Predictions:
        """The base's predictions under the weights of a version, by default the one that serves."""
        if (correction := self._correction_of(version or self._version)) is None:
            return predictions
        weights = weights_by_row(
            predictions.segments, np.array(correction.weights), correction.anchor.own_weights
        )
        return self.holdout.adjusted(predictions, weights)

    @property
    def history(self) -> tuple[BatchRecord, ...]:
        """The remembered batches, oldest first."""
        return tuple(event.record for event in self._batches()[-self.policy.remembered - 1 :])

    def check(
        self,
        target: Any,
        *,
        batch_id: Any = None,
        batch_time: Any = None,
        entity: Any = None,
        segment: Any = None,
    ) -> Assessment:
        """Assess a batch of predictions, and remember it.

        A `batch_id` that was seen before replaces that batch; if its correction was adopted, the recorded
        assessment is returned. A batch whose `batch_time` precedes another's sees only earlier batches and
        never asks for a correction. Without either, each call is the next batch.
        """
        predictions = parse_predictions(target, self.holdout.measurement).by(self._expected(segment))
        return self.check_summary(
            summarize(predictions, entity=entity), batch_id=batch_id, batch_time=batch_time
        )

    def check_summary(
        self, summary: BatchSummary, *, batch_id: Any = None, batch_time: Any = None
    ) -> Assessment:
        """`check`, for a batch that is already summarised."""
        self._unnamed += batch_id is None
        name = f"#{self._unnamed}" if batch_id is None else str(batch_id)
        if name in self._sealed:
            return self._sealed[name]
        assessment = self._gate.assess(
            self.holdout, summary, self.policy, self._view(name, _as_time(batch_time))
        )
        self._gate.enter(assessment)
        return assessment

    def learn(
        self,
        batch_id: Any,
        y_true: Any,
        predictions: Any,
        *,
        sampling_probability: Any = None,
        batch_time: Any = None,
        segment: Any = None,
    ) -> Audit:
        """Take in all of a batch's labels so far, with the base's predictions on those rows.

        A missing label marks a row as unlabelled. `sampling_probability` is each row's chance of being
        labelled. A batch that was never checked counts as history: at `batch_time`, or else in the order
        of these calls, before all that were checked.
        """
        rows = labels_from_arrays(
            y_true, predictions, self.holdout.measurement, sampling_probability, segment
        )
        key, time = batch_key(batch_id), _as_time(batch_time)
        batch = next((each for each in self._batches() if batch_key(each.record.batch_id) == key), None)
        known = [each for each in self._gate.store.labelled() if each.key == key]
        if batch:
            require_no_more_rows(rows, batch.record)
            served = replace(rows, predictions=self.as_served(rows.predictions, batch.version))
            event, audit = take_in(
                self.holdout, rows, batch.record, place=batch.place, policy=self.policy, served=served
            )
        else:
            self._unnamed_history += 1
            place = (
                (time.timestamp(), 0)
                if time
                else known[0].place
                if known
                else (2 * BEFORE_ALL_TIMES, self._unnamed_history)
            )
            record = stand_in(self.holdout, rows, self.policy, batch_id=str(batch_id), batch_time=time)
            event, audit = take_in(
                self.holdout, rows, record, place=place, policy=self.policy, is_assessed=False
            )
        self._gate.store.add_labelled([event], batches=self.policy.remembered)
        return audit

    def adopt(self, assessment: Assessment) -> None:
        """Say that a correction for `assessment` now serves. Later batches are tested against its batch."""
        if assessment is self._adopted:
            return
        refused = [
            each
            for each in self._gate.standing.within(*REFUSED)
            if each.proposal.batch_id == assessment.batch_id and not each.is_return
        ]
        if refused:  # As when a person moves the alias back to that version.
            self._gate.alias.point("previous", self._version)
            self._gate.alias.point("serving", refused[-1].address)
            self._gate.notice(self._version)
        else:
            self._gate.promote(self._enlist(assessment), reason("adopted"), over=self._version)
        self._sealed[assessment.batch_id] = self._adopted = assessment
        self._sealed = dict(list(self._sealed.items())[-_MAX_SEALED:])

    def hold(
        self,
        assessment: Assessment,
        *,
        because: Literal["waiting", "unconfirmed", "lost", "declined"] = "waiting",
    ) -> None:
        """Say that a correction for `assessment` was built but does not serve, and must not be built again.

        One that is "waiting" for a person, or that "lost" to the serving model, is forgotten when its mix
        has passed. One that a person "declined" is not. One that is "unconfirmed" waits for labels, and
        when they bear it out a later assessment asks for it again, on the basis "labels".
        """
        if because not in ("waiting", "unconfirmed", "lost", "declined"):
            raise ConfigurationError(
                f"because is {because!r}; choose 'waiting', 'unconfirmed', 'lost' or 'declined'."
            )
        if because == "lost":
            self._gate.move(self._propose(assessment), State.LOST, reason("adopted"))
        elif because == "declined":
            self._gate.move(self._enlist(assessment), State.DECLINED, reason("declined", by="The caller"))
        elif because == "unconfirmed":
            self._gate.move(self._enlist(assessment), State.UNCONFIRMED, reason("adopted"))
        else:
            self._enlist(assessment)

    def roll_back(self) -> None:
        """Say that a person undid the last `adopt`. That mix is not corrected for again."""
        if self._adopted is None:
            raise ConfigurationError("There is no correction to roll back. Call roll_back once, after adopt.")
        self._gate.alias.point("serving", self._gate.alias.version("previous"))
        self._gate.notice(self._version)
        self._adopted = None

    @property
    def _version(self) -> str:
        return self._gate.alias.version("serving") or _BASE

    def _correction_of(self, version: str) -> Correction | None:
        return self._corrections.get(version)

    def _expected(self, segment: Any) -> Any:
        if (segment is None) != (self.holdout.predictions.segments is None):
            given, lacking = ("the holdout", "the batch") if segment is None else ("the batch", "the holdout")
            raise ConfigurationError(
                f"segment was given for {given}, but not for {lacking}. Give it for both."
            )
        return segment

    def _view(self, batch_id: str, batch_time: datetime | None) -> Viewpoint:
        return Viewpoint(batch_id, batch_time, self._version, self.policy.remembered)

    def _batches(self) -> list[Assessed]:
        return [event for event in self._gate.store.read(self._view("", None)) if isinstance(event, Assessed)]

    def _enlist(self, assessment: Assessment) -> str:
        candidate, version = self._propose(assessment), _BASE if assessment.returns_to_base else None
        if assessment.confirms:
            version = assessment.confirms.candidate.address
        return self._gate.enlist(candidate, reason("adopted"), register=lambda: version).id

    def _propose(self, assessment: Assessment) -> str:
        if assessment.correction_weights is None:
            raise ConfigurationError(f"That assessment has no estimate to correct for. {assessment.reason}")
        if assessment.classes != self.classes:
            raise ConfigurationError(
                "That assessment is of other classes. Pass one from this monitor's check."
            )
        self._proposed += 1
        candidate, weights = (
            str(self._proposed),
            None if assessment.returns_to_base else floored_weights(assessment.correction_weights),
        )
        needed = {
            self._version,
            *self._gate.standing.candidates,
            *(event.version for event in self._batches()),
        }
        needed.add(self._gate.alias.version("previous") or _BASE)
        self._corrections = {
            version: kept for version, kept in self._corrections.items() if version in needed
        }
        if assessment.anchor and weights is not None:
            self._corrections[candidate] = Correction(
                classes=self.classes,
                weights=tuple(weights.tolist()),
                anchor=deepcopy(assessment.anchor),
                segment=self.holdout.measurement.segment,
            )
        self._gate.propose(
            candidate,
            batch_id=assessment.batch_id,
            over=self._version,
            classes=self.classes,
            weights=weights,
            batch_time=assessment.batch_time,
            basis=assessment.basis,
            segments=assessment.changed_segments,
        )
        return candidate


def _as_time(value: Any) -> datetime | None:
    with suppress(ValueError, OverflowError, OSError):
        if (
            time := datetime.fromtimestamp(float(value), UTC)
            if isinstance(value, Real)
            else as_instant(value)
        ):
            return time
    if value is None:
        return None
    raise ConfigurationError(
        f"batch_time is {value!r}; give a datetime, a date, ISO 8601 text or a number of seconds."
    )
