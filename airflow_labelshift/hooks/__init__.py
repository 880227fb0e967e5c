"""Airflow connections turned into plain objects."""

from airflow_labelshift.hooks.mlflow import MlflowHook

__all__ = ["MlflowHook"]
