from dataclasses import replace

import numpy as np
import pytest

from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.mixture import Controls
from airflow_labelshift.stats.predictions import Measurement, parse_predictions
from airflow_labelshift.stats.sample import thin
from airflow_labelshift.stats.summary import summarize
from tests.support.scores import draw_scores, shifted_pair


def summary_of(scores):
    return summarize(parse_predictions(scores, Measurement(range(scores.shape[1]))))


def thinned(scores, size):
    whole = summary_of(scores)
    return replace(whole, sample=thin(whole.sample, size))


def plain_and_controlled(summary, values):
    plain, controls = summary.sample.weights @ values / summary.rows, Controls.of(summary)
    return plain, controls.improve(plain, values[controls.rows]).mean


@pytest.mark.parametrize("power", [1, 2, 3])
def test_a_sample_gives_the_batch_s_mean_of_a_polynomial(power):
    _, scores = draw_scores(np.random.default_rng(0), [0.2] * 5, 20_000, margin=1)
    summary = thinned(scores, 1_000)
    plain, controlled = (
        np.linalg.norm(mean - (scores**power).mean(axis=0))
        for mean in plain_and_controlled(summary, summary.sample.scores**power)
    )
    assert controlled < plain / 15


def test_a_control_that_the_sample_has_hardly_seen_vary_is_muted():
    """Two classes almost never score together, but do in a few rows that the sample missed."""
    _, scores = draw_scores(np.random.default_rng(0), [0.2] * 5, 20_000, margin=1)
    scores[:, 3:] *= np.where(scores[:, 3:] < scores[:, [4, 3]], 1e-4, 1)
    scores /= scores.sum(axis=1, keepdims=True)
    sample = thinned(scores, 1_000).sample
    scores[:10] = [0, 0, 0, 0.5, 0.5]
    summary = replace(summary_of(scores), sample=sample)
    _, found = plain_and_controlled(summary, np.sqrt(sample.scores))
    np.testing.assert_allclose(found, np.sqrt(scores).mean(axis=0), atol=0.005)


def test_the_sample_s_own_noise_widens_the_interval():
    labels, held, batch = shifted_pair(
        0, [0.2] * 5, [0.6, 0.37, 0.01, 0.01, 0.01], holdout_rows=50_000, batch_rows=50_000, margin=1
    )
    holdout = holdout_from_arrays(labels, held, Measurement(range(5)))
    whole, part = (estimate_from_summary(holdout, each) for each in (summary_of(batch), thinned(batch, 200)))
    widths = [(each.prevalence_high - each.prevalence_low).sum() for each in (whole, part)]
    assert widths[1] > 1.2 * widths[0]


def test_a_rare_class_gets_more_than_its_share_of_the_sample():
    _, scores = draw_scores(np.random.default_rng(0), [0.495, 0.495, 0.01], 20_000, margin=5)
    assert (thinned(scores, 1_000).sample.predicted == 2).sum() > 50


def test_the_sample_is_spread_evenly_over_confidence():
    _, scores = draw_scores(np.random.default_rng(0), [0.4, 0.3, 0.3], 20_000)
    sample, cuts = thinned(scores, 600).sample, np.linspace(0.4, 1, 30)
    found = sample.weights @ (sample.scores.max(axis=1)[:, None] < cuts) / 20_000
    # A random sample of 600 would be off by about 0.035 somewhere.
    np.testing.assert_allclose(found, (scores.max(axis=1)[:, None] < cuts).mean(axis=0), atol=0.008)


def test_the_histogram_resolves_a_timid_model():
    _, scores = draw_scores(np.random.default_rng(0), [0.5, 0.5], 20_000, distort=lambda logits: logits / 500)
    sample = summary_of(scores).sample
    assert np.cov(sample.scores[:, 1], aweights=sample.weights, ddof=0) == pytest.approx(
        scores[:, 1].var(), rel=0.01
    )


def test_the_sample_is_the_same_for_any_order_of_rows_and_classes():
    _, scores = draw_scores(np.random.default_rng(0), [0.4, 0.3, 0.3], 90_000, margin=1)
    shuffled = scores[np.random.default_rng(1).permutation(90_000)][:, [2, 0, 1]]
    first, second = (thinned(each, 5_000).sample.scores for each in (scores, shuffled))
    assert sorted(first[:, [2, 0, 1]].tolist()) == sorted(second.tolist())
