"""Real streams, replayed period by period under boosted trees that were trained on their first periods."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from airflow_labelshift.gate.backtest import Backtest, replay
from airflow_labelshift.gate.player import Period
from airflow_labelshift.policy import Action, Policy
from airflow_labelshift.stats.holdout import measure_holdout
from airflow_labelshift.stats.predictions import Measurement, as_predictions

CLASSES = (0, 1)
HOLDOUT_SHARE = 0.3


@dataclass(frozen=True)
class Stream:
    file: str
    source_periods: int
    dropped: tuple[str, ...] = ()
    first_period: str | None = None


_BEYOND_SYMPTOMS = ("age_60_and_above", "gender", "test_indication")
STREAMS = {
    "COVID, five symptoms": Stream("covid_israel", 4, ("test_date", *_BEYOND_SYMPTOMS), "2020-06-22"),
    "COVID, all features": Stream("covid_israel", 4, ("test_date",), "2020-06-22"),
    "Bank marketing": Stream("bank_marketing", 3, ("month", "day")),
    "Flights": Stream("flights_nyc", 3, ("day",)),
    "Electricity": Stream("elec2", 6),
}


def features(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.drop(columns=["label", "period"])


def split(stream: Stream, data: Path, seed: int, *, period_rows: int | None = None) -> list[pd.DataFrame]:
    """The training rows, the holdout, and the rows of all later periods."""
    frame = pd.read_parquet(data / f"{stream.file}.parquet").drop(columns=list(stream.dropped))
    if stream.first_period:
        frame = frame[frame["period"] >= stream.first_period]
    if period_rows:
        frame = frame.sample(frac=1, random_state=seed).groupby("period").head(period_rows)
    is_source = frame["period"].isin(sorted(frame["period"].unique())[: stream.source_periods])
    return [
        *train_test_split(frame[is_source], test_size=HOLDOUT_SHARE, random_state=seed),
        frame[~is_source],
    ]


def trees(seed: int) -> Pipeline:
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    return make_pipeline(
        make_column_transformer(
            (codes, make_column_selector(dtype_exclude="number")), remainder="passthrough"
        ),
        HistGradientBoostingClassifier(early_stopping=True, random_state=seed),
    )


def prepare(stream: Stream, data: Path, seed: int = 0) -> tuple[Pipeline, pd.DataFrame, pd.DataFrame]:
    """The trained model, the holdout, and the rows of all later periods."""
    train, holdout, later = split(stream, data, seed)
    return trees(seed).fit(features(train), train["label"]), holdout, later


def backtest(model: Pipeline, holdout: pd.DataFrame, later: pd.DataFrame) -> Backtest:
    def predictions(rows):
        return as_predictions(Measurement(CLASSES), scores=model.predict_proba(features(rows)))

    periods = (
        Period(str(name), rows["label"].to_numpy(np.intp), predictions(rows))
        for name, rows in later.groupby("period")
    )
    return replay(
        measure_holdout(holdout["label"], predictions(holdout), Measurement(CLASSES)),
        periods,
        policy=Policy(),
    )


def figures(result: Backtest) -> dict:
    periods = [period for period in result.periods if period.prevalence is not None]
    truth, estimate, low, high = (
        np.array([getattr(period, name)[1] for period in periods])
        for name in ("true_prevalence", "prevalence", "low", "high")
    )
    return {
        "periods": len(result.periods),
        "log-loss, never acting": f"{result.loss['never']:.4f}",
        **{f"{name}, %": 100 * result.change(name) for name in ("gate", "paper", "oracle")},
        **{f"{name}: corrections": count for name, count in result.corrections.items()},
        "investigated": sum(period.action == Action.INVESTIGATE for period in result.periods),
        "error of the estimate, points": 100 * np.abs(estimate - truth).mean(),
        "error of no change, points": 100 * np.abs(result.source_prevalence[1] - truth).mean(),
        "interval covers, %": 100 * ((low <= truth) & (truth <= high)).mean(),
    }
