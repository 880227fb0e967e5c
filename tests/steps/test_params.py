"""A model whose `params` choose what it returns."""

from contextlib import nullcontext

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from sklearn.linear_model import LogisticRegression

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.classifiers import HOLDOUT, REQUIREMENTS, TRAIN, TRIPLE, Bench, save_function

FITTED, ROWS = LogisticRegression().fit(*TRAIN), HOLDOUT[0][:300]


def bench_with(tmp_path, other, usual="scores"):
    fitted = FITTED

    class Choosing(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            scores = fitted.predict_proba(model_input)
            return other(scores, params["cut"]) if params["output"] != usual else scores

    signature = infer_signature(ROWS, params={"output": usual, "cut": 0.5})
    mlflow.pyfunc.save_model(
        tmp_path / "base", python_model=Choosing(), signature=signature, pip_requirements=REQUIREMENTS
    )
    return Bench(LocalScorer(tmp_path / "base"), tmp_path, HOLDOUT)


@pytest.mark.parametrize(
    ("other", "cut"),
    [
        (lambda scores, cut: scores.argmax(axis=1), 0.5),
        (lambda scores, cut: scores[:, 1] >= cut, 0.3),
        (lambda scores, cut: scores, 0.3),
    ],
    ids=["labels", "flags at a cut", "no effect"],
)
def test_probabilities_and_their_labels_are_corrected(other, cut, tmp_path):
    adjusted, _ = bench_with(tmp_path, other).adjust(TRIPLE)
    wanted = FITTED.predict_proba(ROWS) * list(TRIPLE.values())
    wanted /= wanted.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(adjusted.pyfunc.predict(ROWS), wanted)
    for rows in (slice(None), slice(1)):
        served = adjusted.pyfunc.predict(ROWS[rows], params={"output": "other", "cut": cut})
        expected = other(wanted[rows], cut)
        assert served.dtype.kind == expected.dtype.kind
        assert served.ravel().tolist() == pytest.approx(expected.ravel().tolist())


@pytest.mark.parametrize(
    "other",
    [
        lambda scores, cut: np.where(scores[:, 1] >= cut, "block", "allow"),
        lambda scores, cut: scores[:, 1],
        lambda scores, cut: np.log(scores),
        lambda scores, cut: np.rint(300 + 550 * scores[:, 0]),
    ],
    ids=["other words", "one score", "logarithms", "points"],
)
def test_any_other_output_is_refused_and_never_served_uncorrected(other, tmp_path):
    by_text, _ = bench_with(tmp_path, other).adjust(TRIPLE)
    for rows in (ROWS, ROWS[:1]):
        with pytest.raises(ValueError, match=r"Under the params \{'output': 'other'\}"):
            by_text.pyfunc.predict(rows, params={"output": "other"})

    with pytest.raises(ModelError, match=r"cannot be adjusted. Under the params \{'output': True\}"):
        bench_with(tmp_path / "flag", other, usual=False).adjust(TRIPLE)


@pytest.mark.parametrize(
    ("extra", "is_refused"),
    [
        (lambda p, rows: {"is_fraud": p > 0.5, "model": "v1"}, True),
        (lambda p, rows: {"prediction": p > 0.5, "band": np.where(p > 0.3, "high", "low")}, True),
        (lambda p, rows: {"points": np.rint(300 + 550 * p).astype(int), "model": "v1"}, True),
        (
            lambda p, rows: {
                "prediction": p > 0.5,
                "is_large": rows["a"] > 1,
                "id": range(len(p)),
                "model": "v1",
            },
            False,
        ),
    ],
    ids=["a decision by another name", "a band", "points", "what does not follow from the score"],
)
def test_no_output_that_follows_from_the_score_is_left_as_the_bases(extra, is_refused, tmp_path):
    fitted = FITTED

    def answer(rows):
        chance = fitted.predict_proba(rows)[:, 1]
        return pd.DataFrame({"probability": chance, **extra(chance, rows)})

    bench = Bench(save_function(answer, tmp_path / "base"), tmp_path, HOLDOUT)
    with pytest.raises(ModelError, match="would stay as the base's") if is_refused else nullcontext():
        bench.adjust(TRIPLE)


def test_labels_that_a_correction_happens_not_to_change_are_no_cause_for_refusal(tmp_path):
    def answer(rows):
        chance = np.where(rows["a"] > 0.6, 0.99, 0.01 + 0.001 * np.tanh(rows["b"]))
        return pd.DataFrame({"prediction": chance > 0.5, "probability": chance})

    bench = Bench(save_function(answer, tmp_path / "base"), tmp_path, HOLDOUT)

    assert bench.moved(bench.adjust(TRIPLE)[0]) == pytest.approx(3)
