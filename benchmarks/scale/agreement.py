"""Streamed, sharded and Spark results against the estimate from all the scores in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift import estimate_shift
from airflow_labelshift.data import open_files
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.estimate import estimate_from_summary
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.stats.summary import BatchSummary, merge_summaries
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from benchmarks.scale.workload import FEATURES

SHARDS = 8


def compare(folder: Path, batch: Path, spark: object | None) -> Iterator[tuple[str, bool, float, float]]:
    """For each way: whether the counts are equal, the largest gap in standard errors, and the stored MB."""
    model = LocalScorer(folder / "model")
    labelled = pd.read_parquet(folder / "holdout.parquet")
    scores = model.raw.predict_proba(pd.read_parquet(batch, columns=FEATURES))
    expected = estimate_shift(labelled["label"], model.raw.predict_proba(labelled[FEATURES]), scores)
    counts = np.bincount(scores.argmax(axis=1), minlength=scores.shape[1])

    holdout = score_holdout(open_files(folder / "holdout.parquet"), model, Measurement(label="label"))

    def stored(source, shard=None) -> BatchSummary:
        return BatchSummary.from_bytes(
            summarize_batch(source, model, holdout.measurement, shard=shard).to_bytes()
        )

    summaries = {
        "streamed": stored(open_files(batch)),
        f"{SHARDS} shards": merge_summaries(stored(open_files(batch), (n, SHARDS)) for n in range(SHARDS)),
    }
    if spark is not None:
        summaries["Spark"] = stored(CallableSource(lambda: spark.read.parquet(str(batch))))
    for way, summary in summaries.items():
        gaps = np.abs(estimate_from_summary(holdout, summary).prevalence - expected.prevalence)
        worst = (gaps / np.sqrt(np.diag(expected.covariance))).max()
        yield way, np.array_equal(summary.moments.counts, counts), worst, len(summary.to_bytes()) / 1e6
