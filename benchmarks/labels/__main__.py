"""The gate with late labels: `python -m benchmarks.labels`."""

import pandas as pd

from benchmarks.common import data_parser, show
from benchmarks.gate.draws import FILES, load
from benchmarks.gate.replays import streams
from benchmarks.gate.switches import LABEL_RULES
from benchmarks.labels import ablation, renewal, replays, simulated

SETTINGS = {"1 late": (1, None), "3 late": (3, None), "1 late, 200 a batch": (1, 200)}


def corrections(options):
    for name, (delay, labels) in SETTINGS.items():
        table = pd.DataFrame(
            {stream.name: replays.with_labels(stream, delay, labels) for stream in streams(options.data)}
        ).T
        show(f"Labels {name}", table)
        show(f"Labels {name}: all replays", replays.overall(table).to_frame("figure"), digits=3)


def confirmed(options):
    rows = {
        stream.name: {
            name: replays.confirmed(stream, safeguards=name == "safeguards on")
            for name in ("safeguards on", "safeguards off")
        }
        for stream in streams(options.data)
    }
    table = pd.DataFrame(rows).T
    for stream in streams(options.data, "covid_symptoms"):
        table.loc[stream.name, "no labels"] = replays.confirmed(stream, safeguards=True, waits=False)
    show(
        "Label-free corrections that wait for 200 labels: log-loss, %",
        pd.concat([table, table.agg(["mean", "max"])]),
    )


def renewals(options):
    table = pd.DataFrame(
        {
            name: renewal.figures(stream, options.data, options.seed)
            for name, stream in renewal.STREAMS.items()
        }
    ).T
    show("Renewal: log-loss against never acting, %", pd.concat([table, table.agg(["mean", "max"])]))


def simulations(options):
    for kind in ("quiet", "shift"):
        years = [
            simulated.year(load(options.data, name), kind, trial, options.seed)
            for name in FILES
            for trial in range(options.trials)
        ]
        table = pd.concat(years).groupby(level=0, sort=False).mean()
        show(f"{len(years)} simulated years: {kind}", table, digits=3)


def rules(options):
    found = ablation.table(list(streams(options.data)), options.without, options.labels)
    show("Without each rule on labels", pd.DataFrame(dict(found)).T, digits=1)


PARTS = {part.__name__: part for part in (corrections, confirmed, renewals, simulations, rules)}


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trials", type=int, default=2, help="simulated years for each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--without", nargs="*", choices=LABEL_RULES, default=LABEL_RULES, help="for the part rules"
    )
    parser.add_argument(
        "--labels", nargs="+", choices=ablation.SETTINGS, default=ablation.SETTINGS, help="the same"
    )
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](options)


if __name__ == "__main__":
    main()
