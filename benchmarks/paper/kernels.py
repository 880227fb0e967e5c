"""The paper's kernel baselines, which work on raw images."""

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel


def median_gamma(rows):
    return 1 / np.median(euclidean_distances(rows[:500], squared=True))


def b_test(source, target, gamma):
    """The p-value of the block test of Zaremba, Gretton and Blaschko, with blocks of sqrt(n) rows."""
    size = int(np.sqrt(len(source)))
    estimates = []
    for start in range(0, len(source) - size + 1, size):
        kernel = rbf_kernel(
            np.vstack([source[start : start + size], target[start : start + size]]), gamma=gamma
        )
        terms = kernel[:size, :size] + kernel[size:, size:] - kernel[:size, size:] - kernel[size:, :size]
        estimates.append((terms.sum() - np.trace(terms)) / (size * (size - 1)))
    return norm.sf(np.mean(estimates) / np.std(estimates, ddof=1) * np.sqrt(len(estimates)))


def class_similarities(source, labels, rows, gamma):
    """Each row's mean kernel with each class of the source."""
    members = np.eye(10, dtype=np.float32)[labels]
    members /= members.sum(axis=0)
    parts = np.array_split(rows, len(rows) // 2_000 + 1)
    return np.vstack([rbf_kernel(part, source, gamma=gamma) @ members for part in parts]).astype(float)


def kernel_mean_matching(source_similarities, labels, target_similarities):
    """The class mix whose kernel mean is nearest to the target's."""
    gram = np.stack([source_similarities[labels == label].mean(axis=0) for label in range(10)])
    cross = target_similarities.mean(axis=0)
    return minimize(
        lambda mix: (mix @ gram @ mix - 2 * cross @ mix, 2 * (gram @ mix - cross)),
        np.full(10, 0.1),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * 10,
        constraints={"type": "eq", "fun": lambda mix: mix.sum() - 1},
        options={"ftol": 1e-12},
    ).x
