import copy

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    BaggingClassifier,
    HistGradientBoostingClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from airflow_labelshift import fit_weighted
from airflow_labelshift.errors import DataError, ModelError
from tests.support.classifiers import draw, odds_factor
from tests.support.model_kinds import (
    MEMBERS,
    catboost_classifier,
    catboost_stopped,
    forest,
    lightgbm_classifier,
    lightgbm_stopped,
    scaled,
    xgboost_classifier,
    xgboost_stopped,
)

X, y = draw(1500, [0.8, 0.2], seed=0)
NAMES = np.array(["legit", "fraud"])[y]
FRESH, _ = draw(1000, [0.5, 0.5], seed=1)
TRIPLE = {0: 0.7, 1: 2.1}
ONES = {0: 1, 1: 1}


def moved(base, refit, column=1):
    return odds_factor(base.predict_proba(FRESH)[:, column], refit.predict_proba(FRESH)[:, column])


def balanced():
    return LogisticRegression(class_weight="balanced")


UNFITTED = {
    "nested pipeline": scaled(scaled()),
    "grid search": GridSearchCV(scaled(), {"logisticregression__C": [0.1, 1]}, cv=2),
    "search over class weights": GridSearchCV(LogisticRegression(), {"class_weight": ["balanced"]}, cv=2),
    "calibrated pipeline": CalibratedClassifierCV(scaled(balanced()), cv=2),
    "temperature": CalibratedClassifierCV(scaled(balanced()), cv=2, method="temperature"),
    "k-NN": KNeighborsClassifier(40),
    "balanced": balanced(),
    "balanced forest": forest(class_weight="balanced"),
    "balanced boosting": HistGradientBoostingClassifier(max_iter=40, max_depth=2, class_weight="balanced"),
    "balanced LightGBM": lightgbm_classifier(class_weight="balanced"),
    "balanced CatBoost": catboost_classifier(auto_class_weights="SqrtBalanced"),
    "balanced inside bagging": BaggingClassifier(balanced(), n_estimators=3, random_state=0),
    "balanced inside voting": VotingClassifier([("a", balanced()), ("b", "drop")], voting="soft"),
    "stacking": StackingClassifier(MEMBERS, cv=2, passthrough=True),
    "threshold": FixedThresholdClassifier(scaled(), threshold=0.3),
    "nearest centroid": NearestCentroid(priors="empirical"),
    "uniform prior": BernoulliNB(fit_prior=False),
}


@pytest.mark.parametrize("name", UNFITTED)
def test_the_odds_move_by_the_weights(name):
    base = clone(UNFITTED[name]).fit(X, NAMES)
    refit = fit_weighted(UNFITTED[name], X, NAMES, {"legit": 0.7, "fraud": 2.1})
    assert refit.classes_.tolist() == ["fraud", "legit"]
    assert moved(base, refit, column=0) == pytest.approx(3, rel=0.25)


@pytest.mark.parametrize("name", UNFITTED)
def test_weights_of_one_give_the_base(name):
    base = clone(UNFITTED[name]).fit(X, y)
    refit = fit_weighted(base, X, y, ONES)
    if name in ("temperature", "balanced inside bagging"):
        # Here the balance is kept by drawing rows, so the model is the base only up to that draw.
        assert moved(base, refit) == pytest.approx(1, rel=0.1)
    else:
        np.testing.assert_allclose(refit.predict_proba(FRESH), base.predict_proba(FRESH), atol=1e-6)


def test_it_is_scikit_learns_own_weighted_fit_whatever_the_scale_of_the_weights():
    expected = LogisticRegression().fit(X, y, sample_weight=np.where(y, 3, 0.5))
    for scale in (1, 1000):
        refit = fit_weighted(LogisticRegression(), X, y, {0: 0.5 * scale, 1: 3 * scale})
        np.testing.assert_allclose(refit.coef_, expected.coef_, rtol=1e-6)


def test_the_estimator_passed_in_is_left_alone():
    base = scaled(balanced()).fit(X, y)
    before = copy.deepcopy(base)
    fit_weighted(base, X * 2, y, TRIPLE)
    assert base[-1].class_weight == "balanced"
    np.testing.assert_array_equal(base.predict_proba(FRESH), before.predict_proba(FRESH))


def test_a_balance_is_kept_as_fixed_class_weights():
    assert fit_weighted(balanced(), X, y, TRIPLE).class_weight == pytest.approx({0: 0.625, 1: 2.5})


