"""The proposer for a batch with segments: one candidate from all the corrections that its parts ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from msgspec import structs

from airflow_labelshift.correction.transforms import with_segments
from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import WAITING, Case, Hold, SegmentReference
from airflow_labelshift.decision.choice import Decision, Result, action_for, decide
from airflow_labelshift.decision.columns import changed_columns
from airflow_labelshift.decision.diagnosis import Diagnosis, try_estimate, with_limits
from airflow_labelshift.decision.groups import case_of_segment, case_of_the_rest
from airflow_labelshift.decision.guards import changed_column, unseen_source
from airflow_labelshift.decision.judge import Margin, Trial, forecast
from airflow_labelshift.decision.paper import decide_together
from airflow_labelshift.decision.promotion import evidence_for
from airflow_labelshift.decision.proposers import Candidate, at_todays_mix, candidate_of
from airflow_labelshift.decision.survey import Survey, survey
from airflow_labelshift.decision.wording import explain, followed_class
from airflow_labelshift.policy import Action, Verdict
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.estimate import ShiftEstimate
from airflow_labelshift.stats.gain import ONE_SIDED_95
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.segments.mixes import SegmentResult, Split

# What a person can act on in one segment. That its holdout rows are few is said in its own answer alone.
_CALLS = (causes.OtherShift, causes.LabelsCouldTell, causes.Decayed)
# The rest is blind to segments that the holdout lacks, so it must not be left with a minority unawares.
_MOST_UNKNOWN = 0.5


@dataclass(frozen=True, eq=False)
class Segmented:
    """A batch's results: for the `rest`, and by key for the segments that were judged `apart`."""

    case: Case
    found: Survey
    rest: Result
    apart: dict[str, Result]

    @classmethod
    def of(cls, case: Case, found: Survey) -> "Segmented":
        rest_case = case_of_the_rest(case, found)
        rest = decide_together(rest_case) if rest_case else _no_rest(case)
        fits = rest.diagnosis.lack_of_fit is None
        cases = {
            found.segments.keys[at]: case_of_segment(case, found, at, does_rest_fit=fits)
            for at in found.most_urgent()
        }
        return cls(case, found, rest, {key: decide(each) for key, each in cases.items() if each})

    @property
    def is_whole(self) -> bool:
        """Whether the rest is the batch itself."""
        return self.found.rest is self.case.summary

    @property
    def parts(self) -> list[Result]:
        return [self.rest, *self.apart.values()]

    @cached_property
    def results(self) -> dict[Label, SegmentResult]:
        """The batch's segments, and then those of the holdout that it lacks."""
        found, policy, serving = self.found, self.case.policy, self.case.serving
        mixes, profile, k = found.mixes, found.mixes.profile, len(self.case.holdout.classes)
        known_rows = np.bincount(profile.segments.codes, minlength=len(profile.shares))
        low, high = mixes.limits(policy.confidence_level)
        results: dict[Label, SegmentResult] = {}
        for at in np.flatnonzero(mixes.rows).tolist():
            code = "segment_moved" if found.moved[at] else "segment_quiet"
            code = "segment_tiny" if mixes.effective_rows[at] < policy.min_rows else code
            grounds = because(code if mixes.is_known[at] else "segment_new", least=policy.min_rows)
            mix = mixes.prevalence[at], low[at], high[at]
            if own := self.apart.get(found.segments.keys[at]):
                grounds = grounds if isinstance(own.decision.cause, causes.Stable) else explain(own.decision)
                if own.diagnosis.labels.batches and (best := own.best_estimate):
                    mix = best.prevalence, best.prevalence_low, best.prevalence_high
            results[found.segments.names[at]] = SegmentResult(
                name=found.segments.names[at],
                rows=int(mixes.rows[at]),
                holdout_rows=int(known_rows[mixes.at[at]]),
                prevalence=mix[0],
                prevalence_low=mix[1],
                prevalence_high=mix[2],
                moved=bool(found.moved[at]),
                pvalue=float(found.pvalues[at]),
                source_prevalence=mixes.source[at],
                serving_prevalence=found.serving[at],
                is_apart=bool(found.apart[at]),
                grounds=grounds,
            )
        for at in np.setdiff1d(np.flatnonzero(known_rows), mixes.at[mixes.rows > 0]).tolist():
            source, name, key = profile.source[at], profile.segments.names[at], profile.segments.keys[at]
            (tuned,) = reweight_scores(source[None], np.array(serving.of_segment(key).weights))
            results[name] = SegmentResult(
                name=name,
                rows=0,
                holdout_rows=int(known_rows[at]),
                prevalence=tuned,
                prevalence_low=np.zeros(k),
                prevalence_high=np.ones(k),
                moved=False,
                pvalue=1.0,
                source_prevalence=source,
                serving_prevalence=tuned,
                is_apart=key in serving.by_segment,
                grounds=because("segment_gone"),
            )
        return results

    @cached_property
    def split(self) -> Split:
        mixes = self.found.mixes
        before = np.where(mixes.is_known[:, None], mixes.source, mixes.prevalence)
        at_new_shares = mixes.rows @ before / mixes.rows.sum()
        return Split(at_new_shares - self.case.holdout.source_prevalence, mixes.overall() - at_new_shares)

    @cached_property
    def estimate(self) -> ShiftEstimate | None:
        """The batch's mix. A class's scores differ between segments, so once those part it is their sum."""
        if self.is_whole:
            return self.rest.diagnosis.estimate
        case, mixes = self.case, self.found.mixes
        holdout = case.holdout.rounded(case.summary.decimals)
        if (plain := try_estimate(holdout, case.summary, case.policy)) is None:
            return None
        mix, (low, high) = mixes.overall(), mixes.limits(plain.confidence_level)
        of_segments = np.sqrt((mixes.rows / mixes.rows.sum()) ** 2 @ ((high - low) / 2) ** 2)
        margin = np.maximum(of_segments, (plain.prevalence_high - plain.prevalence_low) / 2)
        return with_limits(plain, holdout, mix, mix - margin, mix + margin)

    @property
    def unknown_share(self) -> float:
        mixes = self.found.mixes
        return float(mixes.rows @ ~mixes.is_known / max(mixes.rows.sum(), 1))

    def own_holds(self, seen: Sequence[Hold]) -> list[Hold]:
        """Return the batch's holds, given those that its parts saw."""
        return [hold for hold in self.case.history.holds if hold.id in {each.id for each in seen}]


