"""A real transformers text classifier, downloaded from the model hub."""

from itertools import product

import mlflow
import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import Bench

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORDS = {
    "NEGATIVE": ["dull", "a mess", "long", "what it is", "familiar", "loud"],
    "POSITIVE": ["superb", "fine", "not bad", "quiet", "familiar", "strange"],
}
REVIEWS = pd.DataFrame(
    (f"the {thing} is {word}", label)
    for label, words in WORDS.items()
    for thing, word in product(["film", "plot", "ending"], words)
).set_axis(["text", "label"], axis=1)


def test_a_text_classifier_is_measured_and_adjusted_by_its_probabilities(tmp_path):
    from transformers import pipeline

    classifier = pipeline("text-classification", MODEL, device="cpu")
    mlflow.transformers.save_model(classifier, tmp_path / "base", pip_requirements=["transformers", "torch"])
    texts, weights = REVIEWS[["text"]], {"NEGATIVE": 0.02, "POSITIVE": 3}
    own = [
        {each["label"]: each["score"] for each in row} for row in classifier(list(texts["text"]), top_k=None)
    ]
    own = pd.DataFrame(own)[list(weights)].to_numpy()

    bench = Bench(LocalScorer(tmp_path / "base"), tmp_path, (texts, REVIEWS["label"]))
    np.testing.assert_allclose(bench.holdout.predictions.scores, own, atol=1e-5)
    with pytest.raises(ModelError, match=r"cannot be refitted.*correction='adjust'"):
        bench.base.check_refittable(allow_version_mismatch=False)

    adjusted, built = bench.adjust(weights)

    served = mlflow.pyfunc.load_model(str(adjusted.directory)).predict(list(texts["text"]))
    wanted = own * list(weights.values()) / (own @ list(weights.values()))[:, None]
    assert (built.form, list(served)) == ("intercepts", ["label", "score"])
    assert list(served["label"]) == [list(weights)[at] for at in wanted.argmax(axis=1)]
    assert (wanted.argmax(axis=1) != own.argmax(axis=1)).any()
    np.testing.assert_allclose(served["score"], wanted.max(axis=1), atol=1e-4)
    native = mlflow.transformers.load_model(str(adjusted.directory))(list(texts["text"]))
    np.testing.assert_allclose([each["score"] for each in native], wanted.max(axis=1), atol=1e-4)
    assert bench.judge(adjusted, weights).odds_moved
    again = tmp_path / "again"
    loaded = mlflow.transformers.load_model(str(adjusted.directory))
    mlflow.transformers.save_model(loaded, again, pip_requirements=["transformers", "torch"])
    with pytest.raises(ModelError, match="on top of the first"):
        LocalScorer(again).check_uncorrected()
