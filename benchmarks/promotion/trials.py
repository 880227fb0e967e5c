"""One shift: estimate it, build both candidates, judge them, and then look at the truth."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from airflow_labelshift import Monitor, Policy, fit_weighted
from airflow_labelshift.correction.transforms import ClassWeights
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.models.wrapper import PriorAdjustedClassifier
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from airflow_labelshift.stats.summary import summarize
from benchmarks.promotion.problems import Part, Problem, shifted

HOLDOUT_ROWS, BATCH_ROWS = (1_000, 5_000), 5_000


def log_scores(model, part: Part) -> np.ndarray:
    return np.log(np.maximum(model.predict_proba(part.X), 1e-15))


def true_loss(logs: np.ndarray, y: np.ndarray, mix: np.ndarray, offset=0.0) -> float:
    losses = -log_softmax(logs + offset, axis=1)[np.arange(len(y)), y]
    return float(np.average(losses, weights=(mix / np.bincount(y))[y]))


def run_shifts(
    problem: Problem, train: Part, base, shifts: int, random: np.random.Generator
) -> Iterator[dict]:
    pool, truth = problem.pool, problem.truth
    source = np.bincount(truth.y) / len(truth.y)
    classes = tuple(range(len(source)))
    pool_scores, base_logs = base.predict_proba(pool.X), log_scores(base, truth)
    offset = minimize(lambda bias: true_loss(base_logs, truth.y, source, bias), np.zeros(len(source))).x

    for number in range(shifts):
        strength, size = ("mild", "strong")[number % 2], HOLDOUT_ROWS[number // 2 % 2]
        mix = shifted(source, strength, random)
        held, rest = np.split(random.permutation(len(pool.y)), [size])
        chances = (mix / np.bincount(pool.y[rest]))[pool.y[rest]]
        batch = random.choice(rest, BATCH_ROWS, p=chances / chances.sum())
        holdout = measure_holdout(
            pool.y[held], as_predictions(Measurement(classes), scores=pool_scores[held]), Measurement(classes)
        )
        scores = as_predictions(Measurement(classes), scores=pool_scores[batch])
        asked = Monitor.from_holdout(holdout).check_summary(summarize(scores)).candidate
        if asked is None:
            continue
        weights = np.array(asked.transform.weights)

        candidates = {
            "retrain": fit_weighted(base, train.X, train.y, dict(enumerate(weights))),
            "adjust": PriorAdjustedClassifier(base, {"transform": ClassWeights.of(weights).to_dict()}),
        }
        for correction, candidate in candidates.items():
            built = as_predictions(holdout.measurement, scores=candidate.predict_proba(pool.X[held]))
            comparison = check_promotion(
                asked, built, holdout.predictions, evidence_for(asked, holdout, ()), Policy()
            )
            logs = log_scores(candidate, truth)
            yield {
                "correction": correction,
                "shift": strength,
                "holdout": f"{size:,} rows",
                "promoted": comparison.wins,
                "odds_moved": comparison.odds_moved,
                "true_gain": 1
                - true_loss(logs, truth.y, mix, offset) / true_loss(base_logs, truth.y, mix, offset),
                "raw_gain": 1 - true_loss(logs, truth.y, mix) / true_loss(base_logs, truth.y, mix),
            } | comparison.figures
