"""Small classification problems whose true odds are known, and models saved as users save them."""

import mlflow.pyfunc
import mlflow.sklearn
import numpy as np
import pandas as pd
from mlflow.models import infer_signature
from scipy.optimize import brentq
from scipy.special import expit, logit

from airflow_labelshift.correction.build import class_weights
from airflow_labelshift.correction.transforms import ClassWeights, with_segments
from airflow_labelshift.data import open_files
from airflow_labelshift.decision.case import ReferenceBatch
from airflow_labelshift.decision.judge import Margin, Trial
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.candidates import Refit, build_candidate, predict_holdout
from airflow_labelshift.steps.scoring import score_holdout

NUMERIC = ["a", "b"]
REQUIREMENTS = ["mlflow", "scikit-learn"]


def draw(rows, shares, *, seed, classes=None, distance=1.2, text=False):
    """Rows with exactly these class shares. Each class is a unit normal around its own centre."""
    random = np.random.default_rng(seed)
    index = random.permutation(
        np.repeat(np.arange(len(shares)), np.round(np.array(shares) * rows).astype(int))
    )
    centres = distance * np.array([[0, 0], [1, 1], [1.4, -0.6]])
    frame = pd.DataFrame(centres[index] + random.normal(size=(len(index), 2)), columns=NUMERIC)
    if text:
        frame["shop"] = np.where(random.random(len(index)) < 0.3 + 0.2 * index, "web", "store")
    return frame, index if classes is None else np.asarray(classes)[index]


def odds_factor(before, after):
    """The factor on the second class's odds that takes the mean of ``before`` to that of ``after``."""

    def excess(log_factor):
        return expit(logit(before) + log_factor).mean() - after.mean()

    return float(np.exp(brentq(excess, -30, 30)))


def save_sklearn(model, path, X, **options):
    method = options.get("pyfunc_predict_fn", "predict")
    options.setdefault("signature", infer_signature(X[:20], getattr(model, method)(X[:20])))
    options.setdefault("serialization_format", "cloudpickle")
    options.setdefault("pip_requirements", REQUIREMENTS)
    mlflow.sklearn.save_model(model, str(path), **options)
    return LocalScorer(path)


def python_model(answer):
    """A custom pyfunc model that returns ``answer(frame)``."""

    class Custom(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return answer(model_input)

    return Custom()


def save_function(answer, path, **options):
    options.setdefault("pip_requirements", REQUIREMENTS)
    mlflow.pyfunc.save_model(str(path), python_model=python_model(answer), **options)
    return LocalScorer(path)


class Bench:
    """A base model with its holdout, and the three steps of a correction."""

    def __init__(self, base, folder, holdout, *, suffix=".parquet", **measuring):
        self.base, self.folder, self.suffix, self.made = base, folder, suffix, 0
        self.source = self.write(*holdout)
        self.holdout = score_holdout(self.source, base, Measurement(**measuring))
        self.shared = {"rows": self.source, "holdout": self.holdout}

    def path(self, suffix=""):
        self.made += 1
        return self.folder / f"made-{self.made}{suffix}"

    def write(self, X, y):
        path = self.path(self.suffix)
        getattr(X.assign(label=y), f"to_{self.suffix[1:]}")(path, index=False)
        return open_files(path)

    def refit(self, train, weights, **options):
        return self.adjust(weights, refit=Refit(train=self.write(*train), **options))

    def adjust(self, weights, *, by_segment=None, **options):
        path, own = self.path(), {key: ClassWeights(each) for key, each in (by_segment or {}).items()}
        built = build_candidate(
            self.base,
            path,
            with_segments(ClassWeights.of(class_weights(weights, self.holdout.classes)), own),
            **self.shared,
            **options,
        )
        return LocalScorer(path), built

    def judge(self, candidate, weights):
        weights = class_weights(weights, self.holdout.classes)
        asked = Candidate(
            basis="scores",
            trial=Trial(margin=Margin(), prevalence=self.holdout.mix_of(weights)),
            transform=ClassWeights.of(weights),
            reference=ReferenceBatch(moments=self.holdout.reference, batch_id="batch"),
        )
        rows, before, after = predict_holdout(self.base, self.base, candidate, **self.shared)
        return check_promotion(
            asked, after, before, evidence_for(asked, self.holdout, (), holdout_rows=rows), Policy()
        )

    def moved(self, candidate):
        """The factor by which the candidate's odds of the second class exceed the base's."""
        before, after = (
            model.predict(TRAIN[0]).to_predictions(Measurement(self.holdout.classes))
            for model in (self.base, candidate)
        )
        return odds_factor(before.scores[:, 1], after.scores[:, 1])


TRAIN, HOLDOUT = (draw(2000, [0.8, 0.2], seed=seed) for seed in (1, 2))
TRIPLE = {0: 0.7, 1: 2.1}


def bench_for(model, folder, holdout=HOLDOUT, **options):
    return Bench(save_sklearn(model, folder / "base", holdout[0], **options), folder, holdout)
