"""The gate over whole schedules: `python -m benchmarks.gate`."""

from collections import Counter
from functools import partial

import pandas as pd

from airflow_labelshift import Policy
from benchmarks.common import data_parser, show
from benchmarks.gate import ablation, batches, columns, peers, replays, schedules, streams
from benchmarks.gate.draws import FILES, load
from benchmarks.gate.faults import broken_populations
from benchmarks.gate.switches import LABEL_FREE


def trials(experiment, populations, count, seed):
    rows = [
        {"file": population.name} | experiment(population, trial, seed)
        for population in populations
        for trial in range(count)
    ]
    return pd.DataFrame(rows).set_index("file")


def by_file(results, summarise=lambda part: 100 * part.mean()):
    parts = dict(iter(results.groupby(level=0, sort=False))) | {"All": results}
    return pd.DataFrame({name: summarise(part) for name, part in parts.items()}).T


def quiet(options, populations):
    rare = [population.with_rare_class() for population in populations if population.name == "shirt_hgb"]
    for runs, count in ((52, 2 * options.trials), (365, options.trials // 2)):
        results = trials(partial(schedules.quiet, runs=runs), populations + rare, count, options.seed)
        show(f"Quiet schedules of {runs} runs with an alarm, % of {len(results)}", by_file(results), digits=1)


def eventful(options, populations):
    results = trials(schedules.eventful, populations, options.trials, options.seed)
    show(f"A shift, its end and a fault: {len(results)} years", by_file(results, schedules.eventful_table))


def jittery(options, populations):
    results = trials(schedules.jittery, populations, options.trials // 3, options.seed)
    show(f"A mix that jitters: {len(results)} years", by_file(results, schedules.jittery_table))


def dwarfed(options, populations):
    results = trials(batches.dwarfed, populations, options.trials, options.seed)
    show(f"Found by the second batch, % of {len(results)}", by_file(results), digits=1)


def small_holdouts(options, populations):
    results = trials(batches.small_holdouts, populations, options.trials, options.seed)
    show(f"Corrected by the second batch, % of {len(results)}", by_file(results), digits=0)


def true_shifts(options, populations):
    results = trials(batches.true_shifts, populations, options.trials // 3, options.seed)
    show(f"True shifts called other_shift, % of {len(results)} x 4", by_file(results), digits=1)


def faults(options, _):
    results = pd.DataFrame(
        row
        for sound, broken in broken_populations(options.data)
        for row in batches.feature_faults(sound, broken, options.seed)
    )
    for key, other in (("model", "sizes"), ("sizes", "model")):
        table = by_file(results.drop(columns=other).set_index(key))
        show(f"Harmful faults not corrected, % of {len(results)}", table, digits=1)


def real_streams(options, _):
    table = {}
    for name, stream in streams.STREAMS.items():
        table[name] = streams.figures(streams.backtest(*streams.prepare(stream, options.data, options.seed)))
    show("Real streams", pd.DataFrame(table.values(), index=list(table)), digits=1)


def real_replays(options, _):
    real = list(replays.streams(options.data))
    for name, policy, checks in (
        ("The gate", None, True),
        ("The gate, adopting every correction", None, False),
        ("The published recipe", Policy.paper(), True),
    ):
        table = replays.table(real, policy, checks=checks)
        show(
            f"{name}, on replays with no labels, %", pd.concat([table, table.agg(["mean", "max"])]), digits=1
        )


def monitors(options, populations):
    results = peers.alarms(populations, options.trials // 6, options.seed)
    count = len(populations) * (options.trials // 6)
    show(f"Alarms beside drift monitors, % of {count} schedules", peers.table(results), digits=1)


def rules(options, populations):
    real = list(replays.streams(options.data))
    drawn = ablation.simulated(options.data, populations, options.trials // 7, options.seed)
    table = pd.DataFrame(dict(ablation.table(real, drawn, options.without))).T
    show(f"Without each rule: {dict(Counter(schedule.kind for schedule in drawn))}", table, digits=1)


def input_columns(options, _):
    ranks, named = columns.trials(options.data, options.trials // 10, options.seed)
    for key in ("fault", "data"):
        table = by_file(ranks.set_index(key)[["no shift", "shift"]])
        show(f"The broken column ranks first, % of {len(ranks)} x 2", table, digits=1)
    show(
        f"Pure label shifts with a column named, % of {len(named)}",
        by_file(named.set_index("data")),
        digits=1,
    )


PARTS = {
    part.__name__: part
    for part in (
        quiet,
        eventful,
        jittery,
        dwarfed,
        small_holdouts,
        true_shifts,
        faults,
        real_streams,
        real_replays,
        monitors,
        input_columns,
        rules,
    )
}


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--trials", type=int, default=30, help="eventful years for each file; the rest scale")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--without", nargs="*", choices=LABEL_FREE, default=LABEL_FREE, help="for the part rules"
    )
    options = parser.parse_args()
    populations = [load(options.data, name) for name in FILES]
    for name in options.only:
        PARTS[name](options, populations)


if __name__ == "__main__":
    main()
