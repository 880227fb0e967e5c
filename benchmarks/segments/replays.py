"""The replays that have segments, through the gate with and without them."""

from dataclasses import replace

import pandas as pd

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period
from airflow_labelshift.stats.predictions import parse_predictions


def segmented_replays(data):
    for file in sorted((data / "replays").glob("*.parquet")):
        frame = pd.read_parquet(file)
        for column in frame.filter(like="segment_"):
            yield f"{file.stem} by {column.removeprefix('segment_')}", frame, column


def play(frame, column, *, with_labels):
    (_, known), *batches = frame.groupby("period")

    def scores(rows):
        return rows.filter(regex=r"^p\d+$").to_numpy(float)

    holdout = Monitor(
        known["label"], scores(known), classes=range(scores(known).shape[1]), segment=known[column]
    ).holdout
    periods = [
        Period(
            str(name),
            rows["label"].to_numpy(),
            parse_predictions(scores(rows), holdout.measurement).by(rows[column]),
        )
        for name, rows in batches
    ]
    figures = {}
    for name, used in (
        ("with", holdout),
        ("without", replace(holdout, predictions=replace(holdout.predictions, segments=None))),
    ):
        result = replay(used, periods, policy=Policy(), labelling=Labelling() if with_labels else None)
        worst = max(
            each["gate"] / each["never"] - 1 for each in result.segment_loss.values() if each["rows"] >= 500
        )
        calls = sum(period.action == "investigate" for period in result.periods) / len(periods)
        figures |= {
            f"loss {name}": 100 * result.change(),
            f"worst segment {name}": 100 * worst,
            f"calls {name}": 100 * calls,
        }
    return figures
