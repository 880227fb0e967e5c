"""Runs in QuaPy's own environment: reads jobs as JSON lines, and prints one JSON line for each."""

import contextlib
import json
import sys
import time
import warnings

import numpy as np
from joblib import parallel_config
from quapy.method.aggregative import ACC, EMQ, PACC, RLLS, KDEyML
from quapy.method.confidence import AggregativeBootstrap, BayesianCC
from sklearn.base import BaseEstimator, ClassifierMixin

from benchmarks.estimates.draws import Case, draw, synthetic


class Given(ClassifierMixin, BaseEstimator):
    """A classifier whose input already is its output."""

    def fit(self, scores, labels):
        self.classes_ = np.unique(labels)
        return self

    def predict_proba(self, scores):
        return scores

    def predict(self, scores):
        return scores.argmax(axis=1)


def build(method, drawn, resamples):
    given = {
        "classifier": Given().fit(drawn.holdout, drawn.labels),
        "fit_classifier": False,
        "val_split": (drawn.holdout, drawn.labels),
    }
    return {
        "ACC": lambda: ACC(**given),
        "PACC": lambda: PACC(**given),
        "RLLS": lambda: RLLS(**given),
        "EMQ": lambda: EMQ(**given),
        "EMQ + BCTS": lambda: EMQ.EMQ_BCTS(**given, on_calib_error="backup"),
        "KDEyML": lambda: KDEyML(**given, random_state=0),
        "PACC bootstrap": lambda: AggregativeBootstrap(
            PACC(**given), n_test_samples=resamples, random_state=0
        ),
        "BayesianCC": lambda: BayesianCC(**given),
    }[method]()


def run(method, drawn, resamples=500):
    start = time.process_time()
    quantifier = build(method, drawn, resamples).fit(drawn.holdout, drawn.labels)
    if hasattr(quantifier, "predict_conf"):
        prevalence, region = quantifier.predict_conf(drawn.batch)
        result = {"prevalence": prevalence, "low": region.I_low, "high": region.I_high}
    else:
        result = {"prevalence": quantifier.predict(drawn.batch)}
    seconds = time.process_time() - start
    if not np.isfinite(result["prevalence"]).all():
        raise ValueError("the estimate is not finite")
    return {name: np.asarray(value, float).tolist() for name, value in result.items()} | {"seconds": seconds}


def main(data):
    warnings.simplefilter("ignore")
    source = drawn = None
    for job in [json.loads(line) for line in sys.stdin]:
        if job["source"] != source:
            source = job["source"]
            drawn = draw(data, Case(**source)) if "file" in source else synthetic(**source)
        # One process, so that CPU seconds count all of the bootstrap's work.
        with contextlib.redirect_stdout(sys.stderr), parallel_config(backend="sequential"):
            try:
                result = run(job["method"], drawn, **job.get("options", {}))
            except Exception as error:  # A peer's failure is a result, and is counted in the report.
                result = {"error": repr(error)}
        print(json.dumps({"job": job, "result": result}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
