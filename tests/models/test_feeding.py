"""A model must see its rows as it saw them in training, and its answer be read as it meant it."""

import mlflow.xgboost
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from airflow_labelshift import estimate_shift, fit_weighted
from airflow_labelshift.data import open_files
from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.models import inputs
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.steps.scoring import summarize_batch
from tests.support.classifiers import HOLDOUT, REQUIREMENTS, TRAIN, TRIPLE, Bench, draw, save_sklearn
from tests.support.model_kinds import catboost_classifier, lightgbm_classifier, xgboost_classifier

X, y = TRAIN


def at_night(frame):
    return pd.DataFrame({"a": frame["a"], "night": frame["at"].dt.hour < 5})


def timed():
    hours = np.where(np.random.default_rng(0).random(len(y)) < 0.1 + 0.6 * y, 2, 14)
    return X[["a"]].assign(at=pd.Timestamp("2026-01-05", tz="America/New_York") + pd.to_timedelta(hours, "h"))


def by_code(frame):
    return pd.DataFrame({"a": frame["a"], "grade": frame["grade"].cat.codes})


def graded():
    grades = np.where(X["b"] > 1, "high", np.where(X["b"] > 0, "mid", "low"))
    return X[["a"]].assign(grade=pd.Categorical(grades, ["low", "mid", "high"], ordered=True))


@pytest.mark.parametrize(
    ("prepare", "rows"), [(at_night, timed), (by_code, graded)], ids=["zones", "categories"]
)
def test_no_cast_changes_what_a_model_sees(prepare, rows, tmp_path):
    train, frame = (rows()[:1000], y[:1000]), rows()[1000:]
    fitted = make_pipeline(FunctionTransformer(prepare), LogisticRegression()).fit(*train)
    bench = Bench(save_sklearn(fitted, tmp_path / "base", frame), tmp_path, (frame, y[1000:]))

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame))
    refitted, _ = bench.refit(train, {0: 1, 1: 1})
    np.testing.assert_allclose(refitted.predict(frame).scores, fitted.predict_proba(frame))


def test_a_way_of_feeding_that_changes_the_predictions_is_caught(tmp_path, monkeypatch):
    frame = timed()
    fitted = make_pipeline(FunctionTransformer(at_night), LogisticRegression()).fit(frame, y)
    model = save_sklearn(fitted, tmp_path, frame)
    # The fault to catch: a cast that nobody knows to be lossy.
    monkeypatch.setattr(inputs, "lossy_columns", lambda frame: ([], []))

    with pytest.raises(ModelError, match=r"predicts otherwise for \d+ of 500 rows"):
        model.predict(frame)


@pytest.mark.parametrize(
    "first",
    [
        make_union(TfidfVectorizer(), TfidfVectorizer(analyzer="char")),
        make_pipeline(FunctionTransformer(lambda texts: [text.upper() for text in texts]), TfidfVectorizer()),
    ],
    ids=["union", "function"],
)
def test_any_pipeline_that_takes_one_column_of_text_works(first, tmp_path):
    texts = pd.Series(np.where(X["a"] > 0.6, "win cash", "see you") + np.where(X["b"] > 0.6, " now", " soon"))
    fitted, frame = make_pipeline(first, LogisticRegression()).fit(texts, y), texts.to_frame("text")
    bench = Bench(save_sklearn(fitted, tmp_path / "base", texts, signature=False), tmp_path, (frame, y))

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(texts))
    for corrected, _ in (bench.adjust(TRIPLE), bench.refit((frame, y), TRIPLE)):
        assert corrected.predict(frame).scores[:, 1].mean() > fitted.predict_proba(texts)[:, 1].mean() + 0.1


def test_classes_name_the_codes_that_a_model_was_trained_on(tmp_path):
    names = ["low", "mid", "high"]
    rows, codes = draw(900, [0.5, 0.3, 0.2], seed=1)
    known, known_codes = draw(900, [0.5, 0.3, 0.2], seed=2)
    fitted, labelled = xgboost_classifier().fit(known, known_codes), (rows, np.array(names)[codes])
    mlflow.xgboost.save_model(fitted, tmp_path / "base", pip_requirements=REQUIREMENTS)
    base = LocalScorer(tmp_path / "base")

    with pytest.raises(DataError, match="pass classes in the order of their codes"):
        Bench(base, tmp_path, labelled)
    bench = Bench(base, tmp_path, labelled, classes=names)

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(rows))
    weights = {"low": 0.5, "mid": 0.5, "high": 3}
    for corrected, _ in (bench.adjust(weights), bench.refit((known, np.array(names)[known_codes]), weights)):
        assert corrected.classes == (0, 1, 2)
        assert corrected.predict(rows).scores[:, 2].mean() > 0.3


