"""Segments made of real scores. Each has its own base rate, and a model that knows that."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from airflow_labelshift import Action, Monitor, Policy, estimate_shift
from airflow_labelshift.errors import LabelShiftError
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Period
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import parse_predictions
from benchmarks.gate.draws import STRONG_MOVE, Population

YEAR = 52


@dataclass(frozen=True)
class World:
    """`spread` is the standard deviation of the segments' log odds. With 0 they are all alike."""

    population: Population
    random: np.random.Generator
    factors: np.ndarray

    @classmethod
    def of(cls, population, seed, segments, spread):
        random = np.random.default_rng(seed)
        return cls(
            population,
            random,
            np.exp(spread / 2**0.5 * random.normal(size=(segments, len(population.shares)))),
        )

    @property
    def source(self):
        return reweight_scores(self.factors, self.population.shares)

    def draw(self, rows, mixes=None):
        """Labels, scores and segments. `rows` is one number, or one for each segment."""
        mixes, rows = self.source if mixes is None else mixes, np.broadcast_to(rows, len(self.factors))
        labels, scores = map(
            np.concatenate, zip(*map(partial(self.population.draw, self.random), rows, mixes), strict=True)
        )
        segments = np.repeat(np.arange(len(rows)), rows)
        return labels, reweight_scores(scores, self.factors[segments]), segments

    def monitor(self, rows, **options):
        labels, scores, segments = self.draw(rows)
        return Monitor(labels, scores, classes=range(scores.shape[1]), segment=segments, **options)

    def moved(self, segment):
        """One class gains 30 points there."""
        mixes = self.source
        label = self.random.choice(np.flatnonzero(mixes[segment] < 1 - STRONG_MOVE))
        share = mixes[segment, label] + STRONG_MOVE
        mixes[segment] *= (1 - share) / (1 - mixes[segment, label])
        mixes[segment, label] = share
        return mixes


def check(monitor, rows):
    return monitor.check(rows[1], segment=rows[2])


def named(assessment):
    return {name for name, result in assessment.segments.items() if result.moved}


def quiet_year(population, seed, spread):
    world = World.of(population, seed, 50, spread)
    monitor = world.monitor(np.geomspace(50, 1000, 50).astype(int), policy=Policy())
    return {"any called moved": any(named(check(monitor, world.draw(200))) for _ in range(YEAR))}


def one_moves(population, seed, spread):
    world = World.of(population, seed, 20, spread)
    monitor, mixes = world.monitor(1000), world.moved(7)
    found = named(check(monitor, world.draw(1000, mixes))) | named(check(monitor, world.draw(1000, mixes)))
    return {"it alone is named": found == {7}}


def estimates(population, seed, spread):
    world, sizes = World.of(population, seed, 30, spread), np.geomspace(50, 5000, 30).astype(int)
    k, holdout = len(population.shares), world.draw(sizes)
    pulls = world.random.uniform(0, 0.4, (30, 1))
    mixes = world.source * (1 - pulls) + pulls * np.eye(k)[world.random.integers(k, size=30)]
    batch = world.draw(1000, mixes)
    results = check(
        Monitor(*holdout[:2], classes=range(k), segment=holdout[2], weights_by_segment=False), batch
    ).segments
    covered = [
        (results[at].prevalence_low <= mix) & (mix <= results[at].prevalence_high)
        for at, mix in enumerate(mixes)
    ]
    errors = []
    for at in np.flatnonzero(sizes < 200):
        known = [each[holdout[2] == at] for each in holdout[:2]]
        try:
            alone = estimate_shift(*known, batch[1][batch[2] == at], classes=range(k)).prevalence
        except LabelShiftError:  # It lacks a class, so alone it has no estimate to compare with.
            continue
        errors.append([np.abs(each - mixes[at]).mean() for each in (results[at].prevalence, alone)])
    ours, theirs = np.mean(errors, axis=0) if errors else (np.nan, np.nan)
    return {"coverage": np.mean(covered), "error": ours, "error alone": theirs}


def shares_change(population, seed, spread):
    """From the tenth week, the segments in which the last class is commonest have five times the rows."""
    world = World.of(population, seed, 10, spread)
    monitor, later = (
        world.monitor(1000),
        np.where(world.source[:, -1] >= np.sort(world.source[:, -1])[-3], 1000, 200),
    )
    plain = Monitor(monitor.holdout.labels, monitor.holdout.predictions.scores, classes=monitor.classes)
    actions, without = set(), False
    for week in range(YEAR):
        batch = world.draw(300 if week < 10 else later)
        actions.add(check(monitor, batch).action)
        without = without or (week < 14 and plain.check(batch[1]).action == Action.RETRAIN)
    return {
        "corrected": Action.RETRAIN in actions,
        "called": Action.INVESTIGATE in actions,
        "corrected without segments": without,
    }


def one_shifts(population, seed, spread, *, weeks=20):
    """The oracle has the segment's true weights from the batch after the first that shows them."""
    world = World.of(population, seed, 10, spread)
    holdout, mixes = world.monitor(1000).holdout, world.moved(3)
    batches = [world.draw(1000, mixes) for _ in range(weeks)]
    periods = (
        Period("", labels, parse_predictions(scores, holdout.measurement).by(segments))
        for labels, scores, segments in batches
    )
    losses = replay(holdout, periods, policy=Policy()).segment_loss
    ideal = []
    for week, (labels, scores, segments) in enumerate(batches):
        tuned = reweight_scores(scores[segments == 3], mixes[3] / world.source[3] if week else 1.0)
        ideal.append(-np.log(np.maximum(tuned[np.arange(1000), labels[segments == 3]], 1e-15)).mean())
    own, others = losses.pop("3"), losses.values()
    return {
        "gain": own["never"] - own["gate"],
        "oracle's gain": own["never"] - np.mean(ideal),
        "others' loss": sum(each["gate"] for each in others) / sum(each["never"] for each in others) - 1,
    }
