import json
import subprocess
import sys
from importlib import import_module

import mlflow.lightgbm
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
import sklearn
from mlflow.models import Model, infer_signature
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB

from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.tracking.models import load_model
from tests.support.classifiers import (
    REQUIREMENTS,
    Bench,
    draw,
    odds_factor,
    python_model,
    save_function,
    save_sklearn,
)
from tests.support.model_kinds import lightgbm_classifier, scaled
from tests.support.outputs import CLASSES, SCORED, chance_of_dog, name

TRAIN = X, y = draw(2000, [0.8, 0.2], seed=1)
HOLDOUT = draw(2000, [0.8, 0.2], seed=2)
TRIPLE = {0: 0.7, 1: 2.1}


def bench_for(model, folder, holdout=HOLDOUT, **options):
    return Bench(save_sklearn(model, folder / "base", holdout[0], **options), folder, holdout)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return bench_for(
        scaled().fit(*TRAIN), tmp_path_factory.mktemp("bench"), input_example=X[:2], metadata={"team": "risk"}
    )


def moved(bench, candidate):
    return odds_factor(
        *(model.predictions(X, bench.holdout.classes).scores[:, 1] for model in (bench.base, candidate))
    )


def weighted_regression(X, y, sample_weight):
    return LogisticRegression().fit(X, y, sample_weight=sample_weight)


def test_a_model_trained_one_to_one_keeps_its_scale_and_its_recall_at_the_cut(tmp_path):
    train = draw(4000, [0.5, 0.5], seed=1, distance=2)
    natural = draw(60_000, [0.995, 0.005], seed=2, distance=2)
    base = save_sklearn(LogisticRegression().fit(*train), tmp_path / "base", train[0])
    bench = Bench(base, tmp_path, natural, threshold=0.9)
    doubled, ones = {0: 0.99 / 0.995, 1: 2}, {0: 1, 1: 1}

    for candidate, _ in (bench.refit(train, doubled), bench.adjust(doubled)):
        comparison = bench.judge(candidate, doubled)
        assert moved(bench, candidate) == pytest.approx(2, rel=0.05)
        assert comparison.wins
        assert comparison.figures["candidate_recall"] >= comparison.figures["serving_recall"] > 0.6
    for candidate, _ in (bench.refit(train, ones), bench.adjust(ones)):
        assert not bench.judge(candidate, ones).wins

    undone, _ = bench.refit(draw(20_000, [0.995, 0.005], seed=3, distance=2), doubled)
    comparison = bench.judge(undone, doubled)
    assert not comparison.wins
    assert "other sampling or class weights" in comparison.reason


def test_a_refit_reports_its_effective_size_and_keeps_the_example_and_metadata(bench):
    candidate, built = bench.refit(TRAIN, TRIPLE)
    weights = np.where(y, 2.1, 0.7)
    assert built.details["effective_sample_size"] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert built.warnings == ()
    json.dumps(built.details, allow_nan=False)
    assert candidate.pyfunc.metadata.metadata == {"team": "risk"}
    pd.testing.assert_frame_equal(candidate.pyfunc.input_example, bench.base.pyfunc.input_example)


@pytest.mark.parametrize("signature", [{}, {"signature": False}])
def test_the_sample_weight_column_is_kept_and_is_no_feature(signature, tmp_path):
    own = np.where(y, 4.0, 1.0)
    base = LogisticRegression().fit(X if not signature else X.to_numpy(), y, sample_weight=own)
    bench = bench_for(base, tmp_path, **signature)
    candidate, _ = bench.refit((X.assign(exposure=own), y), TRIPLE, sample_weight="exposure")
    assert moved(bench, candidate) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(
    ("fitted_on", "stored_as"),
    [
        ([0, 1], [0.0, 1.0]),
        ([0, 1], [False, True]),
        ([False, True], [0, 1]),
        (["2", "10"], ["2", "10"]),
        (["007", "101"], ["007", "101"]),
    ],
)
def test_a_correction_spells_its_labels_as_its_parent_does(fitted_on, stored_as, tmp_path):
    base = LogisticRegression(class_weight="balanced").fit(X, np.array(fitted_on)[y])
    holdout = HOLDOUT[0], np.array(stored_as)[HOLDOUT[1]]
    bench = bench_for(base, tmp_path, holdout, serialization_format="skops")
    weights = dict(zip(stored_as, [0.7, 2.1], strict=True))
    for candidate, _ in (bench.refit((X, np.array(stored_as)[y]), weights), bench.adjust(weights)):
        served = candidate.pyfunc.predict(X)
        assert served.dtype == base.predict(X).dtype
        assert (served == fitted_on[1]).mean() > (base.predict(X) == fitted_on[1]).mean() + 0.1


