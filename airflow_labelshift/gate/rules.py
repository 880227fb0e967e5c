"""From the findings on a batch to its verdict and action."""

from dataclasses import dataclass

import numpy as np

from airflow_labelshift.gate import reasons
from airflow_labelshift.gate.findings import Findings, reference_moments
from airflow_labelshift.gate.jitter import stands_out
from airflow_labelshift.gate.memory import Hold
from airflow_labelshift.gate.outlook import tuned_mix
from airflow_labelshift.policy import Action, Verdict
from airflow_labelshift.stats.detect import compare_moments
from airflow_labelshift.stats.gain import Gain

# A held correction that would leave less than this share of the gain is one "for the same mix".
_SAME_MIX = 0.25


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    action: Action
    reason: str
    gain: Gain | None = None
    returns_to_base: bool = False


def rule(found: Findings) -> Ruling:
    if found.is_other_shift:
        return _other_shift(found)
    if not found.has_moved:
        return Ruling(Verdict.STABLE, Action.KEEP, reasons.stable(found))
    to_base = found.memory.serving is not None and _base_is_enough(found)
    if to_base:
        gain = found.forecast.gain(found.holdout.source_prevalence, over=found.serving_mix)
    else:
        gain = found.forecast.own_gain(found.tuned_mix, over=found.serving_mix)
    # The base costs nothing to build and is known to be sound, so any sure gain brings it back.
    if not gain.is_clear(0.0 if to_base else found.policy.min_gain):
        return Ruling(Verdict.NEGLIGIBLE, Action.KEEP, reasons.too_little(found, gain), gain, to_base)
    if found.is_unsafe_to_correct:
        return _other_shift(found)
    return Ruling(*_weigh(found, gain, to_base), gain, to_base)


def lapsed_holds(found: Findings, verdict: Verdict) -> tuple[Hold, ...]:
    """A person's decision never lapses; a waiting or lost correction does once its mix has clearly passed."""
    if verdict == Verdict.OTHER_SHIFT or found.memory.is_old:
        return ()
    return tuple(
        hold for hold in found.memory.holds if hold.kind in ("waiting", "lost") and _has_passed(found, hold)
    )


def _other_shift(found: Findings) -> Ruling:
    return Ruling(Verdict.OTHER_SHIFT, Action.INVESTIGATE, reasons.other_shift(found))


def _weigh(found: Findings, gain: Gain, to_base: bool) -> tuple[Verdict, Action, str]:
    if not to_base and (ago := _batches_since_fault(found)):
        return Verdict.INCONCLUSIVE, Action.INVESTIGATE, reasons.quarantined(found, ago)
    if not _is_confirmed(found, gain, to_base):
        return Verdict.NEGLIGIBLE, Action.KEEP, reasons.unconfirmed(found, gain)
    obstacle = _obstacle(found, gain, to_base)
    action = Action.KEEP if obstacle else Action.RETRAIN
    return Verdict.LABEL_SHIFT, action, reasons.label_shift(found, gain, to_base=to_base, obstacle=obstacle)


def _base_is_enough(found: Findings) -> bool:
    beyond_base = found.forecast.own_gain(found.tuned_mix, over=found.holdout.source_prevalence)
    return not beyond_base.is_clear(found.policy.min_gain)


def _batches_since_fault(found: Findings) -> int | None:
    recent = found.memory.past[::-1][: found.policy.quarantine]
    return next((ago for ago, past in enumerate(recent, 1) if past.verdict == Verdict.OTHER_SHIFT), None)


def _is_confirmed(found: Findings, gain: Gain, to_base: bool) -> bool:
    """A mix that only jitters is gone by the next batch, so a modest gain must be seen twice."""
    policy, memory = found.policy, found.memory
    if policy.horizon == 1 or gain.share >= (policy.min_gain if to_base else policy.immediate_gain):
        return True
    previous = next((past for past in reversed(memory.history) if past.effective_rows), None)
    if previous is None:
        return False
    mix = tuned_mix(np.array(previous.prevalence), np.array(previous.high), found.holdout.source_prevalence)
    share = found.forecast.gain(mix, over=found.serving_mix).share
    if to_base:
        return share >= 0
    return share >= policy.min_gain and stands_out(
        reference_moments(found.holdout, memory), memory, found.moments
    )


def _obstacle(found: Findings, gain: Gain, to_base: bool) -> str | None:
    """Why a correction that would help is not built."""
    memory = found.memory
    if memory.is_old:
        return reasons.OLD_BATCH
    for hold in reversed(memory.holds):
        if (hold.anchor is None and to_base) or _covers(found, hold, gain):
            return reasons.held(hold)
    return None


def _covers(found: Findings, hold: Hold, gain: Gain) -> bool:
    beyond = _gain_beyond(found, hold)
    return beyond.value < _SAME_MIX * gain.value or not beyond.is_clear(found.policy.min_gain)


def _gain_beyond(found: Findings, hold: Hold) -> Gain:
    held = found.holdout.source_prevalence if hold.anchor is None else hold.anchor.prevalence
    return found.forecast.own_gain(found.tuned_mix, over=held)


def _has_passed(found: Findings, hold: Hold) -> bool:
    """The batch differs from the held one, and the held correction is no longer the one to make."""
    moments = found.holdout.reference if hold.anchor is None else hold.anchor.moments
    if compare_moments(moments, found.moments).pvalue >= found.policy.alpha / found.policy.horizon:
        return False
    best = found.forecast.own_gain(found.tuned_mix, over=found.serving_mix)
    return _gain_beyond(found, hold).value >= _SAME_MIX * best.value and (
        not found.has_moved or not _covers(found, hold, best) or best.value <= 0
    )
