"""The gate with outcomes that trickle in: `python -m benchmarks.delays`."""

from itertools import product

import pandas as pd

from benchmarks.common import data_parser, show
from benchmarks.delays import patterns, streams

WAYS = ("at once", "waiting", "marked", "zero-filled")


def chargebacks(options):
    files = sorted((options.data / "replays").glob(f"{options.replays}.parquet"))
    frames = {file: pd.read_parquet(file) for file in files}
    # In a shorter replay, hardly a batch settles.
    least = streams.CHARGEBACK_LIMIT + 2
    binary = [file for file, frame in frames.items() if "p2" not in frame and frame["period"].max() >= least]
    runs = [(how, streams.chargebacks, how) for how in options.ways]
    runs += [("zero-filled, with a lull", streams.lull, "zero-filled")] * ("zero-filled" in options.ways)
    for title, draw, how in runs:
        played = {file.stem: streams.play(draw(file, options.seed), how)[0] for file in binary}
        table = pd.DataFrame({name: streams.figures(rows) for name, rows in played.items()}).T
        show(f"Chargebacks, {title}", pd.concat([table, table.agg(["mean", "max"])]), digits=1)


def changing(options):
    files = sorted((options.data / "replays").glob(f"{options.replays}.parquet"))
    least = patterns.CHANGE + 8  # Time for a change to have its effect.
    long = [file for file in files if pd.read_parquet(file, columns=["period"])["period"].nunique() > least]
    table = {}
    for pattern, how in product(patterns.PATTERNS, options.ways):
        drawn = {file.stem: streams.with_pattern(file, pattern, options.seed, batches=24) for file in long}
        losses = {
            name: streams.figures(streams.play(each, how)[0])["loss, %"] for name, each in drawn.items()
        }
        table[pattern.__name__, how] = losses | dict(pd.Series(losses).agg(["mean", "max"]))
    show("Simulated delays: log-loss, %", pd.DataFrame(table).T, digits=1)


def real(options):
    files = sorted((options.data / "delays").glob(f"{options.replays}.parquet"))
    table = {
        (file.stem, how): streams.figures(streams.play(streams.real(file), how)[0])
        for how in options.ways
        for file in files
        # An incident that is still open is not taken to have met its service level.
        if how != "zero-filled" or not file.stem.startswith("incidents")
    }
    show("Real delays", pd.DataFrame(table).T, digits=1)


def fraud(options):
    table = {}
    for how in options.ways:
        for year in range(options.years):
            rows, audits = streams.play(
                streams.fraud(options.days, [options.seed, year]), how, threshold=0.13
            )
            judged = [outcome for outcome in audits if outcome != "pending"]
            table[how, year] = streams.figures(rows) | {
                "audits": len(judged),
                "contradict, %": 100 * sum(each.contradicts for each in judged) / max(len(judged), 1),
                "not usable, %": 100 * sum(not each.is_usable for each in judged) / max(len(judged), 1),
            }
    show(f"{options.days} quiet days of fraud with a holdback", pd.DataFrame(table).T, digits=2)


PARTS = {part.__name__: part for part in (chargebacks, changing, real, fraud)}


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--ways", nargs="+", choices=(*WAYS, "22 late"), default=WAYS, help="how the gate is given labels"
    )
    parser.add_argument("--replays", default="*", help="a pattern for the streams' names")
    parser.add_argument("--years", type=int, default=1, help="simulated streams of fraud")
    parser.add_argument("--days", type=int, default=365, help="the length of each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](options)


if __name__ == "__main__":
    main()
