"""When the model is trained afresh, on which labelled batches, and what the result keeps of its parent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.decision import causes
from airflow_labelshift.decision.case import Case, Labelled, Numbers, Place, Renewal
from airflow_labelshift.decision.choice import Decision
from airflow_labelshift.decision.judge import Margin, Trial
from airflow_labelshift.decision.labels import LabelHistory
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.calibration import fit_offset
from airflow_labelshift.stats.classes import Label, order_by_name
from airflow_labelshift.stats.holdout import Holdout

# Fewer rows can neither teach a model much nor show that it is better.
LEAST_ROWS = 200
# Of the labelled rows that were remembered at the last attempt, this share must be new.
_NEW_SHARE = 0.1


class RenewedBase(Renewal, frozen=True, kw_only=True):
    """What a renewed base carries. `first_prevalence` is the source mix of the first base of its line.

    `skipped` are the batches that were kept out of its training as no fair sample.
    """

    parent: str
    classes: tuple[Label, ...]
    first_prevalence: Numbers
    offset: Numbers | None
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Renewable:
    """The labelled `batches` that can be trained on, by key, and how the base came about if by renewal."""

    batches: Mapping[str, Place]
    base: RenewedBase | None = None


def decide_on_renewal(
    case: Case, decision: Decision, renewable: Renewable, attempts: Sequence[Renewal]
) -> Decision | None:
    """Return a decision to train afresh, if that is due and goes before `decision`.

    A correction goes first, since it is cheap and may withdraw a harmful one. So does a call for a
    person, unless the labels made it or it is the same as in the last run.
    """
    is_repeated = any(each.verdict == decision.verdict for each in case.history.batches[-1:])
    is_new_call = (decision.action, decision.basis) == (Action.INVESTIGATE, "scores") and not is_repeated
    if decision.action == Action.RETRAIN or is_new_call or case.history.barrier:
        return None
    if isinstance(decision.cause, causes.UnseenSource):  # A renewal would be given the same doubtful offset.
        return None
    last = max(filter(None, (renewable.base, *attempts)), key=lambda each: each.until, default=None)
    labels = LabelHistory.of(case)
    new = [each for each in labels.relevant.batches if each.key in renewable.batches and each.is_final]
    new = [each for each in new if last is None or each.place > last.until]
    trial = unseen_trial(new, case.policy)
    taught = new[: len(new) - len(trial.batches)]
    if not trial.batches or _rows(taught) < max(LEAST_ROWS, _NEW_SHARE * last.rows if last else 0):
        return None
    until = taught[-1].place
    skipped = _skipped(labels, renewable, until)
    candidate = Candidate(
        basis="labels",
        trial=trial,
        renewal=Renewal(until=until, rows=max(_rows(case.history.labelled), last.rows if last else 0)),
        training=tuple(
            key for key, place in renewable.batches.items() if place <= until and key not in skipped
        ),
        skipped=tuple(sorted(skipped)),
    )
    return Decision(
        verdict=decision.verdict,
        action=Action.RETRAIN,
        cause=causes.RenewalDue(_rows(new) - _rows(taught)),
        diagnosis=decision.diagnosis,
        basis="labels",
        candidate=candidate,
    )


def unseen_trial(batches: Sequence[Labelled], policy: Policy) -> Trial:
    """Return a trial on the latest of `batches`, which a renewal has not seen. It is empty if too few."""
    starts = reversed(range(len(batches)))
    latest = next((batches[start:] for start in starts if _rows(batches[start:]) >= LEAST_ROWS), [])
    return Trial(
        margin=Margin(policy.min_gain),
        batches={each.key: each.count / _rows(latest) for each in latest},
        capacity=policy.capacity_of(latest[-1].record.rows) if latest else None,
    )


def _rows(batches: Sequence[Labelled]) -> int:
    return sum(batch.count for batch in batches)


def _skipped(labels: LabelHistory, renewable: Renewable, until: Place) -> set[str]:
    """Return the batches that are no fair sample. Old ones have merely let go of their rows."""
    known, base = labels.case.history.labelled, renewable.base
    known = tuple(each for each in known if each.place <= until or each.is_final)
    skipped = {each.key for each in known if each.rows or not each.outcome.is_usable}
    skipped = skipped - {each.key for each in labels.batches if each.is_final} | set(
        base.skipped if base else ()
    )
    if skipped:  # Batches that are too old to have been checked were likely labelled in the same way.
        old = {
            key
            for key, place in renewable.batches.items()
            if place <= until and not (base and place <= base.until)
        }
        skipped |= old - {each.key for each in known}
    return skipped


def renewed_base(
    candidate: Candidate, holdout: Holdout, base: RenewedBase | None, *, parent: str
) -> RenewedBase:
    """Return what a renewal of the base `parent` must carry. `holdout` and `base` are the parent's."""
    assert candidate.renewal is not None
    return RenewedBase(
        until=candidate.renewal.until,
        rows=candidate.renewal.rows,
        parent=parent,
        skipped=candidate.skipped,
        classes=holdout.classes,
        first_prevalence=tuple(first_prevalence(holdout, base).tolist()),
        offset=None if holdout.offset is None else tuple(holdout.offset.tolist()),
    )


def first_prevalence(holdout: Holdout, base: RenewedBase | None) -> Floats:
    order = base and order_by_name(base.classes, holdout.classes)
    return np.array(base.first_prevalence)[order] if base and order else holdout.source_prevalence


def as_renewed(holdout: Holdout, base: RenewedBase | None) -> Holdout:
    """Return the holdout of a renewed base, with its parent's offset and calibrated for another mix.

    Measured afresh on an old holdout, its offset would be the very drift that it has learnt, reversed.
    """
    order, scores = base and order_by_name(base.classes, holdout.classes), holdout.predictions.scores
    holdout = replace(holdout, is_of_renewal=True) if base else holdout
    if not base or not order or not base.offset or scores is None:
        return holdout
    first, offset = first_prevalence(holdout, base), np.array(base.offset)[order]
    mix = first * offset / fit_offset(scores, holdout.labels, holdout.row_weights(first), rows=holdout.rows)
    mix = np.maximum(mix / mix.sum(), first / 100)
    return replace(holdout, stated_prevalence=mix / mix.sum(), first_offset=offset)
