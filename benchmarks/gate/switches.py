"""Each rule of the label-free decision, and how to switch it off."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from airflow_labelshift.gate.forecast import Forecast
from airflow_labelshift.stats.gain import expected_gain


def _never(*_):
    return None


def _always(*_):
    return True


def _counted_gain(serving, candidate, labels, posteriors, *, design_effect, **mix):
    rows = np.arange(len(labels))
    return expected_gain(serving[rows, labels], candidate[rows, labels], labels, **mix)


SWITCHES = {
    # Can the model tell?
    "pools": {"gate.findings._pools": _never},
    "no pool for a newly predicted class": {"gate.findings._MOST_UNHEARD": 1},
    "pools may hide a move": {"gate.rules._MOST_HIDDEN": 1},
    "told once": {"gate.ruling._is_told": _never},
    # Is it label shift?
    "rounded alike": {"stats.holdout.Holdout.rounded": lambda holdout, _: holdout},
    "cells within a class": {"stats.fit._BINARY_CELLS": 2, "stats.fit._CELLS_PER_CLASS": 1},
    "rows in a cell": {"stats.fit._ROWS_PER_CELL": 1e-3},
    "batch counts for two holdouts": {"stats.tables._BATCH_ROWS_PER_HOLDOUT_ROW": np.inf},
    "pooled tables": {"stats.tables._POOLING_STEPS": 0},
    "skew of a cell": {"stats.tables.tail_discount": np.ones_like},
    "smooth part": {"stats.fit.SMOOTH_ORDER": np.inf},
    "sure misfit": {"gate.findings._POOR_FIT": 1},
    "material misfit": {"stats.fit._MATERIAL_DISTANCE": 0},
    "material beside the move": {"stats.fit._MATERIAL_SHARE_OF_MOVE": np.inf},
    "large misfit": {"gate.findings.LARGE_MISFIT": -1},
    "size less noise": {"stats.fit._NOISE_ERRORS": 0},
    "fit's share of alpha": {"gate.findings._FIT_SHARE_OF_ALPHA": np.inf},
    "widening": {"gate.findings._widen": lambda estimate, *_: estimate},
    # Has anything moved?
    "small and large moves": {"gate.evidence._PRIOR_SCALES": np.ones(1)},
    "from the start": {"gate.evidence._FROM_THE_START": 0},
    "ended moves": {"gate.evidence._start_of_present": lambda *_: 1},
    "missed spread": {"gate.evidence._missed_spread": lambda *_: 0},
    "skew of a mean": {"gate.evidence._discount": lambda *_: 1},
    # Is it worth it?
    "floor of a share": {"gate.forecast._OF_UPPER_LIMIT": 0},
    "optimism": {"gate.forecast.Forecast.own_gain": Forecast.gain},
    "steadied gain": {"gate.forecast.steadied_gain": _counted_gain},
    "sure gain": {"stats.gain.ONE_SIDED_95": 0},
    # Is there an objection?
    "small misfit": {"gate.objections._small_misfit": _never},
    "thin class": {"gate.objections._thin_class": _never},
    "much pooled": {"gate.objections._much_pooled": _never},
    "record": {"gate.objections._poor_record": _never},
    "rival": {"gate.objections._rivalled": _never},
    "shortfall": {"gate.objections.shortfall": lambda _: 0.0},
    "fleeting": {"gate.objections._fleeting": _never},
    "two moves are a pattern": {"gate.record._PATTERN": 1},
    "worth the chase": {"gate.record._WORTH_THE_CHASE": 1},
    "seen twice": {"gate.rules._is_confirmed": _always},
    # Should the base return?
    "retreat": {"gate.rules._retreat": _never},
    "return seen twice": {"gate.rules._is_return_confirmed": _always},
    "giving up": {"gate.rules._PATIENCE": 10**6},
    "patience": {"gate.rules._PATIENCE": 0},
}


@contextmanager
def without(*names):
    with ExitStack() as stack:
        for name in names:
            for target, value in SWITCHES[name].items():
                stack.enter_context(patch(f"airflow_labelshift.{target}", value))
        yield
