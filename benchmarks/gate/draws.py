"""Holdouts and batches drawn from real scores, class by class, so that label shift holds exactly."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift.gate.player import Period
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.holdout import Holdout, measure_holdout
from airflow_labelshift.stats.predictions import Measurement, Predictions, as_predictions

FILES = (
    "shirt_hgb",
    "shirt_lr",
    "shirt_gnb",
    "probs_imdb",
    "fashion_mlp",
    "fashion_rf",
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

    @cached_property
    def _members(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.labels == label) for label in range(len(self.shares))]

    def draw(self, rng, rows: int, mix=None) -> tuple[np.ndarray, np.ndarray]:
        """Labels and scores of `rows` independent rows from `mix`, by default the source's."""
        counts = rng.multinomial(rows, self.shares if mix is None else mix)
        positions = np.concatenate([rng.choice(*pair) for pair in zip(self._members, counts, strict=True)])
        return self.labels[positions], self.scores[positions]

    def period(self, rng, rows: int, mix=None) -> Period:
        labels, scores = self.draw(rng, rows, mix)
        return Period("", labels, self._predictions(scores))

    def holdout(self, rng, rows: int) -> Holdout:
        """Doubled until the model separates the classes on it, as `inconclusive` would tell a user to."""
        labels, scores = self.draw(rng, rows)
        order, classes = rng.permutation(rows), range(len(self.shares))
        holdout = measure_holdout(labels[order], self._predictions(scores[order]), Measurement(classes))
        return holdout if holdout.separation >= Policy.min_separation else self.holdout(rng, 2 * rows)

    def strong_shift(self, rng) -> np.ndarray:
        """One class gains 30 points, and the others shrink in proportion."""
        label = rng.choice(np.flatnonzero(self.shares < 1 - STRONG_MOVE))
        mix = self.shares * (1 - STRONG_MOVE / (1 - self.shares[label]))
        mix[label] = self.shares[label] + STRONG_MOVE
        return mix

    def with_rare_class(self) -> "Population":
        """A binary model, deployed for 1% of positives."""
        shares = np.array([0.99, 0.01])
        scores = self.scores * shares / self.shares
        return replace(self, name=f"{self.name} at 1%", scores=_normalised(scores), shares=shares)

    def _predictions(self, scores: np.ndarray) -> Predictions:
        return as_predictions(Measurement(range(len(self.shares))), scores=scores)


def load(data: Path, name: str) -> Population:
    table = pd.read_parquet(data / "scores" / f"{name}.parquet")
    labels = table.pop("label").to_numpy(np.intp)
    return Population(
        name, labels, _normalised(table.to_numpy(np.float64)), np.bincount(labels) / len(labels)
    )


def generator(*key: object) -> np.random.Generator:
    """A stream of its own for each case, so that no case depends on which others ran."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def sizes(rng, count: int, low: int, high: int) -> list[int]:
    """Batch sizes, spread evenly on a log scale."""
    return np.exp(rng.uniform(np.log(low), np.log(high), count)).astype(int).tolist()


def _normalised(scores: np.ndarray) -> np.ndarray:
    return scores / scores.sum(axis=1, keepdims=True)
