"""Whether labels show a model to be off in some segments, beyond how it always was."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from airflow_labelshift.stats.arrays import Floats, Indices, group_sums
from airflow_labelshift.stats.calibration import RIDGE
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import KeptRows, own_bias
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.segments.rows import Segments


def bias_pvalues(
    holdout: Holdout, batches: Sequence[KeptRows], keys: Sequence[str], weights: Floats
) -> tuple[Floats, Floats]:
    """For each of `keys`, of "the base times `weights` needs no bias here", and of "the same as in all".

    A bias is one Newton step in each class's log odds, less the step that the holdout's rows ask of the base.
    """
    k, offset = len(weights), np.exp(own_bias(holdout))

    def totals(segments: Segments | None, chances: Floats, labels: Indices, sizes: Floats) -> Floats:
        assert segments is not None
        groups, seen = segments.among(keys) % (len(keys) + 1), labels[:, None] == np.arange(k)
        # The labels' own spread counts too, or a few rows of a class that was thought rare would seem sure.
        terms = (seen - chances, (chances * (1 - chances) + (seen - chances) ** 2) / 2)
        return np.array([group_sums(each * sizes[:, None], groups, len(keys) + 1)[:-1] for each in terms])

    residual, information = sum(
        (
            totals(rows.segments, reweight_scores(rows.scores, offset * weights), rows.labels, rows.weights)
            for rows in batches
        ),
        start=np.zeros((2, len(keys), k)),
    )
    bias, variance = residual / (information + RIDGE), 1 / (information + RIDGE)
    if not holdout.is_of_renewal:
        sizes = holdout.row_weights(holdout.source_prevalence) * holdout.reference.effective_rows
        scores = reweight_scores(holdout.scores_of(holdout.predictions), offset)
        residual, information = totals(holdout.predictions.segments, scores, holdout.labels, sizes)
        bias, variance = bias - residual / (information + RIDGE), variance + 1 / (information + RIDGE)
    common = (bias / variance).sum(axis=0) / (1 / variance).sum(axis=0)
    of_none, of_common = (
        chdtrc(1, ((bias - centre) ** 2 / variance).max(axis=1)) * (k if k > 2 else 1)
        for centre in (0, common)
    )
    return of_none, of_common
