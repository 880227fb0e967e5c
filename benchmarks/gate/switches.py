"""What can be switched off: the decision's rules, and the parts of its two statistical tests."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from airflow_labelshift.decision import rules

# These are constants and helpers of the mathematics, which has no switch of its own.
PARTS = {
    # The test of fit.
    "cells within a class": {"stats.fit._BINARY_CELLS": 2, "stats.fit._CELLS_PER_CLASS": 1},
    "rows in a cell": {"stats.fit._ROWS_PER_CELL": 1e-3},
    "batch counts for two holdouts": {"stats.tables._BATCH_ROWS_PER_HOLDOUT_ROW": np.inf},
    "pooled tables": {"stats.tables._POOLING_STEPS": 0},
    "skew of a cell": {"stats.tables.tail_discount": np.ones_like},
    "smooth part": {"stats.fit.SMOOTH_ORDER": np.inf},
    "material lack of fit": {"stats.fit._MATERIAL_DISTANCE": 0},
    "material beside the move": {"stats.fit._MATERIAL_SHARE_OF_MOVE": np.inf},
    "size less noise": {"stats.fit._NOISE_ERRORS": 0},
    # The test of a move.
    "small and large moves": {"decision.changepoint._PRIOR_SCALES": np.ones(1)},
    "from the start": {"decision.changepoint._FROM_THE_START": 0},
    "ended moves": {"decision.changepoint._start_of_present": lambda *_: 1},
    "missed spread": {"decision.changepoint._missed_spread": lambda *_: 0},
    "skew of a mean": {"decision.changepoint._discount": lambda *_: 1},
}
_FIRST_LABEL_RULE = list(rules.Rule).index(rules.Rule.LEARNT_WEIGHTS)
LABEL_RULES = [rule.value for rule in rules.Rule][_FIRST_LABEL_RULE:]
LABEL_FREE = [*PARTS, *[rule.value for rule in rules.Rule][:_FIRST_LABEL_RULE]]
# The tests of stored formats never change, and know one rule by this name.
_PINNED = {"rival": rules.Rule.COVARIATE_SHIFT}


@contextmanager
def without(*names):
    with ExitStack() as stack:
        stack.enter_context(rules.without(*(_PINNED.get(name, name) for name in names if name not in PARTS)))
        for name in names:
            for target, value in PARTS.get(name, {}).items():
                stack.enter_context(patch(f"airflow_labelshift.{target}", value))
        yield
