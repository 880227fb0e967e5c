"""What the gate's operators share: the MLflow session, the run's status and the kinds of failure."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from os import PathLike, fspath
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from airflow_labelshift.compat import (
    AirflowFailException,
    AirflowSkipException,
    BaseOperator,
    Context,
    XComArg,
    redact,
)
from airflow_labelshift.errors import ConfigurationError, LabelShiftError, SecretsUnavailableError
from airflow_labelshift.imports import importing_mlflow
from airflow_labelshift.links import LINKS_KEY, MlflowRunLink, ModelVersionLink, ReportLink
from airflow_labelshift.policy import Action
from airflow_labelshift.sources import LateLabels, Source, for_rendering

if TYPE_CHECKING:
    from airflow_labelshift.data import Readable
    from airflow_labelshift.data.late import LateSource
    from airflow_labelshift.steps.open_run import OpenRun
    from airflow_labelshift.tracking.batch_run import BatchRun
    from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

SERVER_KEY = "mlflow_server"
# In the task's context: the sources that it has opened, by role.
_OPENED = "labelshift_sources"


class MlflowOperator(BaseOperator):
    """
    A task that links to MLflow, and may have sources among its templated arguments.

    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    operator_extra_links = (MlflowRunLink(), ReportLink(), ModelVersionLink())
    ui_color = "#dcebf7"
    # What the task has added to the gate's value.
    added: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, *, environment: str | PathLike[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A DAG's default_args may hold the variables that DockerOperator takes under this name.
        given = None if isinstance(environment, Mapping) else environment
        self.environment = fspath(given) if isinstance(given, PathLike) else given

    def own_environment(self) -> str | None:
        return None if self.environment is None else required_text("environment", self.environment)

    def render_template_fields(self, context: Context, jinja_env: Any = None) -> None:
        written = [name for name in self.template_fields if _is_written_in_a_mapping(getattr(self, name))]
        # Airflow renders a source in place, and under `dag.test()` the next run would see the result.
        for name in self.template_fields:
            setattr(self, name, for_rendering(getattr(self, name)))
        super().render_template_fields(context, jinja_env)
        # Airflow leaves templates in mapped values alone, so each day of a backfill would read the same path.
        for name in written:
            setattr(self, name, self.render_template(for_rendering(getattr(self, name)), context, jinja_env))

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        from airflow_labelshift.hooks.lineage import operator_lineage

        return operator_lineage({name: getattr(self, name) for name in self.template_fields}, self.added)


class GateOperator(MlflowOperator):
    """
    A task that continues a gate.

    :param gate: The gate's previous task, or its output.
    """

    template_fields: Sequence[str] = ("gate",)
    # An arm of the branch skips itself under any other action, since a mapped branch skips nothing.
    arm_of: Action | None = None

    def __init__(self, *, gate: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gate = output_of(gate)
        # Also covers what `execute` never sees: a template that fails, and a worker that was killed.
        given: Any = self.on_failure_callback or []
        self.on_failure_callback = [*(given if isinstance(given, list) else [given]), record_failure(gate)]

    def execute(self, context: Context) -> Any:
        with self.step(context) as run:
            self.added = self.run_step(run, context)
        return {**self.gate, **self.added}

    def run_step(self, run: OpenRun, context: Context) -> Mapping[str, Any]:
        """Do the task's work, and return what to add to the gate's XCom value."""
        raise NotImplementedError

    def enter(self, context: Context) -> BatchRun:
        """Check the upstream value, skip if this arm was not chosen, and publish the links."""
        from airflow_labelshift.tracking.batch_run import BatchRun

        with without_retries():
            run = BatchRun.from_xcom(self.gate)
            if environment := self.own_environment():
                run = replace(run, environment=environment)
                self.gate = {**self.gate, "environment": environment}
        if self.get_closest_mapped_task_group() is not None:
            name_mapped_task(context, run.watch.name, run.gate_id)
        if self.arm_of is not None and self.chosen_action() != self.arm_of:
            raise AirflowSkipException(f"The gate's action is {self.chosen_action()}.")
        _push(context, self.gate["links"])
        return run

    @contextmanager
    def opened(self, context: Context) -> Iterator[OpenRun]:
        """Enter the gate and yield its run, whose status is left as it is."""
        run = self.enter(context)
        with _keeping_the_error(context), gate_session(self.gate) as session:
            from airflow_labelshift.steps.open_run import OpenRun

            yield OpenRun.of(session, run)

    @contextmanager
    def step(self, context: Context) -> Iterator[OpenRun]:
        """The same, but the run is RUNNING for as long as the block."""
        with self.opened(context) as run:
            from airflow_labelshift.tracking.runs import log_inputs, running

            with running(run.session, run.run_id, task_id=self.task_id):
                yield run
                log_inputs(run.session, run.run_id, _origins(context))

    def chosen_action(self) -> Action:
        if "action" not in self.gate:
            raise AirflowFailException(
                f"The gate of {self.task_id!r} has no action yet. Pass ShiftTestOperator or a later task."
            )
        return Action(self.gate["action"])


def record_failure(gate: Any) -> Callable[[Context], None]:
    """
    Return an ``on_failure_callback`` for your own task, which marks the gate's MLflow run FAILED.

    :param gate: A task of the gate upstream of yours, or its output.
    """
    return partial(_mark_run_failed, output_of(gate))


def output_of(value: Any) -> Any:
    """Return a task's output, or `value` itself if it is no task."""
    return getattr(value, "output", value)


@contextmanager
def without_retries() -> Iterator[None]:
    """Turn an error that a retry cannot mend into a failure without retries or traceback."""
    try:
        yield
    except LabelShiftError as error:
        raise AirflowFailException(str(error)) from None


@contextmanager
def open_session(conn_id: str, earlier: Callable[[], Any] = dict) -> Iterator[Session]:
    """
    Connect to MLflow through the Airflow connection `conn_id`, or else MLflow's environment variables.

    `earlier` returns an earlier value of the gate. If that used a connection, the variables must name the
    same server: an outage of the secrets backend looks like a missing connection.
    """
    from airflow_labelshift.hooks.mlflow import find_endpoint
    from airflow_labelshift.tracking.endpoint import address_of

    with importing_mlflow():
        import_module("airflow_labelshift.steps.open_run")  # Every task needs it, and all that it imports.
        from airflow_labelshift.tracking.session import configured_tracking_uri, connect

    with without_retries():
        endpoint = find_endpoint(conn_id)
        server = None if endpoint.tracking_uri else (earlier() or {}).get(SERVER_KEY)
        if server and server != address_of(configured_tracking_uri() or ""):
            raise SecretsUnavailableError(
                f"The Airflow connection {conn_id!r} is not found, but this gate last ran through it, on "
                f"MLflow at {server}. Check the secrets backend; a retry is safe. To move the gate, create "
                "that connection for the new server."
            )
        with connect(endpoint) as session:
            yield session


def gate_session(gate: Mapping[str, Any]) -> AbstractContextManager[Session]:
    return open_session(gate["mlflow_conn_id"], lambda: gate)


def open_data(source: Source, role: str, context: Context) -> Readable:
    from airflow_labelshift.hooks.sources import open_source

    return _noted(context, role, open_source(source, role=role, context=context))


def open_late(labels: LateLabels | None, context: Context) -> LateSource | None:
    from airflow_labelshift.hooks.sources import open_labels

    if late := open_labels(labels, context):
        _noted(context, "labels", late.outcomes or late.readable)
    return late


def map_index(context: Context) -> int:
    """Return the task's index in a mapped group, or -1 outside one."""
    index = context["ti"].map_index
    return -1 if index is None else int(index)


def is_mapped(context: Context) -> bool:
    """Tell whether the task runs in a mapped group, where Airflow's branching cannot be relied on."""
    return map_index(context) >= 0


def name_mapped_task(context: Any, model_name: str, gate_id: str) -> None:
    """Have Airflow show the model in place of the map index, unless the user has a template for that."""
    if is_mapped(context) and not context.get("map_index_template"):
        context["labelshift_gate"] = model_name if model_name in gate_id else f"{model_name} ({gate_id})"
        context["map_index_template"] = "{{ labelshift_gate[:250] }}"


def push_links(
    session: Session, run: BatchRun, context: Context, *, version: str | None = None
) -> dict[str, str]:
    """Point the task's buttons at the run and at `version`, by default the pinned one. Return the links."""
    from airflow_labelshift.tracking.runs import links_to

    links = links_to(session, run.experiment_id, run.run_id, run.watch, version or run.model_version)
    _push(context, links)
    return links


def _push(context: Context, links: Mapping[str, str]) -> None:
    if links:
        context["ti"].xcom_push(key=LINKS_KEY, value=dict(links))


def required_text(name: str, value: object) -> str:
    """Return a rendered argument as text, or raise if a template or an upstream task left it empty."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ConfigurationError(f"{name} is {value!r} after rendering, but must be text that is not empty.")
    return str(value)


def _noted(context: Any, role: str, source: Readable) -> Readable:
    context.setdefault(_OPENED, {})[role] = source
    return source


def _origins(context: Any) -> dict[str, tuple[str, str | None]]:
    """Return the description and fingerprint of each source that the task opened and that exists."""
    origins = {}
    for role, source in context.get(_OPENED, {}).items():
        with suppress(LabelShiftError, OSError):  # such as labels, before any have arrived
            origins[role] = source.description, source.fingerprint()
    return origins


@contextmanager
def _keeping_the_error(context: Any) -> Iterator[None]:
    """Put the block's exception in the context, since Airflow 3.1.0 gives a failure callback none."""
    try:
        yield
    except Exception as error:
        context["exception"] = error
        raise


def _is_written_in_a_mapping(value: Any) -> bool:
    """Tell a mapped value in the DAG file, which may be a template, from one that a task returned."""
    is_argument = hasattr(value, "iter_references") and not isinstance(value, XComArg)
    return is_argument and next(iter(value.iter_references()), None) is None


def _mark_run_failed(gate: Any, context: Context) -> None:
    from airflow_labelshift.steps.fetch import report_failure

    values = gate if isinstance(gate, Mapping) else gate.resolve(context)
    if not isinstance(values, Mapping) or "run_id" not in values:
        return
    is_call = getattr(context.get("task"), "arm_of", None) == Action.INVESTIGATE
    try:
        with gate_session(values) as session:
            error = None if is_call else str(redact(_error_text(context.get("exception"))))
            report_failure(session, values["run_id"], task_id=context["ti"].task_id, error=error)
    except (AirflowFailException, ConnectionError) as failure:
        log.warning("The MLflow run could not be marked FAILED. %s", failure)


def _error_text(error: object) -> str:
    if error is None:
        return (
            "It gave no error, so it may have been killed or marked as failed. Its log in Airflow says more."
        )
    return str(error) if isinstance(error, AirflowFailException | str) else f"{type(error).__name__}: {error}"
