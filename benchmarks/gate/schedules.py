"""Years of batches: quiet ones, ones with a shift and a data fault, and ones whose mix jitters."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from airflow_labelshift.gate.backtest import STRATEGIES, Backtest, replay
from airflow_labelshift.gate.monitor import Monitor
from airflow_labelshift.policy import Action, Policy, Verdict
from benchmarks.gate.draws import Population, generator, sizes

WEEKS = 52
HOLDOUT_ROWS = 4_000
BATCH_ROWS = (500, 5_000)
SHIFT_WEEKS, FAULT_WEEKS = 20, 4
JITTER = 300


def quiet(population: Population, trial: int, seed: int, *, runs: int) -> dict:
    """Whether a schedule with no shift ever gets a verdict other than `stable`."""
    rng = generator("quiet", population.name, runs, trial, seed)
    rare = population.shares.min() < 0.02
    holdout = population.holdout(rng, (1_000, 2_000, 4_000)[trial % 3] * (5 if rare else 1))
    batches = sizes(rng, runs, 50, 5_000)
    result = {}
    for name, policy in (("gate", Policy(horizon=runs)), ("paper", Policy.paper())):
        monitor, same = Monitor.from_holdout(holdout, policy=policy), generator(population.name, trial, seed)
        verdicts = (monitor.check(population.draw(same, rows)[1]).verdict for rows in batches)
        result[name] = any(verdict != Verdict.STABLE for verdict in verdicts)
    return result


def eventful(population: Population, trial: int, seed: int) -> dict:
    """A strong shift that lasts 20 weeks, and a fault of four weeks before, during or after it."""
    rng = generator("eventful", population.name, trial, seed)
    holdout, mix = population.holdout(rng, HOLDOUT_ROWS), population.strong_shift(rng)
    start = int(rng.integers(10, 18))
    shifted = range(start, start + SHIFT_WEEKS)
    first_broken = (start - 8, start + 8, shifted.stop + 6)[rng.integers(3)]
    broken = range(first_broken, first_broken + FAULT_WEEKS)
    faulty = _with_fault(population, rng, trial)
    periods = (
        (faulty if week in broken else population).period(rng, rows, mix if week in shifted else None)
        for week, rows in enumerate(sizes(rng, WEEKS, *BATCH_ROWS))
    )
    year = replay(holdout, periods, policy=Policy())
    return _figures(year) | {
        "gate on broken": any(year.periods[week].action == Action.RETRAIN for week in broken),
        "paper on broken": any(year.periods[week].paper_action == Action.RETRAIN for week in broken),
    }


def jittery(population: Population, trial: int, seed: int) -> dict:
    """A new mix on each run, which says nothing of the next."""
    rng = generator("jittery", population.name, trial, seed)
    holdout = population.holdout(rng, HOLDOUT_ROWS)
    periods = (
        population.period(rng, rows, rng.dirichlet(JITTER * population.shares))
        for rows in sizes(rng, WEEKS, 2_000, 20_000)
    )
    return _figures(replay(holdout, periods, policy=Policy()))


def eventful_table(years: pd.DataFrame) -> pd.Series:
    saved = {name: (years["never loss"] - years[f"{name} loss"]).sum() for name in STRATEGIES}
    return pd.Series(
        {
            "years with 2 corrections, %": 100 * (years["gate corrections"] == 2).mean(),
            "corrected on broken data, %": 100 * years["gate on broken"].mean(),
            "of the oracle's gain, %": 100 * saved["gate"] / saved["oracle"],
            "paper: corrections": years["paper corrections"].mean(),
            "paper: on broken data, %": 100 * years["paper on broken"].mean(),
            "paper: of the oracle's gain, %": 100 * saved["paper"] / saved["oracle"],
            **{f"accuracy: {name}": 100 * years[f"{name} accuracy"].mean() for name in STRATEGIES},
        }
    )


def jittery_table(years: pd.DataFrame) -> pd.Series:
    changes = {
        f"{name}: log-loss, %": 100 * (years[f"{name} loss"] / years["never loss"] - 1).mean()
        for name in ("gate", "paper", "oracle")
    }
    counts = {f"{name}: corrections": years[f"{name} corrections"].mean() for name in ("gate", "paper")}
    return pd.Series(changes | counts)


def _figures(year: Backtest) -> dict:
    kinds = {"loss": year.loss, "accuracy": year.accuracy, "corrections": year.corrections}
    return {f"{name} {kind}": value for kind, values in kinds.items() for name, value in values.items()}


def _with_fault(population: Population, rng, trial: int) -> Population:
    """The scores as three kinds of broken input leave them. The files hold no features to break."""
    scores = population.scores.copy()
    hit = rng.random(len(scores)) < 0.4
    logits = np.log(scores + 1e-6)
    if trial % 3 == 0:  # Rows whose features all fell back to their defaults.
        scores[hit] = scores[rng.integers(len(scores))]
    elif trial % 3 == 1:  # A strong feature is lost, and the model is less sure.
        scores = softmax(logits / 2 + rng.normal(0, 0.5, logits.shape), axis=1)
    else:  # A feature in the wrong unit pushes every row towards one class.
        logits[:, rng.integers(logits.shape[1])] += 3
        scores = softmax(logits, axis=1)
    return replace(population, scores=scores)
