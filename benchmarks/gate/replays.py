"""Real streams as a model saw them, with no labels: what the gate costs, and when it calls a person."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.player import check_answer
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import parse_predictions
from airflow_labelshift.stats.summary import summarize

# The base's true log-loss, over what the holdout's classes give at the true mix. A healthy batch is also
# under the last figure times the holdout's own.
HEALTHY, BROKEN, NEAR_HOLDOUT = 1.1, 1.5, 1.25


@dataclass(frozen=True)
class Replay:
    name: str
    holdout: tuple
    batches: list

    @cached_property
    def measured(self):
        return Monitor(*self.holdout, classes=range(self.holdout[1].shape[1])).holdout

    @cached_property
    def summaries(self):
        return [summarize(parse_predictions(scores, self.measured.measurement)) for _, scores in self.batches]

    def monitor(self, policy=None):
        return Monitor.from_holdout(self.measured, policy=policy or Policy())


def streams(data, prefix=""):
    for file in sorted((data / "replays").glob(f"{prefix}*.parquet")):
        holdout, *batches = (
            (rows["label"].to_numpy(), rows.filter(regex=r"^p\d+$").to_numpy(float))
            for _, rows in pd.read_parquet(file).groupby("period")
        )
        yield Replay(file.stem, holdout, batches)


def row_losses(labels, scores, weights=1.0):
    return -np.log(np.maximum(reweight_scores(scores, weights)[np.arange(len(labels)), labels], 1e-15))


def log_loss(labels, scores, weights=1.0):
    return row_losses(labels, scores, weights).mean()


def serving_weights(monitor):
    return monitor.serving_prevalence / monitor.holdout.source_prevalence


def play(replay, policy=None, *, checks=True):
    """A row for each batch. With `checks` a correction must win the promotion check, as in a DAG."""
    monitor, known = replay.monitor(policy), row_losses(*replay.holdout)
    by_class = np.bincount(replay.holdout[0], known) / np.bincount(replay.holdout[0])
    rows = []
    for (labels, scores), summary in zip(replay.batches, replay.summaries, strict=True):
        served, never = log_loss(labels, scores, serving_weights(monitor)), log_loss(labels, scores)
        assessment, expected = monitor.check_summary(summary), by_class[labels].mean()
        promoted = assessment.action == "retrain" and (not checks or check_answer(monitor, assessment).wins)
        if promoted:
            monitor.adopt(assessment)
        elif assessment.action == "retrain":
            monitor.hold(assessment, because="lost")
        truth, found = np.bincount(labels, minlength=len(by_class)) / len(labels), assessment.estimate
        rows.append(
            {
                "replay": replay.name,
                "rows": len(labels),
                "served": served,
                "never": never,
                "promoted": promoted,
                "called": assessment.action == "investigate",
                "finding": assessment.record.finding,
                "healthy": never < min(HEALTHY * expected, NEAR_HOLDOUT * known.mean()),
                "broken": never > BROKEN * expected,
                "covered": found
                and np.mean((found.prevalence_low <= truth) & (truth <= found.prevalence_high)),
            }
        )
    return pd.DataFrame(rows)


def figures(batches):
    """Of one replay, in percent."""
    by_row = (batches[["served", "never"]].T * batches["rows"]).sum(axis=1)
    return 100 * pd.Series(
        {
            "log-loss": batches["served"].sum() / batches["never"].sum() - 1,
            "by row": by_row["served"] / by_row["never"] - 1,
            "promoted": batches["promoted"].mean(),
            "healthy, called": batches["called"][batches["healthy"]].mean(),
            "broken, called": batches["called"][batches["broken"]].mean(),
            "covered": batches["covered"].astype(float).mean(),
        }
    )


def table(replays, policy=None, *, checks=True):
    return pd.DataFrame({each.name: figures(play(each, policy, checks=checks)) for each in replays}).T