def decide_by_segment(case: Case) -> tuple[Result, Segmented]:
    """Decide for each part of the batch, and from those decisions for the whole."""
    case = replace(case, summary=case.summary.rounded(case.holdout.decimals))
    found = survey(case)
    if case.policy.is_paper or case.summary.moments.effective_rows < case.policy.min_rows:
        found = replace(found, rest=case.summary, apart=np.zeros_like(found.apart))
    batch = Segmented.of(case, found)
    lapsed = batch.own_holds([hold for each in batch.parts for hold in each.lapsed])
    refuted = batch.own_holds([hold for each in batch.parts for hold in each.refuted])
    ended = {hold.address for hold in (*lapsed, *refuted)}
    due = _due(batch, ended)
    # A new challenger takes the place of the one that waits, so it must do that one's work too.
    free = tuple(hold for hold in case.history.holds if hold.state not in WAITING)
    if due and len(free) < len(case.history.holds) and not any(each.confirms for _, each in due.values()):
        batch = Segmented.of(replace(case, history=replace(case.history, holds=free)), found)
        due = _due(batch, ended)
    decision = batch.rest.decision if case.policy.is_paper else _for_the_whole(batch, due)
    return Result(decision, batch.rest.by_scores, lapsed, refuted), batch


Due = dict[str | None, tuple[Decision, Candidate]]
"""The decisions that ask for a candidate, by the segment's key, or by None for the rest."""


def _no_rest(case: Case) -> Result:
    diagnosis = Diagnosis(case=case, finding=causes.NoRest(), holdout=case.holdout, summary=case.summary)
    decision = Decision(
        verdict=Verdict.STABLE, action=Action.KEEP, cause=causes.NoRest(), diagnosis=diagnosis
    )
    return Result(decision, decision)


