"""A model whose `params` choose what it returns."""

import mlflow.pyfunc
import numpy as np
import pytest
from mlflow.models import infer_signature
from sklearn.linear_model import LogisticRegression

from airflow_labelshift.errors import ModelError
from airflow_labelshift.models.local import LocalScorer
from tests.support.classifiers import HOLDOUT, REQUIREMENTS, TRAIN, TRIPLE, Bench

FITTED, ROWS = LogisticRegression().fit(*TRAIN), HOLDOUT[0][:300]


def bench_with(tmp_path, other):
    fitted = FITTED

    class Choosing(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            scores = fitted.predict_proba(model_input)
            return other(scores, params["cut"]) if params["output"] == "other" else scores

    signature = infer_signature(ROWS, params={"output": "scores", "cut": 0.5})
    mlflow.pyfunc.save_model(
        tmp_path / "base", python_model=Choosing(), signature=signature, pip_requirements=REQUIREMENTS
    )
    return Bench(LocalScorer(tmp_path / "base"), tmp_path, HOLDOUT)


@pytest.mark.parametrize(
    "other",
    [
        lambda scores, cut: scores.argmax(axis=1),
        lambda scores, cut: np.where(scores[:, 1] >= cut, "block", "allow"),
        lambda scores, cut: scores[:, 1],
        lambda scores, cut: np.log(scores),
    ],
    ids=["labels", "words at a cut", "one score", "logarithms"],
)
def test_every_output_is_corrected(other, tmp_path):
    adjusted, _ = bench_with(tmp_path, other).adjust(TRIPLE)
    wanted = FITTED.predict_proba(ROWS) * list(TRIPLE.values())
    wanted /= wanted.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(adjusted.pyfunc.predict(ROWS), wanted)
    for rows in (slice(None), slice(1)):
        served = adjusted.pyfunc.predict(ROWS[rows], params={"output": "other", "cut": 0.3})
        expected = other(wanted[rows], 0.3)
        assert served.dtype.kind == expected.dtype.kind
        assert served.ravel().tolist() == pytest.approx(expected.ravel().tolist())


def test_an_output_that_cannot_be_corrected_is_refused(tmp_path):
    bench = bench_with(tmp_path, lambda scores, cut: np.rint(300 + 550 * scores[:, 0]))

    with pytest.raises(ModelError, match=r"cannot be adjusted. Under the params \{'output': 'other'\}"):
        bench.adjust(TRIPLE)
