import lightgbm
import mlflow.lightgbm
import mlflow.xgboost
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from scipy.special import expit
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from airflow_labelshift.errors import DataError, LabelShiftError, ModelError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.predictions import Measurement
from tests.support.classifiers import REQUIREMENTS, draw, save_function, save_sklearn
from tests.support.model_kinds import lightgbm_classifier, scaled, xgboost_classifier
from tests.support.outputs import CLASSES, LABEL_ONLY, SCORED, chance_of_dog

X, y = draw(300, [0.6, 0.4], seed=0)
X["visits"] = np.arange(300) % 7
FITTED = LogisticRegression().fit(X, y)


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    return save_sklearn(FITTED, tmp_path_factory.mktemp("signed"), X)


@pytest.mark.parametrize("name", SCORED)
def test_probabilities_are_found_in_any_output_and_never_counted_as_labels(name, tmp_path):
    model = save_function(lambda frame: SCORED[name](chance_of_dog(frame)), tmp_path)
    np.testing.assert_allclose(
        model.predict(X).to_predictions(Measurement(CLASSES)).scores[:, 1], chance_of_dog(X), atol=1e-6
    )


@pytest.mark.parametrize("name", LABEL_ONLY)
def test_labels_are_found_in_any_output(name, tmp_path):
    model = save_function(lambda frame: LABEL_ONLY[name](chance_of_dog(frame)), tmp_path)
    predictions = model.predict(X).to_predictions(Measurement(CLASSES))
    assert predictions.scores is None
    np.testing.assert_array_equal(predictions.predicted, chance_of_dog(X) > 0.5)


def test_a_lone_column_with_pandas_default_name_is_the_positive_score(tmp_path):
    model = save_function(lambda frame: pd.DataFrame(chance_of_dog(frame)), tmp_path)
    np.testing.assert_allclose(
        model.predict(X).to_predictions(Measurement((0, 1))).scores[:, 1], chance_of_dog(X)
    )
    np.testing.assert_allclose(
        model.predict(X).to_predictions(Measurement((0, 1), positive_class=0)).scores[:, 0], chance_of_dog(X)
    )


def test_a_chunk_of_only_zeros_and_ones_is_read_as_the_others_were(tmp_path):
    model = save_function(lambda frame: frame["a"].to_numpy(), tmp_path)
    certain = pd.DataFrame({"a": [0.0, 1.0]})
    assert model.predict(certain).scores is None
    assert LocalScorer(tmp_path).predict(certain, scored=True).scores.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda frame: frame["a"] * 10, "regressor, or its logits"),
        (lambda frame: frame[["a", "b"]].to_numpy(), "(?i)logits"),
        (lambda frame: (frame[["a", "b"]] > 0).to_numpy(dtype=int), "multi-label"),
        (lambda frame: np.full((len(frame), 4), 0.25), "4 probability columns"),
        (lambda frame: expit(frame["a"]).where(frame["a"] > 0), "(?i)nan"),
        (lambda frame: ["cat"], "1 predictions for 300 rows"),
        (lambda frame: ["cow"] * len(frame), r"\['cow'\].*\['cat', 'dog'\]"),
        (lambda frame: pd.DataFrame({"shop": "u", "note": "v"}, index=frame.index), "none can be read"),
        (lambda frame: frame["absent"], "KeyError: 'absent'"),
    ],
)
def test_output_that_is_no_classification_is_refused(answer, message, tmp_path):
    with pytest.raises(LabelShiftError, match=message):
        save_function(answer, tmp_path).predict(X).to_predictions(Measurement(CLASSES))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled(LinearRegression()).fit(X, y), "is a regressor"),
        (KNeighborsClassifier().fit(X, np.c_[y, 1 - y]), "multi-label"),
        (OneVsRestClassifier(LogisticRegression()).fit(X, np.c_[y, X["a"] > 0]), "multi-label"),
    ],
)
def test_a_model_that_is_no_classifier_is_refused_on_loading(model, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        save_sklearn(model, tmp_path, X)


def test_a_folder_that_holds_no_model_is_refused(tmp_path):
    with pytest.raises(ModelError, match="MLmodel"):
        LocalScorer(tmp_path)


@pytest.mark.parametrize("options", [{}, {"signature": False}, {"pyfunc_predict_fn": "predict_proba"}])
def test_extra_and_reordered_columns_give_the_predictions_of_serving(options, tmp_path):
    model = save_sklearn(FITTED, tmp_path, X, **options)
    output = model.predict(X.assign(label=y, note="x").iloc[:, ::-1])
    assert (model.columns, model.classes) == (["a", "b", "visits"], (0, 1))
    np.testing.assert_allclose(output.scores, FITTED.predict_proba(X))
    np.testing.assert_array_equal(output.labels, FITTED.predict(X))


def test_columns_are_cast_as_a_server_casts_a_request(signed):
    whole = X.round()
    swapped = whole.astype({"a": "int64", "b": "Float32", "visits": "float64"})
    assert signed.types == {"a": "float", "b": "float", "visits": "integer"}
    np.testing.assert_allclose(signed.predict(swapped).scores, FITTED.predict_proba(whole))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (X.drop(columns="b"), r"needs the columns \['b'\]"),
        (X.assign(visits=X["visits"].where(X.index > 2)), "'visits' has 3 missing values"),
        (X.assign(visits=0.5), "'visits' holds float64"),
        (X.assign(a="secret"), "'a' holds"),
    ],
)
def test_data_that_serving_would_refuse_is_refused_by_column(signed, frame, message):
    with pytest.raises(DataError, match=message) as caught:
        signed.predict(frame)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("options", [{}, {"signature": False}])
