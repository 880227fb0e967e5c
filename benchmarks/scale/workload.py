"""Synthetic batches and the models that score them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES = [f"x{number}" for number in range(10)]
ROW_GROUP = 1_000_000


def draw(rows: int, shares: list[float], seed: int) -> pd.DataFrame:
    """Normal features, of which class j moves the j-th, and an id that no model needs."""
    rng = np.random.default_rng(seed)
    label = rng.choice(len(shares), rows, p=shares)
    features = rng.standard_normal((len(FEATURES), rows), dtype=np.float32)
    features[label, np.arange(rows)] += 2
    return pd.DataFrame(dict(zip(FEATURES, features, strict=True))).assign(id=np.arange(rows), label=label)


def write_batch(path: Path, rows: int, shares: list[float], *, row_group: int = ROW_GROUP) -> Path:
    schema = pa.Schema.from_pandas(draw(1, shares, 0).drop(columns="label"), preserve_index=False)
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, row_group):
            group = draw(min(row_group, rows - start), shares, 100 + start)
            writer.write_table(pa.Table.from_pandas(group, schema, preserve_index=False))
    return path


def save_model(folder: Path, kind: str, shares: list[float]) -> Path:
    """Write ``model/`` and ``holdout.parquet`` into the folder."""
    import mlflow.sklearn
    from mlflow.models import infer_signature
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    estimator = LogisticRegression() if kind == "linear" else HistGradientBoostingClassifier(max_iter=30)
    train = draw(10_000, shares, 1)
    estimator.fit(train[FEATURES], train["label"])
    mlflow.sklearn.save_model(
        estimator,
        folder / "model",
        serialization_format="cloudpickle",
        signature=infer_signature(train[FEATURES]),
        pip_requirements=[],
    )
    draw(20_000, shares, 2).to_parquet(folder / "holdout.parquet")
    return folder
