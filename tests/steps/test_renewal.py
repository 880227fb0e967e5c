"""Training afresh on late labels, by the gate and by the user."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from airflow_labelshift.hooks.sources import open_labels
from airflow_labelshift.steps.correct import offer_renewal
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.tracking.label_book import read_book
from airflow_labelshift.tracking.session import connect
from tests.support.classifiers import save_sklearn
from tests.support.fraud import LABEL, draw
from tests.support.late import Days, day_of, quiet, same_rows_other_cause


def until_renewed(days, world, **options):
    for day in range(1, 7):
        gate = days.run(day, world, **options)
        if gate.result["action"] == "retrain" and gate.document("verdict")["renews"]:
            return day, gate
    raise AssertionError("No renewal was due.")


def offer(days, gate, model, **options):
    folder = days.fraud.registry.scratch() / "model"
    save_sklearn(model, folder, days.rows[1].drop(columns=LABEL))
    with connect(gate.endpoint) as session:
        options = {"labels": open_labels(days.labels), "trained_until": None, **options}
        offer_renewal(OpenRun.of(session, gate.pinned), candidate_uri=str(folder), **options)
    gate.run_task("promote")
    return gate.result["outcome"]


def fitted(estimator, *frames):
    rows = pd.concat(frames)
    return estimator.fit(rows.drop(columns=LABEL), rows[LABEL])


def test_a_renewal_is_judged_on_rows_that_it_never_saw_and_becomes_the_base(fraud):
    days, seen = Days(fraud, renew=True), []

    def train_fn(features, labels, sample_weight):
        seen.append(set(features["amount"]))
        return LogisticRegression().fit(features, labels, sample_weight)

    day, gate = until_renewed(days, same_rows_other_cause, train_fn=train_fn)
    renewed = gate.result["new_version"]

    assert gate.result["outcome"] == "promoted"
    assert seen[-1] >= {*days.rows[day - 2]["amount"], *pd.read_parquet(fraud.train)["amount"]}
    assert seen[-1].isdisjoint(days.rows[day - 1]["amount"])
    assert days.true_loss(same_rows_other_cause) < 0.7 * days.true_loss(same_rows_other_cause, "1")

    after = days.run(day + 1, same_rows_other_cause, renew=False)

    assert after.pinned.base_version == renewed
    assert "Of 2 labelled batches" in after.document("verdict")["assumption"]
    with connect(after.endpoint) as session:
        [seen_twice, _] = read_book(session, after.pinned).events
    assert seen_twice.arrivals.news == (gate.pinned.time.timestamp(),)
    assert gate.document("audit")["serving_version"] == gate.pinned.model_version
    assert days.true_loss(same_rows_other_cause) <= days.true_loss(same_rows_other_cause, renewed)


def test_a_renewal_that_gains_nothing_is_not_promoted(fraud):
    _, gate = until_renewed(Days(fraud, renew=True), quiet)

    assert (gate.result["outcome"], fraud.versions) == ("lost", ["1"])


def test_a_renewal_keeps_the_sampling_of_the_training_data(fraud):
    draw(3000, 0.5, seed=1).to_parquet(fraud.train)
    fraud.register()
    shares = []

    def train_fn(features, labels, sample_weight):
        shares.append(np.average(labels, weights=sample_weight))
        return LogisticRegression().fit(features, labels, sample_weight)

    until_renewed(Days(fraud, renew=True), quiet, train_fn=train_fn)

    assert shares == [pytest.approx(0.5)]


def test_a_users_model_is_judged_whatever_the_verdict(fraud):
    days = Days(fraud, promote=False)
    gate = [days.run(day, same_rows_other_cause) for day in (1, 2, 3, 4)][-1]
    assert gate.result["action"] != "retrain"
    gate.promote, model = True, fitted(LogisticRegression(), days.rows[1], days.rows[2])

    assert offer(days, gate, model, trained_until=str(day_of(2))) == "promoted"
    assert days.true_loss(same_rows_other_cause) < 0.1


def test_a_users_model_that_may_have_seen_every_label_waits_for_new_ones(fraud):
    days = Days(fraud)
    days.run(1, quiet)
    second = days.run(2, quiet)
    by_heart = fitted(DecisionTreeClassifier(random_state=0), days.rows[1])

    assert offer(days, second, by_heart) == "untried"
    third = days.run(3, quiet)

    assert offer(days, third, fitted(DecisionTreeClassifier(random_state=0), days.rows[2])) == "lost"
    assert fraud.versions == ["1"]


def test_after_a_rollback_the_next_renewal_waits_for_a_person(fraud):
    days = Days(fraud, renew=True)
    day, _ = until_renewed(days, same_rows_other_cause)
    before = fraud.aliases["champion-previous"]
    fraud.move(before)

    again = days.run(day + 1, same_rows_other_cause)

    assert (again.document("verdict")["renews"], again.result["outcome"]) == (True, "challenger")
    assert ("rolled back the last renewal" in again.result["reason"], fraud.aliases["champion"]) == (
        True,
        before,
    )


def test_renewals_go_on_when_the_holdout_is_outgrown_and_never_train_on_unfair_labels(fraud):
    days, seen = Days(fraud, renew=True), []
    flagged = quiet(4000, 1).query("amount + velocity > 3")
    days.label(0, flagged)

    def train_fn(features, labels, sample_weight):
        seen.append(set(features["amount"]))
        return LogisticRegression().fit(features[3000:], labels[3000:])

    for day in range(1, 7):
        days.run(
            day,
            same_rows_other_cause,
            train_fn=lambda X, y, w: (
                train_fn(X, y, w) if len(X) > 3000 else LogisticRegression().fit(X, y, w)
            ),
        )

    assert len(seen) >= 2
    assert all(rows.isdisjoint(flagged["amount"]) for rows in seen)
