"""The default test's level, and its power beside chi-square and Kolmogorov-Smirnov with Bonferroni."""

import zlib
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

from airflow_labelshift import detect_shift
from benchmarks.common import show
from benchmarks.estimates.draws import RARE_SOURCE, load_scores, natural_mix, sample, score_files

ALPHA = 0.05
HOLDOUT_ROWS = 2_000


def populations(data):
    for file in score_files(data):
        pools = load_scores(data, file)
        yield file, pools, natural_mix(pools)
        if len(pools) == 2:
            yield f"{file} at 1%", pools, RARE_SOURCE


def pairs(name, pools, source, target, sizes, trials):
    rng = np.random.default_rng(zlib.crc32(f"{name}{sizes}".encode()))
    for _ in range(trials):
        yield [
            sample(rng, pools, rng.multinomial(n, mix))[1]
            for n, mix in zip(sizes, (source, target), strict=True)
        ]


def level(data, trials):
    table = {}
    for name, pools, source in populations(data):
        for sizes in ((500, 30), (2_000, 30), (500, 100), (500, 2_000)):
            draws = pairs(name, pools, source, source, sizes, trials)
            table[name, "{:,} / {:,}".format(*sizes)] = np.mean(
                [detect_shift(*pair).pvalue < ALPHA for pair in draws]
            )
    show(f"Level by holdout / batch, {trials:,} trials", pd.Series(table).unstack(), digits=3)


@cache
def ks_critical(n, m, columns):
    return stats.kstwo.isf(ALPHA / columns, round(n * m / (n + m)))


def ks_bonferroni(holdout, batch):
    # Two classes have one free column, so they pay no correction.
    columns = range(1 if holdout.shape[1] == 2 else holdout.shape[1])
    largest = 0
    for column in columns:
        a, b = np.sort(holdout[:, column]), np.sort(batch[:, column])
        both = np.concatenate([a, b])
        gaps = a.searchsorted(both, "right") / len(a) - b.searchsorted(both, "right") / len(b)
        largest = max(largest, np.abs(gaps).max())
    return largest > ks_critical(len(holdout), len(batch), len(columns))


def surge(source, rows):
    """The last class grows by 4.5 standard errors of the true labels, so that few tests saturate."""
    p = source[-1]
    share = p + 4.5 * np.sqrt(p * (1 - p) * (1 / HOLDOUT_ROWS + 1 / rows))
    return np.append(source[:-1] * (1 - share) / (1 - p), share)


def power(data, trials):
    table = {}
    for name, pools, source in populations(data):
        for rows in (200, 2_000):
            rejected = np.array(
                [
                    (
                        detect_shift(*pair).pvalue < ALPHA,
                        detect_shift(*pair, method="chi2").pvalue < ALPHA,
                        ks_bonferroni(*pair),
                    )
                    for pair in pairs(name, pools, source, surge(source, rows), (HOLDOUT_ROWS, rows), trials)
                ],
                dtype=float,
            )
            lead = rejected[:, 0] - rejected[:, 1 + rejected[:, 1:].mean(axis=0).argmax()]
            table[name, rows] = [*rejected.mean(axis=0), lead.mean(), lead.std() / np.sqrt(trials)]
    columns = ["score", "chi2", "KS + Bonferroni", "lead", "standard error"]
    show(f"Power by batch, {trials:,} trials", pd.DataFrame(table, index=columns).T)
