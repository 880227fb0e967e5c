import numpy as np
import pytest
from scipy import stats

from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.stats.arrays import pack
from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, Moments, merge_summaries, summarize
from airflow_labelshift.tracking.documents import decode, encode
from tests.support.scores import shifted_pair


def summary_of(raw, k, **options):
    return summarize(parse_predictions(raw, Measurement(range(k))), **options)


@pytest.mark.parametrize("hard", [False, True])
def test_merged_moments_are_numpy_s_of_the_whole(hard):
    scores = np.random.default_rng(0).dirichlet([1, 2, 3], 500)
    raw, values = (scores.argmax(axis=1), np.eye(3)[scores.argmax(axis=1)]) if hard else (scores, scores)
    parts = (summary_of(part, 3).to_bytes() for part in np.split(raw, [0, 1, 200, 200]))
    merged = merge_summaries(map(BatchSummary.from_bytes, parts)).moments
    moments = decode(encode(merged), Moments, where="summary.json")
    assert moments.rows == 500
    assert moments.counts.tolist() == np.bincount(scores.argmax(axis=1)).tolist()
    np.testing.assert_allclose(moments.mean, values.mean(axis=0))
    np.testing.assert_allclose(moments.covariance, np.cov(values.T, ddof=0))
    np.testing.assert_allclose(moments.third, stats.moment(values, 3))


@pytest.mark.parametrize("k", [2, 10])
def test_a_large_batch_is_bounded_and_splitting_it_hardly_moves_the_estimate(k):
    target = np.arange(1, k + 1) / (k * (k + 1) / 2)
    labels, held, batch = shifted_pair(k, np.full(k, 1 / k), target, holdout_rows=4_000, batch_rows=600_000)
    holdout = measure_holdout(labels, parse_predictions(held, Measurement(range(k))), Measurement(range(k)))
    whole = summary_of(batch, k)
    # Sorted chunks are the hardest case: no two look alike.
    chunks = np.array_split(batch[np.argsort(batch[:, 0])], 23)
    merged = merge_summaries(summary_of(chunk, k, entity=np.arange(len(chunk))) for chunk in chunks)
    assert len(merged.to_bytes()) < 5_000_000
    assert merged.sample.weights.sum() == pytest.approx(600_000)
    assert merged.moments.counts.tolist() == whole.moments.counts.tolist()
    first = estimate_from_summary(holdout, whole)
    second = estimate_from_summary(holdout, merge_summaries(summary_of(chunk, k) for chunk in chunks))
    assert (abs(first.prevalence - second.prevalence) < np.sqrt(np.diag(first.covariance)) / 4).all()


def test_the_histogram_keeps_tied_scores_exact():
    rows = [[0.9, 0.1], [0.3, 0.7], [0.0, 1.0]]
    sample = summary_of(np.repeat(rows, [30_000, 20_000, 7], axis=0), 2).sample
    assert sample.scores.tolist() == rows
    assert sample.weights.tolist() == [30_000, 20_000, 7]


def test_the_sample_keeps_repeated_rows_in_proportion_and_every_row_of_a_rare_class():
    rows = np.array([[0.8, 0.2, 0], [0.8, 0, 0.2], [0, 0, 1]])
    sample = summary_of(np.repeat(rows, [270_000, 180_000, 5], axis=0), 3).sample
    masses = [sample.weights[(sample.scores == row).all(axis=1)].sum() for row in rows]
    assert len(sample) <= 100_000
    np.testing.assert_allclose(masses, [270_000, 180_000, 5], rtol=1e-4)


def test_an_empty_batch_has_a_summary():
    empty = BatchSummary.from_bytes(merge_summaries([summary_of([], 2, entity=[])] * 2).to_bytes())
    assert empty.rows == 0
    assert all(np.isfinite(value).all() for value in vars(empty.moments).values())


def test_unlike_parts_do_not_merge():
    with pytest.raises(LabelShiftError, match="differ"):
        merge_summaries([summary_of([0], 2), summary_of([[1, 0]], 2)])


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "damaged"), (b"PK\x03\x04", "damaged"), (pack({}, {}, version=99), "format 99")],
)
def test_damaged_or_newer_bytes_are_refused(data, message):
    with pytest.raises(LabelShiftError, match=message):
        BatchSummary.from_bytes(data)
