import numpy as np
import pytest
from scipy.stats import binom

from airflow_labelshift.stats.fit import fit_mixture
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from airflow_labelshift.stats.summary import summarize
from tests.support.scores import draw_scores


def pvalues(k, trials, *, holdout_rows, batch_rows, distort=None):
    rng, classes = np.random.default_rng(k), range(k)
    for _ in range(trials):
        labels, scores = draw_scores(rng, np.full(k, 1 / k), holdout_rows, margin=1.5)
        _, batch = draw_scores(rng, rng.dirichlet(np.ones(k)), batch_rows, margin=1.5, distort=distort)
        holdout = measure_holdout(
            labels, as_predictions(Measurement(classes), scores=scores), Measurement(classes)
        )
        yield fit_mixture(holdout, summarize(as_predictions(Measurement(classes), scores=batch))).pvalue


@pytest.mark.parametrize("k", [2, 5])
@pytest.mark.parametrize("batch_rows", [200, 20_000])
def test_true_label_shift_is_rejected_no_more_often_than_the_level(k, batch_rows):
    rejected = sum(p < 0.05 for p in pvalues(k, 60, holdout_rows=500, batch_rows=batch_rows))

    assert rejected <= binom.ppf(0.999, 60, 0.05)


@pytest.mark.parametrize("k", [2, 5])
def test_a_model_that_has_become_less_sure_is_rejected(k):
    found = pvalues(k, 10, holdout_rows=2000, batch_rows=2000, distort=lambda logits: 0.7 * logits)

    assert max(found) < 0.01
