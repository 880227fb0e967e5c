"""Holdouts and batches drawn from real scores. QuaPy's environment imports this too, for the same draws."""

import zlib
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

HOLDOUTS = (500, 2_000, 8_000)
LARGE_BATCH = 100_000
ORDINARY = ("dirichlet 0.1", "dirichlet 1", "dirichlet 10", "tweak-one")
RARE = ("rare 0.005", "rare 0.01", "rare 0.03", "rare 0.1")
RARE_SOURCE = np.array([0.99, 0.01])


@dataclass(frozen=True)
class Case:
    file: str
    holdout_rows: int
    batch_rows: int
    shift: str
    repeat: int

    @property
    def key(self):
        return f"{self.file}|{self.holdout_rows}|{self.batch_rows}|{self.shift}|{self.repeat}"


@dataclass(frozen=True)
class Draw:
    labels: np.ndarray
    holdout: np.ndarray
    batch: np.ndarray
    source: np.ndarray
    prevalence: np.ndarray


def score_files(data):
    return sorted(path.stem for path in (Path(data) / "scores").glob("*.parquet"))


@cache
def load_scores(data, file):
    """One array of score rows per class."""
    table = pq.read_table(Path(data) / "scores" / f"{file}.parquet")
    labels = table["label"].to_numpy()
    columns = [table[f"p{index}"].to_numpy() for index in range(table.num_columns - 1)]
    scores = np.column_stack(columns).astype(np.float64)
    return [scores[labels == label] for label in range(len(columns))]


def grid(data, repeats):
    """Every case. Ordinary shifts of large batches, which cost the peers most, get a third of the repeats."""
    for file in score_files(data):
        binary = len(load_scores(data, file)) == 2
        shifts = ORDINARY + RARE if binary else ORDINARY
        for rows, large, shift in product(HOLDOUTS, (False, True), shifts):
            count = max(repeats // 3, 1) if large and shift in ORDINARY else repeats
            yield from (Case(file, rows, LARGE_BATCH if large else rows, shift, i) for i in range(count))


def draw(data, case):
    pools = load_scores(data, case.file)
    rng = np.random.default_rng(zlib.crc32(case.key.encode()))
    source = RARE_SOURCE if case.shift.startswith("rare") else natural_mix(pools)
    prevalence = shifted_mix(rng, case.shift, len(pools))
    counts = rng.multinomial(case.holdout_rows, source)
    while counts.min() < 2:
        counts = rng.multinomial(case.holdout_rows, source)
    labels, holdout = sample(rng, pools, counts)
    _, batch = sample(rng, pools, rng.multinomial(case.batch_rows, prevalence))
    return Draw(labels, holdout, batch, source, prevalence)


def natural_mix(pools):
    sizes = np.array([len(pool) for pool in pools])
    return sizes / sizes.sum()


def shifted_mix(rng, shift, k):
    kind, _, value = shift.partition(" ")
    if kind == "dirichlet":
        return rng.dirichlet(np.full(k, float(value)))
    if kind == "rare":
        return np.array([1 - float(value), float(value)])
    share = rng.uniform(0.1, 0.9)
    return np.where(np.arange(k) == rng.integers(k), share, (1 - share) / (k - 1))


def sample(rng, pools, counts):
    """Rows drawn with replacement, class by class, so that label shift holds exactly."""
    rows = [pool[rng.integers(len(pool), size=count)] for pool, count in zip(pools, counts, strict=True)]
    return np.repeat(np.arange(len(pools)), counts), np.concatenate(rows)


def synthetic(k, holdout_rows, batch_rows):
    """An overconfident model that is right about 85% of the time, for any number of classes."""
    rng = np.random.default_rng(k)
    prevalence = rng.dirichlet(np.full(k, 2.0))
    margin = 1.05 + 0.62 * np.log(k)

    def scores(labels):
        logits = rng.standard_normal((len(labels), k))
        logits[np.arange(len(labels)), labels] += margin
        logits *= 1.5 * margin
        np.exp(logits, out=logits)
        logits /= logits.sum(axis=1, keepdims=True)
        return logits

    labels = np.arange(holdout_rows) % k
    batch = scores(rng.choice(k, batch_rows, p=prevalence))
    return Draw(labels, scores(labels), batch, np.full(k, 1 / k), prevalence)
