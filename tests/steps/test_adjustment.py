"""Candidates that are the base with its probabilities reweighted."""

import mlflow.lightgbm
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import FixedThresholdClassifier

from airflow_labelshift.errors import ModelError
from tests.support.classifiers import (
    HOLDOUT,
    TRAIN,
    TRIPLE,
    Bench,
    bench_for,
    draw,
    save_function,
)
from tests.support.model_kinds import scaled
from tests.support.outputs import CLASSES, SCORED, chance_of_dog, name

X, y = TRAIN


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return bench_for(scaled().fit(*TRAIN), tmp_path_factory.mktemp("bench"))


PETS = draw(500, [0.5, 0.5], seed=2, classes=CLASSES)


@pytest.mark.parametrize("shape", SCORED)
def test_any_output_keeps_its_shape_and_its_own_cut(shape, tmp_path):
    base = save_function(lambda frame: SCORED[shape](chance_of_dog(frame)), tmp_path / "base")
    candidate, _ = Bench(base, tmp_path, PETS).adjust({"cat": 0.5, "dog": 1.5})
    p = chance_of_dog(X[:200])
    expected, found = SCORED[shape](3 * p / (3 * p + 1 - p)), candidate.pyfunc.predict(X[:200])
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        expected, found = (
            {key: list(values) for key, values in output.items()} for output in (expected, found)
        )
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected))


def test_labels_that_do_not_follow_from_the_scores_are_refused(tmp_path):
    def by_rule(frame):
        return pd.DataFrame({"label": name(frame["a"]), "score": chance_of_dog(frame)})

    bench = Bench(save_function(by_rule, tmp_path / "base"), tmp_path, PETS)
    with pytest.raises(ModelError, match="follow from its probabilities on only"):
        bench.adjust({"cat": 0.5, "dog": 1.5})


@pytest.mark.parametrize("pos_label", [0, 1])
def test_a_threshold_is_kept_and_the_flavour_still_loads(pos_label, tmp_path):
    base = FixedThresholdClassifier(scaled(), threshold=0.3137, pos_label=pos_label).fit(*TRAIN)
    candidate, _ = bench_for(base, tmp_path).adjust(TRIPLE)
    adjusted = mlflow.sklearn.load_model(candidate.directory)
    np.testing.assert_array_equal(
        adjusted.predict(X) == pos_label, adjusted.predict_proba(X)[:, pos_label] >= 0.3137
    )
    assert adjusted.feature_names_in_.tolist() == ["a", "b"]


def test_an_adjusted_model_is_never_adjusted_again(bench, tmp_path):
    again = Bench(bench.adjust(TRIPLE)[0], tmp_path, HOLDOUT)
    with pytest.raises(ModelError, match="on top of the first"):
        again.adjust(TRIPLE)


def test_a_weight_of_zero_drops_no_class(bench):
    assert bench.moved(bench.adjust({0: 1, 1: 0})[0]) == pytest.approx(0.01)


def test_a_rule_for_a_rare_label_is_not_lost_among_the_common_rows(tmp_path):
    def by_rule(frame):
        return pd.DataFrame({"label": name(frame["a"], 2.8), "score": chance_of_dog(frame)})

    bench = Bench(save_function(by_rule, tmp_path / "base"), tmp_path, PETS)
    assert 0 < bench.holdout.predictions.predicted.mean() < 0.04
    with pytest.raises(ModelError, match="follow from its probabilities on only"):
        bench.adjust({"cat": 0.5, "dog": 1.5})
