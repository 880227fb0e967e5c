"""Days of the fraud problem whose labels come late."""

from datetime import date, timedelta

import numpy as np
from sklearn.metrics import log_loss

from airflow_labelshift import LateLabels
from tests.support.fraud import LABEL, SOURCE, draw
from tests.support.gate_steps import Gate


def unseen_fraud(rows, seed):
    """The features are as ever, but two in five of the genuine rows have become fraud."""
    frame = draw(rows, SOURCE, seed)
    return frame.assign(**{LABEL: frame[LABEL] | (np.random.default_rng(seed + 1).random(rows) < 0.4)})


def new_pattern(rows, seed):
    """Fraud now has a low velocity, which no class weight can mend."""
    frame = draw(rows, SOURCE, seed)
    return frame.assign(velocity=frame["velocity"] - 2.4 * frame[LABEL])


def same_rows_other_cause(rows, seed):
    """The rows are as ever, but those with the lowest velocity are the fraud."""
    frame = draw(rows, SOURCE, seed)
    return frame.assign(**{LABEL: (frame["velocity"] < frame["velocity"].quantile(SOURCE)).astype(int)})


def quiet(rows, seed):
    return draw(rows, SOURCE, seed)


def day_of(number):
    return date(2025, 12, 31) + timedelta(days=number)


class Days:
    """Each day has a batch, and its labels arrive as one more file in a folder."""

    def __init__(self, fraud, **options):
        self.fraud, self.options, self.rows, self.gates = fraud, options, {}, {}
        self.folder = fraud.folder / "labelled"
        self.folder.mkdir()
        self.labels = LateLabels(str(self.folder), batch="day")

    def label(self, day, rows=None, *, name=""):
        rows = self.rows[day] if rows is None else rows
        rows.assign(day=day_of(day)).to_parquet(self.folder / f"{day}{name}.parquet")

    def gate(self, day, world, *, rows=2000, **options):
        self.rows[day] = world(rows, 1000 + 2 * day)
        path = self.fraud.folder / f"day-{day}.parquet"
        self.rows[day].drop(columns=LABEL).to_parquet(path)
        options = {
            "labels": self.labels,
            "batch_id": f"{day_of(day)}T00:00:00+00:00",
            **self.options,
            **options,
        }
        self.gates[day] = Gate(self.fraud, str(path), day=day, **options)
        return self.gates[day]

    def run(self, day, world, **options):
        """Yesterday's labels arrive first."""
        if day - 1 in self.rows:
            self.label(day - 1)
        return self.gate(day, world, **options).run()

    def true_loss(self, world, version=None):
        rows = world(20_000, 5)
        labels = rows.pop(LABEL)
        model = self.fraud.registry.load(self.fraud.name, version or self.fraud.aliases["champion"])
        return log_loss(labels, model.predict_proba(rows))
