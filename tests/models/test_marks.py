"""A corrected model that is saved again or wrapped is not corrected a second time."""

import joblib
import mlflow
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import HOLDOUT, REQUIREMENTS, TRAIN, TRIPLE, Bench, save_function
from tests.support.model_kinds import (
    catboost_classifier,
    forest,
    lightgbm_classifier,
    scaled,
    xgboost_classifier,
)

PICKLE = {"serialization_format": "cloudpickle"}
MODELS = {
    "linear": ("sklearn", lambda: scaled().fit(*TRAIN), PICKLE),
    "in skops": ("sklearn", lambda: LogisticRegression().fit(*TRAIN), {"serialization_format": "skops"}),
    "wrapped": ("sklearn", lambda: GaussianNB().fit(*TRAIN), PICKLE),
    "forest": ("sklearn", lambda: forest().fit(*TRAIN), PICKLE),
    "lightgbm": ("lightgbm", lambda: lightgbm_classifier().fit(*TRAIN), PICKLE),
    "bare lightgbm": ("lightgbm", lambda: lightgbm_classifier().fit(*TRAIN).booster_, {}),
    "xgboost": ("xgboost", lambda: xgboost_classifier().fit(*TRAIN), {}),
    "catboost": ("catboost", lambda: catboost_classifier().fit(*TRAIN), {}),
}


def save(name, model, path):
    flavor, _, options = MODELS[name]
    getattr(mlflow, flavor).save_model(model, path, pip_requirements=REQUIREMENTS, **options)
    return LocalScorer(path)


def corrected(name, correction, folder):
    bench = Bench(save(name, MODELS[name][1](), folder / "base"), folder, HOLDOUT)
    candidate, _ = bench.adjust(TRIPLE) if correction == "adjust" else bench.refit(TRAIN, TRIPLE)
    return getattr(mlflow, MODELS[name][0]).load_model(str(candidate.directory))


def in_an_archive(model, folder):
    class Unpacking(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.model = joblib.load(context.artifacts["model"])

        def predict(self, context, model_input, params=None):
            return self.model.predict(model_input)

    joblib.dump(model, file := str(folder / "model.joblib"), compress=3)
    options = {"artifacts": {"model": file}, "pip_requirements": REQUIREMENTS}
    mlflow.pyfunc.save_model(folder / "archived", python_model=Unpacking(), **options)
    return LocalScorer(folder / "archived")


@pytest.mark.parametrize("correction", ["adjust", "retrain"])
@pytest.mark.parametrize("name", MODELS)
def test_a_correction_is_known_however_it_is_saved_again(name, correction, tmp_path):
    model = corrected(name, correction, tmp_path)

    for again in (
        save(name, model, tmp_path / "again"),
        save_function(lambda rows: model.predict(rows), tmp_path / "in a closure"),
        in_an_archive(model, tmp_path),
    ):
        with pytest.raises(ModelError, match="on top of the first"):
            again.check_uncorrected()


@pytest.mark.parametrize("name", ["linear", "in skops", "forest", "lightgbm", "xgboost", "catboost"])
def test_a_correction_that_is_trained_anew_is_a_base(name, tmp_path):
    model = corrected(name, "retrain" if name == "forest" else "adjust", tmp_path)
    model.fit(*HOLDOUT)
    (folder := tmp_path / "anew").mkdir()
    bench = Bench(save(name, model, folder / "base"), folder, HOLDOUT)

    assert bench.moved(bench.adjust(TRIPLE)[0]) == pytest.approx(3, rel=1e-3)
