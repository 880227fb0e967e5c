"""Error and coverage beside QuaPy, on the same draws."""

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
# The other files played no part in choosing the estimator's form and constants.
TUNED_ON = ("fashion_gnb", "fashion_mlp", "probs_20news", "shirt_gnb", "shirt_lr")


def peers_for(data, case):
    """Peers that take seconds for one draw run on a part of the grid."""
    peers = list(POINT_PEERS)
    if case.batch_rows == case.holdout_rows and case.repeat < (1 if case.holdout_rows > 2_000 else 4):
        peers.append("KDEyML")
    if case.shift == "dirichlet 1" and case.repeat < 4 and case.holdout_rows == 2_000:
        binary = len(load_scores(data, case.file)) == 2
        if binary and (case.batch_rows == case.holdout_rows or case.repeat < 2):
            peers += INTERVAL_PEERS
    return peers


def run_peers(data, cases):
    pairs = [(case, peer) for case in cases for peer in peers_for(data, case)]
    results = cached_results(data, [{"source": asdict(case), "method": peer} for case, peer in pairs])
    return dict(zip(pairs, results, strict=True))


def failed(result):
    """An optimiser that gives up returns its even starting mix. As an error, that would flatter us."""
    return "error" in result or (len(result["prevalence"]) > 2 and np.ptp(result["prevalence"]) < 1e-6)


def score(result, truth):
    row = {"error": np.abs(result["prevalence"] - truth).mean()}
    if "low" in result:
        row["covered"] = ((result["low"] <= truth) & (truth <= result["high"])).mean()
        row["width"] = np.subtract(result["high"], result["low"]).mean()
    return row


def measure(data, repeats):
    cases = list(grid(data, repeats))
    peers = run_peers(data, cases)
    rows = []
    for case in cases:
        drawn = draw(data, case)
        estimate = estimate_shift(drawn.labels, drawn.holdout, drawn.batch)
        about = asdict(case) | {"key": case.key, "rare": case.shift.startswith("rare")}
        mix = {
            "prevalence": estimate.prevalence,
            "low": estimate.prevalence_low,
            "high": estimate.prevalence_high,
        }
        weights = {"prevalence": estimate.weights, "low": estimate.weights_low, "high": estimate.weights_high}
        weights_covered = score(weights, drawn.prevalence / drawn.source)["covered"]
        rows.append(
            about | {"method": OURS, "weights_covered": weights_covered} | score(mix, drawn.prevalence)
        )
        for peer in peers_for(data, case):
            result = peers[case, peer]
            rows.append(
                about | {"method": peer} | ({} if failed(result) else score(result, drawn.prevalence))
            )
    return pd.DataFrame(rows)


def error_ratios(results):
    """Each peer's mean absolute error over ours, on the draws that it ran: a geometric mean over cells.

    A cell pools the four ordinary shifts, since near a corner of the simplex one method's error can be almost
    zero in every draw. Each rare shift is a cell of its own.
    """
    ours = results[results.method == OURS].set_index("key").error
    peers = results[results.method.isin([*POINT_PEERS, "KDEyML"])].dropna(subset="error")
    peers = peers.assign(ours=peers.key.map(ours), kind=peers["shift"].where(peers.rare, ""))
    cells = peers.groupby(["method", "file", "holdout_rows", "batch_rows", "kind"])[["error", "ours"]].mean()
    return np.exp(np.log(cells.error / cells.ours).groupby("method", sort=False).mean())


def report(results):
    ordinary, rare = results[~results.rare], results[results.rare]
    parts = {
        "Ordinary shifts": ordinary,
        "... on files not tuned on": ordinary[~ordinary.file.isin(TUNED_ON)],
        **{f"... holdout of {rows:,}": part for rows, part in ordinary.groupby("holdout_rows")},
        **{f"... `{file}`": part for file, part in ordinary.groupby("file")},
        "Rare positives": rare,
        "... on files not tuned on ": rare[~rare.file.isin(TUNED_ON)],
        **{f"... 1% to {float(shift.split()[1]):.1%}": part for shift, part in rare.groupby("shift")},
    }
    show("Peer's error over ours", pd.DataFrame({name: error_ratios(part) for name, part in parts.items()}).T)

    ours = results[results.method == OURS]
    show("Coverage, %", 100 * ours.pivot_table("covered", "file", "holdout_rows", margins=True), digits=1)
    show("Coverage by kind, %", 100 * ours.groupby("rare")[["covered", "weights_covered"]].mean(), digits=1)
    shared = results[results.key.isin(results[results.method == INTERVAL_PEERS[0]].key)].dropna(
        subset="covered"
    )
    table = shared.groupby("method").agg(
        draws=("key", "size"), covered=("covered", "mean"), width=("width", "mean")
    )
    show("Intervals beside QuaPy's", table, digits=3)
    show(
        "Draws and failures",
        results.groupby("method").error.agg(draws="size", failed=lambda e: e.isna().sum()),
        digits=0,
    )
