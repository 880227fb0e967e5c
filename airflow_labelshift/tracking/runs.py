"""The one MLflow run of each gate and batch: its status, tags, metrics, inputs and links."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from typing import Any, TypeVar
from urllib.parse import quote

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from msgspec import Struct

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.events import Event
from airflow_labelshift.policy import Action
from airflow_labelshift.tracking.batch_run import Batch, Tag, Watch, digest, tag_filter
from airflow_labelshift.tracking.documents import FOLDER, RUN_REMEDY, decode, encode
from airflow_labelshift.tracking.session import Session, all_pages, if_exists

log = logging.getLogger(__name__)

TAG_LENGTH = 5000
# The tag that MLflow shows as a run's description, in Markdown.
DESCRIPTION = "mlflow.note.content"
_CONTEXT = "mlflow.data.context"
T = TypeVar("T")


def find_experiment(session: Session, name: str) -> str | None:
    experiment = session.client.get_experiment_by_name(name)
    if experiment is None:
        return None
    if experiment.lifecycle_stage != "active":
        raise TrackingError(
            f"The MLflow experiment {name!r} was deleted, and the gate's history with it. Bring it back with "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`, or name another "
            "experiment to start a new history."
        )
    return str(experiment.experiment_id)


def require_experiment(session: Session, name: str) -> str:
    if (found := find_experiment(session, name)) is None:
        raise TrackingError(f"MLflow has no experiment {name!r}. Name the one that the gate logs to.")
    return found


def open_experiment(session: Session, name: str) -> str:
    if (found := find_experiment(session, name)) is not None:
        return found
    log.info("Creating the MLflow experiment %r, with an empty history.", name)
    try:
        return session.client.create_experiment(name)
    except MlflowException:
        # Another task was quicker, or the reply was lost.
        if (found := find_experiment(session, name)) is None:
            raise
        return found


def search_runs(
    session: Session,
    experiments: str | Sequence[str],
    *clauses: str,
    order_by: str = "attributes.start_time DESC",
    page_size: int = 100,
    with_deleted: bool = False,
) -> Iterator[Run]:
    """Yield the runs that match all `clauses`, in one or several experiments, given by id."""
    return all_pages(
        session.client.search_runs,
        experiment_ids=[experiments] if isinstance(experiments, str) else list(experiments),
        filter_string=" AND ".join(clauses),
        run_view_type=ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY,
        max_results=page_size,
        order_by=[order_by],
    )


def open_run(
    session: Session, experiment_id: str, batch: Batch, *, opened_by: str, is_scheduled: bool = False
) -> Run:
    """Return the batch's run, created if this is the first attempt."""
    if (run := _only_run(session, experiment_id, batch)) is not None:
        return run
    tags = {
        Tag.RUN_KEY: batch.run_key,
        Tag.GATE_KEY: batch.gate_key,
        Tag.BATCH_KEY: digest(batch.batch_id),
        Tag.GATE_ID: batch.gate_id,
        Tag.BATCH_ID: batch.batch_id,
        Tag.BATCH_TIME: batch.batch_time,
        Tag.MODEL_URI: batch.model_uri,
        Tag.MODEL_NAME: batch.watch.name,
        Tag.OPENED_BY: opened_by,
        Tag.SCHEDULED: str(is_scheduled).lower(),
    }
    name = f"{batch.gate_id[:150]} {batch.batch_id.removesuffix('T00:00:00+00:00')}"[:250]
    created = session.client.create_run(experiment_id, tags=plain_tags(tags), run_name=name)
    return _only_run(session, experiment_id, batch) or created


def _only_run(session: Session, experiment_id: str, batch: Batch) -> Run | None:
    """Return the batch's run and delete any twin, which the client creates if it repeats a request."""
    found = search_runs(session, experiment_id, tag_filter(Tag.RUN_KEY, batch.run_key))
    runs = sorted(
        found, key=lambda run: (Tag.VERDICT not in run.data.tags, run.info.start_time, run.info.run_id)
    )
    for duplicate in runs[1:]:
        session.client.delete_run(duplicate.info.run_id)
    return runs[0] if runs else None


