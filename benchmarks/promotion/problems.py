"""Real data sets split three ways, and the models trained on them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DATA_SETS = ("covid_israel", "bank_marketing", "flights_nyc", "elec2", "mnist")
MODELS = {
    "logistic": lambda: make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
    "boosted": lambda: LGBMClassifier(n_estimators=40, num_leaves=15, verbose=-1, n_jobs=1, random_state=0),
    "forest": lambda: RandomForestClassifier(30, min_samples_leaf=5, random_state=0),
}
TRAIN_ROWS, POOL_ROWS, TRUTH_ROWS = 6_000, 19_000, 20_000


@dataclass(frozen=True)
class Part:
    X: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Problem:
    """Holdouts and batches are drawn from ``pool``. ``truth`` is seen by nothing but the scoring."""

    train: Part
    pool: Part
    truth: Part


def load(folder: Path, name: str, random: np.random.Generator) -> Problem:
    frame = pd.read_parquet(folder / f"{name}.parquet")
    frame = frame.sample(TRAIN_ROWS + POOL_ROWS + TRUTH_ROWS, random_state=random)
    if name == "mnist":
        images = np.frombuffer(b"".join(frame["pixels"]), dtype=np.uint8)
        X = images.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49)
    else:
        features = frame.drop(
            columns=["label", "period", "test_date", "month", "day", "dest"], errors="ignore"
        )
        numbers = pd.get_dummies(features, dtype=float)
        X = numbers.fillna(numbers.median()).to_numpy(dtype=float)
    edges = [TRAIN_ROWS, TRAIN_ROWS + POOL_ROWS]
    return Problem(*map(Part, np.split(X, edges), np.split(frame["label"].to_numpy(dtype=np.intp), edges)))


def downsampled(part: Part) -> Part:
    """As many rows of each class as the rarest has."""
    fewest = np.bincount(part.y).min()
    kept = np.concatenate([np.flatnonzero(part.y == label)[:fewest] for label in np.unique(part.y)])
    return Part(part.X[kept], part.y[kept])


def shifted(source: np.ndarray, strength: str, random: np.random.Generator) -> np.ndarray:
    """A new class mix. Binary odds move up or down by 1.2-2 times if mild, and by 3-12 times if strong."""
    if len(source) > 2:
        return random.dirichlet(np.full(len(source), 10 if strength == "mild" else 0.5))
    factor = np.exp(
        random.choice([-1, 1]) * random.uniform(*np.log((1.2, 2) if strength == "mild" else (3, 12)))
    )
    mix = source * [1, factor]
    return mix / mix.sum()
