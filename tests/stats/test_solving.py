from importlib import import_module

import numpy as np
import pytest
from scipy.optimize import nnls

from airflow_labelshift import estimate_shift
from airflow_labelshift.stats import calibration
from airflow_labelshift.stats.arrays import invert, nonnegative_fit
from airflow_labelshift.stats.calibration import fit_calibration
from tests.support.scores import draw_scores

K = 150


@pytest.mark.parametrize("has_twins", [False, True])
def test_many_unknowns_fit_as_well_as_by_scipy(has_twins, monkeypatch):
    random = np.random.default_rng(0)
    matrix, target = random.normal(size=(2 * K, K)), random.normal(size=2 * K)
    if has_twins:
        matrix[:, 1] = matrix[:, 0] + 1e-9 * random.normal(size=2 * K)
    else:
        monkeypatch.delattr("scipy.optimize.nnls")

    np.testing.assert_allclose(nonnegative_fit(matrix, target), nnls(matrix, target)[0], atol=1e-9)


def test_a_large_inverse_is_exact_and_vast_where_nothing_is_seen():
    means = np.eye(K) + np.random.default_rng(0).random((K, K)) / K
    np.testing.assert_allclose(invert(means) @ means, np.eye(K), atol=1e-12)

    means[:, 1] = means[:, 0]
    assert 1e10 < np.abs(invert(means)).max() < 1e13


def test_the_calibration_of_many_classes_converges():
    labels, scores = draw_scores(np.random.default_rng(0), np.full(500, 0.002), 4000, margin=5)

    posteriors = fit_calibration(scores, labels).posteriors(scores)

    # At the optimum, each class's posteriors sum to its rows.
    np.testing.assert_allclose(posteriors.sum(axis=0), np.bincount(labels), atol=1e-3)


def test_single_precision_fits_many_classes_as_well_as_double_and_in_as_few_steps(monkeypatch):
    labels, scores = draw_scores(np.random.default_rng(1), np.full(300, 1 / 300), 6000, margin=6)
    solve, steps = calibration.solve, []
    monkeypatch.setattr(calibration, "solve", lambda *given, **how: steps.append(1) or solve(*given, **how))

    def fit():
        steps.clear()
        posteriors = fit_calibration(scores, labels).posteriors(scores)
        return -np.log(posteriors[np.arange(len(labels)), labels]).sum(), len(steps)

    loss, count = fit()
    monkeypatch.setattr(calibration, "rough_precision", lambda _: np.float64)
    exact_loss, exact_count = fit()

    assert loss == pytest.approx(exact_loss, abs=0.1)
    assert count <= exact_count + 3


def test_many_classes_are_estimated_in_one_pass_as_well_as_in_three(monkeypatch):
    random = np.random.default_rng(0)
    mix = random.dirichlet(np.full(K, 0.1))
    labels, holdout = draw_scores(random, np.full(K, 1 / K), 4000, margin=3.5)
    _, batch = draw_scores(random, mix, 5000, margin=3.5)

    def error():
        return np.abs(estimate_shift(labels, holdout, batch).prevalence - mix).mean()

    in_one = error()
    monkeypatch.setattr(import_module("airflow_labelshift.stats.efficient"), "FEW_CLASSES", K)

    assert in_one < 1.1 * error()
