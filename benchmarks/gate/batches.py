"""The first batches after a change: true shifts, to be found, and faults, which must not be corrected."""

from collections.abc import Iterator

import numpy as np

from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.stats.summary import merge_summaries, summarize
from benchmarks.gate.draws import Population, generator
from benchmarks.gate.replays import log_loss
from benchmarks.gate.switches import without

POLICIES = {"gate": Policy(), "paper": Policy.paper()}
SMALL_HOLDOUT = 500
SIZES = ((500, 1_000), (500, 1_000_000), (5_000, 1_000), (5_000, 30_000), (5_000, 1_000_000))
FAULT_SIZES = ((2_000, 1_000), (5_000, 5_000), (10_000, 10_000))
FAULT_BATCHES = 4
# A correction is harmful if it raises the log-loss on sound data by this share.
HARM = 0.01
_CHUNK_ROWS = 100_000


def dwarfed(population: Population, trial: int, seed: int) -> dict:
    """Whether a lasting strong shift is found by its second batch, each 100 times the holdout."""
    rng = generator("dwarfed", population.name, trial, seed)
    holdout, mix = population.holdout(rng, SMALL_HOLDOUT), population.strong_shift(rng)
    quiet_batches = trial % 3
    mixes = [None] * quiet_batches + [mix] * 2
    summaries = [_summary(population, rng, 100 * SMALL_HOLDOUT, mix) for mix in mixes]
    result = {}
    for name, policy in POLICIES.items():
        monitor = Monitor.from_holdout(holdout, policy=policy)
        verdicts = [monitor.check_summary(summary).verdict for summary in summaries]
        result[name] = Verdict.LABEL_SHIFT in verdicts[quiet_batches:]
    return result


def small_holdouts(population: Population, trial: int, seed: int) -> dict:
    """By the holdout's size, whether a lasting strong shift is corrected by its second batch."""
    rng, result = generator("small holdouts", population.name, trial, seed), {}
    mix = population.strong_shift(rng)
    summaries = [_summary(population, rng, 2_000, mix) for _ in range(2)]
    for rows in (SMALL_HOLDOUT, 1_000, 4_000):
        holdout = population.holdout(rng, rows)
        for name, off in (("", ()), (", unguarded", ("covariate shift",))):
            monitor = Monitor.from_holdout(holdout)
            with without(*off):
                actions = [monitor.check_summary(summary).action for summary in summaries]
            result[f"{rows:,}{name}"] = Action.RETRAIN in actions
    return result


def true_shifts(population: Population, trial: int, seed: int, *, holdouts: int = 4) -> dict:
    """By size, the share of holdouts against which a strong label shift is called `other_shift`."""
    rng = generator("true shift", population.name, trial, seed)
    mix = population.strong_shift(rng)
    # Drawing a million rows costs far more than checking them, so several holdouts meet each batch.
    summaries = {rows: _summary(population, rng, rows, mix) for rows in sorted({rows for _, rows in SIZES})}
    verdicts = {size: [] for size in SIZES}
    for labelled in sorted({labelled for labelled, _ in SIZES}) * holdouts:
        holdout = population.holdout(rng, labelled)
        for rows in (rows for size, rows in SIZES if size == labelled):
            verdicts[labelled, rows].append(
                Monitor.from_holdout(holdout).check_summary(summaries[rows]).verdict
            )
    return {
        f"{labelled:,} / {rows:,}": np.mean([verdict == Verdict.OTHER_SHIFT for verdict in found])
        for (labelled, rows), found in verdicts.items()
    }


def feature_faults(sound: Population, faults: dict[str, Population], seed: int) -> Iterator[dict]:
    """For each fault whose estimate would make a harmful correction, who makes one while the fault lasts."""
    for labelled, rows in FAULT_SIZES:
        for fault, broken in faults.items():
            rng = generator("fault", sound.name, fault, rows, seed)
            holdout = sound.holdout(rng, labelled)
            monitors = {
                name: Monitor.from_holdout(holdout, policy=policy) for name, policy in POLICIES.items()
            }
            batches = [broken.draw(rng, rows)[1] for _ in range(FAULT_BATCHES)]
            first = monitors["gate"].check(batches[0])
            if harm(sound, first.correction_weights) < HARM:
                continue
            actions = [first.action, *(monitors["gate"].check(batch).action for batch in batches[1:])]
            yield {
                "model": sound.name,
                "sizes": f"{labelled:,} / {rows:,}",
                "gate, first batch": actions[0] != Action.RETRAIN,
                f"gate, all {FAULT_BATCHES} batches": Action.RETRAIN not in actions,
                "paper, first batch": monitors["paper"].check(batches[0]).action != Action.RETRAIN,
            }


def harm(sound: Population, weights: np.ndarray) -> float:
    return log_loss(sound.labels, sound.scores, weights) / log_loss(sound.labels, sound.scores) - 1


def _summary(population: Population, rng, rows: int, mix):
    chunks = np.diff([*range(0, rows, _CHUNK_ROWS), rows])
    return merge_summaries(summarize(population.period(rng, chunk, mix).predictions) for chunk in chunks)
