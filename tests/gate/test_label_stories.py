"""Random stories of shifts, rebalanced holdouts, refusals and faulty labels. None may leave a worse model."""

from collections import Counter

import numpy as np
from scipy.special import expit, logit

from airflow_labelshift import Monitor
from airflow_labelshift.stats.predictions import Measurement, parse_predictions

SOURCE, SHARES, ROWS = 0.2, (0.05, 0.2, 0.2, 0.45, 0.7), 2000
LABELS = ("right", "revised", "inverted", "shuffled", "none")
# The batches at one mix that end a story, and the share of the loss by which a model counts as worse.
SETTLING, MARGIN = 8, 0.05
BINARY = Measurement((0, 1))


def draw(rng, share, rows=ROWS):
    """Labels, and the probabilities of a model that is calibrated for `SOURCE`."""
    labels = (rng.random(rows) < share).astype(int)
    return labels, expit(2 * (rng.normal(size=rows) + 2 * labels - 1) + logit(SOURCE))


TRUTH = draw(np.random.default_rng(0), 0.5, 20_000)


def story(seed, length, kinds=LABELS):
    """The holdout's share, and each batch's share, kind of labels, and what a person does to a correction."""
    rng, days = np.random.default_rng(seed), []
    share, labels = float(rng.choice(SHARES)), str(rng.choice(kinds))
    for _ in range(length):
        days.append((share, labels, str(rng.choice(["adopt", "decline", "roll back"], p=[0.6, 0.2, 0.2]))))
        share = float(rng.choice(SHARES)) if rng.random() < 0.3 else share
        labels = str(rng.choice(kinds)) if rng.random() < 0.3 else labels
    return (0.5 if rng.random() < 0.25 else SOURCE), days + [(*days[-1][:2], "adopt")] * SETTLING


def serving_scores(monitor):
    return monitor.as_served(parse_predictions(TRUTH[1], BINARY)).scores[:, 1]


def loss(scores, share):
    labels = TRUTH[0]
    return np.average(
        -np.log(np.where(labels, scores, 1 - scores)), weights=np.where(labels, share, 1 - share)
    )


def deliver(monitor, rng, batches, day, reported, age):
    """Give yesterday's labels as they come, and the true ones in place of those that are revised later.

    Of those, the share `reported` of the positives comes at once. The rest read 0 until the batch's `age`.
    """
    if day >= age and batches[day - age][2] == "revised":
        monitor.learn(day - age, *batches[day - age][:2])
    if day >= 1 and batches[day - 1][2] != "none":
        labels, scores, kind = batches[day - 1]
        given = {
            "right": labels,
            "revised": labels * (rng.random(ROWS) < reported),
            "inverted": 1 - labels,
            "shuffled": rng.permutation(labels),
        }
        monitor.learn(day - 1, given[kind], scores)


def tell(seed, holdout_share, days):
    """Play a story, assert what must hold, and return what happened in it."""
    rng = np.random.default_rng([seed, 1])
    monitor, batches, seen = Monitor(*draw(rng, holdout_share, 4000)), [], Counter()
    refused, revisions = None, (rng.choice([0.95, 0.8, 0.5]), rng.choice([2, 3, 7]))
    for day, (share, kind, person) in enumerate(days):
        deliver(monitor, rng, batches, day, *revisions)
        batches.append((*draw(rng, share), kind))
        before, assessment = serving_scores(monitor), monitor.check(batches[-1][1], batch_id=day)
        refused = refused if refused == share else None
        seen[kind] += 1
        if assessment.action != "retrain":
            continue
        if person == "decline":
            monitor.hold(assessment, because="declined")
        elif monitor.adopt(assessment):
            after = serving_scores(monitor)
            # Labels are of earlier batches, so a correction from them may be for a mix that has just passed.
            recent = {each[0] for each in days[max(day - 3 * (assessment.basis == "labels"), 0) : day + 1]}
            is_no_worse = any(loss(after, each) < (1 + MARGIN) * loss(before, each) for each in recent)
            # A correction whose labels are gone or in doubt gives way to the base, even if it was right.
            assert is_no_worse or assessment.decision.cause.code in ("groundless", "disputed"), day
            assert refused is None or assessment.returns_to_base, day
            if person == "roll back":
                monitor.roll_back()
        else:
            continue
        seen[person] += 1
        if person != "adopt":
            is_for_today = assessment.basis == "scores" and not assessment.returns_to_base
            refused = share if is_for_today else None
            if assessment.returns_to_base or not np.allclose(serving_scores(monitor), TRUTH[1]):
                seen["kept by a person"] += 1
    # What a person chose to keep is theirs to answer for.
    if not seen["kept by a person"]:
        assert loss(serving_scores(monitor), share) < (1 + MARGIN) * loss(TRUTH[1], share)
    return seen + Counter({"rebalanced": int(holdout_share != SOURCE)})


def test_a_correction_on_a_rebalanced_holdout_goes_when_the_deployed_mix_comes():
    days = [(share, "none", "adopt") for share in (0.7, 0.05, 0.05, SOURCE)]

    assert tell(72, 0.5, days)["adopt"] == 3


def test_a_refusal_holds_although_the_refused_estimate_and_a_later_one_err_in_opposite_ways():
    holdout_share, days = story(129, 12)

    assert tell(129, holdout_share, days[:8])["roll back"] == 1


def test_no_story_leaves_a_worse_model_serving():
    seen = Counter()
    for seed in range(40):
        print(seed, told := story(seed, 12))
        seen += tell(seed, *told)

    assert min(seen[each] for each in (*LABELS, "adopt", "decline", "roll back", "rebalanced")) >= 5, seen
