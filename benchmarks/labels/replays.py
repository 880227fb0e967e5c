"""Real streams as a model saw them, with labels that come late.

With a delay of 1, a batch's labels are known when the next is assessed. A correction serves from the batch
after the one that asked for it.
"""

import numpy as np
import pandas as pd

from airflow_labelshift import Policy
from airflow_labelshift.decision.guards import GUARDS
from airflow_labelshift.decision.rules import Rule, without
from airflow_labelshift.stats.calibration import fit_offset
from benchmarks.gate.replays import log_loss, serving_weights

# Errors are compared on streams of this many batches or more.
LEAST_BATCHES = 6


def with_labels(replay, delay, most):
    """A batch's rows are in random order, so the first `most` are a random sample."""
    monitor, k = replay.monitor(), replay.holdout[1].shape[1]
    known = [(labels[:most], scores[:most]) for labels, scores in replay.batches]
    peers, losses, estimates, actions = {"last share": 1.0, "recalibrating": 1.0}, [], [], []
    for now, (labels, scores) in enumerate(replay.batches):
        weights = {"never": 1.0, "gate": serving_weights(monitor), **peers}
        losses.append({name: log_loss(labels, scores, each) for name, each in weights.items()})
        if now >= delay:
            monitor.learn(now - delay, *known[now - delay])
        assessment = monitor.check_summary(replay.summaries[now], batch_id=now)
        actions.append(assessment.action)
        if assessment.action == "retrain":
            monitor.adopt(assessment)
        if now >= delay:
            counts, source = (
                np.bincount(known[now - delay][0], minlength=k),
                monitor.holdout.source_prevalence,
            )
            peers = {
                "last share": (counts + source) / source,
                "recalibrating": _recalibration(known[: now - delay + 1]),
            }
            estimates.append(
                _errors(assessment, np.bincount(labels, minlength=k) / len(labels), counts / counts.sum())
            )
    losses, estimates = pd.DataFrame(losses), pd.DataFrame(estimates).mean()
    by_row = losses.T @ [len(labels) for labels, _ in replay.batches]
    return {
        "batches": len(losses),
        **{
            f"{name}, %": 100 * (losses[name].sum() / losses["never"].sum() - 1)
            for name in losses.columns[1:]
        },
        "gate by row, %": 100 * (by_row["gate"] / by_row["never"] - 1),
        "moves": actions.count("retrain"),
        "calls": actions.count("investigate"),
        "last share's error over ours": estimates["last"] / estimates["error"],
        "covered": estimates["covered"],
        "width over error": estimates["width"] / estimates["error"],
    }


def overall(table):
    changes, long = table.filter(like="%"), table[table["batches"] >= LEAST_BATCHES]
    return pd.concat(
        [
            changes.mean().add_prefix("mean: "),
            changes.max().add_prefix("worst: "),
            (table[["moves", "calls"]].sum() / table["batches"].sum()).add_suffix(", of all batches"),
            pd.Series(
                {
                    "moves, mean share": (table["moves"] / table["batches"]).mean(),
                    "last share's error over ours": np.exp(
                        np.log(long["last share's error over ours"]).mean()
                    ),
                    "covered": long["covered"].mean(),
                    "width over error": long["width over error"].mean(),
                }
            ),
        ]
    )


def confirmed(replay, *, safeguards, waits=True, labels=200):
    """The change in log-loss, in percent, when labels only judge label-free corrections and teach none."""
    monitor = replay.monitor(None if safeguards else Policy(min_separation=0))
    gate = never = 0.0
    label_free = [rule for rule, *_ in GUARDS if rule not in (Rule.LEFT_TO_LABELS, Rule.OVERRULED)]
    with without(Rule.LEARNT_WEIGHTS, *(() if safeguards else label_free)):
        for now, (truth, scores) in enumerate(replay.batches):
            gate, never = (
                gate + log_loss(truth, scores, serving_weights(monitor)),
                never + log_loss(truth, scores),
            )
            assessment = monitor.check_summary(replay.summaries[now], batch_id=now)
            if (
                assessment.action == "retrain"
                and waits
                and assessment.basis == "scores"
                and not assessment.returns_to_base
            ):
                monitor.hold(assessment, because="unconfirmed")
            elif assessment.action == "retrain":
                monitor.adopt(assessment)
            if waits:
                monitor.learn(now, truth[:labels], scores[:labels])
    return 100 * (gate / never - 1)


def _recalibration(batches):
    """The offset that fits the labels, each batch counting a fifth of the next. It beat slower rates."""
    recent = batches[-5:]
    weights = np.concatenate(
        [np.full(len(labels), 0.2**age) for age, (labels, _) in enumerate(recent[::-1])][::-1]
    )
    labels, scores = (np.concatenate(parts) for parts in zip(*recent, strict=True))
    return fit_offset(scores, labels, weights / weights.sum(), rows=weights.sum())


def _errors(assessment, truth, last):
    if (best := assessment.best_estimate) is None:
        return {}
    return {
        "error": np.abs(best.prevalence - truth).mean(),
        "last": np.abs(last - truth).mean(),
        "covered": ((best.prevalence_low - 1e-9 <= truth) & (truth <= best.prevalence_high + 1e-9)).mean(),
        "width": (best.prevalence_high - best.prevalence_low).mean(),
    }
