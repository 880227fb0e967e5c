"""The test step with 100 segments, against the same without."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor
from airflow_labelshift.data import open_files
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from benchmarks.common import show
from benchmarks.scale.workload import draw, save_model

SHOPS = np.array([f"shop {number}" for number in range(100)])
ROWS, PAIRS = 2_000_000, 5


def with_shops(frame, path):
    frame.assign(shop=SHOPS[np.random.default_rng(0).integers(100, size=len(frame))]).to_parquet(path)
    return open_files(path)


def ratios(folder, kind, mix):
    model = LocalScorer(save_model(folder, kind, mix) / "model")
    known = with_shops(pd.read_parquet(folder / "holdout.parquet"), folder / "holdout.parquet")
    batch = with_shops(draw(ROWS, mix, 3), folder / "batch.parquet")
    measured = [score_holdout(known, model, Measurement(segment=segment)) for segment in ("shop", None)]

    def step(holdout):
        start = time.process_time()
        # As a task does, which finds nothing worked out in advance.
        fresh = replace(
            Holdout.from_bytes(holdout.to_bytes()), measurement=holdout.measurement, columns=holdout.columns
        )
        Monitor.from_holdout(fresh).check_summary(
            summarize_batch(batch, model, fresh.measurement, columns=fresh.columns)
        )
        return time.process_time() - start

    seconds = np.array([list(map(step, measured)) for _ in range(PAIRS)])
    found = seconds[:, 0] / seconds[:, 1]
    return {
        "seconds without": np.median(seconds[:, 1]),
        "ratio": np.median(found),
        "least": found.min(),
        "most": found.max(),
    }


def compare():
    cases = [("linear", [0.9, 0.1]), ("boosted", [0.9, 0.1]), ("linear", [0.1] * 10)]
    with tempfile.TemporaryDirectory() as scratch:
        table = {
            f"{kind}, {len(mix)} classes": ratios(Path(scratch, f"{kind}{len(mix)}"), kind, mix)
            for kind, mix in cases
        }
    show(f"100 segments over none, on {ROWS:,} rows", pd.DataFrame(table).T)