def _due(batch: Segmented, ended: set[str]) -> Due:
    """A candidate is judged in one way, so a confirmation goes first, and then what rests on labels."""
    asking = [(None, batch.rest), *batch.apart.items()]
    due: Due = {
        key: (each.decision, candidate)
        for key, each in asking
        if each.decision.action == Action.RETRAIN and (candidate := each.decision.candidate)
        if candidate.confirms not in ended
    }
    if not batch.case.holdout.measurement.weights_by_segment:
        # All share one set of weights, so a segment can ask only for the base, and that goes first.
        return dict(list(due.items())[None in due :][:1]) or due
    confirming = {key: each for key, each in due.items() if each[1].confirms}
    return confirming or {key: each for key, each in due.items() if each[1].basis == "labels"} or due


def _for_the_whole(batch: Segmented, due: Due) -> Decision:
    if not due:
        return _without_candidate(batch)
    key, (first, asked) = next(iter(due.items()))
    can_differ = batch.case.holdout.measurement.weights_by_segment
    harms = _harms(batch, asked) if key is None and not asked.is_base else {}
    candidate = _combined(batch, due, spared=list(harms) if can_differ else [])
    if batch.unknown_share > _MOST_UNKNOWN and not candidate.is_base:
        return _without_candidate(batch)
    case, transform = batch.case, candidate.transform
    assert transform is not None
    rows = evidence_for(candidate, case.holdout, case.history.labelled, list(batch.results.values()))
    objection = unseen_source(case, transform, rows)
    if not objection and any(isinstance(each.cause, causes.MixMoved) for each, _ in due.values()):
        mix = batch.estimate.prevalence if batch.estimate else None
        objection = changed_column(case, changed_columns(case.holdout, case.summary, mix))
    if objection:
        return _because_of(objection, batch)
    comparison = forecast(transform, case.serving, rows, case.policy)
    harms = comparison.harms if can_differ else harms or comparison.harms
    obstacle = (
        causes.WouldHarm(*next(iter(harms.items())))
        if harms
        else None
        if comparison.wins
        else causes.NoGainOverall()
    )
    return Decision(
        verdict=first.verdict,
        action=Action.KEEP if obstacle else Action.RETRAIN,
        cause=first.cause,
        diagnosis=first.diagnosis,
        basis=first.basis,
        obstacle=obstacle,
        candidate=candidate,
        comparison=comparison,
        gain=first.gain,
        segment=key,
    )


def _harms(batch: Segmented, asked: Candidate) -> dict[str, float]:
    """Return the segments that the rest's new correction would harm, also those that the holdout lacks."""
    case, can_differ = batch.case, batch.case.holdout.measurement.weights_by_segment
    assert asked.transform is not None
    following = [each for each in batch.results.values() if each.rows and not (can_differ and each.is_apart)]
    rows = replace(evidence_for(asked, case.holdout, case.history.labelled), protected=following)
    return forecast(asked.transform, case.serving.common, rows, case.policy).harms


def _combined(batch: Segmented, due: Due, *, spared: Sequence[str]) -> Candidate:
    """Return one candidate for all that is due. A segment's own correction outlasts a change of the rest."""
    case, found, serving = batch.case, batch.found, batch.case.history.serving
    (_, first), can_differ = next(iter(due.values())), case.holdout.measurement.weights_by_segment
    whole = due[None][1] if None in due else None if can_differ else first
    common = whole.transform if whole and whole.transform else case.serving.common
    changed, references = {}, dict(serving.reference.segments if serving else {})
    for at, key in enumerate(found.segments.keys if can_differ else ()):
        source = tuple(found.mixes.source[at].tolist())
        if key in due and (own := due[key][1]).transform:
            changed[key], references[key] = own.transform, SegmentReference(source, own.reference)
        elif whole and key not in references and (found.apart[at] or key in spared):
            changed[key] = case.serving.common.normalised(np.array(source))
            references[key] = SegmentReference(source, None)
    for hold in case.history.holds:
        if (
            hold.address == first.confirms and hold.state in WAITING
        ):  # It serves as it was built, in every part.
            common, changed = hold.transform.common, dict(hold.transform.by_segment)
    by_segment = {**case.serving.by_segment, **changed}
    by_segment = {
        key: each for key, each in by_segment.items() if not (common.is_identity and each.is_identity)
    }
    transform, apart = with_segments(common, by_segment), list(by_segment) if can_differ else []
    trial = case.sized(_trial(batch, first, whole, apart=apart, is_plain=not changed))
    if transform.is_identity or first.confirms:
        return Candidate(
            basis=first.basis,
            trial=trial,
            transform=transform,
            changed_segments=tuple(changed),
            confirms=first.confirms,
        )
    reference = (
        whole.reference if whole else serving.reference if serving and not common.is_identity else None
    )
    reference = reference or candidate_of(batch.rest.diagnosis, transform, trial, "scores").reference
    assert reference is not None
    return Candidate(
        basis=first.basis,
        trial=trial,
        transform=transform,
        reference=structs.replace(reference, segments={key: references[key] for key in by_segment}),
        changed_segments=tuple(changed),
    )


