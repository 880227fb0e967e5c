"""Payments with a calibrated score and a log-normal amount, which is larger for a fraud."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

SOURCE, THRESHOLD, REVIEW = 0.05, 0.06, 5
COSTS = [[0, REVIEW], ["amount", 0]]


def payments(rows, share, seed, *, spread=1.0):
    rng = np.random.default_rng(seed)
    labels = (rng.random(rows) < share).astype(int)
    signal = rng.normal(2.0 * labels)
    amount = np.exp(3.3 + 0.5 * labels + spread * rng.normal(size=rows))
    return pd.DataFrame(
        {"is_fraud": labels, "score": expit(2 * signal - 2 + logit(SOURCE)), "amount": amount}
    )


def money(rows, cut, capacity=None):
    """The batch's cost, worked out without the package."""
    reviewed = rows[rows["score"] >= cut].nlargest(capacity or len(rows), "score")
    missed = rows.drop(reviewed.index).query("is_fraud == 1")
    return REVIEW * (reviewed["is_fraud"] == 0).sum() + missed["amount"].sum()