def test_the_array_functions_read_one_column_as_the_positive_score():
    fitted = LogisticRegression().fit(X, y)
    known, new = (
        fitted.predict_proba(rows)[:, 1] for rows in (HOLDOUT[0], draw(2000, [0.5, 0.5], seed=3)[0])
    )
    true_rate, false_rate = ((known[HOLDOUT[1] == label] >= 0.3).mean() for label in (1, 0))

    estimate = estimate_shift(HOLDOUT[1], known, new, threshold=0.3, method="bbse")

    assert estimate.prevalence[1] == pytest.approx(
        ((new >= 0.3).mean() - false_rate) / (true_rate - false_rate)
    )


WRAPPERS = {
    "calibrator": lambda booster: CalibratedClassifierCV(booster, cv=2),
    "search": lambda booster: GridSearchCV(booster, {"learning_rate": [0.2]}, cv=2),
    "pipeline": lambda booster: Pipeline([("trees", booster)]),
    "calibrated pipeline": lambda booster: CalibratedClassifierCV(Pipeline([("trees", booster)]), cv=2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("booster", "option"),
    [(lightgbm_classifier, "categorical_feature"), (catboost_classifier, "cat_features")],
)
def test_a_wrapped_booster_keeps_the_categories_that_its_fit_was_told_of(wrapper, booster, option):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": random.integers(40, size=1500), "amount": random.normal(size=1500)})
    labels = (random.logistic(size=1500) < random.normal(0, 2, 40)[frame["shop"]]).astype(int)
    told = {"trees__" * ("pipeline" in wrapper) + option: [0]}
    base = WRAPPERS[wrapper](booster()).fit(frame, labels, **told)

    refitted = fit_weighted(base, frame, labels, {0: 1, 1: 1})

    np.testing.assert_allclose(refitted.predict_proba(frame), base.predict_proba(frame), atol=1e-6)


def test_a_model_whose_library_has_moved_on_names_both_versions_and_the_way_out(tmp_path):
    save_sklearn(make_pipeline(LogisticRegression()).fit(X, y), tmp_path, X)
    description = tmp_path / "MLmodel"
    description.write_text(description.read_text().replace(sklearn.__version__, "1.5.2"))
    (tmp_path / "model.pkl").write_bytes(b"csklearn.compose._column_transformer\n_Gone\n.")

    with pytest.raises(
        ModelError, match=f"scikit-learn 1.5.2, but this worker has {sklearn.__version__}.*environment="
    ):
        LocalScorer(tmp_path)


def in_new_york(frame):
    return at_night(frame.assign(at=frame["at"].dt.tz_convert("America/New_York")))


@pytest.mark.parametrize("prepare", [at_night, in_new_york])
@pytest.mark.parametrize("days", [1, 200], ids=["one offset", "summer time too"])
def test_offsets_in_a_text_file_keep_both_the_hour_and_the_instant(prepare, days, tmp_path, caplog):
    frame = timed()
    frame["at"] += pd.to_timedelta(np.arange(len(y)) % days, "D")
    fitted = make_pipeline(FunctionTransformer(prepare), LogisticRegression()).fit(frame, y)

    bench = Bench(save_sklearn(fitted, tmp_path / "base", frame), tmp_path, (frame, y), suffix=".csv")

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame))
    assert ("depend on the zone of ['at']" in caplog.text) == (prepare is at_night)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_missing_text_is_spelled_as_the_encoder_knows_it(gap, tmp_path):
    shops = np.array(["web", "store", gap], dtype=object)[np.where(X["a"] > 1, 2, X["b"] > 0)]
    frame = X[["b"]].assign(shop=pd.Series(shops, dtype=object))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["shop"]), remainder="passthrough"
    )
    fitted = make_pipeline(columns, LogisticRegression()).fit(frame, y)

    bench = Bench(save_sklearn(fitted, tmp_path / "base", frame), tmp_path, (frame, y))

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame))


