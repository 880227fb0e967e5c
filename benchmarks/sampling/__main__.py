"""On each replay, the labels that a uniform sample needs for the same error as ours, and as ppi-python's."""

import subprocess
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from airflow_labelshift.stats.shares import Pool, add_to_pool, draw_from_pool, estimate_shares
from benchmarks.common import data_parser, peer_python, show

REQUIREMENTS = ["ppi-python==0.2.3"]
ALPHA = 0.05
_WORKER = Path(__file__).with_name("ppi_worker.py")


def batches_of(path):
    rows = pd.read_parquet(path)
    columns = [f"p{index}" for index in range(rows.columns.str.fullmatch(r"p\d+").sum())]
    periods = rows[rows.period >= 0].groupby("period")
    return [(batch.label.to_numpy(np.intp), batch[columns].to_numpy(np.float64)) for _, batch in periods]


def chosen(scores, rows, rng):
    pool, kept = add_to_pool(Pool.empty(scores.shape[1]), scores, scores.mean(axis=0), rows=rows, rng=rng)
    drawn, chances = draw_from_pool(pool, rows=rows, rng=rng)
    return kept[drawn], chances


def uniform(scores, rows, rng):
    return rng.choice(len(scores), rows, replace=False), np.full(rows, rows / len(scores))


def doubtful(scores, rows, rng):
    """The usual rule of active inference: by the model's own doubt, with a fifth spread evenly."""
    doubt = np.sqrt(np.maximum(1 - (scores**2).sum(axis=1), 1e-12))
    worth = 0.8 * doubt / doubt.mean() + 0.2
    keys = rng.random(len(worth)) / worth
    order = np.argpartition(keys, rows)
    return order[:rows], np.minimum(worth[order[:rows]] * keys[order[rows]], 1)


DESIGNS = {"chosen": chosen, "uniform": uniform, "doubtful": doubtful}


def ours(labels, scores, drawn, chances):
    """The estimate and its limits, as trials x 3 x classes."""
    batch = {"batch_mean": scores.mean(axis=0), "batch_rows": len(labels)}
    found = (
        estimate_shares(labels[at], scores[at], 1 / p, **batch) for at, p in zip(drawn, chances, strict=True)
    )
    return np.array([(shares.prevalence, *shares.limits(ALPHA)) for shares in found])


def peers(arrays):
    """ppi-python's answers on the same draws, by its variant's name."""
    with tempfile.TemporaryDirectory() as folder:
        draws, answers = Path(folder, "draws.npz"), Path(folder, "answers.npz")
        np.savez(draws, **arrays)
        subprocess.run([peer_python("ppi", REQUIREMENTS), _WORKER, draws, answers, str(ALPHA)], check=True)
        with np.load(answers) as found:
            return dict(found)


def judge(answers, batches, sizes):
    """`answers` is batches x trials x 3 x classes. A plain share's error is known exactly at any size."""
    truth = np.array([np.bincount(labels, minlength=s.shape[1]) / len(labels) for labels, s in batches])
    totals = np.array([len(labels) for labels, _ in batches])
    spread = (truth * (1 - truth)).sum(axis=1) * totals / (totals - 1)
    estimate, low, high = (answers[:, :, part] - truth[:, None] for part in range(3))
    errors = (estimate**2).sum(axis=(0, 2))
    # Solves sum(spread * (1 / (ratio * size) - 1 / total)) = the mean squared error.
    level = errors.mean() + (spread / totals).sum()
    ratio = (spread / sizes).sum() / level
    return {
        "ratio": ratio,
        "standard error": ratio * errors.std(ddof=1) / np.sqrt(len(errors)) / level,
        "coverage": 100 * ((low <= 1e-12) & (high >= -1e-12)).mean(),
        "width": (high - low).mean() / np.abs(estimate).mean(),
    }


def replay(path, *, labels, trials, with_peer):
    batches, rng = batches_of(path), np.random.default_rng(zlib.crc32(path.stem.encode()))
    # Any design does well on a batch that it nearly exhausts.
    sizes = np.array([max(min(labels, len(each) // 4), 1) for each, _ in batches])
    arrays, answers = {}, {name: [] for name in DESIGNS}
    for number, ((truth, scores), size) in enumerate(zip(batches, sizes, strict=True)):
        arrays |= {f"labels{number}": truth, f"scores{number}": scores}
        for name, design in DESIGNS.items():
            drawn, chances = map(
                np.array, zip(*(design(scores, size, rng) for _ in range(trials)), strict=True)
            )
            arrays |= {f"{name}{number}": drawn, f"{name}_chances{number}": chances}
            answers[name].append(ours(truth, scores, drawn, chances))
    judged = {name: judge(np.array(found), batches, sizes) for name, found in answers.items()}
    row = {**judged["chosen"], **{f"{name} rows": judged[name]["ratio"] for name in ("uniform", "doubtful")}}
    if with_peer:
        variants = {name: judge(found, batches, sizes) for name, found in peers(arrays).items()}
        alone = max(
            (name for name in variants if "chosen" not in name), key=lambda name: variants[name]["ratio"]
        )
        row |= {
            "ppi": variants[alone]["ratio"],
            "ppi coverage": variants[alone]["coverage"],
            "ppi on our rows": max(found["ratio"] for name, found in variants.items() if "chosen" in name),
        }
    return row


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--labels", type=int, default=200, help="for each batch, but a quarter of it at most")
    parser.add_argument("--trials", type=int, default=100, help="draws from each batch")
    parser.add_argument("--only", default="", help="the start of the replays' names")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    settings = {"labels": options.labels, "trials": options.trials, "with_peer": not options.no_peer}
    paths = sorted((options.data / "replays").glob(f"{options.only}*.parquet"))
    if not paths:
        parser.error(f"{options.data / 'replays'} has no replay whose name begins with {options.only!r}")
    table = pd.DataFrame({path.stem: replay(path, **settings) for path in paths}).T
    show("Labels that a plain uniform sample needs for the same error, over those used", table)
    show("Over the replays", table.agg(["min", "median", "mean", "max"]))


if __name__ == "__main__":
    main()
