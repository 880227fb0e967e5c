"""The six results of Lipton, Wang and Smola (2018), rerun with this package: `python -m benchmarks.paper`."""

import warnings
from functools import lru_cache
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning

from benchmarks.common import data_parser, show
from benchmarks.paper import experiments
from benchmarks.paper.images import load

# Title, data set, experiment, vertical axis, logarithmic axes.
RESULTS = (
    ("1. p-values without shift", "mnist", experiments.null_pvalues, "share under the level", ""),
    ("2. Power at 0.05", "mnist", experiments.power, "share rejected", ""),
    ("3. Error of the weights", "mnist", experiments.weight_error, "mean squared error", "xy"),
    ("4. Correction on MNIST", "mnist", experiments.accuracy_by_shift, "accuracy", "x"),
    ("5. Correction on CIFAR-10", "cifar10_jpeg", experiments.accuracy_by_share, "accuracy", ""),
    ("6. The cost of splitting", "mnist", experiments.accuracy_by_size, "accuracy", "x"),
)


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--plot", type=Path, default="docs/images/paper.png")
    options = parser.parse_args()

    # The networks train for a set number of epochs on purpose.
    warnings.simplefilter("ignore", ConvergenceWarning)
    pools = lru_cache(1)(load)
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    for number, (title, name, experiment, measure, logarithmic) in enumerate(RESULTS, 1):
        table = experiment(pools(options.data, name), np.random.default_rng(number))
        show(f"{title}, by {table.index.name}", table.T, digits=3)
        axes = figure.add_subplot(2, 3, number)
        table.plot(
            ax=axes, title=title, ylabel=measure, marker="o", logx="x" in logarithmic, logy="y" in logarithmic
        )
        axes.set_xticks(table.index, [f"{value:g}" for value in table.index])
        axes.set_xticks([], minor=True)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.plot, dpi=80)


if __name__ == "__main__":
    main()
