"""Everything that differs between the supported versions of Airflow."""

import inspect
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta, tzinfo
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

import airflow

from airflow_labelshift.errors import ConfigurationError

AIRFLOW_VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])
# Before 3.1.1 the API server reads no cookie, so a page in a frame cannot sign in.
SIGNS_FRAMES_IN = AIRFLOW_VERSION >= (3, 1) and not airflow.__version__.startswith("3.1.0")

if TYPE_CHECKING or AIRFLOW_VERSION >= (3, 0):
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import DAG, Asset, AssetAlias, BaseOperator, BaseOperatorLink, TaskGroup, XComArg
    from airflow.sdk.execution_time.xcom import XCom
else:
    from airflow.datasets import Dataset as Asset
    from airflow.datasets import DatasetAlias as AssetAlias
    from airflow.models import DAG, BaseOperator, BaseOperatorLink, XCom
    from airflow.models.xcom_arg import XComArg
    from airflow.operators.empty import EmptyOperator
    from airflow.utils.task_group import TaskGroup

if TYPE_CHECKING or AIRFLOW_VERSION >= (3, 1):
    from airflow.sdk import BaseHook
    from airflow.sdk._shared.secrets_masker import redact  # Its public name is deprecated in favour of this.
    from airflow.sdk.log import mask_secret
else:
    from airflow.hooks.base import BaseHook

    if AIRFLOW_VERSION >= (3, 0):
        from airflow.sdk.execution_time.secrets_masker import mask_secret, redact
    else:
        from airflow.utils.log.secrets_masker import mask_secret, redact

if TYPE_CHECKING or AIRFLOW_VERSION >= (3, 2):
    from airflow.sdk import BaseBranchOperator
    from airflow.sdk.exceptions import AirflowFailException, AirflowNotFoundException, AirflowSkipException
else:
    from airflow.exceptions import AirflowFailException, AirflowNotFoundException, AirflowSkipException

    if AIRFLOW_VERSION >= (3, 0):
        from airflow.providers.standard.operators.branch import BaseBranchOperator
    else:
        from airflow.operators.branch import BaseBranchOperator

if TYPE_CHECKING:
    from airflow.sdk import Context
else:
    Context = Any

__all__ = [
    "AIRFLOW_VERSION",
    "DAG",
    "SIGNS_FRAMES_IN",
    "AirflowFailException",
    "AirflowNotFoundException",
    "AirflowSkipException",
    "Asset",
    "AssetAlias",
    "BaseBranchOperator",
    "BaseHook",
    "BaseOperator",
    "BaseOperatorLink",
    "Context",
    "EmptyOperator",
    "TaskGroup",
    "XCom",
    "XComArg",
    "attached_store",
    "connection_lookups",
    "human_in_the_loop_operator",
    "mask_secret",
    "numbers_its_users",
    "object_storage",
    "redact",
    "response_time_limit",
    "run_after",
    "schedule_zone",
]


def run_after(context: Context) -> Any:
    """Return when the DAG run was due, which is known even where it has no logical date."""
    dag_run: Any = context["dag_run"]
    return dag_run.run_after if AIRFLOW_VERSION >= (3, 0) else dag_run.logical_date


def schedule_zone(dag: Any) -> tzinfo:
    """Return the time zone of a DAG's calendar: its timetable's, which only the SDK's classes make public."""
    zone = getattr(dag.timetable, "timezone", None) or getattr(dag.timetable, "_timezone", dag.timezone)
    return ZoneInfo(zone) if isinstance(zone, str) else zone


def object_storage() -> Any:
    """Return the module that has `has_fs` and `get_fs`."""
    return import_module("airflow.sdk.io" if AIRFLOW_VERSION >= (3, 1) else "airflow.io")


def attached_store(alias: str) -> Any | None:
    """Return the file system that a DAG file gave to `attach`."""
    stores = import_module("airflow.sdk.io" if AIRFLOW_VERSION >= (3, 0) else "airflow.io.store")
    try:
        return stores.attach(alias=alias).fs
    except ValueError:
        return None


def connection_lookups() -> Iterator[tuple[str, Callable[[str], Any]]]:
    """Yield each place in which this process finds connections, and a way to ask it that hides no error."""
    supervisor = getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)
    if supervisor is not None or AIRFLOW_VERSION >= (3, 1):
        backends = import_module("airflow.sdk.execution_time.supervisor").ensure_secrets_backend_loaded()
    else:
        backends = import_module("airflow.configuration").ensure_secrets_loaded()
    for backend in backends:
        yield type(backend).__name__, backend.get_connection
    if supervisor is not None:
        yield "the API server", partial(_ask_api_server, supervisor)


def _ask_api_server(supervisor: Any, conn_id: str) -> bool:
    from airflow.sdk.execution_time.comms import ErrorResponse, GetConnection

    reply = supervisor.send(GetConnection(conn_id=conn_id))
    if isinstance(reply, ErrorResponse) and reply.error.name != "CONNECTION_NOT_FOUND":
        raise ConnectionError(reply.error.name)
    return not isinstance(reply, ErrorResponse)


def human_in_the_loop_operator() -> Any:
    """Return the class of Airflow's task that waits for a person."""
    if AIRFLOW_VERSION < (3, 1):
        raise ConfigurationError(
            f"promote='approval' needs the human-in-the-loop tasks of Airflow 3.1 or later; this is Airflow "
            f"{airflow.__version__}. Use promote=False, and answer with `labelshift promote`."
        )
    from airflow.providers.standard.operators.hitl import HITLOperator

    return HITLOperator


def numbers_its_users() -> bool:
    """Whether a user's id is a row's number, as under the FAB auth manager, and so never their name."""
    module = "airflow.sdk.configuration" if AIRFLOW_VERSION >= (3, 2) else "airflow.configuration"
    return str(import_module(module).conf.get("core", "auth_manager")).endswith("FabAuthManager")


def response_time_limit(limit: timedelta) -> dict[str, timedelta]:
    """Return the argument that limits the wait for a person, which older providers call by another name."""
    accepted = inspect.signature(human_in_the_loop_operator().__init__).parameters
    return {"response_timeout" if "response_timeout" in accepted else "execution_timeout": limit}
