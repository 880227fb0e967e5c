"""The gate's tasks. Each takes the task before it as `gate`, and each is usable without the group."""

from typing import TYPE_CHECKING, Any

from airflow_labelshift.operators.base import record_failure
from airflow_labelshift.operators.branch import InvestigateOperator, ShiftBranchOperator
from airflow_labelshift.operators.correct import (
    PriorAdjustOperator,
    PromoteModelOperator,
    ReweightedRetrainOperator,
)
from airflow_labelshift.operators.fetch import FetchModelOperator
from airflow_labelshift.operators.labels import LabelAuditOperator, LabelRequestOperator
from airflow_labelshift.operators.measure import (
    ConfusionMatrixOperator,
    ScoreShardOperator,
    ShiftTestOperator,
)

if TYPE_CHECKING:
    from airflow_labelshift.operators.approve import ApproveModelOperator as ApproveModelOperator

__all__ = [
    "ConfusionMatrixOperator",
    "FetchModelOperator",
    "InvestigateOperator",
    "LabelAuditOperator",
    "LabelRequestOperator",
    "PriorAdjustOperator",
    "PromoteModelOperator",
    "ReweightedRetrainOperator",
    "ScoreShardOperator",
    "ShiftBranchOperator",
    "ShiftTestOperator",
    "record_failure",
]


def __getattr__(name: str) -> Any:
    # Its base class exists from Airflow 3.1 only.
    if name == "ApproveModelOperator":
        from airflow_labelshift.operators.approve import ApproveModelOperator

        return ApproveModelOperator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
