"""What each rule on labels earns: the real replays, played with one rule at a time switched off."""

from unittest.mock import patch

import numpy as np
import pandas as pd

from airflow_labelshift.gate import audit
from benchmarks.gate.ablation import remembering
from benchmarks.gate.replays import log_loss, serving_weights


def _all(labels, scores):
    return slice(None)


def _random(labels, scores):
    """A batch's rows are in random order."""
    return slice(200)


def _by_class(labels, scores):
    """A sample in which the last class is twice as likely to have a label as the others."""
    return np.arange(len(labels)) < np.where(labels == scores.shape[1] - 1, 400, 200)


def _flagged(labels, scores):
    return np.argsort(-scores[:, -1], kind="stable")[: max(len(labels) // 10, 1)]


# The delay, the rows that get labels, and whether the labels name batches that the gate never checked.
SETTINGS = {
    "all": (1, _all, False),
    "few, late": (3, _random, False),
    "by class": (1, _by_class, False),
    "flagged": (1, _flagged, True),
}


def play(replay, delay, chosen, *, is_history=False):
    """The change in log-loss in percent, and the actions. With `is_history`, labels name no checked batch."""
    monitor, gate, never, actions = replay.monitor(), 0.0, 0.0, []
    for now, ((labels, scores), summary) in enumerate(zip(replay.batches, replay.summaries, strict=True)):
        gate += log_loss(labels, scores, serving_weights(monitor))
        never += log_loss(labels, scores)
        if now >= delay:
            known, known_scores = replay.batches[now - delay]
            rows = chosen(known, known_scores)
            monitor.learn(f"old {now}" if is_history else now - delay, known[rows], known_scores[rows])
        assessment = monitor.check_summary(summary, batch_id=now)
        actions.append(assessment.action)
        if assessment.action == "retrain":
            monitor.adopt(assessment)
    return 100 * (gate / never - 1), actions


def table(real, names, settings):
    """Yield each rule's name and figures, after those of the whole gate."""
    switched_off = remembering()
    for name in (None, *names):
        figures = {}
        # No decision reads an audit's measured figures, which take most of its time.
        with (
            switched_off(name),
            patch.object(audit, "measure_performance", lambda *_, **__: {"precision": None}),
        ):
            for setting in settings:
                delay, chosen, is_history = SETTINGS[setting]
                changes, actions = zip(
                    *(play(each, delay, chosen, is_history=is_history) for each in real), strict=True
                )
                actions = [action for each in actions for action in each]
                counts = {"moves": actions.count("retrain"), "calls": actions.count("investigate")}
                found = {"mean": np.mean(changes), "worst": max(changes), **counts}
                figures |= {(setting, figure): value for figure, value in found.items()}
        yield name or "(none)", pd.Series(figures)
