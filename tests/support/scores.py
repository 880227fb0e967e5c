"""Simulated classifier scores whose true posteriors are known."""

import numpy as np
from scipy.special import softmax


def draw_scores(rng, mix, rows, *, margin=2.0, distort=None):
    """Labels from `mix`, and the posteriors (at equal shares) of Gaussian classes `margin` apart."""
    labels = rng.choice(len(mix), rows, p=mix)
    return labels, scores_for(rng, labels, len(mix), margin=margin, distort=distort)


def scores_for(rng, labels, k, *, margin=2.0, distort=None):
    logits = margin * (rng.standard_normal((len(labels), k)) + margin * np.eye(k)[labels])
    return softmax(logits if distort is None else distort(logits), axis=1)


def shifted_pair(seed, source, target, *, holdout_rows=1_000, batch_rows=1_000, **model):
    """The three positional arguments of `estimate_shift`."""
    rng = np.random.default_rng(seed)
    labels, holdout = draw_scores(rng, source, holdout_rows, **model)
    return labels, holdout, draw_scores(rng, target, batch_rows, **model)[1]
