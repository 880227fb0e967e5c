"""Streams whose labels each have a delay, and one loop that plays them to a `Monitor`."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from airflow_labelshift import Monitor
from airflow_labelshift.stats.losses import reweight_scores

CHARGEBACK_ROWS, CHARGEBACK_RATE, CHARGEBACK_LIMIT = 3000, 0.3, 8


@dataclass(frozen=True)
class Batch:
    """`delays` count the batches after its own until each label is known. 0 is before the next one."""

    labels: np.ndarray
    scores: np.ndarray
    delays: np.ndarray
    chances: np.ndarray | None = None


def real(file):
    """The holdout and the batches of a stream with its true delays."""
    return [
        _batch(rows, rows["label_delay"].to_numpy()) for _, rows in pd.read_parquet(file).groupby("period")
    ]


def chargebacks(file, seed):
    """A binary replay in which a positive has a geometric delay, and a negative is known only by silence."""
    rng, found = np.random.default_rng(seed), []
    for period, rows in pd.read_parquet(file).groupby("period"):
        if period >= 0 and len(rows) > CHARGEBACK_ROWS:
            rows = rows.sample(CHARGEBACK_ROWS, random_state=rng)
        delays = np.minimum(rng.geometric(CHARGEBACK_RATE, len(rows)) - 1, CHARGEBACK_LIMIT)
        found.append(_batch(rows, np.where(rows["label"], delays, CHARGEBACK_LIMIT)))
    return found


def lull(file, seed):
    """The same replay with two in five positives known at once, and the rest after 10 to 19 batches."""
    rng = np.random.default_rng([seed, 1])
    return [
        replace(each, delays=rng.integers(10, 20, len(each.labels)) * (rng.random(len(each.labels)) >= 0.4))
        for each in chargebacks(file, seed)
    ]


def with_pattern(file, pattern, seed, *, batches):
    """A replay's first `batches`, with the delays that `pattern` gives them."""
    rng, found = np.random.default_rng(seed), []
    for period, rows in list(pd.read_parquet(file).groupby("period"))[: batches + 1]:
        rows = rows if period < 0 else rows[:CHARGEBACK_ROWS]
        found.append(_batch(rows, pattern(rng, rows["label"].to_numpy(), len(found) - 1)))
    return found


def _batch(rows, delays):
    return Batch(rows["label"].to_numpy(), rows.filter(regex=r"^p\d+$").to_numpy(float), delays)


def fraud(days, seed, *, rows=20_000, share=0.01, blocked_from=0.13, holdback=0.02):
    """A stream in which nothing changes. Chargebacks take 22 days at the median, and 90 at most."""
    rng = np.random.default_rng(seed)
    for day in range(-1, days):
        size = rows if day >= 0 else 3 * rows
        labels = (rng.random(size) < share).astype(int)
        score = 1 / (1 + (1 - share) / share * np.exp(2.5**2 / 2 - 2.5 * rng.normal(2.5 * labels)))
        delays = np.where(labels, np.minimum(22 * np.exp(0.7 * rng.normal(size=size)), 90).astype(int), 90)
        chances = np.where(score < blocked_from, 1, np.where(rng.random(size) < holdback, holdback, 0))
        yield Batch(labels, np.column_stack([1 - score, score]), delays, chances)


def told(batch, age, how):
    """The labels that the gate is given at that age, or None if they are no news."""
    if how == "at once":
        return batch.labels if age == 0 else None
    if how == "22 late":
        return batch.labels if age == 21 else None
    if how == "waiting":
        return batch.labels if age == batch.delays.max() else None
    is_new = (batch.delays == age) & ((batch.labels != 0) | (how == "marked"))
    if age and not is_new.any():
        return None
    return np.where(batch.delays <= age, batch.labels, np.nan if how == "marked" else 0)


def play(stream, how, **options):
    """One row for each batch, with every correction adopted, and the outcome of each batch's last audit."""
    holdout, *batches = stream
    monitor, rows, audits = Monitor(holdout.labels, holdout.scores, **options), [], {}
    for now, batch in enumerate(batches):
        for at, past in enumerate(batches[:now]):
            if (labels := told(past, now - 1 - at, how)) is not None:
                audit = monitor.learn(at, labels, past.scores, sampling_probability=past.chances)
                audits.setdefault(at, []).append(audit.outcome)
        weights = monitor.serving_prevalence / monitor.holdout.source_prevalence
        answer = monitor.check(batch.scores, batch_id=now)
        if answer.action == "retrain":
            monitor.adopt(answer)
        best, truth = answer.best_estimate, (batch.labels == 1).mean()
        rows.append(
            {
                "loss": _loss(reweight_scores(batch.scores, weights), batch.labels),
                "rows": len(batch.labels),
                "never": _loss(batch.scores, batch.labels),
                "error": abs(best.prevalence[1] - truth) if best else np.nan,
                "holds": float(best.prevalence_low[1] <= truth <= best.prevalence_high[1])
                if best
                else np.nan,
                "width": best.prevalence_high[1] - best.prevalence_low[1] if best else np.nan,
                "action": str(answer.action),
                "odds": weights[1] / weights[0],
            }
        )
    return pd.DataFrame(rows), [outcome for each in audits.values() for outcome in each]


def _loss(scores, labels):
    return -np.log(np.maximum(scores[np.arange(len(labels)), labels], 1e-15)).mean()


def figures(rows):
    return {
        "loss, %": 100 * (rows["loss"].sum() / rows["never"].sum() - 1),
        "by row, %": 100 * (rows["loss"] @ rows["rows"] / (rows["never"] @ rows["rows"]) - 1),
        "share error, points": 100 * rows["error"].mean(),
        "intervals hold, %": 100 * rows["holds"].mean(),
        "width, points": 100 * rows["width"].mean(),
        "promotions": int((rows["action"] == "retrain").sum()),
        "calls": int((rows["action"] == "investigate").sum()),
    }
