import pytest

from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.hooks import MlflowHook


def label_of_the_host(manager):
    """As the web interface gets it."""
    if AIRFLOW_VERSION < (3, 0):
        return manager.field_behaviours["mlflow"]["relabeling"]["host"]
    from airflow.api_fastapi.core_api.services.ui.connections import HookMetaService

    (form,) = (form for form in HookMetaService.hook_meta_data() if form.connection_type == "mlflow")
    return form.standard_fields.host.title


@pytest.mark.versions
def test_airflow_discovers_the_connection_type_its_form_and_the_links():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()

    assert manager.hooks["mlflow"].hook_class_name == f"{MlflowHook.__module__}.MlflowHook"
    assert manager.hooks["mlflow"].connection_testable
    assert label_of_the_host(manager) == "Tracking URI"
    assert "airflow_labelshift.links.ReportLink" in manager.extra_links_class_names
