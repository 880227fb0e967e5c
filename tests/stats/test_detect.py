import numpy as np
import pytest
from scipy import stats

from airflow_labelshift import LabelShiftError, detect_shift
from tests.support.scores import draw_scores, scores_for, shifted_pair


def test_chi2_and_score_on_labels_are_scipy_s_chi_square():
    table = [[50, 30, 20, 0], [30, 45, 21, 4]]
    sides = [np.repeat(["a", "b", "c", "only in the batch"], counts) for counts in table]
    expected = stats.chi2_contingency(table, correction=False)
    assert detect_shift(*sides).method == "chi2"
    for method in ("chi2", "score"):
        test = detect_shift(*sides, method=method)
        assert (test.statistic, test.pvalue) == pytest.approx((expected.statistic, expected.pvalue))


@pytest.mark.parametrize("rows", [300, 30_000])
def test_ks_is_scipy_s_on_predicted_classes(rows):
    _, holdout, batch = shifted_pair(0, [0.3, 0.3, 0.4], [0.33, 0.3, 0.37], batch_rows=rows)
    expected = stats.ks_2samp(holdout.argmax(axis=1), batch.argmax(axis=1))
    test = detect_shift(holdout, batch, method="ks")
    assert (test.statistic, test.pvalue) == pytest.approx((expected.statistic, expected.pvalue))


def test_score_is_the_pooled_quadratic_form():
    _, holdout, batch = shifted_pair(0, [0.3, 0.3, 0.4], [0.35, 0.3, 0.35], batch_rows=400)
    gap = (batch.mean(axis=0) - holdout.mean(axis=0))[:2]
    pooled = np.cov(np.vstack([holdout, batch])[:, :2].T, ddof=0)
    expected = gap @ np.linalg.solve(pooled, gap) / (1 / 1_000 + 1 / 400)
    test = detect_shift(holdout, batch)
    assert test.method == "score"
    assert (test.statistic, test.pvalue) == pytest.approx((expected, stats.chi2.sf(expected, 2)))
    assert detect_shift(holdout[::-1, ::-1], batch[:, ::-1]).pvalue == pytest.approx(test.pvalue)


@pytest.mark.parametrize("batch_rows", [30, 50_000])
def test_about_one_quiet_batch_in_twenty_is_rejected(batch_rows):
    rng = np.random.default_rng(0)
    _, pool = draw_scores(rng, [0.8, 0.2], 100_000)
    pvalues = [
        detect_shift(*(pool.take(rng.integers(len(pool), size=n), axis=0) for n in (500, batch_rows))).pvalue
        for _ in range(500)
    ]
    assert 0.02 < np.mean(np.less(pvalues, 0.05)) < 0.08  # Three standard errors.


def test_one_stray_row_of_a_rare_class_is_no_shift():
    holdout, batch = [0] * 1_994 + [1] * 6, [0] * 29 + [1]
    exact = stats.fisher_exact([[1_994, 6], [29, 1]]).pvalue
    assert detect_shift(holdout, batch, method="chi2").pvalue < 0.01
    assert detect_shift(holdout, batch).pvalue == pytest.approx(exact, rel=0.15)
    assert detect_shift(holdout, batch + [1] * 3).pvalue < 1e-4


def test_the_level_holds_for_small_batches_of_a_sharp_model_with_a_rare_class():
    rng = np.random.default_rng(0)
    pairs = [[draw_scores(rng, [0.995, 0.005], n, margin=8)[1] for n in (2_000, 30)] for _ in range(400)]
    default, plain = (
        np.mean([detect_shift(*pair, method=method).pvalue < 0.05 for pair in pairs])
        for method in ("auto", "score")
    )
    assert default < 0.065 < plain


def test_a_rebalanced_holdout_is_compared_at_the_source_mix():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], 2_000)
    holdout, (_, batch) = scores_for(rng, labels, 2), draw_scores(rng, [0.99, 0.01], 5_000)
    assert detect_shift(holdout, batch).pvalue < 1e-50
    assert detect_shift(holdout, batch, y_true=labels, source_prevalence=0.01).pvalue > 0.01


def test_threshold_sets_the_predicted_classes():
    _, holdout, batch = shifted_pair(0, [0.5, 0.5], [0.45, 0.55])
    cut = detect_shift(holdout, batch, method="chi2", threshold=0.9, positive_class=0)
    assert cut.pvalue == pytest.approx(detect_shift(holdout[:, 0] >= 0.9, batch[:, 0] >= 0.9).pvalue)


def test_labels_can_be_tested_against_probabilities():
    _, holdout, batch = shifted_pair(0, [0.5, 0.5], [0.45, 0.55])
    mixed = detect_shift(holdout, np.array(["a", "b"])[batch.argmax(axis=1)], classes=["a", "b"])
    assert mixed == detect_shift(holdout, batch, method="chi2")


@pytest.mark.parametrize("constant", ["a", [0.3, 0.7]])
@pytest.mark.parametrize("method", ["auto", "ks", "chi2", "score"])
def test_constant_predictions_show_no_shift(constant, method):
    test = detect_shift([constant] * 70, [constant] * 33, method=method)
    assert (test.statistic, test.pvalue) == (0, 1)


@pytest.mark.parametrize(
    ("holdout", "batch", "options", "message"),
    [
        ([0, 1], [], {}, "the batch 0"),
        ([0, 1], ["bad", "good"], {}, r"\[0, 1\] on the holdout and \['bad', 'good'\]"),
        (np.eye(2), np.eye(3), {}, r"shape \(3, 3\)"),
        ([0.1, 4.5, 0.7], [0.1, 0.2], {}, "regressor"),
        ([0, 1], [0, 1], {"method": "mmd"}, "'mmd'.*'score'"),
        ([0, 1], [0, 1], {"source_prevalence": 0.1}, "y_true"),
    ],
)
def test_bad_input_is_refused(holdout, batch, options, message):
    with pytest.raises(LabelShiftError, match=message):
        detect_shift(holdout, batch, **options)