@pytest.mark.parametrize("estimator", [LogisticRegression(), balanced()])
def test_the_weights_go_on_top_of_the_users_row_weights(estimator):
    own = np.where(y, 0.25, 1.0)
    base = clone(estimator).fit(X, y, sample_weight=own)
    assert moved(base, fit_weighted(base, X, y, TRIPLE, sample_weight=own)) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("leaf", [1, 15])
def test_a_forest_balanced_by_subsample_keeps_its_scale(leaf):
    base = forest(class_weight="balanced_subsample", min_samples_leaf=leaf).fit(X, NAMES)
    assert moved(base, fit_weighted(base, X, NAMES, {"legit": 1, "fraud": 1})) == pytest.approx(1, rel=0.05)
    assert 1.7 < moved(base, fit_weighted(base, X, NAMES, {"legit": 2.1, "fraud": 0.7})) < 4


def test_metadata_routing_may_be_on():
    with config_context(enable_metadata_routing=True):
        base = clone(UNFITTED["calibrated pipeline"]).fit(X, y)
        assert moved(base, fit_weighted(base, X, y, TRIPLE)) == pytest.approx(3, rel=0.1)


def test_what_was_tuned_is_kept():
    search = GridSearchCV(LogisticRegression(), {"C": [1e-3, 1]}, cv=2)
    base = TunedThresholdClassifierCV(search, cv=2, thresholds=20).fit(X, y)
    refit = fit_weighted(base, X, y, TRIPLE)
    assert refit.best_threshold_ == base.best_threshold_
    assert base.estimator_.best_params_["C"] == refit.estimator_.best_estimator_.C
    assert refit.predict(FRESH).mean() > base.predict(FRESH).mean() + 0.1


def test_a_fully_grown_forest_moves_although_its_leaves_are_pure():
    base = forest(min_samples_leaf=1).fit(X, y)
    assert 1.5 < moved(base, fit_weighted(base, X, y, TRIPLE)) < 5


def test_a_frozen_estimator_is_not_silently_returned_as_it_was():
    base = FrozenEstimator(LogisticRegression().fit(X, y))
    assert moved(base, fit_weighted(base, X, y, TRIPLE)) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("estimator", [LogisticRegression(), forest(), KNeighborsClassifier(), GaussianNB()])
def test_a_weight_of_zero_drops_no_class(estimator):
    X, y = draw(600, [0.5, 0.3, 0.2], seed=0, distance=4)
    refit = fit_weighted(estimator, X, y, {0: 2, 1: 0, 2: 0})
    assert refit.classes_.tolist() == [0, 1, 2]
    assert (refit.predict_proba(X).max(axis=0) > 0).all()


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_matrix, lambda X: X.to_numpy().tolist()])
def test_any_container_can_be_resampled(convert):
    refit = fit_weighted(KNeighborsClassifier(), convert(X), list(y), {False: 0.5, True: 1})
    assert refit.n_samples_fit_ == 300 + 1200 / 2


@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_an_early_stop_is_kept_as_the_number_of_trees():
    base = lightgbm_stopped(X, y)
    assert fit_weighted(base, X, y, TRIPLE).booster_.num_trees() == base.best_iteration_ < 100
    base = xgboost_stopped(X, y)
    assert (
        fit_weighted(base, X, y, TRIPLE).get_booster().num_boosted_rounds() == base.best_iteration + 1 < 100
    )
    text, labels = draw(1500, [0.8, 0.2], seed=0, text=True)
    base = catboost_stopped(text, labels)
    assert fit_weighted(base, text, labels, TRIPLE).tree_count_ == base.tree_count_ < 100


def test_an_unfitted_booster_that_stops_early_needs_no_validation_set():
    stopping = {"n_estimators": 500, "early_stopping_rounds": 3}
    assert fit_weighted(lightgbm_classifier(**stopping), X, y, TRIPLE).booster_.num_trees() < 200
    assert fit_weighted(xgboost_classifier(**stopping), X, y, TRIPLE).n_estimators < 200
    assert (
        fit_weighted(catboost_classifier(iterations=500, early_stopping_rounds=3), X, y, TRIPLE).tree_count_
        < 200
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"n_estimators": 7, "max_depth": 2, "learning_rate": 0.05},
        {"n_estimators": 20, "max_depth": 1, "learning_rate": 0.3},
        {
            "n_estimators": 12,
            "max_depth": 4,
            "learning_rate": 0.125,
            "reg_lambda": 5,
            "reg_alpha": 0.5,
            "scale_pos_weight": 4,
        },
    ],
)
def test_xgboost_from_its_own_file_keeps_depth_rate_and_tree_count(settings, tmp_path):
    original = xgboost_classifier(**settings).fit(X, y)
    original.save_model(tmp_path / "model.ubj")
    loaded = xgboost.XGBClassifier()
    loaded.load_model(tmp_path / "model.ubj")
    with pytest.warns(UserWarning, match="subsample, gamma and constraints, are lost"):
        refit = fit_weighted(loaded, X, y, ONES)
    assert {name: refit.get_params()[name] for name in settings} == settings
    np.testing.assert_allclose(refit.predict_proba(FRESH), original.predict_proba(FRESH), atol=1e-5)


