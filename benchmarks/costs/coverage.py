"""How often the forecast's intervals hold the next batch, under label shift with log-normal amounts."""

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor, Policy

THRESHOLD, REVIEW_COST = 0.1, 5
# The holdout's rows, the batch's, the share before and after, the amounts' log spread, and the capacity.
CASES = {
    "2% to 5%": (10_000, 5_000, 0.02, 0.05, 1.0, None),
    "heavy tail": (10_000, 5_000, 0.02, 0.05, 2.0, None),
    "heavy tail, small holdout": (2_000, 20_000, 0.03, 0.01, 2.0, None),
    "full queue": (10_000, 5_000, 0.02, 0.08, 1.5, 200),
    "common class": (3_000, 1_000, 0.2, 0.4, 1.5, 600),
}


def draw(rng, rows, share, spread):
    """Labels, scores and amounts. Frauds are larger, and the larger ones are harder to catch."""
    labels, size = (rng.random(rows) < share).astype(int), rng.normal(size=rows)
    signal = 2.5 * labels + rng.normal(size=rows) - 0.3 * size * labels
    return labels, signal, np.exp(3.5 + 0.7 * labels + spread * size)


def trial(rng, known, rows, before, after, spread, capacity):
    """Yield each figure's name, and whether its interval holds."""

    def scores(signal):
        return 1 / (1 + (1 - before) / before * np.exp(2.5**2 / 2 - 2.5 * signal))

    policy = Policy(metric="cost", costs=[[0, REVIEW_COST], ["amount", 0]], capacity=capacity)
    (labels, signal, amounts), (_, seen, seen_amounts), (truth, coming, at_stake) = (
        draw(rng, *each, spread) for each in ((known, before), (rows, after), (rows, after))
    )
    monitor = Monitor(labels, scores(signal), threshold=THRESHOLD, policy=policy, columns={"amount": amounts})
    answer = monitor.check(scores(seen), columns={"amount": seen_amounts})
    if answer.outlook is None:
        return
    odds = scores(coming) / (1 - scores(coming))
    ratio = answer.correction_weights[1] / answer.correction_weights[0]
    for expected, factor in ((answer.outlook.serving, 1), (answer.outlook.candidate, ratio)):
        flagged = odds * factor >= THRESHOLD / (1 - THRESHOLD)
        acted = flagged & (np.argsort(np.argsort(-odds)) < (capacity or rows))
        found = {
            "alerts": flagged.sum(),
            "precision": truth[acted].mean(),
            "missed": truth[~acted].sum(),
            "cost": REVIEW_COST * (1 - truth[acted]).sum() + (truth * at_stake)[~acted].sum(),
        }
        for name, value in found.items() if expected else ():
            yield name, getattr(expected, name).low <= value <= getattr(expected, name).high


def coverage(trials):
    table = {}
    for at, (name, case) in enumerate(CASES.items()):
        found = [each for seed in range(trials) for each in trial(np.random.default_rng([at, seed]), *case)]
        table[name] = 100 * pd.DataFrame(found).groupby(0, sort=False)[1].mean()
    return pd.DataFrame(table).T
