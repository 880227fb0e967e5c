"""A kind of correction that only `transforms.py` knows of is saved and served."""

import runpy
from pathlib import Path

import mlflow.lightgbm
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift.correction import transforms
from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer, Training
from airflow_labelshift.stats.predictions import Measurement
from tests.support.classifiers import REQUIREMENTS, TRAIN, save_function, save_sklearn
from tests.support.model_kinds import lightgbm_classifier

X, y = TRAIN
FITTED = LogisticRegression().fit(X, y)
NEW_KIND = """

@dataclass(frozen=True)
class Squared(Transform):
    weights: tuple
    kind: str = "squared"

    def apply(self, scores, segments=None):
        return _normalised(scores**2 * self.weights, scores)

    def undo(self, scores, segments=None):
        return _normalised((scores / self.weights) ** 0.5, scores)

    def reordered(self, order):
        return Squared(tuple(self.weights[at] for at in order))
"""


@pytest.fixture
def squared(tmp_path, monkeypatch):
    """As if the class had been added to the file."""
    extended = tmp_path / "extended.py"
    extended.write_text(Path(transforms.__file__).read_text() + NEW_KIND)
    names = runpy.run_path(str(extended))
    monkeypatch.setattr(transforms, "__file__", str(extended))
    for module in ("correction.transforms", "models.wrapper"):
        monkeypatch.setattr(f"airflow_labelshift.{module}.transform_from_dict", names["transform_from_dict"])
    return names["Squared"]((3.0, 1.0))


def save_booster(path):
    mlflow.lightgbm.save_model(lightgbm_classifier().fit(X, y), path, pip_requirements=REQUIREMENTS)
    return LocalScorer(path)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_sklearn(FITTED, path, X, serialization_format="skops"),
        lambda path: save_function(FITTED.predict_proba, path),
        save_booster,
    ],
    ids=["estimator", "own code", "booster"],
)
def test_a_new_kind_is_served_from_the_models_own_files(save, squared, tmp_path):
    base = save(tmp_path / "base")
    # Where the model names its classes, they are measured in the other order.
    classes, factor = ((1, 0), 3) if base.classes else ((0, 1), 1 / 3)

    base.adjust(tmp_path / "new", squared, Measurement(classes), X)

    before, after = (model.predict(X).scores for model in (base, LocalScorer(tmp_path / "new")))
    np.testing.assert_allclose(after[:, 1] / after[:, 0], factor * (before[:, 1] / before[:, 0]) ** 2)
    shipped = [path.read_text() for path in (tmp_path / "new" / "code").glob("*.py")]
    assert len(shipped) == 3
    assert not any("airflow_labelshift" in text for text in shipped)


def test_a_kind_that_no_row_weights_make_is_not_refitted(squared, tmp_path):
    base, training = save_sklearn(FITTED, tmp_path / "base", X), Training(features=X, labels=y)

    with pytest.raises(ModelError, match="No row weights"):
        base.refit(tmp_path / "new", squared, Measurement((0, 1)), training, held_out=X, held_out_labels=y)
