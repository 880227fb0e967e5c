"""Each gate's snapshot, on the run that it opened last.

That run alone has the tag `latest`, so one search finds every gate, however long their histories are.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice

from mlflow.entities import Run
from msgspec import structs

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.snapshot import FailedRun, Snapshot
from airflow_labelshift.tracking.batch_run import Tag, tag_filter
from airflow_labelshift.tracking.migration import runs_without_snapshot, snapshot_from_tags
from airflow_labelshift.tracking.runs import (
    as_tags,
    failure_in,
    is_ahead_of_schedule,
    log_values,
    read_tag,
    search_runs,
)
from airflow_labelshift.tracking.session import Session, all_pages, if_exists

log = logging.getLogger(__name__)

# Databricks searches no more at once.
_MOST_EXPERIMENTS = 100
_PAGE = 1000


def read_snapshot(run: Run) -> Snapshot:
    """Return the run's snapshot. For a run from before snapshots were kept, make one from its tags."""
    if Tag.SNAPSHOT in run.data.tags:
        return read_tag(run, Tag.SNAPSHOT, Snapshot, remedy="The gate's next run writes it afresh.")
    return snapshot_from_tags(run)


def hand_over(session: Session, opened: Run, *, dag_id: str) -> None:
    """Make a run its gate's latest, with the snapshot of the one that was."""
    gate_key, run_id = opened.data.tags[Tag.GATE_KEY], opened.info.run_id
    marked = _marked(session, opened.info.experiment_id, gate_key)
    others = (run for run in _runs(session, opened.info.experiment_id, gate_key) if run.info.run_id != run_id)
    last = _newest(marked) or next(others, opened)
    snapshot = salvaged(last)

    def outlasts(failure: FailedRun) -> bool:
        if failure.batch_time <= opened.data.tags.get(Tag.BATCH_TIME, failure.batch_time):
            return False
        run = if_exists(session.client.get_run, failure.run_id)
        return run is None or not is_ahead_of_schedule(session, run, run_id)

    failed = (each for each in (snapshot.failed, failed_run(last)) if each and outlasts(each))
    _write(session, opened, structs.replace(snapshot, dag_id=dag_id, failed=next(failed, None)))
    for run in marked:
        if run.info.run_id != run_id:
            if_exists(session.client.delete_tag, run.info.run_id, Tag.LATEST.value)


def failed_run(run: Run) -> FailedRun | None:
    if (failure := failure_in(run)) is None:
        return None
    names = {"run_id": run.info.run_id, "batch_time": run.data.tags.get(Tag.BATCH_TIME, "")}
    return FailedRun(**names, at=last_active(run), task_id=failure[0], error=failure[1])


def change_snapshot(
    session: Session, experiment_id: str, gate_key: str, change: Callable[[Snapshot], Snapshot]
) -> Snapshot:
    """Apply `change` to the gate's snapshot, store the result if it differs, and return it."""
    run = latest_run(session, experiment_id, gate_key)
    before = salvaged(run) if run else Snapshot()
    after = change(before)
    if run and after != before:
        _write(session, run, after)
    return after


def latest_run(session: Session, experiment_id: str, gate_key: str) -> Run | None:
    marked = _marked(session, experiment_id, gate_key)
    return _newest(marked) or next(_runs(session, experiment_id, gate_key), None)


def latest_runs(session: Session, experiment_ids: Sequence[str]) -> list[Run]:
    """Return the latest run of every gate in these experiments."""
    found: dict[tuple[str, str], list[Run]] = {}
    for start in range(0, len(experiment_ids), _MOST_EXPERIMENTS):
        chosen = list(experiment_ids[start : start + _MOST_EXPERIMENTS])
        is_marked = f"tags.`{Tag.LATEST}` != ''"
        for run in search_runs(session, chosen, is_marked, page_size=_PAGE, with_deleted=True):
            found.setdefault((run.info.experiment_id, run.data.tags[Tag.LATEST]), []).append(run)
        for run in runs_without_snapshot(session, chosen):
            found.setdefault((run.info.experiment_id, run.data.tags[Tag.GATE_KEY]), [run])
    latest = (
        _newest(run for run in runs if run.info.lifecycle_stage == "active") or latest_run(session, *gate)
        for gate, runs in found.items()
    )
    return [run for run in latest if run]


def experiment_names(session: Session) -> dict[str, str]:
    """Return every experiment's name by its id."""
    found = all_pages(session.client.search_experiments, max_results=_PAGE)
    return {str(experiment.experiment_id): experiment.name for experiment in found}


def recent_runs(session: Session, experiment_id: str, gate_key: str) -> list[Run]:
    """Return one page of a gate's runs, newest first."""
    return list(islice(_runs(session, experiment_id, gate_key, page_size=_PAGE), _PAGE))


def runs_with_changes(
    session: Session, experiment_id: str, gate_key: str, model_key: str | None
) -> list[Run]:
    """Return the runs that recorded a move of an alias or an answer, however old, and even if deleted.

    They are the gate's own, and those of any gate on the model that `model_key` stands for.
    """
    searches = [([experiment_id], tag_filter(Tag.GATE_KEY, gate_key))]
    if model_key:
        ids = list(experiment_names(session))
        starts = range(0, len(ids), _MOST_EXPERIMENTS)
        searches += [
            (ids[at : at + _MOST_EXPERIMENTS], tag_filter(Tag.MODEL_KEY, model_key)) for at in starts
        ]
    changed = tag_filter(Tag.CHANGES, "true")
    return [
        run
        for each in searches
        for run in search_runs(session, *each, changed, page_size=_PAGE, with_deleted=True)
    ]


def last_active(run: Run) -> datetime:
    return datetime.fromtimestamp(max(run.info.start_time, run.info.end_time or 0) / 1000, UTC)


def _marked(session: Session, experiment_id: str, gate_key: str) -> list[Run]:
    """Return the runs tagged as latest: several, if two opened at once or a handover was cut short."""
    return list(search_runs(session, experiment_id, tag_filter(Tag.LATEST, gate_key)))


def _runs(session: Session, experiment_id: str, gate_key: str, *, page_size: int = 2) -> Iterator[Run]:
    return search_runs(session, experiment_id, tag_filter(Tag.GATE_KEY, gate_key), page_size=page_size)


def _newest(runs: Iterable[Run]) -> Run | None:
    return max(runs, key=lambda run: (run.info.start_time, run.info.run_id), default=None)


def salvaged(run: Run) -> Snapshot:
    """Return the run's snapshot, or an empty one if it is damaged: that must not stop the gate."""
    try:
        return read_snapshot(run)
    except TrackingError as error:
        log.warning("%s", error)
        return Snapshot()


def _write(session: Session, run: Run, snapshot: Snapshot) -> None:
    tags = {**as_tags(Tag.SNAPSHOT, snapshot), Tag.LATEST: run.data.tags[Tag.GATE_KEY]}
    log_values(session, run.info.run_id, tags=tags)
