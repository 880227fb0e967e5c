"""Run inside a peer's environment: which batches of each schedule make it raise an alarm at its defaults.

Usage: peer_worker.py PEER DRAWS.npz ALARMS.json
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd


def frame(scores):
    return pd.DataFrame(scores, columns=[f"p{index}" for index in range(scores.shape[1])])


def evidently(holdout, batches):
    """Its data set drift: at least half of the columns drifted."""
    from evidently import DataDefinition, Dataset, Report
    from evidently.metrics import DriftedColumnsCount

    definition = DataDefinition(numerical_columns=list(frame(holdout)))
    reference = Dataset.from_pandas(frame(holdout), data_definition=definition)
    for batch in batches:
        current = Dataset.from_pandas(frame(batch), data_definition=definition)
        metric = DriftedColumnsCount()
        result = Report([metric]).run(current, reference).dict()
        yield result["metrics"][0]["value"]["share"] >= metric.drift_share


def nannyml(holdout, batches):
    """Its univariate drift, one chunk a batch: an alert on any column."""
    from nannyml import UnivariateDriftCalculator

    calculator = UnivariateDriftCalculator(column_names=list(frame(holdout)), chunk_size=batches.shape[1])
    result = calculator.fit(frame(holdout)).calculate(frame(np.concatenate(batches)))
    table = result.filter(period="analysis").to_df()
    return table[[column for column in table if column[-1] == "alert"]].any(axis=1)


def alibi_detect(holdout, batches):
    """Its Kolmogorov-Smirnov detector, with Bonferroni's correction over the columns."""
    from alibi_detect.cd import KSDrift

    detector = KSDrift(holdout)
    return (detector.predict(batch)["data"]["is_drift"] for batch in batches)


def main(peer, draws, alarms):
    warnings.simplefilter("ignore")
    detect = {"evidently": evidently, "nannyml": nannyml, "alibi-detect": alibi_detect}[peer]
    with np.load(draws) as arrays:
        schedules = [(arrays[f"holdout{i}"], arrays[f"batches{i}"]) for i in range(len(arrays) // 2)]
    Path(alarms).write_text(json.dumps([list(map(bool, detect(*schedule))) for schedule in schedules]))


if __name__ == "__main__":
    main(*sys.argv[1:])
