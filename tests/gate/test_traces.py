"""The gate's answers on seeded streams, as recorded. A change to one must mend a named fault or drop a rule.

To record them again: `python -m tests.gate.test_traces`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from benchmarks.traces import SETTINGS, first_difference, trace
from tests.support.fraud import LABEL
from tests.support.regions import RATES, regions

RECORDED = Path(__file__).with_name("traces.json")
EVERYWHERE = {name: 6 * rate / (1 + 5 * rate) for name, rate in RATES.items()}


def stream():
    """A shift everywhere, one in a region, a fault, and a rise that only labels show."""

    def broken(rows):
        return rows.assign(score=expit(logit(rows["score"]) / 3 + 1))

    def unseen(rows, seed):
        return rows.assign(**{LABEL: rows[LABEL] | (np.random.default_rng(seed).random(len(rows)) < 0.3)})

    rates = [{}, {}, EVERYWHERE, EVERYWHERE, {}, {"north": 0.55}, {"north": 0.55}, {}]
    periods = [regions(seed, 1000, **each) for seed, each in enumerate(rates)]
    periods += [
        broken(regions(20, 1000)),
        *(unseen(regions(seed, 1000), seed + 50) for seed in range(21, 25)),
    ]
    frame = pd.concat(rows.assign(period=at - 1) for at, rows in enumerate(periods))
    names = {LABEL: "label", "region": "segment_region", "score": "p1"}
    return frame.assign(p0=1 - frame["score"]).rename(columns=names)[
        ["period", "label", "segment_region", "p0", "p1"]
    ]


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_batch_gets_its_recorded_answer(setting):
    found = trace(stream(), SETTINGS[setting])

    at = first_difference(json.loads(RECORDED.read_text())[setting], found)

    assert at is None, f"Batch {at} now has the reason: {found[at]['reason']}"


if __name__ == "__main__":

    def line(row):
        figures = {name: np.round(row[name], 6).tolist() for name in ("weights", "estimate")}
        return json.dumps({"verdict": row["verdict"], "action": row["action"], **figures})

    parts = (
        f'"{name}": [\n' + ",\n".join(map(line, trace(stream(), each))) + "\n]"
        for name, each in SETTINGS.items()
    )
    RECORDED.write_text("{\n" + ",\n".join(parts) + "\n}\n")
