import json
from functools import partial
from importlib import import_module

import mlflow.lightgbm
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
import sklearn
from mlflow.models import Model, infer_signature
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.steps.scoring import summarize_batch
from tests.support.classifiers import (
    HOLDOUT,
    REQUIREMENTS,
    TRAIN,
    TRIPLE,
    Bench,
    bench_for,
    draw,
    odds_factor,
    save_function,
    save_sklearn,
)
from tests.support.model_kinds import lightgbm_classifier, scaled
from tests.support.outputs import chance_of_dog

X, y = TRAIN


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return bench_for(
        scaled().fit(*TRAIN), tmp_path_factory.mktemp("bench"), input_example=X[:2], metadata={"team": "risk"}
    )


def test_a_model_trained_one_to_one_keeps_its_scale_and_its_recall_at_the_cut(tmp_path):
    train = draw(4000, [0.5, 0.5], seed=1, distance=2)
    natural = draw(60_000, [0.995, 0.005], seed=2, distance=2)
    base = save_sklearn(LogisticRegression().fit(*train), tmp_path / "base", train[0])
    bench = Bench(base, tmp_path, natural, threshold=0.9)
    doubled, ones = {0: 0.99 / 0.995, 1: 2}, {0: 1, 1: 1}

    for candidate, _ in (bench.refit(train, doubled), bench.adjust(doubled)):
        comparison = bench.judge(candidate, doubled)
        assert bench.moved(candidate) == pytest.approx(2, rel=0.05)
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
    assert built.effective_sample_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert built.warnings == ()
    json.dumps(vars(built), allow_nan=False)
    assert candidate.pyfunc.metadata.metadata == {"team": "risk"}
    pd.testing.assert_frame_equal(candidate.pyfunc.input_example, bench.base.pyfunc.input_example)


@pytest.mark.parametrize("signature", [{}, {"signature": False}])
def test_the_sample_weight_column_is_kept_and_is_no_feature(signature, tmp_path):
    own = np.where(y, 4.0, 1.0)
    base = LogisticRegression().fit(X if not signature else X.to_numpy(), y, sample_weight=own)
    bench = bench_for(base, tmp_path, **signature)
    candidate, _ = bench.refit((X.assign(exposure=own), y), TRIPLE, sample_weight="exposure")
    assert bench.moved(candidate) == pytest.approx(3, rel=0.05)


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


def test_holdout_rows_in_the_training_data_are_refused(bench):
    leaky = pd.concat([X, HOLDOUT[0][:500]]), np.r_[y, HOLDOUT[1][:500]]
    with pytest.raises(DataError, match="500 of the holdout's 2,000 rows"):
        bench.refit(leaky, TRIPLE)


def test_a_holdout_that_changed_since_it_was_measured_is_refused(bench, monkeypatch):
    monkeypatch.setitem(bench.shared, "rows", bench.write(X[:100], y[:100]))
    with pytest.raises(DataError, match="Clear the whole gate"):
        bench.judge(bench.base, TRIPLE)


def test_another_minor_version_is_refused_unless_allowed(tmp_path):
    save_sklearn(scaled().fit(*TRAIN), tmp_path / "base", X, pip_requirements=["scikit-learn==1.0.2"])
    metadata = Model.load(tmp_path / "base")
    metadata.flavors["sklearn"]["sklearn_version"] = "1.0.2"
    metadata.save(str(tmp_path / "base" / "MLmodel"))
    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, HOLDOUT)

    with pytest.raises(ModelError, match=rf"scikit-learn 1\.0\.2, but this worker has {sklearn.__version__}"):
        bench.refit(TRAIN, TRIPLE)

    refitted, built = bench.refit(TRAIN, TRIPLE, allow_version_mismatch=True)
    assert "1.0.2" in built.warnings[0]
    for file in ("requirements.txt", "conda.yaml"):
        assert f"scikit-learn=={sklearn.__version__}" in (refitted.directory / file).read_text()

    adjusted, _ = bench.adjust(TRIPLE)
    assert (tmp_path / "base/model.pkl").read_bytes() in (adjusted.directory / "model.pkl").read_bytes()
    assert bench.moved(adjusted) == pytest.approx(3)
    assert adjusted.pyfunc.metadata.flavors["sklearn"]["sklearn_version"] == "1.0.2"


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
    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, holdout)
    for candidate, _ in (bench.refit(train, TRIPLE), bench.adjust(TRIPLE)):
        assert bench.judge(candidate, TRIPLE).wins


