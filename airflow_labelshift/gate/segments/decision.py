"""From the decision for the rest, and those for the segments apart, to the gate's one answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial

import numpy as np

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.decision import assess
from airflow_labelshift.gate.evidence import MAX_EVIDENCE
from airflow_labelshift.gate.findings import try_estimate
from airflow_labelshift.gate.lessons import lessons_for
from airflow_labelshift.gate.lifecycle import WAITING
from airflow_labelshift.gate.memory import Memory
from airflow_labelshift.gate.ruling import Ruling, told_once
from airflow_labelshift.gate.segments.answers import (
    followed_class,
    name_the_moved,
    segment_results,
    split_of,
    summed,
)
from airflow_labelshift.gate.segments.candidate import with_candidate
from airflow_labelshift.gate.segments.harm import is_base_better
from airflow_labelshift.gate.segments.survey import Survey, survey
from airflow_labelshift.gate.segments.views import for_a_segment, for_the_rest, is_neutral
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.segments.mixes import one_segment
from airflow_labelshift.stats.segments.profile import segment_holdout
from airflow_labelshift.stats.summary import BatchSummary

# What a person can act on in one segment. That its holdout rows are few is said in its answer alone.
_CALLS = ("other_shift", "rivalled", "decayed")
# The rest is blind to segments that the holdout lacks, so it must not be left with a minority unawares.
_MOST_UNKNOWN = 0.5


def assess_by_segment(
    holdout: Holdout,
    summary: BatchSummary,
    *,
    policy: Policy,
    memory: Memory,
    batch_id: str,
    batch_time: datetime | None,
) -> Assessment:
    judge = partial(assess, policy=policy, batch_id=batch_id, batch_time=batch_time)
    summary = summary.rounded(holdout.decimals)
    measured = holdout.rounded(summary.decimals)
    found = survey(measured, summary, policy, memory)
    if policy.is_paper or summary.moments.effective_rows < policy.min_rows:
        found = replace(found, rest=summary, apart=np.zeros_like(found.apart))
    blank = Assessment(
        batch_id=batch_id,
        batch_time=batch_time,
        verdict=Verdict.STABLE,
        action=Action.KEEP,
        grounds=because("no_rest"),
        classes=holdout.classes,
        moments=summary.moments,
        policy=policy,
        memory=memory,
    )
    batch = _Batch(measured, summary, found, blank, judge)
    answer = batch.decide(memory)
    # A new challenger takes the place of the one that waits, so it must do that one's work too.
    free = tuple(hold for hold in memory.holds if hold.candidate.state not in WAITING)
    if answer.action == Action.RETRAIN and not answer.confirms and len(free) < len(memory.holds):
        again = batch.decide(replace(memory, holds=free))
        answer = replace(again, memory=memory, lapsed=answer.lapsed, refuted=answer.refuted)
    return answer


@dataclass(frozen=True)
class _Batch:
    """`blank` is the answer for the rest where there is none."""

    holdout: Holdout
    summary: BatchSummary
    found: Survey
    blank: Assessment
    judge: Callable[..., Assessment]

    def decide(self, memory: Memory) -> Assessment:
        holdout, found, policy = self.holdout, self.found, self.blank.policy
        rest = self._rest(memory)
        examined = {at: each for at in found.most_urgent() if (each := self._examine(at, rest, memory))}
        results = segment_results(holdout, found, examined, memory.own_weights, policy)
        answer = replace(
            rest,
            memory=memory,
            moments=self.summary.moments,
            segments=results,
            split=split_of(holdout, found),
        )
        if not policy.is_paper:
            whole = self._as_a_whole(answer)
            answer = with_candidate(whole, holdout, found, rest, examined)
            if answer.action == Action.RETRAIN and self._is_mostly_unknown and not answer.returns_to_base:
                answer = replace(whole, action=Action.KEEP)
            if answer.action != Action.RETRAIN:
                answer = self._without_candidate(answer, examined)
        if moved := name_the_moved(results, holdout):
            answer = replace(answer, grounds=because("and_then", first=answer.grounds, second=moved))
        keys = found.segments.keys
        parts = tuple(
            replace(each.record, batch_id=keys[at], batch_time=None) for at, each in examined.items()
        )
        return replace(answer, rest_record=rest.record, segment_records=parts)

    def _rest(self, memory: Memory) -> Assessment:
        found = self.found
        apart = [key for key, is_apart in zip(found.segments.keys, found.apart, strict=True) if is_apart]
        is_whole = found.rest is self.summary
        if found.rest is None or (not is_whole and found.rest.rows < self.blank.policy.min_rows):
            return self.blank
        return self.judge(
            self.holdout, found.rest, memory=for_the_rest(memory, self.holdout, found.common, apart)
        )

    def _examine(self, at: int, rest: Assessment, memory: Memory) -> Assessment | None:
        """By the rules of a whole batch. The survey has tested it, within the budget of all segments."""
        found, holdout, mixes = self.found, self.holdout, self.found.mixes
        if not mixes.is_known[at] or mixes.effective_rows[at] < rest.policy.min_rows:
            return None
        if (own := segment_holdout(holdout, int(mixes.at[at]), mixes.source[at])) is None:
            return None
        can_differ = holdout.measurement.weights_by_segment
        labelled = lessons_for(self.blank, holdout).batches if can_differ else ()
        view = for_a_segment(
            memory,
            found.segments.keys[at],
            own,
            found.weights[at],
            source=holdout.source_prevalence,
            labelled=[replace(batch, is_assessed=True) for batch in labelled],
        )
        judged = self.judge(
            own, one_segment(self.summary, at), memory=view, evidence=MAX_EVIDENCE * found.moved[at]
        )
        if judged.verdict == Verdict.STABLE and judged.basis == "scores":
            return replace(judged, grounds=because("segment_quiet"))
        # A fault that shows in the rest may be behind this segment's move too.
        is_doubted = rest.misfit is not None and judged.basis == "scores" and not judged.returns_to_base
        if judged.action != Action.RETRAIN or (can_differ and not is_doubted):
            return judged
        if judged.returns_to_base and self._is_base_better:
            return judged
        obstacle = because("rest_misfits" if can_differ else "not_an_input")
        grounds = because(
            "blocked", finding=judged.grounds.figures.get("finding", judged.grounds), obstacle=obstacle
        )
        return replace(judged, action=Action.KEEP, grounds=grounds)

    @cached_property
    def _is_base_better(self) -> bool:
        policy = self.blank.policy
        results = segment_results(self.holdout, self.found, {}, {}, policy).values()
        return is_base_better(
            self.holdout, policy, self.found.common, [each for each in results if each.rows]
        )

    def _as_a_whole(self, answer: Assessment) -> Assessment:
        """The rest's figures, where they are not the batch's, give way to the sum of the segments'."""
        if self.found.rest is self.summary:
            return answer
        plain = try_estimate(self.holdout, self.summary, answer.policy)
        estimate = plain and summed(plain, self.holdout, self.found)
        answer = replace(answer, estimate=estimate, best_estimate=None, serving=None)
        if not (lessons := lessons_for(answer, self.holdout)).batches:
            return answer
        return replace(
            answer, best_estimate=lessons.best_estimate(answer, self.summary, follows_scores=False)
        )

    def _without_candidate(self, answer: Assessment, examined: dict[int, Assessment]) -> Assessment:
        """A call comes first, then what the rest shows, what a segment shows, and a move of the shares."""
        keys = self.found.segments.keys

        def about(at: int, action: Action) -> Assessment:
            judged = examined[at]
            grounds = because("in_segment", segment=keys[at], first=judged.grounds)
            return replace(answer, verdict=judged.verdict, action=action, basis=judged.basis, grounds=grounds)

        calls = [
            at
            for at, each in examined.items()
            if each.action == Action.INVESTIGATE and each.grounds.code in _CALLS
        ]
        if answer.action == Action.INVESTIGATE:
            return answer
        if calls:
            return about(calls[0], Action.INVESTIGATE)
        if why := self._unwatched(answer.memory):
            ruling = told_once(why, answer.memory)
            if ruling.action == Action.INVESTIGATE or self._is_mostly_unknown:
                return _ruled(answer, ruling)
        if answer.verdict != Verdict.STABLE or answer.basis == "labels":
            return answer
        if moved := [at for at in examined if self.found.moved[at]]:
            return about(moved[0], Action.KEEP)
        if (self.found.moved & self.found.apart).any():
            return _ruled(answer, Ruling(Verdict.INCONCLUSIVE, Action.KEEP, because("unexamined")))
        return (
            _ruled(answer, Ruling(Verdict.NEGLIGIBLE, Action.KEEP, why))
            if (why := self._shares(answer))
            else answer
        )

    @property
    def _unknown_share(self) -> float:
        mixes = self.found.mixes
        return float(mixes.rows @ ~mixes.is_known / max(mixes.rows.sum(), 1))

    @property
    def _is_mostly_unknown(self) -> bool:
        return self._unknown_share > _MOST_UNKNOWN

    def _unwatched(self, memory: Memory) -> Reason | None:
        """Segments that the holdout lacks, if they are most of the batch or have weights of their own."""
        if self._is_mostly_unknown:
            return because("unknown_segments", share=self._unknown_share)
        mixes = self.found.mixes
        for at in np.flatnonzero(~mixes.is_known & (mixes.rows > 0)):
            if not is_neutral(memory.own_weights.get(key := self.found.segments.keys[at], (1,))):
                return because("unwatched_segment", segment=key)
        return None

    def _shares(self, answer: Assessment) -> Reason | None:
        level, source = answer.policy.alpha / answer.policy.horizon, self.holdout.source_prevalence
        if self.found.shares_pvalue >= level or self.found.apart.any() or answer.split is None:
            return None
        noise = np.sqrt(source * (1 - source) * (1 / self.holdout.rows + 1 / self.summary.rows))
        if (np.abs(answer.split.from_shares) < noise).all():
            return None
        now = source + answer.split.from_shares
        at = followed_class(self.holdout, np.maximum(now, 0), source)
        return because(
            "shares_moved", label=self.holdout.classes[at], before=float(source[at]), now=float(now[at])
        )


def _ruled(answer: Assessment, ruling: Ruling) -> Assessment:
    return replace(
        answer,
        verdict=ruling.verdict,
        action=ruling.action,
        grounds=ruling.grounds,
        finding=ruling.grounds.code,
    )
