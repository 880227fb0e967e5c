"""Test unlabelled batches for label shift in Airflow, and correct MLflow models when that helps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_labelshift.correction.weighted import fit_weighted
    from airflow_labelshift.errors import LabelShiftError
    from airflow_labelshift.gate.monitor import Monitor
    from airflow_labelshift.policy import Action, Policy, Verdict
    from airflow_labelshift.sources import (
        DeltaTable,
        Files,
        IcebergTable,
        LateLabels,
        LoggedPredictions,
        SparkTable,
        Sql,
    )
    from airflow_labelshift.stats.detect import detect_shift
    from airflow_labelshift.stats.estimate import estimate_shift
    from airflow_labelshift.task_group import LabelShiftTaskGroup

__all__ = [
    "Action",
    "DeltaTable",
    "Files",
    "IcebergTable",
    "LabelShiftError",
    "LabelShiftTaskGroup",
    "LateLabels",
    "LoggedPredictions",
    "Monitor",
    "Policy",
    "SparkTable",
    "Sql",
    "Verdict",
    "detect_shift",
    "estimate_shift",
    "fit_weighted",
]

# Loaded on first use: a DAG file must not pay for NumPy, nor a notebook for Airflow.
_MODULES = {
    "Action": "policy",
    "DeltaTable": "sources",
    "Files": "sources",
    "IcebergTable": "sources",
    "LabelShiftError": "errors",
    "LabelShiftTaskGroup": "task_group",
    "LateLabels": "sources",
    "LoggedPredictions": "sources",
    "Monitor": "gate.monitor",
    "Policy": "policy",
    "SparkTable": "sources",
    "Sql": "sources",
    "Verdict": "policy",
    "detect_shift": "stats.detect",
    "estimate_shift": "stats.estimate",
    "fit_weighted": "correction.weighted",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