def test_a_model_fitted_on_an_array_takes_just_its_features(options, tmp_path):
    array = X.to_numpy(dtype="float32")
    fitted = LogisticRegression().fit(array, y)
    model = save_sklearn(fitted, tmp_path, array, **options)
    np.testing.assert_allclose(model.predict(X).scores, fitted.predict_proba(array), atol=1e-5)
    with pytest.raises(DataError, match="Supply just the features"):
        model.predict(X.assign(label=y))


def test_a_text_pipeline_takes_one_column(tmp_path):
    texts = pd.Series(["good film", "bad film"] * 5)
    fitted = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, [1, 0] * 5)
    model = save_sklearn(fitted, tmp_path, texts, signature=False)
    assert model.predict(texts.to_frame("review")).labels.tolist() == [1, 0] * 5


def test_labels_are_the_models_own_where_it_has_a_threshold(tmp_path):
    fitted = FixedThresholdClassifier(LogisticRegression(), threshold=0.1).fit(X, y)
    np.testing.assert_array_equal(save_sklearn(fitted, tmp_path, X).predict(X).labels, fitted.predict(X))


def test_scores_follow_the_classes_asked_for(signed):
    np.testing.assert_allclose(
        signed.predict(X).to_predictions(Measurement((True, False))).scores, FITTED.predict_proba(X)[:, ::-1]
    )


def test_a_class_that_the_holdout_lacks_is_named(tmp_path):
    X, y = draw(90, [1 / 3] * 3, seed=0, classes=["z", "a", "m"])
    with pytest.raises(ModelError, match=r"needs rows labelled \['m'\]"):
        save_sklearn(LogisticRegression().fit(X, y), tmp_path, X).predict(X).to_predictions(
            Measurement(("a", "z"))
        )


@pytest.mark.parametrize(
    ("flavor", "estimator"),
    [(mlflow.lightgbm, lightgbm_classifier()), (mlflow.xgboost, xgboost_classifier(enable_categorical=True))],
)
def test_a_booster_trained_on_categories_reads_text_in_any_chunk(flavor, estimator, tmp_path):
    text, y = draw(600, [0.5, 0.5], seed=0, distance=0.2, text=True)
    categories = text.astype({"shop": "category"})
    estimator.fit(categories, y)
    flavor.save_model(estimator, tmp_path, signature=infer_signature(text), pip_requirements=REQUIREMENTS)
    web = text["shop"] == "web"
    np.testing.assert_allclose(
        LocalScorer(tmp_path).predict(text[web]).scores, estimator.predict_proba(categories[web])
    )


def test_lightgbm_finds_columns_whose_spaces_it_replaced(tmp_path):
    spaced = X.rename(columns={"a": "unit price"})
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(spaced, y), 3)
    mlflow.lightgbm.save_model(booster, tmp_path, pip_requirements=REQUIREMENTS)
    scores = (
        LocalScorer(tmp_path)
        .predict(spaced.iloc[:, ::-1])
        .to_predictions(Measurement((0, 1), positive_class=0))
        .scores
    )
    np.testing.assert_allclose(scores[:, 1], booster.predict(spaced))


def test_a_failing_model_is_reported_with_the_columns_that_it_was_given(tmp_path):
    model = save_sklearn(FITTED, tmp_path, X, signature=False)
    with pytest.raises(ModelError, match="The model failed") as failure:
        model.predict(X.assign(visits="many", label=y))
    assert str(list(X.columns)) in str(failure.value)
