"""A simulated model under a `Monitor`, and batches for it."""

import numpy as np
from scipy.special import softmax

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.stats.losses import reweight_scores
from tests.support.scores import draw_scores

SOURCE, SHIFTED, MILD = (0.8, 0.2), (0.35, 0.65), (0.68, 0.32)


class Watched:
    """The model is calibrated for `source`."""

    def __init__(self, source=SOURCE, *, rows=4000, margin=1.2, seed=0, policy=None, **options):
        self.rng, self.source, self.margin = np.random.default_rng(seed), source, margin
        self.labels, self.scores = self.draw(source, rows)
        self.monitor = Monitor(self.labels, self.scores, policy=policy or Policy(), **options)

    def draw(self, mix, rows=3000):
        prior = np.log(self.source)
        return draw_scores(self.rng, mix, rows, margin=self.margin, distort=lambda logits: logits + prior)

    def check(self, mix, rows=3000, **names):
        return self.monitor.check(self.draw(mix, rows)[1], **names)

    def check_broken(self, mix=None, rows=3000):
        """A feature is lost: the model is less sure, and leans towards the last class."""
        logits = np.log(self.draw(mix or self.source, rows)[1]) / 3
        logits[:, -1] += 1
        return self.monitor.check(softmax(logits, axis=1))

    def follow(self, mixes):
        """Check each mix, adopting every correction. Return the positions of the corrections."""
        corrected = []
        for position, mix in enumerate(mixes):
            assessment = self.check_broken() if mix == "broken" else self.check(mix)
            if assessment.action == "retrain":
                self.monitor.adopt(assessment)
                corrected.append(position)
        return corrected


def biased(watched, odds=1.0, mix=None, rows=3000):
    """The scores are as ever, but the true odds are `odds` times what they say."""
    labels, scores = watched.draw(mix or watched.source, rows)
    if odds != 1:
        labels = (watched.rng.random(rows) < reweight_scores(scores, np.array([1, odds]))[:, 1]).astype(int)
    return labels, scores


def answer(assessment):
    return assessment.verdict, assessment.action
