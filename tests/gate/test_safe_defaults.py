"""Mistakes and refusals that must not end in a promotion, with no option set."""

import numpy as np
import pytest
from scipy.special import expit, logit

from airflow_labelshift import Monitor
from tests.support.rules import guards


def draw(rng, share, rows=4000, *, trained_at=0.1):
    """Labels, and the probabilities of a model that is calibrated for `trained_at`."""
    labels = (rng.random(rows) < share).astype(int)
    return labels, expit(2 * (rng.normal(size=rows) + 2 * labels - 1) + logit(trained_at))


def follow(monitor, batches, *, with_labels=False, segment=None):
    found = []
    for at, (labels, scores) in enumerate(batches):
        found.append(monitor.check(scores, batch_id=at, segment=segment))
        if found[-1].action == "retrain":
            monitor.adopt(found[-1])
        if with_labels:
            monitor.learn(at, labels, scores, segment=segment)
    return found


def actions(found):
    return [each.action for each in found]


@guards("unseen source")
def test_a_rebalanced_holdout_calls_once_and_corrects_nothing():
    rng = np.random.default_rng(0)

    found = follow(Monitor(*draw(rng, 0.5)), [draw(rng, 0.1) for _ in range(6)], with_labels=True)

    assert actions(found) == ["investigate"] + ["keep"] * 5
    assert "source_prevalence" in found[0].reason


@pytest.mark.parametrize(
    ("holdout", "trained_at", "shares"),
    [(0.5, 0.1, (0.5, 0.5, 0.3, 0.1)), (0.05, 0.3, (0.3, 0.05, 0.05, 0.3))],
    ids=["an even holdout", "a later batch"],
)
def test_not_every_batch_at_the_holdouts_mix_vouches_for_it(holdout, trained_at, shares):
    rng = np.random.default_rng(0)
    known, *batches = (draw(rng, share, trained_at=trained_at) for share in (holdout, *shares))

    found = follow(Monitor(*known), batches)

    assert "retrain" not in actions(found)


def test_a_rebalanced_holdout_corrects_no_segment():
    rng, segment = np.random.default_rng(0), np.arange(4000) % 2
    labels, scores = (np.where(segment, *pair) for pair in zip(draw(rng, 0.5), draw(rng, 0.1), strict=True))

    found = follow(Monitor(*draw(rng, 0.5), segment=segment), [(labels, scores)] * 2, segment=segment)

    assert actions(found) == ["investigate", "keep"]


def test_with_the_deployed_mix_stated_a_rebalanced_holdout_serves_as_any_other():
    rng = np.random.default_rng(0)
    monitor = Monitor(*draw(rng, 0.5), source_prevalence=0.1)

    assert actions(follow(monitor, [draw(rng, 0.1), draw(rng, 0.3)])) == ["keep", "retrain"]


def test_a_model_trained_on_rebalanced_rows_is_corrected_once_a_batch_has_had_the_holdouts_mix():
    rng = np.random.default_rng(0)
    holdout, *batches = (draw(rng, share, trained_at=0.5) for share in (0.1, 0.1, 0.5))

    assert actions(follow(Monitor(*holdout), batches)) == ["keep", "retrain"]


def test_a_first_batch_far_nearer_to_the_holdout_than_to_the_training_rows_is_corrected():
    rng = np.random.default_rng(0)
    holdout, batch = (draw(rng, share, 10_000, trained_at=0.5) for share in (0.04, 0.09))

    assert actions(follow(Monitor(*holdout), [batch])) == ["retrain"]


def refuse_and_go_on(refusal, later_share):
    rng = np.random.default_rng(0)
    monitor = Monitor(*draw(rng, 0.1))
    follow(monitor, [draw(rng, 0.1), draw(rng, 0.1)], with_labels=True)
    batch = draw(rng, 0.4)
    asked = monitor.check(batch[1], batch_id=2)
    if refusal == "declined":
        monitor.hold(asked, because="declined")
    else:
        monitor.adopt(asked)
        monitor.roll_back()
    found = []
    for at in range(3, 9):
        monitor.learn(at - 1, *batch)
        batch = draw(rng, later_share)
        found.append(monitor.check(batch[1], batch_id=at))
    return found


@guards("refusal")
def test_labels_do_not_bring_back_what_a_person_refused_but_say_once_that_they_would():
    for refusal in ("declined", "rolled back"):
        found = refuse_and_go_on(refusal, 0.4)

        assert sorted(actions(found)) == ["investigate"] + ["keep"] * 5
        assert "a person refused" in found[actions(found).index("investigate")].reason


def test_a_refusal_does_not_bind_a_move_the_other_way():
    assert "retrain" in actions(refuse_and_go_on("declined", 0.02))


@pytest.mark.parametrize(("moving", "share"), [(12, 0.3), (40, 0.4)])
def test_one_shift_in_many_segments_takes_one_promotion_or_two(moving, share):
    rng, segment = np.random.default_rng(0), np.arange(12_000) % 60
    monitor = Monitor(*draw(rng, 0.1, 24_000), segment=np.tile(segment, 2))
    batches = [draw(rng, np.where(segment < moving, share, 0.1), len(segment)) for _ in range(5)]

    assert 1 <= actions(follow(monitor, batches, segment=segment)).count("retrain") <= 2
