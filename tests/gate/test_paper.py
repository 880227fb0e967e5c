"""`Policy.paper()` against the published formulas, worked by hand."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

from airflow_labelshift import Monitor, Policy
from tests.support.watching import answer

# The joint matrix is [[0.45, 0.1], [0.05, 0.4]].
LABELS = [0] * 100 + [1] * 100
PREDICTED = [0] * 90 + [1] * 10 + [0] * 20 + [1] * 80


def check(batch, **settings):
    return Monitor(LABELS, PREDICTED, policy=Policy.paper(**settings)).check(batch)


def test_weights_solve_the_confusion_matrix_and_the_test_is_scipys():
    batch = [0] * 340 + [1] * 660

    assessment = check(batch)

    assert answer(assessment) == ("label_shift", "retrain")
    assert assessment.estimate.weights == pytest.approx([0.4, 1.6])
    assert (assessment.test.method, assessment.test.pvalue) == ("ks", ks_2samp(PREDICTED, batch).pvalue)


def test_a_negative_weight_is_clipped_and_the_other_left_as_it_is():
    # 0.45 a + 0.1 b = 0 and 0.05 a + 0.4 b = 1 give a = -4/7 and b = 18/7.
    assert check([1] * 200).estimate.weights == pytest.approx([0, 18 / 7])


def test_weights_are_one_where_sigma_min_is_at_most_delta():
    assessment = check([1] * 200, delta=0.4)

    assert answer(assessment) == ("inconclusive", "investigate")
    assert assessment.estimate.weights.tolist() == [1, 1]


def test_it_has_no_memory_and_retrains_on_every_rejection():
    monitor, batch = Monitor(LABELS, PREDICTED, policy=Policy.paper()), [0] * 340 + [1] * 660
    monitor.adopt(monitor.check(batch))

    assert monitor.check(batch).action == "retrain"
    assert monitor.check(PREDICTED).verdict == "stable"


def test_probabilities_are_reduced_to_labels():
    def soft(labels):
        return np.array([[0.7, 0.3], [0.1, 0.9]])[labels]

    assessment = Monitor(LABELS, soft(PREDICTED), policy=Policy.paper()).check(soft([0] * 340 + [1] * 660))

    assert assessment.estimate.weights == pytest.approx([0.4, 1.6])
