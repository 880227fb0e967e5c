import pytest

from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.hooks import MlflowHook


@pytest.mark.versions
def test_airflow_discovers_the_connection_type_its_form_and_the_links():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()

    assert manager.hooks["mlflow"].hook_class_name == f"{MlflowHook.__module__}.MlflowHook"
    assert manager.hooks["mlflow"].connection_testable
    assert "airflow_labelshift.links.ReportLink" in manager.extra_links_class_names
    if AIRFLOW_VERSION != (3, 1):  # Without the FAB provider, 3.1.0 loads no provider's form.
        assert manager.field_behaviours["mlflow"]["relabeling"]["host"] == "Tracking URI"
