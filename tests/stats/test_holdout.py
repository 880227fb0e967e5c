import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.stats.holdout import Holdout, holdout_from_arrays
from airflow_labelshift.stats.predictions import Measurement
from tests.support.scores import draw_scores

LABELS = [0] * 100 + [1] * 100
PREDICTED = [0] * 90 + [1] * 10 + [0] * 20 + [1] * 80


def measure(labels, raw, classes=(0, 1), entity=None, **options):
    return holdout_from_arrays(labels, raw, Measurement(classes, **options), entity=entity)


def test_the_matrix_has_predictions_in_rows():
    holdout = measure(LABELS, PREDICTED)
    assert holdout.counts.tolist() == [[90, 20], [10, 80]]
    np.testing.assert_allclose(holdout.joint, [[0.45, 0.1], [0.05, 0.4]])
    # From the squared Frobenius norm 0.375 and the determinant 0.175.
    assert holdout.sigma_min == pytest.approx(np.sqrt((0.375 - np.sqrt(0.375**2 - 4 * 0.175**2)) / 2))


@pytest.mark.parametrize(
    "stated", [0.01, [0.99, 0.01], {1: 0.01, 0: 0.99}, {"0": 0.99}, pd.Series({1: 0.01, 0: 0.99})]
)
def test_a_rebalanced_holdout_is_weighted_back(stated):
    holdout = measure(LABELS, PREDICTED, source_prevalence=stated)
    np.testing.assert_allclose(holdout.joint, [[0.891, 0.002], [0.099, 0.008]])
    np.testing.assert_allclose(holdout.reference.mean, [0.893, 0.107])
    assert holdout.reference.effective_rows == pytest.approx(100 / (0.99**2 + 0.01**2))


@pytest.mark.parametrize("stated", [0, 1.5, [0.5, 0.6], [1, 0], [0.2, 0.3, 0.5], "half", {2: 0.5}, np.nan])
def test_a_bad_source_prevalence_is_refused(stated):
    with pytest.raises(LabelShiftError, match="source_prevalence"):
        measure(LABELS, PREDICTED, source_prevalence=stated)


def test_separation_of_two_classes_is_welch_s_t():
    labels, scores = draw_scores(np.random.default_rng(0), [0.9, 0.1], 400)
    welch = stats.ttest_ind(scores[labels == 1, 1], scores[labels == 0, 1], equal_var=False)
    assert measure(labels, scores).separation == pytest.approx(welch.statistic)


def test_two_confused_classes_are_named():
    labels, scores = draw_scores(np.random.default_rng(0), [0.5, 0.5], 900)
    names = np.where(labels == 0, "a", np.resize(["m", "z"], 900))
    holdout = measure(names, scores @ [[1, 0, 0], [0, 0.5, 0.5]], classes=("a", "m", "z"))
    assert holdout.separation < 4
    assert holdout.confused_classes == ("m", "z")


def test_calibration_recovers_the_true_posteriors():
    labels, truth = draw_scores(np.random.default_rng(0), np.full(3, 1 / 3), 20_000)
    overconfident = softmax(3 * np.log(truth) + [2, 0, -1], axis=1)
    holdout = measure(labels, overconfident, classes=(0, 1, 2))
    assert abs(holdout.posteriors - truth).mean() < 0.01 < 0.04 < abs(overconfident - truth).mean()
    np.testing.assert_allclose(holdout.posteriors.mean(axis=0), holdout.shares, atol=1e-5)


def test_bytes_round_trip():
    labels, scores = draw_scores(np.random.default_rng(0), [0.5, 0.5], 100)
    options = {
        "source_prevalence": 0.1,
        "threshold": 0.3,
        "positive_class": "007",
        "entity": np.arange(100) // 4,
    }
    before = measure(np.array(["007", ""])[labels], scores, classes=("007", ""), **options)
    after = Holdout.from_bytes(before.to_bytes())
    assert (after.classes, after.measurement.threshold, after.measurement.positive_class) == (
        ("007", ""),
        0.3,
        "007",
    )
    assert after.source_prevalence.tolist() == [0.1, 0.9]
    np.testing.assert_equal(vars(after.reference), vars(before.reference))
    assert after.separation == before.separation
