"""Segments: `python -m benchmarks.segments [simulated] [replays] [speed]`."""

import pandas as pd

from benchmarks.common import data_parser, show
from benchmarks.gate.draws import load
from benchmarks.segments import replays, simulated

FILES = ("shirt_hgb", "shirt_lr", "probs_imdb", "fashion_mlp")
# With the draws of each for one file and one spread.
TRIALS = {
    "Quiet years of 50 segments": (simulated.quiet_year, 5),
    "One of 20 moves by 30 points": (simulated.one_moves, 10),
    "Estimates": (simulated.estimates, 10),
    "Only the shares change": (simulated.shares_change, 3),
    "One of 10 shifts": (simulated.one_shifts, 4),
}
SPREADS = (0, 0.5, 1)


def main():
    parser = data_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=["simulated", "replays", "speed"])
    parser.add_argument("--only", default="", help="the simulations whose title has this text")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of draws")
    options = parser.parse_args()
    for title, (trial, draws) in TRIALS.items():
        if "simulated" in options.parts and options.only in title:
            rows = pd.DataFrame(
                {"spread": spread, **trial(population, [at, number, int(10 * spread)], spread)}
                for at, population in enumerate(load(options.data, name) for name in FILES)
                for spread in SPREADS
                for number in range(max(round(draws * options.scale), 1))
            )
            table = pd.concat(
                [rows.groupby("spread").mean(), rows.drop(columns="spread").mean().to_frame("all").T]
            )
            show(f"{title}, {len(rows)} draws", table, digits=4)
    for with_labels in (False, True) if "replays" in options.parts else ():
        found = {
            name: replays.play(frame, column, with_labels=with_labels)
            for name, frame, column in replays.segmented_replays(options.data)
        }
        table = pd.DataFrame(found).T
        table.loc["mean"] = table.mean()
        show(f"Replays {'with' if with_labels else 'without'} labels, in percent", table, digits=1)
    if "speed" in options.parts:
        from benchmarks.segments.speed import compare

        compare()


if __name__ == "__main__":
    main()
