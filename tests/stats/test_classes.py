import json

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.stats.classes import classes_from_text, encode_labels, resolve_classes


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([10, 2, 2]), "[2, 10]"),
        (np.array([-1, 1, 70_000]), "[-1, 1, 70000]"),
        (["2", "10"], '["10", "2"]'),
        (np.array([True, False]), "[false, true]"),
        (np.array([1, 0], dtype=np.float32), "[0.0, 1.0]"),
        (pd.Series(["z", "a", "m"], dtype="category"), '["a", "m", "z"]'),
        (pd.DataFrame({"y": ["", ".."]}), '["", ".."]'),
    ],
)
def test_classes_are_sorted_plain_values(labels, expected):
    assert json.dumps(resolve_classes(labels)) == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["10", "2", "2.0"], (2, 10)),
        (["007", "101", "cat"], ("007", "101", "cat")),
        (["007", "7"], ("007", "7")),
        (["yes", " yes", "Yes", "no"], ("no", "yes")),
        (["True", "false"], (False, True)),
        (["1e3", "nan"], ("1e3", "nan")),
    ],
)
def test_classes_from_text(texts, expected):
    classes = classes_from_text(texts)
    assert repr(classes) == repr(expected)
    assert set(encode_labels(texts, classes, what="labels")) == set(range(len(expected)))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1.0, 0.0], (0, 1)),
        ([True, False], (0, 1)),
        ([1, 0], (False, True)),
        (["1.0", "0"], (0, 1)),
        (["TRUE", "false"], (0, 1)),
        ([101, 7], ("7", "101")),
        (["7", "007"], ("007", "7")),
        ([" Dog", "CAT "], ("cat", "dog")),
        (["a", "A"], ("A", "a")),
        (np.array([b"dog", b"cat"]), ("cat", "dog")),
    ],
)
def test_equivalent_spellings_match(labels, classes):
    assert encode_labels(labels, classes, what="labels").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["bad", "good"], (0, 1), r"\['bad', 'good'\], but the classes are \[0, 1\]"),
        ([7], ("007", "008"), r"hold \[7\]"),
        ([" a"], ("A", "a"), "hold"),
        ([0, None, None], (0, 1), "missing in 2 of 3 rows"),
        ([0, np.nan, np.nan], (0, 1), "missing in 2 of 3 rows"),
        (["a", float("nan")], ("a", "nan"), "missing in 1 of 2 rows"),
        (pd.array([True, None], dtype="boolean"), (0, 1), "missing in 1 of 2 rows"),
        ([0.3, 1.7], (0, 1), "regressor"),
        (np.linspace(0, 1, 9_000), (0, 1), "regressor"),
        (np.eye(2), (0, 1), "Multi-label"),
        ([[0], [0, 1]], (0, 1), "multi-label"),
        (pd.Series([[0], [0, 1]]), (0, 1), "Multi-label"),
    ],
)
def test_bad_labels_are_refused(labels, classes, message):
    with pytest.raises(LabelShiftError, match=message):
        encode_labels(labels, classes, what="labels")


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([1, 1], None, r"only \[1\]"),
        (np.linspace(0, 1, 50), None, "regressor"),
        (np.arange(1_025), None, "at most 1,024"),
        ([0, 1], [1, 1.0], "none repeated"),
        ([0, 1], "01", "must be a list"),
    ],
)
def test_bad_classes_are_refused(labels, classes, message):
    with pytest.raises(LabelShiftError, match=message):
        resolve_classes(labels, classes)
