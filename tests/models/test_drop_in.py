"""Every loader and method of the base gives corrected answers on its adjusted model, or none is made."""

import mlflow
import numpy as np
import pandas as pd
import pytest
import skops.io
from mlflow.models import infer_signature
from scipy.special import logit, softmax
from sklearn.base import clone
from sklearn.ensemble import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    StackingClassifier,
)
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from airflow_labelshift.correction.transforms import BySegment, ClassWeights
from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.predictions import Measurement
from tests.support.classifiers import REQUIREMENTS, TRAIN, Bench, draw, save_function, save_sklearn
from tests.support.model_kinds import catboost_classifier, lightgbm_classifier, onnx_graph, xgboost_classifier

y = TRAIN[1]
X = TRAIN[0].assign(region=np.arange(len(y)) % 3)
TRIPLE = ClassWeights((1.0, 3.0))
BY_REGION = BySegment(TRIPLE, {"2": ClassWeights((2.0, 1.0))})
MOVES = {
    "uniform": (TRIPLE, np.log(3)),
    "by segment": (BY_REGION, np.log(np.where(X["region"] == 2, 0.5, 3))),
}


def adjusted(base, transform):
    path = base.directory.with_name("adjusted")
    base.adjust(path, transform, Measurement((0, 1), segment="region"), X)
    return str(path)


def assert_moved(before, after, by):
    before, after = (logit(each[:, 1]) if each.ndim == 2 else each for each in (before, after))
    np.testing.assert_allclose(after - before, by, atol=1e-3)


@pytest.mark.parametrize("serialization", ["cloudpickle", "skops"])
@pytest.mark.parametrize(
    "last", [LogisticRegression(), HistGradientBoostingClassifier(max_iter=5)], ids=["linear", "trees"]
)
@pytest.mark.parametrize("kind", MOVES)
def test_every_way_into_a_search_over_a_pipeline_is_corrected(kind, last, serialization, tmp_path):
    steps = Pipeline([("scale", StandardScaler()), ("last", last)])
    base = GridSearchCV(steps, {"scale__with_std": [True]}, cv=2, scoring="neg_log_loss").fit(X, y)
    trusted = {"skops_trusted_types": skops.io.get_untrusted_types(data=skops.io.dumps(base))}
    saved = save_sklearn(base, tmp_path / "base", X, serialization_format=serialization, **trusted)
    transform, move = MOVES[kind]

    model = mlflow.sklearn.load_model(adjusted(saved, transform))

    best, scores = model.best_estimator_, model.predict_proba(X)
    for found in (scores, best.predict_proba(X)):
        assert_moved(base.predict_proba(X), found, move)
    assert_moved(base.decision_function(X), model.decision_function(X), move)
    np.testing.assert_array_equal(model.predict(X), scores.argmax(axis=1))
    assert model.score(X, y) == pytest.approx(-log_loss(y, y_proba=scores))
    assert (model.best_params_, len(best), type(clone(model))) == (base.best_params_, 2, GridSearchCV)
    for step in (best[-1], best[1:], best.named_steps.last, best.steps[-1][1]):
        if kind == "uniform":
            np.testing.assert_allclose(step.predict_proba(best[:-1].transform(X)), scores)
        else:
            with pytest.raises(ValueError, match="Ask the whole model"):
                step.predict_proba(best[:-1].transform(X))


@pytest.mark.parametrize(
    ("outer", "ask_inner"),
    [
        (FrozenEstimator(GaussianNB().fit(X, y)), lambda model: model.estimator.predict_proba(X)),
        (
            FixedThresholdClassifier(GaussianNB(), threshold=0.3),
            lambda model: model.estimator_.predict_proba(X),
        ),
        (
            StackingClassifier([("linear", LogisticRegression())], GaussianNB(), cv=2),
            lambda model: model.final_estimator_.predict_proba(model.transform(X)),
        ),
        (RFE(LogisticRegression()), lambda model: model.estimator_.predict_proba(model.transform(X))),
    ],
    ids=["frozen", "threshold", "stack", "elimination"],
)
def test_the_part_that_gives_a_wrappers_answers_is_corrected(outer, ask_inner, tmp_path):
    base = outer.fit(X, y)

    model = mlflow.sklearn.load_model(adjusted(save_sklearn(base, tmp_path / "base", X), TRIPLE))

    weighted = base.predict_proba(X) * TRIPLE.weights
    np.testing.assert_allclose(ask_inner(model), weighted / weighted.sum(axis=1, keepdims=True))


