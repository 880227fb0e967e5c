"""CPU time on a million rows beside QuaPy and a bare pass, and at 1,000 classes beside the first release."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict

import numpy as np
import pandas as pd

from airflow_labelshift import estimate_shift
from benchmarks.common import ROOT, show, spread
from benchmarks.estimates.draws import Case, draw, synthetic
from benchmarks.estimates.peer import ask

CLASSES = (2, 3, 6, 10, 26, 100)
REAL_SCORES = (
    "probs_imdb",
    "replays/airline_tweets-text",
    "replays/shelter_outcomes-hgb",
    "replays/verbal_autopsy-lr",
    "fashion_rf",
    "probs_20news",
)
HOLDOUT_ROWS, BATCH_ROWS = 10_000, 1_000_000
FIRST_RELEASE = "e7cbedf"
# The peak is read from /proc, since a child inherits that of getrusage from its parent.
ONE_CHECK = """
import json, re, time
from airflow_labelshift import Monitor
from benchmarks.estimates.draws import synthetic

drawn = synthetic(1000, 15_000, 15_000)
start = time.process_time()
Monitor(drawn.labels, drawn.holdout).check(drawn.batch)
seconds, peak = time.process_time() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
print(json.dumps([seconds, int(peak[1]) * 1024 / 1e9]))
"""


def timed(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def bare_pass(scores):
    return scores.argmax(axis=1), scores.sum(axis=0), scores.T @ scores


def speed(data, rounds):
    """Each round runs QuaPy on every set of scores, and then us, and then the bare pass."""
    sources = [{"k": k, "holdout_rows": HOLDOUT_ROWS, "batch_rows": BATCH_ROWS} for k in CLASSES]
    cases = [Case(file, HOLDOUT_ROWS, BATCH_ROWS, "dirichlet 1", 0) for file in REAL_SCORES]
    warm_up = {"k": 2, "holdout_rows": 100, "batch_rows": 100}
    jobs = [{"source": source, "method": "EMQ + BCTS"} for source in (warm_up, *sources, *map(asdict, cases))]
    draws, seconds = [synthetic(**source) for source in sources] + [draw(data, case) for case in cases], []
    for each in draws[len(sources) :]:
        # They are drawn class by class, which no real batch is.
        each.batch[:] = each.batch[np.random.default_rng(0).permutation(BATCH_ROWS)]
    estimate_shift(draws[1].labels, draws[1].holdout, draws[1].holdout)
    for _ in range(rounds):
        peer = [line["result"]["seconds"] for line in ask(data, jobs)][1:]
        ours = [timed(estimate_shift, each.labels, each.holdout, each.batch) for each in draws]
        seconds.append([peer, ours, [timed(bare_pass, each.batch) for each in draws]])
    names = ["synthetic"] * len(sources) + list(REAL_SCORES)
    table = {
        f"{name}, {len(drawn.source)} classes": {
            "our seconds": np.median(ours),
            "EMQ + BCTS over ours": spread(peer / ours),
            "ours over the bare pass": spread(ours / bare),
        }
        for name, drawn, (peer, ours, bare) in zip(names, draws, np.transpose(seconds), strict=True)
    }
    show(f"A million rows, {rounds} rounds", pd.DataFrame(table).T)


def many_classes(rounds):
    def check(package):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([package, str(ROOT)])}
        return json.loads(subprocess.check_output([sys.executable, "-P", "-c", ONE_CHECK], env=variables))

    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "airflow_labelshift"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=released, check=True)
        (before, now), peaks = np.transpose([[check(released), check(str(ROOT))] for _ in range(rounds)])
    figures = {
        "seconds": np.median(now),
        "over the first release's": spread(now / before),
        "GB": peaks[1].max(),
    }
    show("1,000 classes and 15,000 rows", pd.DataFrame([figures], index=["Monitor.check"]))
