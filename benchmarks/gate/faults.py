"""Real models whose inputs are broken in the ways that pipelines break them, on rows of an unchanged mix."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.gate.draws import Population, generator

TABLES = {
    "bank_marketing": ["month", "day"],
    "elec2": [],
    "flights_nyc": ["day"],
    "covid_israel": ["test_date"],
}
TRAIN_ROWS, POOL_ROWS = 10_000, 15_000
BROKEN_FEATURES = 3


def broken_populations(data: Path) -> Iterator[tuple[Population, dict[str, Population]]]:
    """For each model, its sound scores and those under each fault."""
    for name, dropped in TABLES.items():
        rng = generator("faults", name)
        table = pd.read_parquet(data / f"{name}.parquet").sample(TRAIN_ROWS + POOL_ROWS, random_state=rng)
        labels = table.pop("label").to_numpy(np.intp)
        table = table.drop(columns=["period", *dropped])
        for column in table.select_dtypes(exclude="number"):
            table[column] = pd.factorize(table[column], sort=True)[0]
        for kind, model in (
            ("trees", HistGradientBoostingClassifier(max_iter=60, random_state=0)),
            ("linear", _linear()),
        ):
            yield _score(f"{name}, {kind}", model, table.to_numpy(np.float64), labels, _table_faults, rng)
    rng = generator("faults", "mnist")
    table = pd.read_parquet(data / "mnist.parquet").sample(TRAIN_ROWS + POOL_ROWS, random_state=rng)
    images = (
        np.frombuffer(b"".join(table["pixels"]), np.uint8).reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)) / 255
    )
    model = LogisticRegression(max_iter=200)
    yield _score(
        "mnist, linear", model, images.reshape(-1, 196), table["label"].to_numpy(np.intp), _image_faults, rng
    )


def _linear():
    return make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(max_iter=200))


def _score(name, model, rows, labels, faults, rng):
    model.fit(rows[:TRAIN_ROWS], labels[:TRAIN_ROWS])
    rows, labels = rows[TRAIN_ROWS:], labels[TRAIN_ROWS:]
    sound = Population(name, labels, model.predict_proba(rows), np.bincount(labels) / len(labels))
    return sound, {
        fault: replace(sound, scores=model.predict_proba(broken))
        for fault, broken in faults(model, rows, rng)
    }


def _table_faults(model, rows, rng):
    """Each of six faults, in each of the features that the model leans on most."""

    def with_column(table, column, values):
        changed = table.copy()
        changed[:, column] = values
        return changed

    def influence(column):
        few = rows[:1000]
        shuffled = with_column(few, column, rng.permutation(few[:, column]))
        return np.abs(model.predict_proba(shuffled) - model.predict_proba(few)).mean()

    for column in sorted(range(rows.shape[1]), key=influence)[-BROKEN_FEATURES:]:
        values, spread = rows[:, column], np.nanstd(rows[:, column])
        for fault, broken in {
            "zeroed": 0,
            "missing": np.nan,
            "wrong unit": values * 10,
            "offset": values + spread,
            "noisy": values + rng.normal(0, 2 * spread, len(values)),
            "shuffled": rng.permutation(values),
        }.items():
            yield f"{fault} {column}", with_column(rows, column, broken)


def _image_faults(model, rows, rng):
    images = rows.reshape(-1, 14, 14)
    for fault, broken in {
        "half blank": images * (np.arange(14) < 7)[:, None],
        "inverted": 1 - images,
        "dim": images / 3,
        "noisy": images + rng.normal(0, 0.4, images.shape),
        "moved": np.roll(images, 2, axis=2),
        "transposed": images.transpose(0, 2, 1),
    }.items():
        yield fault, broken.reshape(-1, 196)
