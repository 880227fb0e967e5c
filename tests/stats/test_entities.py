import numpy as np
import pytest

from airflow_labelshift import LabelShiftError, detect_shift, estimate_shift
from airflow_labelshift.stats.entities import entity_buckets
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.predictions import Measurement, parse_predictions
from airflow_labelshift.stats.summary import merge_summaries, summarize
from tests.support.scores import draw_scores, shifted_pair


def test_an_id_has_one_bucket_whatever_its_type():
    ids = np.array([7, -3, 2**40])
    expected = entity_buckets(ids, 3).tolist()
    for spelling in (ids.astype(float), ids.astype(str), ids.astype(object)):
        assert entity_buckets(spelling, 3).tolist() == expected
    assert len(set(entity_buckets([f"customer {i}" for i in range(1_000)], 1_000))) > 850


@pytest.mark.parametrize(
    ("ids", "message"), [(["a", None], "missing in 1 of 2"), ([1], "1 entity ids for 2")]
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(LabelShiftError, match=message):
        entity_buckets(ids, 2)


@pytest.mark.parametrize("hard", [False, True])
def test_copies_in_other_shards_add_no_information(hard):
    _, scores = draw_scores(np.random.default_rng(0), [0.5, 0.3, 0.2], 2_000)
    shard = summarize(
        parse_predictions(scores.argmax(axis=1) if hard else scores, Measurement(range(3))),
        entity=range(2_000),
    )
    assert merge_summaries([shard] * 5).moments.effective_rows == pytest.approx(2_000, rel=0.08)


def test_copied_rows_leave_the_intervals_as_wide_as_the_originals():
    labels, holdout, batch = shifted_pair(0, [0.7, 0.3], [0.4, 0.6])
    plain = estimate_shift(labels, holdout, batch)
    copied = [np.repeat(values, 6, axis=0) for values in (labels, holdout, batch)]
    ids = np.repeat(np.arange(1_000), 6)
    robust = estimate_shift(*copied, holdout_entity=ids, target_entity=ids)
    for low, high in (("prevalence_low", "prevalence_high"), ("weights_low", "weights_high")):
        widths = [getattr(result, high) - getattr(result, low) for result in (robust, plain)]
        np.testing.assert_allclose(*widths, rtol=0.1)
    assert robust.separation == pytest.approx(plain.separation, rel=0.1)


@pytest.mark.parametrize("entities", [15, 300])
def test_the_level_holds_when_entities_have_unequal_numbers_of_rows(entities):
    rng = np.random.default_rng(entities)
    rejected = []
    for _ in range(300):
        (_, holdout), (_, own) = (draw_scores(rng, [0.5, 0.3, 0.2], n) for n in (1_000, entities))
        ids = np.repeat(np.arange(entities), rng.geometric(0.2, entities))
        rejected.append([detect_shift(holdout, own[ids], target_entity=e).pvalue < 0.05 for e in (ids, None)])
    robust, plain = np.mean(rejected, axis=0)
    assert robust < 0.085 < 0.4 < plain  # Up to three standard errors over 0.05.


def test_an_entity_that_supplies_most_rows_cannot_hide():
    ids = np.append(np.zeros(900, int), np.arange(1, 101))
    summary = summarize(parse_predictions(ids % 2, Measurement(range(2))), entity=ids)
    assert summary.moments.effective_rows < 3  # Its one draw decides the mean.


def test_entities_that_repeat_in_one_class_count_in_full():
    labels = np.repeat(np.arange(10), [20, *[400] * 9])
    ids = np.repeat(np.arange(len(labels)), np.where(labels == 0, 20, 1))
    summary = summarize(parse_predictions(labels[ids], Measurement(range(10))), entity=ids)
    # Class 0's share has about 18 times the plain variance; the mean over the nine directions is about 3.
    assert summary.moments.design_effect > 10
    assert summary.class_effects[0] == pytest.approx(18, rel=0.15)


def test_an_entity_in_several_classes_ties_their_means():
    labels, ids = np.arange(400) % 2, np.arange(400) // 2
    positive = 0.2 + 0.3 * labels + np.random.default_rng(0).uniform(0, 0.3, 200)[ids]
    scores = np.column_stack([1 - positive, positive])
    holdout = holdout_from_arrays(labels, scores, Measurement(range(2)), entity=ids)
    # Both means move as one, which doubles the variance of their average.
    np.testing.assert_allclose(holdout.effective_class_rows, 100, rtol=0.1)
