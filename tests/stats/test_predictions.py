import numpy as np
import pandas as pd
import pytest

from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.stats.predictions import Measurement, as_predictions, concatenate, parse_predictions

CLASSES = ("fraud", "ok")


def test_threshold_cuts_the_positive_class_from_that_value_up():
    found = as_predictions(
        Measurement(CLASSES, threshold=0.2, positive_class="fraud"), scores=[0.1, 0.2, 0.6]
    )
    assert found.predicted.tolist() == [1, 0, 0]
    np.testing.assert_allclose(found.scores, [[0.1, 0.9], [0.2, 0.8], [0.6, 0.4]])


def test_a_threshold_beats_labels_which_beat_the_most_probable_class():
    given = {"scores": [[0.7, 0.3]], "labels": ["ok"]}
    assert as_predictions(Measurement(CLASSES), scores=given["scores"]).predicted.tolist() == [0]
    assert as_predictions(Measurement(CLASSES), **given).predicted.tolist() == [1]
    assert as_predictions(Measurement(CLASSES, threshold=0.9), **given).predicted.tolist() == [0]


def test_rounding_is_accepted_and_the_input_is_left_alone():
    raw = np.array([[1.00001, 0.00001], [0.33, 0.66]])
    assert parse_predictions(raw, Measurement(CLASSES)).scores.tolist() == [[1, 0.00001], [0.33, 0.66]]
    assert raw[0, 0] == 1.00001


def test_columns_named_after_the_classes_are_read_by_name():
    frame = pd.DataFrame({"ok": [0.9], "fraud": [0.1]})
    assert parse_predictions(frame, Measurement(CLASSES)).scores.tolist() == [[0.1, 0.9]]


def test_concatenate_skips_empty_parts_and_refuses_unlike_ones():
    hard, soft = (
        parse_predictions(["ok"], Measurement(CLASSES)),
        parse_predictions([[1, 0]], Measurement(CLASSES)),
    )
    assert concatenate([hard, parse_predictions([], Measurement(CLASSES)), hard]).predicted.tolist() == [1, 1]
    with pytest.raises(LabelShiftError, match="differ"):
        concatenate([hard, soft])


@pytest.mark.parametrize(
    ("raw", "options", "message"),
    [
        ([[-2.5, 3.5]], {}, r"-2\.5, outside 0 to 1.*logits"),
        ([[np.inf, 0]], {}, "inf"),
        ([[0.5, 0.5], [np.nan, 1]], {}, "NaN in 1 of 2 rows, first in row 1"),
        ([[0.2, 0.3, 0.5]], {}, r"shape \(1, 3\).*need \(1, 2\)"),
        ([[0.9, 0.8]], {}, r"sum to 1\.7.*multi-label"),
        (np.zeros((2, 5, 2)), {}, "Multi-label"),
        ([["a", "b"]], {}, "must be numbers"),
        ([0.2, 7.5], {}, "outside 0 to 1.*regressor"),
        (["ok"], {"threshold": 0.5}, "needs probabilities"),
        ([[1, 0]], {"threshold": 50}, "from 0 to 1"),
        ([[1, 0]], {"positive_class": "spam"}, "'spam'.*'fraud', 'ok'"),
    ],
)
def test_bad_predictions_are_refused(raw, options, message):
    with pytest.raises(LabelShiftError, match=message):
        parse_predictions(raw, Measurement(CLASSES, **options))


def test_one_column_of_fractions_is_the_positive_score_of_two_classes_alone():
    assert parse_predictions([0.2, 0.7], Measurement(CLASSES)).scores[:, 1].tolist() == [0.2, 0.7]
    with pytest.raises(LabelShiftError, match=r"regressor.*one column per class"):
        parse_predictions([0.2, 0.7], Measurement(range(3)))
