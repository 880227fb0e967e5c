"""A boosted model in a process of its own, against in the worker's: `python -m benchmarks.environment`."""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import show, spread

PLACES = {"in the worker": None, "own process": sys.executable}
PART = 250_000


def draw(rows, seed):
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < 0.2).astype(int)
    return pd.DataFrame(random.normal(size=(rows, 20)) + 0.3 * labels[:, None]).add_prefix("x"), labels


def prepare(folder, sizes):
    import mlflow.sklearn
    from mlflow.models import infer_signature
    from sklearn.ensemble import HistGradientBoostingClassifier

    X, y = draw(20_000, 0)
    model = HistGradientBoostingClassifier(early_stopping=False, random_state=0).fit(X, y)
    options = {"serialization_format": "cloudpickle", "pip_requirements": ["scikit-learn"]}
    mlflow.sklearn.save_model(model, folder / "model", signature=infer_signature(X), **options)
    for rows in sizes:
        with pq.ParquetWriter(folder / f"{rows}.parquet", pa.Table.from_pandas(X).schema) as file:
            for part in range(rows // PART):
                file.write_table(pa.Table.from_pandas(draw(PART, part + 1)[0]))


def score(folder, rows, environment):
    from airflow_labelshift.data import open_files
    from airflow_labelshift.models.remote import open_scorer
    from airflow_labelshift.stats.predictions import Measurement
    from airflow_labelshift.steps.scoring import summarize_batch

    start = time.perf_counter()
    with open_scorer(folder / "model", environment) as model:
        ready = time.perf_counter()
        summary = summarize_batch(
            open_files(folder / f"{rows}.parquet"), model, Measurement((0, 1), scored=True)
        )
        seconds = time.perf_counter() - ready
    assert summary.rows == rows
    own, models = (
        resource.getrusage(who).ru_maxrss // 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return {
        "seconds": seconds,
        "start-up": ready - start,
        "worker, MB": own,
        "both, MB": own + models * bool(environment),
    }


def apart(function, *arguments):
    """In a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, (small, large) = parser.parse_args().repeats, (1_000_000, 4_000_000)
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        apart(prepare, Path(scratch), (small, large))
        runs = pd.DataFrame(
            {"rows": rows, "model": place, **apart(score, Path(scratch), rows, environment)}
            for rows in [small] * repeats + [large]
            for place, environment in PLACES.items()
        )
    show("Medians", runs.groupby(["rows", "model"]).median())
    local, own = runs[runs["rows"] == small].groupby("model")["seconds"].apply(np.array)
    print(f"\nOwn process over the worker's: {spread(own / local)}")


if __name__ == "__main__":
    main()
