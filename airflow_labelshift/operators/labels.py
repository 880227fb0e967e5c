"""The tasks that ask for labels, and that check a past batch once they have arrived."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from airflow_labelshift.compat import AirflowFailException, BaseBranchOperator, Context, XComArg
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.base import (
    GateOperator,
    is_mapped,
    open_data,
    open_session,
    push_links,
    required_text,
)
from airflow_labelshift.operators.branch import TaskIds, as_list, full_ids
from airflow_labelshift.operators.fetch import batch_id_text
from airflow_labelshift.operators.notifying import NotifyingOperator
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.sources import Files, Location, Source, for_rendering

AUDIT_KEY = "audit"


class LabelAuditOperator(NotifyingOperator, BaseBranchOperator):
    """
    Record on a past batch's run its true prevalence, the estimate's error, and whether label shift held.

    The gate's later runs learn from these labels. It branches only if it is given tasks to follow.

    :param labelled: The batch with its labels: all of its rows, or a random sample.
    :param experiment: The gate's MLflow experiment.
    :param batch_id: The batch, as the gate named it.
    :param gate_id: Which gate, if several assessed that batch in the experiment.
    :param label: The label's column. By default the holdout's.
    :param alpha: The chance of calling a batch broken for which label shift held.
    :param mlflow_conn_id: The MLflow connection.
    :param follow_task_ids_if_holds: The tasks to run if the labels agree with label shift.
    :param follow_task_ids_if_not: The tasks to run if they contradict it.
    :param follow_task_ids_if_inconclusive: The tasks to run if they are too few to tell, or no fair sample.
    :param sampling_probability: The column with each row's chance of being labelled, if chances differ.
    :param notifiers: Who is told of labels that contradict the gate.
    :param environment: Where the model runs. By default where it ran for that batch.
    """

    tells = emits = ("contradicted",)
    template_fields: Sequence[str] = (
        "labelled",
        "experiment",
        "batch_id",
        "gate_id",
        "label_column",
        "mlflow_conn_id",
    )

    def __init__(
        self,
        *,
        labelled: Source,
        experiment: str,
        batch_id: str | datetime,
        gate_id: str | None = None,
        label: str | None = None,
        alpha: float = 0.01,
        mlflow_conn_id: str = "mlflow_default",
        follow_task_ids_if_holds: TaskIds = None,
        follow_task_ids_if_not: TaskIds = None,
        follow_task_ids_if_inconclusive: TaskIds = None,
        sampling_probability: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 < alpha < 1:
            raise ConfigurationError(f"alpha is {alpha!r}, but must lie between 0 and 1.")
        self.labelled = for_rendering(labelled)
        self.experiment = experiment
        self.batch_id = batch_id
        self.gate_id = gate_id
        self.label_column = label
        self.alpha = alpha
        self.mlflow_conn_id = mlflow_conn_id
        self.follow_task_ids_if_holds = as_list(follow_task_ids_if_holds)
        self.follow_task_ids_if_not = as_list(follow_task_ids_if_not)
        self.follow_task_ids_if_inconclusive = as_list(follow_task_ids_if_inconclusive)
        self.sampling_probability = sampling_probability

    @property
    def output(self) -> XComArg:
        """The audit's result. A branch that skips anything has no return value, so this has its own key."""
        return XComArg(self, key=AUDIT_KEY)

    def execute(self, context: Context) -> Any:
        if_holds, if_not, if_inconclusive = (
            full_ids(self, self.follow_task_ids_if_holds),
            full_ids(self, self.follow_task_ids_if_not),
            full_ids(self, self.follow_task_ids_if_inconclusive),
        )
        branches = bool(if_holds or if_not or if_inconclusive)
        if branches and is_mapped(context):
            raise AirflowFailException(
                "A mapped task cannot branch: Airflow would run both arms. Name no tasks to follow, and "
                "have the next task read this one's output."
            )
        with open_session(self.mlflow_conn_id) as session:
            from airflow_labelshift.steps.audit import audit_batch, find_batch
            from airflow_labelshift.steps.status import read_gate

            experiment, batch_id = required_text("experiment", self.experiment), batch_id_text(self.batch_id)
            run = find_batch(session, experiment=experiment, batch_id=batch_id, gate_id=self.gate_id)
            run = replace(run, environment=self.own_environment() or run.environment)
            push_links(run.session, run, context)
            labelled = open_data(self.labelled, "labelled", context)
            result = {
                **run.to_xcom(),
                **audit_batch(
                    run,
                    labelled=labelled,
                    label=self.label_column,
                    alpha=self.alpha,
                    chance=self.sampling_probability,
                ),
            }
            self.tell(run, read_gate(session, run.experiment_id, run.gate_key), context, result)
        context["ti"].xcom_push(key=AUDIT_KEY, value=result)
        if branches:
            outcome = AuditOutcome(result["audit"])
            # Whether the model or the join is broken, someone must look.
            is_wrong = outcome.contradicts or outcome == AuditOutcome.UNRELATED
            otherwise = if_not if is_wrong else if_inconclusive
            self.do_branch(context, if_holds if result["holds"] else otherwise)
        return result


class LabelRequestOperator(GateOperator):
    """
    Write the batch's rows that are most worth labelling to a file, each with its chance of being drawn.

    :param gate: The ``ShiftTestOperator``, or a later task.
    :param target: The batch that the gate assessed.
    :param destination: A ``.csv``, ``.parquet`` or ``.jsonl`` file for this batch: a path, or ``Files``.
    :param rows: How many rows to draw.
    :param batch_column: The column to write the batch's id in.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ("gate", "target", "destination", "rows", "batch_column")

    def __init__(
        self,
        *,
        target: Source,
        destination: Location | Files,
        rows: int | str = 200,
        batch_column: str = "batch",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # It runs beside the gate's arms, so how it ends must not set the status of their MLflow run.
        callbacks: Any = self.on_failure_callback
        self.on_failure_callback = callbacks[:-1]
        if isinstance(rows, int | float):
            _count(rows)
        self.target = for_rendering(target)
        self.destination: Any = for_rendering(destination)
        self.rows = rows
        self.batch_column = batch_column

    def execute(self, context: Context) -> dict[str, Any]:
        with self.opened(context) as run:
            from airflow_labelshift.data.writing import Destination
            from airflow_labelshift.hooks.sources import open_destination
            from airflow_labelshift.steps.audit import request_for_run

            self.chosen_action()  # Refuses a task from before the batch was assessed.
            request = request_for_run(
                run,
                target=open_data(self.target, "target", context),
                destination=Destination(*open_destination(self.destination, role="destination")),
                rows=_count(self.rows),
                batch_column=required_text("batch_column", self.batch_column),
            )
        return {**self.gate, "label_request": asdict(request)}


def _count(rows: object) -> int:
    """Return `rows` as a whole number from 1. A template renders it as text."""
    if not str(rows).strip().isdecimal() or int(str(rows)) < 1:
        raise ConfigurationError(f"rows is {rows!r}, but must be a whole number from 1.")
    return int(str(rows))
