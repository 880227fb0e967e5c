"""Two pulls towards likely answers. Each acts only within the noise, so it fades as the data grows."""

import numpy as np
from scipy.special import softmax

from airflow_labelshift.stats.arrays import Floats

# The prior of `pool_weights`: how closely the classes that move together do so, and the share that do not.
_SPREADS = np.array([0.03, 0.1, 0.3, 1.0])
_APART = 0.15


def pool_weights(mix: Floats, variances: Floats, source: Floats) -> Floats:
    """Pull together the weights of classes that seem to have moved as one.

    When one class surges or vanishes, the others keep their odds, and their common weight is known far better
    than any one of them. This is the posterior mean under a prior that gives half of its mass to such
    patterns, and half to unrelated weights, under which nothing is pulled.
    """
    if len(mix) < 3:
        return mix
    common = np.append(np.quantile(mix / source, np.linspace(0.05, 0.95, 19)), 0)
    centres = common[:, None, None] * source
    totals = (_SPREADS[:, None] * centres) ** 2 + variances
    together = (1 - _APART) * np.exp(-((mix - centres) ** 2) / totals / 2) / np.sqrt(2 * np.pi * totals)
    # On its own a share is mostly of the order of its source share, but may be anything.
    scale = source + np.sqrt(variances)
    alone = 0.7 * np.exp(-mix / scale) / scale + 0.3
    likelihoods = together + _APART * alone
    evidence = np.log(likelihoods / alone).sum(axis=2)
    patterns = softmax(np.append(evidence - np.log(evidence.size), 0))[:-1].reshape(evidence.shape)
    pulls = patterns[:, :, None] * together / likelihoods * variances / totals
    # The classes that move together keep their joint share. Any of it lost would land on the one that surged.
    joint_weights = (pulls @ mix) / np.maximum(pulls @ source, 1e-300) * (common > 0)[:, None]
    pooled = mix + (pulls * (joint_weights[:, :, None] * source - mix)).sum(axis=(0, 1))
    return _restore_sum(pooled, variances * (1.02 - pulls.sum(axis=(0, 1))))


def steady_rare_classes(mix: Floats, variances: Floats, source: Floats) -> Floats:
    """Pull a rare class towards its source share, unless it has clearly moved.

    Rare is under a tenth of an equal share, with the full pull from 6% of one: 5% and 3% for two classes.
    """
    rarity = np.clip((0.1 - source * len(source)) / 0.04, 0, 1)
    if not rarity.any():
        return mix
    pulls = 0.7 * rarity * np.exp(-((mix - source) ** 2) / variances / 4)
    return _restore_sum(mix + pulls * (source - mix), variances * (1 - rarity + 1e-9))


def _restore_sum(mix: Floats, freedom: Floats) -> Floats:
    """The nearest point on the simplex, moving each share in proportion to its freedom."""
    active = np.ones(len(mix), dtype=bool)
    while True:
        moved = np.where(active, mix + freedom * (1 - mix[active].sum()) / freedom[active].sum(), 0)
        if moved.min() >= 0:
            return np.asarray(moved / moved.sum())
        active &= moved > 0
