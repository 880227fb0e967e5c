"""Run with ``python -m benchmarks.scale``. Needs Linux and 3 GB of scratch space; Spark also needs Java."""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from benchmarks.common import spread
from benchmarks.scale.agreement import compare
from benchmarks.scale.workload import save_model, write_batch
from tests.support.spark import running_spark

SOURCE_MIX = {2: [0.9, 0.1], 10: [0.1] * 10}
BATCH_MIX = {2: [0.8, 0.2], 10: [0.3, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05, 0.03, 0.02]}


def measure(model: Path, batch: Path, order: list[str]) -> dict:
    command = [sys.executable, "-m", "benchmarks.scale.measure", model, batch, *order]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def overhead(models: dict[tuple[str, int], Path], folder: Path, rows: int, repeats: int) -> None:
    print(f"\n{rows:,} rows; median CPU seconds of {repeats} alternating runs; boosted with column checks\n")
    print("| Model | Classes | Bare loop | Test step | Ratio |\n|---|---|---|---|---|")
    for (kind, classes), model in models.items():
        batch = write_batch(folder / "batch.parquet", rows, BATCH_MIX[classes])
        result = measure(model, batch, ["bare", "step"] * repeats)
        bare, step = median(result["bare"]), median(result["step"])
        ratios = spread([ours / theirs for ours, theirs in zip(result["step"], result["bare"], strict=True)])
        print(f"| {kind} | {classes} | {bare:.2f} | {step:.2f} | {ratios} |", flush=True)


def growth(models: dict[tuple[str, int], Path], folder: Path, rows: int, repeats: int) -> None:
    print(f"\nThe linear model on one file of {rows:,} rows, and of {10 * rows:,}\n")
    print("| Classes | Peak MB | At ten times | Ratio | CPU seconds | At ten times | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for classes, mix in BATCH_MIX.items():
        small, large = (
            measure(
                models["linear", classes], write_batch(folder / "batch.parquet", n, mix), ["step"] * repeats
            )
            for n in (rows, 10 * rows)
        )
        peaks, seconds = (small["peak_mb"], large["peak_mb"]), (median(small["step"]), median(large["step"]))
        print(
            f"| {classes} | {peaks[0]:.0f} | {peaks[1]:.0f} | {peaks[1] / peaks[0]:.2f} "
            f"| {seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f} |",
            flush=True,
        )


def agreement(models: dict[tuple[str, int], Path], folder: Path, rows: int, with_spark: bool) -> None:
    print(f"\nThe linear model on {rows:,} rows, against all its scores in memory\n")
    print(
        "| Classes | Way | Counts equal | Largest gap, in standard errors | Summary, MB "
        "|\n|---|---|---|---|---|"
    )
    with running_spark(folder) if with_spark else nullcontext() as spark:
        for classes, mix in BATCH_MIX.items():
            batch = write_batch(folder / f"{classes}.parquet", rows, mix, row_group=rows // 16)
            for way, is_equal, gap, size in compare(models["linear", classes], batch, spark):
                print(
                    f"| {classes} | {way} | {'yes' if is_equal else 'NO'} | {gap:.3f} | {size:.2f} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["overhead", "growth", "agreement"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every number of rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-spark", action="store_true")
    options = parser.parse_args()
    million = int(1_000_000 * options.scale)
    with tempfile.TemporaryDirectory(prefix="labelshift-scale-") as name:
        folder = Path(name)
        models = {
            (kind, classes): save_model(folder / f"{kind}-{classes}", kind, SOURCE_MIX[classes])
            for kind, classes in [("boosted", 2), ("linear", 2), ("linear", 10)]
        }
        if options.only in (None, "overhead"):
            overhead(models, folder, 10 * million, options.repeats)
        if options.only in (None, "growth"):
            growth(models, folder, 5 * million, options.repeats)
        if options.only in (None, "agreement"):
            agreement(models, folder, 2 * million, not options.no_spark)


if __name__ == "__main__":
    main()
