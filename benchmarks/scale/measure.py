"""One measurement in a process of its own, so that its peak memory is its own. Prints JSON."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from airflow_labelshift.data import open_files
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from benchmarks.scale.workload import FEATURES


def main(folder: Path, batch: Path, order: list[str]) -> None:
    model = LocalScorer(folder / "model")
    measurement = Measurement(check_columns=folder.name.startswith("boosted"))
    measured = score_holdout(open_files(folder / "holdout.parquet"), model, measurement)
    stored = measured.to_bytes()

    def bare() -> None:
        for rows in pq.ParquetFile(batch).iter_batches(columns=FEATURES):
            model.raw.predict_proba(rows.to_pandas())

    def step() -> None:
        holdout = replace(Holdout.from_bytes(stored), columns=measured.columns)
        summary = summarize_batch(open_files(batch), model, holdout.measurement, columns=holdout.columns)
        Monitor.from_holdout(holdout).check_summary(summary)

    seconds: dict[str, list[float]] = {"bare": [], "step": []}
    for name in order:
        start = time.process_time()
        (bare if name == "bare" else step)()
        seconds[name].append(time.process_time() - start)
    print(json.dumps({**seconds, "peak_mb": peak_megabytes()}))


def peak_megabytes() -> float:
    # Not getrusage, whose peak a child inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
