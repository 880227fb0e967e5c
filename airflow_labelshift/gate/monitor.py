"""A gate on arrays, with its events and its alias kept in this process."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from airflow_labelshift.correction.transforms import Transform, identity
from airflow_labelshift.decision.batch_ids import as_instant, batch_key, id_text
from airflow_labelshift.decision.case import REFUSED, BatchRecord, Place, State
from airflow_labelshift.decision.cutoffs import ServingCorrection, numbers_on
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import Renewable, RenewedBase, as_renewed, renewed_base
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit, require_no_more_rows
from airflow_labelshift.gate.events import Assessed
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.intake import Intake, stand_in
from airflow_labelshift.gate.memory import SavedCorrection, Viewpoint
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES
from airflow_labelshift.gate.store import OPEN_BATCHES, ProcessAlias, ProcessStore
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because as reason
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, as_column, encode_labels, resolve_classes
from airflow_labelshift.stats.costs import with_costs
from airflow_labelshift.stats.holdout import Holdout, holdout_from_arrays, measure_holdout
from airflow_labelshift.stats.labelled import Outcomes, outcomes_from_arrays
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Measurement, Predictions, concatenate, parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, summarize

_DEFAULT_POLICY = Policy()
_BASE = "base"
_MAX_SEALED = 8


class _Taught(NamedTuple):
    """What `learn` was given for a batch, so that a renewed base can be judged on it and learn from it."""

    rows: Outcomes
    batch_id: Any
    y_true: Any
    options: dict[str, Any]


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
    threshold
        Where a binary model is cut.
    positive_class
        The class whose score is cut. By default the last.
    entity
        An id for each holdout row, where one entity has many rows. `check` takes the batch's.
    segment
        Each holdout row's region, product or channel. `check` and `learn` take theirs.
    columns
        The holdout's values of the columns that the policy's costs name, such as `{"amount": values}`.
        `check` and `learn` take theirs.
    weights_by_segment
        Whether you can give a segment the weights in `Assessment.segment_weights`, in place of the others'.
    renew
        Whether an assessment may ask for the model to be trained afresh, which `renew` then judges. Every
        batch needs a `batch_time`, and the latest labelled batches are kept whole.

    Examples
    --------
    >>> monitor = Monitor([0] * 500 + [1] * 500, [0] * 400 + [1] * 100 + [0] * 100 + [1] * 400)
    >>> assessment = monitor.check([0] * 260 + [1] * 740)
    >>> assessment.verdict.value, assessment.action.value
    ('label_shift', 'retrain')
    >>> monitor.adopt(assessment)
    True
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
        columns: Any = None,
        weights_by_segment: bool = True,
        renew: bool = False,
    ) -> None:
        measurement = Measurement(
            () if classes is None else resolve_classes(None, classes),
            threshold=threshold,
            positive_class=positive_class,
            source_prevalence=source_prevalence,
            weights_by_segment=weights_by_segment,
            costs=getattr(policy, "costs", None),
            cost_columns=getattr(policy, "cost_columns", ()),
        ).with_classes(y_true)
        rows = {"entity": entity, "segment": segment, "columns": columns}
        self._start(holdout_from_arrays(y_true, holdout, measurement, **rows), policy, renew)

    @classmethod
    def from_holdout(
        cls, holdout: Holdout, *, policy: Policy = _DEFAULT_POLICY, renew: bool = False
    ) -> "Monitor":
        """Return a monitor for a holdout that is already measured."""
        monitor = cls.__new__(cls)
        monitor._start(holdout, policy, renew)
        return monitor

    def _start(self, holdout: Holdout, policy: Policy, renew: bool) -> None:
        if not isinstance(policy, Policy):
            raise ConfigurationError(f"policy is {policy!r}; it must be a Policy, such as Policy.paper().")
        Loss.of(policy, len(holdout.classes))
        self.policy, self._renews = policy, renew
        self._unnamed = self._unnamed_history = self._proposed = 0
        # For renewals: every labelled batch's place, the latest ones whole, and what earlier bases assessed.
        self._places: dict[str, Place] = {}
        self._taught: dict[str, _Taught] = {}
        self._of_earlier_bases: set[str] = set()
        # Outcomes may come long after the decision has forgotten their batch.
        self._checked: dict[str, Assessed] = {}
        self._serve_base(holdout, None)

    def _serve_base(self, holdout: Holdout, renewed: RenewedBase | None) -> None:
        self.holdout, self._renewed = holdout, renewed
        self._corrections: dict[str, SavedCorrection] = {}
        self._sealed: dict[str, Assessment] = {}
        self._adopted: Assessment | None = None
        self._open_intake: Intake | None = None
        self._gate = Gate(
            gate_id="monitor",
            base=_BASE,
            alias=ProcessAlias("serving", {"serving": _BASE}),
            store=ProcessStore(self.policy.remembered),
            correction_of=self._corrections.get,
        )
        self._gate.notice(_BASE)

    @property
    def classes(self) -> tuple[Label, ...]:
        return self.holdout.classes

    @property
    def serving_prevalence(self) -> Floats:
        """The class mix that the serving model is tuned to, in the order of `classes`."""
        return self.holdout.mix_of(np.array(self._transform(self._version).weights))

    @property
    def serving_correction(self) -> ServingCorrection:
        """What serves, as numbers: the weights and, for two classes, the cut-offs on the base's scores."""
        return numbers_on(self.holdout, self._transform(self._version))

    @property
    def serving_threshold(self) -> float | None:
        """The cut-off on the base's raw score that decides as the serving model does. None past two classes.

        Segments with a correction of their own have theirs in `serving_correction`.
        """
        return self.serving_correction.threshold

    def as_served(self, predictions: Predictions, version: str | None = None) -> Predictions:
        """Return the base's `predictions` as a version gives them, by default the one that serves."""
        transform = self._transform(version or self._version)
        return predictions if transform.is_identity else served(self.holdout, transform, predictions)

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
        columns: Any = None,
    ) -> Assessment:
        """Assess a batch of predictions, and remember it.

        Parameters
        ----------
        target
            The base's predictions, in the same form as the holdout's.
        batch_id
            One that was seen before replaces that batch. If its correction was adopted, the recorded
            assessment is returned.
        batch_time
            A batch that precedes another sees only earlier ones, and never asks for a correction. Without
            an id or a time, each call is the next batch.
        entity, segment, columns
            A value for each row, as for the holdout.
        """
        measurement = self.holdout.measurement
        predictions = parse_predictions(target, measurement).by(self._expected(segment))
        predictions = with_costs(predictions, columns, measurement)
        return self.check_summary(
            summarize(predictions, entity=entity), batch_id=batch_id, batch_time=batch_time
        )

    def check_summary(
        self, summary: BatchSummary, *, batch_id: Any = None, batch_time: Any = None
    ) -> Assessment:
        """`check`, for a batch that is already summarised."""
        self._unnamed += batch_id is None
        name = f"#{self._unnamed}" if batch_id is None else id_text(batch_id)
        if name in self._sealed:
            return self._sealed[name]
        view = self._view(name, _as_time(batch_time))
        if self._renews and view.batch_time is None:
            raise ConfigurationError(
                "With renew=True, batches are ordered across models by time. Give batch_time."
            )
        renewable = Renewable(self._places, self._renewed) if self._renews else None
        if not self._checked:
            self._date_history(view.batch_time)
        assessment = self._gate.assess(self.holdout, summary, self.policy, view, renewable=renewable)
        self._gate.enter(assessment)
        self._note_check(name)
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
        columns: Any = None,
        default_label: Label | None = None,
    ) -> Audit:
        """Take in what is known of a batch's labels by now, and return their audit.

        Call it again as more is known. The time of a call is that of the latest batch that was checked, and
        the gate learns each class's delay from what changes between calls.

        Parameters
        ----------
        batch_id
            One that was never checked counts as history: at `batch_time`, or else in the order of these
            calls, before all that were checked.
        y_true, predictions
            The labels, of which None or NaN is pending, and the base's predictions.
        sampling_probability
            Each row's chance of being labelled, which is 0 for a row that was blocked.
        segment, columns
            A value for each row, as for the holdout.
        default_label
            The class that a row turns out to have if no label ever comes for it.
        """
        measurement, key = self.holdout.measurement, batch_key(batch_id)
        rows = outcomes_from_arrays(y_true, predictions, measurement, sampling_probability, segment, columns)
        if default_label is not None:
            default = encode_labels(as_column([default_label], what=""), self.classes, what="default_label")
            rows = replace(rows, default=int(default[0]))
        batch = self._checked.get(key)
        if batch and key not in self._of_earlier_bases:
            require_no_more_rows(rows.known, batch.record)
            as_served = self.as_served(rows.predictions, batch.version)
            event, audit = self._intake().take_in(rows, batch.record, place=batch.place, served=as_served)
        else:
            taught, count = self._taught.get(key), len(rows.labels)
            time = batch.record.batch_time if batch else _as_time(batch_time)
            record = stand_in(self.holdout, rows, self.policy, batch_id=str(batch_id), batch_time=time)
            is_fair = bool(
                batch and (count >= batch.record.rows or (taught and len(taught.rows.labels) == count))
            )
            place = batch.place if batch else self._place_in_history(key, time)
            event, audit = self._intake().take_in(rows, record, place=place, is_assessed=is_fair)
        if not (self._renewed and event.place <= self._renewed.until):
            self._gate.store.add_labelled([event], batches=self.policy.remembered)
        if self._renews:
            self._places[key] = event.place
            self._taught.pop(key, None)
            if event.rows or event.partial:
                options = {
                    "sampling_probability": sampling_probability,
                    "segment": segment,
                    "columns": rows.predictions.columns,
                    "batch_time": batch_time,
                    "default_label": default_label,
                }
                self._taught[key] = deepcopy(_Taught(rows, batch_id, y_true, options))
            kept = [each.key for each in self._gate.store.labelled() if each.rows or each.partial]
            self._taught = {key: self._taught[key] for key in kept if key in self._taught}
        return audit

    def adopt(self, assessment: Assessment, *, approved: bool = False) -> bool:
        """Promote the correction for `assessment`, and tell whether it now serves.

        Parameters
        ----------
        assessment
            One from this monitor's `check`. Later batches are tested against its batch.
        approved
            Whether a person has agreed. If not, one over the policy's `max_alert_rate` waits for them.
        """
        if assessment.candidate and assessment.candidate.renewal:
            raise ConfigurationError(
                "That assessment asks for a renewal. Train the model, and pass it to renew."
            )
        refused = [
            each
            for each in self._gate.standing.within(*REFUSED)
            if each.proposal.batch_id == assessment.batch_id and not each.is_return
        ]
        if assessment is self._adopted:
            return True
        if not refused:
            comparison = None if approved else assessment.decision.comparison
            return self.advance(assessment, alert_rates=comparison.alert_rates if comparison else None)
        self._gate.alias.point("previous", self._version)  # As when a person moves the alias back to it.
        self._gate.alias.point("serving", refused[-1].address)
        self._gate.notice(self._version)
        return self._seal(assessment)

    def advance(
        self,
        assessment: Assessment,
        *,
        alert_rates: tuple[float, float] | None,
        waits_for_labels: bool = False,
    ) -> bool:
        """Do with a winner what a DAG does, and tell whether it was promoted."""
        status, _ = self._gate.advance(
            self._enlist(assessment),
            reason("adopted"),
            over=self._version,
            policy=self.policy,
            alert_rates=alert_rates,
            waits_for_labels=waits_for_labels,
        )
        return status.state == State.PROMOTED and self._seal(assessment)

    def renew(
        self, assessment: Assessment, holdout: Any, batches: Mapping[Any, Any], *, approved: bool = False
    ) -> bool:
        """Judge the model that was trained afresh for `assessment`, and tell whether it is now the base.

        Parameters
        ----------
        assessment
            One whose `candidate.renewal` is set. `candidate.training` names the batches to train on.
        holdout
            The new model's predictions on the holdout.
        batches
            By id, its predictions on the rows that `learn` was given, for each batch after those.
        approved
            As for `adopt`.
        """
        candidate, batches = assessment.candidate, {batch_key(name): each for name, each in batches.items()}
        if candidate is None or candidate.renewal is None:
            raise ConfigurationError(f"That assessment asks for no renewal. {assessment.reason}")
        if missing := sorted(set(candidate.trial.batches) - set(batches)):
            raise ConfigurationError(
                f"The new model is judged on the batches {missing}. Give its predictions on them."
            )
        measurement, unseen = (
            self.holdout.measurement,
            {key: each for key, each in self._taught.items() if key in batches},
        )
        built = {
            key: parse_predictions(batches[key], measurement).take(each.rows.with_default().is_known)
            for key, each in unseen.items()
        }
        rows = evidence_for(
            candidate,
            self.holdout,
            {key: each.rows.with_default().known for key, each in unseen.items()},
            list(assessment.segments.values()),
        )
        predictions = concatenate(each for key, each in built.items() if key in candidate.trial.batches)
        check = check_promotion(candidate, predictions, self.as_served(rows.predictions), rows, self.policy)
        if not check.wins:
            self.hold(assessment, because="lost")
        if not check.wins or not self.advance(
            assessment, alert_rates=None if approved else check.alert_rates
        ):
            return False
        base = renewed_base(candidate, self.holdout, self._renewed, parent=assessment.batch_id)
        scored = parse_predictions(holdout, measurement).on_rows_of(self.holdout.predictions)
        measured = replace(
            measure_holdout(np.array(self.classes, object)[self.holdout.labels], scored, measurement),
            entity_buckets=self.holdout.entity_buckets,
        )
        self._of_earlier_bases, earlier = set(self._checked), self._gate.store.labelled()
        self._serve_base(as_renewed(measured, base), base)
        # How the labels arrived is the same under any model.
        self._open_intake = Intake(self.holdout, self.policy, earlier, self._now, is_inherited=True)
        for key, each in unseen.items():
            self.learn(each.batch_id, each.y_true, batches[key], **each.options)
        self._taught = {key: each for key, each in self._taught.items() if key in unseen}
        return True

    def hold(
        self,
        assessment: Assessment,
        *,
        because: Literal["waiting", "unconfirmed", "lost", "declined"] = "waiting",
    ) -> None:
        """Say that a correction for `assessment` was built but does not serve, and must not be built again.

        Parameters
        ----------
        assessment
            One from this monitor's `check`.
        because
            One that is "waiting" for a person, or that "lost" to the serving model, is forgotten when its mix
            has passed. One that a person "declined" is not. One that is "unconfirmed" waits for labels, and
            when they bear it out a later assessment asks for it again, on the basis "labels".
        """
        if because not in ("waiting", "unconfirmed", "lost", "declined"):
            raise ConfigurationError(
                f"because is {because!r}; choose 'waiting', 'unconfirmed', 'lost' or 'declined'."
            )
        if because == "lost":
            name, candidate = self._propose(assessment)
            self._gate.lose(name, reason("adopted"), confirms=candidate.confirms)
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

    def _transform(self, version: str) -> Transform:
        return (
            self._corrections[version].transform
            if version in self._corrections
            else identity(len(self.classes))
        )

    def _seal(self, assessment: Assessment) -> bool:
        self._sealed[assessment.batch_id] = self._adopted = assessment
        self._sealed = dict(list(self._sealed.items())[-_MAX_SEALED:])
        return True

    @property
    def _now(self) -> Place:
        return max((each.place for each in self._checked.values()), default=(BEFORE_ALL_TIMES, -1))

    def _intake(self) -> Intake:
        """All calls between two checks are one delivery of labels, and see the delays as they were before."""
        if self._open_intake is None:
            self._open_intake = Intake(self.holdout, self.policy, self._gate.store.labelled(), self._now)
        return self._open_intake

    def _note_check(self, name: str) -> None:
        self._open_intake = None
        self._of_earlier_bases.discard(batch_key(name))
        self._checked |= {batch_key(name): each for each in self._batches() if each.record.batch_id == name}
        if len(self._checked) > max(OPEN_BATCHES, self.policy.remembered + 1):
            del self._checked[min(self._checked, key=lambda key: self._checked[key].place)]

    def _date_history(self, first: datetime | None) -> None:
        """Labels that were given before any check all came at one time: just before the first."""
        events = self._gate.store.labelled()
        past = [
            each.place[0] for each in events if first and BEFORE_ALL_TIMES < each.place[0] < first.timestamp()
        ]
        now = max(past, default=first.timestamp() - 1 if first else -1.0)
        dated = []
        for event in events:
            if (old := event.arrivals) is not None:
                origin = old.origin if first and event.place[0] > BEFORE_ALL_TIMES else now
                news = (now,) if old.news else ()
                arrivals = replace(
                    old, origin=origin, times=np.array([now]), counts=old.counts[-1:], news=news
                )
                dated.append(replace(event, arrivals=arrivals))
        self._gate.store.add_labelled(dated, batches=self.policy.remembered)

    def _place_in_history(self, key: str, time: datetime | None) -> Place:
        self._unnamed_history += 1
        known = (each.place for each in self._gate.store.labelled() if each.key == key)
        return (time.timestamp(), 0) if time else next(known, (2 * BEFORE_ALL_TIMES, self._unnamed_history))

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
        name, candidate = self._propose(assessment)
        version = _BASE if candidate.is_base else candidate.confirms
        return self._gate.enlist(name, reason("adopted"), register=lambda: version).id

    def _propose(self, assessment: Assessment) -> tuple[str, Candidate]:
        if (candidate := assessment.candidate) is None:
            raise ConfigurationError(f"That assessment has no estimate to correct for. {assessment.reason}")
        if assessment.classes != self.classes:
            raise ConfigurationError(
                "That assessment is of other classes. Pass one from this monitor's check."
            )
        self._proposed += 1
        name, batches = str(self._proposed), self._checked.values()
        needed = {self._version, self._gate.alias.version("previous"), *(each.version for each in batches)}
        needed |= {each.address for each in self._gate.standing.candidates.values()}
        for version in set(self._corrections) - needed:
            del self._corrections[version]
        if candidate.transform and candidate.reference:
            self._corrections[name] = SavedCorrection(
                classes=self.classes,
                transform=candidate.transform,
                reference=deepcopy(candidate.reference),
                segment=self.holdout.measurement.segment,
            )
        self._gate.propose(
            name, candidate, self.classes, self._view(assessment.batch_id, assessment.batch_time)
        )
        return name, candidate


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