def test_stages_and_margins_on_another_scale_agree_with_the_probabilities(tmp_path):
    base = GradientBoostingClassifier(loss="exponential", n_estimators=5).fit(X, y)

    model = mlflow.sklearn.load_model(adjusted(save_sklearn(base, tmp_path / "base", X), TRIPLE))

    for method, move in (("predict_proba", np.log(3)), ("decision_function", np.log(3) / 2)):
        stages = [list(getattr(each, f"staged_{method}")(X)) for each in (base, model)]
        for before, after in zip(*stages, strict=True):
            assert_moved(before.squeeze(), after.squeeze(), move)
    np.testing.assert_array_equal(list(model.staged_predict(X))[-1], model.decision_function(X) > 0)


def test_the_margins_of_three_classes_move_on_their_own_scale(tmp_path):
    base = AdaBoostClassifier(n_estimators=10).fit(X, y + (X["a"] > 1))
    saved, path = save_sklearn(base, tmp_path / "base", X), tmp_path / "adjusted"

    saved.adjust(path, ClassWeights((1.0, 3.0, 0.5)), Measurement((0, 1, 2)), X)

    model = mlflow.sklearn.load_model(str(path))
    np.testing.assert_allclose(softmax(model.decision_function(X) / 2, axis=1), model.predict_proba(X))


WITH_MARGINS = {
    "huber": lambda: SGDClassifier(loss="modified_huber", alpha=0.01, random_state=0),
    "logistic": lambda: SGDClassifier(loss="log_loss", alpha=0.01, random_state=0),
    "vectors": lambda: SVC(probability=True, random_state=0),
    "pairs": lambda: SVC(probability=True, decision_function_shape="ovo", random_state=0),
    "forest": lambda: lightgbm_classifier(boosting_type="rf", subsample=0.5, subsample_freq=1),
}


@pytest.mark.filterwarnings("ignore:.*probability.*:FutureWarning")
@pytest.mark.parametrize("weights", [(1.0, 6.0), (6.0, 1.0), (1.0, 4.0, 0.3)], ids=str)
@pytest.mark.parametrize("name", WITH_MARGINS)
def test_the_margins_pick_the_class_that_is_predicted(name, weights, tmp_path):
    count = len(weights)
    rows, labels = draw(600, [1 / count] * count, seed=0, distance=1.8)
    saved = save_sklearn(WITH_MARGINS[name]().fit(rows, labels), tmp_path / "base", rows)

    saved.adjust(tmp_path / "adjusted", ClassWeights(weights), Measurement(tuple(range(count))), rows)

    model = mlflow.sklearn.load_model(str(tmp_path / "adjusted"))
    margins = model.decision_function(rows)
    if (name, count) == ("pairs", 3):
        margins = np.sign(margins) @ [[1, -1, 0], [1, 0, -1], [0, 1, -1]]
    np.testing.assert_array_equal(margins > 0 if count == 2 else margins.argmax(axis=1), model.predict(rows))


def test_margins_that_do_not_decide_only_move(tmp_path):
    base = FixedThresholdClassifier(HistGradientBoostingClassifier(max_iter=5), threshold=0.3).fit(X, y)

    model = mlflow.sklearn.load_model(adjusted(save_sklearn(base, tmp_path / "base", X), TRIPLE))

    assert_moved(base.decision_function(X), model.decision_function(X), np.log(3))


@pytest.mark.parametrize("kind", MOVES)
@pytest.mark.parametrize(
    ("flavor", "booster", "margin"),
    [("lightgbm", lightgbm_classifier, "raw_score"), ("xgboost", xgboost_classifier, "output_margin")],
)
def test_a_boosters_own_loader_gives_corrected_answers(flavor, booster, margin, kind, tmp_path):
    base, (transform, move) = booster().fit(X, y), MOVES[kind]
    getattr(mlflow, flavor).save_model(base, tmp_path / "base", pip_requirements=REQUIREMENTS)

    path = adjusted(LocalScorer(tmp_path / "base"), transform)

    model = getattr(mlflow, flavor).load_model(path)
    assert_moved(base.predict_proba(X), model.predict_proba(X), move)
    assert_moved(*(each.predict(X, **{margin: True}) for each in (base, model)), move)
    served = mlflow.pyfunc.load_model(path).predict(X)
    np.testing.assert_array_equal(served, model.predict_proba(X).argmax(axis=1))
    if flavor == "lightgbm":
        answers, names = model.booster_.predict(X), model.booster_.feature_name()
    else:
        answers, names = model.get_booster().inplace_predict(X), model.get_booster().feature_names
    np.testing.assert_allclose(answers, model.predict_proba(X)[:, 1])
    assert names == list(X)