def test_training_data_that_lacks_a_class_is_refused(bench):
    with pytest.raises(DataError, match=r"no rows of \[1\]"):
        bench.refit((X[y == 0], y[y == 0]), TRIPLE)


def test_holdout_rows_in_the_training_data_are_warned_of(bench):
    leaky = pd.concat([X, HOLDOUT[0][:500]]), np.r_[y, HOLDOUT[1][:500]]
    (warning,) = bench.refit(leaky, TRIPLE)[1].warnings
    assert warning.startswith("500 of the holdout's 2,000 rows")


def test_a_holdout_that_changed_since_it_was_measured_is_refused(bench, monkeypatch):
    monkeypatch.setitem(bench.shared, "holdout_source", bench.write(X[:100], y[:100]))
    with pytest.raises(DataError, match="Clear the whole gate"):
        bench.judge(bench.base, TRIPLE)


def test_another_minor_version_is_refused_unless_allowed(tmp_path):
    save_sklearn(scaled().fit(*TRAIN), tmp_path / "base", X, pip_requirements=["scikit-learn==1.0.2"])
    metadata = Model.load(tmp_path / "base")
    metadata.flavors["sklearn"]["sklearn_version"] = "1.0.2"
    metadata.save(str(tmp_path / "base" / "MLmodel"))
    bench = Bench(load_model(tmp_path / "base"), tmp_path, HOLDOUT)

    with pytest.raises(ModelError, match=rf"scikit-learn 1\.0\.2, but this worker has {sklearn.__version__}"):
        bench.refit(TRAIN, TRIPLE)

    refitted, built = bench.refit(TRAIN, TRIPLE, allow_version_mismatch=True)
    assert "1.0.2" in built.warnings[0]
    for file in ("requirements.txt", "conda.yaml"):
        assert f"scikit-learn=={sklearn.__version__}" in (refitted.directory / file).read_text()

    adjusted, built = bench.adjust(TRIPLE)
    assert (adjusted.directory / "data/base/model.pkl").read_bytes() == (
        tmp_path / "base/model.pkl"
    ).read_bytes()
    assert moved(bench, adjusted) == pytest.approx(3)
    assert "not as the flavour sklearn" in built.warnings[0]


def test_the_version_of_a_booster_inside_a_pipeline_is_checked(tmp_path):
    bench = bench_for(
        scaled(lightgbm_classifier()).fit(*TRAIN), tmp_path, pip_requirements=["lightgbm==3.3.5"]
    )
    with pytest.raises(ModelError, match=r"lightgbm 3\.3\.5"):
        bench.refit(TRAIN, TRIPLE)


def test_a_booster_on_categories_is_corrected(tmp_path):
    train, holdout = (draw(1500, [0.8, 0.2], seed=seed, text=True) for seed in (1, 2))
    fitted = lightgbm_classifier().fit(train[0].astype({"shop": "category"}), train[1])
    mlflow.lightgbm.save_model(
        fitted, tmp_path / "base", signature=infer_signature(train[0]), pip_requirements=REQUIREMENTS
    )
    bench = Bench(load_model(tmp_path / "base"), tmp_path, holdout)
    for candidate, _ in (bench.refit(train, TRIPLE), bench.adjust(TRIPLE)):
        assert bench.judge(candidate, TRIPLE).wins


