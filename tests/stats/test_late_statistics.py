"""The statistics of late labels, against independent sources."""

import numpy as np
import pytest
from scipy.stats import ttest_rel
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.decision.performance import measure_performance
from airflow_labelshift.stats.blend import Record, blend
from airflow_labelshift.stats.gain import gain_on_labels
from airflow_labelshift.stats.labelled import Labels, keep_rows, own_bias
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from tests.support.scores import draw_scores
from tests.support.watching import SHIFTED, Watched


def labelled(labels, scores, weights=None):
    predictions = as_predictions(Measurement(range(scores.shape[1])), scores=scores)
    return Labels(labels, predictions, np.ones(len(labels)) if weights is None else weights, len(labels))


def test_weighted_figures_of_many_classes_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels, scores = draw_scores(rng, (0.5, 0.3, 0.2), 500, margin=1)
    weights, predicted = rng.uniform(1, 9, 500), scores.argmax(axis=1)

    found = measure_performance(labelled(labels, scores, weights), policy=Policy(), positive=None)

    options = {"sample_weight": weights, "average": "macro"}
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores, multi_class="ovr", **options))
    assert found["precision"] == pytest.approx(metrics.precision_score(labels, predicted, **options))
    assert found["recall"] == pytest.approx(metrics.recall_score(labels, predicted, **options))


def test_calibration_error_is_the_mean_gap_between_probability_and_frequency():
    scores, labels = np.repeat([[0.75, 0.25], [0.15, 0.85]], 4, axis=0), np.array([0, 0, 1, 1, 0, 1, 1, 1])

    found = measure_performance(labelled(labels, scores), policy=Policy(), positive=1)

    assert found["calibration_error"] == pytest.approx((0.25 + 0.10) / 2)


def test_the_kept_rows_give_the_bias_and_the_loss_of_all():
    watched = Watched()
    labels, scores = watched.draw(SHIFTED, 50_000)

    kept = keep_rows(watched.monitor.holdout, labelled(labels, scores), size=50_000)

    fitted = LogisticRegression(C=1e6).fit(np.diff(np.log(scores)), labels)
    assert len(kept.labels) <= 1000
    assert np.diff(kept.bias) == pytest.approx(fitted.intercept_, abs=0.05)
    assert metrics.log_loss(kept.labels, kept.at(0 * kept.bias), sample_weight=kept.weights) == pytest.approx(
        metrics.log_loss(labels, scores), rel=0.01
    )


def test_a_class_that_a_batch_lacks_gets_a_finite_bias():
    watched = Watched()
    labels, scores = watched.draw((1, 0), 50)

    bias = keep_rows(watched.monitor.holdout, labelled(labels, scores), size=50).bias

    assert -4 < np.diff(bias - own_bias(watched.monitor.holdout)) < -1


def test_a_paired_gain_has_the_t_tests_statistic():
    before, after = np.random.default_rng(0).exponential(size=(2, 80))

    gain = gain_on_labels(before[:, None], after[:, None], np.zeros(80, int), np.ones((80, 1)), np.ones(80))

    assert gain.value / gain.standard_error == pytest.approx(ttest_rel(before, after).statistic)


def binary(shares):
    return np.stack([1 - np.asarray(shares), shares], axis=-1)


def blended(today, errors, variance=0.0, seed=0):
    rng, truth = np.random.default_rng(seed), np.full(12, 0.3)
    said = truth[:, None] + rng.normal(size=(12, 3)) * errors
    seen = truth + rng.normal(size=12) * variance**0.5
    record = Record(binary(said), binary(seen), np.full((12, 2), variance))
    return blend(binary(today), record, rows=1e6, confidence_level=0.95)


def test_the_explanation_that_has_proved_right_is_trusted():
    assert blended([0.27, 0.3, 0.33], [0.05, 0.05, 0.01]).trust[2] > 0.8


def test_an_explanation_that_leaves_the_others_today_loses_its_lead_and_widens_the_interval():
    calm, apart = (blended([share, 0.3, 0.3], [0.015, 0.02, 0.02]) for share in (0.3, 0.38))

    assert apart.trust[0] < calm.trust[0] / 1.5
    assert np.ptp([apart.prevalence_low[1], apart.prevalence_high[1]]) > 1.2 * np.ptp(
        [calm.prevalence_low[1], calm.prevalence_high[1]]
    )


@pytest.mark.parametrize("variance", [0, 0.001])
def test_the_interval_holds_however_noisy_the_labels(variance):
    def holds(seed):
        today = 0.3 + np.random.default_rng([1, seed]).normal(0, 0.02, 3)
        best = blended(today, 0.02, variance, seed)
        return best.prevalence_low[1] < 0.3 < best.prevalence_high[1]

    assert sum(map(holds, range(200))) >= 185


def test_one_confident_error_on_the_holdout_is_no_offset():
    labels = np.repeat([0, 1], 200)
    scores = np.eye(2)[labels] * (1 - 2e-9) + 1e-9
    labels[0] = 1

    assert np.ptp(own_bias(Monitor(labels, scores).holdout)) < 2.5
