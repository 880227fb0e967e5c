"""The gate's first task."""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from functools import partial
from typing import Any, Literal

from airflow_labelshift.compat import Context, run_after
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.imports import importing_mlflow
from airflow_labelshift.operators.base import (
    SERVER_KEY,
    MlflowOperator,
    map_index,
    name_mapped_task,
    open_session,
    push_links,
    required_text,
    without_retries,
)


class FetchModelOperator(MlflowOperator):
    """
    Pin the version of a registered model for the rest of the gate, and open the batch's MLflow run.

    :param model_uri: ``models:/name@alias``, ``models:/name/3`` or ``models:/name/Production``. Leave it out
        for a gate on logged scores alone, whose correction is a number to export.
    :param experiment: The MLflow experiment, which holds the gate's history.
    :param mlflow_conn_id: The MLflow connection, for this task and all after it.
    :param gate_id: Whose history this is. By default the DAG, the group and the model's name.
    :param batch_id: Which batch this is. By default the logical date, or else the run id.
    :param batch_time: The batch's place in time. By default the logical date, or else ``run_after``.
    :param dry_run: Assess and compare under a memory of its own, but register nothing and tell nobody.
    :param environment: Where the model runs, in this task and all after it: the path of a Python interpreter,
        or ``"model"`` to build one from the model's requirements. By default in the worker's process.
    :param correction: ``"retrain"`` or ``"adjust"``, if our operator for that follows. A model that it cannot
        correct is then refused before any verdict calls for it.
    :param allow_version_mismatch: As on that ``ReweightedRetrainOperator``.
    """

    template_fields: Sequence[str] = (
        "model_uri",
        "experiment",
        "mlflow_conn_id",
        "gate_id",
        "batch_id",
        "batch_time",
        "is_dry_run",
        "environment",
    )

    def __init__(
        self,
        *,
        experiment: str,
        model_uri: str | None = None,
        mlflow_conn_id: str = "mlflow_default",
        gate_id: str | None = None,
        batch_id: str | None = None,
        batch_time: datetime | str | None = None,
        dry_run: bool | str = False,
        correction: Literal["retrain", "adjust"] | None = None,
        allow_version_mismatch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if correction not in ("retrain", "adjust", None):
            raise ConfigurationError(
                f"correction is {correction!r}, but must be 'retrain', 'adjust' or None."
            )
        self.correction = correction
        self.allow_version_mismatch = allow_version_mismatch
        self.model_uri = model_uri
        self.experiment = experiment
        self.mlflow_conn_id = mlflow_conn_id
        self.gate_id = gate_id
        self.batch_id = batch_id
        self.batch_time = batch_time
        self.is_dry_run = dry_run  # `dry_run` is a method of Airflow's.

    def execute(self, context: Context) -> dict[str, Any]:
        with importing_mlflow():
            from airflow_labelshift.steps.fetch import Caller, fetch_model
        from airflow_labelshift.tracking.batch_run import DRY_RUN, Batch, parse_model_uri, stand_in_for

        logical_date = context.get("logical_date")
        with without_retries():
            watch = None if self.model_uri is None else parse_model_uri(self.model_uri)
            group_id = self.task_group.group_id if self.task_group else None
            default_gate_id = ".".join(filter(None, (self.dag_id, group_id, watch.name if watch else None)))
            gate_id = required_text("gate_id", _given(self.gate_id, default_gate_id))
            watch = watch or stand_in_for(gate_id)
            batch = Batch(
                gate_id=gate_id + DRY_RUN * _is_true(self.is_dry_run),
                batch_id=batch_id_text(_given(self.batch_id, logical_date or context["run_id"])),
                batch_time=_utc(_given(self.batch_time, logical_date or run_after(context))).isoformat(),
                model_uri=watch.uri,
                environment=self.own_environment(),
                correction=self.correction,
                allow_version_mismatch=self.allow_version_mismatch,
            )
            experiment = required_text("experiment", self.experiment)
        name_mapped_task(context, watch.name, batch.gate_id)
        index = map_index(context)
        caller = Caller(
            dag_id=self.dag_id,
            dag_run_id=context["run_id"],
            task_id=self.task_id,
            map_index=index,
            is_scheduled=context["dag_run"].run_type == "scheduled",
        )
        pull = context["ti"].xcom_pull
        last_output = partial(pull, task_ids=self.task_id, map_indexes=index, include_prior_dates=True)
        with open_session(self.mlflow_conn_id, last_output) as session:
            run = fetch_model(
                session, batch, experiment=experiment, caller=caller, has_model=self.model_uri is not None
            )
            links = push_links(session, run, context)
        connection = {"mlflow_conn_id": self.mlflow_conn_id, SERVER_KEY: session.endpoint.named_server}
        self.added = {**run.to_xcom(), **connection, "links": links, "dry_run": run.is_dry}
        return dict(self.added)


def batch_id_text(batch_id: object) -> str:
    """Return a batch's id as text. A moment in time is written in UTC, whatever its zone."""
    if isinstance(batch_id, date):
        return (_utc(batch_id) if isinstance(batch_id, datetime) else batch_id).isoformat()
    return required_text("batch_id", batch_id)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _is_true(dry_run: object) -> bool:
    """Read `dry_run`, which a template renders as text."""
    if (text := str(dry_run).strip().lower()) not in ("true", "false"):
        raise ConfigurationError(f"dry_run is {dry_run!r}, but must be True or False.")
    return text == "true"


def _utc(time: object) -> datetime:
    try:
        parsed = datetime.fromisoformat(str(time).strip())
    except ValueError:
        raise ConfigurationError(
            f"batch_time is {time!r}, but must be a datetime or ISO 8601 text such as '2026-01-31T06:00:00Z'."
        ) from None
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
