import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift.correction.holdout_checks import check_column_order
from airflow_labelshift.errors import ModelError
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from tests.support.classifiers import draw

CLASSES = ("a", "m", "z")


def check(y, scores):
    check_column_order(
        measure_holdout(y, as_predictions(Measurement(CLASSES), scores=scores), Measurement(CLASSES))
    )


def test_columns_in_another_order_are_refused_with_that_order():
    X, y = draw(2000, [0.9, 0.07, 0.03], seed=0, classes=CLASSES)
    scores = LogisticRegression().fit(X, y).predict_proba(X)
    check(y, scores)
    with pytest.raises(ModelError, match=r"behave as those of \['z', 'a', 'm'\]"):
        check(y, scores[:, [2, 0, 1]])


def test_scores_that_tell_nothing_are_not_called_misordered():
    y = np.repeat(CLASSES, [400, 60, 40])
    for seed in range(100):
        check(y, np.random.default_rng(seed).dirichlet([1, 1, 1], len(y)))
