"""Open the batch's run and pin the model."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace

from airflow_labelshift.tracking import corrections, registry, runs
from airflow_labelshift.tracking.gate_run import Batch, GateRun
from airflow_labelshift.tracking.names import Tag
from airflow_labelshift.tracking.outcomes import is_sealed
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def fetch_model(
    session: Session, batch: Batch, *, experiment: str, dag_id: str, dag_run_id: str, task_id: str
) -> GateRun:
    """Resolve the watched model once, so that every later task uses the same version."""
    experiment_id = runs.open_experiment(session, experiment)
    run = runs.open_run(session, experiment_id, batch)
    run_id, tags = run.info.run_id, run.data.tags
    with runs.running(session, run_id, task_id=task_id):
        runs.close_abandoned_runs(session, experiment_id, batch)
        recorded = GateRun(
            **asdict(batch),
            experiment_id=experiment_id,
            run_id=run_id,
            model_version=tags.get(Tag.MODEL_VERSION, ""),
            base_version=tags.get(Tag.BASE_VERSION, ""),
        )
        if is_sealed(session, recorded):
            log.info("MLflow run %s has changed the registry, so its recorded result stands.", run_id)
            return replace(recorded, batch_time=tags[Tag.BATCH_TIME])
        version = registry.resolve(session, batch.watch)
        base = corrections.find_base(session, batch.watch.name, version)
        gate = replace(recorded, model_version=version, base_version=base)
        if registry.other_owner(session, gate.watch, gate.gate_id) is None:
            corrections.notice_moves(session, gate)
        pinned = {Tag.MODEL_VERSION: version, Tag.BASE_VERSION: base, Tag.BATCH_TIME: batch.batch_time}
        runs.log_values(session, run_id, tags={**pinned, Tag.DAG_ID: dag_id, Tag.DAG_RUN_ID: dag_run_id})
        log.info(
            "%s is version %s. Its base, which does the measuring, is version %s.",
            batch.model_uri,
            version,
            base,
        )
        return gate
