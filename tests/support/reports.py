"""Real assessments of simulated batches, as the report's documents."""

from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
from msgspec.structs import replace
from scipy.special import softmax

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.advice import Settings, advise
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Period, check_answer
from airflow_labelshift.report.backtest_page import render_backtest
from airflow_labelshift.report.documents import Progress, describe
from airflow_labelshift.stats.predictions import as_predictions

VERDICTS = ("stable", "negligible", "label_shift", "other_shift", "inconclusive")
HOSTILE = ("<script>alert(1)</script>", '"><img src=x onerror=alert(2)>{{ 7*7 }}')


class Gate:
    """A calibrated model of the given source mix, and a monitor on it."""

    def __init__(self, source, *, classes=None, rows=6000, strength=1.5, policy=None):
        self.source, self.strength, self.rng = np.array(source), strength, np.random.default_rng(0)
        self.classes = list(classes or range(len(source)))
        labels, scores = self.draw(source, rows)
        y_true = np.array(self.classes)[labels]
        self.monitor = Monitor(y_true, scores, classes=self.classes, policy=policy or Policy())
        self.day = 0

    def draw(self, mix, rows):
        labels = np.repeat(np.arange(len(mix)), np.round(np.array(mix) * rows).astype(int))
        signal = self.rng.normal(size=(len(labels), len(mix))) + self.strength * np.eye(len(mix))[labels]
        return labels, softmax(self.strength * signal + np.log(self.source), axis=1)

    def check(self, mix, *, rows=5000, broken=False, adopt=False):
        """The documents of the next batch."""
        scores = self.draw(mix, rows)[1]
        if broken:
            scores[: len(scores) // 2] = scores[0]
        self.day += 1
        time = datetime(2025, 12, 31, tzinfo=UTC) + timedelta(days=self.day)
        self.last = self.monitor.check(scores, batch_id=f"day {self.day}", batch_time=time)
        if adopt:
            self.monitor.adopt(self.last)
        return replace(describe(self.last), outcome=Progress())

    def live(self, mix, *, truth=None, rows=3000, labelled=slice(None)):
        """The next batch's documents, and the audit of its labels. `truth` remakes those from the drawn."""
        labels, scores = self.draw(mix, rows)
        order = self.rng.permutation(len(labels))
        labels, scores = (labels if truth is None else truth(labels, self.rng))[order], scores[order]
        self.labels, self.scores = labels, scores
        self.day += 1
        self.last = self.monitor.check(scores, batch_id=f"day {self.day}")
        kept = labelled(scores) if callable(labelled) else labelled
        audit = self.monitor.learn(f"day {self.day}", np.array(self.classes)[labels[kept]], scores[kept])
        return replace(describe(self.last), outcome=Progress()), audit

    def comparison(self):
        """The base against its correction for the last batch."""
        return check_answer(self.monitor, self.last)


@cache
def for_verdict(verdict):
    gate = Gate([0.8, 0.2], classes=["genuine", "fraud"], rows=20_000)
    for _ in range(3):
        gate.check([0.8, 0.2])
    mix = {"stable": [0.8, 0.2], "negligible": [0.775, 0.225]}.get(verdict, [0.4, 0.6])
    rows = {"inconclusive": 10, "negligible": 50_000}.get(verdict, 5000)
    documents = gate.check(mix, rows=rows, broken=verdict == "other_shift")
    if verdict == "label_shift":
        comparison = gate.comparison()
        documents = replace(
            documents, outcome=Progress(comparison=comparison, outcome="promoted", version="2")
        )
    return documents


@cache
def many_classes(count, *, name="product {}"):
    """The eighth class takes a third of the batch."""
    even = np.full(count, 1 / count)
    gate = Gate(even, classes=[name.format(index) for index in range(count)], rows=40 * count, strength=3.0)
    gate.check(even, rows=20 * count)
    return gate.check(2 / 3 * even + np.eye(count)[7] / 3, rows=30 * count)


@cache
def rare_class():
    gate = Gate([0.998, 0.002], classes=["genuine", "fraud"], rows=100_000, strength=3.0)
    gate.check([0.998, 0.002], rows=50_000)
    return gate.check([0.992, 0.008], rows=50_000)


@cache
def eventful_month():
    """A shift that is corrected, a fault and an empty batch."""
    gate = Gate([0.8, 0.2], classes=HOSTILE)
    for day in range(30):
        mix = [0.8, 0.2] if day < 15 else [0.4, 0.6]
        documents = gate.check(mix, rows=0 if day == 25 else 800, broken=day == 22, adopt=day == 15)
    return documents


def more_positives(labels, rng):
    """Three in ten of the negatives turn positive, and no score shows it."""
    return np.where(rng.random(len(labels)) < 0.3, 1, labels)


def shuffled(labels, rng):
    """The scores say nothing any more."""
    return rng.permutation(labels)


@cache
def mended_by_labels(classes=("genuine", "fraud")):
    """The first batch that labels ask a correction for, while the scores stand still. It has its audit."""
    gate = Gate([0.8, 0.2], classes=classes)
    for _ in range(12):
        documents, audit = gate.live([0.8, 0.2], truth=more_positives)
        if gate.last.action == "retrain":
            break
    outcome = Progress(comparison=gate.comparison(), outcome="promoted", version="2")
    return replace(documents, outcome=outcome, audit=audit)


def backtest_page(result):
    """The page of a backtest, with the advice for its own settings."""
    advice = advise(result, Settings(promote=True, min_gain=0.01), lambda _: result)
    return render_backtest(result, 1, advice, ["promote=True,"], "history.csv")


def backtest(story, *, classes=None, source=(0.8, 0.2), name="week {}", **options):
    """Each period of `story` is a mix, and may add how its labels are remade and its number of rows."""
    gate = Gate(list(source), classes=classes)
    holdout = gate.monitor.holdout

    def period(number, mix, truth=None, rows=1500):
        labels, scores = gate.draw(mix, rows)
        labels = labels if truth is None else truth(labels, gate.rng)
        return Period(name.format(number), labels, as_predictions(holdout.measurement, scores=scores))

    periods = [period(number, *each) for number, each in enumerate(story)]
    return replay(holdout, periods, policy=Policy(), **options)
