"""MNIST and CIFAR-10 as flat rows, the shifts applied to them, and the paper's two-layer network."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.neural_network import MLPClassifier

CLASSES = np.arange(10)
UNIFORM = np.full(10, 0.1)


@dataclass(frozen=True)
class Pool:
    pixels: np.ndarray
    labels: np.ndarray

    def draw(self, rng, mix, rows):
        """Positions of rows drawn with replacement from the given class mix."""
        chances = (mix / np.bincount(self.labels))[self.labels]
        return rng.choice(len(self.labels), rows, p=chances / chances.sum())


def load(data, name):
    """Three disjoint pools of equal size: to train on, to hold out, and to draw batches from."""
    frame = pd.read_parquet(data / f"{name}.parquet")
    if name == "mnist":
        pixels = np.frombuffer(b"".join(frame["pixels"]), np.uint8).reshape(len(frame), -1)
    else:
        pixels = np.stack([np.asarray(Image.open(io.BytesIO(jpeg))).ravel() for jpeg in frame["jpeg"]])
    pixels = pixels.astype(np.float32) / 255
    pixels -= pixels.mean(axis=0)
    parts = np.array_split(np.random.default_rng(0).permutation(len(frame)), 3)
    return [Pool(pixels[part], frame["label"].to_numpy()[part]) for part in parts]


def tweak_one(label, share):
    return np.where(label == CLASSES, share, (1 - share) / 9)


def knock_out(label, fraction):
    mix = np.where(label == CLASSES, 1 - fraction, 1.0)
    return mix / mix.sum()


def network(rows):
    """One hidden layer of 256 units, trained for about 300 steps and at least 6 epochs."""
    return MLPClassifier((256,), batch_size=100, max_iter=max(30_000 // rows, 6), random_state=0)


def train(pool, rows):
    return network(len(rows)).fit(pool.pixels[rows], pool.labels[rows])