def test_wrappers_around_text_pipelines_and_catboost_are_measured(tmp_path):
    texts = pd.Series(np.where(X["a"] > 0.6, "win cash", "see you"))
    reader = CalibratedClassifierCV(make_pipeline(TfidfVectorizer(), LogisticRegression()), cv=2).fit(
        texts, y
    )
    frame = X.assign(shop=np.arange(len(y)) % 7)
    booster = CalibratedClassifierCV(catboost_classifier(), cv=2).fit(frame, y, cat_features=["shop"])

    for name, fitted, rows in (("text", reader, texts), ("codes", booster, frame)):
        model = save_sklearn(fitted, tmp_path / name, rows, signature=False)
        np.testing.assert_allclose(model.predict(pd.DataFrame(rows)).scores, fitted.predict_proba(rows))


def beside_a_linear_model(booster):
    return VotingClassifier([("trees", booster), ("linear", LogisticRegression())], voting="soft")


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), beside_a_linear_model], ids=[*WRAPPERS, "vote"])
def test_a_wrapped_lightgbm_reads_columns_that_have_spaces(wrap, tmp_path):
    frame = X.set_axis(["order amount", "orders_per hour"], axis=1)
    fitted = wrap(lightgbm_classifier()).fit(frame, y)
    model = save_sklearn(fitted, tmp_path / "base", frame, signature=False)

    bench = Bench(model, tmp_path, (frame.assign(other=1).iloc[:, ::-1], y), suffix=".csv")

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame))


def encoding(name):
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    return make_pipeline(make_column_transformer((encoder, [name])), LogisticRegression())


CATEGORY_READERS = {
    "lightgbm": lambda name: lightgbm_classifier(),
    "calibrated": lambda name: CalibratedClassifierCV(lightgbm_classifier(), cv=2),
    "xgboost": lambda name: xgboost_classifier(enable_categorical=True),
    "histogram": lambda name: HistGradientBoostingClassifier(max_iter=5),
    "encoder": encoding,
}


def with_merchants(codes, name):
    return X[["a"]].assign(**{name: pd.Categorical.from_codes(np.digitize(X["b"], [0, 1]), codes)})


@pytest.mark.parametrize("name", ["merchant", "merchant code"])
@pytest.mark.parametrize("reader", CATEGORY_READERS)
def test_categories_made_of_digits_are_the_same_through_csv(reader, name, tmp_path):
    frame = with_merchants(["007", "5411", "5812"], name)
    fitted = CATEGORY_READERS[reader](name).fit(frame, y)
    model = save_sklearn(fitted, tmp_path / "base", frame, signature=False)

    bench = Bench(model, tmp_path, (frame, y), suffix=".csv")

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("reader", CATEGORY_READERS)
def test_text_among_categories_that_are_numbers_is_read_or_refused_by_column(reader, tmp_path):
    frame = with_merchants([1, 2, 4], "merchant")
    fitted = CATEGORY_READERS[reader]("merchant").fit(frame, y)
    model = save_sklearn(fitted, tmp_path, frame, signature=False)
    texts = frame.astype({"merchant": str})

    np.testing.assert_allclose(model.predict(texts).scores, fitted.predict_proba(frame), atol=1e-6)
    with pytest.raises(DataError, match="'merchant' holds text that is no number"):
        model.predict(texts.replace({"merchant": {"4": "4+"}}))


def test_a_number_that_could_be_either_of_two_categories_is_refused(tmp_path):
    frame = with_merchants(["007", "7", "8"], "merchant")
    model = save_sklearn(lightgbm_classifier().fit(frame, y), tmp_path, frame, signature=False)

    with pytest.raises(DataError, match="'merchant' holds numbers"):
        model.predict(frame.assign(merchant=7))


FLAG, DAYS = [False, None, True], list(pd.date_range("2026-01-01", periods=3))


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize(
    ("reader", "values", "has_signature"),
    [
        ("encoder", FLAG, False),
        ("encoder", FLAG, True),
        ("lightgbm", FLAG, True),
        ("encoder", [1, None, 4], False),
        ("xgboost", [1, None, 4], False),
        ("encoder", DAYS, False),
        ("histogram", DAYS, False),
    ],
)
def test_categories_of_any_type_are_matched_in_any_format(reader, values, has_signature, suffix, tmp_path):
    column = pd.Series([values[code] for code in np.digitize(X["b"], [0, 1])], dtype=object)
    frame = X[["a"]].assign(kind=column if reader == "encoder" else column.astype("category"))
    fitted = CATEGORY_READERS[reader]("kind").fit(frame, y)
    model = save_sklearn(fitted, tmp_path / "base", frame, **({} if has_signature else {"signature": False}))

    bench = Bench(model, tmp_path, (frame, y), suffix=suffix)

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame), atol=1e-6)


