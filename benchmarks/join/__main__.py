"""Run with ``python -m benchmarks.join``. Needs Linux and 2 GB of scratch space."""

import argparse
import json
import subprocess
import sys
import tempfile
from datetime import date, timedelta
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import peer_python, spread

DAYS, FIRST_DAY = 50, date(2026, 1, 1)
TASKS = {
    "count": "Count each batch's rows and labels",
    "rows": "That, and hand on each batch's rows",
}


def write_tables(folder: Path, rows: int, *, as_text: bool) -> None:
    """Write a file of scored rows for each day, and an outcome for one row in a hundred."""
    rng, size, outcomes = np.random.default_rng(0), rows // DAYS, []
    (folder / "scored").mkdir()
    for day in (FIRST_DAY + timedelta(days=number) for number in range(DAYS)):
        ids = pa.array(rng.integers(0, 2**62, size))
        ids = ids.cast(pa.string()) if as_text else ids
        scored = pa.table({"id": ids, "day": pa.repeat(day, size), "score": rng.random(size)})
        pq.write_table(scored, folder / "scored" / f"{day}.parquet", use_dictionary=["day"])
        known_at = np.datetime64(day, "s") + rng.integers(0, 90 * 86_400, size // 100)
        chosen = ids.take(rng.choice(size, size // 100, replace=False))
        outcomes.append(pa.table({"id": chosen, "known_at": known_at, "label": np.ones(len(chosen), int)}))
    table = pa.concat_tables(outcomes)
    pq.write_table(table.take(rng.permutation(len(table))), folder / "outcomes.parquet")


def measure(command: list, folder: Path, task: str) -> dict:
    done = subprocess.run([*command, folder, task], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--text", action="store_true", help="store the ids as text")
    options = parser.parse_args()
    ours = [sys.executable, "-m", "benchmarks.join.ours"]
    peer = [peer_python("duckdb", ["duckdb==2.0.1", "pyarrow"]), Path(__file__).with_name("duckdb_worker.py")]
    print(f"{options.rows:,} rows, 1% with outcomes; medians of {options.repeats} alternating runs\n")
    print("| Task | DuckDB, CPU s | Ours, CPU s | Ratio | Our peak, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="labelshift-join-") as name:
        write_tables(folder := Path(name), options.rows, as_text=options.text)
        for task, words in TASKS.items():
            pairs = [[measure(each, folder, task) for each in (peer, ours)] for _ in range(options.repeats)]
            assert all(bare["counts"] == own["counts"] for bare, own in pairs)
            bare, own = (median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
            ratios = spread([own["seconds"] / bare["seconds"] for bare, own in pairs])
            peak = max(own["peak_mb"] for _, own in pairs)
            print(f"| {words} | {bare:.1f} | {own:.1f} | {ratios} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
