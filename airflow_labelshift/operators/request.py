"""The task that asks for labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from airflow_labelshift.compat import Context
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.operators.base import GateOperator, gate_session, open_data, required_text
from airflow_labelshift.sources import Files, Location, Source, for_rendering


class LabelRequestOperator(GateOperator):
    """
    Write the batch's rows that are most worth labelling to a file, each with its chance of being drawn.

    :param gate: The ``ShiftTestOperator``, or a later task.
    :param target: The batch that the gate assessed.
    :param destination: A ``.csv``, ``.parquet`` or ``.jsonl`` file for this batch: a path, or ``Files``.
    :param rows: How many rows to draw.
    :param batch_column: The column to write the batch's id in.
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
        from airflow_labelshift.data.writing import Destination
        from airflow_labelshift.hooks.sources import open_destination
        from airflow_labelshift.steps.request_for_run import request_for_run

        run = self.enter(context)
        self.chosen_action()  # Refuses a task from before the batch was assessed.
        with gate_session(self.gate) as session:
            request = request_for_run(
                session,
                run,
                target=open_data(self.target, "target", context),
                destination=Destination(*open_destination(self.destination, role="destination")),
                rows=_count(self.rows),
                batch_column=required_text("batch_column", self.batch_column),
            )
        return {**self.gate, "label_request": asdict(request)}


def _count(rows: object) -> int:
    """A template renders a number as text."""
    if not str(rows).strip().isdecimal() or int(str(rows)) < 1:
        raise ConfigurationError(f"rows is {rows!r}, but must be a whole number from 1.")
    return int(str(rows))
