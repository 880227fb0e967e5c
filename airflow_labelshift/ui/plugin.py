"""Registers the pages. Every Airflow process loads this, so the web application is imported on first use."""

from typing import Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from airflow_labelshift.compat import SIGNS_FRAMES_IN

PREFIX = "/labelshift"


async def _pages(scope: Any, receive: Any, send: Any) -> None:
    from airflow_labelshift.ui.pages import app

    await app(scope, receive, send)


def airflow_root() -> str:
    """Return the path under which Airflow is served, which is empty unless a proxy adds one."""
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


def _views() -> list[dict[str, str]]:
    root = airflow_root() + PREFIX
    return [
        {"name": "Label shift", "destination": "nav", "url_route": "labelshift", "href": f"{root}/"},
        {
            "name": "Label shift",
            "destination": "dag",
            "url_route": "labelshift-gates",
            "href": f"{root}/dags/{{DAG_ID}}/",
        },
    ]


class LabelShiftPlugin(AirflowPlugin):
    name = "labelshift"
    fastapi_apps = [{"app": _pages, "url_prefix": PREFIX, "name": "Label shift"}] if SIGNS_FRAMES_IN else []
    external_views = _views() if SIGNS_FRAMES_IN else []
