"""What each rule earns: real and simulated schedules, played with one rule at a time switched off."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor
from airflow_labelshift.decision import diagnosis, guards
from airflow_labelshift.stats.predictions import parse_predictions
from airflow_labelshift.stats.summary import BatchSummary, summarize
from benchmarks.gate import replays
from benchmarks.gate.batches import HARM, harm
from benchmarks.gate.draws import Population, generator, sizes
from benchmarks.gate.faults import broken_populations
from benchmarks.gate.switches import PARTS, without

QUIET_RUNS, CYCLES, FAULT_STEP = 26, 8, 4


@dataclass(frozen=True)
class Schedule:
    kind: str
    holdout: object
    batches: list[BatchSummary]


def simulated(data, populations: list[Population], trials: int, seed: int) -> list[Schedule]:
    rare = [each.with_rare_class() for each in populations if each.name.startswith("shirt")]
    found = []
    for population in populations + rare:
        for trial in range(trials):
            found += _schedules(population, generator("ablation", population.name, trial, seed), trial)
    for population in rare:
        for trial in range(trials):
            found += _of_rare_classes(population, generator("ablation, rare", population.name, trial, seed))
    for sound, faults in broken_populations(data):
        rng = generator("ablation", sound.name, seed)
        holdout = sound.holdout(rng, 2_000)
        for broken in faults.values():
            batches = [summarize(broken.period(rng, 1_000).predictions) for _ in range(4)]
            if (
                harm(sound, Monitor.from_holdout(holdout).check_summary(batches[0]).correction_weights)
                >= HARM
            ):
                found.append(Schedule("fault", holdout, batches))
        found += _after_a_correction(sound, holdout, faults, rng)
    return found


def _schedules(population: Population, rng, trial: int) -> list[Schedule]:
    holdout, strong = population.holdout(rng, (500, 2_000)[trial % 2]), population.strong_shift(rng)
    slight = population.shares * np.r_[np.ones(len(strong) - 1), 1.5]

    def batches(mixes, rows, source=population):
        rows = np.broadcast_to(rows, len(mixes))
        return [summarize(source.period(rng, *each).predictions) for each in zip(rows, mixes, strict=True)]

    kinds = {"quiet": batches([None] * QUIET_RUNS, sizes(rng, QUIET_RUNS, 30, 2_000))}
    if population.shares.min() > 0.02:
        kinds |= {
            "slight": batches([None] * (4 * (trial // 2 % 2)) + [slight / slight.sum()] * 6, 1_000),
            "strong": batches([strong] * 2, 10_000),
            "cycle": batches(([None] * 2 + [strong] * (1 + trial % 2)) * CYCLES, 1_000),
        }
    return [Schedule(kind, holdout, each) for kind, each in kinds.items()]


def _of_rare_classes(population: Population, rng) -> list[Schedule]:
    """Scores that were logged with two decimals, and a surge in a batch that dwarfs the holdout."""
    found, holdout = population.holdout(rng, 10_000), population.holdout(rng, 1_000)
    measurement = found.measurement
    logged = (parse_predictions(population.draw(rng, 10_000)[1].round(2), measurement) for _ in range(2))
    surge = summarize(population.period(rng, 50_000, np.array([0.9, 0.1])).predictions)
    return [Schedule("sound", found, list(map(summarize, logged))), Schedule("sound", holdout, [surge])]


def _after_a_correction(sound: Population, holdout, faults: dict[str, Population], rng) -> list[Schedule]:
    """A shift, and then a fault: a short one during the shift, or a lasting one after its end."""
    mix, found = sound.strong_shift(rng), []

    def batches(population, mix, count):
        return [summarize(population.period(rng, 1_000, mix).predictions) for _ in range(count)]

    for broken in list(faults.values())[::FAULT_STEP]:
        found.append(
            Schedule(
                "short fault",
                holdout,
                batches(sound, mix, 1) + batches(broken, mix, 2) + batches(sound, mix, 1),
            )
        )
        found.append(Schedule("lasting fault", holdout, batches(sound, mix, 1) + batches(broken, None, 6)))
    return found


def _play(schedule: Schedule) -> dict:
    monitor, verdicts, corrections = Monitor.from_holdout(schedule.holdout), [], 0
    for summary in schedule.batches:
        assessment = monitor.check_summary(summary)
        verdicts.append(assessment.verdict)
        if assessment.action == "retrain":
            monitor.adopt(assessment)
            corrections += 1
    moved = 100 * any(verdict != "stable" for verdict in verdicts)
    is_corrected = 100 * (not np.allclose(monitor.serving_prevalence, schedule.holdout.source_prevalence))
    return {
        "quiet": {"quiet: alarm": moved},
        "sound": {"sound: poor fit": 100 * any(not each.fits for each in monitor.history)},
        "short fault": {"short fault: kept": is_corrected},
        "lasting fault": {"lasting fault: kept": is_corrected},
        "slight": {"slight: found": moved},
        "strong": {
            "strong: corrected": 100 * bool(corrections),
            "strong: poor fit": 100 * ("other_shift" in verdicts),
        },
        "cycle": {"cycle: promotions": corrections},
        "fault": {"fault: corrected": 100 * bool(corrections)},
    }[schedule.kind]


def remembering():
    """Return a context manager in which what the named switch cannot change is computed once."""
    of_the_fit = (diagnosis, "fit_mixture"), (diagnosis, "lack_of_fit"), (guards, "lead_over_covariate_shift")
    estimate, *fit = (
        (module, name, cache(getattr(module, name)))
        for module, name in ((diagnosis, "estimate_from_summary"), *of_the_fit)
    )

    @contextmanager
    def switched_off(name):
        changes_fit = any(target.startswith("stats.") for target in PARTS.get(name, ()))
        with ExitStack() as stack, without(*filter(None, [name])):
            for cached in (estimate, *(() if changes_fit else fit)):
                stack.enter_context(patch.object(*cached))
            yield

    return switched_off


def table(real: list[replays.Replay], schedules: list[Schedule], names: list[str]):
    """Yield each rule's name and figures, after those of the whole gate."""
    switched_off = remembering()
    for name in (None, *names):
        with switched_off(name):
            replayed, played = replays.table(real, checks=False), pd.DataFrame(map(_play, schedules)).mean()
        loss = replayed["log-loss"]
        losses = {"mean": loss.mean(), "worst": loss.max(), "best": loss.min()}
        calls = replayed[["healthy, called", "broken, called", "covered"]].mean()
        yield name or "(none)", pd.concat([pd.Series(losses), calls, played])
