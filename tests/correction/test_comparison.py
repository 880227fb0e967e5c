import json

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss, log_loss, precision_score, recall_score

from airflow_labelshift.correction.transforms import ClassWeights, identity
from airflow_labelshift.decision.case import ReferenceBatch
from airflow_labelshift.decision.judge import Margin, Trial
from airflow_labelshift.decision.promotion import check_promotion, evidence_for
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, as_predictions

SOURCE, TARGET = np.array([0.9, 0.1]), np.array([0.7, 0.3])
ASKED = logit(0.3) - logit(0.1)
LABELS = np.repeat([0, 1], [9000, 1000])
# Unit normals 2 apart: these are the true log odds at the source mix.
LOG_ODDS = 2 * (np.random.default_rng(0).normal(size=len(LABELS)) + 2 * LABELS) - 2 + logit(0.1)
DEFAULT = Policy()
ROW_WEIGHTS = (TARGET / SOURCE)[LABELS]


def model(move=0.0, *, threshold=None, hard=False):
    scores = expit(LOG_ODDS + move)
    output = {"labels": scores > 0.5} if hard else {"scores": scores}
    return as_predictions(Measurement((0, 1), threshold=threshold), **output)


def judge(base, built, *, serving=None, threshold=None, entity=None, policy=DEFAULT, is_base=False, **mix):
    holdout = measure_holdout(LABELS, base, Measurement((0, 1), threshold=threshold), entity=entity)
    asked = Candidate(
        basis="scores",
        trial=Trial(margin=Margin(), **{"prevalence": TARGET} | mix),
        transform=identity(2) if is_base else ClassWeights.of(TARGET / SOURCE),
        reference=None if is_base else ReferenceBatch(moments=holdout.reference, batch_id="batch"),
    )
    return check_promotion(asked, built, serving or base, evidence_for(asked, holdout, ()), policy)


def test_the_figures_are_scikit_learns_on_the_reweighted_holdout():
    candidate = model(ASKED, threshold=0.8)
    comparison = judge(model(threshold=0.8), candidate, threshold=0.8)
    figures, alerts = comparison.figures, expit(LOG_ODDS + ASKED) >= 0.8
    recalibrated = expit(LOG_ODDS + ASKED + np.diff(comparison.offset))
    assert comparison.wins
    assert figures["odds_progress"] == pytest.approx(1, abs=1e-3)
    assert figures["candidate_loss"] == pytest.approx(
        log_loss(LABELS, recalibrated, sample_weight=ROW_WEIGHTS)
    )
    assert figures["candidate_alert_rate"] == pytest.approx(np.average(alerts, weights=ROW_WEIGHTS))
    assert figures["candidate_precision"] == pytest.approx(
        precision_score(LABELS, alerts, sample_weight=ROW_WEIGHTS)
    )
    assert figures["candidate_recall"] == pytest.approx(recall_score(LABELS, alerts))
    assert figures["baseline_loss"] == pytest.approx(-TARGET @ np.log(TARGET))
    assert (figures["baseline_accuracy"], figures["baseline_precision"]) == (pytest.approx(0.7), None)
    json.dumps(vars(comparison), allow_nan=False)

    brier = judge(model(), model(ASKED), policy=Policy(metric="brier")).figures["candidate_loss"]
    assert brier == pytest.approx(brier_score_loss(LABELS, recalibrated, sample_weight=ROW_WEIGHTS))


def test_the_offset_undoes_the_bases_sampling():
    offset = measure_holdout(LABELS, model(5.0), Measurement((0, 1))).offset
    assert np.log(offset[1] / offset[0]) == pytest.approx(-5, abs=0.1)


@pytest.mark.parametrize("metric", ["log_loss", "brier", "error_rate"])
def test_recalibration_alone_is_no_gain(metric):
    comparison = judge(model(3.0), model(), prevalence=SOURCE, is_base=True, policy=Policy(metric=metric))
    assert not comparison.wins
    assert comparison.figures["gain"] < 0


@pytest.mark.parametrize(
    ("move", "cause"),
    [(0, "did not reach the fit"), (-ASKED, "other sampling"), (3 * ASKED, "other sampling")],
)
def test_odds_that_did_not_move_as_asked_never_win(move, cause):
    comparison = judge(model(), model(move), serving=model(-6))
    assert comparison.figures["gain_low"] > 0
    assert not comparison.wins
    assert "odds did not move as asked" in comparison.reason
    assert cause in comparison.reason


def test_a_return_to_the_base_wins_when_the_mix_is_back():
    assert judge(model(), model(), serving=model(ASKED), prevalence=SOURCE, is_base=True).wins
    assert not judge(model(), model(), serving=model(ASKED), is_base=True).wins


@pytest.mark.parametrize(
    "doubt",
    [
        {"covariance": 0.1**2 * np.array([[1, -1], [-1, 1]])},
        {"entity": np.argsort(np.argsort(LOG_ODDS)) // 500},
    ],
)
def test_a_gain_that_is_not_sure_does_not_win(doubt):
    comparison = judge(model(), model(ASKED), **doubt)
    assert comparison.figures["gain"] > 0 > comparison.figures["gain_low"]
    assert not comparison.wins


def test_models_with_only_labels_are_compared_by_their_errors():
    comparison = judge(model(hard=True), model(ASKED, hard=True))
    errors = (LOG_ODDS + ASKED > 0) != LABELS
    assert (comparison.wins, comparison.metric) == (True, "error_rate")
    assert comparison.figures["candidate_loss"] == pytest.approx(np.average(errors, weights=ROW_WEIGHTS))
    assert judge(model(hard=True), model(hard=True)).odds_moved is False
    assert "only labels" in judge(model(), model(ASKED, hard=True)).reason


def test_costs_are_counted_at_the_production_threshold():
    policy = Policy(metric="cost", costs=[[0, 1], [9, 0]])
    comparison = judge(model(threshold=0.1), model(ASKED, threshold=0.1), policy=policy, threshold=0.1)
    alerts = expit(LOG_ODDS + ASKED) >= 0.1
    costs = np.where(LABELS, 9 * ~alerts, alerts)
    assert comparison.figures["candidate_loss"] == pytest.approx(np.average(costs, weights=ROW_WEIGHTS))