@pytest.mark.parametrize(
    ("flavor", "fit"),
    [
        ("catboost", lambda: catboost_classifier().fit(X, y)),
        ("lightgbm", lambda: lightgbm_classifier().fit(X, y).booster_),
    ],
)
def test_a_format_that_cannot_hold_the_correction_is_refused(flavor, fit, tmp_path):
    getattr(mlflow, flavor).save_model(fit(), tmp_path / "base", pip_requirements=REQUIREMENTS)
    base = LocalScorer(tmp_path / "base")

    assert not base.takes_any_transform
    with pytest.raises(ModelError, match=rf"mlflow\.{flavor}\.load_model would fail"):
        adjusted(base, BY_REGION)


def test_an_unwrapped_python_model_is_corrected(tmp_path):
    fitted = LogisticRegression().fit(X, y)
    model = mlflow.pyfunc.load_model(adjusted(save_function(fitted.predict_proba, tmp_path / "base"), TRIPLE))

    assert_moved(fitted.predict_proba(X), model.unwrap_python_model().predict(None, X), np.log(3))


def test_a_flag_with_gaps_is_served_its_weights_whatever_its_type(tmp_path):
    rows = X.assign(region=pd.array([True, False, None, True] * (len(y) // 4), dtype="boolean"))
    base = HistGradientBoostingClassifier(max_iter=5).fit(rows, y)
    saved = save_sklearn(base, tmp_path / "base", rows, signature=False)
    holdout = Bench(saved, tmp_path, (rows, y), segment="region").holdout
    segments = holdout.predictions.segments
    transform = BySegment(ClassWeights((1.0, 1.0)), {segments.keys[segments.codes[0]]: TRIPLE})

    saved.adjust(tmp_path / "adjusted", transform, holdout.measurement, rows)

    model = mlflow.sklearn.load_model(str(tmp_path / "adjusted"))
    for kind in ("boolean", "Int64", "float32"):
        served = model.predict_proba(rows.astype({"region": kind}))
        assert_moved(
            base.predict_proba(rows), served, np.log(3) * rows["region"].fillna(False).to_numpy(bool)
        )


def test_a_segment_that_serving_would_not_recognise_is_refused(tmp_path):
    rows = X.assign(region=X["region"] + 0.1)
    single = infer_signature(rows.astype("float32"))
    base = save_sklearn(LogisticRegression().fit(rows, y), tmp_path / "base", rows, signature=single)
    transform = BySegment(TRIPLE, {"2.1": ClassWeights((2.0, 1.0))})

    with pytest.raises(ModelError, match="does not change the segment's values"):
        base.adjust(tmp_path / "adjusted", transform, Measurement((0, 1), segment="region"), rows)


@pytest.mark.slow
@pytest.mark.parametrize("names", [(0, 1), ("no", "yes")])
def test_an_onnx_graph_gives_corrected_probabilities_and_labels(names, tmp_path):
    import onnxruntime

    def run(path):
        session = onnxruntime.InferenceSession(mlflow.onnx.load_model(str(path)).SerializeToString())
        labels, scores = session.run(None, {"X": X.to_numpy("float32")})
        return labels, pd.DataFrame(scores).to_numpy()

    graph = onnx_graph()(X, np.array(names)[y])
    mlflow.onnx.save_model(graph, tmp_path / "base", pip_requirements=REQUIREMENTS)

    LocalScorer(tmp_path / "base").adjust(tmp_path / "adjusted", TRIPLE, Measurement(names), X)

    labels, scores = run(tmp_path / "adjusted")
    assert_moved(run(tmp_path / "base")[1], scores, np.log(3))
    assert labels.tolist() == [names[at] for at in scores.argmax(axis=1)]
    with pytest.raises(ModelError, match="on top of the first"):
        LocalScorer(tmp_path / "adjusted").check_uncorrected()
