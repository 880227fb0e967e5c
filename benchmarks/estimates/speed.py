"""CPU time on a million rows beside QuaPy, and memory at a thousand classes."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd

from airflow_labelshift import estimate_shift
from benchmarks.common import show
from benchmarks.estimates.draws import synthetic
from benchmarks.estimates.peer import ask

DEFAULT_RESAMPLES = 500


def timed(drawn):
    start = time.process_time()
    estimate_shift(drawn.labels, drawn.holdout, drawn.batch)
    return time.process_time() - start


def speed(data):
    """The bootstrap's default 500 resamples take many minutes, so their time is extrapolated."""
    table = {}
    for k in (2, 10, 100):
        source = {"k": k, "holdout_rows": 10_000, "batch_rows": 1_000_000}
        warm_up = {"k": 2, "holdout_rows": 100, "batch_rows": 100}
        jobs = [{"source": warm_up, "method": method} for method in ("PACC", "EMQ + BCTS")]
        jobs += [{"source": source, "method": "EMQ + BCTS"}]
        jobs += [{"source": source, "method": "PACC bootstrap", "options": {"resamples": n}} for n in (2, 12)]
        emq, few, more = [line["result"]["seconds"] for line in ask(data, jobs)][2:]
        bootstrap = few + (more - few) * (DEFAULT_RESAMPLES - 2) / 10
        timed(synthetic(**warm_up))
        ours = timed(synthetic(**source))
        table[f"k = {k}"] = [ours, emq, emq / ours, bootstrap, bootstrap / ours]
    columns = ["ours", "EMQ + BCTS", "ratio", "PACC bootstrap", "ratio"]
    show("CPU seconds, a million rows", pd.DataFrame(table, index=columns).T)


def thousand_classes():
    seconds = timed(synthetic(1_000, 20_000, 50_000))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"CPU seconds": seconds, "peak GB, with the inputs": peak / 1e9}


def memory():
    # Forked by a fresh server, since a child started from here would inherit this process's peak.
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        result = pool.submit(thousand_classes).result()
    show("1,000 classes", pd.DataFrame([result], index=["holdout 20,000, batch 50,000"]))