def get_run(session: Session, run_id: str) -> Run:
    run = if_exists(session.client.get_run, run_id)
    if run is None or run.info.lifecycle_stage != "active":
        raise TrackingError(
            f"The MLflow run {run_id} of this batch was deleted. Bring it back with `mlflow runs restore "
            f"--run-id {run_id}`, or clear the gate from its first task to assess the batch in a new run."
        )
    return run


def is_sealed(run: Run) -> bool:
    """Tell whether the run has begun to change the registry, after which its record may not change."""
    return not run.data.tags.keys().isdisjoint({Tag.SEALED, Tag.NEW_VERSION})


def is_ahead_of_schedule(session: Session, later: Run, run_id: str) -> bool:
    """Tell whether a `later` batch was run, as by hand, before the schedule had reached the run `run_id`.

    That does not make the scheduled run a backfill. Clearing it after such a batch does.
    """
    if later.data.tags.get(Tag.SCHEDULED) != "false":
        return False
    own = get_run(session, run_id)
    return own.data.tags.get(Tag.SCHEDULED) == "true" and own.info.start_time > later.info.start_time


@contextmanager
def running(session: Session, run_id: str, *, task_id: str) -> Iterator[None]:
    """Hold the run open while one task works, so that a DAG may end after any task and leave it closed."""
    _delete_tags(session, run_id, Tag.FAILED_TASK, Tag.ERROR)
    with failing(session, run_id, task_id=task_id):
        session.client.update_run(run_id, status="RUNNING")
        yield
        session.client.set_terminated(run_id, "FINISHED")


@contextmanager
def failing(session: Session, run_id: str, *, task_id: str) -> Iterator[None]:
    """Mark the run FAILED if the block raises. A time limit or a SIGTERM arrives as a BaseException."""
    try:
        yield
    except BaseException:
        fail_run(session, run_id, task_id=task_id)
        raise


def fail_run(session: Session, run_id: str, *, task_id: str, error: str | None = None) -> None:
    try:
        session.client.set_terminated(run_id, "FAILED")
        log_values(session, run_id, tags={Tag.FAILED_TASK: task_id, **({Tag.ERROR: error} if error else {})})
    except MlflowException:
        # The task's own error matters more.
        log.warning("MLflow run %s could not be marked FAILED. The gate's next task will close it.", run_id)


def mark_finished(session: Session, run_id: str) -> None:
    _delete_tags(session, run_id, Tag.FAILED_TASK, Tag.ERROR)
    session.client.set_terminated(run_id, "FINISHED")


def failure_in(run: Run) -> tuple[str | None, str | None] | None:
    """Return the failed task and its error, or None. Failing on `investigate` does not count."""
    task_id, error, action = map(run.data.tags.get, (Tag.FAILED_TASK, Tag.ERROR, Tag.ACTION))
    is_call = task_id and not error and action == Action.INVESTIGATE
    return (task_id, error) if run.info.status == "FAILED" and not is_call else None


def close_abandoned_runs(session: Session, experiment_id: str, batch: Batch) -> None:
    """Close the gate's other open runs. One whose task still lives gets its true status when that ends."""
    clauses = tag_filter(Tag.GATE_KEY, batch.gate_key), "attributes.status = 'RUNNING'"
    for run in list(search_runs(session, experiment_id, *clauses)):
        if run.data.tags[Tag.RUN_KEY] != batch.run_key:
            log.warning("Closing MLflow run %s, which a task left open.", run.info.run_id)
            session.client.set_terminated(run.info.run_id, "FAILED")


def log_values(
    session: Session,
    run_id: str,
    *,
    metrics: Mapping[str, float | None] | None = None,
    tags: Mapping[Any, Any] | None = None,
) -> None:
    """Log metrics, leaving out those that are None, and then tags."""
    known = {key: float(value) for key, value in (metrics or {}).items() if value is not None}
    values = _dated(session.client.get_run(run_id), known) if known else []
    # The client sends a long batch in parts, tags first. Tags go last here, as they say that all is there.
    if values:
        session.client.log_batch(run_id, metrics=values, synchronous=True)
    if tags:
        entries = [RunTag(key, value) for key, value in plain_tags(tags).items()]
        session.client.log_batch(run_id, tags=entries, synchronous=True)


