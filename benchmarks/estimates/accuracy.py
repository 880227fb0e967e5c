"""Error and coverage beside QuaPy, on the same draws."""

import time
from dataclasses import asdict

import numpy as np
import pandas as pd

from airflow_labelshift import estimate_shift
from benchmarks.common import show
from benchmarks.estimates.draws import draw, grid, load_scores
from benchmarks.estimates.peer import cached_results

POINT_PEERS = ("ACC", "PACC", "RLLS", "EMQ", "EMQ + BCTS")
INTERVAL_PEERS = ("PACC bootstrap", "BayesianCC")
OURS = "efficient"
FAMILIES = ("real", "carried", "simulated", "rare")


def peers_for(data, case):
    """Peers that take seconds for one draw run on a part of the grid."""
    peers = list(POINT_PEERS)
    if max(case.holdout_rows, case.batch_rows) <= 2_000:
        peers.append("KDEyML")
    return peers


def run_peers(data, cases):
    pairs = [(case, peer) for case in cases for peer in peers_for(data, case)]
    results = cached_results(data, [{"source": asdict(case), "method": peer} for case, peer in pairs])
    return dict(zip(pairs, results, strict=True))


def failed(result):
    """An optimiser that gives up returns its even starting mix. As an error, that would flatter us."""
    return "error" in result or (len(result["prevalence"]) > 2 and np.ptp(result["prevalence"]) < 1e-6)


def describe(case):
    """A cell pools a file's draws of one size, since a single draw's error can be almost zero.

    Each rare shift is a cell of its own, and so is each replay.
    """
    sizes = () if case.family == "real" else (case.holdout_rows, case.batch_rows)
    cell = str((case.file, case.family, sizes, case.shift * (case.family == "rare")))
    return asdict(case) | {"key": case.key, "family": case.family, "cell": cell}


def score(result, drawn):
    """`overshoot` is the error in the direction in which the mix moved, and `moved` the size of that move."""
    truth, found = drawn.prevalence, np.asarray(result["prevalence"])
    move = truth - drawn.source
    row = {
        "error": np.abs(found - truth).mean(),
        "overshoot": np.sign(move) @ (found - truth),
        "moved": np.abs(move).sum(),
        "last": found[-1],
    }
    if "low" in result:
        row["covered"] = ((result["low"] <= truth) & (truth <= result["high"])).mean()
        row["width"] = np.subtract(result["high"], result["low"]).mean()
    return row


def score_estimate(found, drawn):
    mix = {"prevalence": found.prevalence, "low": found.prevalence_low, "high": found.prevalence_high}
    weights = drawn.prevalence / drawn.source
    covered = ((found.weights_low <= weights) & (weights <= found.weights_high)).mean()
    return score(mix, drawn) | {"weights_covered": covered}


def measure(data, repeats):
    cases = list(grid(data, repeats))
    peers = run_peers(data, cases)
    rows = []
    for case in cases:
        drawn = draw(data, case)
        found = estimate_shift(drawn.labels, drawn.holdout, drawn.batch)
        rows.append(describe(case) | {"method": OURS} | score_estimate(found, drawn))
        for peer in peers_for(data, case):
            result = peers[case, peer]
            rows.append(describe(case) | {"method": peer} | ({} if failed(result) else score(result, drawn)))
    return pd.DataFrame(rows)


def ratios(results, ours, column, *, by):
    """The mean of `column` over ours, on the draws that both have: a geometric mean over cells."""
    both = results.assign(ours=results.key.map(ours.set_index("key")[column])).dropna(subset=[column, "ours"])
    cells = both.groupby([by, "cell"], sort=False)[[column, "ours"]].mean()
    return np.exp(np.log(cells[column] / cells.ours).groupby(by, sort=False).mean())


def report(results):
    ours, points = results[results.method == OURS], results[results.method != OURS]
    parts = dict(iter(points.groupby("family"))) | {
        f"`{file}`": part for file, part in points.groupby("file")
    }
    table = {name: ratios(part, ours, "error", by="method") for name, part in parts.items()}
    show("Peer's error over ours", pd.DataFrame(table).T)

    sums = results.groupby(["method", "family"], sort=False)[["overshoot", "moved"]].sum()
    show("Bias, in % of the true move", (100 * sums.overshoot / sums.moved).unstack(), digits=1)
    rare = results[results.family == "rare"]
    show("Mean estimate of a class that was 1%, %", 100 * rare.pivot_table("last", "method", "shift"))

    show("Coverage, %", 100 * ours.groupby("family")[["covered", "weights_covered"]].mean(), digits=1)
    show("Coverage by file, %", 100 * ours.groupby("file")[["covered"]].mean(), digits=1)
    counts = results.groupby("method").error.agg(draws="size", failed=lambda errors: errors.isna().sum())
    show("Draws and failures", counts, digits=0)


def intervals(data, repeats):
    """QuaPy's take seconds for one draw, so these are the small binary draws of one family."""
    cases = [
        case
        for case in grid(data, repeats)
        if max(case.holdout_rows, case.batch_rows) <= 2_000
        and case.shift == "dirichlet 1"
        and len(load_scores(data, case.file)) == 2
    ]
    rows = []
    for case in cases:
        drawn, start = draw(data, case), time.process_time()
        found = estimate_shift(drawn.labels, drawn.holdout, drawn.batch)
        rows.append({"method": OURS, "seconds": time.process_time() - start} | score_estimate(found, drawn))
    for peer in INTERVAL_PEERS:
        results = cached_results(data, [{"source": asdict(case), "method": peer} for case in cases])
        rows += [
            {"method": peer, "seconds": result["seconds"]} | score(result, draw(data, case))
            for case, result in zip(cases, results, strict=True)
            if not failed(result)
        ]
    table = pd.DataFrame(rows).groupby("method")
    figures = {
        name: (name, how) for name, how in (("covered", "mean"), ("width", "mean"), ("seconds", "median"))
    }
    show("Intervals beside QuaPy's", table.agg(draws=("width", "size"), **figures), digits=3)
