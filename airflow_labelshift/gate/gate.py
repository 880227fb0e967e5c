"""A gate: it assesses batches with its memory, and records everything that happens to its alias.

`Monitor`, the operators and the backtest all act through this. Every method is safe to repeat, and its
writes are ordered so that the next call makes sense of whatever a killed one left.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from airflow_labelshift.correction.transforms import with_segments
from airflow_labelshift.decision.case import REFUSED, WAITING, BatchRecord, Case, Numbers, State
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import Renewable
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.assessment import Assessment, assess
from airflow_labelshift.gate.events import (
    OUTSIDER,
    Acknowledged,
    AliasMoved,
    Assessed,
    CandidateMoved,
    Event,
    Proposed,
    Reset,
    SourceFixed,
)
from airflow_labelshift.gate.lifecycle import MOVES, Standing, Status, standing_of
from airflow_labelshift.gate.memory import Memory, SavedCorrection, Viewpoint, remember
from airflow_labelshift.gate.source_mix import Lead, under_leads
from airflow_labelshift.gate.store import Alias, Store
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import BatchSummary

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Gate:
    """`base` is the base's version. `correction_of` gives None for it, and for a version that is gone."""

    gate_id: str
    base: str
    alias: Alias
    store: Store
    correction_of: Callable[[str], SavedCorrection | None]

    @property
    def standing(self) -> Standing:
        return standing_of(self.store.read(), self.alias.name)

    @property
    def other_owner(self) -> str | None:
        owner = self.alias.owner()
        return None if owner == self.gate_id else owner

    def notice(self, version: str, *, came_from: str | None = None) -> None:
        """Record what others did to the alias, now at `version`. `came_from` is one of another base."""
        # The events are read first, so that another run's promotion is never taken for a person's move.
        standing = self.standing
        if self.other_owner or self.alias.version("serving") != version:
            return
        self._record_move(standing, version, came_from)
        challenger = self.alias.version("challenger")
        for waiting in standing.within(*WAITING):
            if waiting.address not in (challenger, version):
                self.move(waiting.id, State.WITHDRAWN, because("not_challenger"), by=OUTSIDER)
        states = {known.state for known in standing.candidates.values() if known.address == challenger}
        if challenger == version or (states and not states & {*WAITING} and not standing.within(State.WON)):
            self.alias.point("challenger", None)

    def with_source(
        self, holdout: Holdout, *, earlier: Callable[[], Iterable[Lead]] = tuple, fix: bool = True
    ) -> Holdout:
        """The holdout under the base's own source mix. With `fix`, that is the mix from now on.

        `earlier` gives leads from before any event of this alias.
        """
        fixed = [event for event in self.store.read() if isinstance(event, SourceFixed)]
        fixed = [event for event in fixed if order_by_name(event.classes, holdout.classes)]
        own = [event for event in fixed if event.alias == self.alias.name]
        known = _last([event for event in own if event.gate_id == self.gate_id] or own)
        if holdout.stated_prevalence is None:
            others = (Lead(event.classes, event.prevalence) for event in reversed(fixed))
            leads = [Lead(known.classes, known.prevalence, is_sure=True)] if known else [*earlier(), *others]
            holdout = under_leads(holdout, leads)
        order = order_by_name(known.classes, holdout.classes) if known else None
        is_known = known and np.allclose(
            np.array(known.prevalence)[order], holdout.source_prevalence, rtol=1e-9, atol=0
        )
        if known and is_known and (known.offset or holdout.predictions.scores is None):
            return replace(holdout, first_offset=np.array(known.offset)[order] if known.offset else None)
        if fix:
            prevalence, offset = _numbers(holdout.source_prevalence), _numbers(holdout.offset)
            self.append(self._new(SourceFixed, classes=holdout.classes, prevalence=prevalence, offset=offset))
        return holdout

    def recall(self, holdout: Holdout, view: Viewpoint) -> Memory:
        return remember(
            self.store.read(view),
            view,
            gate_id=self.gate_id,
            alias=self.alias.name,
            holdout=holdout,
            base=self.base,
            labelled=self.store.labelled(),
            correction_of=lambda version: (saved := self.correction_of(version)) and saved.under(holdout),
            owner=self.other_owner,
        )

    def assess(
        self,
        holdout: Holdout,
        summary: BatchSummary,
        policy: Policy,
        view: Viewpoint,
        *,
        renewable: Renewable | None = None,
    ) -> Assessment:
        """Decide on a batch. With `renewable`, the model may be trained afresh. Only `enter` keeps it."""
        if missing := [name for name in policy.cost_columns if name not in holdout.predictions.columns]:
            raise ConfigurationError(
                f"The policy's costs name the column {missing[0]!r}, but the holdout was measured without "
                "it. Give ConfusionMatrixOperator the same policy, and clear that task."
            )
        memory = self.recall(holdout, view)
        case = Case(
            holdout=holdout,
            summary=summary,
            policy=policy,
            history=memory.history,
            batch_id=view.batch_id,
            batch_time=view.batch_time,
        )
        attempts = (
            [each.proposal.renewal for each in self.standing.renewals if each.proposal.renewal]
            if renewable
            else []
        )
        return assess(case, memory, renewable, attempts)

    def enter(self, assessment: Assessment) -> None:
        """Count the batch, and let go of the candidates that it shows to be out of date or harmful."""
        memory = assessment.memory
        for hold in assessment.lapsed:
            self.move(hold.id, State.WITHDRAWN, because("lapsed"))
        for hold in assessment.refuted if not memory.owner else ():
            self.move(hold.id, State.WITHDRAWN, because("refuted"))
        for lost in self.standing.within(State.LOST):
            if lost.is_attempt(self.gate_id, assessment.batch_id):
                self.move(lost.id, State.WITHDRAWN, because("reassessed"))
        seen = {"version": memory.version, "last_move": memory.last_move, "place": memory.place}
        self.append(self._new(Assessed, record=assessment.record, classes=assessment.classes, **seen))

    def propose(self, name: str, candidate: Candidate, classes: Sequence[Label], view: Viewpoint) -> None:
        """Record that a candidate was built for the batch in `view`, in place of any other of that name."""
        transform = None if candidate.is_base else candidate.transform
        changed = {key: transform.of_segment(key) for key in candidate.changed_segments} if transform else {}
        event = self._new(
            Proposed,
            candidate=name,
            batch_id=view.batch_id,
            batch_time=view.batch_time,
            over=view.version,
            classes=tuple(classes),
            transform=transform and with_segments(transform.common, changed),
            basis=candidate.basis,
            renewal=candidate.renewal,
        )
        self.append(event)

    def lose(self, candidate: str, why: Reason, *, confirms: str | None) -> Status:
        """Record a lost promotion check. The version that it `confirms`, if any, loses with it."""
        lost = self.move(candidate, State.LOST, why)
        for waiting in self.standing.within(State.UNCONFIRMED):
            if waiting.address == confirms:
                self.move(waiting.id, State.WITHDRAWN, why)
        return lost

    def move(
        self, candidate: str, state: State, why: Reason, *, by: str | None = None, version: str | None = None
    ) -> Status:
        """Make the move if the lifecycle allows it, and return the candidate as it then stands."""
        known = self.standing.candidates[candidate]
        if state in MOVES[known.state]:
            event = self._moved(known, state, why, by, version)
            self.append(event)
            known = replace(known, last=event, version=version or known.version)
        has_stopped_waiting = known.state in (State.DECLINED, State.WITHDRAWN, State.PROMOTED)
        is_challenger = has_stopped_waiting and self.alias.version("challenger") == known.address
        if is_challenger and all(other.address != known.address for other in self.standing.within(*WAITING)):
            self.alias.point("challenger", None)
        return known

    def enlist(self, candidate: str, why: Reason, *, register: Callable[[], str | None]) -> Status:
        """Make a winner the challenger. `register` returns its version, and the same one if called again."""
        known = self.move(candidate, State.WON, why)
        if known.state == State.WON:
            self.alias.claim(self.gate_id)
            version = register()
            self.alias.point("challenger", version or candidate)
            known = self.move(candidate, State.CHALLENGER, why, version=version)
        for older in self.standing.within(*WAITING):
            if older.id != candidate and known.state in WAITING:
                self.move(
                    older.id,
                    State.WITHDRAWN,
                    because("taken_up" if older.address == known.address else "newer"),
                )
        return known

    def obstacle(
        self, candidate: str, holdout: Holdout, view: Viewpoint, *, challenger_before: str | None
    ) -> Reason | None:
        """What has happened since a batch was assessed that makes its winner out of date."""
        if moved := self._moved_on(view.version):
            return moved
        memory = self.recall(holdout, view)
        if memory.owner:
            return because("other_owner", owner=memory.owner)
        for other in self.standing.within(*WAITING):
            if other.id != candidate and other.address != challenger_before:
                return because("other_challenger", version=other.address)
        # A later batch that shows the same shift is no reason to stop, or a slow refit would never land.
        if memory.later and not _still_helps(
            self.standing.candidates[candidate], memory.later[-1], holdout, memory
        ):
            return because("overtaken", later=memory.later[-1].batch_id)
        return None

    def advance(
        self,
        candidate: str,
        why: Reason,
        *,
        over: str,
        policy: Policy,
        alert_rates: tuple[float, float] | None,
        waits_for_labels: bool = False,
    ) -> tuple[Status, Reason | None]:
        """Promote a challenger unless it must wait. Return where it stands, and why if it waits for a person.

        `alert_rates` are the serving model's and its own. One that lowers the rate is never over the cap.
        """
        known, cap = self.standing.candidates[candidate], policy.max_alert_rate
        # A renewal was judged on labels that it never saw, and so was a version that is put up a second time.
        others = (each for each in self.standing.candidates.values() if each.id != candidate)
        is_confirmed = known.proposal.basis == "labels" and any(
            each.address == known.address for each in others
        )
        if waits_for_labels and known.proposal.transform and not is_confirmed:
            return self.move(candidate, State.UNCONFIRMED, because("needs_labels")), None
        if known.state == State.CHALLENGER:
            if cap is not None and alert_rates and alert_rates[1] > max(alert_rates[0], cap):
                return known, because("over_cap", most=cap)
            # Trained on recent labels, a renewal would bring back what a person has refused.
            if known.proposal.renewal and (refused := _last(self.standing.within(*REFUSED))):
                was_undone = refused.proposal.renewal and refused.state == State.ROLLED_BACK
                return known, because("renewal_rolled_back" if was_undone else "after_refusal")
        return self.promote(candidate, why, over=over), None

    def promote(self, candidate: str, why: Reason, *, over: str, by: str | None = None) -> Status:
        """Move the alias from `over` to the challenger."""
        known = self.standing.candidates[candidate]
        if known.state in WAITING and self.alias.version("serving") != known.address:
            is_challenger = self.alias.version("challenger") == known.address
            if obstacle := self._moved_on(over) or (None if is_challenger else because("not_challenger")):
                return self.move(candidate, State.WITHDRAWN, obstacle)
            # Said first, so that a move whose task then dies is still known to be this one.
            self.move(candidate, State.PROMOTING, why, by=by)
            self.alias.point("previous", over)
            # MLflow has no compare-and-set, so look again as late as possible.
            if obstacle := self._moved_on(over):
                return self.move(candidate, State.WITHDRAWN, obstacle)
            self.alias.point("serving", known.address)
        if known.state in (*WAITING, State.PROMOTED):
            self.notice(known.address)
        return self.standing.candidates[candidate]

    def roll_back(self, version: str, why: Reason, *, over: str, by: str) -> None:
        """Move the alias from `over` back to `version`, for a person."""
        standing = self.standing
        self.alias.point("serving", version)
        last = standing.move
        self._record_move(standing, version, None if last and last.new == over else over, cause=(by, why))
        self.notice(version)

    def acknowledge(self, needs: Sequence[str], why: Reason, *, by: str) -> None:
        self.append(self._new(Acknowledged, needs=tuple(needs), by=by, why=why))

    def reset(self, why: Reason, *, by: str) -> None:
        """The source mix, the labels and what serves stay as they are."""
        for waiting in self.standing.within(*WAITING):
            self.move(waiting.id, State.WITHDRAWN, why, by=by)
        if self.alias.version("challenger") is not None:
            self.alias.point("challenger", None)
        self.append(self._new(Reset, by=by, why=why))

    def _record_move(
        self, standing: Standing, new: str, came_from: str | None, *, cause: tuple[str, Reason] | None = None
    ) -> None:
        """`cause` is who rolled back, and why. Without it, both are worked out."""
        last = standing.move
        if not cause and last and last.new == new and came_from in (None, last.old):
            return
        old = came_from or (last.new if last else None)
        known = [each for each in standing.candidates.values() if each.address == new and each.last]
        waiting = [each for each in known if each.state in WAITING]
        # The base has been many a candidate, and only one that waits can be meant.
        arriving = _last(waiting or [each for each in known if not each.is_return])
        leaving = [each for each in standing.within(State.PROMOTED) if each.address != new]
        # To leave a renewal for its parent is to change the base, and a rollback all the same.
        undone = (each for each in leaving if not came_from or each.proposal.renewal)
        undoes = bool(cause) or (not waiting and any(self._undoes(each, new, standing) for each in undone))
        if cause:
            by, why = cause
        elif arriving and arriving.last and arriving.state == State.PROMOTING:
            by, why = arriving.last.by, arriving.last.why
        else:
            causes = {
                "accepted": waiting,
                "new_base": came_from and not undoes,
                "first_seen": old is None,
                "rolled_back": undoes,
            }
            by, why = OUTSIDER, because(next((code for code, holds in causes.items() if holds), "by_hand"))
        self.append(
            self._new(AliasMoved, old=old, new=new, by=by, why=why),
            *(
                self._moved(each, State.ROLLED_BACK if undoes else State.REPLACED, why, by)
                for each in leaving
            ),
            *(
                [self._moved(arriving, State.PROMOTED, why, by)]
                if arriving and arriving.state != State.PROMOTED
                else []
            ),
        )

    def _undoes(self, promoted: Status, new: str, standing: Standing) -> bool:
        """Whether the alias went back: to the base, or to what served before the promotion."""
        before = list(standing.candidates.values())[: list(standing.candidates).index(promoted.id)]
        is_older = new.isdigit() and promoted.address.isdigit() and int(new) < int(promoted.address)
        return is_older or new in (self.base, promoted.proposal.over, *(each.address for each in before))

    def _moved_on(self, version: str) -> Reason | None:
        now = self.alias.version("serving")
        return None if now == version else because("alias_moved", old=version, new=now or "none")

    def _moved(
        self, known: Status, state: State, why: Reason, by: str | None, version: str | None = None
    ) -> Any:
        by = by or f"the gate {self.gate_id}"
        return self._new(CandidateMoved, candidate=known.id, state=state, by=by, why=why, version=version)

    def _new(self, kind: Callable[..., Event], **fields: Any) -> Event:
        return kind(alias=self.alias.name, gate_id=self.gate_id, at=datetime.now(UTC), **fields)

    def append(self, *events: Event) -> None:
        last = max((event.sequence for event in self.store.read()), default=0)
        self.store.append([structs.replace(event, sequence=at) for at, event in enumerate(events, last + 1)])


def _still_helps(candidate: Status, later: BatchRecord, holdout: Holdout, memory: Memory) -> bool:
    """Whether a later batch's mix is nearer to the candidate's than to the serving model's."""
    if candidate.proposal.basis == "labels":  # Only a later candidate can know better.
        return candidate.proposal.renewal is not None or later.action != Action.RETRAIN
    if later.verdict != Verdict.LABEL_SHIFT or later.prevalence is None:
        return False
    if (transform := candidate.proposal.transform) and transform.by_segment:
        return {each.batch_id for each in later.segments if each.verdict == Verdict.LABEL_SHIFT} >= {
            key for key, each in transform.by_segment.items() if not each.is_identity
        }
    serving = memory.history.serving
    before, after = (
        holdout.mix_of(np.array(each.weights)) if each else holdout.source_prevalence
        for each in (serving and serving.transform, transform)
    )
    return bool(np.array(later.prevalence) @ np.log(after / before) > 0)


def _last(items: Sequence[T]) -> T | None:
    return items[-1] if items else None


def _numbers(values: Floats | None) -> Numbers | None:
    return None if values is None else tuple(values.tolist())