def _trial(
    batch: Segmented, first: Candidate, whole: Candidate | None, *, apart: list[str], is_plain: bool
) -> Trial:
    """Each part's gain has been held against its own loss, so the whole need only gain."""
    if whole and is_plain and not batch.found.apart.any():
        return whole.trial
    most = 0.0 if first.trial.batches and not first.confirms else ONE_SIDED_95
    margin = Margin(standard_errors=min(first.trial.margin.standard_errors, most))
    if first.trial.batches:
        return Trial(margin=margin, batches=first.trial.batches)
    keys = {*apart, *(str(each.name) for each in batch.results.values() if each.is_apart)}
    return structs.replace(at_todays_mix(batch.rest.diagnosis, margin), apart=tuple(sorted(keys)))


def _without_candidate(batch: Segmented) -> Decision:
    """A call comes first, then what the rest shows, what a segment shows, and a move of the shares."""
    rest, found = batch.rest.decision, batch.found
    if rest.action == Action.INVESTIGATE:
        return rest
    for key, each in batch.apart.items():
        if each.decision.action == Action.INVESTIGATE and isinstance(each.decision.cause, _CALLS):
            return replace(each.decision, segment=key, candidate=rest.candidate)
    if batch.unknown_share > _MOST_UNKNOWN:
        return _because_of(causes.UnknownSegments(batch.unknown_share), batch)
    if (unwatched := _unwatched(batch)) and action_for(unwatched, batch.case.history) == Action.INVESTIGATE:
        return _because_of(unwatched, batch)
    if rest.verdict != Verdict.STABLE or rest.basis == "labels":
        return replace(rest, action=Action.KEEP)
    for key, each in batch.apart.items():
        if each.diagnosis.case.has_moved:
            return replace(each.decision, action=Action.KEEP, segment=key, candidate=rest.candidate)
    cause = causes.Unexamined() if (found.moved & found.apart).any() else _shares_moved(batch)
    return _because_of(cause, batch) if cause else rest


def _because_of(cause: causes.Cause, batch: Segmented) -> Decision:
    rest, action = batch.rest.decision, action_for(cause, batch.case.history)
    return Decision(
        verdict=cause.verdict, action=action, cause=cause, diagnosis=rest.diagnosis, candidate=rest.candidate
    )


def _unwatched(batch: Segmented) -> causes.Cause | None:
    """Return a segment that has a correction of its own, and no rows in the holdout by which to judge it."""
    mixes, own = batch.found.mixes, batch.case.serving.by_segment
    unknown = (batch.found.segments.keys[at] for at in np.flatnonzero(~mixes.is_known & (mixes.rows > 0)))
    return next(
        (causes.UnwatchedSegment(key) for key in unknown if key in own and not own[key].is_identity), None
    )


def _shares_moved(batch: Segmented) -> causes.Cause | None:
    case, source = batch.case, batch.case.holdout.source_prevalence
    if batch.found.shares_pvalue >= case.policy.alpha / case.policy.horizon or batch.found.apart.any():
        return None
    noise = np.sqrt(source * (1 - source) * (1 / case.holdout.rows + 1 / case.summary.rows))
    if (np.abs(batch.split.from_shares) < noise).all():
        return None
    now = source + batch.split.from_shares
    at = followed_class(case.holdout, np.maximum(now, 0), source)
    return causes.SharesMoved(case.holdout.classes[at], float(source[at]), float(now[at]))
