"""The gate on embedded Airflow and MLflow."""