def test_lightgbm_keeps_the_categorical_features_it_was_told_of():
    codes = X.assign(shop=(y + np.arange(len(y))) % 5).to_numpy()
    base = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1).fit(
        codes, y, categorical_feature=[2]
    )
    assert fit_weighted(base, codes, y, TRIPLE).booster_.params["categorical_column"] == [2]


def test_a_selector_by_dtype_keeps_a_category_that_is_now_text():
    text, labels = draw(300, [0.8, 0.2], seed=0, text=True)
    columns = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_include="category")), ("passthrough", ["a"])
    )
    base = make_pipeline(columns, LogisticRegression()).fit(text.astype({"shop": "category"}), labels)
    assert fit_weighted(base, text, labels, TRIPLE)[-1].n_features_in_ == 3


@pytest.mark.filterwarnings("ignore:The base was calibrated on separate rows")
def test_a_booster_that_stopped_early_and_was_then_calibrated_is_refitted():
    base = CalibratedClassifierCV(FrozenEstimator(xgboost_stopped(X, y))).fit(*draw(1500, [0.8, 0.2], seed=2))
    assert moved(base, fit_weighted(base, X, y, TRIPLE)) == pytest.approx(3, rel=0.25)


def test_a_class_that_accepts_weights_and_drops_them_is_refused():
    class Careful(GaussianNB):
        pass

    class Careless(GaussianNB):
        def fit(self, X, y, sample_weight=None):
            return super().fit(X, y)

    assert moved(GaussianNB().fit(X, y), fit_weighted(Careful(), X, y, TRIPLE)) == pytest.approx(3)
    with pytest.raises(ModelError, match="same model with and without"):
        fit_weighted(scaled(Careless()), X, y, TRIPLE)


class Undersampler(BaseEstimator):
    """Follows imbalanced-learn's protocol: the rows are changed in training only."""

    def fit_resample(self, X, y):
        kept = np.concatenate([np.flatnonzero(y == label)[: np.bincount(y).min()] for label in (0, 1)])
        return X.iloc[kept], y[kept]


def test_the_weights_go_on_top_of_a_sampler_in_the_pipeline():
    base = LogisticRegression().fit(*Undersampler().fit_resample(X, y))
    refit = fit_weighted(make_pipeline(Undersampler(), LogisticRegression()), X, y, TRIPLE)
    assert moved(base, refit[-1]) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": {0: 1}}, DataError, r"labels \[0\], but the data has the classes \[0, 1\]"),
        ({"weights": {0: 1, 1: 1, 2: 1}}, DataError, "each weight needs rows of its class"),
        ({"weights": {0: 1, 1: -2}}, DataError, "holds -2.0"),
        ({"weights": {0: 1, 1: np.nan}}, DataError, "holds nan"),
        ({"weights": {0: 0, 1: 0}}, DataError, "0 everywhere"),
        ({"weights": [1, 2]}, DataError, "pass a mapping"),
        ({"y": y[:5]}, DataError, "1500 rows"),
        ({"y": np.where(y, np.nan, 0)}, DataError, "300 missing labels"),
        ({"y": pd.Series(NAMES).where(y == 0)}, DataError, "missing labels"),
        ({"sample_weight": 1 - y}, DataError, r"every row of the classes \[1\]"),
        ({"sample_weight": [1, 2]}, DataError, r"shape \(2,\)"),
        ({"estimator": GaussianNB().fit(X[:3], [0, 1, 2])}, DataError, "must keep every class"),
        ({"estimator": scaled(LinearRegression())}, ModelError, "is a regressor"),
        ({"estimator": object()}, ModelError, "Pass train_fn"),
        ({"X": X.assign(a="text")}, ModelError, "could not convert string"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    arguments = {"estimator": LogisticRegression(), "X": X, "y": y, "weights": TRIPLE} | change
    with pytest.raises(error, match=message):
        fit_weighted(**arguments)
