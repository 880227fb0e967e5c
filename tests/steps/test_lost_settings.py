"""A refit with weights of 1 must behave like its base."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support.classifiers import HOLDOUT, TRAIN, TRIPLE, bench_for, draw
from tests.support.fraud import LABEL, SHIFTED
from tests.support.gate_steps import run_gate


def test_a_refit_that_lacks_what_its_base_was_told_says_so_and_is_not_promoted(fraud):
    rows = pd.read_parquet(fraud.train)
    labels = rows.pop(LABEL)
    told = LogisticRegression().fit(
        rows, labels, sample_weight=np.where(labels, rows["amount"].clip(0.1) ** 2, 1)
    )
    fraud.registry.register(fraud.name, told, rows)

    result = run_gate(fraud, SHIFTED, 1).result

    assert (result["outcome"], fraud.aliases) == ("lost", {"champion": "2"})
    assert "Settings were lost in the refit" in result["reason"]


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RandomForestClassifier(10, random_state=0),
        MLPClassifier((4,), solver="lbfgs", tol=0.01, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_another_sample_of_the_same_rows_is_within_the_refits_own_noise(estimator, tmp_path):
    bench = bench_for(estimator.fit(*TRAIN), tmp_path)

    assert bench.refit(draw(2000, [0.8, 0.2], seed=5), TRIPLE)[1].fault is None


def test_a_category_that_half_the_rows_lack_fails_no_refit(tmp_path):
    X = TRAIN[0].assign(country=[f"rare {at}" if at < 12 else "home" for at in range(2000)])
    columns = make_column_transformer((OneHotEncoder(), ["country"]), remainder="passthrough")
    fitted = make_pipeline(columns, RandomForestClassifier(5, random_state=np.random.RandomState(0))).fit(
        X, TRAIN[1]
    )
    bench = bench_for(fitted, tmp_path, (HOLDOUT[0].assign(country=X["country"]), HOLDOUT[1]))

    assert bench.refit((X, TRAIN[1]), TRIPLE)[1].fault is None
