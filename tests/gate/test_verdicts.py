"""The verdict on a single batch."""

import json

import numpy as np
import pytest
from msgspec import to_builtins
from sklearn.metrics import accuracy_score, log_loss, precision_score, recall_score

from airflow_labelshift import LabelShiftError, Monitor, Policy
from airflow_labelshift.report.documents import describe
from tests.support.scores import scores_for
from tests.support.watching import MILD, SHIFTED, SOURCE, Watched, answer


def test_a_quiet_batch_is_stable_and_still_has_an_estimate():
    assessment = Watched().check(SOURCE)

    assert answer(assessment) == ("stable", "keep")
    assert assessment.estimate.prevalence == pytest.approx(SOURCE, abs=0.03)
    assert assessment.evidence < 20


def test_a_strong_shift_is_corrected_at_once_and_the_reason_has_the_figures():
    assessment = Watched().check(SHIFTED)

    assert answer(assessment) == ("label_shift", "retrain")
    assert f"to {assessment.estimate.prevalence[1]:.1%}".replace(".0%", "%") in assessment.reason
    assert assessment.gain.share > 0.15


def test_a_broken_feature_is_not_corrected_and_its_interval_widens():
    assessment = Watched().check_broken()

    assert answer(assessment) == ("other_shift", "investigate")
    assert assessment.widening > 2
    assert "widened" in assessment.reason
    assert assessment.serving is None


def test_a_new_class_is_not_taken_for_label_shift():
    watched = Watched((0.4, 0.3, 0.3), margin=2)
    strangers = watched.rng.dirichlet([8, 8, 8], 1000)

    assert (
        watched.monitor.check(np.vstack([watched.draw(watched.source)[1], strangers])).verdict
        == "other_shift"
    )


@pytest.mark.parametrize("rows", [0, 1, 8])
def test_a_tiny_batch_is_inconclusive_with_its_count_and_the_minimum(rows):
    assessment = Watched().check(SHIFTED, rows)

    assert answer(assessment) == ("inconclusive", "investigate")
    assert f"has {rows} row" in assessment.reason
    assert "minimum is 30" in assessment.reason


@pytest.mark.parametrize("policy", [Policy(), Policy.paper()], ids=["gate", "paper"])
@pytest.mark.parametrize(
    ("predicted", "named"),
    [(lambda y: np.full(len(y), "a"), "'b'"), (lambda y: np.where(y == "c", "b", y), "'c'")],
    ids=["always one class", "two confused"],
)
def test_a_model_that_cannot_tell_is_inconclusive_without_nan(policy, predicted, named):
    labels = np.array(["a", "b", "c"] * 200)
    monitor = Monitor(labels, predicted(labels), policy=policy)

    assessment = monitor.check(predicted(labels[:300]))

    assert answer(assessment) == ("inconclusive", "investigate")
    assert named in assessment.reason
    json.dumps(to_builtins(describe(assessment), enc_hook=float), allow_nan=False)


def test_a_class_predicted_only_in_the_batch_is_named_and_calls_a_person():
    labels = np.array(["a", "b", "c"] * 200)

    assessment = Monitor(labels, np.where(labels == "c", "b", labels)).check(labels)

    assert assessment.test.pvalue < 1e-6
    assert '"predicted c" where the best mix has 0%' in assessment.reason
    assert answer(assessment) == ("other_shift", "investigate")


def test_a_correction_for_a_batch_of_one_class_keeps_every_class():
    labels = np.repeat([0, 1, 2], 300)

    assessment = Monitor(labels, np.where(np.arange(900) % 10, labels, (labels + 1) % 3)).check([2] * 500)

    assert assessment.estimate.prevalence.argmax() == 2
    assert (assessment.correction_weights > 0).all()


def exactly(share, rows=2_000_000, *, rng, margin):
    labels = (np.arange(rows) < share * rows).astype(int)
    return labels, scores_for(rng, labels, 2, margin=margin)


def test_a_sure_but_worthless_move_is_never_corrected():
    rng = np.random.default_rng(0)
    monitor = Monitor(*exactly(0.5, rng=rng, margin=2))

    answers = [answer(monitor.check(exactly(0.503, rng=rng, margin=2)[1])) for _ in range(2)]

    assert answers[-1] == ("negligible", "keep")
    assert answers[0][1] == "keep"


def test_a_rare_class_that_triples_is_corrected_by_the_second_batch():
    rng = np.random.default_rng(0)
    monitor = Monitor(*exactly(0.002, rng=rng, margin=2))

    assert "label_shift" in [monitor.check(exactly(0.006, rng=rng, margin=2)[1]).verdict for _ in range(2)]


def test_a_rebalanced_holdout_is_stable_at_the_stated_mix():
    rng = np.random.default_rng(0)
    holdout, batch = exactly(0.5, 4000, rng=rng, margin=2), exactly(0.01, 5000, rng=rng, margin=2)[1]

    assert Monitor(*holdout, source_prevalence=0.01).check(batch).verdict == "stable"
    assert Monitor(*holdout).check(batch).verdict == "label_shift"


def test_a_modest_gain_is_corrected_on_the_first_batch():
    found = Watched().check(MILD, 10_000)

    assert answer(found) == ("label_shift", "retrain")
    assert 0.01 < found.gain.share < 0.15


@pytest.mark.parametrize(
    "settings",
    [{"metric": "brier"}, {"metric": "error_rate"}, {"metric": "cost", "costs": [[0, 1], [5, 0]]}],
    ids=lambda settings: settings["metric"],
)
def test_a_strong_shift_is_worth_correcting_in_each_metric(settings):
    assert Watched(policy=Policy(**settings)).check(SHIFTED).action == "retrain"


def test_a_correction_that_raises_the_users_cost_is_not_made():
    # More positives bring more alerts, and here only a false alert costs anything.
    assessment = Watched(policy=Policy(metric="cost", costs=[[0, 1], [0, 0]])).check(SHIFTED)

    assert answer(assessment) == ("negligible", "keep")
    assert "not expected to lower the cost" in assessment.reason


def test_the_serving_models_figures_match_those_that_the_labels_give():
    watched = Watched(rows=20_000)
    labels, scores = watched.draw(SHIFTED, 20_000)

    serving, predicted = watched.monitor.check(scores).serving, scores.argmax(axis=1)

    assert serving.accuracy == pytest.approx(accuracy_score(labels, predicted), abs=0.02)
    assert serving.precision == pytest.approx(precision_score(labels, predicted), abs=0.02)
    assert serving.recall == pytest.approx(recall_score(labels, predicted), abs=0.02)
    assert serving.loss == pytest.approx(log_loss(labels, scores), rel=0.05)


def test_costs_of_the_wrong_size_are_refused_before_any_batch():
    with pytest.raises(LabelShiftError, match="costs has 3 rows, but the model has 2 classes"):
        Watched(policy=Policy(metric="cost", costs=1 - np.eye(3)))
