"""Run with ``python -m benchmarks.promotion``."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import data_parser
from benchmarks.promotion.problems import DATA_SETS, MODELS, downsampled, load
from benchmarks.promotion.trials import run_shifts

GOOD_GAIN = 0.05


def run(folder: Path, shifts: int, seed: int) -> pd.DataFrame:
    random, rows = np.random.default_rng(seed), []
    for name in DATA_SETS:
        problem = load(folder, name, random)
        samplings = {"natural": problem.train}
        if name in ("covid_israel", "bank_marketing"):
            samplings["1:1"] = downsampled(problem.train)
        for sampling, train in samplings.items():
            for kind, make in MODELS.items():
                base = make().fit(train.X, train.y)
                setting = {"data": name, "model": kind, "training": sampling}
                rows += [setting | trial for trial in run_shifts(problem, train, base, shifts, random)]
    return pd.DataFrame(rows)


def share(part: pd.Series) -> str:
    return f"{part.sum()} of {len(part)} ({part.mean():.1%})" if len(part) else "none"


def line(name: str, trials: pd.DataFrame) -> str:
    worse = trials["true_gain"] < 0
    good = trials["true_gain"] >= GOOD_GAIN
    cells = (share(worse), share(worse[trials["promoted"]]), share(trials["promoted"][good]))
    return f"| {name} | {' | '.join(cells)} |"


def report(trials: pd.DataFrame) -> None:
    print("| Candidates | Truly worse | Promotions that are truly worse | Promoted, of those gaining 5% |")
    print("|---|---|---|---|")
    print(line("All", trials))
    for column in ("correction", "shift", "holdout", "model", "training", "data"):
        for value, group in trials.groupby(column):
            print(line(f"{column}: {value}", group))
    natural = trials[trials["training"] == "natural"]
    print(line("Naturally trained, offset left in", natural.assign(true_gain=natural["raw_gain"])))
    promoted, missed = (
        trials[trials["promoted"]],
        trials[~trials["promoted"] & (trials["true_gain"] >= GOOD_GAIN)],
    )
    print(f"\nThe worst promotion changed the true loss by {-promoted['true_gain'].min():+.1%}.")
    print(f"Of {len(missed)} good ones passed over, {(~missed['odds_moved']).sum()} failed the odds check.")


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--shifts", type=int, default=16, help="for each of the 21 base models")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="a CSV file for the single trials")
    options = parser.parse_args()
    trials = run(options.data, options.shifts, options.seed)
    if options.save:
        trials.to_csv(options.save, index=False)
    report(trials)
    print(f"{len(trials) // 2} shifts in {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
