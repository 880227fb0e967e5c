import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, log_loss, zero_one_loss

from airflow_labelshift import Policy
from airflow_labelshift.stats.gain import expected_gain, gain_at_mix
from airflow_labelshift.stats.losses import Loss
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from tests.support.scores import draw_scores


def test_row_losses_are_scikit_learns():
    labels, scores = draw_scores(np.random.default_rng(0), [0.7, 0.3], 500, margin=1)

    def mean(metric):
        return Loss.of(Policy(metric=metric), 2).mean(
            as_predictions(Measurement((0, 1)), scores=scores), labels
        )

    assert mean("log_loss") == pytest.approx(log_loss(labels, scores))
    assert mean("brier") == pytest.approx(brier_score_loss(labels, scores[:, 1]))
    assert mean("error_rate") == pytest.approx(zero_one_loss(labels, scores.argmax(axis=1)))


def test_a_cost_is_looked_up_by_true_class_and_then_prediction():
    scores, labels = np.array([[0.9, 0.1], [0.6, 0.4]]), np.array([1, 0])

    predictions = as_predictions(Measurement((0, 1), threshold=0.3), scores=scores)

    losses = Loss.of(Policy(metric="cost", costs=[[0, 1], [20, 0]]), 2).by_row(predictions, labels)

    assert losses.tolist() == [20, 1]


def test_the_gain_and_its_error_by_hand():
    # Class 0 saves 1 and 3 (mean 2, variance 2), and class 1 saves 0 and 8 (mean 4, variance 32).
    serving, labels = np.array([1.0, 3, 0, 8]), np.array([0, 0, 1, 1])
    mix, covariance = np.array([0.25, 0.75]), 0.01 * np.array([[1, -1], [-1, 1]])

    gain = expected_gain(serving, np.zeros(4), labels, prevalence=mix)

    assert gain.value == pytest.approx(3.5)
    assert gain.standard_error**2 == pytest.approx(2 / 16 / 2 + 32 * 9 / 16 / 2)
    tables = np.tile(serving[:, None], 2), np.zeros((4, 2))
    sure, unsure = (
        gain_at_mix(*tables, labels, np.eye(2)[labels], prevalence=mix, covariance=each)
        for each in (None, covariance)
    )
    assert unsure.value == pytest.approx(3.5)
    assert unsure.standard_error**2 - sure.standard_error**2 == pytest.approx(0.01 * 4)
