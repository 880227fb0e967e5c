"""The experiments. Each returns a table with one line of a plot in each column."""

import numpy as np
import pandas as pd

from airflow_labelshift import detect_shift, estimate_shift, fit_weighted
from benchmarks.paper.images import CLASSES, UNIFORM, knock_out, network, train, tweak_one
from benchmarks.paper.kernels import b_test, class_similarities, kernel_mean_matching, median_gamma

ALPHA = 0.05
TEST_ROWS = 1_000


def mean_by(rows, *keys):
    return pd.DataFrame(rows).groupby(list(keys)).mean()


def null_pvalues(pools, rng):
    """The share of p-values under each level. Both sides come from one pool, so that nothing has shifted."""
    source, _, target = pools
    scores = train(source, source.draw(rng, UNIFORM, 4_000)).predict_proba(target.pixels)
    pvalues = {"ks": [], "chi2": [], "score": []}
    for _ in range(1_000):
        sides = [scores[target.draw(rng, UNIFORM, TEST_ROWS)] for _ in range(2)]
        for method, found in pvalues.items():
            found.append(detect_shift(*sides, method=method).pvalue)
    levels = pd.Index([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9], name="level")
    return pd.DataFrame(
        {name: [np.mean(np.less(found, level)) for level in levels] for name, found in pvalues.items()},
        index=levels,
    )


def power(pools, rng):
    source, holdout, target = pools
    models = {
        "": train(source, source.draw(rng, UNIFORM, 4_000)),
        ", weak model": train(source, source.draw(rng, UNIFORM, 100)),
    }
    scores = {
        name: [model.predict_proba(pool.pixels) for pool in (holdout, target)]
        for name, model in models.items()
    }
    gamma, rows = median_gamma(source.pixels), []
    for fraction in (0, 0.2, 0.4, 0.6, 0.8, 1):
        for _ in range(100):
            a, b = holdout.draw(rng, UNIFORM, TEST_ROWS), target.draw(rng, knock_out(5, fraction), TEST_ROWS)
            pvalues = {
                f"{method}{name}": detect_shift(before[a], after[b], method=method).pvalue
                for method in ("ks", "score")
                for name, (before, after) in scores.items()
            }
            pvalues["ks on true labels"] = detect_shift(
                holdout.labels[a], target.labels[b], method="ks"
            ).pvalue
            pvalues["B-test"] = b_test(holdout.pixels[a], target.pixels[b], gamma)
            rows.append(
                {"share of class 5 removed": fraction} | {name: p < ALPHA for name, p in pvalues.items()}
            )
    return mean_by(rows, "share of class 5 removed")


def weight_error(pools, rng):
    """Mean squared error of the weights. The network gets half of the source; the kernel method all of it."""
    source, _, target = pools
    gamma, rows = median_gamma(source.pixels), []
    for n in np.repeat([250, 500, 2_000, 8_000], [4, 4, 2, 1]):
        drawn = rng.permutation(len(source.labels))[:n]
        pixels, labels = source.pixels[drawn], source.labels[drawn]
        model = train(source, drawn[: n // 2])
        held, scores = model.predict_proba(pixels[n // 2 :]), model.predict_proba(target.pixels)
        own, other = (class_similarities(pixels, labels, side, gamma) for side in (pixels, target.pixels))
        for _ in range(20):
            mix = rng.dirichlet(np.ones(10))
            batch = target.draw(rng, mix, n)
            found = {
                method: estimate_shift(labels[n // 2 :], held, scores[batch], method=method).prevalence
                for method in ("bbse", "bbse-soft", "efficient")
            }
            found["kernel mean matching"] = kernel_mean_matching(own, labels, other[batch])
            rows.append(
                {"source rows": n} | {name: np.mean(((q - mix) / UNIFORM) ** 2) for name, q in found.items()}
            )
    return mean_by(rows, "source rows")


def corrections(pools, rng, n, mixes):
    """For each mix, the accuracy of a network on all of the source, and of a corrected one on half of it."""
    source, _, target = pools
    drawn = rng.permutation(len(source.labels))[:n]
    first, second = drawn[: n // 2], drawn[n // 2 :]
    black_box = train(source, first)
    held, predicted = black_box.predict(source.pixels[second]), black_box.predict(target.pixels)
    unweighted = train(source, drawn).predict(target.pixels)

    def accuracy(guesses, mix):
        return np.bincount(target.labels, guesses == target.labels) / np.bincount(target.labels) @ mix

    for mix in mixes:
        estimate = estimate_shift(source.labels[second], held, predicted[target.draw(rng, mix, n)])
        weights = dict(zip(estimate.classes, estimate.weights, strict=True))
        corrected = fit_weighted(network(len(first)), source.pixels[first], source.labels[first], weights)
        yield {
            "unweighted": accuracy(unweighted, mix),
            "unweighted, half": accuracy(predicted, mix),
            "corrected, half": accuracy(corrected.predict(target.pixels), mix),
        }


def accuracy_by_shift(pools, rng):
    concentrations = np.repeat([0.1, 1, 10], 5)
    results = corrections(pools, rng, 8_000, [rng.dirichlet(np.full(10, value)) for value in concentrations])
    rows = [
        {"Dirichlet concentration": value} | row for value, row in zip(concentrations, results, strict=True)
    ]
    return mean_by(rows, "Dirichlet concentration")


def accuracy_by_share(pools, rng):
    cases = [
        (label, share) for label in rng.choice(CLASSES, 2, replace=False) for share in (0.1, 0.3, 0.6, 0.9)
    ]
    results = corrections(pools, rng, 8_000, [tweak_one(*case) for case in cases])
    rows = [
        {"share of one class": share} | row | {"always that class": share}
        for (_, share), row in zip(cases, results, strict=True)
    ]
    return mean_by(rows, "share of one class")


def accuracy_by_size(pools, rng):
    rows = [
        {"source rows": n} | row
        for n in (200, 200, 1_000, 1_000, 8_000)
        for row in corrections(pools, rng, n, rng.dirichlet(np.ones(10), 3))
    ]
    return mean_by(rows, "source rows")
