"""When the model is trained afresh, and which labelled batches are kept back to judge the result."""

from collections.abc import Container, Sequence
from dataclasses import replace

from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.events import Place, Renewal
from airflow_labelshift.gate.holds import barrier
from airflow_labelshift.gate.labelled import Labelled
from airflow_labelshift.gate.lessons import Trial, lessons_for, still_relevant
from airflow_labelshift.policy import Action
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.holdout import Holdout

# Fewer rows can neither teach a model much nor show that it is better.
LEAST_ROWS = 200
# Of the labelled rows that were remembered at the last attempt, this share must be new.
_NEW_SHARE = 0.1


def with_renewal(
    assessment: Assessment, holdout: Holdout, earlier: Sequence[Renewal], *, readable: Container[str]
) -> Assessment:
    """Ask for a renewal if one is due. `earlier` are the last attempts, and the one that made the base.

    `readable` are the batches whose rows can be read again. A correction that is due goes first, since it is
    cheap and may be the withdrawal of a harmful one.
    A call for a person goes first too, unless the labels made it or it is the same as in the last run.
    """
    past = assessment.memory.past
    is_new_call = (
        assessment.action == Action.INVESTIGATE
        and assessment.basis == "scores"
        and not (past and past[-1].verdict == assessment.verdict)
    )
    if assessment.action == Action.RETRAIN or is_new_call or barrier(assessment.memory):
        return assessment
    last = max(earlier, key=lambda renewal: renewal.until, default=None)
    known = still_relevant(lessons_for(assessment, holdout), assessment).batches
    new = [batch for batch in known if batch.key in readable and (last is None or batch.place > last.until)]
    kept_back = _latest(new)
    taught = new[: len(new) - len(kept_back)]
    if not kept_back or _rows(taught) < max(LEAST_ROWS, _NEW_SHARE * last.rows if last else 0):
        return assessment
    rows = max(_rows(assessment.memory.labelled), last.rows if last else 0)
    due = because("renewal_due", rows=_rows(kept_back))
    return replace(
        assessment,
        action=Action.RETRAIN,
        basis="labels",
        grounds=because("and_then", first=assessment.grounds, second=due)
        if assessment.action == Action.INVESTIGATE
        else due,
        returns_to_base=False,
        anchor=None,
        changed_segments={},
        decay_told=assessment.decay_told and assessment.grounds.leading.code != "decayed",
        renewal=Renewal(until=taught[-1].place, rows=rows),
        trial=_shares(kept_back),
    )


def unseen_trial(batches: Sequence[Labelled], until: Place) -> Trial:
    """The latest batches that a model trained up to `until` never saw. Empty while they are too small."""
    return _shares(_latest([batch for batch in batches if batch.place > until and batch.spellings]))


def _latest(batches: Sequence[Labelled]) -> Sequence[Labelled]:
    starts = reversed(range(len(batches)))
    return next((batches[start:] for start in starts if _rows(batches[start:]) >= LEAST_ROWS), [])


def _rows(batches: Sequence[Labelled]) -> int:
    return sum(batch.count for batch in batches)


def _shares(batches: Sequence[Labelled]) -> Trial:
    return {batch.key: batch.count / _rows(batches) for batch in batches}
