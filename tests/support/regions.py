"""Fraud by region, where each region has a base rate of its own and label shift holds within it."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from airflow_labelshift import Monitor
from tests.support.fraud import LABEL

RATES = {"north": 0.1, "south": 0.2, "east": 0.3, "west": 0.05}
DISTANCE = 2.2


def regions(seed, rows=2000, *, sizes=None, **rates):
    """`score` is the true probability at the regions' usual rates. Rows come region by region."""
    random, parts = np.random.default_rng(seed), []
    for name, rate in (RATES | rates).items():
        labels = (random.random((sizes or {}).get(name, rows)) < rate).astype(int)
        amount = random.normal(size=len(labels)) + DISTANCE * labels
        score = expit(DISTANCE * amount - DISTANCE**2 / 2 + logit(RATES.get(name, 0.15)))
        parts.append(pd.DataFrame({"amount": amount, "region": name, "score": score, LABEL: labels}))
    return pd.concat(parts, ignore_index=True)


def monitor_of(rows=None, **options):
    rows = regions(0) if rows is None else rows
    return Monitor(rows[LABEL], rows["score"], segment=rows["region"], **options)


def check(monitor, rows, **options):
    return monitor.check(rows["score"], segment=rows["region"], **options)


def moved(assessment):
    return {name for name, result in assessment.segments.items() if result.moved}


def knowing_the_region(last=None):
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["region"]), remainder="passthrough"
    )
    return make_pipeline(columns, LogisticRegression(C=100) if last is None else last)