def test_a_rebalanced_holdout_is_corrected_from_the_stated_mix(tmp_path):
    train, balanced = draw(20_000, [0.99, 0.01], seed=1), draw(2000, [0.5, 0.5], seed=2)
    fitted = LogisticRegression().fit(*train)
    base = save_sklearn(fitted, tmp_path / "base", X)
    bench = Bench(base, tmp_path, balanced, source_prevalence=[0.99, 0.01])
    tripled = {0: 0.97 / 0.99, 1: 3}
    comparison = bench.judge(bench.refit(train, tripled)[0], tripled)
    assert comparison.wins
    assert np.diff(comparison.offset) == pytest.approx(0, abs=0.15)
    assert comparison.figures["baseline_accuracy"] == pytest.approx(0.97)


@pytest.mark.parametrize("names", [["z", "a", "m"], ["2", "10", "1"], ["cat", "101", "007"]])
def test_renamed_classes_keep_their_estimates_and_their_correction_through_csv(names, tmp_path):
    def corrected(classes, folder):
        folder.mkdir()
        train, holdout = (draw(900, [0.5, 0.3, 0.2], seed=seed, classes=classes) for seed in (1, 2))
        base = save_sklearn(LogisticRegression(tol=1e-8).fit(*train), folder / "base", X)
        bench = Bench(base, folder, holdout, suffix=".csv")
        batch = bench.write(*draw(900, [0.2, 0.2, 0.6], seed=3, classes=classes))
        summary = summarize_batch(batch, base, bench.holdout.measurement)
        estimate = estimate_from_summary(bench.holdout, summary)
        weights = dict(zip(estimate.classes, estimate.weights, strict=True))
        served = bench.refit(train, weights)[0].pyfunc.predict(X)
        return [weights[label] for label in classes], [classes.index(label) for label in served]

    weights, served = corrected(names, tmp_path / "renamed")
    plain_weights, plain_served = corrected([0, 1, 2], tmp_path / "plain")
    assert weights == pytest.approx(plain_weights, rel=1e-3)
    assert served == plain_served


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.array(["bad", "good"])[y], r"\['bad', 'good'\].*\[0, 1\]"),
        (np.where(np.arange(len(y)) < 7, np.nan, y), r"\b7\b"),
    ],
)
def test_training_labels_that_are_foreign_or_missing_are_refused(bench, labels, message):
    with pytest.raises(DataError, match=message):
        bench.refit((X, labels), TRIPLE)


def test_a_step_from_the_parents_code_folder_is_kept(tmp_path, monkeypatch):
    (tmp_path / "house_steps.py").write_text("def doubled(X): return X * 2\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        fitted = make_pipeline(FunctionTransformer(import_module("house_steps").doubled), GaussianNB())
        bench = bench_for(fitted.fit(*TRAIN), tmp_path, code_paths=[str(tmp_path / "house_steps.py")])
    for candidate, _ in (bench.refit(TRAIN, TRIPLE), bench.adjust(TRIPLE)):
        assert (candidate.directory / "code" / "house_steps.py").is_file()
        assert bench.moved(candidate) == pytest.approx(3, rel=0.05)


def test_a_lone_score_of_the_first_class_is_not_corrected_backwards(tmp_path):
    base = save_function(chance_of_dog, tmp_path / "base")
    holdout, weights = draw(500, [0.5, 0.5], seed=2, classes=["legit", "fraud"]), {"legit": 0.5, "fraud": 1.5}
    misread = Bench(base, tmp_path, holdout)
    for step in (misread.adjust, partial(misread.refit, holdout), partial(misread.judge, base)):
        with pytest.raises(ModelError, match="pass positive_class='fraud'"):
            step(weights)

    (folder := tmp_path / "told").mkdir()
    candidate, _ = Bench(base, folder, holdout, positive_class="fraud").adjust(weights)
    assert odds_factor(chance_of_dog(X), candidate.pyfunc.predict(X)) == pytest.approx(3)
