"""Holdouts and batches drawn from files of real scores, class by class, so that label shift holds exactly."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift.stats.holdout import Holdout, measure_holdout
from airflow_labelshift.stats.predictions import Predictions, as_predictions

FILES = (
    "shirt_hgb",
    "shirt_lr",
    "shirt_gnb",
    "probs_imdb",
    "fashion_mlp",
    "fashion_rf",
    "fashion_gnb",
    "probs_cifar10",
    "probs_20news",
)
STRONG_MOVE = 0.3


@dataclass(frozen=True, eq=False)
class Population:
    name: str
    labels: np.ndarray
    scores: np.ndarray
    shares: np.ndarray

    def draw(self, rng, rows: int, mix=None) -> tuple[np.ndarray, np.ndarray]:
        """Labels and scores of `rows` independent rows from `mix`, by default the source's."""
        counts = rng.multinomial(rows, self.shares if mix is None else mix)
        chosen = [
            rng.choice(np.flatnonzero(self.labels == label), count) for label, count in enumerate(counts)
        ]
        positions = rng.permutation(np.concatenate(chosen))
        return self.labels[positions], self.scores[positions]

    def predictions(self, scores: np.ndarray) -> Predictions:
        return as_predictions(range(len(self.shares)), scores=scores)

    def holdout(self, rng, rows: int) -> Holdout:
        labels, scores = self.draw(rng, rows)
        return measure_holdout(labels, self.predictions(scores), classes=range(len(self.shares)))

    def strong_shift(self, rng) -> np.ndarray:
        """One class gains 30 points, and the others shrink in proportion."""
        label = rng.choice(np.flatnonzero(self.shares < 1 - STRONG_MOVE))
        mix = self.shares * (1 - STRONG_MOVE / (1 - self.shares[label]))
        mix[label] = self.shares[label] + STRONG_MOVE
        return mix


def load(data: Path, name: str) -> Population:
    table = pd.read_parquet(data / "scores" / f"{name}.parquet")
    labels = table.pop("label").to_numpy(np.intp)
    scores = table.to_numpy(np.float64)
    return Population(
        name, labels, scores / scores.sum(axis=1, keepdims=True), np.bincount(labels) / len(labels)
    )


def generator(*key: object) -> np.random.Generator:
    """A stream of its own for each case, so that no case depends on which others ran."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))
