"""A holdout that has rows of the training data or of the late labels."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from airflow_labelshift.errors import DataError
from airflow_labelshift.steps import measure
from tests.steps.test_renewal import fitted, offer, until_renewed
from tests.support.fraud import SHIFTED, SOURCE, draw
from tests.support.gate_steps import Gate, run_gate
from tests.support.late import Days, day_of, quiet, unseen_fraud


def test_a_holdout_of_training_rows_is_refused_on_every_run_until_it_is_mended(fraud):
    fraud.register(DecisionTreeClassifier(random_state=0))
    holdout = fraud.folder / "holdout.csv"
    pd.concat([pd.read_parquet(fraud.train)[:600], draw(2400, SOURCE, 2)]).to_csv(holdout, index=False)

    for day in (1, 2):
        with pytest.raises(DataError, match="600 of the holdout's 3,000 rows also occur in the training"):
            run_gate(fraud, SOURCE, day, holdout=str(holdout))

    assert run_gate(fraud, SOURCE, 3).answer == ("stable", "keep")


def with_training_rows_for_a_holdout(fraud):
    """Return a gate on a shifted batch, which cannot find its `train`."""
    Path(fraud.train).replace(fraud.holdout)
    return Gate(fraud, fraud.batch(SHIFTED))


def test_a_gate_that_adjusts_fails_at_once_if_it_cannot_read_train(fraud):
    gate = with_training_rows_for_a_holdout(fraud)
    gate.batch = replace(gate.batch, correction="adjust")

    with pytest.raises(DataError, match=r"train\.parquet"):
        gate.run(until="confusion_matrix")


def test_only_a_refit_may_follow_a_holdout_that_was_not_searched(fraud):
    gate = with_training_rows_for_a_holdout(fraud).run(until="test_shift")
    assert "could not be searched" in gate.report()

    gate.adjust = True
    with pytest.raises(DataError, match=r"could not be searched.*would mislead the comparison"):
        gate.run(start="retrain")

    gate.adjust = False
    draw(3000, SOURCE, 7).to_parquet(fraud.train)  # as on a worker that can reach it
    assert gate.run(start="retrain").result["new_version"] == "2"


def test_discrete_rows_that_coincide_are_corrected_as_ever(fraud):
    for path, rows in ((fraud.train, draw(3000, SOURCE, 1)), (fraud.holdout, draw(3000, SOURCE, 2))):
        rows.round().to_parquet(path)
    fraud.register()
    days = Days(fraud)

    assert days.run(1, lambda rows, seed: draw(rows, SHIFTED, seed).round()).result["outcome"] == "promoted"


def test_the_training_data_is_read_again_only_when_it_or_the_holdout_changes(fraud, monkeypatch):
    read, hash_source = [], measure.hash_source
    monkeypatch.setattr(measure, "hash_source", lambda *a, **k: read.append(a[0]) or hash_source(*a, **k))
    run_gate(fraud, SOURCE, 1)
    run_gate(fraud, SOURCE, 2)
    assert len(read) == 2

    pd.concat(map(pd.read_parquet, (fraud.train, fraud.holdout))).to_parquet(fraud.train)

    with pytest.raises(DataError, match="3,000 of the holdout's 3,000 rows"):
        run_gate(fraud, SOURCE, 3)


def test_labels_that_have_rows_of_the_holdout_promote_nothing_and_later_ones_do(fraud):
    days = Days(fraud, adjust=True)
    first = days.run(1, unseen_fraud)
    pd.concat([pd.read_parquet(fraud.holdout), days.rows[1][:300]]).to_parquet(fraud.holdout)

    with pytest.raises(DataError, match="has rows of the holdout"):
        days.run(2, unseen_fraud)

    assert (first.result["action"], fraud.versions) == ("keep", ["1"])
    assert days.run(3, unseen_fraud).result["outcome"] == "promoted"


def with_first_labels_in_the_holdout(days):
    rows = quiet(2000, 1002)[:300]
    pd.concat([pd.read_parquet(days.fraud.holdout), rows]).to_parquet(days.fraud.holdout)
    return days


def test_a_renewal_that_would_train_on_rows_of_the_holdout_is_refused(fraud):
    days = with_first_labels_in_the_holdout(Days(fraud, renew=True))

    with pytest.raises(DataError, match=r"300 of the holdout's 3,300 rows .* and the late labels"):
        until_renewed(days, quiet)


def test_so_is_a_users_model(fraud):
    days = with_first_labels_in_the_holdout(Days(fraud, promote=False))
    gate = [days.run(day, quiet) for day in (1, 2, 3, 4)][-1]
    gate.promote, model = True, fitted(LogisticRegression(), days.rows[1], days.rows[2])

    with pytest.raises(DataError, match=r"also occur in the training data \(the late labels"):
        offer(days, gate, model, trained_until=str(day_of(2)))
