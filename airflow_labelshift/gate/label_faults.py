"""Labels that cannot be what they claim: inverted, joined to other rows, or missing where the model acts."""

import numpy as np

from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.decision.labels import MIN_LABELS
from airflow_labelshift.decision.performance import area_under_curve
from airflow_labelshift.decision.rules import Rule
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.delays import SURELY_SOME
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, Outcomes

# Of the holdout's AUC above chance. Drift seldom leaves under the first while the scores look as ever, and
# takes it below the second under no scores at all.
_LEAST_SKILL, _MIRRORED_SKILL = 0.25, -0.5
# Standard errors, for a false finding in about one batch of a hundred where the model is at that limit.
_SKILL_ERRORS = 2.3


def unrelated_to_scores(
    holdout: Holdout, rows: Labels, batch: BatchRecord, *, is_fair: bool
) -> Reason | None:
    """Return why the labels seem to be inverted or of other rows, or None if they do not."""
    if (
        not is_fair or not Rule.UNRELATED_LABELS.is_on
    ):  # Rows that were chosen by score have a low AUC anyway.
        return None
    usual, _ = holdout.derived("auc", lambda: _auc(holdout.scores_of(holdout.predictions), holdout.labels))
    auc, error = _auc(holdout.scores_of(rows.predictions), rows.labels)
    highest = auc + _SKILL_ERRORS * error - 0.5
    limit = _MIRRORED_SKILL if batch.fits_poorly else _LEAST_SKILL
    if usual <= 0.5 or highest >= limit * (usual - 0.5):
        return None
    shares = np.bincount(rows.labels, rows.weights, len(holdout.classes)) / rows.weights.sum()
    expected = np.array(batch.prevalence or holdout.source_prevalence)
    # Worse than chance at the usual mix is no inversion, which would swap the shares too, but a new pattern.
    is_usual_mix = np.abs(shares - expected).sum() < np.abs(shares - expected[::-1]).sum() / 2
    if highest < 0 and len(shares) == 2 and is_usual_mix:
        return None
    return because("unrelated", auc=auc, usual=usual)


def _auc(scores: Floats, labels: Indices) -> tuple[float, float]:
    """Return the mean AUC of each class against the rest, by its rows, and its error under no skill."""
    counts = np.bincount(labels, minlength=scores.shape[1])
    classes = [at for at in np.flatnonzero(counts) if counts[at] < len(labels)][
        : 1 if len(counts) == 2 else None
    ]
    if not classes:
        return 0.5, np.inf
    areas = [area_under_curve(scores[:, at], labels == at, np.ones(len(labels))) for at in classes]
    sizes = counts[classes]
    errors = np.sqrt((len(labels) + 1) / (12 * sizes * (len(labels) - sizes)))
    return float(np.average(areas, weights=sizes)), float(np.average(errors, weights=sizes))


def lacks_flagged_outcomes(
    holdout: Holdout, rows: Outcomes, batch: BatchRecord, is_fair: bool
) -> Reason | None:
    """Return why recall cannot be measured, if positives are known only among rows that were not flagged."""
    positive, scores = holdout.measurement.positive, holdout.scores_of(rows.predictions)
    if len(holdout.classes) > 2 or not Rule.BLOCKED_ROWS.is_on:
        return None
    is_flagged, is_due = rows.predictions.predicted == positive, rows.stands_for(batch.rows) > 0
    is_found = rows.is_known & (rows.labels == positive)
    if (is_found & is_flagged).any() or not is_found.any():
        return None
    # Blocking leaves the other rows ranked as ever. Positives that score low among those are a new pattern.
    others = rows.is_known & ~is_flagged
    auc, error = _auc(scores[others], rows.labels[others])
    if auc + _SKILL_ERRORS * error < 0.5:
        return None
    chances = np.ones(len(scores)) if rows.chances is None else np.nan_to_num(rows.chances)
    if (is_flagged & is_due).any():
        mass = scores[:, positive] * rows.counts * is_due * np.where(rows.is_known, 1, chances)
        odds, rate = (
            mass[is_flagged].sum() / mass[~is_flagged].sum(),
            np.average(is_flagged, weights=rows.counts),
        )
    elif is_fair and batch.effective_rows and not is_flagged.any():  # The model flagged none of this batch.
        return None
    else:
        missed, caught = holdout.counts[[1 - positive, positive], positive]
        odds, rate = caught / max(missed, 1), holdout.joint[positive].sum()
    # The flagged rows' own count limits what they could have shown.
    expected = min(odds * is_found.sum(), rate * batch.rows)
    if expected <= SURELY_SOME or (1 - 1 / (1 + odds)) * is_found.sum() <= SURELY_SOME / 2:
        return None
    flagged = max(round(rate * batch.rows), 1)
    return because(
        "no_flagged_outcomes", flagged=flagged, share=min(MIN_LABELS / flagged, 1), least=MIN_LABELS
    )
