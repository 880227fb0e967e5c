"""`renew=True` on raw streams, with labels one batch late, beside refitting on every run.

It is the backtest, which decides as the DAG does.
"""

import numpy as np
import pandas as pd
from sklearn.base import clone

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period
from airflow_labelshift.stats.predictions import parse_predictions
from benchmarks.gate.replays import log_loss
from benchmarks.gate.streams import Stream, features, split, trees

# Rows of a period, at most, so that several hundred refits take minutes.
PERIOD_ROWS = 3000
STREAMS = {
    "COVID": Stream("covid_israel", 4, ("test_date",), "2020-06-22"),
    "Bank marketing": Stream("bank_marketing", 3, ("month", "day")),
    "Flights": Stream("flights_nyc", 3, ("day",)),
    "Electricity": Stream("elec2", 6),
    "Card fraud": Stream("creditcard_fraud", 6),
    "Hotels": Stream("hotel_cancellations", 13),
    "Rain": Stream("noaa_rain", 8),
    "Shelter": Stream("shelter_outcomes", 4),
    "Rooms": Stream("room_occupancy", 6),
}


def figures(stream, data, seed):
    # Card fraud has too few positives to spare any.
    train, holdout, later = split(
        stream, data, seed, period_rows=None if "fraud" in stream.file else PERIOD_ROWS
    )
    batches, fitted = [rows for _, rows in later.groupby("period")], {}

    def model(count):
        """Trained on `train` and that many batches."""
        if count not in fitted:
            rows = pd.concat([train, *batches[:count]])
            fitted[count] = clone(trees(seed)).fit(features(rows), rows["label"])
        return fitted[count]

    def scored(count, rows):
        return np.searchsorted(model(0).classes_, rows["label"]), model(count).predict_proba(features(rows))

    never = sum(log_loss(*scored(0, rows)) for rows in batches)
    always = sum(log_loss(*scored(max(now - 1, 0), rows)) for now, rows in enumerate(batches))
    measured = Monitor(*scored(0, holdout), classes=range(len(model(0).classes_))).holdout

    def predictions(count, rows):
        return parse_predictions(scored(count, rows)[1], measured.measurement)

    def retrain(training):
        return lambda at: predictions(max(training) + 1, holdout if at is None else batches[at])

    periods = [Period("", scored(0, rows)[0], predictions(0, rows)) for rows in batches]
    result = replay(measured, periods, policy=Policy(), labelling=Labelling(), retrain=retrain)
    return {
        "refitting always": 100 * (always / never - 1),
        "renew=True": 100 * (sum(each.loss["gate"] for each in result.periods) / never - 1),
        "renewals": sum(each.renewal and each.promoted for each in result.periods),
        "batches": len(batches),
    }