def _dated(run: Run, values: Mapping[str, float]) -> list[Metric]:
    """Return the changed values as metrics at the batch's time.

    A revision gets the next step, without which MLflow would keep the larger value.
    """
    dated = run.data.tags.get(Tag.BATCH_TIME)
    at = max(int(1000 * (datetime.fromisoformat(dated).timestamp() if dated else time.time())), 0)
    logged = {metric.key: metric for metric in run.data.to_proto().metrics}
    return [
        Metric(key, value, at, logged[key].step + 1 if key in logged else 0)
        for key, value in values.items()
        if key not in logged or (logged[key].value, logged[key].timestamp) != (value, at)
    ]


def replacing(session: Session, run_id: str, metrics: Mapping[str, Any], *, of_audit: bool) -> dict[str, Any]:
    """Add NaN for what the last assessment, or audit, logged and this one will not. MLflow deletes none."""
    logged = get_run(session, run_id).data.metrics
    own = (key for key in logged if key.startswith(("audit/", "measured_")) == of_audit)
    return {**metrics, **{key: math.nan for key in own if metrics.get(key) is None}}


def forget_outcome(session: Session, run_id: str) -> None:
    _delete_tags(session, run_id, Tag.OUTCOME, Tag.LAPSED)


def _delete_tags(session: Session, run_id: str, *tags: Tag) -> None:
    for tag in get_run(session, run_id).data.tags.keys() & {tag.value for tag in tags}:
        if_exists(session.client.delete_tag, run_id, tag)


def plain_tags(tags: Mapping[Any, Any]) -> dict[str, str]:
    return {str(tag): str(value)[:TAG_LENGTH] for tag, value in tags.items()}


def links_to(
    session: Session, experiment_id: str, run_id: str, watch: Watch, version: str | None
) -> dict[str, str]:
    """Return a run's, its report's and a model version's address; nothing where there is no server."""
    if session.ui_url is None:
        return {}
    page = f"{session.ui_url}/#/experiments/{experiment_id}/runs/{run_id}"
    model = f"{session.ui_url}/#/models/{quote(watch.name, safe='')}"
    return {
        "run": page + session.ui_query,
        "report": f"{page}/artifacts/{FOLDER}/report.html{session.ui_query}",
        "model_version": (f"{model}/versions/{version}" if version else model) + session.ui_query,
    }


def log_inputs(session: Session, run_id: str, sources: Mapping[str, tuple[str, str | None]]) -> None:
    """Log as the run's inputs where rows came from. `sources` has each role's description and fingerprint."""
    if not sources:
        return
    run = get_run(session, run_id)
    earlier = run.inputs.dataset_inputs if run.inputs else []
    logged = {tag.value for each in earlier for tag in each.tags if tag.key == _CONTEXT}
    inputs = [
        DatasetInput(
            Dataset(
                name=f"{role}: {description}"[:500],
                digest=digest(description, fingerprint or run_id),
                source_type="labelshift",
                source=json.dumps({"source": description, "fingerprint": fingerprint}),
            ),
            [InputTag(_CONTEXT, role)],
        )
        for role, (description, fingerprint) in sources.items()
        if not (is_sealed(run) and role in logged)  # A repeated task has then read nothing.
    ]
    try:
        if inputs:
            session.client.log_inputs(run_id, inputs)
    except MlflowException as error:
        log.warning("MLflow did not record the run's inputs (%s). Its result stands.", error.error_code)


class Events(Struct):
    events: list[Event]


def as_tags(tag: Tag, record: Any) -> dict[str, str]:
    """Return a record as JSON in numbered tags. The last is short, so a longer text's leftovers go unread."""
    text = encode(record).decode()
    text += " " * (len(text) % TAG_LENGTH == 0)
    return {
        _part(tag, number): text[start : start + TAG_LENGTH]
        for number, start in enumerate(range(0, len(text), TAG_LENGTH))
    }


def read_tag(run: Run, tag: Tag, kind: type[T], *, remedy: str = RUN_REMEDY) -> T:
    """Return the record that `as_tags` wrote. If it is damaged, the error ends with `remedy`."""
    text = ""
    for number in count():
        text += run.data.tags.get(_part(tag, number), "")
        if len(text) < (number + 1) * TAG_LENGTH:
            break
    return decode(text or None, kind, where=f"The tag {tag} of MLflow run {run.info.run_id}", remedy=remedy)


def _part(tag: Tag, number: int) -> str:
    return f"{tag}.{number}" if number else tag
