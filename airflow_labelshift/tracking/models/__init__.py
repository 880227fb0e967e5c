"""MLflow model folders on local disk: loading, measuring and saving them."""

from airflow_labelshift.tracking.models.loading import LoadedModel, load_model
from airflow_labelshift.tracking.models.outputs import ModelOutput

__all__ = ["LoadedModel", "ModelOutput", "load_model"]
