from importlib.metadata import version

import pytest
from packaging.version import Version

from airflow_labelshift.compat import AIRFLOW_VERSION
from airflow_labelshift.hooks import MlflowHook


@pytest.mark.versions
def test_airflow_discovers_the_connection_type_its_form_and_the_links():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()

    assert manager.hooks["mlflow"].hook_class_name == f"{MlflowHook.__module__}.MlflowHook"
    assert manager.hooks["mlflow"].connection_testable
    assert "airflow_labelshift.links.ReportLink" in manager.extra_links_class_names
    if AIRFLOW_VERSION not in ((3, 0), (3, 1)):  # Without the FAB provider, these load no provider's form.
        assert manager.field_behaviours["mlflow"]["relabeling"]["host"] == "Tracking URI"


@pytest.mark.versions
def test_airflow_finds_the_pages_wherever_a_frame_can_sign_in():
    from airflow.plugins_manager import get_plugin_info

    (plugin,) = (each for each in get_plugin_info() if each["name"] == "labelshift")

    can_sign_in = Version(version("apache-airflow")) >= Version("3.1.1")
    assert len(plugin.get("external_views", ())) == 2 * can_sign_in
