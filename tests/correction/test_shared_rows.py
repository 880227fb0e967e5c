"""Rows that a holdout shares with other rows, against those that coincide by chance."""

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.correction.holdout_checks import count_shared, hash_features
from tests.support import classifiers
from tests.support.fraud import LABEL, draw


def shared(holdout, other):
    columns = [name for name in holdout if name != LABEL]
    return count_shared(*(hash_features(each, each[LABEL].to_numpy(), columns) for each in (holdout, other)))


def test_overlap_is_found_only_beyond_chance():
    drawn = (classifiers.draw(1000, [0.5, 0.5], seed=seed, text=True) for seed in (0, 1))
    train, holdout = (X.assign(**{LABEL: pd.factorize(y, sort=True)[0]}) for X, y in drawn)
    assert shared(holdout, train) == 0
    for decimals in (0, 1):
        assert shared(holdout.round(decimals), train.round(decimals)) == 0
    holdout.iloc[:30] = train.iloc[:30]
    assert shared(holdout.astype({"a": "float32", "shop": "category"}), train) == 30


@pytest.mark.parametrize("decimals", [0, 1, 2, 3])
@pytest.mark.parametrize(("rows", "share"), [(100, 0.2), (3000, 0.2), (3000, 0.5), (20_000, 0.01)])
def test_rows_that_coincide_by_chance_are_not_shared(decimals, rows, share):
    for seed in range(0, 20, 2):
        train, holdout = draw(5000, 0.2, seed).round(decimals), draw(rows, share, seed + 1).round(decimals)
        assert shared(holdout, train) == 0
        assert shared(holdout, train.sample(frac=2, replace=True, random_state=seed)) == 0
        if holdout.duplicated().any():
            assert shared(holdout, train.drop_duplicates()) == 0


@pytest.mark.parametrize("decimals", [1, 2, 8])
def test_a_part_of_the_training_rows_is_found_among_chance_matches(decimals):
    train = draw(4000, 0.2, 1).round(decimals)

    assert shared(train[:2000], train) == 2000


def test_overlap_is_found_in_a_rare_class_alone_and_in_repeated_training_rows():
    train, fresh = draw(20_000, 0.005, 1), draw(5000, 0, 2)

    assert shared(pd.concat([fresh, train[train[LABEL] == 1][:25]]), train) == 25
    assert shared(train[:2000], pd.concat([train] * 3)) == 2000


def test_a_few_shared_rows_change_no_estimate_and_pass():
    train = draw(100_000, 0.5, 1)

    assert shared(pd.concat([draw(5000, 0.5, 2), train[:10]]), train) == 0


def test_rows_match_whatever_their_types():
    times = pd.date_range("2026-01-01", periods=500, freq="h", tz="Europe/Paris")
    train = draw(500, 0.5, 1).assign(at=times, code=np.arange(500) % 7)
    holdout = train.assign(at=times.tz_convert("UTC").as_unit("s")).astype({"code": "category"})

    assert shared(holdout, train.astype({"code": float})) == 500
