"""Costs in money and a review capacity: the gate against a retuned cut-off, and its forecasts' coverage."""

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor, Policy
from benchmarks.common import data_parser, show
from benchmarks.costs.coverage import coverage
from benchmarks.costs.retune import best_cutoff, cutoffs
from benchmarks.delays.streams import Batch, real, told

RATIOS, DISCOUNTS = (5, 50), (0.2, 0.5, 0.65, 0.8, 0.9)


def _streams(data):
    for file in sorted((data / "replays").glob("*.parquet")):
        if "p2" not in (frame := pd.read_parquet(file)):
            parts = (rows for _, rows in frame.groupby("period"))
            yield (
                "replays",
                [
                    Batch(
                        rows["label"].to_numpy(), rows[["p0", "p1"]].to_numpy(float), np.zeros(len(rows), int)
                    )
                    for rows in parts
                ],
            )
    for file in sorted((data / "delays").glob("*.parquet")):
        yield "delays", real(file)


def _gate(stream, ratio, start):
    holdout, *batches = stream
    policy = Policy(metric="cost", costs=[[0, 1], [ratio, 0]])
    monitor = Monitor(holdout.labels, holdout.scores, threshold=start, policy=policy)
    for now, batch in enumerate(batches):
        yield monitor.serving_threshold
        for at, past in enumerate(batches[:now]):
            if (labels := told(past, now - 1 - at, "marked")) is not None:
                monitor.learn(at, labels, past.scores)
        answer = monitor.check(batch.scores, batch_id=now)
        if answer.action == "retrain":
            monitor.adopt(answer)


def _changes(stream, ratio):
    """Each strategy's cost against that of the holdout's best cut-off, in percent."""
    holdout, *batches = stream
    start = min(best_cutoff(holdout.scores[:, 1], holdout.labels, 1, ratio), 1.0)

    def cost(cuts):
        flags = ((each.scores[:, 1] >= cut, each.labels) for each, cut in zip(batches, cuts, strict=True))
        return sum(np.where(labels, ratio * ~flagged, flagged).sum() for flagged, labels in flags)

    strategies = {"gate": _gate(stream, ratio, start)}
    strategies |= {
        f"script, {each}": cutoffs(stream, ratio, start=start, discount=each) for each in DISCOUNTS
    }
    return {name: 100 * (cost(cuts) / cost([start] * len(batches)) - 1) for name, cuts in strategies.items()}


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--only", choices=("streams", "coverage"))
    parser.add_argument("--trials", type=int, default=200, help="simulated batches in each case")
    options = parser.parse_args()
    if options.only != "streams":
        show("95% intervals that hold the next batch, %", coverage(options.trials), digits=1)
    if options.only != "coverage":
        rows = [
            {"streams": kind, "ratio": ratio, **_changes(stream, ratio)}
            for kind, stream in _streams(options.data)
            for ratio in RATIOS
        ]
        table = pd.DataFrame(rows).set_index(["streams", "ratio"])
        totals = pd.DataFrame({"all": table.mean(), "worst": table.max()}).T
        show("Cost against a fixed cut-off, %", pd.concat([table.groupby(level=[0, 1]).mean(), totals]))


if __name__ == "__main__":
    main()
