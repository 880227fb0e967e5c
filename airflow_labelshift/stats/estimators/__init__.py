"""The estimators of a batch's class mix. Each maps a holdout and a batch summary to a `Solution`."""

from collections.abc import Callable

from airflow_labelshift.stats.estimators.bbse import bbse, bbse_soft
from airflow_labelshift.stats.estimators.efficient import efficient
from airflow_labelshift.stats.estimators.mlls import mlls
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.mixture import Solution
from airflow_labelshift.stats.summary import BatchSummary

ESTIMATORS: dict[str, Callable[[Holdout, BatchSummary], Solution]] = {
    "bbse": bbse,
    "bbse-soft": bbse_soft,
    "mlls": mlls,
    "efficient": efficient,
}
