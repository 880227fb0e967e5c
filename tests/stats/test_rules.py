"""What each rule of the estimator is for. benchmarks/estimates/switches.py pairs rules with tests."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import log_softmax, softmax

from airflow_labelshift import estimate_shift
from airflow_labelshift.stats.calibration import fit_calibration
from airflow_labelshift.stats.efficient import pool_weights
from airflow_labelshift.stats.mixture import solve_on_simplex
from tests.support.scores import draw_scores, scores_for, shifted_pair


@pytest.mark.parametrize("k", [2, 6])
def test_a_rise_from_one_to_three_percent_is_reported_without_bias(k):
    source, target = (np.append(np.full(k - 1, (1 - share) / (k - 1)), share) for share in (0.01, 0.03))
    draws = (shifted_pair(seed, source, target, holdout_rows=2_000, batch_rows=2_000) for seed in range(150))
    found = [estimate_shift(*draw) for draw in draws]
    # A tenth of the rise, and about three standard errors of this mean.
    assert np.mean([each.prevalence[-1] for each in found]) == pytest.approx(0.03, abs=0.002)


@pytest.mark.parametrize("share", [0.03, 0.3])
def test_two_classes_are_never_pulled_towards_no_change(share):
    mix, source = np.array([1 - share, share]), np.array([1.01 - share, share - 0.01])
    assert pool_weights(mix, np.full(2, 0.01), source).tolist() == mix.tolist()


def test_weights_within_their_noise_are_pulled_together_and_a_clear_move_is_left_alone():
    mix = np.array([0.14, 0.15, 0.16, 0.55])
    pooled = pool_weights(mix, np.full(4, 0.02), np.full(4, 0.25))
    assert np.ptp(pooled[:3]) < 0.5 * np.ptp(mix[:3])
    assert (pooled[3], pooled.sum()) == pytest.approx((0.55, 1))


def test_two_weights_that_meet_by_chance_are_hardly_pulled():
    mix = np.array([0, 0.02, 0.04, 0.06, 0.098, 0.102, 0.14, 0.16, 0.18, 0.2])
    pooled = pool_weights(mix, np.full(10, 0.005), np.full(10, 0.1))
    assert pooled[5] - pooled[4] > 0.75 * 0.004


def test_a_rare_class_is_estimated_nearly_as_well_as_by_the_true_likelihood():
    def likeliest(batch):
        return minimize_scalar(lambda q: -np.log(batch @ [1 - q, q]).sum(), bounds=(0, 1)).x

    draws = [
        shifted_pair(seed, [0.9, 0.1], [0.99, 0.01], holdout_rows=5_000, margin=1.5) for seed in range(60)
    ]
    ours = np.mean([abs(estimate_shift(*draw).prevalence[1] - 0.01) for draw in draws])
    assert ours < 1.25 * np.mean([abs(likeliest(draw[2]) - 0.01) for draw in draws])


def test_a_thin_class_that_one_pass_missed_is_found_by_the_next():
    rng, labels, errors = np.random.default_rng(0), np.repeat(np.arange(30), 5), []
    for _ in range(20):
        target = rng.dirichlet(np.full(30, 0.1))
        draw = labels, scores_for(rng, labels, 30, margin=2.5), draw_scores(rng, target, 1_000, margin=2.5)[1]
        errors.append(
            [abs(estimate_shift(*draw, method=m).prevalence - target).mean() for m in ("efficient", "mlls")]
        )
    efficient, calibrated = np.mean(errors, axis=0)
    assert efficient < 2 * calibrated


def test_a_sound_calibration_steadies_the_means_of_thin_classes():
    rng, labels, errors = np.random.default_rng(0), np.repeat(np.arange(20), 8), []
    for _ in range(30):
        target = rng.dirichlet(np.ones(20))
        draw = labels, scores_for(rng, labels, 20, margin=2.5), draw_scores(rng, target, 3_000, margin=2.5)[1]
        errors.append(
            [abs(estimate_shift(*draw, method=m).prevalence - target).mean() for m in ("efficient", "mlls")]
        )
    efficient, calibrated = np.mean(errors, axis=0)
    assert efficient < 1.1 * calibrated


@pytest.mark.parametrize("method", ["bbse", "efficient"])
def test_a_batch_without_a_row_of_a_class_has_not_shown_that_there_is_none(method):
    labels = np.arange(20_000) % 2
    found = estimate_shift(labels, np.eye(2)[labels], [[1.0, 0.0]] * 100, method=method)
    wilson = stats.binomtest(0, 100).proportion_ci(method="wilson")
    assert found.prevalence_high[1] == pytest.approx(wilson.high, rel=0.05)


@pytest.mark.parametrize("method", ["bbse", "efficient"])
def test_a_class_that_has_made_no_error_yet_is_not_taken_for_flawless(method):
    labels = np.repeat([0, 1], [2_000, 10])
    holdout = np.eye(2)[labels] * 0.8 + 0.1
    found = estimate_shift(
        labels, holdout, np.repeat(holdout[[0, -1]], [3_000, 3_000], axis=0), method=method
    )
    # Ten rows without an error leave room for a recall of 90%, and so for a share of 0.5 / 0.9.
    assert found.prevalence_high[1] > 0.55


def test_errors_that_the_calibration_cannot_express_widen_the_interval():
    """Classes 0 and 1 alone are confused. Shared slopes spread that over all ten classes."""
    labels = np.repeat(np.arange(10), 200)
    predicted = np.where((labels < 2) & (np.arange(2_000) % 200 < 80), 1 - labels, labels)
    scores = np.eye(10) * 0.9 + 0.01
    found = estimate_shift(labels, scores[predicted], scores[np.tile(predicted[:400], 50)])
    error = np.sqrt(2 * 0.5**2 * 0.4 * 0.6 / 200) / (0.6 - 0.4)  # The noise of both recalls, over their gap.
    assert found.prevalence_high[0] - found.prevalence_low[0] > 0.95 * 2 * 1.96 * error


def test_few_rows_of_a_class_widen_the_interval_as_student_s_t_does():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [5_000, 4])
    holdout, (_, batch) = scores_for(rng, labels, 2), draw_scores(rng, [0.5, 0.5], 50_000)
    narrow, wide = (
        estimate_shift(labels, holdout, batch, method="bbse-soft", confidence_level=level)
        for level in (0.5, 0.95)
    )
    # The variance at t grows with t squared, so a limit is the estimate over one plus the relative margin.
    margins = [each.prevalence[1] / each.prevalence_low[1] - 1 for each in (narrow, wide)]
    assert margins[1] / margins[0] == pytest.approx(stats.t.ppf(0.975, 3) / stats.t.ppf(0.75, 3), rel=0.05)


def test_the_interval_lies_around_the_estimate():
    found = estimate_shift(
        *shifted_pair(0, [0.99, 0.01], [0.97, 0.03], holdout_rows=2_000), confidence_level=0.01
    )
    low, share, high = found.prevalence_low[1], found.prevalence[1], found.prevalence_high[1]
    assert share - low == pytest.approx(high - share, rel=0.05)


def test_the_interval_of_mlls_holds_that_of_efficient():
    draw = shifted_pair(
        0,
        [0.3, 0.3, 0.4],
        [0.7, 0.05, 0.25],
        batch_rows=5_000,
        distort=lambda logits: 8 * logits @ [[1, 0.8, 0], [0, 1, 0], [0, 0.6, 1]],
    )
    mlls, efficient = (estimate_shift(*draw, method=method) for method in ("mlls", "efficient"))
    np.testing.assert_allclose(
        mlls.prevalence_low, np.minimum(efficient.prevalence_low, mlls.prevalence), atol=0.003
    )
    np.testing.assert_allclose(
        mlls.prevalence_high, np.maximum(efficient.prevalence_high, mlls.prevalence), atol=0.003
    )


def divergence(scores, truth):
    """Of the fitted calibration from `truth`, the chances from which the labels are drawn."""
    labels = (np.random.default_rng(1).random((len(truth), 1)) > truth.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return stats.entropy(truth, fit_calibration(scores, labels).posteriors(scores), axis=1).mean()


@pytest.mark.parametrize(("floor", "sharpness"), [(1e-30, 25), (1e-6, 10), (1e-2, 4)])
def test_the_calibration_mends_scores_that_lose_their_meaning_at_a_floor(floor, sharpness):
    scores = softmax(sharpness * np.random.default_rng(0).normal(size=(20_000, 3)), axis=1)
    assert divergence(scores, softmax(3 * np.log(scores + floor) / sharpness, axis=1)) < 0.0005


def test_the_calibration_tells_degrees_of_certainty_apart():
    """The other scores are zero but for one, whose class is no likelier for it."""
    doubt = 10 ** np.random.default_rng(0).uniform(-4, -0.5, 20_000)
    scores = np.column_stack([1 - doubt, doubt, 0 * doubt])
    scores = np.take_along_axis(scores, np.random.default_rng(2).random(scores.shape).argsort(axis=1), axis=1)
    assert divergence(scores, softmax(-0.5 * np.log(1 - scores + 1e-4), axis=1)) < 0.0005


def test_a_small_holdout_without_an_error_does_not_make_the_calibration_certain():
    labels = np.arange(20) % 2
    scores = np.eye(2)[labels] * 0.6 + 0.2
    assert fit_calibration(scores, labels).posteriors(scores).max() < 0.99


@pytest.mark.parametrize("observed", [[0.3, 0.3, 0.4], [0.5, 0.5, 0.0]])
def test_the_solution_is_generalised_least_squares_on_the_simplex(observed):
    means, noise = np.array([[0.7, 0.2, 0.1], [0.2, 0.6, 0.3], [0.1, 0.2, 0.6]]), np.diag([1, 0.1, 4])
    found = solve_on_simplex(means, np.array(observed), noise)
    np.testing.assert_allclose(found, least_squares(means, observed, np.linalg.inv(noise)), atol=1e-5)


def least_squares(means, observed, metric):
    k, on_simplex = len(means), {"type": "eq", "fun": lambda q: q.sum() - 1}
    return minimize(
        lambda q: (means @ q - observed) @ metric @ (means @ q - observed),
        np.full(k, 1 / k),
        bounds=[(0, 1)] * k,
        constraints=on_simplex,
        tol=1e-15,
    ).x


def calibrated(labels, holdout, batch):
    def logits(theta, s):
        terms = np.log(s + 1e-30) / 10, np.log(s + 1e-6) / 2, np.log(s + 0.01), -np.log(1 - s + 1e-4) / 2
        return np.tensordot(theta[:4], terms, 1) + theta[4:]

    def loss(theta):
        return (
            theta[:4] @ theta[:4] / 2
            - log_softmax(logits(theta, holdout), axis=1)[np.arange(len(labels)), labels].sum()
        )

    theta = minimize(loss, np.zeros(4 + holdout.shape[1])).x
    return [softmax(logits(theta, side), axis=1) for side in (holdout, batch)]


@pytest.mark.parametrize(
    ("source", "target"), [([0.97, 0.03], [0.95, 0.05]), ([0.5, 0.3, 0.17, 0.03], [0.47, 0.3, 0.15, 0.08])]
)
def test_the_manual_rebuilds_the_estimate_and_its_interval(source, target):
    """The equations in the estimator's docstrings, by general-purpose solvers."""
    labels, holdout, batch = shifted_pair(0, source, target, holdout_rows=600, batch_rows=900, margin=1.5)
    (held, new), n, m, k = calibrated(labels, holdout, batch), np.bincount(labels), len(batch), len(source)
    p, ways = n / n.sum(), (np.eye(k)[labels] / n, held / held.sum(axis=0))

    def feature(t):
        h, on_batch = (softmax(np.log(side * (t / m + t**2 / n) / p), axis=1) for side in (held, new))
        psi = h @ np.linalg.inv(h.T @ ways[0]).T
        empirical, implied = (
            np.stack([np.cov(psi.T, aweights=way, ddof=0) for way in each.T]) for each in ways
        )
        v = np.maximum(empirical.diagonal(0, 1, 2).T * n / (n - 1), implied.diagonal(0, 1, 2).T)
        return h.T @ ways[0], h.T @ ways[1], on_batch.mean(axis=0), v, (empirical + implied) / 2

    def variance(q):
        return (v @ q + q * (1 - q)) / m + v @ (q**2 / n)

    t = np.full(k, 1 / k)
    for _ in range(3):
        empirical, implied, b, v, _ = feature(t)
        q = np.linalg.solve((empirical + implied) / 2, b)  # Inside the simplex the metric has no say.
        se = np.sqrt(variance(q))
        t = (q + se) / (q + se).sum()
    d = np.mean(np.linalg.solve((empirical + implied) / 2, (implied - empirical) @ q) ** 2 / (v @ (q**2 / n)))
    q = np.linalg.solve(empirical + (implied - empirical) / (1 + 4 * d), b)
    if k > 2:
        closeness = np.exp(-(((q - np.median(q / p) * p) / se) ** 2) / 2)
        pull = closeness * closeness.mean()
        q = q + pull * (pull @ q / (pull @ p) * p - q)
    *_, v, within = feature((q + 2 * se) / (q + 2 * se).sum())
    z = stats.t.ppf(0.975, variance(q) ** 2 / ((v * q**2 / n) ** 2 @ (1 / (n - 1))))[-1]

    def rejection(x):
        return (q[-1] - x) ** 2 - z**2 * variance(np.append(q[:-1] * (1 - x) / (1 - q[-1]), x))[-1]

    limits = [brentq(rejection, end, q[-1]) if rejection(end) > 0 else end for end in (0, 1)]
    covariance = np.tensordot(q / m + q**2 / n, within, 1) + (np.diag(q) - np.outer(q, q)) / m

    found = estimate_shift(labels, holdout, batch)
    np.testing.assert_allclose(found.prevalence, q, atol=2e-6)
    np.testing.assert_allclose([found.prevalence_low[-1], found.prevalence_high[-1]], limits, atol=1e-5)
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-3)