def catboost_on(values, folder, wrap=lambda booster: booster):
    kinds = pd.Series(values)[np.digitize(X["b"], [0, 1][: len(values) - 1])]
    frame = X[["a"]].assign(kind=kinds.to_numpy())
    fitted = wrap(catboost_classifier(cat_features=["kind"])).fit(frame, y)
    return frame, fitted, save_sklearn(fitted, folder / "base", frame, signature=False)


@pytest.mark.parametrize(
    ("learnt", "written"),
    [
        (["false", "true"], None),
        (["False", "True"], None),
        (["FALSE", "TRUE"], None),
        (["false", "true", "TRUE"], None),
        (["007", "7", "8"], None),
        (["1.0", "1.50", "2"], None),
        (["1", "NA", "2"], None),
        (["+1", "+44", "+49"], None),
        ([False, True], None),
        ([False, True], ["false", "true"]),
        ([7, 8, 9], ["007", "8.0", "9"]),
    ],
    ids=str,
)
def test_catboost_gets_the_categories_of_a_csv_as_it_learnt_them(learnt, written, tmp_path):
    frame, fitted, model = catboost_on(learnt, tmp_path)
    rows = frame.assign(kind=frame["kind"].map(dict(zip(learnt, written or learnt, strict=True))))

    bench = Bench(model, tmp_path, (rows, y), suffix=".csv")

    np.testing.assert_allclose(bench.holdout.predictions.scores, fitted.predict_proba(frame))


@pytest.mark.parametrize("values", [["false", "true"], ["False", "True"], [False, True]], ids=str)
def test_catboost_behind_other_steps_is_scored_and_trained_on_its_own_flags(values, tmp_path):
    def train(rows, labels, weights):
        assert rows["kind"].tolist() == frame["kind"].tolist()
        return fitted

    frame, fitted, model = catboost_on(
        values, tmp_path, lambda last: make_pipeline(FunctionTransformer(), last)
    )

    bench = Bench(model, tmp_path, (frame.assign(a=X["a"] + 0.01), y), suffix=".csv")

    np.testing.assert_allclose(
        bench.holdout.predictions.scores, fitted.predict_proba(frame.assign(a=X["a"] + 0.01))
    )
    bench.refit((frame, y), TRIPLE, train_fn=train)


def test_flags_that_are_text_in_parquet_are_the_same_values_in_a_csv(tmp_path):
    frame, _, model = catboost_on(["false", "true"], tmp_path)
    holdout = Bench(model, tmp_path, (frame, y)).holdout
    frame.to_csv(tmp_path / "batch.csv", index=False)

    batch = summarize_batch(
        open_files(tmp_path / "batch.csv"), model, holdout.measurement, columns=holdout.columns
    )

    np.testing.assert_array_equal(batch.columns.counts, holdout.columns.counts.sum(axis=1))


def test_two_spellings_of_which_catboost_knows_one_are_refused(tmp_path):
    frame, _, model = catboost_on([7, 8, 9], tmp_path)

    with pytest.raises(DataError, match=r"'kind' spells a category in several ways, such as '0\d'"):
        model.predict(frame.assign(kind=np.where(X["a"] > 0, "0", "") + frame["kind"].astype(str)))


def coded_beside_a_category(frame):
    return by_code(frame).assign(shop=frame["shop"])


@pytest.mark.parametrize("is_boosted", [False, True])
def test_text_is_refused_where_a_model_reads_the_codes_of_categories(is_boosted, tmp_path):
    frame = graded().assign(shop=pd.Categorical(np.where(X["a"] > 0, "web", "store")))
    steps = (
        (coded_beside_a_category, lightgbm_classifier()) if is_boosted else (by_code, LogisticRegression())
    )
    fitted = make_pipeline(FunctionTransformer(steps[0]), steps[1]).fit(frame, y)
    base = save_sklearn(fitted, tmp_path / "base", frame)

    with pytest.raises((DataError, ModelError), match="order of the categories" if is_boosted else r"\.cat"):
        Bench(base, tmp_path, (frame, y), suffix=".csv")