class TestTrainFunction:
    def test_it_gets_the_rows_and_their_weights(self, bench):
        candidate, built = bench.refit(TRAIN, TRIPLE, train_fn=weighted_regression)
        assert built.details["method"] == "train_fn"
        assert moved(bench, candidate) == pytest.approx(3, rel=0.05)
        assert bench.judge(candidate, TRIPLE).wins

    def test_one_that_ignores_the_weights_does_not_win(self, bench):
        candidate, _ = bench.refit(TRAIN, TRIPLE, train_fn=lambda X, y, weights: GaussianNB().fit(X, y))
        comparison = bench.judge(candidate, TRIPLE)
        assert not comparison.wins
        assert "the weights did not reach the fit" in comparison.reason

    def test_it_may_save_the_model_itself(self, bench, tmp_path):
        def train(*data):
            return save_sklearn(weighted_regression(*data), tmp_path, X, signature=False).directory

        candidate, _ = bench.refit(TRAIN, TRIPLE, train_fn=train)
        assert candidate.pyfunc.metadata.signature == bench.base.pyfunc.metadata.signature
        assert bench.judge(candidate, TRIPLE).wins

    def test_a_new_library_joins_the_requirements(self, bench):
        candidate, built = bench.refit(TRAIN, TRIPLE, train_fn=lambda *data: lightgbm_classifier().fit(*data))
        assert "requires lightgbm==" in built.warnings[0]
        assert "lightgbm==" in (candidate.directory / "conda.yaml").read_text()

    @pytest.mark.parametrize("wrap", [lambda model: model, lambda model: python_model(model.predict_proba)])
    def test_it_retrains_a_custom_pyfunc_model(self, wrap, tmp_path):
        base = save_function(LogisticRegression().fit(*TRAIN).predict_proba, tmp_path / "base")
        bench = Bench(base, tmp_path, HOLDOUT)
        candidate, _ = bench.refit(TRAIN, TRIPLE, train_fn=lambda *data: wrap(weighted_regression(*data)))
        assert candidate.pyfunc.predict(X).shape == (2000, 2)
        assert bench.judge(candidate, TRIPLE).wins

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (None, "returned a NoneType"),
            ("nowhere", "holds no MLmodel"),
            (
                python_model(lambda frame: np.full(len(frame), 0.5)),
                r"returns ndarray\(n floats\), but its parent",
            ),
        ],
    )
    def test_a_result_that_is_no_drop_in_is_refused(self, bench, result, message):
        with pytest.raises(ModelError, match=message):
            bench.refit(TRAIN, TRIPLE, train_fn=lambda *data: result)

    def test_code_from_the_dag_file_travels_with_the_model(self, bench, tmp_path, monkeypatch):
        (tmp_path / "fraud_dag.py").write_text(
            "from sklearn.naive_bayes import GaussianNB\n"
            "class Mine(GaussianNB): pass\n"
            "def train(X, y, weights): return Mine().fit(X, y, weights)\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        train = import_module("fraud_dag").train
        candidate, _ = bench.refit(TRAIN, TRIPLE, train_fn=train)
        load = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
        subprocess.run([sys.executable, "-I", "-c", load, candidate.directory / "model.pkl"], check=True)

        in_skops = bench_for(GaussianNB().fit(*TRAIN), tmp_path, serialization_format="skops")
        with pytest.raises(ModelError, match=r"cannot embed \['fraud_dag.Mine'\]"):
            in_skops.refit(TRAIN, TRIPLE, train_fn=train)


class TestAdjustment:
    PETS = draw(500, [0.5, 0.5], seed=2, classes=CLASSES)

    @pytest.mark.parametrize("shape", SCORED)
    def test_any_output_keeps_its_shape_and_its_own_cut(self, shape, tmp_path):
        base = save_function(lambda frame: SCORED[shape](chance_of_dog(frame)), tmp_path / "base")
        candidate, _ = Bench(base, tmp_path, self.PETS).adjust({"cat": 0.5, "dog": 1.5})
        p = chance_of_dog(X[:200])
        expected, found = SCORED[shape](3 * p / (3 * p + 1 - p)), candidate.pyfunc.predict(X[:200])
        assert type(found) is type(expected)
        if isinstance(expected, dict):
            expected, found = (
                {key: list(values) for key, values in output.items()} for output in (expected, found)
            )
        pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected))

    def test_labels_that_do_not_follow_from_the_scores_are_refused(self, tmp_path):
        def by_rule(frame):
            return pd.DataFrame({"label": name(frame["a"]), "score": chance_of_dog(frame)})

        bench = Bench(save_function(by_rule, tmp_path / "base"), tmp_path, self.PETS)
        with pytest.raises(ModelError, match="follow from its probabilities on only"):
            bench.adjust({"cat": 0.5, "dog": 1.5})

    @pytest.mark.parametrize("pos_label", [0, 1])
    def test_a_threshold_is_kept_and_the_flavour_still_loads(self, pos_label, tmp_path):
        base = FixedThresholdClassifier(scaled(), threshold=0.3137, pos_label=pos_label).fit(*TRAIN)
        candidate, _ = bench_for(base, tmp_path).adjust(TRIPLE)
        adjusted = mlflow.sklearn.load_model(candidate.directory)
        np.testing.assert_array_equal(
            adjusted.predict(X) == pos_label, adjusted.predict_proba(X)[:, pos_label] >= 0.3137
        )
        assert adjusted.feature_names_in_.tolist() == ["a", "b"]

    def test_an_adjusted_model_can_be_a_base(self, bench, tmp_path):
        again = Bench(bench.adjust(TRIPLE)[0], tmp_path, HOLDOUT)
        assert moved(bench, again.adjust(TRIPLE)[0]) == pytest.approx(9)

    def test_a_weight_of_zero_drops_no_class(self, bench):
        assert moved(bench, bench.adjust({0: 1, 1: 0})[0]) == pytest.approx(0.01)
