"""One candidate from all the corrections that are due: common weights, and some segments' own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.events import Numbers
from airflow_labelshift.gate.memory import Anchor, Hold, SegmentAnchor
from airflow_labelshift.gate.segments.harm import harmed_segments
from airflow_labelshift.gate.segments.survey import Survey
from airflow_labelshift.gate.segments.views import is_neutral
from airflow_labelshift.policy import Action
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.holdout import Holdout


def with_candidate(
    answer: Assessment, holdout: Holdout, found: Survey, rest: Assessment, examined: Mapping[int, Assessment]
) -> Assessment:
    """`answer` is the rest's so far. A candidate is judged in one way, so what rests on labels goes first."""
    judged = [rest, *examined.values()]
    answer = replace(
        answer,
        lapsed=_holds(answer, [hold for each in judged for hold in each.lapsed]),
        refuted=_holds(answer, [hold for each in judged for hold in each.refuted]),
    )
    ended = {hold.candidate.id for hold in (*answer.lapsed, *answer.refuted)}
    due = [
        each
        for each in judged
        if each.action == Action.RETRAIN and not (each.confirms and each.confirms.candidate.id in ended)
    ]
    # Where all have one set of weights, a segment can be due only for the base.
    if not holdout.measurement.weights_by_segment and (backs := [each for each in due if each is not rest]):
        key = next(found.segments.keys[at] for at, each in examined.items() if each is backs[0])
        return _led_by(answer, backs[0], key, np.ones_like(found.common))
    due = [each for each in due if each.confirms] or [each for each in due if each.basis == "labels"] or due
    harms = _harms(answer, holdout, found, rest) if rest in due and not rest.returns_to_base else {}
    if harms and not holdout.measurement.weights_by_segment:
        key, share = next(iter(harms.items()))
        obstacle = because("would_harm", segment=key, share=share)
        grounds = because("blocked", finding=rest.grounds.figures["finding"], obstacle=obstacle)
        return replace(answer, action=Action.KEEP, grounds=grounds)
    if not due:
        return _with_weights(
            replace(answer, action=Action.KEEP) if rest.action == Action.RETRAIN else answer, holdout, {}
        )

    keys, changed = found.segments.keys, dict[str, SegmentAnchor]()
    if rest in due and holdout.measurement.weights_by_segment:
        # These must not follow the rest, so they keep the weights that they have.
        kept = (
            at
            for at, key in enumerate(keys)
            if (found.apart[at] or key in harms) and key not in answer.memory.own_weights
        )
        changed = {keys[at]: _own(found, at, found.weights[at], None) for at in kept}
    for at, each in examined.items():
        if each in due and each.correction_weights is not None:
            changed[keys[at]] = _own(found, at, each.correction_weights, each.anchor)
    if rest not in due:
        key = next(keys[at] for at, each in examined.items() if each is due[0])
        answer = _led_by(answer, due[0], key, found.common)
    return _with_weights(
        replace(
            answer,
            confirms=next(iter(_holds(answer, [each.confirms for each in due if each.confirms])), None),
        ),
        holdout,
        changed,
    )


def _led_by(answer: Assessment, first: Assessment, key: str, common: Floats) -> Assessment:
    """A segment gives the reason. The `common` weights are those that serve, or the base's."""
    is_corrected = not is_neutral(common)
    return replace(
        answer,
        verdict=first.verdict,
        action=Action.RETRAIN,
        basis=first.basis,
        grounds=because("in_segment", segment=key, first=first.grounds),
        gain=first.gain,
        downside=first.downside,
        trial=first.trial,
        anchor=answer.memory.serving if is_corrected else None,
        returns_to_base=not is_corrected,
        correction_weights=common if is_corrected else np.ones_like(common),
    )


def _with_weights(answer: Assessment, holdout: Holdout, changed: Mapping[str, SegmentAnchor]) -> Assessment:
    """The segments' own weights outlast any change of the common ones."""
    serving, k = answer.memory.serving, len(holdout.classes)
    own = {**(serving.segments if serving else {}), **changed}
    if answer.returns_to_base:
        own = {key: each for key, each in own.items() if not is_neutral(each.weights)}
    anchor = answer.anchor
    if answer.returns_to_base and own:
        anchor = Anchor(
            holdout.source_prevalence, np.zeros((k, k)), answer.moments, answer.batch_id, answer.batch_time
        )
    return replace(
        answer,
        anchor=anchor and replace(anchor, segments=own),
        returns_to_base=answer.returns_to_base and not own,
        changed_segments={key: each.weights for key, each in changed.items()},
    )


def _harms(answer: Assessment, holdout: Holdout, found: Survey, rest: Assessment) -> dict[str, float]:
    can_differ = holdout.measurement.weights_by_segment
    results = [each for each in answer.segments.values() if each.rows and not (can_differ and each.is_apart)]
    harms = harmed_segments(holdout, rest, found.common, results, answer.memory) if results else {}
    return {str(name): share for name, share in harms.items()}


def _own(found: Survey, at: int, weights: Floats, anchor: Anchor | None) -> SegmentAnchor:
    source = found.mixes.source[at]
    return SegmentAnchor(_numbers(weights / (source @ weights)), _numbers(source), anchor)


def _holds(answer: Assessment, views: Sequence[Hold]) -> tuple[Hold, ...]:
    """The gate's own, for those that a segment or the rest saw."""
    ids = {hold.candidate.id for hold in views}
    return tuple(hold for hold in answer.memory.holds if hold.candidate.id in ids)


def _numbers(values: Floats) -> Numbers:
    return tuple(values.tolist())
