"""`renew=True` on raw streams, with labels one batch late, beside refitting on every run.

The gate's own rules say when a renewal is due and whether it wins; only MLflow is left out.
"""

import numpy as np
import pandas as pd
from sklearn.base import clone

from airflow_labelshift import Monitor
from airflow_labelshift.correction.comparison import compare_on_labels
from airflow_labelshift.gate.renewal import with_renewal
from airflow_labelshift.stats.holdout import holdout_from_arrays
from airflow_labelshift.stats.labelled import labels_from_arrays
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.tracking.renewals import RenewalFile, as_renewed
from benchmarks.gate.replays import log_loss, serving_weights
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
    gate, renewals = _gate(scored, holdout, batches)
    return {
        "refitting always": 100 * (always / never - 1),
        "renew=True": 100 * (gate / never - 1),
        "renewals": renewals,
        "batches": len(batches),
    }


def _gate(scored, holdout, batches):
    measurement = Measurement(tuple(range(scored(0, holdout)[1].shape[1])))
    first = holdout_from_arrays(*scored(0, holdout), measurement)
    monitor, base, attempts, loss, renewals = Monitor.from_holdout(first), 0, [], 0.0, 0
    for now, rows in enumerate(batches):
        labels, scores = scored(base, rows)
        loss += log_loss(labels, scores, serving_weights(monitor))
        if now:
            monitor.learn(now - 1, *scored(base, batches[now - 1]), batch_time=now - 1)
        assessment = with_renewal(
            monitor.check(scores, batch_id=now, batch_time=now),
            monitor.holdout,
            attempts,
            readable=set(map(str, range(now))),
        )
        if assessment.renewal is None:
            if assessment.action == "retrain":
                monitor.adopt(assessment)
            continue
        attempts.append(assessment.renewal)
        count = int(assessment.renewal.until[0]) + 1
        if _wins(
            monitor,
            assessment,
            [[scored(each, batches[int(key)]) for each in (base, count)] for key in assessment.trial],
        ):
            inherited = {"first_prevalence": tuple(first.source_prevalence), "offset": tuple(first.offset)}
            file = RenewalFile(until=(0, 0), rows=0, parent="", classes=first.classes, **inherited)
            monitor = Monitor.from_holdout(
                as_renewed(holdout_from_arrays(*scored(count, holdout), measurement), file)
            )
            base, renewals = count, renewals + 1
            for unseen in range(count, now):
                monitor.learn(unseen, *scored(base, batches[unseen]), batch_time=unseen)
    return loss, renewals


def _wins(monitor, assessment, pairs):
    holdout = monitor.holdout
    judged = [
        (
            labels_from_arrays(
                labels, reweight_scores(before, serving_weights(monitor)), holdout.measurement
            ),
            labels_from_arrays(*after, holdout.measurement).predictions,
        )
        for (labels, before), after in pairs
    ]
    shares = np.array(list(assessment.trial.values()))
    return compare_on_labels(holdout, judged, shares, policy=monitor.policy, surely=True).wins
