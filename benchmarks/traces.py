"""Record what the gate answers on every batch of the real replays, or compare two such records.

python -m benchmarks.traces before.json
python -m benchmarks.traces after.json --against before.json
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor, Policy
from benchmarks.common import data_parser, show

THRESHOLD, MISS_COST = 0.3, 5


@dataclass(frozen=True)
class Setting:
    """With `labels`, each batch's labels are known when the next is checked."""

    labels: bool
    metric: str = "log_loss"
    threshold: float | None = None
    rebalanced: bool = False
    segments: bool = False

    def applies_to(self, frame):
        is_binary = "p2" not in frame
        return (is_binary or not self.threshold) and (not self.segments or bool(_segment_column(frame)))


SETTINGS = {
    f"{name}, {'labels' if labels else 'no labels'}": Setting(labels, **options)
    for name, options in {
        "plain": {},
        "costs": {"metric": "cost"},
        "threshold": {"metric": "error_rate", "threshold": THRESHOLD},
        "rebalanced": {"rebalanced": True},
        "rebalanced costs": {"metric": "cost", "rebalanced": True},
        "segments": {"segments": True},
    }.items()
    for labels in (False, True)
}


def _segment_column(frame):
    return next(iter(frame.filter(like="segment_")), None)


def trace(frame, setting):
    """One row for each batch of a replay, with every correction adopted. Period -1 is the holdout."""
    scores = frame.filter(regex=r"^p\d+$").to_numpy(float)
    labels, k, column = frame["label"].to_numpy(), scores.shape[1], _segment_column(frame)
    holdout, *batches = frame.groupby("period").indices.values()
    shares = np.bincount(labels[holdout]) / len(holdout)
    offset = shares if setting.rebalanced else 1
    scores = _reweighted(scores, 1 / shares) if setting.rebalanced else scores
    costs = 1 - np.eye(k)
    if setting.metric == "cost":
        costs[shares.argmin()] *= MISS_COST

    def segment(rows):
        return frame[column].to_numpy()[rows] if setting.segments else None

    def loss(rows, weights):
        served = _reweighted(scores[rows], weights)
        if setting.metric == "log_loss":  # The rebalancing is the user's choice, and is not counted.
            right = _reweighted(served, offset)[np.arange(len(rows)), labels[rows]]
            return -np.log(np.maximum(right, 1e-15)).mean()
        decided = served[:, 1] >= setting.threshold if setting.threshold else served.argmax(axis=1)
        return costs[labels[rows], decided.astype(int)].mean()

    monitor = Monitor(
        labels[holdout],
        scores[holdout],
        classes=range(k),
        policy=Policy(metric=setting.metric, costs=costs if setting.metric == "cost" else None),
        threshold=setting.threshold,
        segment=segment(holdout),
    )
    common, own, found = np.ones(k), {}, []
    for now, rows in enumerate(batches):
        weights = np.array([own.get(str(name), common) for name in segment(rows)]) if own else common
        losses = {"loss": loss(rows, weights), "never": loss(rows, 1)}
        if setting.labels and now:
            last = batches[now - 1]
            monitor.learn(now - 1, labels[last], scores[last], segment=segment(last))
        answer = monitor.check(scores[rows], batch_id=now, segment=segment(rows))
        if answer.action == "retrain":
            monitor.adopt(answer)
            common = monitor.serving_prevalence / shares
            own = {str(name): np.array(each) for name, each in answer.segment_weights.items()}
        best = answer.best_estimate
        found.append(
            {
                "verdict": str(answer.verdict),
                "action": str(answer.action),
                "weights": np.concatenate([common, *(own[key] for key in sorted(own))]).tolist(),
                "estimate": best.prevalence.tolist() if best else [],
                "reason": answer.reason,
                **losses,
            }
        )
    return found


def _reweighted(scores, weights):
    return scores * weights / (scores * weights).sum(axis=1, keepdims=True)


def first_difference(before, after):
    """The position of the first batch on which two traces differ, or None."""

    def is_same(old, new):
        return all(old[name] == new[name] for name in ("verdict", "action")) and all(
            len(old[name]) == len(new[name]) and np.allclose(old[name], new[name], rtol=1e-3, atol=1e-5)
            for name in ("weights", "estimate")
        )

    return next((at for at, pair in enumerate(zip(before, after, strict=True)) if not is_same(*pair)), None)


def _figures(traces):
    changes = [
        100 * (sum(row["loss"] for row in rows) / sum(row["never"] for row in rows) - 1)
        for rows in traces.values()
    ]
    actions = [row["action"] for rows in traces.values() for row in rows]
    counts = {"promotions": actions.count("retrain"), "calls": actions.count("investigate")}
    return {"mean loss, %": np.mean(changes), "worst, %": max(changes), **counts}


def _show_differences(name, before, after):
    for replay, rows in after.items():
        if (at := first_difference(before[replay], rows)) is not None:
            print(f"{name}: {replay}, batch {at}")
            for row in (before[replay][at], rows[at]):
                print(f"  {row['verdict']}, {row['action']}, {np.round(row['weights'], 3)}: {row['reason']}")


def main():
    parser = data_parser(__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier record to compare with")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--replays", default="*", help="a pattern for the replays' names")
    options = parser.parse_args()
    files = sorted((options.data / "replays").glob(f"{options.replays}.parquet"))
    frames = {file.stem: pd.read_parquet(file) for file in files}
    earlier = json.loads(options.against.read_text()) if options.against else {}
    record, table = {}, {}
    for name in options.only:
        setting = SETTINGS[name]
        record[name] = {key: trace(each, setting) for key, each in frames.items() if setting.applies_to(each)}
        options.output.write_text(json.dumps(record))
        if record[name] and name in earlier:
            _show_differences(name, earlier[name], record[name])
            table[f"{name}: before"] = _figures({key: earlier[name][key] for key in record[name]})
        if record[name]:
            table[name] = _figures(record[name])
    show("Loss against never acting", pd.DataFrame(table).T)


if __name__ == "__main__":
    main()
