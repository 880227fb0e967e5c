"""What it costs or saves to follow the backtest's advice, on periods that the backtest never saw."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.advice import Settings, advise
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period
from airflow_labelshift.stats.predictions import parse_predictions
from benchmarks.common import data_parser, show

SEEN_SHARES = (0.5, 2 / 3)


def _follow(file, labelling):
    """For each part of the history that the backtest sees: the change in loss after it, in percent."""
    frame = pd.read_parquet(file)
    labels, scores = frame["label"].to_numpy(), frame.filter(regex=r"^p\d+$").to_numpy(float)
    first, *later = frame.groupby("period").indices.values()
    holdout = Monitor(labels[first], scores[first], classes=range(scores.shape[1])).holdout
    periods = [
        Period(str(at), labels[rows], parse_predictions(scores[rows], holdout.measurement))
        for at, rows in enumerate(later)
    ]

    @cache
    def played(settings):
        own = labelling and replace(labelling, confirms=settings.promote == "confirmed")
        return replay(holdout, periods, policy=Policy(min_gain=settings.min_gain), labelling=own)

    def part(settings, where):
        return replace(played(settings), periods=played(settings).periods[where])

    given = Settings(promote=True, min_gain=Policy.min_gain)
    for share in SEEN_SHARES:
        end = int(np.ceil(share * len(periods)))
        advice = advise(part(given, slice(end)), given, lambda each, end=end: part(each, slice(end)))
        yield {
            "seen": f"{share:.0%}",
            "adopts": advice.adopt,
            "always": 100 * part(given, slice(end, None)).change() if end < len(periods) else 0.0,
            "advised": 100 * part(advice.settings, slice(end, None)).change() if advice.adopt else 0.0,
        }


def main():
    files = sorted((data_parser(__doc__).parse_args().data / "replays").glob("*.parquet"))
    rows = pd.DataFrame(
        {"labels": name, **row}
        for name, labelling in (("one period late", Labelling()), ("none", None))
        for file in files
        for row in _follow(file, labelling)
    )
    table = rows.groupby(["labels", "seen"], sort=False).agg(
        adopted=("adopts", "sum"),
        always=("always", "mean"),
        always_worst=("always", "max"),
        advised=("advised", "mean"),
        advised_worst=("advised", "max"),
        over_2=("advised", lambda changes: int((changes > 2).sum())),
    )
    show("Log-loss against never acting, after the part that was seen, %", table)


if __name__ == "__main__":
    main()
